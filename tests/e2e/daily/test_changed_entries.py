"""An entry edit that affects rows below the saved position fails the table until a run with `--backfill`."""

from hashlib import md5

import pytest

from e2e.daily.orders import Orders, build_insert, cursor_modes, slow_on_greenplum
from harness.assertions import assert_contains


@cursor_modes
def test_a_changed_select_expression_needs_a_backfill(orders: Orders, mode: str) -> None:
    rows = "select n, n || '@example.com' from generate_series(1, 1000) n"
    orders.create("id int primary key, email text", rows, mode=mode, key="id", cursor="id")
    orders.load(select="id, email")
    orders.keys["select"] = "id, md5(email) as email"

    assert_contains(orders.load_expecting_error(), "email", "--backfill")
    orders.load("--backfill")

    expected = [md5(f"{id}@example.com".encode()).hexdigest() for id in range(1, 1001)]
    assert orders.target.fetch_column("select email from orders order by id") == expected
    assert orders.load()["rows"] == 0


@slow_on_greenplum
def test_an_expression_in_place_of_every_column_needs_a_backfill(orders: Orders) -> None:
    orders.create("id int, email text", "values (1, 'a'), (1, 'a'), (2, 'b')", mode="append", cursor="id")
    orders.load()
    orders.keys["select"] = "id, upper(email) as email"

    assert_contains(orders.call("plan", "--json").expect(1).table["error"], "--backfill")
    assert_contains(orders.load_expecting_error(), "--backfill")
    orders.load("--backfill")

    assert orders.target.fetch_rows("select * from orders order by id") == [(1, "A"), (1, "A"), (2, "B")]


@slow_on_greenplum
def test_a_parameter_that_changes_a_select_expression_needs_a_backfill(orders: Orders) -> None:
    orders.create(mode="merge", key="id", cursor="id", select="id, {{ region }}::text as region")
    job = orders.build_job() | {"params": {"region": "north"}}
    orders.tailrace.run(job).expect()

    assert_contains(orders.tailrace.run(job, "--param", "region=south").expect(1).table["error"], "--backfill")
    orders.tailrace.run(job, "--param", "region=south", "--backfill").expect()

    assert orders.target.fetch_rows("select region, count(*) from orders group by 1") == [("south", 10)]


@slow_on_greenplum
def test_a_reformatted_select_list_needs_no_backfill(orders: Orders) -> None:
    orders.create(mode="merge", key="id", cursor="id")
    orders.load(select="id, lower(status) as status, updated_at")
    orders.source.execute(build_insert(11))

    assert orders.load_and_compare(select="updated_at,\n  id,   lower(status) as status")["rows"] == 1


@slow_on_greenplum
@pytest.mark.parametrize("changed_key", ["where", "query", "cursor"])
def test_a_backfill_resumes_loading_after_a_changed_filter_or_cursor(orders: Orders, changed_key: str) -> None:
    orders.create(mode="append", key="id", cursor="updated_at")
    first_keys, second_keys = {
        "where": ({"where": "id > 5"}, {"where": "id > 0"}),
        "query": ({"from": None, "query": f"select * from {orders.name} where id > {id}"} for id in (5, 0)),
        "cursor": ({}, {"cursor": "id"}),
    }[changed_key]
    orders.load(**first_keys)
    orders.source.execute("delete from orders where id = 6")
    orders.keys |= second_keys

    assert_contains(orders.load_expecting_error(), f"`{changed_key}`", "--backfill")
    orders.load("--backfill")

    assert orders.fetch_ids() == list(range(1, 11))
    assert orders.load()["rows"] == 0


@slow_on_greenplum
@pytest.mark.parametrize("initial", [3, pytest.param(None, marks=pytest.mark.slow)], ids=["lowered", "removed"])
def test_a_lowered_initial_needs_a_backfill(orders: Orders, initial: int | None) -> None:
    orders.create(mode="append", cursor="id", initial=initial)
    orders.load(initial=8)

    assert_contains(orders.load_expecting_error(), "`initial`", "--backfill")
    orders.load("--backfill")

    assert orders.fetch_ids() == list(range(initial or 1, 11))


@slow_on_greenplum
def test_a_backfill_loads_rows_that_fit_a_wider_configured_type(orders: Orders) -> None:
    orders.create("id int primary key, code text", "values (1, 'long'), (2, 'a')", mode="merge", cursor="id")
    assert orders.load(columns={"code": "varchar(1)"}, max_rejects=1)["rejected"] == 1

    assert orders.load_and_compare("--backfill", columns={"code": "varchar(9)"})["rows"] == 1
