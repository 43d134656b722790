"""The source table that these tests load incrementally."""

from typing import Any

import pytest

from harness import Checksum, Result, Schema
from harness.catalog import get_column_types
from harness.orders import OrdersJob

COLUMNS = "id int primary key, status text, updated_at timestamptz"
# Order n was last changed on day n of January 2024.
TEN_ROWS = "select n, 'new', timestamptz '2023-12-31 00:00+00' + n * interval '24h' from generate_series(1, 10) n"

both_modes = pytest.mark.parametrize("mode", ["append", "merge"])
# For behaviour that depends little on the target: Greenplum runs in the slow suite only.
slow_on_greenplum = pytest.mark.parametrize(
    "target", ["postgres", pytest.param("greenplum", marks=pytest.mark.slow)], indirect=True
)
# Each mode with a cursor, on each target. The quick suite has one mode for each target.
cursor_modes = pytest.mark.parametrize(
    ("mode", "target"),
    [
        ("append", "postgres"),
        ("merge", "greenplum"),
        pytest.param("append", "greenplum", marks=pytest.mark.slow),
        pytest.param("merge", "postgres", marks=pytest.mark.slow),
        pytest.param("delete_insert", "greenplum", marks=pytest.mark.slow),
        pytest.param("delete_insert", "postgres", marks=pytest.mark.slow),
    ],
    indirect=["target"],
)


def format_day(number: int) -> str:
    return f"2024-01-{number:02} 00:00:00+00"


def build_insert(order: int, on_day: int | None = None) -> str:
    return f"insert into orders values ({order}, 'new', '{format_day(on_day or order)}')"


def build_update(order: int, on_day: int, status: str = "paid") -> str:
    return f"update orders set status = '{status}', updated_at = '{format_day(on_day)}' where id = {order}"


class Orders(OrdersJob[Schema]):
    """The entry keys passed to `create` apply to every later command."""

    def create(self, columns: str = COLUMNS, rows: str = TEN_ROWS, /, **keys: Any) -> None:
        self.source.execute(f"create table orders ({columns}); insert into orders {rows}")
        self.keys |= keys

    def read_as_query(self) -> None:
        """A query has no primary key and no row versions, so only cursor values identify new rows."""
        self.keys |= {"from": None, "query": f"select * from {self.name}", "key": "id"}

    def create_target(self, columns: str, rows: str | None = None, *, greenplum: str = "distributed randomly") -> None:
        self.target.execute(f"create table orders ({columns}) {greenplum if self.target.is_greenplum else ''}")
        if rows:
            self.target.execute(f"insert into orders {rows}")

    def create_partitioned_target(self, extra_columns: str = "") -> None:
        """Creates partitions for January and February 2024 only."""
        table = f"create table orders (id int, status text, updated_at timestamptz {extra_columns})"
        january, february, march = (f"'2024-0{month}-01 00:00+00'" for month in (1, 2, 3))
        if self.target.is_greenplum:
            self.target.execute(f"""
                {table} distributed by (id) partition by range (updated_at) (
                    partition january start ({january}) end ({february}),
                    partition february start ({february}) end ({march})
                )
            """)
        else:
            self.target.execute(f"""
                {table} partition by range (updated_at);
                create table orders_1_prt_january partition of orders for values from ({january}) to ({february});
                create table orders_1_prt_february partition of orders for values from ({february}) to ({march})
            """)

    def call(self, command: str, *arguments: str, **keys: Any) -> Result:
        """Runs a command such as "plan" or "state show" on the job, whatever its exit status."""
        return self.tailrace.call(*command.split(), self.tailrace.write_job_file(self.build_job(**keys)), *arguments)

    def load(self, *arguments: str, **keys: Any) -> Any:
        report = self.call("run", "--json", *arguments, **keys).expect().table
        # Without `split_by`, a table of one page is one split, and a test of staging would not stage.
        assert report["splits"] > 1 or not (self.keys | keys).get("split_rows"), "the load was not split"
        return report

    def load_expecting_error(self, *arguments: str, **keys: Any) -> str:
        """Asserts that a run fails and leaves the target's rows and columns unchanged. Returns the error."""
        before = self._read_target_state()
        report = self.call("run", "--json", *arguments, **keys).expect(1).table
        assert self._read_target_state() == before, f"a failed run changed the target: {report}"
        return str(report["error"])

    def plan(self, *arguments: str, **keys: Any) -> Any:
        return self.call("plan", "--json", *arguments, **keys).expect().table["detail"]

    def repair(self, **keys: Any) -> Any:
        """Runs `verify --repair`, which must succeed. Returns the table's report."""
        return self.call("verify", "--repair", "--json", **keys).expect().table

    def get_position(self) -> Any:
        return self.call("state show", "--json").expect().table["detail"]["position"]

    def set_position(self, value: str) -> None:
        self.call("state set", "--table", self.name, value).expect()

    def get_column_types(self) -> dict[str, str]:
        """Returns the target's column types by name, in column order."""
        return get_column_types(self.target, "orders")

    def assert_equal(self) -> None:
        """Compares the source's columns only, since the target may have more."""
        column_names = list(get_column_types(self.source, "orders"))
        expected, actual = (
            self.source.compute_checksum("orders", column_names),
            self.target.compute_checksum("orders", column_names),
        )
        if expected != actual:
            query = f"select row({', '.join(column_names)})::text from orders"
            expected_rows, actual_rows = set(self.source.fetch_column(query)), set(self.target.fetch_column(query))
            raise AssertionError(
                f"the source has {expected.row_count} rows and the target {actual.row_count}; "
                f"missing: {sorted(expected_rows - actual_rows)[:5]}; extra: {sorted(actual_rows - expected_rows)[:5]}"
            )

    def _read_target_state(self) -> tuple[dict[str, str], Checksum] | None:
        return (
            (self.get_column_types(), self.target.compute_checksum("orders"))
            if self.target.has_table("orders")
            else None
        )
