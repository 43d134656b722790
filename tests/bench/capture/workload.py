"""pgbench's tables and transaction, run on the server so that no client limits the rate of changes."""

from dataclasses import dataclass

import psycopg

from harness import Database
from harness.queries import Row

CHANGES_PER_TRANSACTION = 4
_BRANCH_COUNT = 10
_TELLER_COUNT = 100
_BULK_UPDATE_COUNT = 20

# Unlike pgbench's, `history` has a key. `branches.last_hid` identifies the newest transaction of each branch.
_TABLE_COLUMNS = {
    "accounts": "aid integer not null, bid integer, abalance integer, filler char(84)",
    "tellers": "tid integer not null, bid integer, tbalance bigint",
    "branches": "bid integer not null, bbalance bigint, last_hid bigint",
    "history": "hid bigint not null, tid integer, bid integer, aid integer, delta integer, mtime timestamp",
}
_PROCEDURE = """
    create procedure run_transactions(transaction_count integer) language plpgsql as $$
    declare
        account_id integer; teller_id integer; branch_id integer; history_id bigint; amount integer;
    begin
        for i in 1..transaction_count loop
            account_id := 1 + floor(random() * {account_count});
            teller_id := 1 + floor(random() * {teller_count});
            branch_id := 1 + floor(random() * {branch_count});
            amount := floor(random() * 10001) - 5000;
            history_id := nextval('history_ids');
            update accounts set abalance = abalance + amount where aid = account_id;
            update tellers set tbalance = tbalance + amount where tid = teller_id;
            update branches set bbalance = bbalance + amount, last_hid = history_id where bid = branch_id;
            insert into history
                values (history_id, teller_id, branch_id, account_id, amount, clock_timestamp() at time zone 'UTC');
            commit;
        end loop;
    end $$
"""


@dataclass(frozen=True)
class SourceTable:
    """`columns` is the column list for CREATE TABLE. Its first column is the primary key."""

    name: str
    columns: str

    @property
    def key(self) -> str:
        return self.columns.split()[0]


@dataclass(frozen=True)
class Backlog:
    """The last transaction's commit record starts at or after `last_change_lsn`, and ends at or before `end_lsn`."""

    last_change_lsn: str
    end_lsn: str


def create_accounts(source: Database, row_count: int, name: str = "accounts", filler: str = "''") -> SourceTable:
    """`filler` is an SQL expression. `null` makes the rows narrow, and a large table quicker to fill."""
    table = SourceTable(name, _TABLE_COLUMNS["accounts"])
    _create_table(source, table, _build_accounts_query(row_count, filler))
    return table


def create_pgbench_tables(source: Database, account_count: int) -> list[SourceTable]:
    queries = {
        "accounts": _build_accounts_query(account_count),
        "tellers": f"select n, 1 + n % {_BRANCH_COUNT}, 0 from generate_series(1, {_TELLER_COUNT}) n",
        "branches": f"select n, 0, 0 from generate_series(1, {_BRANCH_COUNT}) n",
        "history": "select 0 where false",
    }
    tables = [SourceTable(name, columns) for name, columns in _TABLE_COLUMNS.items()]
    for table in tables:
        _create_table(source, table, queries[table.name])
    source.execute("create sequence history_ids")
    source.execute(
        _PROCEDURE.format(account_count=account_count, teller_count=_TELLER_COUNT, branch_count=_BRANCH_COUNT)
    )
    return tables


def connect_writer(source: Database) -> psycopg.Connection[Row]:
    """Returns a session whose commits do not wait for fsync, and whose random numbers are seeded."""
    connection = source.connect()
    # A sequential scan of `tellers` or `branches` would also read their dead rows.
    connection.execute("set synchronous_commit = off; set enable_seqscan = off; select setseed(0)")
    return connection


def run_transactions(connection: psycopg.Connection[Row], transaction_count: int) -> None:
    connection.execute(f"call run_transactions({transaction_count})")


def count_backlog_accounts(change_count: int) -> int:
    """Returns the number of accounts for `generate_mixed_backlog`, whose bulk updates change each account once."""
    return change_count - change_count // (2 * CHANGES_PER_TRANSACTION) * CHANGES_PER_TRANSACTION


def generate_mixed_backlog(source: Database, change_count: int) -> Backlog:
    """Alternates pgbench transactions and bulk updates. Each kind makes half of `change_count`."""
    account_count = count_backlog_accounts(change_count)
    transaction_count = (change_count - account_count) // CHANGES_PER_TRANSACTION
    with connect_writer(source) as connection:
        for index in range(_BULK_UPDATE_COUNT):
            run_transactions(connection, len(_get_partition(transaction_count, index)))
            keys = _get_partition(account_count, index)
            update = f"update accounts set abalance = abalance + 1 where aid > {keys.start} and aid <= {keys.stop}"
            backlog = _commit_statement(connection, update)
    return backlog


def generate_large_transaction(source: Database, row_count: int) -> Backlog:
    """Inserts `row_count` rows into the empty table `accounts`."""
    with source.connect() as connection:
        return _commit_statement(connection, f"insert into accounts {_build_accounts_query(row_count)}")


def _get_partition(count: int, index: int) -> range:
    return range(count * index // _BULK_UPDATE_COUNT, count * (index + 1) // _BULK_UPDATE_COUNT)


def _commit_statement(connection: psycopg.Connection[Row], statement: str) -> Backlog:
    with connection.transaction():
        connection.execute(f"set local synchronous_commit = on; {statement}")
        [(last_change_lsn,)] = connection.execute("select pg_current_wal_insert_lsn()::text")
    [(end_lsn,)] = connection.execute("select pg_current_wal_flush_lsn()::text")
    return Backlog(last_change_lsn, end_lsn)


def _build_accounts_query(row_count: int, filler: str = "''") -> str:
    # In the select list, generate_series streams its rows; in FROM, it writes them to a temporary file.
    return f"select n, 1 + n % {_BRANCH_COUNT}, 0, {filler} from (select generate_series(1, {row_count}) n) numbers"


def _create_table(source: Database, table: SourceTable, query: str) -> None:
    source.execute(f"""
        set maintenance_work_mem = '512MB';
        create table {table.name} ({table.columns});
        insert into {table.name} {query};
        alter table {table.name} add primary key ({table.key});
        analyze {table.name}
    """)
