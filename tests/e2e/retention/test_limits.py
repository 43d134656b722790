"""`verify`, `max_shrink` and refusals, which are the same for `mode: history` and `deletes: mark`."""

from typing import Any

import pytest

from e2e.retention.orders import (
    HISTORY,
    MARK,
    THREE_ORDERS,
    Orders,
    TableOrders,
    get_end_column,
    slow_from_other_sources,
    slow_on_greenplum,
    with_each_retention,
)
from harness import Schema, Tailrace
from harness.assertions import assert_contains, assert_table_failed
from harness.catalog import get_column_types
from harness.clickhouse import ClickHouse
from harness.jobs import Json, build_job
from harness.markers import mark_slow
from harness.orders import create_orders


@slow_on_greenplum
@with_each_retention
def test_verify_compares_only_the_current_rows(orders: Orders, retention: Json) -> None:
    orders.keys |= retention
    orders.load_rows(THREE_ORDERS)
    orders.load_rows({1: "paid", 3: "new"})
    orders.target.execute(f"update orders set status = 'edited' where {get_end_column(retention)} is not null")

    orders.call("verify").expect()

    orders.set_rows({1: "paid", 2: "new", 3: "new"})
    assert [key["key"] for key in orders.call("verify").expect(1).table["detail"]["keys"]] == ["id=2"]


@with_each_retention
def test_verify_compares_a_merged_table_before_its_first_load_with_the_retention(
    orders: Orders, retention: Json
) -> None:
    orders.load_rows(THREE_ORDERS, mode="merge")

    assert orders.call("verify", **retention).expect().table["detail"]["keys"] == []


@slow_on_greenplum
@slow_from_other_sources
@with_each_retention
def test_max_shrink_counts_only_the_current_rows(orders: Orders, retention: Json) -> None:
    orders.keys |= retention
    orders.load_rows(dict.fromkeys(range(20), "new"))
    orders.load_rows(dict.fromkeys(range(4), "new"))
    orders.keys["max_shrink"] = "30%"

    orders.set_rows({0: "new", 1: "new"})
    assert_contains(orders.load_expecting_error(), "max_shrink")

    assert orders.load_rows({0: "paid", 1: "paid", 2: "paid"})["deleted"] == 1


@slow_on_greenplum
@pytest.mark.parametrize(
    ("retention", "other_keys"),
    [
        (HISTORY, {"mode": "merge"}),
        (MARK, {"mode": "replace"}),
        *mark_slow(
            (HISTORY, {"mode": "replace"}),
            (HISTORY, {"mode": "append"}),
            (HISTORY, MARK),
            (MARK, HISTORY),
            (MARK, {"mode": "merge", "deletes": True}),
        ),
    ],
    ids=lambda keys: "_".join(map(str, keys.values())),
)
def test_leaving_a_retention_needs_a_full_refresh(orders: Orders, retention: Json, other_keys: Json) -> None:
    orders.load_rows(THREE_ORDERS, **retention)
    orders.load_rows({1: "paid"}, **retention)
    ((key, value),) = retention.items()

    assert_contains(orders.load_expecting_error(**other_keys), f"`{key}: {value}`", "--full-refresh")
    assert_table_failed(orders.call("plan", **other_keys), "--full-refresh")

    orders.load("--full-refresh", **other_keys)
    assert orders.fetch_rows("id", "status") == [(1, "paid")]
    orders.load(**other_keys)


@pytest.mark.slow
@slow_on_greenplum
@with_each_retention
def test_a_full_refresh_deletes_the_retained_rows(orders: Orders, retention: Json) -> None:
    orders.keys |= retention
    orders.load_rows(THREE_ORDERS)
    orders.load_rows({1: "paid"})

    orders.load("--full-refresh")

    assert orders.fetch_rows("id", "status", get_end_column(retention)) == [(1, "paid", None)]


@pytest.mark.slow
@with_each_retention
def test_a_source_column_with_a_reserved_name_is_refused(orders: TableOrders, retention: Json) -> None:
    column = get_end_column(retention)
    orders.set_rows({1: "new"})
    orders.source.execute(f"alter table orders add {column} timestamptz default now()")

    assert_table_failed(orders.call("run", **retention), f'"{column}"', "`select`")

    orders.load(select=["id", "status"], **retention)
    assert orders.fetch_current_rows(retention) == [(1, "new")]


@pytest.mark.slow
@with_each_retention
def test_a_table_without_a_key_is_refused(orders: TableOrders, retention: Json) -> None:
    orders.source.execute("alter table orders drop constraint orders_pkey")

    assert_table_failed(orders.call("run", **retention), "`key`")

    assert orders.target.list_tables() == []


@pytest.mark.parametrize(
    ("orders", "keys", "expected_error"),
    [
        ("table", HISTORY | MARK, "remove `deletes: mark`"),
        ("table", MARK | {"mode": "append"}, "`deletes` needs `mode: merge`"),
        ("table", MARK | {"max_rejects": 1}, "`deletes` cannot go with `max_rejects`"),
        ("table", MARK | {"schema_changes": "recreate"}, "`schema_changes: recreate` would lose"),
        ("table", HISTORY | {"schema_changes": "recreate"}, "`schema_changes: recreate` would lose"),
        ("table", HISTORY | {"replace_where": "id > 1"}, "`replace_where`"),
        ("table", {"mode": "merge", "deletes": "soft"}, "mark"),
        ("file", HISTORY | {"key": None}, "needs a `key`"),
        ("file", MARK | {"archive": "done"}, "`deletes` cannot go with `archive`"),
    ],
    indirect=["orders"],
)
def test_conflicting_keys_are_refused(orders: Orders, keys: dict[str, Any], expected_error: str) -> None:
    assert_contains(orders.call("run", **keys).expect(2).stderr, expected_error)


@pytest.mark.slow
def test_a_default_of_mark_applies_only_to_merged_entries(tailrace: Tailrace, source: Schema, target: Schema) -> None:
    create_orders(source, 3)
    modes = {"implied": {}, "replaced": {"mode": "replace"}, "versioned": HISTORY}
    tables = [
        {"from": source.qualify_table("orders"), "into": target.qualify_table(name), **keys}
        for name, keys in modes.items()
    ]

    tailrace.run({"defaults": MARK, "tables": tables}).expect()

    added_columns = [[column for column in get_column_types(target, name) if column.startswith("_")] for name in modes]
    assert added_columns == [["_deleted_at"], [], ["_valid_from", "_valid_to"]]


@pytest.mark.slow
def test_clickhouse_is_refused(tailrace: Tailrace, source: Schema) -> None:
    create_orders(source, 3)
    with ClickHouse() as server:
        tailrace.connections["dwh"] = server.create_database(source.schema).url

        for retention in (HISTORY, MARK):
            result = tailrace.run(build_job(source, **retention))
            assert_contains(result.expect(2).table["error"], "needs a target that is Greenplum or PostgreSQL")


@with_each_retention
def test_a_directory_of_files_is_refused(tailrace: Tailrace, source: Schema, retention: Json) -> None:
    create_orders(source, 3)
    output_directory = tailrace.directory / "lake"
    output_directory.mkdir()
    tailrace.connections["dwh"] = output_directory.as_uri()

    result = tailrace.run(build_job(source, into="orders/", **retention))

    assert_contains(result.expect(2).table["error"], "needs a target that is Greenplum or PostgreSQL")
