"""A transaction that exceeds a batch's memory limit spills to disk, and is still applied whole."""

from pathlib import Path

import pytest

from e2e.capture.scenario import LARGE_ROW_COUNT, Capture, build_large_transaction, on_both_targets
from harness.failpoints import resume_and_wait, start_paused_run

pytestmark = pytest.mark.slow


@on_both_targets
def test_a_large_transaction_becomes_visible_at_once(capture: Capture, tmp_path: Path) -> None:
    capture.create_toast_table()
    capture.load()
    capture.commit(build_large_transaction())
    capture.tailrace.env["TMPDIR"] = str(tmp_path)

    run = start_paused_run(capture.tailrace, capture.build_job() | {"commit_interval": "1m"}, "batch.before_commit")

    assert any(str(file.readlink()).startswith(str(tmp_path)) for file in Path(f"/proc/{run.pid}/fd").iterdir())
    assert capture.fetch_ids() == [1, 2, 3, 4, 5]
    assert resume_and_wait(run).expect().table["retries"] == 0
    capture.assert_equal()
    assert list(tmp_path.iterdir()) == []


def test_history_has_one_version_for_a_large_transaction(capture: Capture) -> None:
    capture.create_toast_table(mode="history")
    capture.load()

    capture.load_changes_and_compare(build_large_transaction())

    assert capture.fetch_ids(where="_valid_to is not null") == [1, 2]
    assert capture.target.count_rows("orders") > LARGE_ROW_COUNT


def test_a_missing_spill_directory_is_reported(capture: Capture, tmp_path: Path) -> None:
    capture.create_toast_table()
    capture.load()
    capture.commit(build_large_transaction())

    result = capture.tailrace.run(capture.build_job(), env={"TMPDIR": str(tmp_path / "missing")}).expect(1)

    assert "TMPDIR" in result.stderr
    capture.load_changes_and_compare()
