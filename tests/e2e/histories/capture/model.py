"""Which rows a captured table must retain besides the source's current rows, in each mode."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from e2e.histories.configuration import Row
from e2e.histories.model import ExpectedRow, get_values
from e2e.histories.source import TableState

Key = tuple[Any, ...]


@dataclass(frozen=True, kw_only=True)
class CaptureLoad:
    """Every row has the same columns. The source's rows include only those that the entry selects."""

    key: Sequence[str]
    # The target's rows before the run: those that the source had then, and those that it no longer had.
    previous_rows: list[Row]
    retained_rows: list[Row]
    states: list[TableState]
    source_rows: list[Row]
    # A snapshot skips some or all of `states`.
    has_snapshot: bool = False
    has_filter: bool = False
    # A snapshot adds a version for a difference in these, which the rows above leave out.
    has_changed_columns: bool = False

    def index_rows(self, rows: list[Row]) -> dict[Key, Row]:
        return {get_values(row, self.key): row for row in rows}


def compute_deleted_rows(load: CaptureLoad) -> list[ExpectedRow]:
    """For `deletes: false` and `deletes: mark`: one row for each key that the source had, with its last values."""
    # A batch applies only a row's last values, and none if those do not meet `where`.
    may_skip_writes = load.has_snapshot or load.has_filter
    alternatives = defaultdict[Key, list[Row]](list)
    for key, row in load.index_rows(load.retained_rows + load.previous_rows).items():
        alternatives[key].append(row)
    required_keys = set(alternatives)
    for state in load.states:
        for key, row in load.index_rows(state.rows).items():
            if state.is_committed and not may_skip_writes:
                alternatives[key].clear()
                required_keys.add(key)
            alternatives[key].insert(0, row)
    current_rows = load.index_rows(load.source_rows)
    return [
        ExpectedRow(rows, is_optional=key not in required_keys)
        for key, rows in alternatives.items()
        if key not in current_rows
    ]


def compute_ended_versions(load: CaptureLoad) -> list[ExpectedRow]:
    """For `mode: history`: each committed version that a later transaction has replaced or deleted, exactly once."""
    expected = [ExpectedRow([row]) for row in load.retained_rows]
    rows = load.index_rows(load.previous_rows)
    written_ids: set[int] = set()
    for state in [*load.states, TableState(load.source_rows, frozenset(), is_committed=True)]:
        written_ids |= state.written_ids
        if not state.is_committed:
            continue
        new_rows = load.index_rows(state.rows)
        for key, row in rows.items():
            # A write that changes no selected value may add a version.
            if new_rows.get(key) != row or row["id"] in written_ids:
                expected.append(ExpectedRow([row], is_optional=load.has_snapshot or new_rows.get(key) == row))
        rows = new_rows
        written_ids = set()
    if load.has_snapshot:
        expected += [
            ExpectedRow([row], is_optional=row in load.source_rows)
            for row in load.previous_rows
            if load.has_changed_columns or row not in load.source_rows
        ]
    return expected
