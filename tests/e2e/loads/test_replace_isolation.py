"""A `replace` affects neither concurrent readers nor the table's definition, grants and dependent objects."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from e2e.loads.support import Route
from harness import Schema, Tailrace, wait_until
from harness.assertions import assert_copied, assert_table_failed
from harness.barrier import hold_barrier
from harness.jobs import Json, build_job
from harness.markers import direct_and_staged
from harness.orders import ORDERS_COLUMNS, create_orders
from harness.queries import Row

VERSIONS_QUERY = "select note, count(*) from {} group by note"

GREENPLUM_TABLE = f"""
    create table orders ({ORDERS_COLUMNS}) with (appendonly = true, orientation = column, compresstype = zlib)
    distributed by (note) partition by range (id) (start (1) end (1001) every (500), default partition rest)
"""
POSTGRES_TABLE = f"""
    create table orders ({ORDERS_COLUMNS}) partition by range (id);
    create table orders_low partition of orders for values from (1) to (501) with (fillfactor = 70);
    create table orders_rest partition of orders default
"""
DEPENDENT_OBJECTS_SQL = """
    alter table orders add constraint no_debts check (total >= 0);
    alter table orders alter note set default 'none', alter day set not null;
    create index orders_by_day on orders (day);
    create view recent as select * from orders where id > 0;
    create view recent_notes as select note from recent;
    comment on table orders is 'Заказы';
    comment on column orders.total is 'With tax';
    grant select on orders, recent to {role};
    grant update (note) on orders to {role}
"""
CATALOG_QUERIES = [
    "select c.oid, relname, relowner, relacl::text, reloptions, obj_description(c.oid) from {relations}",
    "select c.oid, attname, atttypid, atttypmod, attnotnull, attacl::text, col_description(c.oid, attnum)"
    " from {relations} join pg_attribute on attrelid = c.oid",
    "select pg_get_constraintdef(k.oid) from {relations} join pg_constraint k on conrelid = c.oid",
    "select pg_get_expr(adbin, adrelid) from {relations} join pg_attrdef on adrelid = c.oid",
    "select pg_get_indexdef(indexrelid), indisvalid from {relations} join pg_index on indrelid = c.oid",
    "select inhrelid, inhparent from {relations} join pg_inherits on inhrelid = c.oid",
    "select pg_get_viewdef(c.oid) from {relations} where relkind = 'v'",
]


def read_catalog(target: Schema) -> list[list[Row]]:
    relations = "pg_class c join pg_namespace n on n.oid = relnamespace and nspname = current_schema()"
    storage = "relam" if target.is_cloudberry else "relstorage"
    layout = f"{storage}, pg_get_table_distributedby(c.oid)"
    distribution = f"select c.oid, {layout} from {{relations}} where relkind in ('r', 'p')"
    queries = [*CATALOG_QUERIES, distribution] if target.is_greenplum else CATALOG_QUERIES
    return [sorted(target.fetch_rows(query.format(relations=relations)), key=repr) for query in queries]


def set_version(source: Schema, version: int) -> tuple[Row, ...]:
    """Sets a `note` and a row count that are unique to `version`. Returns the expected result of VERSIONS_QUERY."""
    source.execute(f"delete from orders where id > 1000 - {version}; update orders set note = 'v{version}'")
    return ((f"v{version}", 1000 - version),)


@contextmanager
def run_polling_readers(target: Schema, relations: list[str]) -> Iterator[list[set[tuple[Row, ...]]]]:
    """Yields the distinct results that each reader has received so far. A reader's error is raised on exit."""
    stop = threading.Event()
    reader_results: list[set[tuple[Row, ...]]] = [set() for _ in relations]

    def poll_relation(relation: str, results: set[tuple[Row, ...]]) -> None:
        with target.connect() as connection:
            while not stop.wait(0.005):
                results.add(tuple(connection.execute(VERSIONS_QUERY.format(relation)).fetchall()))

    with ThreadPoolExecutor(len(relations)) as pool:
        readers = [pool.submit(poll_relation, *reader) for reader in zip(relations, reader_results, strict=True)]
        try:
            yield reader_results
        finally:
            stop.set()
            for reader in readers:
                reader.result()


