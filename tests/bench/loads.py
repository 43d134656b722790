"""A load from a source into a sink, and the command that runs it for each tool."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

from bench.benchmark_case import BenchmarkCase
from bench.environment import BenchmarkEnvironment
from bench.locations import DatabaseLocation, Location
from bench.peers import install, launch, pipes
from bench.peers.task import CORES, Endpoint, Task
from bench.results import Results
from bench.runner import Runner
from bench.sinks import EmptyTable, Sink
from bench.sources import Source
from bench.table import Table
from harness import Result
from harness.resource_usage import Command
from harness.virtual_environments import create_airflow_environment

PACKAGED_LOADERS = ["connectorx", "dlt", "sling", "spark"]
# Tailrace's contenders for a Greenplum target.
TAILRACE_VARIANTS = ["run", "submit", "plain", "text", "copy"]
_GREENPLUM_ONLY_TOOLS = ("plain", "text", "gpfdist")
# With fewer rows, a peer's startup would dominate its time.
_MIN_PEER_ROWS = 20_000


@dataclass(frozen=True)
class Load:
    """`keys` are added to the job's table entry. ConnectorX and pyarrow read `partition_count` partitions at once."""

    source: Source
    sink: Sink
    keys: Mapping[str, Any] = field(default_factory=dict)
    partition_count: int = CORES

    @property
    def table(self) -> Table:
        return self.source.table

    def build_job(self, **extra_keys: object) -> dict[str, Any]:
        entry = {"from": self.source.name, "into": self.sink.name, **self.sink.keys, **self.keys, **extra_keys}
        return {"source": self.source.location.name, "target": self.sink.location.name, "tables": [entry]}


def build_first_load(source: Source, target: DatabaseLocation) -> Load:
    return Load(source, EmptyTable(target, source.table))


def select_tools(runner: Runner, tools: Sequence[str], target: Location) -> list[str]:
    """Returns the contenders among `tools` that can load `target`, with `baseline` wherever `run` is offered."""
    offered = [*tools, "baseline"] if "run" in tools else tools
    return [
        tool
        for tool in offered
        if tool in runner.options.contenders and (target.segments or tool not in _GREENPLUM_ONLY_TOOLS)
    ]


def compare_tools(runner: Runner, title: str, create_load: Callable[[int], Load], tools: Sequence[str]) -> Results:
    """`create_load` builds the load for a given lineitem row count, so that slow peers can load fewer rows."""
    if not runner.is_selected(title):
        return Results({})
    create_load = cache(create_load)
    full_load, options = create_load(runner.rows), runner.options
    cases = []
    for tool in select_tools(runner, tools, full_load.sink.location):
        # Peers are slow only when they write to a database.
        row_fraction = 1 if full_load.sink.location.kind == "files" else options.shares.get(tool, 1)
        rows = max(round(runner.rows * row_fraction), min(runner.rows, _MIN_PEER_ROWS))
        cases.append(build_case(runner.environment, tool, create_load(rows)))
        if not options.rounds:
            # Installs the peer.
            cases[-1].prepare()
    title = f"{title}: {full_load.table.rows:,} rows of about {full_load.table.row_bytes:,} bytes"
    # A very short load needs more rounds for a stable median.
    repeat = 5 if full_load.table.rows * full_load.table.row_bytes < 200_000 else 1
    return runner.compare(title, full_load.source.location, full_load.sink.location, cases, repeat=repeat)


def build_case(environment: BenchmarkEnvironment, tool: str, load: Load, workload: str = "") -> BenchmarkCase:
    def prepare() -> Command:
        load.sink.prepare()
        return _COMMAND_BUILDERS[tool](environment, load)

    def check(result: Result) -> None:
        result.expect()
        load.sink.check()

    starts_jvms = tool in ("run", "baseline") and load.source.location.name == "bridge"
    return BenchmarkCase(tool, prepare, check, workload, load.table.rows, starts_jvms=starts_jvms)


def _build_tailrace_command(subcommand: str, environment: BenchmarkEnvironment, load: Load, **keys: object) -> Command:
    return environment.build_tailrace_command(
        subcommand, load.build_job(**keys), "--json", *["--adopt"] * load.sink.has_old_rows
    )


