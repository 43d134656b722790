"""The model rejects wrong retained rows, and the schedules use every operation. Needs no server."""

from dataclasses import replace

import pytest

from e2e.histories import schedule
from e2e.histories.capture.model import CaptureLoad, compute_deleted_rows, compute_ended_versions
from e2e.histories.comparison import compare_rows
from e2e.histories.configuration import Row
from e2e.histories.history import History
from e2e.histories.model import ExpectedRow
from e2e.histories.source import TableState

LOADED, UNCOMMITTED, UPDATED = ({"id": 1, "note": note} for note in ("loaded", "uncommitted", "updated"))
# One transaction updates the row twice, and the next deletes it.
LOAD = CaptureLoad(
    key=["id"],
    previous_rows=[LOADED],
    retained_rows=[],
    states=[
        TableState([UNCOMMITTED], frozenset({1}), is_committed=False),
        TableState([UPDATED], frozenset({1}), is_committed=True),
        TableState([], frozenset({1}), is_committed=True),
    ],
    source_rows=[],
)


def list_difference_kinds(expected_rows: list[ExpectedRow], *target_rows: Row) -> list[str]:
    return [difference.kind for difference in compare_rows(expected_rows, list(target_rows), ["id"])]


def test_history_needs_each_committed_version_once() -> None:
    expected_rows = compute_ended_versions(LOAD)
    assert list_difference_kinds(expected_rows, LOADED, UPDATED) == []
    assert list_difference_kinds(expected_rows, LOADED) == ["missing row"]
    assert list_difference_kinds(expected_rows, LOADED, UPDATED, UPDATED) == ["doubled row"]
    assert list_difference_kinds(expected_rows, LOADED, UNCOMMITTED, UPDATED) == ["doubled row"]


def test_deleted_row_needs_its_last_values() -> None:
    expected_rows = compute_deleted_rows(LOAD)
    assert list_difference_kinds(expected_rows, UPDATED) == []
    assert list_difference_kinds(expected_rows, LOADED) == ["wrong value"]
    assert list_difference_kinds(expected_rows) == ["missing row"]


def test_snapshot_may_skip_writes_but_must_keep_loaded_rows() -> None:
    load = replace(LOAD, has_snapshot=True)
    for expected_rows in (compute_ended_versions(load), compute_deleted_rows(load)):
        assert list_difference_kinds(expected_rows, LOADED) == []
        assert list_difference_kinds(expected_rows) == ["missing row"]


@pytest.mark.parametrize("is_mariadb", [False, True])
def test_every_operation_takes_effect_in_some_history(is_mariadb: bool) -> None:
    schedules = [schedule.Schedule.generate_capture(seed, is_mariadb=is_mariadb) for seed in range(40)]
    histories = [History.build(each, "source") for each in schedules]
    applied = {step.operation_name for history in histories for run in history.runs for step in run.steps}
    weights = dict(schedule.CAPTURE_ROW_WEIGHTS)
    for each in schedules:
        weights |= schedule.build_definition_weights(each.configuration)
    assert applied >= {operation.__name__ for operation, weight in weights.items() if weight}
    assert applied >= {"begin_late_transaction", "end_late_transaction", "swap_replacement"}
