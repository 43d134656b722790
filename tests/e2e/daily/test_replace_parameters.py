"""`replace` with a parameter in its filter requires `replace_where`."""

import pytest

from e2e.daily.orders import Orders, slow_on_greenplum
from harness import Result
from harness.assertions import assert_contains, assert_table_failed

FILTER = "day = {{ day }}"


@pytest.fixture
def daily_orders(orders: Orders) -> Orders:
    rows = "values (1, date '2024-01-01'), (2, '2024-01-01'), (3, '2024-01-02')"
    orders.create("id int primary key, day date", rows, mode="replace", where=FILTER)
    return orders


def run_for_day(orders: Orders, day: str, command: str = "run", **keys: object) -> Result:
    job = orders.tailrace.write_job_file(orders.build_job(**keys) | {"params": {"day": None}})
    return orders.tailrace.call(command, job, "--json", "--param", f"day={day}")


@pytest.mark.parametrize("as_query", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["where", "query"])
def test_a_second_day_is_ambiguous_without_replace_where(daily_orders: Orders, as_query: bool) -> None:
    if as_query:
        daily_orders.keys |= {"from": None, "where": None, "query": f"select * from {daily_orders.name} where {FILTER}"}
    run_for_day(daily_orders, "2024-01-01").expect()

    assert_table_failed(run_for_day(daily_orders, "2024-01-02"), "`replace_where`", "replace_where: true")

    assert daily_orders.fetch_ids() == [1, 2]
    run_for_day(daily_orders, "2024-01-02", replace_where=FILTER).expect()
    assert daily_orders.fetch_ids() == [1, 2, 3]


@slow_on_greenplum
def test_plan_refuses_a_second_day_and_the_same_day_loads_again(daily_orders: Orders) -> None:
    run_for_day(daily_orders, "2024-01-01").expect()
    daily_orders.source.execute("delete from orders where id = 1")

    assert_contains(run_for_day(daily_orders, "2024-01-02", "plan").expect(1).table["error"], "replace_where")
    run_for_day(daily_orders, "2024-01-01").expect()

    assert daily_orders.fetch_ids() == [2]


@pytest.mark.parametrize("replace_by", ["delete", pytest.param("truncate", marks=pytest.mark.slow)])
def test_replace_where_true_replaces_the_whole_table(daily_orders: Orders, replace_by: str) -> None:
    run_for_day(daily_orders, "2024-01-01").expect()

    run_for_day(daily_orders, "2024-01-02", replace_where=True, replace_by=replace_by).expect()

    assert daily_orders.fetch_ids() == [3]


@slow_on_greenplum
def test_removing_replace_where_does_not_delete_the_other_days(daily_orders: Orders) -> None:
    for day in ("2024-01-01", "2024-01-02"):
        run_for_day(daily_orders, day, replace_where=FILTER).expect()

    assert_table_failed(run_for_day(daily_orders, "2024-01-02"), "replace_where")

    assert daily_orders.fetch_ids() == [1, 2, 3]


@slow_on_greenplum
def test_an_edited_filter_without_a_parameter_replaces_the_whole_table(daily_orders: Orders) -> None:
    daily_orders.load(where="id < 3")

    daily_orders.load(where="id = 3")

    assert daily_orders.fetch_ids() == [3]
