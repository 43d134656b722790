"""When `load_path: auto` uses the extension, what it uses otherwise, and why `load_path: native` can fail."""

from collections.abc import Iterator
from contextlib import closing

import pytest

from harness import Database, Greenplum, Schema, Tailrace, create_temporary_schema
from harness.assertions import assert_contains, assert_copied, assert_table_failed
from harness.catalog import list_staging_tables
from harness.jobs import build_job
from harness.markers import mark_slow
from harness.orders import ORDERS_COLUMNS, create_large_orders, create_orders
from harness.proxies.postgres import PostgresProxy

# Bodies for `tailrace_get_format_version()`. Only the second segment differs, as after an incomplete upgrade.
_IS_SECOND_SEGMENT = "current_setting('gp_contentid') = '1'"
INCOMPATIBLE_VERSION_FUNCTIONS = {
    "other version": f"if {_IS_SECOND_SEGMENT} then return 2; end if; return 1;",
    "missing library": f"if {_IS_SECOND_SEGMENT} then raise undefined_file; end if; return 1;",
}


@pytest.fixture(scope="module")
def plain_database(greenplum: Greenplum) -> Database:
    return greenplum.create_database("without_extension", with_extension=False)


@pytest.fixture
def plain_target(plain_database: Database, schema: str, tailrace: Tailrace) -> Iterator[Schema]:
    """A schema in a database without the extension. A test may create the extension."""
    tailrace.connections["dwh"] = plain_database.url
    with create_temporary_schema(plain_database, schema, tailrace) as target:
        yield target
    plain_database.execute("drop extension if exists tailrace")


@pytest.mark.slow
def test_auto_uses_the_extension_while_the_database_has_it(
    tailrace: Tailrace, source: Schema, plain_target: Schema
) -> None:
    create_large_orders(source)
    source.execute("analyze orders")
    job_file = tailrace.write_job_file(build_job(source, storage="heap"))

    for statement, expected_path in [("create extension tailrace", "native"), ("drop extension tailrace", "copy")]:
        plain_target.execute(statement)
        assert tailrace.call("plan", job_file, "--json").expect().table["detail"]["load_path"] == expected_path
        report = tailrace.run(job_file).expect().table
        assert (report["load_path"], report["retries"]) == (expected_path, 0)
        assert_copied(source, plain_target)


def test_native_without_the_extension_names_the_remedy(
    tailrace: Tailrace, source: Schema, plain_target: Schema
) -> None:
    create_orders(source)
    job = build_job(source, load_path="native")

    assert_table_failed(tailrace.run(job), "CREATE EXTENSION tailrace")
    assert plain_target.list_tables() == []

    plain_target.execute("CREATE EXTENSION tailrace")
    assert tailrace.run(job).expect().table["load_path"] == "native"
    assert_copied(source, plain_target)


@pytest.mark.parametrize(("load_path", "uses_formatter"), [("native", True), *mark_slow(("segments", False))])
def test_only_native_calls_the_formatter(
    tailrace: Tailrace, source: Schema, plain_target: Schema, load_path: str, uses_formatter: bool
) -> None:
    create_orders(source)
    plain_target.execute("create extension tailrace")

    with closing(PostgresProxy(plain_target)) as proxy:
        tailrace.connections["dwh"] = proxy.add_listener("run")
        tailrace.run(build_job(source, load_path=load_path)).expect()
        # The earlier statement creates the probe's table.
        *_, statement = proxy.find_statements("CREATE EXTERNAL TABLE")

    assert ("tailrace_read_row" in statement.text) == uses_formatter
    assert_copied(source, plain_target)


@pytest.mark.parametrize("case", ["other version", *mark_slow("missing library")])
def test_an_incompatible_library_on_one_segment_is_not_used(
    tailrace: Tailrace, source: Schema, plain_target: Schema, case: str
) -> None:
    create_large_orders(source)
    plain_target.execute(f"""
        create extension tailrace;
        create or replace function pg_catalog.tailrace_get_format_version() returns integer language plpgsql
        as $$ begin {INCOMPATIBLE_VERSION_FUNCTIONS[case]} end $$
    """)

    assert_table_failed(tailrace.run(build_job(source, load_path="native")), "install", "extension")
    assert plain_target.list_tables() == []

    report = tailrace.run(build_job(source)).expect().table
    assert (report["load_path"], report["retries"]) == ("copy", 0)
    assert_contains(" ".join(report["notes"]), "extension")
    assert_copied(source, plain_target)


@pytest.mark.slow
def test_a_database_in_another_encoding_is_not_loaded_natively(
    tailrace: Tailrace, source: Schema, greenplum: Greenplum, schema: str
) -> None:
    target = greenplum.create_database(schema, "encoding 'WIN1251' lc_collate 'C' lc_ctype 'C'").create_schema(schema)
    tailrace.connections["dwh"] = target.url
    create_large_orders(source)

    assert_table_failed(tailrace.run(build_job(source, load_path="native")), "WIN1251", "UTF8")
    assert target.list_tables() == []

    assert tailrace.run(build_job(source)).expect().table["load_path"] == "copy"
    assert_copied(source, target)


def test_read_path_native_is_refused(tailrace: Tailrace) -> None:
    job_file = tailrace.write_job_file({"tables": [{"from": "public.orders", "read_path": "native"}]})

    assert_contains(tailrace.call("check", job_file).expect(2).stderr, "read_path", "native", "segments")


@pytest.mark.parametrize(
    ("row_count", "note_bytes", "is_binary"),
    [pytest.param(120_000, 60, False, marks=pytest.mark.slow), (1200, 10_000, True)],
    ids=["short", "long"],
)
def test_without_the_extension_auto_uses_binary_copy_only_for_long_values(
    tailrace: Tailrace, source: Schema, plain_target: Schema, row_count: int, note_bytes: int, is_binary: bool
) -> None:
    create_orders(source, row_count, note_bytes=note_bytes)
    plain_target.execute(f"create table orders ({ORDERS_COLUMNS}, statement text default current_query())")

    report = tailrace.run(build_job(source)).expect().table

    assert (report["load_path"], report["retries"]) == ("copy", 0)
    assert bool(plain_target.count_rows("orders where statement ~* 'binary'")) == is_binary
    assert plain_target.compute_checksum("orders", ["id", "day", "total", "note"]) == source.compute_checksum("orders")


@pytest.mark.parametrize("storage", ["column", *mark_slow("row")])
def test_without_the_extension_auto_replaces_append_optimised_rows_through_the_segments(
    tailrace: Tailrace, source: Schema, plain_target: Schema, storage: str
) -> None:
    create_large_orders(source)
    job = build_job(source, storage=storage)

    assert [tailrace.run(job).expect().table["load_path"] for _ in range(2)] == ["copy", "segments"]

    assert_copied(source, plain_target)
    assert list_staging_tables(plain_target) == []


@pytest.mark.slow
@pytest.mark.usefixtures("greenplum")
def test_on_four_segments_auto_uses_the_segments_with_or_without_the_extension(
    tailrace: Tailrace, source: Schema, schema: str
) -> None:
    create_large_orders(source)
    with Greenplum(segment_count=4) as server:
        for with_extension, expected_path in [(False, "segments"), (True, "native")]:
            target = server.create_database(expected_path, with_extension=with_extension).create_schema(schema)
            tailrace.connections["dwh"] = target.url

            assert tailrace.run(build_job(source)).expect().table["load_path"] == expected_path

            assert_copied(source, target)
