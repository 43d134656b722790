"""How `load_path` chooses between Greenplum's segments and COPY, and what it reports if the segments fail."""

import socket
from collections.abc import Iterator

import pytest

from harness import Schema, Tailrace, allocate_port
from harness.assertions import assert_contains, assert_copied, assert_table_failed
from harness.catalog import list_staging_tables
from harness.jobs import build_entry, build_job
from harness.orders import create_large_orders, create_orders
from harness.ports import HOST


@pytest.fixture(params=["no privilege", "closed port", "silent port"])
def segment_failure_fragments(
    request: pytest.FixtureRequest, tailrace: Tailrace, greenplum_target: Schema
) -> Iterator[list[str]]:
    """Makes loading through the segments fail. Yields the substrings expected in the message."""
    if request.param == "no privilege":
        role = greenplum_target.create_role(f"{greenplum_target.schema}_writer")
        greenplum_target.execute(f"""
            alter schema {greenplum_target.schema} owner to {role.user};
            create schema tailrace authorization {role.user}
        """)
        tailrace.connections["dwh"] = role.url
        yield [f"ALTER ROLE {role.user} CREATEEXTTABLE"]
        return
    port = allocate_port()
    tailrace.env["TAILRACE_GPFDIST_ADVERTISE"] = f"{HOST}:{port}"
    with socket.socket() as listener:
        if request.param == "silent port":
            listener.bind((HOST, port))
            listener.listen()
        yield ["cannot reach", f"{HOST}:{port}", "--gpfdist-advertise"]


def test_auto_chooses_by_the_size_of_each_table(tailrace: Tailrace, source: Schema, greenplum_target: Schema) -> None:
    create_large_orders(source)
    create_orders(source, table="small")
    # The planner underestimates this view's row count.
    source.execute("create view underestimated as select * from orders where id + 0 = id")
    tables = ["small", "orders", "underestimated"]

    report = tailrace.run({"tables": [build_entry(source, table) for table in tables]}).expect().report

    assert [table["load_path"] for table in report["tables"]] == ["copy", "native", "native"]
    for table in tables:
        assert_copied(source, greenplum_target, table)
    assert list_staging_tables(greenplum_target) == []


def test_explicit_copy_is_used_for_a_large_table(tailrace: Tailrace, source: Schema, greenplum_target: Schema) -> None:
    create_large_orders(source)

    assert tailrace.run(build_job(source, load_path="copy")).expect().table["load_path"] == "copy"

    assert_copied(source, greenplum_target)


@pytest.mark.parametrize(
    ("segment_failure_fragments", "split_rows"),
    [("no privilege", None), ("no privilege", 3000), ("closed port", 3000), ("silent port", None)],
    indirect=["segment_failure_fragments"],
)
def test_auto_falls_back_to_copy_and_reports_the_reason(
    tailrace: Tailrace,
    source: Schema,
    greenplum_target: Schema,
    segment_failure_fragments: list[str],
    split_rows: int | None,
) -> None:
    create_large_orders(source)

    # Greenplum's own timeout for a gpfdist server is five minutes.
    report = tailrace.run(build_job(source, split_rows=split_rows), timeout=60).expect().table

    assert (report["load_path"], report["retries"]) == ("copy", 0)
    [reason] = [note for note in report["notes"] if "COPY" in note]
    assert_contains(reason, *segment_failure_fragments)
    assert_copied(source, greenplum_target)
    assert list_staging_tables(greenplum_target) == []


@pytest.mark.parametrize("load_path", ["native", "segments"])
@pytest.mark.parametrize("segment_failure_fragments", ["no privilege", "closed port"], indirect=True)
def test_an_explicit_load_path_fails_instead_of_falling_back(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema, segment_failure_fragments: list[str], load_path: str
) -> None:
    create_orders(source)

    assert_table_failed(tailrace.run(build_job(source, load_path=load_path), timeout=60), *segment_failure_fragments)
    assert greenplum_target.list_tables() == []


@pytest.mark.parametrize("segment_failure_fragments", ["no privilege"], indirect=True)
def test_the_reason_is_shown_without_json_too(
    tailrace: Tailrace, source: Schema, segment_failure_fragments: list[str]
) -> None:
    create_large_orders(source)

    result = tailrace.call("run", tailrace.write_job_file(build_job(source))).expect()

    assert_contains(result.stdout + result.stderr, "COPY", *segment_failure_fragments)


@pytest.mark.parametrize("load_path", ["native", "segments"])
def test_loading_through_segments_needs_greenplum(
    tailrace: Tailrace, source: Schema, postgres_target: Schema, load_path: str
) -> None:
    create_orders(source)

    assert_table_failed(tailrace.run(build_job(source, load_path=load_path)), "needs Greenplum", "auto")
    assert postgres_target.list_tables() == []


@pytest.mark.parametrize(("configured", "expected"), [(4, 64), (2, 2), (100, 100)])
def test_interconnect_queue_depth_is_raised_for_few_segments_unless_configured(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema, configured: int, expected: int
) -> None:
    create_orders(source)
    role = greenplum_target.create_role(f"{greenplum_target.schema}_writer", "superuser")
    greenplum_target.execute(f"alter role {role.user} set gp_interconnect_queue_depth = {configured}")
    tailrace.connections["dwh"] = role.url
    result_table = greenplum_target.qualify_table("seen")
    hook_sql = (
        f"create table {result_table} as select setting::int from pg_settings"
        " where name = 'gp_interconnect_queue_depth'"
    )

    tailrace.run(build_job(source, load_path="segments", after=hook_sql)).expect()

    assert greenplum_target.fetch_column("select setting from seen") == [expected]
