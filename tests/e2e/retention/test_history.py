"""`mode: history` for full loads, cursor loads and files. Times are shown as the numbers of loads."""

import pytest

from e2e.retention.orders import (
    HISTORY,
    THREE_ORDERS,
    Orders,
    TableOrders,
    from_each_source_to_both_targets,
    slow_from_other_sources,
    slow_on_greenplum,
    slow_with_a_cursor,
)
from harness.assertions import assert_contains
from harness.catalog import get_column_types


@pytest.fixture(autouse=True)
def set_history_mode(orders: Orders) -> None:
    orders.keys |= HISTORY


@from_each_source_to_both_targets
def test_each_change_ends_a_version_at_the_snapshot_time(orders: Orders) -> None:
    orders.load_rows(THREE_ORDERS)

    report = orders.load_rows({1: "paid", 3: "new", 4: None})
    assert (report["rows"], report["deleted"]) == (2, 1)
    report = orders.load_rows({1: "new", 2: "new", 3: "new", 4: None})
    assert (report["rows"], report["deleted"]) == (2, 0)

    assert orders.fetch_versions() == [
        (1, "new", 1, 2),
        (1, "paid", 2, 3),
        (1, "new", 3, None),
        (2, "new", 1, 2),
        (2, "new", 3, None),
        (3, "new", 1, None),
        (4, None, 2, None),
    ]
    types = get_column_types(orders.target, "orders")
    assert (types["_valid_from"], types["_valid_to"]) == ("timestamp with time zone",) * 2


@slow_on_greenplum
@slow_from_other_sources
def test_reading_unchanged_rows_again_adds_no_version(orders: Orders) -> None:
    orders.load_rows(THREE_ORDERS)
    orders.load_rows({1: "paid", 2: "new"})
    versions = orders.fetch_versions()

    for arguments in ([], ["--backfill"]):
        report = orders.load(*arguments)
        assert (report["rows"], report["deleted"]) == (0, 0)

    assert orders.fetch_versions() == versions


@pytest.mark.slow
@slow_on_greenplum
@slow_from_other_sources
def test_an_emptied_source_ends_every_version(orders: Orders) -> None:
    orders.load_rows({1: "new"})
    orders.load_rows({1: "paid"})

    assert orders.load_rows({})["deleted"] == 1

    assert orders.fetch_versions() == [(1, "new", 1, 2), (1, "paid", 2, 3)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("orders", "keys"),
    [
        pytest.param("table", {"deletes": False}, id="deletes_false"),
        pytest.param("table", {"where": "id < 10"}, id="where"),
        pytest.param("file", {"deletes": None}, id="file"),
        pytest.param("cursor", {"max_rejects": 1}, id="max_rejects"),
    ],
    indirect=["orders"],
)
def test_an_absent_key_stays_current_without_deletes(orders: Orders, keys: dict[str, object]) -> None:
    orders.keys |= keys
    orders.load_rows({1: "new", 2: "new"})

    orders.load_rows({1: "paid"})

    assert orders.fetch_versions() == [(1, "new", 1, 2), (1, "paid", 2, None), (2, "new", 1, None)]


@pytest.mark.slow
def test_a_change_of_an_unselected_column_adds_no_version(orders: TableOrders) -> None:
    orders.keys["select"] = ["id", "status"]
    orders.load_rows({1: "new"})
    orders.source.execute("update orders set revision = default")

    orders.load()

    assert orders.fetch_versions() == [(1, "new", 1, None)]


@pytest.mark.slow
@slow_on_greenplum
def test_null_and_the_empty_string_are_different_versions(orders: Orders) -> None:
    orders.keys["select"] = ["id", "status"]
    for status in (None, "", None):
        orders.load_rows({1: status})

    assert orders.fetch_versions() == [(1, None, 1, 2), (1, "", 2, 3), (1, None, 3, None)]


@slow_on_greenplum
def test_a_key_that_is_null_or_repeated_has_one_current_version(orders: TableOrders) -> None:
    orders.source.execute("""
        alter table orders drop constraint orders_pkey, alter id drop not null;
        insert into orders values (null, 'new'), (1, 'draft'), (1, 'new'), (2, 'new')
    """)
    orders.keys |= {"key": "id", "version_by": "revision"}
    orders.load()
    orders.source.execute("insert into orders values (null, 'sent'), (null, 'paid'), (1, 'sent'), (1, 'paid')")

    orders.load()
    orders.load()

    assert orders.fetch_versions() == [
        (None, "new", 1, 2),
        (None, "paid", 2, None),
        (1, "new", 1, 2),
        (1, "paid", 2, None),
        (2, "new", 1, None),
    ]