@pytest.fixture(autouse=True)
def orders(source: Schema) -> None:
    create_orders(source)


@pytest.mark.parametrize(
    "keys", [{}, {"storage": "column"}, {"replace_by": "truncate"}], ids=["heap", "column", "truncate"]
)
def test_concurrent_readers_see_either_the_old_or_the_new_rows(route: Route, keys: Json) -> None:
    versions = [set_version(route.source, 0)]
    route.load(**keys)
    route.target.execute("create view recent as select * from orders; create view notes as select note from recent")

    with run_polling_readers(route.target, ["orders", "notes"]) as reader_results:
        for split_rows in [None, 250] * 2:
            wait_until(
                lambda: all(versions[-1] in results for results in reader_results), "the readers to see the rows"
            )
            versions.append(set_version(route.source, len(versions)))
            route.load(split_rows=split_rows, **keys)
        wait_until(lambda: all(versions[-1] in results for results in reader_results), "the readers to see the rows")

    assert reader_results == [set(versions)] * 2


@direct_and_staged
def test_readers_neither_wait_for_a_publish_nor_see_it_early(
    tailrace: Tailrace, source: Schema, target: Schema, splitting: Json
) -> None:
    old_rows = set_version(source, 0)
    tailrace.run(build_job(source)).expect()
    new_rows = set_version(source, 1)

    with hold_barrier(target) as barrier, target.connect() as reader:
        run = tailrace.start_run(build_job(source, after=f"select {barrier.sql_expression}", **splitting))
        barrier.wait_for_arrival()
        reader.execute("set statement_timeout = '20s'")
        assert tuple(reader.execute(VERSIONS_QUERY.format("orders"))) == old_rows

    run.wait_for_result().expect()
    assert tuple(target.fetch_rows(VERSIONS_QUERY.format("orders"))) == new_rows


@pytest.mark.parametrize("storage", ["heap", "column"])
def test_an_older_snapshot_keeps_the_old_rows(tailrace: Tailrace, source: Schema, target: Schema, storage: str) -> None:
    old_rows = set_version(source, 0)
    tailrace.run(build_job(source, storage=storage)).expect()
    set_version(source, 1)
    target.execute("create table other (n int)")

    with target.connect() as reader:
        reader.execute("begin isolation level repeatable read; select * from other")
        tailrace.run(build_job(source)).expect()

        assert tuple(reader.execute(VERSIONS_QUERY.format("orders"))) == old_rows


@pytest.mark.parametrize("keys", [{}, {"split_rows": 250}, {"replace_by": "truncate"}], ids=str)
def test_replace_preserves_the_table_definition_and_dependent_objects(route: Route, schema: str, keys: Json) -> None:
    target = route.target
    target.create_role(f"{schema}_analyst")
    target.execute(GREENPLUM_TABLE if target.is_greenplum else POSTGRES_TABLE)
    target.execute(DEPENDENT_OBJECTS_SQL.format(role=f"{schema}_analyst"))
    target.execute("insert into orders values (5000, '2020-01-01', 1, 'theirs')")
    before = read_catalog(target)
    assert all(before)

    # Layout keys are for tables that Tailrace creates.
    route.load("orders", "--adopt", distributed_by="id", storage="heap", **keys)

    assert read_catalog(target) == before
    assert_copied(route.source, target, into="recent")


def test_a_replace_that_would_cascade_to_another_table_is_rejected(
    tailrace: Tailrace, source: Schema, postgres_target: Schema
) -> None:
    tailrace.run(build_job(source)).expect()
    postgres_target.execute("""
        alter table orders add primary key (id);
        create table reviews (id integer references orders on delete cascade);
        insert into reviews values (1)
    """)

    assert_table_failed(tailrace.run(build_job(source)), "reviews")
    assert postgres_target.count_rows("reviews") == 1
