"""`max_rejects` and the rejects table."""

from typing import Any

import pytest

from e2e.daily.orders import Orders, both_modes
from harness.assertions import assert_contains
from harness.markers import on_greenplum, on_postgres

HUNDRED_ROWS = "select n, n::text from generate_series(1, 100) n"
# Each is a target column's type, and a value that is invalid for it.
INVALID_VALUES = {
    "too_long": ("varchar(3)", "'Ж\t\"long\"'"),
    "rounded": ("numeric(5,1)", "'1.25'"),
    "not_a_number": ("int", "'n/a'"),
    "not_null": ("text not null", "null"),
    "check": ("text check (code <> 'bad')", "'bad'"),
}


def read_rejected_rows(orders: Orders) -> list[Any]:
    return orders.target.fetch_column('select "row" from tailrace.rejects order by ("row"->>\'id\')::int')


def create_with_invalid_rows(orders: Orders, column_type: str = "int", value: str = "'n/a'", **keys: Any) -> None:
    """Creates 100 rows. Rows 7, 50 and 100 have `value`, which is invalid for the target's `column_type`."""
    orders.create("id int primary key, code text", HUNDRED_ROWS, **keys)
    orders.source.execute(f"update orders set code = {value} where id in (7, 50, 100)")
    orders.create_target(f"id int, code {column_type}")


@pytest.mark.parametrize(("column_type", "value"), INVALID_VALUES.values(), ids=INVALID_VALUES)
def test_a_rejected_row_is_kept_with_its_reason(orders: Orders, column_type: str, value: str) -> None:
    create_with_invalid_rows(orders, column_type, value, schema_changes="fail")
    assert_contains(orders.load_expecting_error(), "id=", "code", "max_rejects")
    report = orders.load("--run-id", "nightly", max_rejects=3)
    assert (report["rows"], report["rejected"]) == (97, 3)
    assert orders.fetch_ids() == [id for id in range(1, 100) if id not in (7, 50)]
    code = orders.source.fetch_value("select code from orders where id = 7")
    assert read_rejected_rows(orders) == [{"id": id, "code": code} for id in ("7", "50", "100")]
    metadata_query = "select distinct target, run_id, reason <> '' from tailrace.rejects"
    assert orders.target.fetch_rows(metadata_query) == [(orders.name, "nightly", True)]


@pytest.mark.parametrize("split_rows", [None, 30], ids=["direct", "staged"])
@pytest.mark.parametrize(("exceeded_limit", "sufficient_limit"), [(2, 3), ("2.9%", "3%")], ids=["rows", "share"])
def test_the_limit_is_for_the_whole_table(
    orders: Orders, exceeded_limit: int | str, sufficient_limit: int | str, split_rows: int | None
) -> None:
    create_with_invalid_rows(orders, split_rows=split_rows, split_by="id")
    assert_contains(orders.load_expecting_error(max_rejects=exceeded_limit), "max_rejects", "n/a")
    assert orders.load("--run-id", "second", max_rejects=sufficient_limit)["rejected"] == 3
    assert orders.target.count_rows("tailrace.rejects where run_id = 'second'") == 3
    assert orders.target.fetch_column("select distinct column_name from tailrace.rejects") == ["code"]


@on_greenplum
def test_rejects_are_recorded_with_load_path_segments(orders: Orders) -> None:
    create_with_invalid_rows(orders, load_path="segments", max_rejects=3)
    assert orders.load()["rejected"] == 3
    assert (orders.target.count_rows("orders"), len(read_rejected_rows(orders))) == (97, 3)


@both_modes
def test_a_rejected_row_is_loaded_after_it_is_corrected(orders: Orders, mode: str) -> None:
    create_with_invalid_rows(orders, mode=mode, cursor="id", max_rejects=3)
    orders.load()
    assert orders.load()["rejected"] == 0
    orders.source.execute("update orders set code = id where code = 'n/a'; insert into orders values (101, 'n/a')")
    report = orders.load()
    assert (report["rows"], report["rejected"]) == (3, 1)
    assert orders.fetch_ids() == list(range(1, 101))
    assert [row["id"] for row in read_rejected_rows(orders)] == ["7", "50", "100", "101"]


@pytest.mark.parametrize("mode", ["merge", "delete_insert"])
def test_a_rejected_update_leaves_the_old_row(orders: Orders, mode: str) -> None:
    orders.create("id int primary key, code text", HUNDRED_ROWS, mode=mode, key="id", max_rejects=1)
    orders.create_target("id int, code int check (code > 0)")
    orders.load()
    orders.source.execute("update orders set code = '-1' where id = 7; update orders set code = '800' where id = 8")
    assert orders.load()["rejected"] == 1
    assert orders.target.fetch_column("select code from orders where id in (7, 8) order by id") == [7, 800]


@pytest.mark.parametrize("mode", ["replace", "merge"])
def test_a_row_with_no_matching_partition_is_rejected(orders: Orders, mode: str) -> None:
    orders.create(mode=mode, max_rejects=1)
    orders.create_partitioned_target()
    orders.load()
    orders.source.execute("insert into orders values (11, 'new', '2031-01-01')")
    assert orders.load()["rejected"] == 1
    assert orders.fetch_ids() == list(range(1, 11))
    assert_contains(orders.target.fetch_value("select reason from tailrace.rejects"), "partition")


@on_postgres
def test_repeating_a_run_id_duplicates_no_rejects(orders: Orders) -> None:
    create_with_invalid_rows(orders, max_rejects=3)
    for _ in range(2):
        assert orders.load("--run-id", "nightly")["rejected"] == 3
    assert len(read_rejected_rows(orders)) == 3
