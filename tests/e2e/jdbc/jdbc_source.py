"""Helpers that load from a test's schema in a JDBC source. Names are quoted, so the SQL works in every database."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pytest

from harness import Result, Schema, Tailrace, quote
from harness.catalog import get_column_types

# Column name to (source type, target type, SQL literal to expected text).
Samples = Mapping[str, tuple[str, str, Mapping[str, str]]]


def parametrize_databases(*databases: str, slow: Sequence[str] = ()) -> pytest.MarkDecorator:
    """Runs a test against each of `databases`, and against each of `slow` only in the slow suite."""
    slow_parameters = [pytest.param(database, marks=pytest.mark.slow) for database in slow]
    return pytest.mark.parametrize("jdbc_source", [*databases, *slow_parameters], indirect=True)


def format_timestamp(day: int, fraction: str = "") -> str:
    return f"cast('2024-01-{day:02} 12:00:00{fraction}' as timestamp)"


@dataclass(frozen=True)
class JdbcSource:
    tailrace: Tailrace
    target: Schema
    execute: Callable[..., None]
    fetch_rows: Callable[[str], list[tuple[Any, ...]]]

    def build_entry(self, table: str = "orders", **keys: Any) -> dict[str, Any]:
        return {"from": self.target.qualify_table(table), **keys}

    def build_job(self, table: str = "orders", **keys: Any) -> dict[str, Any]:
        return {"tables": [self.build_entry(table, **keys)]}

    def run(self, table: str = "orders", *arguments: str, **keys: Any) -> Result:
        return self.tailrace.run(self.build_job(table, **keys), *arguments)

    def load(self, table: str = "orders", *arguments: str, **keys: Any) -> Any:
        return self.run(table, *arguments, **keys).expect().table

    def load_all(self, *entries: Mapping[str, Any]) -> list[Any]:
        """Loads `entries` in one run, so that they share its JVMs."""
        return self.tailrace.run({"tables": entries}).expect().report["tables"]

    def call(self, command: str, table: str = "orders", **keys: Any) -> Result:
        return self.tailrace.call(command, self.tailrace.write_job_file(self.build_job(table, **keys)), "--json")

    def configure(self, **settings: Any) -> None:
        """Updates the source connection with `settings`. None removes a setting."""
        merged = {**self.tailrace.connections["source"], **settings}
        self.tailrace.connections["source"] = {name: value for name, value in merged.items() if value is not None}

    def create_orders(self, row_count: int = 30) -> None:
        """Creates `orders` with ids from 1 to `row_count`, three `batch` values, and `updated_at` in January 1-10."""
        columns = '"id" int primary key, "batch" int, "status" varchar(20), "updated_at" timestamp'
        values = ", ".join(
            f"({n}, {n % 3}, 'заказ {n}', {format_timestamp(1 + n % 10)})" for n in range(1, row_count + 1)
        )
        self.execute(f'create table "orders" ({columns})', f'insert into "orders" values {values}')

    def assert_copied(self, table: str = "orders", into: str | None = None, columns: str = '"id", "status"') -> None:
        """Asserts that `columns` are equal in the source and the target. Supports only integer and text columns."""
        expected = _format_sorted_rows(self.fetch_rows(f"select {columns} from {quote(table)}"))
        assert expected
        assert _format_sorted_rows(self.target.fetch_rows(f"select {columns} from {quote(into or table)}")) == expected

    def create_samples(self, samples: Samples) -> None:
        """Creates `samples` with one row per value, in which the other columns are NULL."""
        columns = ", ".join(f"{quote(name)} {source_type}" for name, (source_type, _, _) in samples.items())
        cells = [(name, sql) for name, (_, _, values) in samples.items() for sql in values]
        self.execute(
            f'create table "samples" ("id" int primary key, {columns})',
            *(
                f'insert into "samples" ("id", {quote(name)}) values ({n}, {sql})'
                for n, (name, sql) in enumerate(cells)
            ),
        )

    def assert_samples(self, samples: Samples) -> None:
        assert_samples(self.target, samples)


def assert_samples(target: Schema, samples: Samples) -> None:
    types = get_column_types(target, "samples")
    with target.connect() as session:
        session.execute("set timezone = 'UTC'; set extra_float_digits = 3")

        def fetch_text_values(name: str) -> list[str]:
            query = f"select format('%s', {name}) from samples where {name} is not null order by id"
            return [text for (text,) in session.execute(query)]

        actual = {name: (types[name], fetch_text_values(quote(name))) for name in samples}
    expected = {name: (target_type, list(values.values())) for name, (_, target_type, values) in samples.items()}
    assert actual == expected, {
        name: (actual[name], expected[name]) for name in actual if actual[name] != expected[name]
    }


def _format_sorted_rows(rows: list[tuple[Any, ...]]) -> list[str]:
    return sorted(repr([None if value is None else str(value) for value in row]) for row in rows)
