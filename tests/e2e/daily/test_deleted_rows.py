"""Rows that are deleted in the source, and the counts of rows that a load deletes in the target."""

import pytest

from e2e.daily.orders import COLUMNS, Orders, build_insert, cursor_modes, slow_on_greenplum
from harness.assertions import assert_contains


@pytest.mark.parametrize("cursor", ["updated_at", pytest.param("created_at", marks=pytest.mark.slow)])
def test_the_discovered_job_propagates_deletes(orders: Orders, cursor: str) -> None:
    rows = "select n, 'new', timestamptz '2024-01-01' + n * interval '24h' from generate_series(1, 100) n"
    orders.create(COLUMNS.replace("updated_at", cursor), rows)
    job = (
        orders.tailrace.call("discover", "source", "--schema", orders.source.schema, "--target", "dwh").expect().stdout
    )
    assert_contains(job, f"cursor: {cursor}", "deletes: true")
    orders.tailrace.run(job).expect()
    orders.source.execute("delete from orders where id % 10 = 0; update orders set status = 'paid' where id = 1")

    report = orders.tailrace.run(job).expect().table

    assert (report["rows"], report["deleted"]) == (1, 10)
    orders.assert_equal()


@cursor_modes
def test_a_table_loads_after_its_newest_row_is_deleted(orders: Orders, mode: str) -> None:
    orders.create(mode=mode, key="id", cursor="updated_at")
    orders.load()
    orders.source.execute("delete from orders where id = 10")

    orders.load()

    assert orders.fetch_ids() == list(range(1, 11))
    orders.source.execute(build_insert(11, on_day=9))
    assert orders.load()["rows"] == 1
    assert orders.fetch_ids() == list(range(1, 12))


@slow_on_greenplum
@pytest.mark.parametrize("deleted_rows", ["id > 5", "true"], ids=["newest", "all"])
def test_a_query_loads_new_rows_after_the_cursor_maximum_decreases(orders: Orders, deleted_rows: str) -> None:
    orders.create(mode="append", cursor="updated_at")
    orders.read_as_query()
    orders.load()
    orders.source.execute(f"delete from orders where {deleted_rows}")
    orders.load()
    orders.source.execute(build_insert(11, on_day=6))

    assert orders.load()["rows"] == 1

    assert orders.fetch_ids() == list(range(1, 12))


@pytest.mark.parametrize("replace_by", ["delete", pytest.param("truncate", marks=pytest.mark.slow)])
def test_replace_from_an_emptied_source_reports_the_deleted_rows(orders: Orders, replace_by: str) -> None:
    orders.create(replace_by=replace_by)
    orders.load()
    orders.source.execute("delete from orders")

    assert orders.plan()["expected_deleted_rows"] == 10
    assert_contains(orders.call("plan").expect().stdout, "deletes 10 rows")
    assert_contains(orders.call("run").expect().stderr, "10 deleted")

    assert orders.fetch_ids() == []
    assert "deleted" not in orders.call("run").expect().stderr


def test_plan_reports_the_rows_that_a_full_refresh_deletes(orders: Orders) -> None:
    orders.create(mode="merge", cursor="updated_at")
    orders.load()
    orders.source.execute("delete from orders where id < 4")

    assert not orders.plan().get("expected_deleted_rows")
    assert orders.plan("--full-refresh")["expected_deleted_rows"] == 10
    assert_contains(orders.call("plan", "--full-refresh").expect().stdout, "deletes 10 rows")

    report = orders.load_and_compare("--full-refresh")
    assert (report["rows"], report["deleted"]) == (7, 10)


@slow_on_greenplum
def test_plan_counts_only_the_replace_where_slice(orders: Orders) -> None:
    orders.create()
    orders.load()
    orders.keys |= {"mode": "replace", "where": "id > 6", "replace_where": "id > 6"}

    assert orders.plan()["expected_deleted_rows"] == orders.load_and_compare()["deleted"] == 4
