"""The log is applied by whole transactions in commit order, from the exact position of the snapshot."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from random import Random

import pytest

from e2e.capture.scenario import (
    SNAPSHOT_NOTE,
    Capture,
    interrupt_run,
    on_both_targets,
)
from harness.failpoints import build_failpoint_env, resume_and_wait, start_paused_run

TOTAL_QUERY = "select (select sum(balance) from checking) + (select sum(balance) from savings)"
ACCOUNT_COUNT = 50


def test_a_transaction_that_began_earlier_and_commits_later_is_loaded(capture: Capture) -> None:
    capture.create_table()
    capture.load()
    with capture.source.connect(autocommit=False) as early:
        early.execute("insert into orders values (6, 'early')")
        capture.load_changes("update orders set status = 'first' where id = 1; insert into orders values (7)")
        assert capture.fetch_ids() == [1, 2, 3, 4, 5, 7]
        early.execute("update orders set status = 'second' where id = 1")

    capture.load_changes_and_compare()

    assert capture.fetch_ids(where="status in ('early', 'second')") == [1, 6]


@pytest.mark.slow
def test_a_prepared_transaction_is_loaded_when_it_commits(capture: Capture) -> None:
    capture.create_table()
    capture.load()
    capture.commit("begin; insert into orders values (6); prepare transaction 'order 6'")
    try:
        capture.load_changes_and_compare("insert into orders values (7)")
    finally:
        capture.commit("commit prepared 'order 6'")

    capture.load_changes()

    assert capture.fetch_ids() == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.slow
@pytest.mark.parametrize("failpoint", ["batch.before_commit", "batch.after_commit", "capture.before_acknowledge"])
def test_changes_that_share_an_lsn_are_loaded_once_after_a_crash(capture: Capture, failpoint: str) -> None:
    capture.create_table()
    capture.load()
    # COPY writes one WAL record for all the rows of a page.
    with capture.source.connect() as connection, connection.cursor().copy("copy orders from stdin") as copy:
        for id in range(6, 1000):
            copy.write_row([id, "copied"])
    job = capture.build_job() | {"commit_interval": "1m"}
    assert capture.tailrace.run(job, env=build_failpoint_env(f"{failpoint}=kill")).code < 0
    assert capture.target.count_rows("orders") == (5 if failpoint == "batch.before_commit" else 999)

    capture.load_changes_and_compare()


def test_a_transaction_that_is_open_when_the_snapshot_starts_is_loaded_once(capture: Capture) -> None:
    capture.create_table()
    capture.load()
    capture.create_table("people")
    with capture.source.connect(autocommit=False) as writer:
        writer.execute("insert into people values (6); insert into orders values (6)")
        run = capture.tailrace.start_run(capture.build_job())
        waiting_sessions = "pg_stat_activity where wait_event_type = 'Lock' and application_name ~ '^tailrace'"
        capture.wait_until(run, lambda: capture.source.count_rows(waiting_sessions), "the run to wait for the writer")
        writer.execute("insert into people values (7)")

    run.wait_for_result().expect()

    capture.assert_equal()


@pytest.mark.slow
def test_changes_during_the_snapshot_are_loaded_once(capture: Capture) -> None:
    capture.create_table()
    run = start_paused_run(capture.tailrace, capture.build_job(), "publish.before_commit")
    capture.commit("insert into orders values (6)", "update orders set id = 10 where id = 1")

    resume_and_wait(run).expect()

    assert capture.fetch_ids() == [2, 3, 4, 5, 6, 10]


@contextmanager
def run_transfers(capture: Capture) -> Iterator[None]:
    """Moves money from `checking` to `savings` in the background, and inserts a row of `transfers` for each move."""
    is_stopped = threading.Event()

    def write_transfers(seed: int) -> None:
        random = Random(seed)
        with capture.source.connect() as connection:
            while not is_stopped.wait(0.002):
                amount = random.randint(1, 99)
                connection.execute(f"""
                    update checking set balance = balance - {amount} where id = {random.randrange(ACCOUNT_COUNT)};
                    insert into transfers default values;
                    update savings set balance = balance + {amount} where id = {random.randrange(ACCOUNT_COUNT)}
                """)

    with ThreadPoolExecutor() as executor:
        writers = [executor.submit(write_transfers, seed) for seed in range(2)]
        try:
            yield
        finally:
            is_stopped.set()
        for writer in writers:
            writer.result()


@on_both_targets
def test_readers_see_whole_transactions_across_tables(capture: Capture) -> None:
    for table in ("checking", "savings"):
        rows = f"select n, 0 from generate_series(0, {ACCOUNT_COUNT - 1}) n"
        capture.create_table(table, "id int primary key, balance bigint", rows)
    capture.create_table("transfers", "id serial primary key", "default values")
    with run_transfers(capture):
        capture.load()
        assert capture.target.fetch_value(TOTAL_QUERY) == 0
        run = capture.follow()
        transfer_counts = set()

        def observe_commits() -> bool:
            ((total, transfer_count),) = capture.target.fetch_rows(f"{TOTAL_QUERY}, (select count(*) from transfers)")
            assert total == 0
            transfer_counts.add(transfer_count)
            return len(transfer_counts) > 5

        capture.wait_until(run, observe_commits, "five commits")
    capture.wait_until_equal(run)

    interrupt_run(run)
    assert SNAPSHOT_NOTE not in run.log
