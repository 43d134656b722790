"""`--backfill` loads a table's rejected rows again after the cause is fixed."""

import pytest

from e2e.daily.orders import Orders, slow_on_greenplum

REJECTS_QUERY = "select target, \"row\"->>'id', run_id from tailrace.rejects order by 1, 2"


def load_with_rejects(orders: Orders, mode: str, cursor: str | None = "updated_at") -> None:
    """The target's constraints reject orders 2 and 5."""
    orders.create(mode=mode, cursor=cursor, max_rejects=2)
    constraints = "constraint not_2 check (id <> 2), constraint not_5 check (id <> 5)"
    orders.create_target(f"id int, status text, updated_at timestamptz, {constraints}")
    assert orders.load("--run-id", "first")["rejected"] == 2


@pytest.mark.parametrize("mode", ["merge", pytest.param("append", marks=pytest.mark.slow)])
def test_rejected_rows_are_loaded_or_rejected_again(orders: Orders, mode: str) -> None:
    load_with_rejects(orders, mode)
    orders.target.execute("alter table orders drop constraint not_2")

    report = orders.load("--backfill", "--run-id", "second")

    assert (report["rows"], report["rejected"]) == (1, 1)
    assert orders.fetch_ids() == [id for id in range(1, 11) if id != 5]
    assert orders.target.fetch_rows(REJECTS_QUERY) == [(orders.name, "5", "second")]

    orders.target.execute("alter table orders drop constraint not_5")
    assert orders.load_and_compare("--backfill")["rows"] == 1
    assert orders.target.fetch_rows(REJECTS_QUERY) == []


@slow_on_greenplum
def test_a_staged_backfill_keeps_its_own_rejects_and_those_of_other_tables(orders: Orders) -> None:
    load_with_rejects(orders, "merge")
    orders.target.execute("create table other (id int check (id <> 9), status text, updated_at timestamptz)")
    other = orders.target.qualify_table("other")
    orders.load("--run-id", "other", into=other)

    orders.load("--backfill", "--run-id", "second", split_rows=3, split_by="id")

    expected = [(orders.name, "2", "second"), (orders.name, "5", "second"), (other, "9", "other")]
    assert orders.target.fetch_rows(REJECTS_QUERY) == expected


@slow_on_greenplum
@pytest.mark.parametrize("mode", ["append", "merge", "replace"])
def test_rejected_rows_of_an_entry_without_a_cursor_are_loaded(orders: Orders, mode: str) -> None:
    load_with_rejects(orders, mode, cursor=None)
    orders.target.execute("alter table orders drop constraint not_2; alter table orders drop constraint not_5")

    orders.load_and_compare("--backfill")

    assert orders.target.fetch_rows(REJECTS_QUERY) == []


@slow_on_greenplum
def test_a_failed_backfill_keeps_the_earlier_rejects(orders: Orders) -> None:
    load_with_rejects(orders, "merge")

    orders.load_expecting_error("--backfill", after="select 1 / 0")

    assert orders.target.fetch_rows(REJECTS_QUERY) == [(orders.name, "2", "first"), (orders.name, "5", "first")]
