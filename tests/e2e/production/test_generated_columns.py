"""A load does not write a target's generated columns: the target computes them."""

import pytest

from harness import Schema, Tailrace
from harness.assertions import assert_copied
from harness.jobs import Json, build_job

ITEMS_DDL = """
    create table items (
        id integer generated always as identity primary key, price integer, quantity integer,
        total integer generated always as (price * quantity) stored
    )
"""
MODES: dict[str, Json] = {
    "replace": {},
    "staged": {"split_rows": 30},
    "merge": {"mode": "merge"},
    "merge by cursor": {"mode": "merge", "cursor": "id", "lookback": 1000},
    "delete_insert": {"mode": "delete_insert", "key": "quantity"},
}


@pytest.fixture
def target(target: Schema) -> Schema:
    if target.is_greenplum_6:
        pytest.skip("Greenplum 6 has no generated columns; run with --cloudberry")
    return target


@pytest.fixture(autouse=True)
def items(source: Schema) -> None:
    source.execute(ITEMS_DDL)
    source.execute("insert into items (price, quantity) select n, n % 5 from generate_series(1, 100) n")


@pytest.mark.parametrize("mode", MODES)
def test_a_target_with_the_sources_ddl_is_loaded(tailrace: Tailrace, source: Schema, target: Schema, mode: str) -> None:
    target.execute(ITEMS_DDL)
    items_job = build_job(source, "items", **MODES[mode])
    tailrace.call("plan", tailrace.write_job_file(items_job)).expect()
    tailrace.run(items_job).expect()
    assert_copied(source, target, "items")
    source.execute("update items set price = 1000 where id = 7; insert into items (price, quantity) values (3, 4)")

    tailrace.run(items_job).expect()

    assert_copied(source, target, "items")
    tailrace.call("verify", tailrace.write_job_file(items_job)).expect()


def test_append_with_a_cursor_adds_no_duplicates(tailrace: Tailrace, source: Schema, postgres_target: Schema) -> None:
    postgres_target.execute(ITEMS_DDL)
    items_job = build_job(source, "items", mode="append", cursor="id", lookback=10)
    tailrace.run(items_job).expect()
    source.execute("insert into items (price, quantity) values (3, 4)")

    assert tailrace.run(items_job).expect().table["rows"] == 1

    assert_copied(source, postgres_target, "items")


def test_a_new_target_gets_the_values_as_a_plain_column(
    tailrace: Tailrace, source: Schema, postgres_target: Schema
) -> None:
    tailrace.run(build_job(source, "items")).expect()

    assert_copied(source, postgres_target, "items")
    assert postgres_target.count_rows("pg_attribute where attrelid = 'items'::regclass and attgenerated <> ''") == 0


@pytest.mark.parametrize("arguments", [[], ["--adopt"]], ids=["update", "delete and insert"])
def test_a_merge_recomputes_a_column_that_only_the_target_has(
    tailrace: Tailrace, source: Schema, postgres_target: Schema, arguments: list[str]
) -> None:
    postgres_target.execute("""
        create table items (id integer, price integer, doubled integer not null generated always as (price * 2) stored)
    """)
    items_job = build_job(source, "items", mode="merge", select=["id", "price"])
    tailrace.run(items_job).expect()
    source.execute("update items set price = 1000 where id = 7")
    if arguments:
        # A key that is in the target twice cannot be merged by UPDATE.
        postgres_target.execute("insert into items values (7, 1)")

    tailrace.run(items_job, *arguments).expect()

    query = "select id, price, {} from items order by id"
    assert postgres_target.fetch_rows(query.format("doubled")) == source.fetch_rows(query.format("price * 2"))
