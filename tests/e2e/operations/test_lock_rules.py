"""A load neither blocks other sessions for long nor waits for them indefinitely, in the target or in the source."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import psycopg
import pytest

from e2e.operations.orders import ROWS, STAGED, Orders
from e2e.operations.synchronization import collect_samples
from harness import Cluster, Schema, Tailrace, wait_until
from harness.catalog import backdate_ledger, count_queued_locks
from harness.failpoints import ONE_SLOT, build_failpoint_env, resume_and_wait, start_paused_run
from harness.jobs import configure_connection
from harness.markers import on_greenplum, on_postgres

PARTITIONED_TABLE_SQL = """
    create table parts (id integer, amount integer, note text) partition by range (id);
    create table low partition of parts for values from (minvalue) to (1500);
    create table high partition of parts default;
    insert into parts select * from orders
"""


@contextmanager
def hold_locks(database: Schema, statements: str) -> Iterator[int]:
    """Holds the locks that `statements` acquire until the block ends, and yields the session's pid."""
    with database.connect(autocommit=False) as connection:
        connection.execute(statements)
        yield connection.info.backend_pid


@pytest.mark.parametrize(
    ("keys", "lock"),
    [
        ({}, "row exclusive"),
        ({"replace_by": "truncate", **STAGED}, "access share"),
        ({"mode": "append", "where": f"id > {ROWS}"}, "share"),
    ],
    ids=["delete behind a writer", "truncate behind a reader", "append behind an index build"],
)
@on_greenplum
def test_a_waiting_publish_does_not_block_readers_and_reports_the_lock_holder(
    cluster: Cluster, orders: Orders, keys: Any, lock: str
) -> None:
    target = orders.target
    cluster.submit(orders.build_job()).expect()
    before = orders.compute_target_checksum()
    orders.insert_rows(10)

    with hold_locks(target, f"lock table orders in {lock} mode") as pid:
        run = cluster.start_submit(orders.build_job(**keys), "--run-id", "blocked")
        wait_until(lambda: count_queued_locks(target, "orders"), "the publish to ask for its lock")
        with target.connect() as reader:
            reader.execute("set statement_timeout = '15s'")
            assert reader.execute("select count(*) from orders").fetchone() == (ROWS,)
        waiting = wait_until(
            lambda: cluster.get_status("blocked")["tables"][0]["waiting"], "the status to name the holder"
        )
        assert f"pid {pid} (user postgres, stand)" in waiting
        assert orders.compute_target_checksum() == before

    assert run.wait_for_result().expect().table["waiting"] is None
    orders.assert_loaded()


@on_postgres
def test_a_lock_wait_is_reported_and_times_out_after_lock_wait(tailrace: Tailrace, orders: Orders) -> None:
    tailrace.run(orders.build_job()).expect()
    configure_connection(tailrace, "dwh", lock_wait="1s")
    unlocked_table = orders.create_another("free")

    with hold_locks(orders.target, "lock table orders in row exclusive mode") as pid:
        result = tailrace.run({"tables": [orders.build_entry(), unlocked_table.build_entry()]}).expect(1)

    error = result.report["tables"][0]["error"]
    assert f"pid {pid}" in error
    assert "lock_wait" in error
    assert f"pid {pid}" in result.stderr
    unlocked_table.assert_loaded()


@on_greenplum
def test_jobs_that_list_tables_in_opposite_orders_both_finish(tailrace: Tailrace, orders: Orders) -> None:
    tables = [orders, orders.create_another("other")]
    entries = [table.build_entry(mode="merge") for table in tables]
    tailrace.run({"tables": entries}).expect()
    for table in tables:
        table.rewrite()

    slow_env = build_failpoint_env("publish.before_commit=sleep(300)@*")
    runs = [tailrace.start_run({"tables": order}, *ONE_SLOT, env=slow_env) for order in (entries, entries[::-1])]
    for run, table in zip(runs, tables, strict=True):
        run.wait_for_result().expect()
        table.assert_loaded()


