"""A workload that continuously writes transfers to the source, and verifies the two tables captured from it.

`checking` is merged, and `savings` has `mode: history`.
"""

import itertools
import sys
import threading
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import psycopg
import pymysql

from faults.bank import InconsistentTargetError
from faults.capture.model import CHECKING, SAVINGS, TABLES, TOTAL_AMOUNT, Account, BankModel, Summary
from faults.periodic_thread import create_periodic_thread
from harness import MySqlDatabase, Schema, wait_until
from harness.queries import Row
from harness.server import Server

_COLUMNS = "id, amount, transfer, memo"

# For each table in `TABLES`, the last transfer that the target has, or None if the table does not exist.
Progress = tuple[int | None, ...]


@dataclass(frozen=True)
class CaptureConfiguration:
    follow: bool = True
    load_path: str = "copy"
    # Whether a snapshot is loaded in splits.
    staged: bool = False
    # The table that the source rewrites while the run follows the log.
    rewritten_table: str | None = None

    def __str__(self) -> str:
        options = ["follow" if self.follow else "bounded", self.load_path, "staged" if self.staged else None]
        return "-".join(filter(None, [*options, self.rewritten_table and f"rewritten_{self.rewritten_table}"]))


@dataclass(frozen=True)
class CaptureSource:
    connection_name: str
    server: Server
    database: Schema | MySqlDatabase


class ConsistencyChecker:
    """Checks the successive states that one reader sees.

    Each table's snapshot is published by itself. The tables must agree from the first batch that advances both.
    """

    def __init__(self, model: BankModel) -> None:
        self.consistent_read_count = 0
        # While a table needs a snapshot, the last transfer that precedes the cause. The other table may go on.
        self.invalidated_after: int | None = -1
        self._model = model
        self._previous: list[Summary] = []

    def check_summaries(self, summaries: list[Summary]) -> None:
        """`summaries` has each table in `TABLES`, all from one snapshot of the target."""
        for kind, summary in zip(TABLES, summaries, strict=True):
            if summary != (expected := self._model.tables[kind].summaries[summary.last_transfer]):
                raise InconsistentTargetError(f"{kind} has {summary}, not {expected}")
        previous = self._previous or summaries
        self._previous = summaries
        before, after = ([summary.last_transfer for summary in each] for each in (previous, summaries))
        if any(new < old for old, new in zip(before, after, strict=True)):
            raise InconsistentTargetError(f"the last transfers of {TABLES} decreased from {before} to {after}")
        # An invalidated table first advances by its snapshot, and next by a batch that includes it again.
        has_joint_batch = all(old < new for old, new in zip(before, after, strict=True))
        if self.invalidated_after is not None and self.invalidated_after < min(before) and has_joint_batch:
            self.invalidated_after = None
        total_amount = sum(summary.total_amount for summary in summaries)
        if len(set(after)) == 1 and total_amount == TOTAL_AMOUNT:
            self.consistent_read_count += 1
        elif self.invalidated_after is None:
            raise InconsistentTargetError(
                f"the total is {total_amount}, not {TOTAL_AMOUNT}: {TABLES} went from the transfers {before} to {after}"
            )


