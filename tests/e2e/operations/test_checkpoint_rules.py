"""The scope of a saved position, and the changes that invalidate it."""

from dataclasses import replace
from typing import Any

import pytest

from e2e.operations.orders import INCREMENTAL, ROWS, Orders
from harness import Postgres, Tailrace
from harness.markers import on_postgres

pytestmark = on_postgres


@pytest.fixture(autouse=True)
def initial_load(tailrace: Tailrace, orders: Orders) -> None:
    tailrace.run(orders.build_job(**INCREMENTAL)).expect()


def assert_fails_until_full_refresh(tailrace: Tailrace, orders: Orders, job: Any, cause: str) -> None:
    load_count = orders.target.count_rows("tailrace.loads")
    error = tailrace.run(job).expect(1).table["error"]
    assert cause in error
    assert "--backfill" in error
    assert "--full-refresh" in error
    assert orders.target.count_rows("tailrace.loads") == load_count

    tailrace.run(job, "--full-refresh").expect()
    orders.assert_loaded()


def test_a_position_is_kept_when_its_job_and_connection_are_renamed(tailrace: Tailrace, orders: Orders) -> None:
    tailrace.connections["registry"] = tailrace.connections.pop("source")
    job = {"name": "renamed", "source": "registry", **orders.build_job(**INCREMENTAL)}
    shown = tailrace.call("state", "show", tailrace.write_job_file(job), "--json").expect().table
    assert shown["detail"]["position"] == str(ROWS)

    orders.insert_rows(5)
    assert tailrace.run(job).expect().table["rows"] == 5


def test_each_target_has_a_separate_position(tailrace: Tailrace, orders: Orders) -> None:
    assert (
        tailrace.run(orders.build_job(**INCREMENTAL, into=orders.target.qualify_table("copy"))).expect().table["rows"]
        == ROWS
    )


@pytest.mark.parametrize(("change", "cause"), [({"cursor": "amount"}, "`cursor`"), ({"where": "id > 0"}, "`where`")])
def test_a_changed_cursor_or_filter_stops_the_load(tailrace: Tailrace, orders: Orders, change: Any, cause: str) -> None:
    assert_fails_until_full_refresh(tailrace, orders, orders.build_job(**INCREMENTAL | change), cause)


def test_another_database_under_the_same_name_stops_the_load(
    tailrace: Tailrace, orders: Orders, postgres: Postgres, schema: str
) -> None:
    other = replace(orders, source=postgres.create_database(schema).create_schema(schema)).create(ROWS + 5)
    tailrace.connections["source"] = other.source.url
    assert_fails_until_full_refresh(tailrace, other, other.build_job(**INCREMENTAL), "not the database")


def test_a_source_whose_cursor_maximum_decreased_is_read_again(tailrace: Tailrace, orders: Orders) -> None:
    loaded = orders.compute_target_checksum()
    orders.source.execute("delete from orders where id > 2000")

    report = tailrace.run(orders.build_job(**INCREMENTAL)).expect().table
    assert (report["rows"], report["deleted"]) == (0, 0)
    assert any("again" in note for note in report["notes"]), report["notes"]
    assert orders.compute_target_checksum() == loaded

    orders.insert_rows(5)
    assert tailrace.run(orders.build_job(**INCREMENTAL)).expect().table["rows"] == 5
    assert orders.target.count_rows("orders") == ROWS + 5


@pytest.mark.parametrize(
    "recreate_sql", ["", "create table orders (id integer, amount integer, note text)"], ids=["gone", "new"]
)
def test_a_dropped_target_stops_the_load(tailrace: Tailrace, orders: Orders, recreate_sql: str) -> None:
    orders.target.execute(f"drop table orders; {recreate_sql}")
    assert_fails_until_full_refresh(tailrace, orders, orders.build_job(**INCREMENTAL), "was dropped")
