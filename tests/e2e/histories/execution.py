"""One history on real servers: executes its steps, checks the result of each run, and follows remedies."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import psycopg
import pymysql

from e2e.histories.comparison import Difference, compare_rows, normalize_rows
from e2e.histories.configuration import Row
from e2e.histories.history import History, Run
from e2e.histories.model import Load, compute_expected_rows
from e2e.histories.remedies import Remedy, find_remedy, is_justified, list_retyped_columns
from e2e.histories.source import Statement
from harness import MySqlDatabase, Schema

type Connection = psycopg.Connection[Any] | pymysql.Connection[Any]
type SourceDatabase = Schema | MySqlDatabase


@dataclass(frozen=True)
class Failure:
    seed: int
    kind: str
    description: str


def execute_statement(connection: Connection, text: str) -> list[Row]:
    if isinstance(connection, psycopg.Connection):
        # A prepared statement would fail once the table's columns change.
        connection.prepare_threshold = None
    with connection.cursor() as cursor:
        cursor.execute(text)
        if not cursor.description:
            return []
        names = [column[0] for column in cursor.description]
        return [dict(zip(names, values, strict=True)) for values in cursor.fetchall()]


def read_rows(connection: Connection, table: str) -> list[Row]:
    return execute_statement(connection, f"select * from {table}")


def _count_rows(rows: list[Row]) -> Counter[frozenset[tuple[str, Any]]]:
    return Counter(frozenset(row.items()) for row in rows)


class HistoryExecution:
    def __init__(
        self, history: History, source: SourceDatabase, source_connection: Connection, target_connection: Connection
    ):
        self.history = history
        self.failure: Failure | None = None
        # Whether the current run has yet to succeed.
        self.is_pending = False
        # The remedies followed in the current run. They do not carry over to the next.
        self.remedies: list[Remedy] = []
        self._source = source
        self._source_connection = source_connection
        self._target_connection = target_connection
        self._late_connection: Connection | None = None
        self._run_index = -1
        self._target_rows: list[Row] = []
        self._log = [f"-- {history.configuration}"]

    @property
    def _run(self) -> Run:
        return self.history.runs[self._run_index]

    def prepare_next_run(self) -> None:
        self._run_index += 1
        self._log += self.history.format_run(self._run_index)
        self.is_pending = True
        self.remedies = []
        for step in self._run.steps:
            for statement in step.statements:
                self._execute_in_source(statement)
        if _count_rows(read_rows(self._source_connection, self._run.table_name)) != _count_rows(self._run.table_rows):
            self._fail("wrong source model", f"{self._run.table_name} does not have the rows {self._run.table_rows}")

    def build_entry(self, target_schema: str) -> dict[str, Any]:
        entry = self._run.keys | {"into": f"{target_schema}.{self.history.target_name}"}
        if Remedy.RECREATE in self.remedies:
            entry["schema_changes"] = "recreate"
        elif Remedy.FOLLOW in self.remedies:
            entry["schema_changes"] = "follow"
        return entry

    def check_report(self, table_report: dict[str, Any]) -> None:
        self._log += [f"   note: {note}" for note in table_report["notes"]]
        if table_report["state"] == "succeeded":
            self._log.append(f"   succeeded: {table_report['rows']} rows, {table_report['deleted']} deleted")
            self.is_pending = False
            self._check_target()
        else:
            self._log.append(f"   {table_report['state']}: {table_report['error']}")
            self._handle_error(table_report["error"] or "")

    def close(self) -> None:
        if self._late_connection:
            self._late_connection.close()
            self._late_connection = None

    def _execute_in_source(self, statement: Statement) -> None:
        if statement.is_late and self._late_connection is None:
            self._late_connection = self._source.connect()
        connection = self._late_connection if statement.is_late else None
        execute_statement(connection or self._source_connection, statement.text)

    def _read_target(self) -> list[Row]:
        return read_rows(self._target_connection, self.history.target_name)

    def _check_target(self) -> None:
        previous_rows = [] if Remedy.RECREATE in self.remedies else self._target_rows
        self._target_rows = self._read_target()
        columns = self._run.column_types
        if missing_columns := [name for name in columns if self._target_rows and name not in self._target_rows[0]]:
            self._fail("missing column", f"the target lacks {missing_columns}")
        elif differences := self._find_differences(previous_rows):
            self._fail(differences[0].kind, "\n".join(f"{each.kind}: {each.description}" for each in differences))

    def _find_differences(self, previous_rows: list[Row]) -> list[Difference]:
        run = self._run
        configuration = self.history.configuration
        columns = list(run.column_types)
        load = Load(
            configuration=configuration,
            columns=columns,
            previous_rows=normalize_rows(previous_rows, columns, configuration.cursor),
            source_rows=normalize_rows(run.selected_rows, columns, configuration.cursor),
            has_primary_key=run.has_primary_key,
            changed_columns=frozenset(run.changes.columns).intersection(columns),
            is_table_replaced=run.changes.is_table_replaced,
            has_opaque_change=run.changes.has_opaque_change,
            is_backfill=Remedy.BACKFILL in self.remedies,
        )
        actual_rows = normalize_rows(self._target_rows, columns, configuration.cursor)
        return compare_rows(compute_expected_rows(load), actual_rows, configuration.row_key)

    def _is_justified(self, remedy: Remedy) -> bool:
        return is_justified(remedy, self.history.runs[self._run_index - 1], self._run)

    def _handle_error(self, error: str) -> None:
        remedy = find_remedy(error, prefers_recreate=self.history.configuration.prefers_recreate)
        if remedy is None:
            self._fail("no remedy", "the error names no remedy that keeps the target's history")
        elif remedy in self.remedies:
            self._fail("remedy failed", f"the error names `{remedy}` again")
        elif self._run_index == 0 or not self._is_justified(remedy):
            self._fail("needless failure", f"no change since the previous run calls for `{remedy}`")
        elif _count_rows(self._read_target()) != _count_rows(self._target_rows):
            self._fail("changed by a failed run", "the failed run changed the target's rows")
        else:
            self._log.append(f"== run {self._run_index + 1} again, with the remedy `{remedy}`")
            self.remedies.append(remedy)
            if remedy == Remedy.ALTER_TARGET:
                self._alter_target()

    def _alter_target(self) -> None:
        """Text holds both the old values and the new."""
        for column in list_retyped_columns(self.history.runs[self._run_index - 1], self._run):
            statement = f"alter table {self.history.target_name} alter {column} type text"
            execute_statement(self._target_connection, statement)
        self._target_rows = self._read_target()

    def _fail(self, kind: str, description: str) -> None:
        # Abbreviates each large `document`.
        log = re.sub(r"(d\d+-)\1{9,}", r"\1...", "\n".join([*self._log, description]))
        self.failure = Failure(self.history.seed, kind, log)
        self.is_pending = False
        # An open transaction would make the other histories' runs read more.
        self.close()
