"""`plan` reports every error that a run detects from the catalog alone, with the same message."""

import pytest

from harness import Schema, Tailrace
from harness.assertions import assert_copied, assert_table_failed
from harness.jobs import Json, build_job
from harness.orders import ORDERS_COLUMNS, create_orders

# The target's columns, if it exists; the entry's keys; and what the error must mention.
INVALID_CASES: dict[str, tuple[str | None, Json, list[str]]] = {
    "not null column": (f"{ORDERS_COLUMNS}, region text not null", {}, ["region", "NOT NULL"]),
    "not null column left out": (
        "id integer, day date not null",
        {"select": ["id"], "mode": "append"},
        ["day", "NOT NULL"],
    ),
    "unknown type": (None, {"columns": {"total": "decimall"}}, ["decimall"]),
    "unknown type of a new column": (
        "id integer, day date, note text",
        {"columns": {"total": "decimall"}},
        ["decimall"],
    ),
    "replace_where with an unknown column": (
        ORDERS_COLUMNS,
        {"replace_where": "dya > '2020-01-01'"},
        ["replace_where", "dya"],
    ),
    "replace_where that is no condition": (ORDERS_COLUMNS, {"replace_where": "id + 1"}, ["replace_where", "boolean"]),
    "replace_where on a new table": (None, {"replace_where": "dya > '2020-01-01'"}, ["replace_where", "dya"]),
}


@pytest.mark.parametrize("case", INVALID_CASES)
def test_plan_fails_with_the_same_error_as_run(tailrace: Tailrace, source: Schema, target: Schema, case: str) -> None:
    columns, keys, fragments = INVALID_CASES[case]
    create_orders(source)
    if columns:
        target.execute(f"create table orders ({columns})")
    file = tailrace.write_job_file(build_job(source, **keys))

    planned = tailrace.call("plan", file, "--json")
    assert_table_failed(planned, *fragments)

    assert tailrace.run(file).expect(1).table["error"].endswith(planned.table["error"])
    assert target.list_tables() == (["orders"] if columns else [])
    assert not columns or target.count_rows("orders") == 0


def test_not_null_columns_that_the_target_fills_are_accepted(
    tailrace: Tailrace, source: Schema, postgres_target: Schema
) -> None:
    create_orders(source)
    postgres_target.execute(f"""
        create domain currency as text default 'RUB';
        create table orders (
            {ORDERS_COLUMNS}, region text not null default 'north', unit currency not null,
            number bigint generated always as identity, _loaded_at timestamptz not null
        )
    """)
    file = tailrace.write_job_file(build_job(source, audit_columns=["_loaded_at"]))

    tailrace.call("plan", file).expect()
    tailrace.run(file).expect()

    assert postgres_target.compute_checksum("orders", ["id", "day", "total", "note"]) == source.compute_checksum(
        "orders"
    )
    assert postgres_target.fetch_rows("select distinct region, unit::text from orders") == [("north", "RUB")]


def test_a_not_null_column_that_a_trigger_fills_is_accepted(
    tailrace: Tailrace, source: Schema, postgres_target: Schema
) -> None:
    create_orders(source)
    postgres_target.execute(f"""
        create table orders ({ORDERS_COLUMNS}, doubled integer not null);
        create function fill() returns trigger language plpgsql
            as $$ begin new.doubled = new.id * 2; return new; end $$;
        create trigger fill before insert on orders for each row execute function fill();
        create view loaded as select id, day, total, note from orders where doubled = id * 2
    """)

    tailrace.run(build_job(source)).expect()

    assert_copied(source, postgres_target, into="loaded")
