"""The position in the binlog: joining a snapshot, rotation, restarts, purged files and interrupted runs."""

import random
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from e2e.binlog.scenario import Capture, interrupt_run, list_snapshot_notes, slow_on_greenplum
from harness import MySqlDatabase, MySqlServer, wait_until
from harness.assertions import assert_contains
from harness.failpoints import build_failpoint_env, resume_and_wait, start_paused_run

ACCOUNT_COUNT = 20


@contextmanager
def transfer_concurrently(source: MySqlDatabase, writer_count: int = 3) -> Iterator[None]:
    """Each transaction moves 1 from `checking` to `savings`, so an account never has the same balance twice."""
    is_stopped = threading.Event()

    def transfer_until_stopped(seed: int) -> None:
        generator = random.Random(seed)
        with source.connect(autocommit=False) as connection, connection.cursor() as cursor:
            while not is_stopped.wait(0.002):
                for table, amount in (("checking", -1), ("savings", 1)):
                    id = generator.randrange(ACCOUNT_COUNT)
                    cursor.execute(f"update {table} set balance = balance + {amount} where id = {id}")
                connection.commit()

    with ThreadPoolExecutor(writer_count) as executor:
        writers = [executor.submit(transfer_until_stopped, seed) for seed in range(writer_count)]
        try:
            wait_until(lambda: source.count_rows("savings where balance > 0"), "the first transfer")
            yield
        finally:
            is_stopped.set()
        for writer in writers:
            writer.result()


def create_accounts(capture: Capture, **keys: str) -> None:
    rows = ", ".join(f"({id}, 0)" for id in range(ACCOUNT_COUNT))
    for table in ("checking", "savings"):
        capture.create_table(table, "id int primary key, balance int", rows, **keys)


@slow_on_greenplum
def test_snapshots_join_the_log_exactly_under_concurrent_writers(capture: Capture) -> None:
    create_accounts(capture, mode="history")

    with transfer_concurrently(capture.source):
        capture.load()
        totals = [
            capture.target.fetch_value(f"select sum(balance) from {table} where _valid_to is null")
            for table in capture.entries
        ]
    capture.load_changes_and_compare()

    assert sum(totals) == 0
    # A transaction that is skipped leaves a gap in an account's balances, and one that is repeated a duplicate.
    for table in capture.entries:
        histories = capture.target.fetch_column(f"select array_agg(balance order by balance) from {table} group by id")
        assert [balances for balances in histories if balances != list(range(balances[0], balances[-1] + 1))] == []


@pytest.mark.slow
@slow_on_greenplum
def test_readers_see_whole_transactions_under_follow(capture: Capture) -> None:
    create_accounts(capture)
    capture.load()
    run = capture.follow()
    totals = set()

    def has_seen_twenty_commits() -> bool:
        query = "select (select sum(balance) from checking), (select sum(balance) from savings)"
        totals.update(capture.target.fetch_rows(query))
        return len(totals) > 20

    with transfer_concurrently(capture.source):
        run.wait_for(has_seen_twenty_commits, "20 commits", timeout=180)
    capture.wait_until_equal(run)

    assert {checking + savings for checking, savings in totals} == {0}
    assert list_snapshot_notes(interrupt_run(run)) == []


def test_a_run_reads_across_rotations(capture: Capture) -> None:
    capture.create_and_load()

    capture.load_changes_and_compare(
        *(f"insert into orders values ({id}, 'new'); flush binary logs; flush binary logs" for id in (4, 5)),
        "delete from orders where id = 1",
    )


@pytest.mark.slow
@pytest.mark.parametrize("is_crash", [False, True], ids=["shutdown", "crash"])
def test_the_server_restarts_between_runs_and_under_follow(
    capture: Capture, server: MySqlServer, is_crash: bool
) -> None:
    def restart_server() -> None:
        server.kill() if is_crash else server.stop()
        server.start()

    capture.create_and_load(mode="history")
    capture.source.execute("update orders set status = 'first' where id = 1")
    restart_server()
    capture.load_changes_and_compare()
    run = capture.follow()
    capture.source.execute("update orders set status = 'second' where id = 1")
    capture.wait_until_equal(run)

    restart_server()
    capture.source.execute("update orders set status = 'third' where id = 1")

    capture.wait_until_equal(run)
    assert list_snapshot_notes(interrupt_run(run)) == []
    assert capture.fetch_ids() == [1, 1, 1, 1, 2, 3]


def list_reader_ids(source: MySqlDatabase) -> list[int]:
    return source.fetch_column("select id from information_schema.processlist where command like 'Binlog Dump%'")


@pytest.mark.slow
def test_follow_reconnects_and_leaves_no_reader(capture: Capture) -> None:
    capture.create_and_load()
    wait_until(lambda: not list_reader_ids(capture.source), "the first run's reader to end")
    run = capture.follow()
    (reader_id,) = wait_until(lambda: list_reader_ids(capture.source), "the reader to connect")

    capture.source.execute(f"kill {reader_id}; delete from orders where id = 1")

    capture.wait_until_equal(run)
    assert list_snapshot_notes(interrupt_run(run)) == []
    wait_until(lambda: not list_reader_ids(capture.source), "the reader to end")


