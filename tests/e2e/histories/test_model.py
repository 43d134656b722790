"""The model rejects wrong targets, and the schedules use every operation. Needs no server."""

from dataclasses import replace
from random import Random
from typing import Any

import pytest

from e2e.histories import schedule
from e2e.histories.comparison import compare_rows
from e2e.histories.configuration import Configuration, Mode, Row
from e2e.histories.history import History
from e2e.histories.model import Load, compute_expected_rows


def build_row(row_id: int, day: int, revision: int, note: str | None = "old") -> Row:
    return {"id": row_id, "day": day, "revision": revision, "note": note}


UNCHANGED = build_row(1, day=1, revision=1)
DELETED = build_row(2, day=2, revision=2)
BEFORE_UPDATE = build_row(3, day=3, revision=3)
AFTER_UPDATE = build_row(3, day=4, revision=5, note="new")
IN_SAME_DAY = build_row(4, day=3, revision=4)
PREVIOUS_ROWS = [UNCHANGED, DELETED, BEFORE_UPDATE, IN_SAME_DAY]
SOURCE_ROWS = [UNCHANGED, AFTER_UPDATE, IN_SAME_DAY]
TARGET_ROWS = {
    Mode.MERGE: [*SOURCE_ROWS, DELETED],
    Mode.MERGE_WITH_DELETES: SOURCE_ROWS,
    Mode.APPEND_WITH_KEY: [*PREVIOUS_ROWS, AFTER_UPDATE],
    Mode.APPEND_WITHOUT_KEY: [*PREVIOUS_ROWS, AFTER_UPDATE],
    Mode.DELETE_INSERT: [*SOURCE_ROWS, DELETED],
    Mode.DELETE_INSERT_WITHOUT_PRIMARY_KEY: [*SOURCE_ROWS, DELETED],
}


def list_difference_kinds(mode: Mode, target_rows: list[Row], **load_fields: Any) -> list[str]:
    configuration = replace(Configuration.generate(Random(0)), mode=mode, cursor="revision", is_partitioned=False)
    load = Load(
        configuration=configuration,
        columns=list(UNCHANGED),
        previous_rows=PREVIOUS_ROWS,
        source_rows=SOURCE_ROWS,
        has_primary_key=configuration.has_primary_key,
    )
    expected_rows = compute_expected_rows(replace(load, **load_fields))
    return [difference.kind for difference in compare_rows(expected_rows, target_rows, ["id"])]


@pytest.mark.parametrize("mode", Mode)
def test_any_one_wrong_row_is_a_difference(mode: Mode) -> None:
    rows = TARGET_ROWS[mode]
    assert list_difference_kinds(mode, rows) == []
    for row in rows:
        other_rows = [other for other in rows if other != row]
        assert list_difference_kinds(mode, other_rows) == ["missing row"]
        assert list_difference_kinds(mode, [*rows, row]) == ["doubled row"]
        assert list_difference_kinds(mode, [*other_rows, row | {"note": "stale"}]) == ["wrong value"]


@pytest.mark.parametrize("mode", [Mode.DELETE_INSERT, Mode.DELETE_INSERT_WITHOUT_PRIMARY_KEY])
def test_moved_row_must_leave_its_old_day(mode: Mode) -> None:
    assert list_difference_kinds(mode, [*TARGET_ROWS[mode], BEFORE_UPDATE]) == ["doubled row"]


@pytest.mark.parametrize("mode", Mode)
def test_new_column_must_be_filled_in_existing_rows(mode: Mode) -> None:
    unfilled = UNCHANGED | {"note": None}
    load_fields = {"previous_rows": [unfilled], "source_rows": [UNCHANGED], "changed_columns": frozenset({"note"})}
    assert list_difference_kinds(mode, [UNCHANGED], **load_fields) == []
    assert list_difference_kinds(mode, [unfilled], **load_fields) == ["wrong value"]
    assert list_difference_kinds(mode, [unfilled, UNCHANGED], **load_fields) == ["doubled row"]


def test_every_operation_takes_effect_in_some_history() -> None:
    histories = [History.build(schedule.Schedule.generate(seed), "source") for seed in range(100)]
    applied = {step.operation_name for history in histories for run in history.runs for step in run.steps}
    weights = schedule.ROW_WEIGHTS | schedule.DEFINITION_WEIGHTS | schedule.PARTITION_WEIGHTS | schedule.VIEW_WEIGHTS
    assert applied >= {operation.__name__ for operation in [*weights, *schedule.FOLLOW_UPS.values()]}
    assert applied >= {"begin_late_transaction", "end_late_transaction"}


def test_opaque_change_may_overwrite_only_the_same_row() -> None:
    edited = UNCHANGED | {"note": "new"}
    other = edited | {"id": 9}
    for row, expected_kinds in [(edited, []), (other, ["missing row"])]:
        load_fields = {"previous_rows": [UNCHANGED], "source_rows": [row], "has_opaque_change": True}
        assert list_difference_kinds(Mode.APPEND_WITHOUT_KEY, [row], **load_fields) == expected_kinds
