"""A job with `capture: log`, and the tables that it loads."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import pytest

from harness import BackgroundCommand, Result, Schema, Tailrace, quote
from harness.catalog import get_column_types
from harness.jobs import Json

COLUMNS = "id int primary key, status text"
FIVE_ROWS = "select n, 'new' from generate_series(1, 5) n"
LARGE_ROW_COUNT = 10_000
SNAPSHOT_NOTE = "a snapshot is taken"

on_both_targets = pytest.mark.parametrize(
    "target", ["greenplum", pytest.param("postgres", marks=pytest.mark.slow)], indirect=True
)
# Runs PostgreSQL 18 in the quick suite too.
on_both_versions = pytest.mark.parametrize("source_home", ["pg15", "pg18"], indirect=True)
on_postgres_15 = pytest.mark.parametrize("source_home", ["pg15"], indirect=True)
on_postgres_18 = pytest.mark.parametrize("source_home", ["pg18"], indirect=True)


def build_large_value(seed: object) -> str:
    """Returns an SQL expression for 6400 characters that depend on the SQL expression `seed`."""
    return f"repeat(md5(({seed})::text), 200)"


# Updates, key changes and a key swap for the table of `create_toast_table`.
TOAST_TRANSACTIONS = (
    "update orders set status = 'paid' where id = 1",
    "update orders set id = 20 where id = 2",
    "update orders set id = -3 where id = 3; update orders set id = 3 where id = 4",
    "update orders set id = 4 where id = -3",
    f"insert into orders values (6, 'new', {build_large_value(6)})",
    "update orders set status = 'paid' where id = 6",
    "update orders set id = 60 where id = 6",
    f"update orders set body = {build_large_value(50)} where id = 5",
    "update orders set status = 'paid' where id = 5",
)


def build_large_transaction() -> str:
    """Inserts 64 MB, more than a batch keeps in memory, and changes the same rows before and after that."""
    return f"""
        update orders set status = 'before' where id = 1;
        update orders set id = 20 where id = 2;
        insert into orders select n, 'bulk', {build_large_value("n")}
            from generate_series(100, 99 + {LARGE_ROW_COUNT}) n;
        update orders set status = 'after' where id in (1, 20, 100);
        update orders set id = 50 where id = 101;
        delete from orders where id = 102
    """


def create_toast_table(source: Schema, table: str = "orders") -> None:
    """Creates five rows. External storage disables compression, so every `body` is stored out of line."""
    source.execute(f"""
        create table {table} (id int primary key, status text, body text);
        alter table {table} alter body set storage external;
        insert into {table} select n, 'new', {build_large_value("n")} from generate_series(1, 5) n
    """)


def get_table_report(report: Json, table: str = "orders") -> Any:
    (entry,) = [entry for entry in report["tables"] if entry["into"].endswith(f".{table}")]
    return entry


def list_snapshot_notes(report: Json) -> list[str]:
    return [note for table in report["tables"] for note in table["notes"] if SNAPSHOT_NOTE in note]


def interrupt_run(run: BackgroundCommand, code: int = 0) -> Any:
    """Sends SIGINT to a `--follow` run, checks its exit status, and returns the report."""
    run.interrupt()
    return run.wait_for_result(60).expect(code).report


@dataclass
class Capture:
    """`entries` has the table keys of each source table, and `job_keys` the job's other keys."""

    source: Schema
    target: Schema
    tailrace: Tailrace
    entries: dict[str, Json] = field(default_factory=dict)
    job_keys: Json = field(default_factory=lambda: {"capture": "log", "commit_interval": "100ms"})

    def create_table(self, table: str = "orders", columns: str = COLUMNS, rows: str = FIVE_ROWS, **keys: Any) -> None:
        self.source.execute(f"create table {table} ({columns}); insert into {table} {rows}")
        self.entries[table] = keys

    def create_toast_table(self, table: str = "orders", **keys: Any) -> None:
        create_toast_table(self.source, table)
        self.entries[table] = keys

    def build_job(self) -> Json:
        tables = [{"from": self.source.qualify_table(table), **keys} for table, keys in self.entries.items()]
        return {**self.job_keys, "tables": tables}

    def call(self, command: str, *arguments: str) -> Result:
        """Runs a command such as "plan" or "state show" on the job, whatever its exit status."""
        return self.tailrace.call(*command.split(), self.tailrace.write_job_file(self.build_job()), *arguments)

    def get_detail(self, command: str, table: str = "orders") -> Any:
        return get_table_report(self.call(command, "--json").expect().report, table)["detail"]

    def run(self, *arguments: str) -> Result:
        return self.call("run", "--json", *arguments)

    def load(self, *arguments: str) -> Any:
        """Runs the job, asserts that it succeeds, and returns the run's report."""
        return self.run(*arguments).expect().report

    def load_and_compare(self, *arguments: str) -> Any:
        report = self.load(*arguments)
        self.assert_equal()
        return report

    def load_changes(self, *transactions: str) -> Any:
        """Commits `transactions` in the source, and loads them. Fails on a snapshot, which would hide a defect."""
        self.commit(*transactions)
        # The interval does not elapse, so the transactions are compacted in one batch.
        result = self.tailrace.run(self.build_job() | {"commit_interval": "1m"}).expect()
        assert SNAPSHOT_NOTE not in result.stderr, result.stderr
        return result.report

    def load_changes_and_compare(self, *transactions: str) -> Any:
        report = self.load_changes(*transactions)
        self.assert_equal()
        return report

    def load_expecting_error(self, *arguments: str, table: str = "orders") -> str:
        entry = get_table_report(self.run(*arguments).expect(1).report, table)
        assert entry["state"] == "failed", entry
        return str(entry["error"])

    def commit(self, *transactions: str) -> None:
        with self.source.connect() as connection:
            for statements in transactions:
                connection.execute(statements)

    def follow(self, *arguments: str) -> BackgroundCommand:
        return self.tailrace.start_run(self.build_job(), "--follow", *arguments)

    def wait_until_equal(self, run: BackgroundCommand, *tables: str) -> None:
        """Waits until `tables` equal the source, by default all of them. Fails immediately if `run` exits."""
        self.wait_until(run, lambda: not any(map(self._find_difference, tables or self.entries)), "the changes")

    def wait_until(self, run: BackgroundCommand, condition: Callable[[], object], description: str) -> None:
        run.wait_for(condition, description, timeout=90)

    def assert_equal(self, *tables: str) -> None:
        """Compares the selected rows and columns of `tables`, by default all, with the target's current rows."""
        for table in tables or self.entries:
            difference = self._find_difference(table)
            assert difference is None, difference

    def fetch_ids(self, table: str = "orders", where: str = "true") -> list[int]:
        return self.target.fetch_column(f"select id from {table} where {where} order by id")

    def fetch_row_versions(self, ids: Iterable[int]) -> list[Any]:
        """Returns the physical version of the target's rows, which changes when a row is written."""
        return self.target.fetch_rows(
            "select id, xmin::text, ctid::text from orders where id = any (%s) order by id", [list(ids)]
        )

    def get_source_lsn(self) -> int:
        return int(self.source.fetch_value("select pg_current_wal_insert_lsn() - '0/0'"))

    def get_confirmed_lsn(self) -> int:
        return int(self.source.fetch_value("select confirmed_flush_lsn - '0/0' from pg_replication_slots"))

    def get_reader_pid(self) -> int | None:
        pids = self.source.fetch_column("select active_pid from pg_replication_slots where active and not temporary")
        return pids[0] if pids else None

    def list_slots(self) -> list[str]:
        return self.source.fetch_column("select slot_name::text from pg_replication_slots order by 1")

    def list_publications(self) -> list[str]:
        return self.source.fetch_column("select pubname::text from pg_publication order by 1")

    def list_published_tables(self) -> list[str]:
        return self.source.fetch_column("select tablename::text from pg_publication_tables order by 1")

    def _find_difference(self, table: str) -> str | None:
        if not self.target.has_table(table):
            return f"the target has no table {table}"
        keys = self.entries.get(table, {})
        columns = keys.get("select") or list(get_column_types(self.source, table))
        if missing_columns := set(columns) - set(get_column_types(self.target, table)):
            return f"the target's {table} lacks the columns {missing_columns}"
        source_filter = keys.get("where", "true")
        target_filter = "_deleted_at is null" if keys.get("deletes") == "mark" else "true"
        target_filter = "_valid_to is null" if keys.get("mode") == "history" else target_filter
        expected = self.source.compute_checksum(table, columns, source_filter)
        actual = self.target.compute_checksum(table, columns, target_filter)
        if expected == actual:
            return None
        query = f"select row({', '.join(map(quote, columns))})::text from {table} where "
        expected_rows = set(self.source.fetch_column(query + source_filter))
        actual_rows = set(self.target.fetch_column(query + target_filter))
        missing, extra = (
            [row[:100] for row in sorted(rows)[:5]]
            for rows in (expected_rows - actual_rows, actual_rows - expected_rows)
        )
        return (
            f"{table} has {expected.row_count} rows in the source and {actual.row_count} in the target; "
            f"missing: {missing}; extra: {extra}"
        )
