"""One consumer of the source's log: its slot, its publication and its target tables."""

import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from bench.benchmark_case import expect_equal
from bench.capture.workload import SourceTable
from bench.environment import BenchmarkEnvironment
from bench.locations import DatabaseLocation
from bench.peers.pipes import build_pipe_script
from bench.table import compute_digest
from harness import Result
from harness.resource_usage import Command

Digests = Mapping[str, tuple[int, int]]


class Replica:
    """`name` is the name of the job, the slot, the publication and the target schema."""

    def __init__(
        self, environment: BenchmarkEnvironment, source: DatabaseLocation, tables: Sequence[SourceTable]
    ) -> None:
        self.name = f"replica_{uuid.uuid4().hex[:8]}"
        self.source = source
        self.target = environment.warehouse
        self.tables = tables
        self.schema = self.target.database.create_schema(self.name)
        self.job: dict[str, Any] = {
            "name": self.name,
            "source": source.name,
            "target": self.target.name,
            "capture": "log",
            "slot": self.name,
            "tables": [
                {"from": f"public.{table.name}", "into": self.schema.qualify_table(table.name)} for table in tables
            ],
        }
        self._environment = environment

    def build_run_command(self) -> Command:
        return self._environment.build_tailrace_command("run", self.job, "--json")

    def load_snapshot(self) -> None:
        """Runs the job for the first time, which creates the slot, the publication and the target tables."""
        self._environment.run_untimed(self.build_run_command())

    def create_slot(self) -> None:
        names = ", ".join(table.name for table in self.tables)
        self.source.database.execute(f"create publication {self.name} for table {names}")
        self.source.database.execute("select pg_create_logical_replication_slot(%s, 'pgoutput')", [self.name])

    def copy_tables(self) -> None:
        """Creates and fills the target tables for a peer, with the layout and the key index that Tailrace creates."""
        for table in self.tables:
            name = self.schema.qualify_table(table.name)
            layout = f"distributed by ({table.key})" if self.target.segments else ""
            self.schema.execute(f"create table {name} ({table.columns}) {layout}")
            pipe = build_pipe_script(self.source, f"public.{table.name}", self.target, name)
            self._environment.run_untimed(self._environment.build_script_command([pipe]))
            self.schema.execute(f"create index on {name} ({table.key})")

    def compute_source_digests(self) -> Digests:
        return {table.name: compute_digest(self.source.database, table.name) for table in self.tables}

    def check_tables(self, expected: Digests) -> None:
        for name, digest in expected.items():
            expect_equal(self.schema.qualify_table(name), compute_digest(self.schema, name), digest)

    def drop_tables(self) -> None:
        self.schema.execute(f"drop schema {self.name} cascade")


def expect_no_snapshot(result: Result) -> None:
    """Fails if a run has taken a new snapshot, which makes the target correct without reading the log."""
    notes = [note for table in result.report["tables"] for note in table["notes"] if "a snapshot is taken" in note]
    expect_equal("notes about new snapshots", notes, [])
