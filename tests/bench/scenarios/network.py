import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace

from bench.benchmark_case import BenchmarkCase
from bench.environment import BenchmarkEnvironment
from bench.loads import Load, build_case
from bench.results import divide
from bench.runner import Runner
from bench.sinks import EmptyTable
from bench.sources import create_postgres_source
from harness import Cluster, Process, allocate_port, wait_until
from harness.network import GATEWAY, Network, can_create_namespaces
from harness.ports import HOST
from harness.resource_usage import Command

_SPLIT_COUNT = 16


def benchmark_network(runner: Runner) -> None:
    """lineitem by four workers and by one, each in a network namespace with a rate-limited link."""
    environment, link_mbit = runner.environment, runner.options.link
    if "submit" not in runner.options.contenders:
        return
    if not can_create_namespaces():
        print("network is left out: it needs root, to make network namespaces", file=sys.stderr)
        return
    source = create_postgres_source(environment, runner.rows)
    load = Load(
        source, EmptyTable(environment.warehouse, source.table), {"split_rows": source.table.rows // _SPLIT_COUNT + 1}
    )
    with ExitStack() as cleanup:
        network = cleanup.enter_context(Network(environment.directory))
        cases = [
            _RateLimitedCluster(environment, cleanup, network, worker_count, link_mbit).build_case(load, workload)
            for workload, worker_count in (("one worker", 1), ("four workers", 4))
        ]
        title = f"{source.table.rows:,} rows of lineitem, over links of {link_mbit:g} Mbit/s"
        results = runner.compare(title, source.location, environment.warehouse, cases)
    one_worker_seconds, four_worker_seconds = (results.get_median(case.name) for case in cases)
    runner.check_at_least(
        3.6,
        "network: rows a second of four workers, as a multiple of one's",
        divide(one_worker_seconds, four_worker_seconds),
    )


class _RateLimitedCluster:
    """A cluster whose coordinator is on loopback with the databases, and whose workers reach them through proxies."""

    def __init__(
        self,
        environment: BenchmarkEnvironment,
        cleanup: ExitStack,
        network: Network,
        worker_count: int,
        link_mbit: float,
    ) -> None:
        self._environment, self._network = environment, network
        self._tailrace = cleanup.enter_context(environment.create_tailrace())
        self._cluster = cleanup.enter_context(Cluster(self._tailrace, workers=0))
        network.forward_outbound(self._cluster.coordinators[0].port)
        for location in (environment.persistent_source, environment.warehouse):
            network.forward_outbound(location.database.port)
            url = location.database.url.replace(HOST, GATEWAY)
            self._tailrace.connections[location.name] = {"url": url, "max_connections": 2 * _SPLIT_COUNT}
        self._workers = [
            self._start_worker(f"worker-{number}-of-{worker_count}", link_mbit) for number in range(worker_count)
        ]
        wait_until(lambda: len(self._cluster.list_workers()) == worker_count, "the workers to join", interval=0.2)

    def build_case(self, load: Load, workload: str) -> BenchmarkCase:
        def prepare() -> Command:
            load.sink.prepare()
            return self._environment.build_tailrace_command("submit", load.build_job(), "--json", cluster=self._cluster)

        nodes = [*self._cluster.coordinators, *self._workers]
        return replace(build_case(self._environment, "submit", load, workload), prepare=prepare, nodes=nodes)

    def _start_worker(self, name: str, link_mbit: float) -> Process:
        (address, namespace), port = self._network.get_host(name), allocate_port()
        nsenter_prefix = ["nsenter", f"--net={namespace}"]
        tc_command = ["tc", "qdisc", "add", "dev", "eth0", "root", "tbf", "rate", f"{link_mbit}mbit", "burst", "64kb"]
        subprocess.run([*nsenter_prefix, *tc_command, "limit", "4mb"], check=True)
        self._network.forward_inbound((HOST, port), lambda: (address, port))
        options = ["--name", name, "--coordinator", self._cluster.url.replace(HOST, GATEWAY), "--no-tls"]
        gpfdist = ["--gpfdist-listen", f"{address}:{port}", "--gpfdist-advertise", f"{HOST}:{port}", "--gpfdist-no-tls"]
        command = self._tailrace.build_command_line("worker", *options, *gpfdist)
        worker = Process([*nsenter_prefix, *command], self._environment.directory / f"{name}.log")
        self._tailrace.processes.append(worker)
        worker.start()
        return worker
