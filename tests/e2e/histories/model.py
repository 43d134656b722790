"""What the target must hold after a successful run, given the rows that it held before and the source's rows now.

The model does not depend on positions or on which rows were read. It follows docs/incremental.md and docs/jobs.md.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from e2e.histories.configuration import Configuration, Mode, Row


@dataclass(frozen=True)
class ExpectedRow:
    """One target row. It has several `alternatives`, or is optional, only where the docs allow either outcome."""

    alternatives: list[Row]
    is_optional: bool = False


@dataclass(frozen=True, kw_only=True)
class Load:
    """Both lists of rows have exactly `columns`. A column that the target lacked is NULL in `previous_rows`."""

    configuration: Configuration
    columns: Sequence[str]
    previous_rows: list[Row]
    source_rows: list[Row]
    has_primary_key: bool = True
    changed_columns: frozenset[str] = frozenset()
    is_table_replaced: bool = False
    # The source's catalog cannot tell which columns, if any, a change has redefined.
    has_opaque_change: bool = False
    is_backfill: bool = False


def compute_expected_rows(load: Load) -> list[ExpectedRow]:
    match load.configuration.mode:
        case Mode.MERGE | Mode.MERGE_WITH_DELETES:
            return _compute_merge(load)
        case Mode.APPEND_WITH_KEY:
            return _compute_append_with_key(load)
        case Mode.APPEND_WITHOUT_KEY:
            return _compute_append_without_key(load)
        case Mode.DELETE_INSERT | Mode.DELETE_INSERT_WITHOUT_PRIMARY_KEY:
            return _compute_delete_insert(load)


def get_values(row: Row, columns: Iterable[str]) -> tuple[Any, ...]:
    return tuple(row[column] for column in columns)


def _group_rows(rows: list[Row], columns: Sequence[str]) -> defaultdict[tuple[Any, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[get_values(row, columns)].append(row)
    return groups


def _compute_merge(load: Load) -> list[ExpectedRow]:
    """One current row per key. A key deleted from the source keeps its last row, unless `deletes` is set."""
    key = load.configuration.row_key
    cursor = load.configuration.cursor
    previous = {get_values(row, key): row for row in load.previous_rows}
    # With no primary key, the source may repeat a key, so the highest version wins unless every row is read.
    compares_versions = not (load.has_primary_key or load.is_backfill or load.is_table_replaced)
    expected = []
    for row in load.source_rows:
        old_row = previous.pop(get_values(row, key), None)
        if compares_versions and old_row and _is_higher(old_row[cursor], row[cursor]):
            expected.append(ExpectedRow([row, old_row]))
        else:
            expected.append(ExpectedRow([row]))
    if load.configuration.mode == Mode.MERGE:
        expected += [ExpectedRow([row]) for row in previous.values()]
    return expected


def _is_higher(version: Any, other_version: Any) -> bool:
    return version is not None and (other_version is None or version > other_version)


def _compute_append_with_key(load: Load) -> list[ExpectedRow]:
    """One row per key and cursor value that any run has seen, with the values that it last had."""
    identity = [*load.configuration.row_key, load.configuration.cursor]
    rows = {get_values(row, identity): row for row in load.previous_rows + load.source_rows}
    return [ExpectedRow([row]) for row in rows.values()]


def _compute_append_without_key(load: Load) -> list[ExpectedRow]:
    """Each row as many times as any run has seen it. A changed column is overwritten, and makes no row new."""
    identity = [column for column in load.columns if column not in load.changed_columns]
    current = _group_rows(load.source_rows, identity)
    # After an opaque change, an edit that left the cursor alone looks like a converted column, and may overwrite.
    # A known limit: a backfill then matches by the cursor alone, so it may also overwrite another row with that value.
    version = [*(() if load.is_backfill else load.configuration.row_key), load.configuration.cursor]
    previous = _group_rows(load.previous_rows, identity)
    edited_rows = [
        row for row in load.source_rows if load.has_opaque_change and get_values(row, identity) not in previous
    ]
    edited_versions = {get_values(row, version) for row in edited_rows}
    expected = [ExpectedRow([row]) for row in load.source_rows]
    for values, old_rows in previous.items():
        if values in current:
            is_optional = any(get_values(row, version) in edited_versions for row in old_rows)
            expected += [ExpectedRow(old_rows, is_optional)] * max(len(old_rows) - len(current[values]), 0)
        else:
            expected += [ExpectedRow([row], get_values(row, version) in edited_versions) for row in old_rows]
    return expected


def _compute_delete_insert(load: Load) -> list[ExpectedRow]:
    """Every source row once. A deleted row stays until its `day` is loaded again, and a moved row leaves its `day`."""
    key = load.configuration.row_key
    source_keys = {get_values(row, key) for row in load.source_rows}
    source_days = {row["day"] for row in load.source_rows}
    # With a primary key, a backfill keeps the history of a day that has no new or changed row.
    replaces_every_day = load.is_backfill and not load.has_primary_key
    changed_days = {row["day"] for row in load.source_rows if replaces_every_day or row not in load.previous_rows}
    expected = [ExpectedRow([row]) for row in load.source_rows]
    for row in load.previous_rows:
        if row["day"] in changed_days or row in load.source_rows:
            continue
        if get_values(row, key) not in source_keys:
            # A run may read an unchanged day again, but must keep a day that the source no longer has.
            expected.append(ExpectedRow([row], is_optional=row["day"] in source_days))
        elif not load.has_primary_key and row["day"] not in source_days:
            # With no primary key, a move that empties a day cannot be told from a delete.
            expected.append(ExpectedRow([row], is_optional=True))
    return expected