def purge_old_files(capture: Capture) -> None:
    """The server skips a file that a closing reader or a pending checkpoint still needs."""
    file_name = capture.get_log_position().split(":")[0]

    def is_purged() -> bool:
        capture.source.execute(f"purge binary logs to '{file_name}'")
        return len(capture.source.fetch_rows("show binary logs")) == 1

    wait_until(is_purged, "the old binlog files to be purged")


def test_a_purged_position_fails_the_table_until_a_backfill(capture: Capture) -> None:
    capture.create_and_load()
    capture.source.execute("delete from orders where id = 1; flush binary logs; insert into orders values (4, 'new')")
    purge_old_files(capture)

    assert_contains(capture.load_expecting_error(), "purged", "--backfill")

    assert capture.fetch_ids() == [1, 2, 3]
    capture.load_and_compare("--backfill")
    capture.load_changes_and_compare("delete from orders where id = 2")


@pytest.mark.slow
def test_an_idle_table_advances_past_files_that_are_purged_later(capture: Capture) -> None:
    capture.create_and_load()
    capture.load_changes("create table other (id int); flush binary logs; insert into other values (1)")

    purge_old_files(capture)

    capture.load_changes_and_compare("delete from orders where id = 1")


@pytest.mark.slow
@pytest.mark.parametrize("grows_past_position", [False, True], ids=["shorter", "longer"])
def test_a_reset_binlog_fails_the_table(capture: Capture, grows_past_position: bool) -> None:
    reset = "reset master" if capture.source.is_mariadb else "reset binary logs and gtids"
    wait_until(lambda: not list_reader_ids(capture.source), "earlier readers to end")
    capture.source.execute(reset)
    capture.create_and_load()
    wait_until(lambda: not list_reader_ids(capture.source), "the first run's reader to end")
    capture.source.execute(f"delete from orders where id = 1; {reset}")
    for id in range(10, 30 if grows_past_position else 10):
        capture.source.execute(f"insert into orders values ({id}, 'new')")

    assert_contains(capture.load_expecting_error(), "--backfill")

    capture.load_and_compare("--backfill")


@pytest.mark.slow
def test_another_server_id_fails_the_table(capture: Capture, set_global: Callable[[str, object], None]) -> None:
    capture.create_and_load()
    set_global("server_id", 2**32 - 1)
    capture.source.execute("delete from orders where id = 1")

    assert_contains(capture.load_expecting_error(), "--backfill")

    capture.load_and_compare("--backfill")


@pytest.mark.slow
@pytest.mark.parametrize("failpoint", ["batch.after_commit", "batch.before_commit"])
def test_a_killed_run_applies_each_transaction_once(capture: Capture, failpoint: str) -> None:
    capture.create_and_load(mode="history")
    capture.source.execute("update orders set status = 'paid' where id = 1; delete from orders where id = 2")

    capture.tailrace.run(capture.build_job(), env=build_failpoint_env(f"{failpoint}=kill")).expect(-signal.SIGKILL)

    capture.load_changes_and_compare()
    assert capture.fetch_ids() == [1, 1, 2, 3]


@pytest.mark.slow
def test_two_concurrent_runs_apply_each_transaction_once(capture: Capture) -> None:
    capture.create_and_load(mode="history")
    capture.source.execute("update orders set status = 'paid' where id = 1")
    paused_run = start_paused_run(capture.tailrace, capture.build_job(), "batch.before_link")
    capture.source.execute("update orders set status = 'sent' where id = 1")
    second_run = capture.tailrace.start_run(capture.build_job())
    second_run.wait_for(lambda: capture.target.count_rows("pg_locks where not granted"), "the second run's batch")

    resume_and_wait(paused_run).expect()
    second_run.wait_for_result().expect()

    capture.assert_equal()
    assert capture.fetch_ids() == [1, 1, 1, 2, 3]


@pytest.mark.slow
def test_a_table_moves_from_a_cursor_to_a_capture(capture: Capture) -> None:
    capture.create_table()
    entry = {"from": capture.source.qualify_table("orders"), "mode": "merge", "cursor": "id"}
    capture.tailrace.run({"tables": [entry]}).expect()
    capture.source.execute("update orders set status = 'paid' where id = 1; delete from orders where id = 2")

    assert capture.load_and_compare()["rows"] == 1

    capture.load_changes_and_compare("delete from orders where id = 3")


@pytest.mark.slow
@slow_on_greenplum
def test_a_transaction_that_is_larger_than_a_batch(capture: Capture) -> None:
    """It has 400,000 rows of 250 bytes, and changes some of them again after they have been spilled."""
    capture.create_table("orders", "id int primary key, status varchar(300)", "")
    capture.load()
    doublings = "".join(
        f"insert into orders select id + {3125 << exponent}, status from orders;" for exponent in range(7)
    )
    first_rows = ", ".join(f"({id}, repeat('x', 250))" for id in range(3125))

    capture.load_changes_and_compare(f"""
        begin; insert into orders values {first_rows}; {doublings}
        update orders set status = 'paid' where id % 10 = 1; delete from orders where id % 10 = 2; commit
    """)

    assert capture.target.count_rows("orders") == 360_000
