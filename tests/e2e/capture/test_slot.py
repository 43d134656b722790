"""The ledger has the position. The slot follows it, and never blocks or overtakes it unnoticed."""

from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from e2e.capture.scenario import SNAPSHOT_NOTE, Capture, get_table_report, interrupt_run
from harness import Database, Postgres, wait_until
from harness.assertions import assert_contains
from harness.catalog import count_queued_locks
from harness.failpoints import start_paused_run

WRITE_OTHER_WAL = "create table filler as select generate_series(1, 20000); drop table filler"


@contextmanager
def override_setting(database: Database, name: str, value: str) -> Iterator[None]:
    def alter_system(clause: str, expected: str) -> None:
        database.execute(f"alter system {clause}")
        database.execute("select pg_reload_conf()")
        wait_until(lambda: database.fetch_value(f"show {name}") == expected, f"{name} to become {expected}")

    original_value = database.fetch_value(f"show {name}")
    try:
        alter_system(f"set {name} = '{value}'", value)
        yield
    finally:
        alter_system(f"reset {name}", original_value)


def count_waiting_sessions(database: Database) -> int:
    return database.count_rows("pg_stat_activity where wait_event_type = 'Lock'")


def assert_only_backfill_recovers(capture: Capture, *fragments: str) -> None:
    for _ in range(2):
        assert_contains(capture.load_expecting_error(), *fragments, "--backfill")
    assert capture.fetch_ids() == [1, 2, 3, 4, 5]
    capture.load_and_compare("--backfill")
    capture.load_changes_and_compare("insert into orders values (6)")


@pytest.fixture(autouse=True)
def orders(capture: Capture) -> None:
    capture.create_table()
    capture.load()


def test_a_missing_slot_stops_the_job(capture: Capture) -> None:
    capture.commit("delete from orders where id = 1")
    capture.commit("select pg_drop_replication_slot(slot_name) from pg_replication_slots")

    assert_only_backfill_recovers(capture, "does not exist")


def test_a_slot_that_is_ahead_of_the_ledger_stops_the_job(capture: Capture) -> None:
    capture.commit("delete from orders where id = 1")
    capture.commit("select pg_replication_slot_advance(slot_name, pg_current_wal_lsn()) from pg_replication_slots")

    assert_only_backfill_recovers(capture, "ahead of")


@pytest.mark.slow
def test_an_invalidated_slot_stops_the_job(capture: Capture) -> None:
    capture.commit("delete from orders where id = 1")
    with override_setting(capture.source, "max_slot_wal_keep_size", "1MB"):

        def invalidate_slot() -> object:
            capture.commit(WRITE_OTHER_WAL, "select pg_switch_wal()", "checkpoint")
            return capture.source.count_rows("pg_replication_slots where wal_status = 'lost'")

        wait_until(invalidate_slot, "the slot's invalidation")

    assert_only_backfill_recovers(capture, "invalidated", "max_slot_wal_keep_size")


@pytest.mark.slow
def test_a_slot_that_is_dropped_during_a_follow_ends_it(capture: Capture) -> None:
    run = capture.follow()
    capture.wait_until(run, capture.get_reader_pid, "the reader")
    run.pause()
    capture.commit(f"select pg_terminate_backend({capture.get_reader_pid()}, 30000)", "delete from orders where id = 1")
    capture.commit("select pg_drop_replication_slot(slot_name) from pg_replication_slots")
    run.resume()

    assert_contains(run.wait_for_result().expect(1).table["error"], "does not exist", "--backfill")


def test_the_slot_is_acknowledged_only_after_the_target_commits(capture: Capture) -> None:
    capture.commit("insert into orders values (6)")
    commit_end = capture.get_source_lsn()
    with capture.target.connect(autocommit=False) as lock_holder:
        lock_holder.execute("lock table orders in exclusive mode")
        run = capture.follow()
        capture.wait_until(run, lambda: count_queued_locks(capture.target, "orders"), "the batch to wait")
        assert capture.get_confirmed_lsn() < commit_end

    capture.wait_until(run, lambda: capture.get_confirmed_lsn() >= commit_end, "the acknowledgement")

    capture.assert_equal()


