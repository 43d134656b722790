"""One captured history on real servers: also checks the retained rows, and that each snapshot has a cause."""

import itertools
from dataclasses import replace
from typing import Any

from e2e.histories.capture.model import CaptureLoad, compute_deleted_rows, compute_ended_versions
from e2e.histories.comparison import Difference, compare_rows, normalize_rows
from e2e.histories.configuration import CaptureMode, Configuration, Row
from e2e.histories.execution import HistoryExecution
from e2e.histories.history import Run
from e2e.histories.model import ExpectedRow, get_values
from e2e.histories.operations import columns, tables, transactions
from e2e.histories.remedies import Remedy
from e2e.histories.schedule import build_definition_weights

_SNAPSHOT_NOTE = "a snapshot is taken"
_END_COLUMNS = {CaptureMode.MARK_DELETES: "_deleted_at", CaptureMode.HISTORY: "_valid_to"}


def may_need_snapshot(configuration: Configuration, previous: Run, run: Run) -> bool:
    """Without this check, a loader that never reads the log would pass."""
    if previous.keys.get("select") != run.keys.get("select"):
        return True
    step_names = {step.operation_name for step in run.steps}
    all_operations = [*build_definition_weights(configuration), tables.swap_replacement, tables.attach_partition]
    changes = {operation for operation in all_operations if operation.__name__ in step_names}
    changes -= {tables.fill_replacement, tables.fill_partition}
    if not (configuration.filter_needs_old_rows and "where" in run.keys):
        changes.discard(tables.change_replica_identity)
    if configuration.is_mariadb:
        return bool(changes - {tables.truncate_and_refill})
    if columns.add_empty_column in changes:
        # After a rewrite, the catalog does not show whether the new column had a default.
        return len(changes) > 1
    changes.discard(columns.drop_column)
    if not configuration.is_partitioned:
        changes.discard(tables.truncate_and_refill)
        # VACUUM FULL stores an added column's default in the rows, which the catalog shows as a change of type.
        if not any(name.startswith("added_") for name in previous.column_types):
            changes.discard(tables.vacuum_table)
    return bool(changes)


class CaptureExecution(HistoryExecution):
    _has_snapshot = False

    @property
    def _previous_run(self) -> Run:
        return self.history.runs[max(self._run_index - 1, 0)]

    def prepare_next_run(self) -> None:
        if self._run_index >= 0 and self._late_connection is None:
            # Repeats the late transaction that `close` has rolled back, if there is one.
            for step in self._run.steps:
                if step.operation_name == transactions.begin_late_transaction.__name__:
                    for statement in step.statements:
                        if statement.is_late:
                            self._execute_in_source(statement)
        super().prepare_next_run()
        # A first load has no note. A run also counts as one if the source table is new and the target is empty.
        self._has_snapshot = self._run_index == 0 or (
            not self._target_rows and may_need_snapshot(self.history.configuration, self._previous_run, self._run)
        )

    def check_report(self, table_report: dict[str, Any]) -> None:
        self._has_snapshot |= any(_SNAPSHOT_NOTE in note for note in table_report["notes"])
        super().check_report(table_report)

    def _is_justified(self, remedy: Remedy) -> bool:
        """A capture takes the snapshots that it needs without `--backfill`."""
        return remedy != Remedy.BACKFILL and super()._is_justified(remedy)

    def _find_differences(self, previous_rows: list[Row]) -> list[Difference]:
        configuration = self.history.configuration
        run = self._run
        # A capture cannot tell whether the log or a user has emptied the target.
        if self._has_snapshot and previous_rows and not may_need_snapshot(configuration, self._previous_run, run):
            return [Difference("needless snapshot", "the log has every change since the previous run")]
        current_rows, retained_rows = self._partition_rows(self._target_rows, run)
        expected_rows = normalize_rows(run.selected_rows, run.column_types, configuration.cursor)
        differences = compare_rows(
            [ExpectedRow([row]) for row in expected_rows],
            normalize_rows(current_rows, run.column_types, configuration.cursor),
            configuration.row_key,
        )
        if configuration.capture_mode != CaptureMode.APPLY_DELETES:
            differences += self._compare_retained_rows(previous_rows, retained_rows)
        if configuration.capture_mode == CaptureMode.HISTORY:
            differences += _find_overlapping_versions(self._target_rows, configuration)
        return differences

    def _partition_rows(self, target_rows: list[Row], run: Run) -> tuple[list[Row], list[Row]]:
        """Returns the rows that are current after `run`, and the others."""
        configuration = self.history.configuration
        source_keys = {get_values(row, configuration.row_key) for row in run.selected_rows}

        def is_current(row: Row) -> bool:
            if configuration.capture_mode == CaptureMode.IGNORE_DELETES:
                return get_values(row, configuration.row_key) in source_keys
            return configuration.capture_mode not in _END_COLUMNS or not row[_END_COLUMNS[configuration.capture_mode]]

        return list(filter(is_current, target_rows)), list(itertools.filterfalse(is_current, target_rows))

    def _compare_retained_rows(self, previous_rows: list[Row], retained_rows: list[Row]) -> list[Difference]:
        configuration = self.history.configuration
        run = self._run
        # A retained row has a redefined column's value from before or after the change.
        ignored_columns = run.changes.columns if self._has_snapshot else set()

        def normalize(rows: list[Row]) -> list[Row]:
            return normalize_rows(rows, [name for name in run.column_types if name not in ignored_columns], "id")

        previously_current, previously_retained = self._partition_rows(previous_rows, self._previous_run)
        load = CaptureLoad(
            key=configuration.row_key,
            previous_rows=normalize(previously_current),
            retained_rows=normalize(previously_retained),
            states=[replace(state, rows=normalize(state.rows)) for state in run.states],
            source_rows=normalize(run.selected_rows),
            has_snapshot=self._has_snapshot or Remedy.RECREATE in self.remedies,
            has_filter="where" in run.keys,
            has_changed_columns=bool(ignored_columns),
        )
        is_history = configuration.capture_mode == CaptureMode.HISTORY
        expected_rows = compute_ended_versions(load) if is_history else compute_deleted_rows(load)
        differences = compare_rows(expected_rows, normalize(retained_rows), configuration.row_key)
        return [replace(difference, kind=f"{difference.kind} among retained rows") for difference in differences]


def _find_overlapping_versions(rows: list[Row], configuration: Configuration) -> list[Difference]:
    key = configuration.row_key
    versions = sorted(rows, key=lambda row: (get_values(row, key), row["_valid_from"], row["_valid_to"] is None))
    invalid_rows = [row for row in rows if row["_valid_to"] and row["_valid_to"] <= row["_valid_from"]]
    invalid_rows += [
        row
        for row, successor in itertools.pairwise(versions)
        if get_values(row, key) == get_values(successor, key)
        and (row["_valid_to"] is None or row["_valid_to"] > successor["_valid_from"])
    ]
    return [Difference("empty or overlapping version", str(row)) for row in invalid_rows]
