"""Native loads from each kind of source, by a role with few privileges, and with rejected rows."""

from pathlib import Path

import pytest

from harness import Message, Schema, Tailrace, Topic
from harness.assertions import assert_copied, assert_table_failed
from harness.catalog import list_staging_tables
from harness.jobs import Json, build_job
from harness.markers import direct_and_staged, mark_slow
from harness.orders import ORDERS_COLUMNS, create_orders

ORDERS_TYPES = dict(column.split(" ") for column in ORDERS_COLUMNS.split(", "))


def assert_loaded_natively(report: Json) -> None:
    assert (report["load_path"], report["retries"]) == ("native", 0), report


def test_a_role_needs_only_createexttable_and_no_search_path(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema, schema: str
) -> None:
    create_orders(source)
    role = greenplum_target.create_role(f"{schema}_writer", "createexttable")
    greenplum_target.execute(f"""
        alter role {role.user} set search_path = '';
        alter schema {schema} owner to {role.user};
        create schema tailrace authorization {role.user}
    """)
    tailrace.connections["dwh"] = role.url

    assert_loaded_natively(tailrace.run(build_job(source, load_path="native")).expect().table)

    assert_copied(source, greenplum_target)


@pytest.mark.slow
@direct_and_staged
def test_a_merge_into_a_table_with_dropped_and_reordered_columns(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema, splitting: Json
) -> None:
    create_orders(source)
    greenplum_target.execute("""
        create table orders (note text, dropped integer, total numeric(14,4), day date, id bigint) distributed by (id);
        alter table orders drop dropped;
        insert into orders (id, note) values (1, 'old')
    """)
    job = build_job(source, mode="merge", load_path="native", **splitting)

    assert_loaded_natively(tailrace.run(job, "--adopt").expect().table)

    query = "select id, day, total, note from orders order by id"
    assert greenplum_target.fetch_rows(query) == source.fetch_rows(query)


@pytest.mark.parametrize("splitting", [{}, *mark_slow({"split_rows": 250})], ids=["direct", "staged"])
def test_rows_that_the_worker_or_the_server_rejects_are_recorded(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema, splitting: Json
) -> None:
    source.execute("""
        create table orders (id integer primary key, total text);
        insert into orders select n, case n when 7 then '1.25' when 400 then 'n/a' when 900 then '-1' else n::text end
        from generate_series(1, 1000) n
    """)
    greenplum_target.execute("create table orders (id integer, total numeric(5,1) check (total > 0))")
    keys = {"load_path": "native", "schema_changes": "fail", **splitting}

    assert_table_failed(tailrace.run(build_job(source, max_rejects=2, **keys)), "max_rejects")
    assert greenplum_target.count_rows("orders") == 0

    report = tailrace.run(build_job(source, max_rejects=3, **keys), "--run-id", "second").expect().table

    assert (report["rows"], report["rejected"]) == (997, 3)
    assert greenplum_target.count_rows("orders where total = id") == 997
    rejected_ids = "select (\"row\"->>'id')::integer from tailrace.rejects where run_id = 'second' order by 1"
    assert greenplum_target.fetch_column(rejected_ids) == [7, 400, 900]
    assert list_staging_tables(greenplum_target) == []


@direct_and_staged
def test_a_csv_file(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema, tmp_path: Path, splitting: Json
) -> None:
    create_orders(source)
    lines = [",".join(map(str, row)) for row in source.fetch_rows("table orders")]
    (tmp_path / "orders.csv").write_text("\n".join([",".join(ORDERS_TYPES), *lines, ""]))
    tailrace.connections["source"] = tmp_path.as_uri()
    entry = {"from": "orders.csv", "into": greenplum_target.qualify_table("orders"), "columns": ORDERS_TYPES}

    report = tailrace.run({"tables": [entry | {"mode": "replace", "load_path": "native"} | splitting]}).expect().table

    assert_loaded_natively(report)
    assert (report["splits"] > 1) == bool(splitting)
    assert_copied(source, greenplum_target)


@pytest.mark.slow
def test_a_greenplum_source(tailrace: Tailrace, greenplum_source: Schema, greenplum_target: Schema) -> None:
    create_orders(greenplum_source)

    report = tailrace.run(build_job(greenplum_source, read_path="segments", load_path="native")).expect().table

    assert_loaded_natively(report)
    assert_copied(greenplum_source, greenplum_target)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"mode": "append"}, {"mode": "merge", "key": "id"}], ids=["append", "merge"])
def test_a_kafka_topic(tailrace: Tailrace, source: Schema, topic: Topic, greenplum_target: Schema, keys: Json) -> None:
    create_orders(source, 100)
    messages = source.fetch_column("select to_json(orders)::text from orders")
    topic.produce(Message(message, partition=0) for message in [*messages, '{"id": "invalid"}'])
    entry = {"into": greenplum_target.qualify_table("orders"), "columns": ORDERS_TYPES, "load_path": "native"}

    report = tailrace.run({"source": "bus", "topic": topic.name, "tables": [entry | keys]}).expect().table

    assert_loaded_natively(report)
    assert (report["rows"], report["rejected"]) == (100, 1)
    assert greenplum_target.compute_checksum("orders", list(ORDERS_TYPES)) == source.compute_checksum("orders")
