"""Load metadata: audit columns, and the view `tailrace.loads`."""

import pytest

from e2e.daily.orders import Orders, build_insert, build_update
from harness.assertions import assert_contains
from harness.markers import on_postgres

AUDIT_COLUMNS = ["_loaded_at", "_run_id"]
CLOCK_QUERY = "select clock_timestamp()"


@pytest.mark.parametrize("keys", [{}, {"split_rows": 1, "split_by": "id"}, {"deletes": True}])
def test_audit_columns_mark_the_rows_that_a_run_wrote(orders: Orders, keys: dict[str, object]) -> None:
    orders.create(mode="merge", cursor="updated_at", audit_columns=AUDIT_COLUMNS)
    orders.load("--run-id", "monday")
    orders.source.execute(f"{build_update(3, on_day=11)}; {build_insert(12)}; {build_insert(13)}")
    start = orders.target.fetch_value(CLOCK_QUERY)
    orders.load_and_compare("--run-id", "вторник \\N", **keys)
    runs_query = "select _run_id, count(*), bool_and(_loaded_at between %s and now()) from orders group by 1 order by 2"
    assert orders.target.fetch_rows(runs_query, [start]) == [("вторник \\N", 3, True), ("monday", 9, False)]
    orders.call("verify").expect()


def test_audit_columns_added_later_duplicate_no_rows(orders: Orders) -> None:
    orders.create("id int, day date", "values (1, '2024-01-01')", mode="append", cursor="day")
    orders.load()
    assert list(orders.get_column_types()) == ["id", "day"]
    for id in (2, 3):
        orders.source.execute(f"insert into orders values ({id}, '2024-01-01')")
        orders.load_and_compare("--run-id", f"run-{id}", audit_columns=["_run_id"])
    assert orders.target.fetch_column("select _run_id from orders order by id") == [None, "run-2", "run-3"]


@on_postgres
def test_an_audit_column_never_overwrites_a_source_column(orders: Orders) -> None:
    orders.create("id int, _run_id text", "values (1, 'theirs')", audit_columns=AUDIT_COLUMNS)
    assert_contains(orders.load_expecting_error(), "_run_id", "audit_columns")


def test_the_history_has_a_row_for_each_published_load(orders: Orders) -> None:
    orders.create(mode="merge", cursor="updated_at", deletes=True)
    orders.load("--run-id", "first")
    orders.load("--run-id", "first")
    orders.load_expecting_error("--run-id", "failed", after="select 1 / 0")
    orders.source.execute(f"delete from orders where id < 3; {build_insert(11)}")
    orders.load("--run-id", "second")
    orders.set_position("--forget")
    history_query = (
        "select run_id, job, source, target, mode, rows, rejected, deleted from tailrace.loads order by published_at"
    )
    assert orders.target.fetch_rows(history_query) == [
        ("first", "test", orders.name, orders.name, "merge", 10, 0, 0),
        ("second", "test", orders.name, orders.name, "merge", 1, 0, 2),
    ]


def test_the_history_has_the_time_of_the_snapshot(orders: Orders) -> None:
    orders.target.execute("create table hook (ran_at timestamptz)")
    orders.create(after=f"insert into {orders.target.qualify_table('hook')} {CLOCK_QUERY}")
    start = orders.source.fetch_value(CLOCK_QUERY)
    orders.load()
    [(snapshot_at, published_at)] = orders.target.fetch_rows("select snapshot_at, published_at from tailrace.loads")
    assert start < snapshot_at < orders.target.fetch_value("select ran_at from hook") < published_at