@on_greenplum
def test_pruning_never_waits_for_a_ledger_lock(tailrace: Tailrace, orders: Orders) -> None:
    other = orders.create_another("other")
    for _ in range(2):
        tailrace.run(orders.build_job()).expect()
    backdate_ledger(orders.target)

    with (
        hold_locks(orders.target, "lock table tailrace.ledger in row exclusive mode"),
        collect_samples(lambda: count_queued_locks(orders.target, "tailrace.ledger")) as queued,
    ):
        tailrace.run(other.build_job()).expect()
    assert not any(queued)
    assert orders.list_ledger_entries() == [1, 2]

    tailrace.run(other.build_job()).expect()
    assert orders.list_ledger_entries() == [2]


def test_a_new_attempt_terminates_a_paused_attempt_of_the_same_run(tailrace: Tailrace, orders: Orders) -> None:
    job = orders.build_job(mode="append")
    paused_attempt = start_paused_run(tailrace, job, "publish.before_commit", "--run-id", "nightly")

    tailrace.run(job, "--run-id", "nightly").expect()
    orders.assert_loaded()
    resume_and_wait(paused_attempt).expect()
    orders.assert_loaded()


@on_postgres
def test_a_load_waits_for_another_run_without_terminating_it(tailrace: Tailrace, orders: Orders) -> None:
    tailrace.run(orders.build_job()).expect()
    first = start_paused_run(tailrace, orders.build_job(), "publish.before_commit")
    orders.rewrite()
    second = tailrace.start_run(orders.build_job())
    second.wait_for(lambda: "waiting for a lock" in second.log, "the second run to name the first")

    table = resume_and_wait(first).expect().table
    assert (table["state"], table["retries"]) == ("succeeded", 0)
    second.wait_for_result().expect()
    orders.assert_loaded()


@on_postgres
def test_a_queued_alter_table_does_not_deadlock_the_source(tailrace: Tailrace, orders: Orders) -> None:
    source, expected = orders.source, orders.compute_source_checksum()
    run = start_paused_run(tailrace, orders.build_job(**STAGED), "prepare.after_commit", "--slots", "4")
    with ThreadPoolExecutor(1) as pool:
        alter_future = pool.submit(source.execute, "set lock_timeout = '60s'; alter table orders add extra integer")
        wait_until(lambda: count_queued_locks(source, "orders"), "ALTER TABLE to queue behind the snapshot's holder")
        assert resume_and_wait(run).expect().table["splits"] > 1
        alter_future.result()
    assert orders.compute_target_checksum() == expected


@on_postgres
def test_the_snapshot_session_locks_every_leaf_partition(tailrace: Tailrace, orders: Orders) -> None:
    orders.source.execute(PARTITIONED_TABLE_SQL)
    parts = Orders(orders.source, orders.target, "parts")
    run = start_paused_run(tailrace, parts.build_job(**STAGED), "prepare.after_commit")
    for leaf in ("low", "high"):
        with pytest.raises(psycopg.errors.LockNotAvailable):
            orders.source.execute(f"set lock_timeout = '50ms'; truncate {leaf}")
    resume_and_wait(run).expect()
    parts.assert_loaded()


@pytest.mark.parametrize("read", ["table", "query"])
@on_postgres
def test_a_table_refilled_as_the_load_starts_is_not_read_as_empty(
    tailrace: Tailrace, orders: Orders, read: str
) -> None:
    source, name = orders.source, orders.source.qualify_table("parts")
    source.execute(PARTITIONED_TABLE_SQL)
    entry = {"from": name} if read == "table" else {"query": f"select * from {name}", "into": name, "mode": "replace"}

    with hold_locks(source, "truncate high; insert into high select * from orders where id >= 1500"):
        run = tailrace.start_run({"tables": [entry]})
        wait_until(lambda: count_queued_locks(source, "high"), "the load to wait for the leaf")

    assert run.wait_for_result().expect().table["rows"] == ROWS


@on_postgres
def test_a_load_fails_when_its_snapshot_exceeds_max_snapshot_age(tailrace: Tailrace, orders: Orders) -> None:
    configure_connection(tailrace, "source", max_snapshot_age="500ms")
    result = tailrace.run(
        orders.build_job(**STAGED), *ONE_SLOT, env=build_failpoint_env("write.after_commit=sleep(600)")
    ).expect(1)
    assert "max_snapshot_age" in result.table["error"]
    assert not orders.target.has_table("orders")
