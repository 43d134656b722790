"""`deletes: mark` for full loads, cursor loads and files. Times are shown as the numbers of loads."""

import pytest

from e2e.retention.orders import (
    MARK,
    THREE_ORDERS,
    Orders,
    TableOrders,
    from_each_source_to_both_targets,
    slow_from_other_sources,
    slow_on_greenplum,
    slow_with_a_cursor,
)
from harness.catalog import get_column_types


@pytest.fixture(autouse=True)
def set_deletes_to_mark(orders: Orders) -> None:
    orders.keys |= MARK


@from_each_source_to_both_targets
def test_a_deleted_row_is_marked_once_and_a_reinserted_key_is_unmarked(orders: Orders) -> None:
    orders.load_rows({1: "new", 2: "new", 3: "new", 4: "new", 5: "new"})

    assert orders.load_rows({1: "paid", 5: "new"})["deleted"] == 3
    assert orders.fetch_marks() == [(1, "paid", None), (2, "new", 2), (3, "new", 2), (4, "new", 2), (5, "new", None)]

    assert orders.load_rows({1: "paid", 2: "new", 3: "restored"})["deleted"] == 1
    assert orders.fetch_marks() == [
        (1, "paid", None),
        (2, "new", None),
        (3, "restored", None),
        (4, "new", 2),
        (5, "new", 3),
    ]
    assert get_column_types(orders.target, "orders")["_deleted_at"] == "timestamp with time zone"


@pytest.mark.slow
@slow_on_greenplum
@slow_with_a_cursor
def test_a_row_that_returns_with_identical_values_is_unmarked(orders: TableOrders) -> None:
    orders.load_rows({1: "new", 2: "new"})
    orders.source.execute("create table archive as select * from orders where id = 1; delete from orders where id = 1")
    orders.load()
    orders.source.execute("insert into orders select * from archive")

    orders.load()

    assert orders.fetch_marks() == [(1, "new", None), (2, "new", None)]


@slow_on_greenplum
@slow_from_other_sources
def test_a_merged_table_switches_to_marks(orders: Orders) -> None:
    orders.load_rows(THREE_ORDERS, mode="merge", deletes=True)

    orders.load_rows({1: "paid", 3: "new"}, max_shrink="50%")

    assert orders.fetch_marks() == [(1, "paid", None), (2, "new", 2), (3, "new", None)]


@slow_on_greenplum
def test_a_target_only_column_survives_an_update_a_mark_and_a_reinsert(orders: Orders) -> None:
    orders.load_rows(THREE_ORDERS)
    orders.target.execute("alter table orders add review text default 'pending'; update orders set review = 'done'")

    orders.load_rows({1: "paid"})
    orders.load_rows({1: "paid", 2: "restored", 4: "new"})

    assert orders.fetch_rows("id", "status", "review", "_deleted_at") == [
        (1, "paid", "done", None),
        (2, "restored", "done", None),
        (3, "new", "done", 2),
        (4, "new", "pending", None),
    ]


@pytest.mark.slow
@slow_on_greenplum
@pytest.mark.parametrize("orders", ["cursor"], indirect=True)
def test_a_mark_does_not_change_the_audit_columns(orders: Orders) -> None:
    orders.keys["audit_columns"] = ["_run_id"]
    orders.load_rows(THREE_ORDERS, "--run-id", "first")

    orders.load_rows({1: "paid", 3: "new"}, "--run-id", "second")

    assert orders.fetch_rows("id", "_run_id", "_deleted_at") == [
        (1, "second", None),
        (2, "first", 2),
        (3, "first", None),
    ]


@slow_on_greenplum
@slow_with_a_cursor
def test_repair_corrects_the_marks_and_deletes_no_row(orders: Orders) -> None:
    orders.load_rows({1: "new", 2: "new", 3: "new", 4: "new"})
    orders.load_rows({1: "new", 3: "new", 4: "new"})
    orders.target.execute("""
        update orders set status = 'damaged' where id = 1;
        update orders set _deleted_at = now() where id = 3;
        insert into orders (id, status) values (9, 'extra')
    """)
    differences = orders.call("verify").expect(1).table["detail"]["keys"]
    assert sorted(difference["key"] for difference in differences) == ["id=1", "id=3", "id=9"]

    report = orders.call("verify", "--repair").expect().table

    assert (report["rows"], report["deleted"]) == (2, 1)
    assert orders.fetch_marks() == [
        (1, "new", None),
        (2, "new", 2),
        (3, "new", None),
        (4, "new", None),
        (9, "extra", 3),
    ]
    orders.call("verify").expect()
