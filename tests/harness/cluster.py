"""A Tailrace cluster of real processes."""

import ssl
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from harness import endpoints
from harness.certificates import Certificates
from harness.etcd import Etcd
from harness.ports import HOST, allocate_port, is_listening
from harness.process import Process
from harness.tailrace import BackgroundCommand, Env, Job, Result, Tailrace, add_default_options
from harness.waiting import wait_until

Args = Sequence[str | Path]


class Node(Process):
    """A coordinator or a worker. Changes to `env` and `command` apply from its next start."""

    def __init__(self, name: str, port: int, command: Args, log: Path, env: Env, tls: ssl.SSLContext | None) -> None:
        super().__init__(command, log, env=env)
        self.name = name
        self.port = port
        self.url = f"{'https' if tls else 'http'}://{HOST}:{port}"
        self._tls = tls

    def start(self) -> None:
        super().start()
        self.wait_for(lambda: is_listening(self.port), f"{self.name} to listen")

    def restart(self) -> None:
        """Kills the process if it is running, and starts it at the same address."""
        self.kill()
        self.start()

    def get_metrics(self) -> dict[str, float]:
        """Returns an empty dictionary if the process is not running or is paused."""
        return endpoints.fetch_metrics(self.port, self._tls)


class Cluster:
    """`with` starts the processes, and waits until a leader is elected and every worker has joined.

    Workers get the connections that `tailrace` has when they are added; clients get none. `env` applies to every
    server. Without `etcd`, the cluster starts a private one; in a shared etcd, it uses a unique key prefix. `tls`
    configures only the health checks, so the caller must pass certificates to the servers.
    """

    def __init__(
        self,
        tailrace: Tailrace,
        *,
        coordinators: int = 1,
        workers: int = 2,
        etcd: Etcd | None = None,
        coordinator_args: Args = (),
        worker_args: Args = (),
        env: Env = None,
        tls: Certificates | None = None,
    ) -> None:
        self.tailrace = tailrace
        self.etcd = etcd or Etcd()
        self.prefix = f"/{uuid.uuid4().hex[:8]}"
        self.coordinators: list[Node] = []
        self.workers: list[Node] = []
        self._owns_etcd = etcd is None
        self._initial_size = (coordinators, workers)
        self._coordinator_args = coordinator_args
        self._worker_args = worker_args
        self._env = dict(env or {})
        self._tls = tls.create_client_context() if tls else None
        self._cleanup = ExitStack()

    @property
    def url(self) -> str:
        """The value for --coordinator."""
        return ",".join(node.url for node in self.coordinators)

    def add_coordinator(self, *args: str | Path, env: Env = None) -> Node:
        name = f"coordinator-{len(self.coordinators) + 1}"
        defaults = {"--etcd": self.etcd.url, "--etcd-prefix": self.prefix}
        node = self._start(name, add_default_options(["coordinator", *self._coordinator_args, *args], defaults), env)
        self.coordinators.append(node)
        return node

    def add_worker(self, *args: str | Path, env: Env = None) -> Node:
        """Returns when the worker is listening. `wait_ready` waits until it has joined."""
        name = f"worker-{len(self.workers) + 1}"
        defaults = {"--coordinator": self.url, "--name": name, "--gpfdist-listen": f"{HOST}:{allocate_port()}"}
        node = self._start(name, add_default_options(["worker", *self._worker_args, *args], defaults), env)
        self.workers.append(node)
        return node

    def wait_for_leader(self, timeout: float = 30) -> Node:
        """Waits until exactly one reachable coordinator reports that it is the leader, and returns it."""

        def find_single_leader() -> Node | None:
            leaders = [node for node in self.coordinators if node.get_metrics().get("tailrace_leader") == 1]
            return leaders[0] if len(leaders) == 1 else None

        return wait_until(find_single_leader, "a leader", timeout)

    def wait_ready(self, timeout: float = 30) -> None:
        def have_all_workers_joined() -> bool:
            result = self.call("workers", "--json", timeout=timeout)
            running = {node.name for node in self.workers if node.is_running}
            return result.code == 0 and running <= {worker["name"] for worker in result.report}

        self.wait_for_leader(timeout)
        wait_until(have_all_workers_joined, "every running worker to join", timeout, interval=0.1)

    def start(self, *arguments: str | Path, env: Env = None) -> BackgroundCommand:
        """Starts any client command against this cluster, in the background."""
        return self.tailrace.start(
            *add_default_options(arguments, {"--coordinator": self.url}), env=env, connections=False
        )

    def call(self, *arguments: str | Path, env: Env = None, timeout: float = 120) -> Result:
        return self.start(*arguments, env=env).wait_for_result(timeout)

    def start_submit(self, job: Job, *arguments: str, env: Env = None) -> BackgroundCommand:
        """Starts `submit JOB --wait --json` in the background."""
        return self.start("submit", self.tailrace.write_job_file(job), "--wait", "--json", *arguments, env=env)

    def submit(self, job: Job, *arguments: str, env: Env = None, timeout: float = 120) -> Result:
        """Runs `submit JOB --wait --json`. Call `expect` on the result to check the exit status."""
        return self.start_submit(job, *arguments, env=env).wait_for_result(timeout)

    def get_status(self, run_id: str) -> Any:
        return self.call("status", run_id, "--json").report

    def list_runs(self) -> Any:
        return self.call("runs", "--json").expect().report

    def list_workers(self) -> Any:
        return self.call("workers", "--json").expect().report

    def _start(self, name: str, arguments: Args, env: Env) -> Node:
        port = allocate_port()
        command = self.tailrace.build_command_line(
            *arguments, "--listen", f"{HOST}:{port}", connections=arguments[0] == "worker"
        )
        log = self.tailrace.directory / f"{name}-{port}.log"
        node = Node(name, port, command, log, self.tailrace.env | self._env | dict(env or {}), self._tls)
        self.tailrace.processes.append(node)
        self._cleanup.callback(node.kill)
        node.start()
        return node

    def __enter__(self) -> Cluster:
        coordinators, workers = self._initial_size
        try:
            if self._owns_etcd:
                self._cleanup.enter_context(self.etcd)
            for _ in range(coordinators):
                self.add_coordinator()
            for _ in range(workers):
                self.add_worker()
            if coordinators:
                self.wait_ready()
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()
