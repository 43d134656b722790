"""A scenario: what one binary loads, and how a later binary must continue from it."""

import csv
import json
import signal
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pyarrow import parquet

from compatibility.environment import Environment
from compatibility.stores import dump_postgres_rows, dump_records

# A row's `id` and `status`.
Row = tuple[int, str]


class StoredRow(NamedTuple):
    id: int
    status: str
    # Differs once the row has been written again: its `_run_id` with its `xmin` or its file's name.
    version: str


@dataclass(frozen=True)
class Target:
    """One entry of a job, and what is expected of its table."""

    into: str
    entry: Mapping[str, Any]
    # What `state show` prints after the first run.
    position: str | None
    # The table after the first run, and after the next run.
    first_rows: Sequence[Row]
    next_rows: Sequence[Row]
    # The most rows that the next run may report, and the ids of the rows that it must not write again.
    max_row_count: int
    untouched_ids: Sequence[int]


@dataclass(frozen=True)
class Job:
    """`run_id` is also the job's name."""

    run_id: str
    targets: Sequence[Target]
    keys: Mapping[str, Any] = field(default_factory=dict)
    inactive_entries: Sequence[Mapping[str, Any]] = ()
    # For every command, and for the first run id only.
    arguments: Sequence[str] = ()
    first_arguments: Sequence[str] = ()
    # Interrupts the first run.
    failpoint: str | None = None
    # Given to `state set`, instead of a first run.
    initial_position: str | None = None

    @property
    def definition(self) -> dict[str, Any]:
        tables = [{**target.entry, "into": target.into} for target in self.targets]
        tables += [{**entry, "active": False} for entry in self.inactive_entries]
        return {"name": self.run_id, "defaults": {"audit_columns": ["_run_id"]}, **self.keys, "tables": tables}

    @property
    def first_run_arguments(self) -> list[str]:
        return ["--run-id", self.run_id, *self.arguments, *self.first_arguments]


class Scenario(ABC):
    """Jobs and source data are part of the fixture `name`: after changing either, generate it again."""

    name: str
    # The properties of `Environment` that it uses.
    resources: Sequence[str]
    jobs: Sequence[Job]

    @abstractmethod
    def fill_source(self, environment: Environment) -> None: ...

    @abstractmethod
    def change_source(self, environment: Environment) -> None: ...

    def set_up(self, environment: Environment) -> None:
        environment.create_resources(*self.resources)
        self.fill_source(environment)

    def run_first_loads(self, environment: Environment) -> None:
        tailrace = environment.tailrace
        for job in self.jobs:
            # With one slot, a failpoint is always reached by the same split, and no checkpoint lists a transaction
            # of another table's load as open.
            arguments = [*job.first_run_arguments, "--slots=1"]
            if job.initial_position:
                (target,) = job.targets
                file = tailrace.write_job_file(job.definition)
                tailrace.call("state", "set", file, "--table", target.into, job.initial_position).expect()
            elif job.failpoint:
                result = tailrace.run(job.definition, *arguments, env={"TAILRACE_FAILPOINTS": job.failpoint})
                result.expect(-signal.SIGKILL)
            else:
                tailrace.run(job.definition, *arguments).expect()

    def assert_continues(self, environment: Environment) -> None:
        """Starts from the state after `run_first_loads`, whichever binary wrote it."""
        self.assert_positions(environment)
        self.assert_run_ids_repeat(environment)
        self.change_source(environment)
        self.assert_next_runs(environment)

    def assert_positions(self, environment: Environment) -> None:
        tailrace = environment.tailrace
        for job in self.jobs:
            result = tailrace.call("state", "show", tailrace.write_job_file(job.definition), "--json", *job.arguments)
            reports = index_by_target(result.expect().report)
            positions = {target.into: reports[target.into]["detail"]["position"] for target in job.targets}
            assert positions == {target.into: target.position for target in job.targets}

    def assert_run_ids_repeat(self, environment: Environment) -> None:
        """A changed fingerprint would refuse the run id, and a changed load key would load its tables again."""
        jobs = [job for job in self.jobs if not job.initial_position]
        records_before = _dump_state(environment)
        for job in jobs:
            environment.tailrace.run(job.definition, *job.first_run_arguments).expect()
            for target in job.targets:
                assert get_values(read_rows(environment, job, target)) == sorted(target.first_rows), target.into
        if not any(job.failpoint for job in jobs):
            assert _dump_state(environment) == records_before

    def assert_next_runs(self, environment: Environment) -> None:
        for job in self.jobs:
            rows_before = {target.into: read_rows(environment, job, target) for target in job.targets}
            reports = index_by_target(environment.tailrace.run(job.definition, *job.arguments).expect().report)
            for target in job.targets:
                rows = read_rows(environment, job, target)
                assert get_values(rows) == sorted(target.next_rows), target.into
                assert reports[target.into]["rows"] <= target.max_row_count, target.into
                untouched = {row for row in rows_before[target.into] if row.id in target.untouched_ids}
                assert {row.id for row in untouched} == set(target.untouched_ids), target.into
                assert untouched <= set(rows), target.into


def index_by_target(report: Any) -> dict[str, Any]:
    return {table["into"]: table for table in report["tables"]}


def get_values(rows: Sequence[StoredRow]) -> list[Row]:
    return sorted((row.id, row.status) for row in rows)


def read_rows(environment: Environment, job: Job, target: Target) -> list[StoredRow]:
    match job.keys.get("target"):
        case "marts":
            table = environment.clickhouse.get_final_relation(target.into.removeprefix("marts."))
            rows = environment.clickhouse.fetch_rows(f"SELECT id, status, _run_id FROM {table}")
        case "lake":
            rows = _read_export(environment.lake / target.into)
        case _ if environment.warehouse.has_table(target.into):
            rows = environment.warehouse.fetch_rows(f"select id, status, concat(_run_id, ' ', xmin) from {target.into}")
        case _:
            rows = []
    return sorted(StoredRow(*row) for row in rows)


def _read_export(directory: Path) -> list[tuple[Any, ...]]:
    manifest = json.loads((directory / "_manifest.json").read_text())
    names = sorted(file["path"] for file in manifest["files"])
    assert sorted(file.name for file in directory.glob("part-*")) == names
    rows = []
    for name in names:
        file = directory / name
        if manifest["format"] == "parquet":
            records = parquet.read_table(file).to_pylist()
        else:
            lines = file.read_text(encoding="utf-8").splitlines()
            records = csv.DictReader(lines) if manifest["format"] == "csv" else map(json.loads, lines)
        rows += [(int(record["id"]), record["status"], f"{record['_run_id']} {name}") for record in records]
    assert len(rows) == manifest["rows"]
    return rows


def _dump_state(environment: Environment) -> list[object]:
    """`dump_records` needs pg_dump and PostgreSQL's catalog, so for a warehouse this reads only the rows."""
    if environment.has_resource("warehouse"):
        return list(dump_postgres_rows(environment.warehouse))
    return list(dump_records(environment))