@pytest.mark.slow
@slow_on_greenplum
def test_a_row_with_a_lower_version_by_value_is_ignored(orders: TableOrders) -> None:
    orders.keys["version_by"] = "revision"
    orders.load_rows({1: "new"})
    orders.source.execute("update orders set status = 'stale', revision = 0")

    orders.load()

    assert orders.fetch_versions() == [(1, "new", 1, None)]


@pytest.mark.slow
@slow_on_greenplum
@slow_with_a_cursor
def test_a_new_column_adds_a_version_only_where_it_has_a_value(orders: TableOrders) -> None:
    orders.load_rows({1: "new", 2: "new"})
    orders.source.execute("alter table orders add note text; update orders set note = 'gift' where id = 2")

    orders.load()

    assert orders.fetch_rows("id", "note", "_valid_from", "_valid_to") == [
        (1, None, 1, None),
        (2, None, 1, 2),
        (2, "gift", 2, None),
    ]


@slow_on_greenplum
@slow_from_other_sources
def test_a_merged_table_switches_to_history(orders: Orders) -> None:
    orders.load_rows(THREE_ORDERS, mode="merge", deletes=True)

    orders.load_rows({1: "paid", 3: "new"}, max_shrink="50%")

    # The time from which the earlier rows were valid is unknown.
    assert orders.fetch_versions() == [
        (1, "new", None, 2),
        (1, "paid", 2, None),
        (2, "new", None, 2),
        (3, "new", None, None),
    ]


@pytest.mark.slow
@slow_on_greenplum
def test_a_unique_index_on_the_key_fails_the_load_and_loses_nothing(orders: Orders) -> None:
    orders.target.execute("create table orders (id int primary key, status text, revision int)")
    orders.load_rows({1: "new"}, mode="merge")
    orders.set_rows({1: "paid"})

    assert_contains(orders.load_expecting_error(), "orders_pkey")


@pytest.mark.slow
@slow_on_greenplum
def test_audit_columns_describe_the_load_that_inserted_each_version(orders: Orders) -> None:
    orders.keys["audit_columns"] = ["_run_id", "_loaded_at"]
    orders.load_rows(THREE_ORDERS, "--run-id", "first")

    orders.load_rows({1: "paid", 3: "new"}, "--run-id", "second")

    assert orders.fetch_rows("id", "_run_id", "_valid_from", "_valid_to") == [
        (1, "first", 1, 2),
        (1, "second", 2, None),
        (2, "first", 1, 2),
        (3, "first", 1, None),
    ]
    assert orders.target.fetch_value("select count(distinct _loaded_at) from orders") == 2


@slow_on_greenplum
def test_a_target_only_column_stays_in_its_version_and_a_new_version_has_the_default(orders: Orders) -> None:
    orders.load_rows(THREE_ORDERS)
    orders.target.execute("alter table orders add review text default 'pending'; update orders set review = 'done'")

    orders.load_rows({1: "paid", 3: "new"})

    assert orders.fetch_rows("id", "review", "_valid_from", "_valid_to") == [
        (1, "done", 1, 2),
        (1, "pending", 2, None),
        (2, "done", 1, 2),
        (3, "done", 1, None),
    ]


@slow_on_greenplum
@slow_with_a_cursor
def test_repair_adds_versions_and_keeps_the_ended_ones(orders: Orders) -> None:
    orders.load_rows({1: "new", 2: "new", 3: "new", 4: "new"})
    orders.load_rows({1: "paid", 3: "new", 4: "new"})
    orders.target.execute("""
        update orders set status = 'damaged' where status = 'paid';
        delete from orders where id = 3;
        insert into orders (id, status) values (9, 'extra')
    """)
    differences = orders.call("verify").expect(1).table["detail"]["keys"]
    assert sorted(difference["key"] for difference in differences) == ["id=1", "id=3", "id=9"]

    report = orders.call("verify", "--repair").expect().table

    assert (report["rows"], report["deleted"]) == (2, 1)
    assert orders.fetch_versions() == [
        (1, "new", 1, 2),
        (1, "damaged", 2, 3),
        (1, "paid", 3, None),
        (2, "new", 1, 2),
        (3, "new", 3, None),
        (4, "new", 1, None),
        (9, "extra", None, 3),
    ]
    orders.call("verify").expect()


@pytest.mark.slow
@slow_on_greenplum
def test_repair_leaves_one_current_version_of_a_duplicated_key(orders: Orders) -> None:
    orders.load_rows(THREE_ORDERS)
    orders.target.execute("insert into orders select * from orders where id = 2")

    orders.call("verify", "--repair").expect()

    assert orders.fetch_current_rows(HISTORY) == list(THREE_ORDERS.items())
