"""Helpers that load from a PostgreSQL schema into a ClickHouse database."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from harness import BackgroundCommand, Result, Schema, Tailrace
from harness.clickhouse_database import ClickHouseDatabase
from harness.jobs import Json, build_job

# The columns of `orders`, for tables that a test creates itself.
COLUMNS = "id Int32, day Date, total Decimal(12, 2), note String"
BY_DAY = {"partition_by": "day", "order_by": "id"}

# Table keys for each way of publishing staged rows to the target table.
LOAD_VARIANTS: dict[str, Json] = {
    "replace": {},
    "replace partitioned": BY_DAY,
    "append": {"mode": "append", **BY_DAY},
    "merge": {"mode": "merge"},
    "delete_insert": {"mode": "delete_insert", "key": "day"},
}


def mark_slow(*values: object) -> Any:
    return pytest.param(*values, marks=pytest.mark.slow)


class Scenario:
    """Uses a separate ledger database, so that staging tables are isolated between tests."""

    def __init__(self, tailrace: Tailrace, source: Schema, database: ClickHouseDatabase) -> None:
        self.tailrace = tailrace
        self.source = source
        self.database = database
        self.ledger = replace(database, name=f"{database.name}_ledger")
        self.connect(database.port)

    def connect(self, port: int, **settings: object) -> None:
        url = replace(self.database, port=port).url
        self.tailrace.connections["dwh"] = {"url": url, "ledger_schema": self.ledger.name, **settings}

    def start(self, *arguments: str, failpoints: str = "", **keys: Any) -> BackgroundCommand:
        env = {"TAILRACE_FAILPOINTS": failpoints}
        return self.tailrace.start_run(build_job(self.source, **keys), *arguments, env=env)

    def run(self, *arguments: str, **keys: Any) -> Result:
        return self.start(*arguments, **keys).wait_for_result()

    def load(self, *arguments: str, **keys: Any) -> Any:
        """Runs the job, asserts that it succeeds, and returns the table's report."""
        return self.run(*arguments, **keys).expect().table

    def call(self, command: str, *arguments: str, **keys: Any) -> Result:
        return self.tailrace.call(command, self.write_job_file(**keys), "--json", *arguments)

    def write_job_file(self, **keys: Any) -> Path:
        return self.tailrace.write_job_file(build_job(self.source, **keys))

    def fetch_source_rows(self, where: str = "true") -> list[tuple[Any, ...]]:
        """Returns the sorted source rows that match `where`."""
        return sorted(self.source.fetch_rows(f"select id, day::text, total, note from orders where {where}"))

    def fetch_target_rows(self, database: ClickHouseDatabase | None = None) -> list[tuple[Any, ...]]:
        """Returns the sorted target rows, using FINAL if the table engine requires it."""
        database = database or self.database
        return sorted(database.fetch_rows(f"SELECT id, day, total, note FROM {database.get_final_relation('orders')}"))

    def update_source_rows(self) -> None:
        """Updates every source row, so that it differs from all previously loaded rows."""
        self.source.execute("update orders set total = total + 1")

    def compute_expected_rows(self, keys: Json, before: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
        """Returns the expected target rows after one more load, given the current rows `before`."""
        return sorted(before + self.fetch_source_rows()) if keys.get("mode") == "append" else self.fetch_source_rows()

    def list_staging_tables(self) -> list[str]:
        tables = self.ledger.list_tables() + self.database.list_tables()
        return [name for name in tables if name not in ("records", "rejects", "orders")]
