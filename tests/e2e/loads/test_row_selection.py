"""The job keys that select the source tables, columns and rows, and the target table."""

from datetime import date

import pytest

from harness import Schema, Tailrace
from harness.assertions import assert_contains, assert_copied
from harness.catalog import get_column_types
from harness.jobs import Json, build_entry, build_job
from harness.markers import direct_and_staged
from harness.orders import create_orders


@pytest.fixture
def shop_source(source: Schema) -> Schema:
    for number, table in enumerate(["orders", "orders_old", "returns"], start=1):
        create_orders(source, number * 10, table)
    source.execute("""
        create view big_orders as select * from orders where id > 5;
        create table events (n int) partition by range (n);
        create table events_low partition of events for values from (0) to (5);
        create table events_high partition of events default;
        insert into events select generate_series(1, 9)
    """)
    return source


def test_a_wildcard_matches_tables_but_neither_views_nor_partitions(
    tailrace: Tailrace, shop_source: Schema, target: Schema
) -> None:
    report = tailrace.run(build_job(shop_source, "*")).expect().report

    tables = ["events", "orders", "orders_old", "returns"]
    assert sorted(table["from"] for table in report["tables"]) == [shop_source.qualify_table(table) for table in tables]
    assert target.list_tables() == tables
    for table in tables:
        assert_copied(shop_source, target, table)


def test_a_view_loads_by_name(tailrace: Tailrace, shop_source: Schema, target: Schema) -> None:
    tailrace.run(build_job(shop_source, "big_orders")).expect()

    assert_copied(shop_source, target, "big_orders")
    assert get_column_types(target, "big_orders") == get_column_types(shop_source, "orders")


def test_except_and_explicit_or_inactive_entries_override_a_wildcard(
    tailrace: Tailrace, shop_source: Schema, postgres_target: Schema
) -> None:
    tables = [
        build_entry(shop_source, "*", **{"except": ["*_old"]}),
        build_entry(shop_source, "orders", into=postgres_target.qualify_table("sales")),
        build_entry(shop_source, "returns", active=False),
        build_entry(shop_source, "long_gone", active=False),
    ]

    tailrace.run({"tables": tables}).expect()

    assert postgres_target.list_tables() == ["events", "sales"]


def test_defaults_apply_unless_an_entry_has_the_key(
    tailrace: Tailrace, shop_source: Schema, postgres_target: Schema, other_schema: str
) -> None:
    defaults = {"into": other_schema + ".{source}__{schema}__{table}", "select": ["id"]}
    tables = [
        build_entry(shop_source),
        build_entry(shop_source, "returns", into=postgres_target.qualify_table("{table}_copy"), select=["note"]),
    ]

    tailrace.run({"defaults": defaults, "tables": tables}).expect()

    assert list(get_column_types(postgres_target, f"{other_schema}.source__{shop_source.schema}__orders")) == ["id"]
    assert list(get_column_types(postgres_target, "returns_copy")) == ["note"]


def test_the_table_option_selects_tables_of_the_job(
    tailrace: Tailrace, shop_source: Schema, postgres_target: Schema
) -> None:
    tailrace.run(
        build_job(shop_source, "*"), "--table", shop_source.qualify_table("returns"), "--table", "events"
    ).expect()
    mistyped_result = tailrace.run(build_job(shop_source, "*"), "--table", shop_source.qualify_table("ordres")).expect(
        2
    )

    assert postgres_target.list_tables() == ["events", "returns"]
    assert_contains(mistyped_result.stderr, "ordres", "did you mean")


@direct_and_staged
def test_select_and_where(tailrace: Tailrace, source: Schema, target: Schema, splitting: Json) -> None:
    create_orders(source)
    # Neither the OR nor the trailing comment in `where` may disable the split's predicate.
    where = "id <= 300 or day = '2024-01-02' -- a comment"

    tailrace.run(build_job(source, mode="replace", select=["note", "id"], where=where, **splitting)).expect()

    assert list(get_column_types(target, "orders")) == ["note", "id"]
    assert target.compute_checksum("orders") == source.compute_checksum("orders", ["id", "note"], where)


def test_select_accepts_expressions(tailrace: Tailrace, source: Schema, target: Schema) -> None:
    create_orders(source)
    select = 'id, upper(note)::varchar(20) as "Note", (total * 2)::numeric(14,3) as doubled'
    source.execute(f"create view expected as select {select} from orders")

    tailrace.run(build_job(source, select=select)).expect()

    assert get_column_types(target, "orders") == get_column_types(source, "expected")
    assert_copied(source, target, "expected", into="orders")


