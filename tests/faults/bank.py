"""A bank transfer workload in the source, and consistency checks of its copy in the target.

Transfers are numbered and commit in order. Each updates two accounts and inserts two entries. A consistent copy of
either table equals the table's state after some transfer, which can be computed from the entries.
"""

import threading
import uuid
from dataclasses import dataclass
from typing import Any

import psycopg

from faults.injection_points import AFTER_HOOK
from faults.periodic_thread import create_periodic_thread
from harness import Schema
from harness.failpoints import build_parallel_read_env
from harness.queries import Row

ACCOUNTS = 2000
OPENING_BALANCE = 1000
# The bank's tables exceed this threshold only with the padding that they get for a parallel read.
PARALLEL_READ_ENV = build_parallel_read_env(768 << 10)
_PARALLEL_PADDING_BYTES = 500
_TRANSFERS_PER_VACUUM = 250

_CREATE_SQL = """
    create table {accounts} (id int primary key, amount bigint not null, transfer int not null,
                             updated_at timestamptz not null default clock_timestamp());
    create table {entries} (id int primary key, amount bigint not null, transfer int not null, account int not null);
    {add_padding}
    insert into {accounts} select id, {opening}, 0 from generate_series(1, {count}) id;
    create function {move}(times int) returns void language plpgsql as $$
    declare
        n int; payer int; payee int; sum int;
    begin
        perform pg_advisory_xact_lock('{entries}'::regclass::oid::bigint);
        select coalesce(max(id), 0) / 2 into n from {entries};
        for i in 1..times loop
            n := n + 1;
            payer := n * 7919 % {count} + 1;
            payee := (payer + n * 31 % ({count} - 1)) % {count} + 1;
            sum := n % 97 + 1;
            update {accounts} set amount = amount + case id when payer then -sum else sum end,
                                  transfer = n, updated_at = clock_timestamp() where id in (payer, payee);
            insert into {entries} values (2 * n - 1, -sum, n, payer), (2 * n, sum, n, payee);
        end loop;
    end $$;
    select {move}(200)
"""


class InconsistentTargetError(AssertionError):
    """The target is not a consistent snapshot of the source."""


@dataclass(frozen=True)
class LoadConfiguration:
    """How the bank is loaded: `append` copies its entries, the other modes its accounts."""

    mode: str = "replace"
    staged: bool = True
    load_path: str = "copy"
    split_rows: int = 400
    # Whether a load that is not staged reads its table over several connections. Needs `PARALLEL_READ_ENV`.
    parallel: bool = False

    def __str__(self) -> str:
        return f"{self.mode}-{format_transfer_kind(self.staged, self.parallel)}-{self.load_path}"


def format_transfer_kind(staged: bool, parallel: bool) -> str:
    return "staged" if staged else "parallel" if parallel else "direct"


MODES = ("replace", "merge", "append")
_LOAD_PATHS = ("copy", "segments", "native")
_STAGED_AND_PARALLEL = ((True, False), (False, True), (False, False))
# Every combination, in an order in which the first nine already pair each load path with each mode and kind.
LOAD_CONFIGURATIONS = [
    LoadConfiguration(mode, staged, _LOAD_PATHS[(offset + kind_index + mode_index) % 3], parallel=parallel)
    for offset in range(3)
    for kind_index, (staged, parallel) in enumerate(_STAGED_AND_PARALLEL)
    for mode_index, mode in enumerate(MODES)
]


def list_staging_tables(target: Schema) -> list[str]:
    """Returns the staging and external tables in the target schema and in the ledger schema."""
    return [name for name in target.list_tables() + target.list_tables_in("tailrace") if name.startswith("_tailrace_")]


