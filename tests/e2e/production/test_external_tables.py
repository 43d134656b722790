"""A Greenplum source's external tables are read when an entry names them, and no wildcard matches them."""

import pytest

from harness import Schema, Tailrace
from harness.assertions import assert_copied, assert_table_failed
from harness.jobs import Json, build_job
from harness.orders import create_orders


def create_external_table(source: Schema, table: str, command: str) -> None:
    """Its rows are what `command` prints on one segment."""
    source.execute(f"create external web table {table} (id integer) execute '{command}' on segment 0 format 'text'")


@pytest.mark.parametrize(
    ("keys", "expected_ids"),
    [
        ({}, [1, 2, 3, 4, 5]),
        ({"read_path": "segments"}, [1, 2, 3, 4, 5]),
        ({"mode": "replace", "where": "id > 3"}, [4, 5]),
        ({"mode": "append", "cursor": "id"}, [1, 2, 3, 4, 5]),
    ],
    ids=["whole", "segments", "where", "cursor"],
)
def test_an_external_table_is_read_by_name(
    tailrace: Tailrace, greenplum_source: Schema, postgres_target: Schema, keys: Json, expected_ids: list[int]
) -> None:
    create_external_table(greenplum_source, "feed", "seq 5")
    feed_job = build_job(greenplum_source, "feed", **keys)

    for _ in range(2):
        tailrace.run(feed_job).expect()
        assert postgres_target.fetch_column("select id from feed order by id") == expected_ids

    tailrace.call("verify", tailrace.write_job_file(feed_job)).expect()


def test_wildcards_and_discover_exclude_external_tables(
    tailrace: Tailrace, greenplum_source: Schema, postgres_target: Schema
) -> None:
    create_orders(greenplum_source)
    create_external_table(greenplum_source, "inbound", "seq 5")
    greenplum_source.execute("create writable external web table outbound (id integer) execute 'cat' format 'text'")

    report = tailrace.run(build_job(greenplum_source, "*")).expect().report
    discovered = tailrace.call("discover", "source", "--schema", greenplum_source.schema).expect().stdout

    assert [table["from"] for table in report["tables"]] == [greenplum_source.qualify_table("orders")]
    assert_copied(greenplum_source, postgres_target)
    assert [name for name in ("orders", "inbound", "outbound") if name in discovered] == ["orders"]


def test_a_wildcard_reads_a_table_with_its_external_partition(
    tailrace: Tailrace, greenplum_source: Schema, postgres_target: Schema
) -> None:
    create_external_table(greenplum_source, "archive", "seq 3")
    greenplum_source.execute("""
        create table events (id integer) distributed randomly
        partition by range (id) (partition cold start (1) end (4), partition hot start (4) end (9));
        insert into events values (4), (5);
        alter table events exchange partition cold with table archive without validation;
        drop table archive
    """)

    tailrace.run(build_job(greenplum_source, "*")).expect()

    assert postgres_target.list_tables() == ["events"]
    assert postgres_target.fetch_column("select id from events order by id") == [1, 2, 3, 4, 5]


def test_a_malformed_row_fails_the_table(tailrace: Tailrace, greenplum_source: Schema, postgres_target: Schema) -> None:
    create_external_table(greenplum_source, "feed", "seq 5; echo six")

    assert_table_failed(tailrace.run(build_job(greenplum_source, "feed")), '"six"')

    assert postgres_target.list_tables() == []
