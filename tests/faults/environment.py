"""The fault test environment: the databases, etcd, and a cluster whose workers connect through proxies."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any

from faults.injection_points import InjectionPoint
from harness import BackgroundCommand, Cluster, Greenplum, Node, Postgres, Schema, Tailrace, wait_until
from harness.etcd import MIN_LEASE_SECONDS
from harness.proxies.postgres import Breakpoint, PostgresProxy, ProxiedConnection


class TestEnvironment:
    """`env` goes to the workers. With `lease=None` the coordinators keep their default."""

    # Tells pytest that this is not a test class.
    __test__ = False

    def __init__(
        self,
        tailrace: Tailrace,
        postgres: Postgres,
        greenplum: Greenplum,
        source: Schema,
        target: Schema,
        *,
        coordinators: int = 2,
        workers: int = 3,
        slots: int = 2,
        lease: int | None = MIN_LEASE_SECONDS,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.tailrace = tailrace
        self.postgres = postgres
        self.greenplum = greenplum
        self.source = source
        self.target = target
        self.source_proxy = PostgresProxy(source)
        self.target_proxy = PostgresProxy(target)
        self.cluster = Cluster(
            tailrace,
            coordinators=coordinators,
            workers=0,
            coordinator_args=["--lease", f"{lease}s"] if lease else [],
            worker_args=["--slots", str(slots)],
        )
        self._worker_count = workers
        self._env = env
        self._cleanup = ExitStack()

    def add_worker(self) -> Node:
        name = f"worker-{len(self.cluster.workers) + 1}"
        urls = {"source": self.source_proxy.add_listener(name), "dwh": self.target_proxy.add_listener(name)}
        connections = self.tailrace.write_connections_file(self.tailrace.connections | urls)
        return self.cluster.add_worker("--connections", connections, env=self._env)

    def get_worker(self, name: str) -> Node:
        return next(node for node in self.cluster.workers if node.name == name)

    def find_worker_status(self, worker: Node) -> Any:
        """The leader's entry for the worker, or None."""
        return next((entry for entry in self.cluster.list_workers() if entry["name"] == worker.name), None)

    def add_breakpoint(self, injection_point: InjectionPoint, skip: int = 0, *, holds_all: bool = False) -> Breakpoint:
        proxy = self.source_proxy if injection_point.on_source else self.target_proxy
        return proxy.add_breakpoint(injection_point.matcher, skip, holds_all=holds_all)

    def wait_for_breakpoint(self, breakpoint: Breakpoint, client: BackgroundCommand) -> ProxiedConnection:
        """Waits until `breakpoint` holds a statement, and fails if the run ends first."""
        client.wait_for(lambda: breakpoint.held_connections, f"the load to reach {breakpoint.matcher}")
        return breakpoint.held_connections[0]

    def get_progress(self, run_id: str) -> Any:
        """The live report of a run's only table."""
        (table,) = self.cluster.get_status(run_id)["tables"]
        return table

    def wait_for_new_leader(self, leader: Node) -> None:
        """Waits until another coordinator is the leader. Does not query `leader`, which would block if it is paused."""
        others = [node for node in self.cluster.coordinators if node is not leader]
        wait_until(
            lambda: any(node.get_metrics().get("tailrace_leader") for node in others), "another coordinator to lead"
        )

    def reset_proxies(self) -> None:
        self.source_proxy.reset()
        self.target_proxy.reset()

    def restore(self) -> None:
        """Releases held statements, resumes paused nodes and restarts stopped nodes."""
        self.reset_proxies()
        for node in self.cluster.coordinators + self.cluster.workers:
            if node.is_running:
                node.resume()
            else:
                node.start()
        self.cluster.wait_ready()

    def _start_databases(self) -> None:
        if not self.postgres.process.is_running:
            self.postgres.start()
        self.greenplum.start()

    def __enter__(self) -> TestEnvironment:
        with ExitStack() as cleanup:
            # The databases are shared, and a test may fail while one is down.
            cleanup.callback(self._start_databases)
            cleanup.enter_context(closing(self.source_proxy))
            cleanup.enter_context(closing(self.target_proxy))
            cleanup.enter_context(self.cluster)
            for _ in range(self._worker_count):
                self.add_worker()
            self.cluster.wait_ready()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()
