"""A source of orders, and the job that loads it with `mode: history` or `deletes: mark`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytest

from harness import Result, Schema, Tailrace
from harness.jobs import Json
from harness.markers import mark_slow
from harness.queries import Row

HISTORY: Json = {"mode": "history"}
MARK: Json = {"deletes": "mark"}
THREE_ORDERS = {1: "new", 2: "new", 3: "new"}

on_both_targets = pytest.mark.parametrize("target", ["postgres", "greenplum"], indirect=True)
slow_on_greenplum = pytest.mark.parametrize("target", ["postgres", *mark_slow("greenplum")], indirect=True)
# The quick suite has each source on one target.
from_each_source_to_both_targets = pytest.mark.parametrize(
    ("orders", "target"),
    [
        *(("table", "postgres"), ("cursor", "greenplum"), ("file", "postgres")),
        *mark_slow(("table", "greenplum"), ("cursor", "postgres"), ("file", "greenplum")),
    ],
    indirect=True,
)
slow_with_a_cursor = pytest.mark.parametrize("orders", ["table", *mark_slow("cursor")], indirect=True)
slow_from_other_sources = pytest.mark.parametrize("orders", ["table", *mark_slow("cursor", "file")], indirect=True)
with_each_retention = pytest.mark.parametrize("retention", [HISTORY, MARK], ids=["history", "mark"])


def get_end_column(retention: Json) -> str:
    return "_valid_to" if retention == HISTORY else "_deleted_at"


class Orders(ABC):
    """Keyword arguments are table keys, which apply to one call, on top of `keys`. None unsets a key."""

    def __init__(self, target: Schema, tailrace: Tailrace, keys: Json) -> None:
        self.target = target
        self.tailrace = tailrace
        self.keys = keys | {"into": target.qualify_table("orders")}

    @abstractmethod
    def set_rows(self, statuses: Mapping[int, str | None]) -> None:
        """Makes the source have exactly these ids."""

    def call(self, command: str, *arguments: str, **keys: Any) -> Result:
        """Runs a command with --json, without checking its exit status."""
        entry = {key: value for key, value in (self.keys | keys).items() if value is not None}
        return self.tailrace.call(command, self.tailrace.write_job_file({"tables": [entry]}), "--json", *arguments)

    def load(self, *arguments: str, **keys: Any) -> Any:
        return self.call("run", *arguments, **keys).expect().table

    def load_rows(self, statuses: Mapping[int, str | None], *arguments: str, **keys: Any) -> Any:
        self.set_rows(statuses)
        return self.load(*arguments, **keys)

    def load_expecting_error(self, *arguments: str, **keys: Any) -> str:
        """Asserts that a run fails and leaves the target's rows unchanged. Returns the error."""
        checksum = self.target.compute_checksum("orders")
        report = self.call("run", *arguments, **keys).expect(1).table
        assert self.target.compute_checksum("orders") == checksum
        return str(report["error"])

    def fetch_rows(self, *columns: str) -> list[Row]:
        """Replaces each time with the number, from 1, of the load whose snapshot was taken at that time."""
        times = self.target.fetch_column("select snapshot_at from tailrace.loads order by published_at")
        load_numbers = {time: number for number, time in enumerate(times, start=1)}
        order = ", ".join(f"{column} nulls first" for column in ("id", "_valid_from") if column in columns)
        rows = self.target.fetch_rows(f"select {', '.join(columns)} from orders order by {order}")
        return [tuple(load_numbers.get(value, value) for value in row) for row in rows]

    def fetch_versions(self) -> list[Row]:
        return self.fetch_rows("id", "status", "_valid_from", "_valid_to")

    def fetch_marks(self) -> list[Row]:
        return self.fetch_rows("id", "status", "_deleted_at")

    def fetch_current_rows(self, retention: Json) -> list[Row]:
        return self.target.fetch_rows(
            f"select id, status from orders where {get_end_column(retention)} is null order by id"
        )


class TableOrders(Orders):
    def __init__(self, target: Schema, tailrace: Tailrace, source: Schema) -> None:
        super().__init__(target, tailrace, {"from": source.qualify_table("orders")})
        self.source = source
        source.execute("create table orders (id int primary key, status text, revision serial)")

    def set_rows(self, statuses: Mapping[int, str | None]) -> None:
        self.source.execute("delete from orders where id <> all (%s::int[])", [list(statuses)])
        self.source.execute(
            """insert into orders select * from unnest(%s::int[], %s::text[])
            on conflict (id) do update set status = excluded.status, revision = excluded.revision
            where orders.status is distinct from excluded.status""",
            [list(statuses), list(statuses.values())],
        )


class CursorOrders(TableOrders):
    def __init__(self, target: Schema, tailrace: Tailrace, source: Schema) -> None:
        super().__init__(target, tailrace, source)
        self.keys["cursor"] = "revision"


class FileOrders(Orders):
    """Each call of `set_rows` overwrites one file."""

    def __init__(self, target: Schema, tailrace: Tailrace, directory: Path) -> None:
        columns = {"id": "integer", "status": "text"}
        super().__init__(target, tailrace, {"from": "orders.csv", "key": "id", "columns": columns, "deletes": True})
        self._file = directory / "orders.csv"
        tailrace.connections["source"] = directory.as_uri()

    def set_rows(self, statuses: Mapping[int, str | None]) -> None:
        self._file.write_text("id,status\n" + "".join(f"{id},{status or ''}\n" for id, status in statuses.items()))
