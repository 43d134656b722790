"""A cursor load detects DDL that changes the source's values but not its cursor values."""

import pytest

from e2e.daily.orders import (
    COLUMNS,
    TEN_ROWS,
    Orders,
    both_modes,
    build_insert,
    build_update,
    cursor_modes,
    slow_on_greenplum,
)
from harness.assertions import assert_contains

SWAP_SQL = "alter table orders rename to retired; alter table rebuilt rename to orders"


def create_with_replacement(orders: Orders, **keys: object) -> None:
    """`rebuilt` is written before the first load, so its transaction ids are below the saved position."""
    orders.source.execute(f"create table rebuilt ({COLUMNS}); insert into rebuilt {TEN_ROWS}")
    orders.source.execute("update rebuilt set status = 'rebuilt' where id <= 4")
    orders.create(key="id", cursor="updated_at", **keys)


@cursor_modes
def test_a_table_swapped_by_rename_is_read_again(orders: Orders, mode: str) -> None:
    create_with_replacement(orders, mode=mode)
    orders.load()
    orders.source.execute(SWAP_SQL)

    orders.load_and_compare()

    assert orders.target.count_rows("orders where status = 'rebuilt'") == 4
    assert orders.load_and_compare()["rows"] == 0


@slow_on_greenplum
def test_a_swap_with_deletes_removes_the_rows_that_the_new_table_lacks(orders: Orders) -> None:
    create_with_replacement(orders, mode="merge", deletes=True)
    orders.source.execute("delete from rebuilt where id > 8")
    orders.load()
    orders.source.execute(SWAP_SQL)

    report = orders.load_and_compare()

    assert (report["rows"], report["deleted"]) == (4, 2)


@cursor_modes
def test_a_column_dropped_and_added_again_is_read_again(orders: Orders, mode: str) -> None:
    orders.create(mode=mode, key="id", cursor="updated_at")
    orders.load()
    orders.source.execute("alter table orders drop status; alter table orders add status text default 'reset'")

    report = orders.load_and_compare()

    assert orders.target.fetch_column("select distinct status from orders") == ["reset"]
    assert_contains(" ".join(report["notes"]), "status")


@slow_on_greenplum
@pytest.mark.parametrize(
    "change",
    [
        "alter table orders drop status; alter table orders add status text",
        "alter table orders alter status type text using upper(status)",
        "alter table orders rename status to t; alter table orders rename label to status;"
        " alter table orders rename t to label",
    ],
    ids=["added_again_as_null", "rewritten", "names_exchanged"],
)
@pytest.mark.parametrize("find_backdated", [pytest.param(True, marks=pytest.mark.slow), False])
def test_values_changed_by_ddl_are_read_again(orders: Orders, change: str, find_backdated: bool) -> None:
    orders.create(mode="merge", cursor="updated_at", find_backdated=find_backdated)
    orders.source.execute("alter table orders add label text default 'label'")
    orders.load()
    orders.source.execute(change)

    assert orders.load_and_compare()["rows"] == 10


@slow_on_greenplum
def test_a_renamed_enum_label_is_read_again(orders: Orders) -> None:
    orders.source.execute("create type stage as enum ('new', 'paid')")
    orders.create(COLUMNS.replace("text", "stage"), mode="merge", cursor="updated_at")
    orders.load()
    orders.source.execute("alter type stage rename value 'new' to 'open'")

    orders.load()

    assert orders.target.fetch_rows("select status, count(*) from orders group by 1") == [("open", 10)]


@slow_on_greenplum
@pytest.mark.parametrize("constraint", ["primary key", ""], ids=["key", "no_key"])
def test_a_rewrite_that_changes_no_value_appends_nothing(orders: Orders, constraint: str) -> None:
    orders.create(COLUMNS.replace("primary key", constraint), mode="append", cursor="updated_at")
    orders.load()
    orders.source.execute("vacuum full orders")
    orders.source.execute(build_insert(11))

    assert orders.load_and_compare()["rows"] == 1


@cursor_modes
def test_a_new_column_is_filled_and_no_history_is_deleted(orders: Orders, mode: str) -> None:
    orders.create(mode=mode, key="id", cursor="updated_at")
    orders.load()
    orders.source.execute("delete from orders where id = 1; alter table orders add region text default 'юг'")

    report = orders.load()

    assert orders.target.fetch_rows("select id, region from orders order by id") == [
        (1, None),
        *((id, "юг") for id in range(2, 11)),
    ]
    assert "--full-refresh" not in " ".join(report["notes"])


@slow_on_greenplum
def test_a_new_column_keeps_older_row_versions_in_append_mode(orders: Orders) -> None:
    orders.create(mode="append", cursor="updated_at")
    orders.load()
    orders.source.execute(build_update(3, on_day=11))
    orders.load()
    orders.source.execute("alter table orders add double_id int generated always as (id * 2) stored")

    orders.load()

    versions_query = "select status, double_id from orders where id = 3 order by updated_at"
    assert orders.target.fetch_rows(versions_query) == [("new", None), ("paid", 6)]
    assert orders.target.count_rows("orders where double_id = id * 2") == 10


@slow_on_greenplum
def test_a_new_column_is_filled_in_rows_without_a_key(orders: Orders) -> None:
    rows = "values ('2024-01-01', 'click'), ('2024-01-01', 'click'), ('2024-01-02', 'view')"
    orders.create("day date, event text", rows, mode="append", cursor="day")
    orders.load()
    orders.source.execute("alter table orders add region text default 'юг'")

    orders.load_and_compare()

    assert orders.target.count_rows("orders where region = 'юг'") == 3


@slow_on_greenplum
def test_a_column_added_to_select_is_filled(orders: Orders) -> None:
    orders.create(mode="merge", cursor="updated_at")
    orders.load(select=["id", "updated_at"])

    assert orders.load_and_compare(select=["id", "updated_at", "status"])["rows"] == 10


@slow_on_greenplum
def test_a_redefined_view_is_read_again(orders: Orders) -> None:
    orders.create(mode="merge", key="id", cursor="updated_at")
    orders.source.execute("create view orders_view as select id, status, updated_at from orders where id > 2")
    orders.keys["from"] = orders.source.qualify_table("orders_view")
    orders.load()
    orders.source.execute(
        "create or replace view orders_view as select id, upper(status) status, updated_at from orders"
    )

    orders.load()

    assert orders.target.fetch_rows("select id, status from orders order by id") == [(id, "NEW") for id in range(1, 11)]


@slow_on_greenplum
def test_a_refreshed_materialized_view_is_read_again(orders: Orders) -> None:
    orders.create(mode="merge", key="id", cursor="updated_at", find_backdated=False)
    orders.source.execute("create materialized view orders_view as select * from orders")
    orders.keys["from"] = orders.source.qualify_table("orders_view")
    orders.load()
    orders.source.execute("update orders set status = 'paid' where id = 2; refresh materialized view orders_view")

    assert orders.load_and_compare()["rows"] == 1


@both_modes
@slow_on_greenplum
def test_an_emptied_target_is_filled_again(orders: Orders, mode: str) -> None:
    orders.create(mode=mode, cursor="updated_at")
    orders.load()
    orders.target.execute("truncate orders")

    assert orders.load_and_compare()["rows"] == 10
