"""A row that commits after a run, with a cursor value below that run's position, is loaded exactly once."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from random import Random

import pytest

from e2e.mysql.orders_job import MySqlOrdersJob, mark_slow_after
from harness import MySqlDatabase

COLUMNS = "id bigint auto_increment primary key, at timestamp(6) not null default current_timestamp(6)"
INSERT = "insert into orders values ()"

both_cursors = pytest.mark.parametrize("cursor", mark_slow_after(["at", "id"]))


def assert_same_ids(orders_job: MySqlOrdersJob) -> None:
    assert orders_job.fetch_ids() == orders_job.source.fetch_column("select id from orders order by id")


@both_cursors
@pytest.mark.parametrize("mode", mark_slow_after(["append", "merge"]))
def test_a_transaction_that_spans_several_runs(orders_job: MySqlOrdersJob, schema: str, mode: str, cursor: str) -> None:
    orders_job.create(COLUMNS, [], mode=mode, cursor=cursor)
    orders_job.tailrace.connections["source"] = orders_job.source.create_user(schema).url
    orders_job.source.execute(f"grant process on *.* to {schema}; {INSERT}")
    orders_job.load()
    with orders_job.source.connect(autocommit=False) as late_writer:
        late_writer.query(INSERT)
        for _ in range(3):
            orders_job.source.execute(INSERT)
            orders_job.load()
        assert orders_job.fetch_ids() == [1, 3, 4, 5]
        late_writer.commit()

    orders_job.load()

    assert_same_ids(orders_job)


@pytest.mark.slow
def test_a_monitor_that_keeps_the_list_of_transactions_stale(orders_job: MySqlOrdersJob) -> None:
    """InnoDB refreshes `innodb_trx` only if it has not been read for 100 ms."""
    orders_job.create(COLUMNS, [(1, "2024-01-01")], mode="append", cursor="id")
    orders_job.load()

    def poll_innodb_trx() -> None:
        with orders_job.source.connect() as monitor:
            for _ in range(60):
                monitor.query("select count(*) from information_schema.innodb_trx")
                time.sleep(0.01)

    with ThreadPoolExecutor(1) as pool, orders_job.source.connect(autocommit=False) as late_writer:
        monitor_future = pool.submit(poll_innodb_trx)
        orders_job.source.count_rows("information_schema.innodb_trx")
        late_writer.query(INSERT)
        orders_job.source.execute(INSERT)
        orders_job.load()
        monitor_future.result()
        orders_job.load()
        late_writer.commit()

    orders_job.load()

    assert_same_ids(orders_job)


def test_a_prepared_transaction_that_outlives_its_session(orders_job: MySqlOrdersJob, schema: str) -> None:
    orders_job.create(COLUMNS, [(1, "2024-01-01")], mode="append", cursor="id")
    orders_job.load()
    with orders_job.source.connect() as xa_connection:
        xa_connection.query(f"xa start '{schema}'")
        xa_connection.query(INSERT)
        orders_job.source.execute(INSERT)
        orders_job.load()
        xa_connection.query(f"xa end '{schema}'")
        xa_connection.query(f"xa prepare '{schema}'")
    try:
        for _ in range(2):
            orders_job.source.execute(INSERT)
            orders_job.load()
    finally:
        orders_job.source.execute(f"xa commit '{schema}'")

    orders_job.load()

    assert_same_ids(orders_job)


def write_until(stop: threading.Event, database: MySqlDatabase, random: Random, max_duration: float) -> None:
    with database.connect(autocommit=False) as connection:
        while not stop.is_set():
            connection.query(INSERT)
            time.sleep(random.uniform(0, max_duration))
            connection.rollback() if random.random() < 0.1 else connection.commit()


@both_cursors
@pytest.mark.parametrize("run_count", [6, pytest.param(60, marks=pytest.mark.slow)])
def test_concurrent_writers(orders_job: MySqlOrdersJob, cursor: str, run_count: int) -> None:
    orders_job.create(COLUMNS, [], mode="append", cursor=cursor)
    stop = threading.Event()
    with ThreadPoolExecutor(6) as pool, ExitStack() as cleanup:
        cleanup.callback(stop.set)
        max_durations = [0.01, 0.01, 0.03, 0.1, 0.3, 0.6]
        writers = [
            pool.submit(write_until, stop, orders_job.source, Random(n), max_duration)
            for n, max_duration in enumerate(max_durations)
        ]
        for _ in range(run_count):
            orders_job.load()
    for writer in writers:
        writer.result()
    loaded_ids = orders_job.fetch_ids()
    assert orders_job.source.count_rows(f"orders where id <= {loaded_ids[-1]}") > len(loaded_ids), "no commit was late"

    orders_job.load()

    assert_same_ids(orders_job)
