"""A benchmark case, and the function that measures it."""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal

from bench.environment import BenchmarkEnvironment
from bench.locations import Location
from bench.peers.task import WARM_RATE
from harness import Process, Result, resource_usage

Metric = Literal[
    "wall",
    "warm_rate",
    "loader_cpu",
    "peak_mb",
    "jvm_cpu",
    "jvm_mb",
    "source_cpu",
    "target_cpu",
    "coordinator_cpu",
    "segments_cpu",
]

_CLUSTER_TOOLS = ("submit", "flight", "airflow")


class WrongResultError(Exception):
    """The measured command produced an incorrect result, so its timing is invalid."""


@dataclass(frozen=True)
class BenchmarkCase:
    """One workload, run by one tool.

    `prepare` sets up the data and returns the command to time. `check` raises an exception if the result is incorrect.
    `rows` is the number of rows loaded. If `nodes` is set, those processes count as the loader instead of the
    environment's cluster. `starts_jvms` monitors the command's child processes to measure JVMs separately.
    """

    tool: str
    prepare: Callable[[], resource_usage.Command]
    check: Callable[[Result], None]
    workload: str = ""
    rows: int | None = None
    nodes: Sequence[Process] = ()
    starts_jvms: bool = False

    @property
    def name(self) -> str:
        return f"{self.workload} ({self.tool})" if self.workload else self.tool


@dataclass(frozen=True)
class Sample:
    figures: dict[Metric, float]
    rows: int | None
    load_paths: list[str]
    notes: list[str]


def measure_case(environment: BenchmarkEnvironment, source: Location, target: Location, case: BenchmarkCase) -> Sample:
    with environment.drop_extension() if case.tool == "plain" else nullcontext():
        return _measure_command(environment, source, target, case)


def _measure_command(
    environment: BenchmarkEnvironment, source: Location, target: Location, case: BenchmarkCase
) -> Sample:
    command = case.prepare()
    source.flush()
    target.flush()
    os.sync()

    nodes = case.nodes or (environment.list_cluster_nodes() if case.tool in _CLUSTER_TOOLS else [])
    servers: dict[Metric, Sequence[Process]] = {"loader_cpu": nodes}
    servers |= _group_servers_by_metric(source, "source_cpu") | _group_servers_by_metric(target, "target_cpu")
    for node in nodes:
        resource_usage.reset_peak_memory(node.pid)
    cpu_before = _get_cpu_seconds(servers)
    measurement = resource_usage.run_measured(command, environment.directory, watch_jvms=case.starts_jvms)
    metrics = {metric: seconds - cpu_before[metric] for metric, seconds in _get_cpu_seconds(servers).items()}
    metrics["wall"] = measurement.wall
    metrics["loader_cpu"] += measurement.cpu
    metrics["peak_mb"] = measurement.peak_mb + sum(resource_usage.get_peak_memory_mb(node.pid) for node in nodes)
    if jvms := measurement.jvms:
        metrics |= {"jvm_cpu": jvms.cpu, "jvm_mb": jvms.peak_mb, "peak_mb": jvms.peak_mb + jvms.others_peak_mb}

    case.check(measurement.result)
    if WARM_RATE in measurement.result.stdout:
        metrics["warm_rate"] = float(measurement.result.stdout.rpartition(WARM_RATE)[2].split()[0])
    tables = measurement.result.report["tables"] if "--json" in command else []
    load_paths = sorted({table["load_path"] for table in tables if table.get("load_path")})
    return Sample(metrics, case.rows, load_paths, tables[0]["notes"] if len(tables) == 1 else [])


def expect_equal(description: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise WrongResultError(f"{description}: expected {expected}, found {actual}")


def _group_servers_by_metric(location: Location, role: Metric) -> dict[Metric, Sequence[Process]]:
    if location.server is None:
        return {}
    if location.segments:
        return {"coordinator_cpu": [location.server], "segments_cpu": location.segments}
    return {role: [location.server]}


def _get_cpu_seconds(servers: dict[Metric, Sequence[Process]]) -> dict[Metric, float]:
    return {
        metric: sum(resource_usage.get_server_cpu_seconds(server.pid) for server in group)
        for metric, group in servers.items()
    }
