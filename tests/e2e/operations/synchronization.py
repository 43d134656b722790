"""Helpers that pause a load at a given step and sample the databases meanwhile."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from harness import BackgroundCommand, Database, Job, Schema, Tailrace, wait_until
from harness.failpoints import ONE_SLOT, start_paused_run


def start_half_staged_run(tailrace: Tailrace, job: Job, *arguments: str) -> BackgroundCommand:
    """Starts a `run` and pauses it with two splits in staging and no open transaction in the target."""
    return start_paused_run(tailrace, job, "write.after_commit", *ONE_SLOT, *arguments, hit_number=2)


def list_session_pids(database: Database) -> set[int]:
    query = "select pid from pg_stat_activity where datname = current_database() and application_name ~ '^tailrace '"
    return set(database.fetch_column(query))


def terminate_sessions(database: Database) -> None:
    database.execute("select pg_terminate_backend(pid) from unnest(%s::int[]) pid", [list(list_session_pids(database))])


@contextmanager
def collect_samples[T](probe: Callable[[], T], interval: float = 0.02) -> Iterator[list[T]]:
    """Calls `probe` before, repeatedly during, and after the block. An exception in `probe` fails the test."""
    samples, done = [probe()], threading.Event()

    def sample_until_done() -> None:
        while not done.wait(interval):
            samples.append(probe())

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(sample_until_done)
        try:
            yield samples
        finally:
            done.set()
        future.result()
    samples.append(probe())


@contextmanager
def assert_peak_connections(limit: int, database: Database) -> Iterator[list[set[int]]]:
    """Yields the samples of session pids, which grow during the block."""
    with collect_samples(lambda: list_session_pids(database), interval=0.05) as samples:
        yield samples
    # A backend exits shortly after its socket closes, so only pids in three consecutive samples are counted.
    stable_counts = [len(set.intersection(*samples[index : index + 3])) for index in range(len(samples) - 2)]
    assert max(stable_counts) == limit


class ReadBarrier:
    """Creates the view `gated`, whose reader blocks halfway through `orders` until `open` is called."""

    def __init__(self, source: Schema) -> None:
        self._source = source
        # Sequences are not transactional, so the reader sees the change inside its snapshot.
        source.execute(f"""
            create sequence gate;
            create function pass(id integer) returns boolean language plpgsql as $$ begin
                while id = 1500 and not (select is_called from {source.qualify_table("gate")}) loop
                    perform pg_sleep(0.02);
                end loop;
                return true;
            end $$;
            create view gated as select * from orders where pass(id)
        """)
        self.job = {"tables": [{"from": source.qualify_table("gated"), "into": source.qualify_table("orders")}]}

    def wait_for_reader(self, server: Database | None = None) -> None:
        blocked_sessions = "pg_stat_activity where wait_event = 'PgSleep' and application_name ~ '^tailrace '"
        wait_until(lambda: (server or self._source).count_rows(blocked_sessions), "a reader to reach the barrier")

    def open(self) -> None:
        self._source.execute("select setval('gate', 1)")
