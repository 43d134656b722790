"""Builds a run's report from its updates, and formats progress and failure messages."""

import time
from collections.abc import Callable
from typing import Any

from tailrace_airflow.reports import Report, convert_summary, convert_table

LOG_INTERVAL_SECONDS = 10
MAX_TABLE_ERRORS = 20


class ProgressTracker:
    """Logs each change to a run, and the progress of each running table every `LOG_INTERVAL_SECONDS`."""

    def __init__(self, log: Callable[[str], None]) -> None:
        self._log = log
        self._last_log_time = time.monotonic()
        self._summary: dict[str, Any] = {}
        self._tables: dict[int, dict[str, Any]] = {}

    @property
    def report(self) -> Report:
        return {**self._summary, "tables": [self._tables[index] for index in sorted(self._tables)]}

    @property
    def is_finished(self) -> bool:
        return self._summary.get("state", "pending") not in ("pending", "running")

    def apply_update(self, update: Any) -> None:
        """Merges a `RunUpdate` message into the report."""
        summary = convert_summary(update.summary)
        if summary["error"] and summary["error"] != self._summary.get("error"):
            self._log(summary["error"])
        for table_update in update.tables:
            table = convert_table(table_update.report)
            self._log_table_changes(table, self._tables.get(table_update.index, {}))
            self._tables[table_update.index] = table
        self._summary = summary
        self._tables = {index: table for index, table in self._tables.items() if index < update.table_count}
        if time.monotonic() - self._last_log_time > LOG_INTERVAL_SECONDS:
            self._last_log_time = time.monotonic()
            for table in self._tables.values():
                if table["state"] == "running":
                    self._log(_format_table(table))

    def _log_table_changes(self, table: dict[str, Any], previous: dict[str, Any]) -> None:
        if table["waiting"] and table["waiting"] != previous.get("waiting"):
            self._log(f"{table['into']}: {table['waiting']}; will retry")
        for note in table["notes"]:
            if note not in previous.get("notes", ()):
                self._log(f"{table['into']}: {note}")
        if table["state"] not in ("pending", previous.get("state")):
            self._log(_format_table(table))


def _format_table(table: dict[str, Any]) -> str:
    is_running = table["state"] == "running"
    estimate = f" of about {table['expected_rows']:,}" if is_running and table["expected_rows"] else ""
    parts = [table["state"], f"{table['rows']:,}{estimate} rows"]
    parts += [f"{table['splits_done']} of {table['splits']} splits"] if is_running and table["splits"] > 1 else []
    parts += [f"{table[counter]:,} {counter}" for counter in ("rejected", "deleted", "retries") if table[counter]]
    error_suffix = f": {table['error']}" if table["error"] else ""
    return f"{table['from']} -> {table['into']}: {', '.join(parts)}, {table['seconds']:.1f} s{error_suffix}"


def format_failure(report: Report) -> str | None:
    """Returns an error message with the run's error and each failed table's, or None if the run succeeded."""
    if report["state"] in ("succeeded", "superseded"):
        return None
    errors = [f"{table['from']} -> {table['into']}: {table['error']}" for table in report["tables"] if table["error"]]
    if len(errors) > MAX_TABLE_ERRORS:
        errors[MAX_TABLE_ERRORS:] = [f"and {len(errors) - MAX_TABLE_ERRORS} more tables, which the task's log lists"]
    outcome = "was cancelled" if report["state"] == "cancelled" else "failed"
    return "\n".join(filter(None, [f"the Tailrace run {report['run_id']} {outcome}", report["error"], *errors]))