@pytest.mark.parametrize("splitting", [{}, {"split_rows": 50, "split_by": "id"}], ids=["direct", "staged"])
def test_query(tailrace: Tailrace, source: Schema, target: Schema, splitting: Json) -> None:
    create_orders(source)
    query = f"""
        with daily as (select day, sum(total) as day_total from {source.qualify_table("orders")} group by day)
        select id, total, day_total from {source.qualify_table("orders")} join daily using (day) where id % 2 = 0;
    """
    source.execute(f"create view expected as {query}")

    tailrace.run(
        {"tables": [{"query": query, "into": target.qualify_table("shares"), "mode": "replace", **splitting}]}
    ).expect()

    assert get_column_types(target, "shares") == get_column_types(source, "expected")
    assert_copied(source, target, "expected", into="shares")


def test_a_query_cannot_write_to_the_source(tailrace: Tailrace, source: Schema, postgres_target: Schema) -> None:
    source.execute("create sequence numbers")
    query = f"select nextval('{source.qualify_table('numbers')}') as n"

    result = tailrace.run({"tables": [{"query": query, "into": postgres_target.qualify_table("t"), "mode": "replace"}]})

    assert_contains(result.expect(1).table["error"], "read-only")
    assert source.fetch_value("select is_called from numbers") is False


def test_columns_sets_target_types(tailrace: Tailrace, source: Schema, target: Schema) -> None:
    create_orders(source)
    types = {"id": "bigint", "day": "text", "note": "character varying(30)"}

    tailrace.run(build_job(source, columns=types)).expect()

    assert get_column_types(target, "orders") == types | {"total": "numeric(12,2)"}
    assert_copied(source, target)


def test_dropped_and_generated_columns(tailrace: Tailrace, source: Schema, target: Schema) -> None:
    create_orders(source)
    source.execute("alter table orders drop day, add doubled numeric generated always as (total * 2) stored")

    tailrace.run(build_job(source)).expect()

    assert_copied(source, target)


def test_an_empty_source_creates_an_empty_table(tailrace: Tailrace, source: Schema, target: Schema) -> None:
    create_orders(source, 0)

    assert tailrace.run(build_job(source, split_rows=10)).expect().table["rows"] == 0

    assert get_column_types(target, "orders") == get_column_types(source, "orders")
    assert target.count_rows("orders") == 0


def test_params_come_from_the_command_line_or_their_defaults(
    tailrace: Tailrace, source: Schema, postgres_target: Schema
) -> None:
    create_orders(source)
    where = "day = {{ day }} and id <= {{ most }}"
    daily_job = build_job(source, mode="replace", where=where, into=postgres_target.qualify_table("orders_{{ most }}"))
    daily_job["params"] = {"day": None, "most": 8}

    tailrace.run(daily_job, "--param", "day=2024-01-02").expect()
    tailrace.run(daily_job, "--param", "day=2024-01-03", "--param", "most=2").expect()

    assert postgres_target.fetch_column("select id from orders_8 order by id") == [1, 5]
    assert postgres_target.fetch_rows("select id, day from orders_2") == [(2, date(2024, 1, 3))]


@pytest.mark.parametrize("where", ["note = {{ note }}", "note = '{{ note }}'", "note = E'{{ note }}'"])
def test_a_param_is_always_escaped_as_a_literal(
    tailrace: Tailrace, source: Schema, postgres_target: Schema, where: str
) -> None:
    create_orders(source)
    note = "x\\' or 'a'='a' or '{{ note }}"
    source.execute("update orders set note = %s where id = 7", [note])

    tailrace.run(
        build_job(source, mode="replace", where=where) | {"params": {"note": None}}, f"--param=note={note}"
    ).expect()

    assert postgres_target.fetch_column("select id from orders") == [7]


def test_a_table_can_have_its_own_connections(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema, postgres_target: Schema
) -> None:
    create_orders(source)
    tailrace.connections |= {"dwh": greenplum_target.url, "mart": postgres_target.url}
    greenplum_target.execute("create table totals as select generate_series(1, 50) as n distributed by (n)")
    tables = [build_entry(source), build_entry(greenplum_target, "totals") | {"source": "dwh", "target": "mart"}]

    tailrace.run({"tables": tables}).expect()

    assert_copied(source, greenplum_target)
    assert postgres_target.list_tables() == ["totals"]
    assert_copied(greenplum_target, postgres_target, "totals")
