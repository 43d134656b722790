"""A test case for one entity: two rounds of table changes and events, and the expected core rows after each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.queries import Row

PLAIN_TABLE = "id int primary key, name text"
PLAIN_EVENTS = {"columns": {"id": "int", "name": "text"}, "delete_when": {"op": "DELETE"}}


@dataclass(frozen=True)
class Event:
    """`fields=None` is a tombstone. `aggregate` is an index into `Case.aggregates`."""

    fields: Mapping[str, Any] | None
    key: str | None = None
    aggregate: int = 0
    partition: int = 0
    seconds_ago: int = 0


def build_upsert_event(id: int, name: str, **options: int) -> Event:
    return Event({"id": id, "name": name}, str(id), **options)


def build_delete_event(id: int) -> Event:
    return Event({"id": id, "op": "DELETE"}, str(id))


def build_tombstone(id: int) -> Event:
    return Event(None, str(id))


@dataclass(frozen=True)
class Round:
    """In order: `sql` in the source, events `before` the table's load, `after` it, `target_sql` in the target.

    In both kinds of SQL, THIS is the case's table.
    """

    sql: str = ""
    before: Sequence[Event] = ()
    after: Sequence[Event] = ()
    target_sql: str = ""
    expected_rows: Sequence[Row] = ()
    selected_columns: str = "id, name"


@dataclass(frozen=True)
class Case:
    """`name` is that of the entity, its table and its model. `table` is the columns' DDL, or None for no table."""

    name: str
    first: Round
    second: Round
    table: str | None = PLAIN_TABLE
    keys: Mapping[str, Any] = field(default_factory=dict)
    aggregates: Sequence[Mapping[str, Any]] = ()

    def build_table_entries(self) -> list[dict[str, Any]]:
        entry = {"from": f"public.{self.name}", "into": f"raw.{self.name}", "entity": self.name, **self.keys}
        return [entry] if self.table else []

    def build_aggregate_entries(self) -> list[dict[str, Any]]:
        return [
            {"from": f"{self.name}_{index}", "into": f"bus.{self.name}_{index}", "entity": self.name, **keys}
            for index, keys in enumerate(self.aggregates)
        ]
