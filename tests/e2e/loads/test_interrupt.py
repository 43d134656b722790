"""Ctrl-C cancels a load at any stage, and leaves the table unchanged and no staging tables or sessions."""

import signal
from collections.abc import Callable

import pytest

from e2e.loads.support import count_staged_splits, limit_source_rate
from harness import BackgroundCommand, Schema, Tailrace, wait_until
from harness.assertions import assert_copied
from harness.barrier import hold_barrier
from harness.catalog import count_loader_sessions, list_staging_tables
from harness.jobs import Json, build_entry, build_job
from harness.markers import direct_and_staged
from harness.orders import create_large_orders, create_orders

CancellationAssertion = Callable[[BackgroundCommand], None]


@pytest.fixture
def assert_cancelled(tailrace: Tailrace, source: Schema, target: Schema) -> CancellationAssertion:
    """Loads 10 rows of `orders`. Returns a function that asserts that a run was cancelled and left them unchanged."""
    create_large_orders(source)
    tailrace.run(build_job(source, mode="replace", where="id <= 10")).expect()
    before = target.compute_checksum("orders")

    def assert_run_cancelled(run: BackgroundCommand) -> None:
        result = run.wait_for_result(30).expect(1)
        assert (result.report["state"], result.table["state"]) == ("cancelled", "cancelled")
        wait_until(
            lambda: count_loader_sessions(source) + count_loader_sessions(target) == 0,
            "the loader's sessions to end",
            10,
        )
        assert target.compute_checksum("orders") == before
        assert list_staging_tables(target) == []

    return assert_run_cancelled


def test_interrupt_while_the_source_is_blocked(
    tailrace: Tailrace, source: Schema, target: Schema, assert_cancelled: CancellationAssertion
) -> None:
    with hold_barrier(source) as barrier:
        # By this row the target's statement is running, and on Greenplum the segments are reading.
        run = tailrace.start_run(build_job(source, mode="replace", where=f"id < 11900 or {barrier.sql_expression}"))
        barrier.wait_for_arrival()
        active_writes = (
            "pg_stat_activity where state = 'active' and query ~ '^(COPY .* FROM STDIN|INSERT INTO .* SELECT)'"
        )
        wait_until(lambda: target.count_rows(active_writes), "rows to reach the target")

        run.interrupt()

        assert_cancelled(run)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM], ids=lambda signal_number: signal_number.name)
def test_interrupt_between_splits(
    tailrace: Tailrace,
    source: Schema,
    target: Schema,
    assert_cancelled: CancellationAssertion,
    signal_number: signal.Signals,
) -> None:
    limit_source_rate(tailrace, source, 1000)
    run = tailrace.start_run(build_job(source, split_rows=200), "--slots", "2")
    wait_until(lambda: count_staged_splits(target), "the first split")

    run.send_signal(signal_number)

    assert_cancelled(run)


@pytest.mark.parametrize("splitting", [{}, {"split_rows": 4000}], ids=["direct", "staged"])
def test_interrupt_just_before_the_commit(
    tailrace: Tailrace, source: Schema, target: Schema, assert_cancelled: CancellationAssertion, splitting: Json
) -> None:
    with hold_barrier(target) as barrier:
        run = tailrace.start_run(build_job(source, after=f"select {barrier.sql_expression}", **splitting))
        barrier.wait_for_arrival()

        run.interrupt()

        assert_cancelled(run)


def test_interrupt_while_waiting_for_a_lock(
    tailrace: Tailrace, source: Schema, target: Schema, assert_cancelled: CancellationAssertion
) -> None:
    with target.connect(autocommit=False) as lock_holder:
        lock_holder.execute("lock table orders in exclusive mode")
        run = tailrace.start_run(build_job(source))
        run.wait_for(lambda: "waiting for a lock" in run.log, "the run to log its lock wait")

        run.interrupt()

        assert_cancelled(run)


@direct_and_staged
def test_finished_tables_are_kept_and_the_same_run_id_resumes_the_rest(
    tailrace: Tailrace, source: Schema, target: Schema, splitting: Json
) -> None:
    for table in ("first", "second"):
        create_orders(source, table=table)
    with hold_barrier(target) as barrier:
        tables = [
            build_entry(source, "first"),
            build_entry(source, "second", needs="first", after=f"select {barrier.sql_expression}"),
        ]
        job = {"defaults": {"mode": "append", **splitting}, "tables": tables}
        run = tailrace.start_run(job, "--run-id", "monday")
        barrier.wait_for_arrival()

        run.interrupt()

        assert [table["state"] for table in run.wait_for_result(30).expect(1).report["tables"]] == [
            "succeeded",
            "cancelled",
        ]
    assert target.list_tables() == ["first"]

    tailrace.run(job, "--run-id", "monday").expect()

    for table in ("first", "second"):
        assert_copied(source, target, table)