class CaptureWorkload:
    """Inside `with`, one thread writes transfers, and another keeps checking the total of the target's tables."""

    def __init__(
        self, source: CaptureSource, target: Schema, configuration: CaptureConfiguration, seed: int = 0
    ) -> None:
        self.source = source
        self.target = target
        self.configuration = configuration
        # Also the name of the job and of its replication slot.
        self.name = f"capture_{uuid.uuid4().hex[:8]}"
        self._model = BankModel(self.name, seed)
        self._checking = self._model.tables[CHECKING]
        self._savings = self._model.tables[SAVINGS]
        self._checker = ConsistencyChecker(self._model)
        self._reader_errors: list[InconsistentTargetError] = []
        self._invalidated_tables: list[str] = []
        self._writer_lock = threading.RLock()
        self._stop_writing = threading.Event()
        self._stop_reading = threading.Event()
        self._writer = threading.Thread(target=self._write_continuously, daemon=True)
        self._reader = create_periodic_thread(target, self._check_totals, 0.1, self._stop_reading)

    @property
    def job(self) -> dict[str, Any]:
        qualify_table = self.source.database.qualify_table
        splits = {"split_rows": 150} if self.configuration.staged else {}
        return {
            "name": self.name,
            "source": self.source.connection_name,
            "capture": "log",
            "slot": self.name,
            "commit_interval": "200ms",
            "defaults": {"load_path": self.configuration.load_path, **splits},
            "tables": [
                {"from": qualify_table(table.name), "into": self.target.qualify_table(table.name), "mode": mode}
                for table, mode in ((self._checking, "merge"), (self._savings, "history"))
            ],
        }

    def make_transfers(self, transfer_count: int = 50) -> int:
        """Returns the number of the last one."""
        database = self.source.database
        with self._writer_lock:
            # The source may have committed a transfer whose response was lost in a restart.
            last_transfer = int(database.fetch_value(f"select max(transfer) from {self._checking.name}"))
            transfers = range(last_transfer + 1, last_transfer + transfer_count + 1)
            database.execute("; ".join(map(self._model.build_transaction_sql, transfers)))
        return transfers[-1]

    def rewrite_table(self, kind: str) -> None:
        """Changes no value, but makes the capture take a new snapshot of the table."""
        database = self.source.database
        alteration = "alter amount type bigint using amount + 0" if isinstance(database, Schema) else "force"
        with self._writer_lock:
            self._checker.invalidated_after = self.make_transfers(1)
            self._invalidated_tables.append(kind)
            database.execute(f"alter table {self._model.tables[kind].name} {alteration}")

    @contextmanager
    def allow_partial_batches(self) -> Iterator[None]:
        """Lets the tables differ until a batch includes both after `with` has ended."""
        self._checker.invalidated_after = sys.maxsize
        yield
        self._checker.invalidated_after = self.make_transfers(1)

    def stop_writer(self) -> int:
        """Returns the number of the source's last transfer."""
        self._check_threads()
        self._stop_writing.set()
        self._writer.join()
        return self.make_transfers(1)

    def has_reached(self, transfer: int) -> bool:
        """Whether both tables are at one transfer, which is `transfer` or a later one, and advance together."""
        self._check_threads()
        if self._checker.invalidated_after is not None:
            return False
        with suppress(psycopg.errors.UndefinedTable, psycopg.OperationalError, psycopg.InternalError):
            summaries = _parse_summaries(self.target.fetch_rows(self._build_summary_query()))
            return summaries[0].last_transfer == summaries[1].last_transfer >= transfer
        return False

    def verify_target(self, at_least: int | None = None) -> Progress:
        """Checks every row. With `at_least`, both tables must be at one transfer, which is that one or a later one."""
        self._check_threads()
        # One statement, since a batch may commit meanwhile.
        queries = {
            self._checking.name: f"select '{CHECKING}'::text, {_COLUMNS}, null::timestamptz, null::timestamptz",
            self._savings.name: f"select '{SAVINGS}'::text, {_COLUMNS}, _valid_from, _valid_to",
        }
        existing = [f"{select} from {table}" for table, select in queries.items() if self.target.has_table(table)]
        rows = self.target.fetch_rows(" union all ".join(existing)) if existing else []
        checking_rows, savings_rows = ([row[1:] for row in rows if row[0] == kind] for kind in TABLES)
        progress = (
            self._check_merged_rows(checking_rows) if checking_rows else None,
            self._check_history_rows(savings_rows) if savings_rows else None,
        )
        if at_least is not None and (len(set(progress)) > 1 or (progress[0] or 0) < at_least):
            raise InconsistentTargetError(f"{TABLES} end at the transfers {progress}; expected {at_least} or later")
        return progress

    def verify_equals_source(self) -> None:
        """Requires that the writer has stopped. Compares with the source's own rows, and not with the model."""
        for table, condition in ((self._checking.name, "true"), (self._savings.name, "_valid_to is null")):
            expected_rows = self.source.database.fetch_rows(f"select {_COLUMNS} from {table}")
            actual_rows = self.target.fetch_rows(f"select {_COLUMNS} from {table} where {condition}")
            _compare_rows(table, expected_rows, actual_rows)
        read_count = self._checker.consistent_read_count
        wait_until(
            lambda: self._reader_errors or self._checker.consistent_read_count > read_count,
            "the reader thread to check the final total",
        )
        self._check_threads()

    def _check_merged_rows(self, rows: list[Row]) -> int:
        accounts = [Account(*row[:4]) for row in rows]
        last_transfer = max(account.transfer for account in accounts)
        expected = [account for account, _, _ in self._checking.list_versions([last_transfer])]
        _compare_rows(f"{CHECKING} after transfer {last_transfer}", expected, accounts)
        return last_transfer

    def _check_history_rows(self, rows: list[Row]) -> int:
        """Each version since the snapshot must be there once, and end when the transfer that replaced it committed."""
        versions = [(Account(*row[:4]), row[4], row[5]) for row in rows]
        # The versions that a transfer or a snapshot adds share their start, and one of them has its transfer's number.
        transfers_by_start = {start: account.transfer for account, start, _ in sorted(versions, key=_get_transfer)}
        transfers = [transfers_by_start[start] for start in sorted(transfers_by_start)]
        gaps = [(before, after) for before, after in itertools.pairwise(transfers) if after != before + 1]
        if len(gaps) > self._invalidated_tables.count(SAVINGS) or transfers != sorted(transfers):
            raise InconsistentTargetError(
                f"in the order of _valid_from, {SAVINGS} has the gaps {gaps} in its transfers"
            )
        actual = [
            (account, transfers_by_start[start], transfers_by_start.get(end, end)) for account, start, end in versions
        ]
        _compare_rows(f"{SAVINGS} after transfer {transfers[-1]}", self._savings.list_versions(transfers), actual)
        return transfers[-1]

    def _check_threads(self) -> None:
        if not self._reader.is_alive() or not (self._writer.is_alive() or self._stop_writing.is_set()):
            raise RuntimeError("the writer thread or the reader thread has exited")
        if self._reader_errors:
            raise InconsistentTargetError(f"a reader saw that {self._reader_errors[0]}")

    def _build_summary_query(self) -> str:
        aggregates = "coalesce(max(transfer), 0), count(*), coalesce(sum(amount), 0)::bigint"
        return (
            f"select 1, {aggregates} from {self._checking.name} union all"
            f" select 2, {aggregates} from {self._savings.name} where _valid_to is null"
        )

    def _check_totals(self, connection: psycopg.Connection[Row]) -> None:
        try:
            rows = connection.execute(self._build_summary_query(), prepare=False).fetchall()
            self._checker.check_summaries(_parse_summaries(rows))
        except psycopg.errors.UndefinedTable:
            pass
        except InconsistentTargetError as error:
            self._reader_errors.append(error)

    def _write_continuously(self) -> None:
        while not self._stop_writing.wait(0.1):
            with suppress(psycopg.OperationalError, pymysql.OperationalError):
                self.make_transfers(5)

    def __enter__(self) -> CaptureWorkload:
        database = self.source.database
        for table in self._model.tables.values():
            columns = "id int primary key, amount bigint not null, transfer int not null, memo text not null"
            database.execute(f"create table {table.name} ({columns})")
        database.execute(self._model.build_transaction_sql(0))
        self._writer.start()
        self._reader.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_writing.set()
        self._stop_reading.set()
        for thread in (self._writer, self._reader):
            # After a failure, the thread may be blocked on a lock that only the fixture teardown releases.
            thread.join(5)


def _get_transfer(version: tuple[Account, Any, Any]) -> int:
    return version[0].transfer


def _parse_summaries(rows: list[Row]) -> list[Summary]:
    return [Summary(*row[1:]) for row in sorted(rows)]


def _compare_rows(description: str, expected: list[Any], actual: list[Any]) -> None:
    missing = list((Counter(expected) - Counter(actual)).elements())
    unexpected = list((Counter(actual) - Counter(expected)).elements())
    if missing or unexpected:
        raise InconsistentTargetError(
            f"{description} lacks {len(missing)} rows, such as {missing[:3]},"
            f" and has {len(unexpected)} unexpected rows, such as {unexpected[:3]}"
        )
