"""The `orders` test table, and a job that loads it under the same name."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from harness import MySqlDatabase, Schema, Tailrace

ORDERS_COLUMNS = "id integer, day date, total numeric(12,2), note text"


@dataclass
class OrdersJob[Source: (Schema, MySqlDatabase)](ABC):
    """Keyword arguments are table keys, which apply to one call, on top of `keys`. None unsets a key."""

    source: Source
    target: Schema
    tailrace: Tailrace
    keys: dict[str, Any] = field(default_factory=dict)

    @abstractmethod
    def load(self, *arguments: str, **keys: Any) -> Any:
        """Runs the job, asserts that it succeeds, and returns the table's report."""

    @abstractmethod
    def assert_equal(self) -> None: ...

    @property
    def name(self) -> str:
        return self.source.qualify_table("orders")

    def build_job(self, **keys: Any) -> dict[str, Any]:
        entry = {"from": self.name, "into": self.name} | self.keys | keys
        return {"tables": [{key: value for key, value in entry.items() if value is not None}]}

    def load_and_compare(self, *arguments: str, **keys: Any) -> Any:
        """Calls `load`, and asserts that the target equals the source."""
        report = self.load(*arguments, **keys)
        self.assert_equal()
        return report

    def fetch_ids(self) -> list[int]:
        return self.target.fetch_column("select id from orders order by id")


def create_orders(source: Schema, rows: int = 1000, table: str = "orders", note_bytes: int = 0) -> None:
    """Creates `table` with ids from 1, distributed evenly over the first four days of 2024."""
    source.execute(f"""
        create table {table} ({ORDERS_COLUMNS}, primary key (id));
        insert into {table}
        select n, date '2024-01-01' + n % 4, n * 1.25, 'заказ ' || n || repeat('.', {note_bytes})
        from generate_series(1, {rows}) n
    """)


def create_large_orders(source: Schema) -> None:
    """Creates a table that is large enough for `load_path: auto` to choose the segments."""
    create_orders(source, 12_000, note_bytes=1000)
