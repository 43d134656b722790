"""The schemas and tables that a load creates."""

import pytest

from harness import Schema, Tailrace
from harness.assertions import assert_copied, assert_table_failed
from harness.catalog import list_staging_tables
from harness.jobs import Json, build_job
from harness.markers import direct_and_staged
from harness.orders import create_orders

HEAP, ROW, COLUMN = "heap", "row", "column"
DAILY_PARTITIONS = "range (day) (start (date '2024-01-01') end (date '2024-01-05') every (interval '1 day'))"


def get_layout(target: Schema, table: str = "orders") -> tuple[str, str]:
    distribution = target.fetch_value("select pg_get_table_distributedby(%s::regclass)", [table])
    return distribution.removeprefix("DISTRIBUTED "), target.get_storage(table)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, ("BY (id)", HEAP)),
        ({"select": ["day", "note"]}, ("RANDOMLY", HEAP)),
        ({"distributed_by": ["note", "day"], "storage": "row"}, ("BY (note, day)", ROW)),
        ({"distributed_by": "random", "storage": "column", "load_path": "native"}, ("RANDOMLY", COLUMN)),
        ({"distributed_by": "day", "storage": "column", "split_rows": 250}, ("BY (day)", COLUMN)),
        ({"distributed_by": "replicated"}, ("REPLICATED", HEAP)),
        ({"distributed_by": "replicated", "load_path": "native"}, ("REPLICATED", HEAP)),
        ({"distributed_by": "replicated", "load_path": "segments", "split_rows": 250}, ("REPLICATED", HEAP)),
    ],
    ids=lambda value: "-".join(map(str, value.values())) or "default" if isinstance(value, dict) else value[1],
)
def test_distribution_and_storage(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema, keys: Json, expected: tuple[str, str]
) -> None:
    create_orders(source)

    # The second load writes to the table that the first one created.
    reports = [tailrace.run(build_job(source, **keys)).expect().table for _ in range(2)]

    assert [(report["rows"], report["deleted"]) for report in reports] == [(1000, 0), (1000, 1000)]
    assert get_layout(greenplum_target) == expected
    assert greenplum_target.compute_checksum("orders") == source.compute_checksum("orders", keys.get("select"))


def test_a_large_table_is_column_oriented_and_compressed(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema
) -> None:
    create_orders(source, 20_000, note_bytes=1000)

    tailrace.run(build_job(source)).expect()

    assert get_layout(greenplum_target) == ("BY (id)", COLUMN)
    compression_query = "select compresstype::text, compresslevel from pg_appendonly where relid = 'orders'::regclass"
    assert greenplum_target.fetch_rows(compression_query) == [("zstd", 1)]


def test_a_primary_key_that_greenplum_cannot_hash_still_loads(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema
) -> None:
    source.execute("create table prices (price money primary key); insert into prices values (1), (2)")

    tailrace.run(build_job(source, "prices")).expect()

    assert_copied(source, greenplum_target, "prices")


@direct_and_staged
def test_partition_by(tailrace: Tailrace, source: Schema, greenplum_target: Schema, splitting: Json) -> None:
    create_orders(source)

    tailrace.run(build_job(source, partition_by=DAILY_PARTITIONS, **splitting)).expect()

    assert greenplum_target.fetch_column("select count(*) from orders group by tableoid") == [250] * 4
    assert all(table.startswith("orders") for table in greenplum_target.list_tables())
    assert_copied(source, greenplum_target)


@pytest.mark.parametrize("load_path", ["segments", "copy"])
def test_a_row_with_no_partition_is_named(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema, load_path: str
) -> None:
    create_orders(source, 20)
    source.execute("update orders set day = '2030-01-01' where id = 17")

    assert_table_failed(
        tailrace.run(build_job(source, partition_by=DAILY_PARTITIONS, load_path=load_path)), "partition", "id=17"
    )
    assert greenplum_target.list_tables() == []


@direct_and_staged
def test_order_by(tailrace: Tailrace, source: Schema, target: Schema, splitting: Json) -> None:
    create_orders(source)

    tailrace.run(build_job(source, order_by=["day", "id"], **splitting)).expect()

    segment = "gp_segment_id" if target.is_greenplum else "0"
    stored_rows = target.fetch_rows(f"select {segment}, day, id from orders order by 1, ctid")
    assert stored_rows == sorted(stored_rows)
    assert_copied(source, target)


def test_postgres_ignores_greenplums_layout_keys(tailrace: Tailrace, source: Schema, postgres_target: Schema) -> None:
    create_orders(source)

    tailrace.run(build_job(source, distributed_by="day", storage="column", partition_by=DAILY_PARTITIONS)).expect()

    assert_copied(source, postgres_target)


@direct_and_staged
def test_a_missing_schema_is_created_and_the_table_analysed(
    tailrace: Tailrace, source: Schema, target: Schema, splitting: Json
) -> None:
    create_orders(source)
    target.execute(f"drop schema {target.schema}")

    tailrace.run(build_job(source, **splitting)).expect()

    assert_copied(source, target)
    assert target.count_rows(f"pg_stats where schemaname = '{target.schema}' and tablename = 'orders'") == 4
    assert list_staging_tables(target) == []