def test_an_idle_table_advances_the_slot(capture: Capture, source_server: Postgres) -> None:
    source_server.admin.execute(WRITE_OTHER_WAL)
    lsn = capture.get_source_lsn()
    capture.load_changes()
    assert capture.get_confirmed_lsn() >= lsn

    run = capture.follow()
    source_server.admin.execute(WRITE_OTHER_WAL)
    lsn = capture.get_source_lsn()

    def release_wal() -> object:
        # The restart position advances only at a record of the running transactions, which a checkpoint writes.
        capture.commit("checkpoint")
        return capture.source.fetch_value(f"select restart_lsn - '0/0' >= {lsn} from pg_replication_slots")

    capture.wait_until(run, release_wal, "the slot to release the WAL")
    assert get_table_report(interrupt_run(run))["rows"] == 0


@pytest.mark.parametrize(
    "last_write",
    ["select pg_switch_wal()", "begin; insert into orders values (9); rollback"],
    ids=["switch", "rollback"],
)
def test_a_run_ends_on_an_idle_source(capture: Capture, last_write: str) -> None:
    report = capture.load_changes_and_compare(
        "set synchronous_commit = off", "insert into orders values (6)", last_write
    )

    assert get_table_report(report)["rows"] == 1


@pytest.mark.slow
def test_keepalives_continue_while_the_target_commits(capture: Capture) -> None:
    capture.target.execute("""
        create function delay_commit() returns trigger language plpgsql
            as 'begin perform pg_sleep(9); return null; end';
        create constraint trigger delay_commit after insert on orders deferrable initially deferred
            for each row execute function delay_commit()
    """)
    with override_setting(capture.source, "wal_sender_timeout", "4s"):
        run = capture.follow()
        capture.wait_until(run, capture.get_reader_pid, "the reader")
        reader_pid = capture.get_reader_pid()
        capture.commit("insert into orders values (6)")

        capture.wait_until_equal(run)

        assert capture.get_reader_pid() == reader_pid


def test_a_successor_ends_the_session_of_a_paused_run(capture: Capture) -> None:
    paused_run = capture.follow()
    capture.wait_until(paused_run, capture.get_reader_pid, "the reader")
    paused_run.pause()

    capture.load_changes_and_compare("insert into orders values (6)")

    paused_run.resume()
    capture.commit("update orders set id = 7 where id = 6")
    capture.wait_until_equal(paused_run)
    interrupt_run(paused_run)
    assert SNAPSHOT_NOTE not in paused_run.log


@pytest.mark.slow
@pytest.mark.parametrize("failpoint", ["batch.before_link", "batch.before_commit", "capture.before_acknowledge"])
def test_a_resumed_run_does_not_overwrite_its_successors_rows(capture: Capture, failpoint: str) -> None:
    capture.commit("insert into orders values (6, 'old'); update orders set status = 'old' where id = 1")
    paused_run = start_paused_run(capture.tailrace, capture.build_job() | {"commit_interval": "1m"}, failpoint)
    capture.commit("update orders set status = 'newer'")
    successor = capture.follow()
    capture.wait_until(
        successor,
        lambda: count_waiting_sessions(capture.target) or capture.fetch_ids(where="status = 'newer'"),
        "the successor to commit or to wait for a lock",
    )

    paused_run.resume()

    capture.wait_until_equal(successor)
    interrupt_run(successor)
    paused_run.wait_for_result().expect()
    capture.assert_equal()


@pytest.mark.slow
def test_a_follow_survives_a_restart_of_the_source(capture: Capture, source_server: Postgres) -> None:
    run = capture.follow()
    for id, stop_server in enumerate((source_server.stop, source_server.kill), start=6):
        capture.commit(f"insert into orders values ({id})")
        capture.wait_until_equal(run)
        stop_server()
        source_server.start()
    capture.commit("delete from orders where id = 6")

    capture.wait_until_equal(run)

    interrupt_run(run)
    assert SNAPSHOT_NOTE not in run.log
