"""Incremental runs against a table that is being written to, by transactions that stay open across several runs."""

import random
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import psycopg
import pytest

from e2e.daily.orders import Orders, both_modes
from harness.markers import on_postgres

CURSOR_TYPES = {"time": "timestamptz not null default now()", "sequence": "bigserial"}
FAST_WRITER_COUNT = 3
SLOW_WRITER_COUNT = 4


class Writer:
    """Writes to its own id range, so that no writer blocks another."""

    def __init__(self, connection: psycopg.Connection[Any], writer_index: int, seed: int, allow_updates: bool) -> None:
        self.connection = connection
        self.random = random.Random(f"{seed}/{writer_index}")
        self._first_id = self._next_id = (writer_index + 1) * 1_000_000
        self._allow_updates = allow_updates

    def write(self) -> None:
        if self._allow_updates and self._next_id > self._first_id and self.random.random() < 0.4:
            row_id = self.random.randrange(self._first_id, self._next_id)
            self.connection.execute("update orders set edits = edits + 1, version = default where id = %s", [row_id])
            return
        # Rows of one transaction tie on now().
        first_id, self._next_id = self._next_id, self._next_id + self.random.randint(1, 3)
        insert = f"insert into orders (id) select generate_series({first_id}, {self._next_id - 1})"
        self.connection.execute(f"savepoint s; {insert}; release s" if self.random.random() < 0.3 else insert)

    def write_until(self, stop: threading.Event) -> None:
        while not stop.is_set():
            self.write()
            time.sleep(self.random.uniform(0, 0.03))
            if self.random.random() < 0.1:
                self.connection.rollback()
            else:
                self.connection.commit()

    def hold_transactions_open(self) -> Iterator[None]:
        """Yields once per run. A transaction may be open during a run before its first write assigns it an id."""
        while True:
            if self.random.random() < 0.5:
                self.connection.execute("select 1")
                yield
            for _ in range(self.random.randint(1, 3)):
                self.write()
                yield
            self.connection.commit()


@contextmanager
def write_in_background(writers: list[Writer]) -> Iterator[None]:
    stop = threading.Event()
    with ThreadPoolExecutor(len(writers)) as pool:
        futures = [pool.submit(writer.write_until, stop) for writer in writers]
        try:
            yield
        finally:
            stop.set()
    for future in futures:
        future.result()


def load_while_writing(
    orders: Orders, mode: str, cursor: str, find_backdated: bool | None, seed: int, run_count: int
) -> None:
    columns = f"id int primary key, edits int default 0, version {CURSOR_TYPES[cursor]}"
    orders.create(columns, "values (0)", mode=mode, cursor="version", find_backdated=find_backdated)
    with ExitStack() as stack:
        writers = [
            Writer(stack.enter_context(orders.source.connect(autocommit=False)), writer_index, seed, mode == "merge")
            for writer_index in range(SLOW_WRITER_COUNT + FAST_WRITER_COUNT)
        ]
        slow_writers = [writer.hold_transactions_open() for writer in writers[:SLOW_WRITER_COUNT]]
        stack.enter_context(write_in_background(writers[SLOW_WRITER_COUNT:]))
        for _ in range(run_count):
            for writer in slow_writers:
                next(writer)
            orders.load()
            assert orders.target.fetch_value("select count(*) - count(distinct id) from orders") == 0

    loaded_condition = f"version <= '{orders.target.fetch_value('select max(version) from orders')}'"
    assert orders.source.compute_checksum("orders", where=loaded_condition) != orders.target.compute_checksum(
        "orders"
    ), "no commit was late"
    orders.load_and_compare()


# Without the scan for back-dated rows, the list of open transactions is the only safeguard.
both_backdated_settings = pytest.mark.parametrize(
    "find_backdated", [None, False], ids=["default", "open_transactions_only"]
)
both_cursors = pytest.mark.parametrize("cursor", CURSOR_TYPES)


@both_modes
@both_cursors
@both_backdated_settings
def test_the_target_ends_equal_to_the_source(
    orders: Orders, mode: str, cursor: str, find_backdated: bool | None
) -> None:
    load_while_writing(orders, mode, cursor, find_backdated, seed=1, run_count=6)


@pytest.mark.slow
@both_modes
@both_cursors
@both_backdated_settings
@pytest.mark.parametrize("seed", [2, 3, 4])
def test_many_runs(orders: Orders, mode: str, cursor: str, find_backdated: bool | None, seed: int) -> None:
    load_while_writing(orders, mode, cursor, find_backdated, seed, run_count=40)


@on_postgres
def test_a_transaction_open_for_more_runs_than_a_checkpoint_retains_is_loaded(orders: Orders) -> None:
    orders.create("id serial primary key", "default values", mode="append", cursor="id", find_backdated=False)
    with orders.source.connect(autocommit=False) as slow_writer:
        slow_writer.execute("insert into orders default values")
        for _ in range(18):
            orders.source.execute("insert into orders default values")
            assert orders.load()["rows"] >= 1
    assert orders.load_and_compare()["rows"] == 1
