"""A table in MariaDB or MySQL, and the job that loads it."""

from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from typing import Any

import pytest

from harness import MySqlDatabase, Result
from harness.orders import OrdersJob
from harness.queries import Row

COLUMNS = "id int primary key, status varchar(20), updated_at datetime(6)"


def mark_slow_after(cases: Iterable[Any], quick_count: int = 1) -> list[Any]:
    """Returns `cases` as pytest parameters, with all but the first `quick_count` marked slow."""
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]), marks=[pytest.mark.slow] if n >= quick_count else []
        )
        for n, case in enumerate(cases)
    ]


# The target is PostgreSQL unless a test has one of these marks.
on_greenplum = pytest.mark.parametrize("orders_job", ["greenplum"], indirect=True)
on_both_targets = pytest.mark.parametrize("orders_job", mark_slow_after(["greenplum", "postgres"]), indirect=True)


def build_order(number: int, on_day: int | None = None, status: str = "new") -> Row:
    """By default, order n has `updated_at` set to day n of January 2024."""
    return (number, status, datetime(2024, 1, on_day or number))


TEN_ORDERS = [build_order(number) for number in range(1, 11)]


class MySqlOrdersJob(OrdersJob[MySqlDatabase]):
    """Table keys passed to `create` apply to every later call."""

    def create(self, columns: str = COLUMNS, rows: list[Row] = TEN_ORDERS, /, **keys: Any) -> None:
        self.source.execute(f"create table orders ({columns})")
        self.keys |= keys
        if rows:
            self.upsert(*rows)

    def upsert(self, *rows: Row) -> None:
        """Inserts `rows`, replacing existing rows with the same key."""
        self.source.insert("orders", rows, verb="replace")

    def call(self, command: str, *arguments: str, **keys: Any) -> Result:
        """Runs a command such as "plan" or "state show" with --json, without checking its exit status."""
        return self.tailrace.call(
            *command.split(), self.tailrace.write_job_file(self.build_job(**keys)), "--json", *arguments
        )

    def load(self, *arguments: str, **keys: Any) -> Any:
        return self.call("run", *arguments, **keys).expect().table

    def load_expecting_error(self, *arguments: str, **keys: Any) -> str:
        """Asserts that a run fails without retries and leaves the target unchanged. Returns the error."""
        before = self.fetch_target_rows()
        report = self.call("run", *arguments, **keys).expect(1).table
        assert self.fetch_target_rows() == before
        assert "gave up" not in report["error"], "a permanent error was retried as transient"
        return str(report["error"])

    def fetch_target_rows(self) -> Counter[Row]:
        return Counter(self.target.fetch_rows("select * from orders") if self.target.has_table("orders") else [])

    def assert_equal(self) -> None:
        """Compares source and target rows. Valid only for types that both drivers decode to equal Python values."""
        expected, actual = Counter(self.source.fetch_rows("select * from orders")), self.fetch_target_rows()
        missing, extra = list(expected - actual), list(actual - expected)
        assert not missing and not extra, f"{len(missing)} missing: {missing[:5]}; {len(extra)} extra: {extra[:5]}"
