"""Jobs, tables and assertions that the load tests share."""

from dataclasses import dataclass
from typing import Any

import pytest

from harness import Result, Schema, Tailrace
from harness.jobs import build_job

# Includes `segments` in the quick suite. The `route` fixture's own parameters mark it as slow.
on_every_route = pytest.mark.parametrize("route", ["native", "segments", "copy", "postgres"], indirect=True)


def limit_source_rate(tailrace: Tailrace, source: Schema, rows_per_second: int) -> None:
    """Sets `max_rows_per_second`, so that a test can observe or interrupt a running load."""
    tailrace.connections["source"] = {"url": source.url, "max_rows_per_second": rows_per_second}


def count_staged_splits(target: Schema) -> int:
    return target.count_rows("tailrace.receipts") if target.has_table("tailrace.receipts") else 0


@dataclass(frozen=True)
class Route:
    tailrace: Tailrace
    source: Schema
    target: Schema
    load_path: str

    def run(self, table: str = "orders", *arguments: str, **keys: Any) -> Result:
        return self.tailrace.run(build_job(self.source, table, load_path=self.load_path, **keys), *arguments)

    def load(self, table: str = "orders", *arguments: str, **keys: Any) -> Any:
        """Asserts that a run succeeds and uses `load_path`. Returns the table's report."""
        report = self.run(table, *arguments, **keys).expect().table
        assert (report["state"], report["load_path"]) == ("succeeded", self.load_path), report
        return report
