"""A timeout that is set for the role does not cancel a load."""

import pytest

from e2e.production.roles import create_role
from harness import Schema, Tailrace
from harness.assertions import assert_copied
from harness.failpoints import build_failpoint_env
from harness.jobs import Json, build_job
from harness.orders import create_orders

STATEMENT_TIMEOUT = {"statement_timeout": "400ms"}
SLEEP_CALL = "pg_sleep(0.5)"


@pytest.fixture(params=["greenplum", "postgres"])
def slow_source(request: pytest.FixtureRequest, tailrace: Tailrace) -> Schema:
    """Has the view `orders`, each scan of which exceeds the role's `statement_timeout`."""
    source: Schema = request.getfixturevalue("greenplum_source" if request.param == "greenplum" else "source")
    create_orders(source, table="stored")
    source.execute(f"""
        create function pause() returns boolean language plpgsql as $$ begin perform {SLEEP_CALL}; return true; end $$;
        create view orders as select * from stored where case when id = 1000 then pause() else true end
    """)
    tailrace.connections["source"] = create_role(source, "reader", STATEMENT_TIMEOUT).url
    return source


def test_a_statement_timeout_does_not_cancel_the_scan_for_the_cursors_maximum(
    tailrace: Tailrace, slow_source: Schema, postgres_target: Schema
) -> None:
    """Before PostgreSQL 13, one timer covers all statements of a message, even after a SET among them."""
    tailrace.run(build_job(slow_source, mode="merge", key="id", cursor="id")).expect()

    assert_copied(slow_source, postgres_target, "stored", "orders")


@pytest.mark.slow
def test_a_statement_timeout_cancels_no_other_read_of_the_source(
    tailrace: Tailrace, slow_source: Schema, postgres_target: Schema
) -> None:
    view = slow_source.qualify_table("orders")
    query = f"""select '{view}'::text as "from" from {view} where id = 1000"""
    tables_from_job = {"tables_from": {"connection": "source", "query": query}}
    incremental_job = build_job(slow_source, mode="merge", key="id", cursor="id", deletes=True)

    tailrace.run(tables_from_job | {"defaults": {"split_by": "id", "split_rows": 400}}).expect()
    assert_copied(slow_source, postgres_target, "stored", "orders")

    for change in ("delete from stored where id = 7", "insert into stored values (1001)"):
        slow_source.execute(change)
        tailrace.run(incremental_job).expect()
        assert_copied(slow_source, postgres_target, "stored", "orders")
    for command in ("plan", "verify"):
        tailrace.call(command, tailrace.write_job_file(incremental_job)).expect()


@pytest.mark.parametrize(
    "keys", [{}, pytest.param({"split_rows": 500}, marks=pytest.mark.slow)], ids=["direct", "staged"]
)
def test_a_statement_timeout_does_not_cancel_the_targets_statements(
    tailrace: Tailrace, source: Schema, target: Schema, keys: Json
) -> None:
    create_orders(source)
    tailrace.connections["dwh"] = create_role(target, "loader", STATEMENT_TIMEOUT).url

    tailrace.run(build_job(source, before=f"select {SLEEP_CALL}", after=f"select {SLEEP_CALL}", **keys)).expect()

    assert_copied(source, target)


def test_the_segments_of_a_source_wait_past_gpfdist_retry_timeout(
    tailrace: Tailrace, greenplum_source: Schema, postgres_target: Schema
) -> None:
    create_orders(greenplum_source, rows=100)
    # 26 MB is more than the worker buffers, so the segments' requests stay unanswered during the pause.
    greenplum_source.execute("create view wide as select id, repeat(note, 20000) as note from orders")
    tailrace.connections["source"] = create_role(greenplum_source, "reader", {"gpfdist_retry_timeout": "1"}).url
    wide_job = build_job(greenplum_source, "wide", read_path="segments")

    report = tailrace.run(wide_job, env=build_failpoint_env("transfer.chunk=sleep(2500)")).expect().table

    assert report["retries"] == 0
    assert_copied(greenplum_source, postgres_target, "wide")


@pytest.mark.parametrize("distributed_by", ["id", pytest.param("random", marks=pytest.mark.slow)])
def test_the_segments_of_a_target_wait_past_readable_external_table_timeout(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema, distributed_by: str
) -> None:
    create_orders(source)
    role = create_role(greenplum_target, "loader", {"readable_external_table_timeout": "1"})
    tailrace.connections["dwh"] = role.url
    orders_job = build_job(source, load_path="segments", distributed_by=distributed_by)

    # A segment checks that timeout every 5 seconds.
    report = tailrace.run(orders_job, env=build_failpoint_env("transfer.chunk=sleep(5800)")).expect().table

    assert report["retries"] == 0
    assert_copied(source, greenplum_target)
