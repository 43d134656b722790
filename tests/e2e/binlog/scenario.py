"""A job with `capture: log`, and the MariaDB or MySQL tables that it loads."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import pytest

from harness import BackgroundCommand, MariaDb, MySql, MySqlDatabase, MySqlServer, Result, Schema, Tailrace
from harness.catalog import get_column_types
from harness.jobs import Json
from harness.markers import mark_slow

SERVER_CLASSES: dict[str, type[MySqlServer]] = {"mariadb": MariaDb, "mysql": MySql}
COLUMNS = "id int primary key, status varchar(20)"
THREE_ROWS = "(1, 'new'), (2, 'new'), (3, 'new')"
SNAPSHOT_NOTE = "a snapshot is taken"

on_mariadb = pytest.mark.parametrize("engine", ["mariadb"], indirect=True)
on_mysql = pytest.mark.parametrize("engine", mark_slow("mysql"), indirect=True)
slow_on_greenplum = pytest.mark.parametrize("target", ["postgres", *mark_slow("greenplum")], indirect=True)


def get_table_report(report: Json, table: str = "orders") -> Any:
    (entry,) = [entry for entry in report["tables"] if entry["into"].endswith(f".{table}")]
    return entry


def list_snapshot_notes(report: Json) -> list[str]:
    return [note for table in report["tables"] for note in table["notes"] if SNAPSHOT_NOTE in note]


def interrupt_run(run: BackgroundCommand) -> Any:
    """Sends SIGINT to a `--follow` run, asserts that it exits successfully, and returns the report."""
    run.interrupt()
    return run.wait_for_result(60).expect().report


@dataclass
class Capture:
    """`entries` has the table keys of each source table."""

    source: MySqlDatabase
    target: Schema
    tailrace: Tailrace
    entries: dict[str, Json] = field(default_factory=dict)

    def create_table(self, table: str = "orders", columns: str = COLUMNS, rows: str = THREE_ROWS, **keys: Any) -> None:
        self.source.execute(f"create table {table} ({columns})")
        if rows:
            self.source.execute(f"insert into {table} values {rows}")
        self.entries[table] = keys

    def create_and_load(self, *tables: str, **keys: Any) -> None:
        """Creates `tables`, by default `orders`, and takes their snapshots."""
        for table in tables or ["orders"]:
            self.create_table(table, **keys)
        self.load()

    def build_job(self, commit_interval: str = "1m") -> Json:
        """By default the interval does not elapse, so a run's transactions are compacted in one batch."""
        tables = [{"from": self.source.qualify_table(table), **keys} for table, keys in self.entries.items()]
        return {"capture": "log", "commit_interval": commit_interval, "tables": tables}

    def call(self, command: str, *arguments: str) -> Result:
        """Runs a command such as "plan" or "state show" with --json, without checking its exit status."""
        job_file = self.tailrace.write_job_file(self.build_job())
        return self.tailrace.call(*command.split(), job_file, "--json", *arguments, timeout=300)

    def get_detail(self, command: str) -> Any:
        return get_table_report(self.call(command).expect().report)["detail"]

    def load(self, *arguments: str) -> Any:
        """Runs the job, asserts that it succeeds, and returns the run's report."""
        return self.call("run", *arguments).expect().report

    def load_and_compare(self, *arguments: str) -> Any:
        report = self.load(*arguments)
        self.assert_equal()
        return report

    def load_changes(self, *scripts: str) -> Any:
        """Runs each script in its own session, and then the job. Fails on a snapshot, which would hide a defect."""
        for script in scripts:
            self.source.execute(script)
        report = self.load()
        assert list_snapshot_notes(report) == []
        return report

    def load_changes_and_compare(self, *scripts: str) -> Any:
        report = self.load_changes(*scripts)
        self.assert_equal()
        return report

    def load_by_snapshot(self, *scripts: str) -> str:
        """Like `load_changes_and_compare`, but expects one snapshot, after which the log is read. Returns its note."""
        for script in scripts:
            self.source.execute(script)
        notes = list_snapshot_notes(self.load_and_compare())
        assert len(notes) == 1, notes
        self.load_changes_and_compare("insert into orders (id) select max(id) + 100 from orders")
        return notes[0]

    def load_expecting_error(self, *arguments: str, table: str = "orders") -> str:
        result = self.call("run", *arguments)
        entry = get_table_report(result.report, table)
        assert (result.code != 0, entry["state"]) == (True, "failed"), result
        assert "gave up" not in entry["error"], "a permanent error was retried as transient"
        return str(entry["error"])

    def follow(self, *arguments: str) -> BackgroundCommand:
        return self.tailrace.start_run(self.build_job("100ms"), "--follow", *arguments)

    def wait_until_equal(self, run: BackgroundCommand) -> None:
        """Fails immediately if `run` exits."""
        run.wait_for(lambda: not any(map(self._find_difference, self.entries)), "the source's changes", timeout=120)

    def assert_equal(self, *tables: str) -> None:
        """Compares `tables`, by default all. Valid only for types that both drivers decode to equal Python values."""
        for table in tables or self.entries:
            difference = self._find_difference(table)
            assert difference is None, difference

    def fetch_ids(self, table: str = "orders") -> list[int]:
        return self.target.fetch_column(f"select id from {table} order by id")

    def get_log_position(self) -> str:
        """Returns the end of the source's binlog, in the notation of `state show`."""
        statement = "show master status" if self.source.is_mariadb else "show binary log status"
        ((file_name, offset, *_),) = self.source.fetch_rows(statement)
        return f"{file_name}:{offset}"

    def _find_difference(self, table: str) -> str | None:
        if not self.target.has_table(table):
            return f"the target has no table {table}"
        keys = self.entries[table]
        source_columns = keys.get("select") or [row[0] for row in self.source.fetch_rows(f"show columns from {table}")]
        target_columns = get_column_types(self.target, table)
        if missing_columns := set(source_columns) - set(target_columns):
            return f"{table} lacks the columns {missing_columns}"
        query = f"select {', '.join(source_columns)} from {table} where "
        end_columns = [name for name in ("_valid_to", "_deleted_at") if name in target_columns]
        expected = Counter(self.source.fetch_rows(query + keys.get("where", "true")))
        actual = Counter(self.target.fetch_rows(query + (f"{end_columns[0]} is null" if end_columns else "true")))
        missing, extra = list(expected - actual), list(actual - expected)
        description = f"{table}: {len(missing)} missing: {missing[:5]!r:.500}; {len(extra)} extra: {extra[:5]!r:.500}"
        return description if missing or extra else None
