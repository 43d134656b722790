"""Source schema changes between runs."""

import pytest

from e2e.daily.orders import Orders, both_modes, build_insert
from harness.assertions import assert_contains
from harness.markers import on_greenplum

NARROW_COLUMNS = "id int primary key, code varchar(3), amount numeric(5,2)"
WIDEN_SQL = """
    alter table orders alter id type bigint, alter code type varchar(20), alter amount type numeric(12,4);
    insert into orders values (5000000000, 'a longer code', 12345678.1234)
"""
WIDE_TYPES = {"id": "bigint", "code": "character varying(20)", "amount": "numeric(12,4)"}
INCREMENTAL_KEYS = {"mode": "merge", "cursor": "id"}
replace_or_merge = pytest.mark.parametrize("keys", [{}, INCREMENTAL_KEYS], ids=["replace", "merge"])


@pytest.fixture
def narrow_orders(orders: Orders) -> Orders:
    orders.create(NARROW_COLUMNS, "values (1, 'a', 1.5), (2, 'b', 2.5)")
    return orders


@both_modes
def test_a_new_column_is_added(orders: Orders, mode: str) -> None:
    orders.create(mode=mode, cursor="id")
    orders.load()
    orders.source.execute(f"alter table orders add цена numeric(9,2); {build_insert(11)}")
    orders.source.execute("update orders set цена = 9.5 where id = 11")
    assert_contains(orders.load_expecting_error(schema_changes="fail"), "цена", "schema_changes")
    assert orders.load_and_compare()["rows"] == 1
    assert orders.get_column_types()["цена"] == "numeric(9,2)"


def test_a_new_column_does_not_duplicate_rows_without_a_key(orders: Orders) -> None:
    orders.create("id int, day date", "values (1, '2024-01-01')", mode="append", cursor="day")
    orders.load()
    orders.source.execute(
        "alter table orders add status text default 'new'; insert into orders values (2, '2024-01-01')"
    )
    orders.load()
    assert orders.fetch_ids() == [1, 2]


def test_a_new_column_is_added_to_every_partition(orders: Orders) -> None:
    orders.create(mode="merge", cursor="updated_at")
    orders.create_partitioned_target()
    orders.load()
    orders.source.execute("""
        alter table orders add note text, alter id type bigint;
        insert into orders values (5000000000, 'new', '2024-02-10', 'in February')
    """)
    orders.load_and_compare()


@replace_or_merge
def test_columns_match_by_name(orders: Orders, keys: dict[str, str]) -> None:
    orders.create("id int primary key, first text, last text", "values (1, 'Анна', 'Иванова')", **keys)
    orders.load()
    orders.source.execute("""
        drop table orders; create table orders (last text, first text, id int primary key);
        insert into orders values ('Иванова', 'Анна', 1), ('Петров', 'Пётр', 2)
    """)
    orders.load_and_compare()
    assert list(orders.get_column_types()) == ["id", "first", "last"]


@replace_or_merge
def test_types_widen(narrow_orders: Orders, keys: dict[str, str]) -> None:
    narrow_orders.load(**keys)
    narrow_orders.source.execute(WIDEN_SQL)
    assert_contains(narrow_orders.load_expecting_error(schema_changes="fail", **keys), '"id"', "integer", "bigint")
    narrow_orders.load_and_compare(**keys)
    assert narrow_orders.get_column_types() == WIDE_TYPES


def test_widening_a_preexisting_table_is_reported(narrow_orders: Orders) -> None:
    narrow_orders.create_target("id int, code varchar(3), amount numeric(1)")
    notes = " ".join(narrow_orders.load_and_compare()["notes"])
    assert narrow_orders.get_column_types()["amount"] == "numeric(5,2)"
    assert_contains(notes, "amount", "widen")


@on_greenplum
def test_widening_keeps_the_distribution_key_and_the_storage(narrow_orders: Orders) -> None:
    distribution_key_query = "select distkey::text from gp_distribution_policy where localoid = 'orders'::regclass"
    narrow_orders.load(storage="column")
    narrow_orders.source.execute(WIDEN_SQL)
    narrow_orders.load_and_compare()
    assert (narrow_orders.target.get_storage("orders"), narrow_orders.target.fetch_value(distribution_key_query)) == (
        "column",
        "1",
    )
    # A key lookup goes to one segment, so it finds the row only if the new type's hash assigns it there.
    assert [narrow_orders.target.count_rows(f"orders where id = {id}") for id in (1, 2, 5000000000)] == [1, 1, 1]


def test_a_view_that_prevents_widening_is_named(narrow_orders: Orders) -> None:
    narrow_orders.load()
    narrow_orders.target.execute("create view totals as select sum(amount) from orders")
    narrow_orders.source.execute(WIDEN_SQL)
    assert_contains(narrow_orders.load_expecting_error(), '"amount"', narrow_orders.target.qualify_table("totals"))
    narrow_orders.target.execute("drop view totals")
    narrow_orders.load_and_compare()


def test_a_view_of_other_columns_does_not_block_widening(narrow_orders: Orders) -> None:
    narrow_orders.load()
    narrow_orders.target.execute("create view totals as select sum(amount) from orders")
    narrow_orders.source.execute(
        "alter table orders alter code type text, add note text; update orders set code = 'longer'"
    )
    narrow_orders.load_and_compare()
    assert narrow_orders.target.fetch_value("select * from totals") == 4


