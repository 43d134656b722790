"""An entry that names the same source table in another way does not append its rows again."""

from urllib.parse import quote

import pytest

from e2e.daily.orders import COLUMNS, Orders, build_insert, format_day, slow_on_greenplum
from harness.assertions import assert_contains

with_and_without_key = pytest.mark.parametrize(
    "columns",
    [COLUMNS, pytest.param(COLUMNS.replace("primary key", ""), marks=pytest.mark.slow)],
    ids=["key", "no_key"],
)


@with_and_without_key
@pytest.mark.parametrize("qualified_first", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_qualified_and_an_unqualified_name_share_a_position(
    orders: Orders, columns: str, qualified_first: bool
) -> None:
    orders.create(columns, mode="append", cursor="updated_at")
    options = quote(f"-c search_path={orders.source.schema}")
    orders.tailrace.connections["source"] = f"{orders.source.url}?options={options}"
    first_name, second_name = (orders.name, "orders") if qualified_first else ("orders", orders.name)
    orders.load(**{"from": first_name})
    orders.source.execute(build_insert(11))

    assert orders.load_and_compare(**{"from": second_name})["rows"] == 1

    orders.source.execute(build_insert(12))
    assert orders.load_and_compare(**{"from": first_name})["rows"] == 1


@with_and_without_key
def test_a_renamed_table_keeps_its_position(orders: Orders, columns: str) -> None:
    orders.create(columns, mode="append", cursor="updated_at")
    orders.load()
    # A full read would restore this row.
    orders.target.execute("delete from orders where id = 1")
    orders.source.execute(f"{build_insert(11)}; alter table orders rename to purchases")
    orders.keys["from"] = orders.source.qualify_table("purchases")

    assert orders.load()["rows"] == 1

    assert orders.fetch_ids() == list(range(2, 12))
    assert orders.get_position() == format_day(11)


@with_and_without_key
@pytest.mark.parametrize("query_first", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_change_between_from_and_query_needs_a_backfill(orders: Orders, columns: str, query_first: bool) -> None:
    orders.create(columns, mode="append", cursor="updated_at")
    as_query = {"from": None, "query": f"select * from {orders.name}"}
    first_keys, second_keys = (as_query, {}) if query_first else ({}, as_query)
    orders.load(**first_keys)
    orders.source.execute(build_insert(11))

    assert_contains(orders.load_expecting_error(**second_keys), "--backfill", "state set", "--forget")

    assert orders.load_and_compare("--backfill", **second_keys)["rows"] == 1
    orders.source.execute(build_insert(12))
    assert orders.load_and_compare(**second_keys)["rows"] == 1


@slow_on_greenplum
@pytest.mark.parametrize("relation", ["table", "view"])
def test_switching_to_a_copy_of_the_source_adds_no_duplicates(orders: Orders, relation: str) -> None:
    orders.create(mode="append", cursor="updated_at")
    orders.load()
    orders.source.execute(f"{build_insert(11)}; create {relation} purchases as select * from orders")
    keys = {"from": orders.source.qualify_table("purchases")}

    assert orders.load_and_compare(**keys)["rows"] == 1


@slow_on_greenplum
def test_a_second_source_table_keeps_rows_that_equal_the_first(orders: Orders) -> None:
    orders.create(mode="append", cursor="updated_at")
    orders.load()
    orders.source.execute("create table branch as select * from orders where id <= 2")
    branch = orders.build_job(**{"from": orders.source.qualify_table("branch")})

    orders.tailrace.run({"tables": orders.build_job()["tables"] + branch["tables"]}).expect()

    assert orders.fetch_ids() == [1, 1, 2, 2, *range(3, 11)]