class BankWorkload:
    """Inside `with`, a writer moves money in the source and a reader keeps checking the target's total and count."""

    def __init__(self, source: Schema, target: Schema, configuration: LoadConfiguration) -> None:
        self.source = source
        self.target = target
        self.configuration = configuration
        self.name = f"bank_{uuid.uuid4().hex[:8]}"
        self._accounts, self._entries, self._transfer_function = (
            f"{self.name}_{part}" for part in ("accounts", "entries", "move")
        )
        # The table that is loaded, under the same name on both sides.
        self.table = self._entries if configuration.mode == "append" else self._accounts
        self._stop_event = threading.Event()
        self._reader_errors: list[InconsistentTargetError] = []
        self._threads = [
            create_periodic_thread(source, self._write, 0.02, self._stop_event),
            create_periodic_thread(target, self._read, 0.15, self._stop_event),
        ]

    @property
    def entry(self) -> dict[str, Any]:
        configuration = self.configuration
        cursor = {"replace": {}, "merge": {"cursor": "updated_at"}, "append": {"cursor": "id"}}[configuration.mode]
        splits = {"split_rows": configuration.split_rows} if configuration.staged else {}
        keys = {"mode": configuration.mode, "load_path": configuration.load_path, "after": AFTER_HOOK}
        return {"from": self.source.qualify_table(self.table), **keys, **cursor, **splits}

    @property
    def job(self) -> dict[str, Any]:
        return {"tables": [self.entry]}

    def make_transfers(self, transfer_count: int = 1000) -> int:
        """Makes enough transfers to give an incremental load several splits, and returns the number of the last."""
        batch_size = _TRANSFERS_PER_VACUUM if self.configuration.parallel else transfer_count
        for done_count in range(0, transfer_count, batch_size):
            self.source.execute(f"select {self._transfer_function}(%s)", [min(batch_size, transfer_count - done_count)])
            if self.configuration.parallel:
                # A load with a cursor is parallel only if the planner expects it to read a quarter of the heap.
                self.source.execute(f"vacuum analyze {self.table}")
        return int(self.source.fetch_value(f"select max(id) / 2 from {self._entries}"))

    def verify_target(self, at_least: int = 0) -> int | None:
        """Checks every row of the target. Returns the last transfer that it has, or None if it does not exist."""
        if not all(thread.is_alive() for thread in self._threads):
            raise RuntimeError("the writer thread or the reader thread has exited")
        if self._reader_errors:
            raise InconsistentTargetError(f"a reader saw that {self._reader_errors[0]}")
        if not self.target.has_table(self.table):
            if at_least:
                raise InconsistentTargetError("the target does not exist")
            return None
        rows = self.target.fetch_rows(f"select id, amount, transfer from {self.table} order by id")
        last_transfer = max((transfer for _, _, transfer in rows), default=0)
        self._check_totals(len(rows), sum(amount for _, amount, _ in rows), last_transfer)
        if differing_rows := set(rows) ^ set(self._compute_expected_rows(last_transfer)):
            raise InconsistentTargetError(
                f"the target is not the source after transfer {last_transfer}: {sorted(differing_rows)[:6]} differ"
            )
        if last_transfer < at_least:
            raise InconsistentTargetError(
                f"the target ends at transfer {last_transfer}, and the load began after transfer {at_least}"
            )
        return int(last_transfer)

    def count_publishes(self, run_id: str) -> int:
        """Returns the number of loads of this table that the ledger records for `run_id`."""
        query = "select count(*) from tailrace.loads where run_id = %s and strpos(target, %s) > 0"
        return int(self.target.fetch_value(query, [run_id, self.table]))

    def _compute_expected_rows(self, transfer: int) -> list[Row]:
        entries = f"select * from {self._entries} where transfer <= {transfer}"
        if self.configuration.mode == "append":
            return self.source.fetch_rows(f"select id, amount, transfer from ({entries}) e")
        return self.source.fetch_rows(
            f"select a, {OPENING_BALANCE} + coalesce(sum(amount), 0)::bigint, coalesce(max(transfer), 0)"
            f" from generate_series(1, {ACCOUNTS}) a left join ({entries}) e on account = a group by a"
        )

    def _check_totals(self, count: int, total: int, last_transfer: int) -> None:
        expected = (
            (2 * last_transfer, 0) if self.configuration.mode == "append" else (ACCOUNTS, ACCOUNTS * OPENING_BALANCE)
        )
        if (count, total) != expected or count == 0:
            raise InconsistentTargetError(
                f"the target has {count} rows with a total of {total}, not {expected[0]} with {expected[1]}"
            )

    def _write(self, connection: psycopg.Connection[Row]) -> None:
        connection.execute(f"select {self._transfer_function}(1)")

    def _read(self, connection: psycopg.Connection[Row]) -> None:
        totals = f"select count(*), coalesce(sum(amount), 0), coalesce(max(transfer), 0) from {self.table}"
        try:
            self._check_totals(*connection.execute(totals, prepare=False).fetchall()[0])
        except psycopg.errors.UndefinedTable:
            pass
        except InconsistentTargetError as error:
            self._reader_errors.append(error)

    def __enter__(self) -> BankWorkload:
        names = {"accounts": self._accounts, "entries": self._entries, "move": self._transfer_function}
        padding_sql = f"alter table {self.table} add padding text default repeat('.', {_PARALLEL_PADDING_BYTES});"
        names["add_padding"] = padding_sql if self.configuration.parallel else ""
        self.source.execute(_CREATE_SQL.format(**names, opening=OPENING_BALANCE, count=ACCOUNTS))
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        for thread in self._threads:
            # After a failure, the thread may be blocked on a lock that only the fixture teardown releases.
            thread.join(5)