def test_a_narrowed_source_leaves_the_target_wide(narrow_orders: Orders) -> None:
    narrow_orders.source.execute(WIDEN_SQL)
    narrow_orders.load()
    narrow_orders.source.execute("delete from orders where id > 2; alter table orders alter id type smallint")
    narrow_orders.load_and_compare()
    assert narrow_orders.get_column_types() == WIDE_TYPES


@replace_or_merge
def test_an_incompatible_change_fails_before_any_row_is_loaded(narrow_orders: Orders, keys: dict[str, str]) -> None:
    narrow_orders.keys |= keys
    narrow_orders.load()
    # Every value is still valid for the target, so only a comparison of types detects the change.
    narrow_orders.source.execute(
        "alter table orders alter amount type text, add note text; insert into orders values (3)"
    )
    planned_error = narrow_orders.call("plan", "--json").expect(1).table["error"]
    assert_contains(planned_error, '"amount"', "numeric(5,2)", "text", "recreate")
    assert narrow_orders.load_expecting_error() == planned_error
    assert narrow_orders.load_expecting_error(schema_changes="follow") == planned_error

    narrow_orders.load_and_compare(schema_changes="recreate")
    assert narrow_orders.get_column_types()["amount"] == "text"
    narrow_orders.source.execute("insert into orders values (4)")
    assert narrow_orders.load_and_compare()["rows"] == (1 if keys else 4)


def test_recreate_drops_neither_a_view_nor_rows_of_unknown_origin(narrow_orders: Orders) -> None:
    narrow_orders.keys["schema_changes"] = "recreate"
    narrow_orders.create_target('"ID" int', "values (1)")
    assert_contains(narrow_orders.load_expecting_error(), "--adopt")
    narrow_orders.target.execute("create view report as select * from orders")
    assert_contains(narrow_orders.load_expecting_error("--adopt"), "report")
    narrow_orders.target.execute("drop view report")
    narrow_orders.load_and_compare("--adopt")


def test_recreate_keeps_a_compatible_table(narrow_orders: Orders) -> None:
    narrow_orders.keys |= {**INCREMENTAL_KEYS, "schema_changes": "recreate"}
    narrow_orders.load()
    narrow_orders.source.execute(f"delete from orders where id = 1; {WIDEN_SQL}")
    narrow_orders.load()
    assert narrow_orders.fetch_ids() == [1, 2, 5000000000]


@both_modes
def test_a_dropped_column_needs_follow(narrow_orders: Orders, mode: str) -> None:
    narrow_orders.keys |= {"mode": mode, "cursor": "id"}
    narrow_orders.load()
    narrow_orders.source.execute("alter table orders drop code; insert into orders values (3, 3.5)")
    assert_contains(narrow_orders.load_expecting_error(), '"code"', "follow")
    assert_contains(" ".join(narrow_orders.load_and_compare(schema_changes="follow")["notes"]), '"code"')
    assert narrow_orders.target.fetch_column("select code from orders order by id") == ["a", "b", None]


def test_a_renamed_column_is_not_treated_as_a_new_one(narrow_orders: Orders) -> None:
    narrow_orders.load()
    narrow_orders.source.execute("alter table orders rename code to label")
    assert_contains(narrow_orders.load_expecting_error(), '"code"')
    narrow_orders.load_and_compare(schema_changes="follow")


@pytest.mark.parametrize("mode", ["replace", "append", "merge", "delete_insert"])
def test_the_targets_own_columns_get_their_defaults(narrow_orders: Orders, mode: str) -> None:
    narrow_orders.keys |= {
        "mode": mode,
        "key": "id",
        "cursor": None if mode == "replace" else "id",
        "schema_changes": "fail",
    }
    narrow_orders.create_target(
        "row_id serial, amount numeric(5,2), origin text not null default 'crm', code text, id int"
    )
    narrow_orders.load()
    narrow_orders.source.execute("insert into orders values (3), (4)")
    narrow_orders.load_and_compare(split_rows=1, split_by="id")
    assert narrow_orders.target.fetch_rows("select origin, count(distinct row_id) from orders group by 1") == [
        ("crm", 4)
    ]


def test_a_large_merged_table_gets_a_key_index_that_lets_the_key_widen(orders: Orders) -> None:
    orders.create(mode="merge", cursor="updated_at")
    orders.source.execute("insert into orders select n, repeat('x', 900), now() from generate_series(11, 20000) n")
    index_count_query = "select count(*) from pg_index where indrelid = 'orders'::regclass"
    orders.load_and_compare()
    assert orders.target.fetch_value(index_count_query) == 1
    orders.source.execute("alter table orders alter id type bigint; insert into orders values (1e10, 'new', now())")
    orders.load_and_compare()
    assert orders.target.fetch_value(index_count_query) == 1


def test_plan_fails_to_follow_a_dropped_not_null_column(orders: Orders) -> None:
    orders.create(schema_changes="follow")
    orders.load()
    orders.target.execute("alter table orders alter status set not null")
    orders.source.execute("alter table orders drop status")
    assert_contains(orders.call("plan").expect(1).stderr, '"status"', "NOT NULL")