def _build_baseline_command(environment: BenchmarkEnvironment, load: Load) -> Command:
    return environment.build_baseline_command(load.build_job(), "--json", *["--adopt"] * load.sink.has_old_rows)


def _build_copy_path_command(environment: BenchmarkEnvironment, load: Load) -> Command:
    return _build_tailrace_command(
        "run", environment, load, **{"read_path" if load.source.location.segments else "load_path": "copy"}
    )


def _build_flight_command(environment: BenchmarkEnvironment, load: Load) -> Command:
    return launch.build_python_command(
        "bench.clients.flight", _write_task_file(environment, load, environment.cluster.url)
    )


def _build_airflow_command(environment: BenchmarkEnvironment, load: Load) -> Command:
    program, env = (
        create_airflow_environment("newest") / "bin/python",
        {"AIRFLOW_HOME": environment.directory / "airflow"},
    )
    return launch.build_python_command(
        "bench.clients.operator", _write_task_file(environment, load, environment.cluster.url), env=env, program=program
    )


def _build_psql_command(environment: BenchmarkEnvironment, load: Load) -> Command:
    source, sink = load.source, load.sink
    pipe = partial(pipes.build_pipe_script, source.location, source.name, sink.location, sink.name)
    return environment.build_script_command(
        [pipe(first=[f"delete from {sink.name}"], last="vacuum analyze") if sink.has_old_rows else pipe()]
    )


def _build_gpfdist_command(environment: BenchmarkEnvironment, load: Load) -> Command:
    source, into = load.source, (load.table, load.sink.location, load.sink.name)
    if source.location.kind == "files":
        return environment.build_script_command(
            pipes.build_gpfdist_script(Path(source.location.url, source.name), "'csv' (header)", *into)
        )
    return environment.build_script_command(
        pipes.build_gpfdist_pipe_script(source.location, source.name, *into, environment.directory)
    )


def _build_arrow_command(environment: BenchmarkEnvironment, load: Load) -> Command:
    return launch.build_python_command(
        "bench.peers.arrow_copy", _write_task_file(environment, load), install.CONNECTORX, install.ADBC
    )


def _build_task(load: Load, cluster: str | None = None) -> Task:
    def build_endpoint(location: Location, name: str) -> Endpoint:
        return Endpoint(location.kind, location.url, location.name, name)

    table = load.table
    return Task(
        source=build_endpoint(load.source.location, load.source.name),
        target=build_endpoint(load.sink.location, load.sink.name),
        types=table.types,
        key=table.key,
        bounds=table.bounds,
        rows=table.rows,
        warmup_range=table.warmup_range,
        row_bytes=table.row_bytes,
        partition_count=load.partition_count,
        format=load.sink.keys.get("format"),
        cluster=cluster,
    )


def _write_task_file(environment: BenchmarkEnvironment, load: Load, cluster: str | None = None) -> Path:
    file = environment.directory / "task.json"
    file.write_text(json.dumps(asdict(_build_task(load, cluster))))
    return file


_COMMAND_BUILDERS: dict[str, Callable[[BenchmarkEnvironment, Load], Command]] = {
    "run": partial(_build_tailrace_command, "run"),
    "submit": partial(_build_tailrace_command, "submit"),
    "plain": partial(_build_tailrace_command, "run"),
    "text": partial(_build_tailrace_command, "run", load_path="segments"),
    "baseline": _build_baseline_command,
    "copy": _build_copy_path_command,
    "flight": _build_flight_command,
    "airflow": _build_airflow_command,
    "psql": _build_psql_command,
    "gpfdist": _build_gpfdist_command,
    "connectorx": _build_arrow_command,
    "pyarrow": _build_arrow_command,
    "dlt": lambda environment, load: launch.build_dlt_command(_write_task_file(environment, load)),
    "sling": lambda environment, load: launch.build_sling_command(_build_task(load), environment.directory),
    "spark": lambda environment, load: launch.build_spark_command(
        "peers/spark_copy.py", _write_task_file(environment, load)
    ),
}
