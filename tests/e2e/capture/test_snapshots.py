"""Snapshots onto a loaded target: --backfill, --full-refresh, `verify --repair`, and moving from and to a cursor."""

import pytest

from e2e.capture.scenario import Capture, get_table_report, interrupt_run, list_snapshot_notes, on_both_targets
from harness.assertions import assert_contains
from harness.failpoints import build_failpoint_env, build_parallel_read_env
from harness.jobs import build_job

pytestmark = pytest.mark.slow

DAMAGE_TARGET = """
    update orders set status = 'damaged' where id = 1; delete from orders where id = 2; insert into orders values (9)
"""


@on_both_targets
def test_a_table_moves_from_a_cursor_without_a_reload_and_back(capture: Capture) -> None:
    capture.create_table(
        columns="id int primary key, status text, version serial", rows="select generate_series(1, 5), 'new'"
    )
    cursor_job = build_job(capture.source, mode="merge", cursor="version")
    capture.tailrace.run(cursor_job).expect()
    row_versions = capture.fetch_row_versions([4, 5])
    capture.commit("update orders set status = 'paid' where id = 1; delete from orders where id = 2")
    assert_contains(capture.load_expecting_error(), "loaded by cursor", "`deletes`")
    capture.entries["orders"] = {"deletes": True}

    table = get_table_report(capture.load_and_compare())

    assert (table["rows"], table["deleted"]) == (1, 1)
    capture.load_changes_and_compare("update orders set id = 30 where id = 3")
    assert capture.fetch_row_versions([4, 5]) == row_versions

    capture.call("state drop-capture").expect()
    capture.commit("update orders set status = 'sent' where id = 1", "insert into orders values (6)")
    capture.tailrace.run(cursor_job).expect()
    capture.assert_equal()


@on_both_targets
@pytest.mark.parametrize("command", ["run --backfill", "verify --repair", "run --full-refresh"])
def test_a_requested_snapshot_repairs_the_target(capture: Capture, command: str) -> None:
    capture.create_table()
    capture.load()
    row_versions = capture.fetch_row_versions([4, 5])
    capture.target.execute(DAMAGE_TARGET)
    capture.commit("update orders set id = 30 where id = 3")
    capture.call("verify").expect(1)

    capture.call(command).expect()

    capture.assert_equal()
    assert (capture.fetch_row_versions([4, 5]) == row_versions) == (command != "run --full-refresh")
    capture.load_changes_and_compare("update orders set id = 3 where id = 30")


@pytest.mark.parametrize("first_rows", ["values (1)", "select 1 where false"], ids=["snapshot", "filled_by_log"])
def test_an_emptied_target_is_loaded_again(capture: Capture, first_rows: str) -> None:
    capture.create_table(rows=first_rows)
    capture.load()
    capture.load_changes("insert into orders values (2)")
    capture.target.execute("truncate orders")

    (note,) = list_snapshot_notes(capture.load_and_compare())

    assert_contains(note, "the target is empty")


@on_both_targets
def test_backfill_runs_concurrently_with_a_follow(capture: Capture) -> None:
    capture.create_table()
    capture.create_table("people")
    run = capture.follow()
    capture.wait_until_equal(run)
    capture.target.execute(DAMAGE_TARGET)
    capture.commit("insert into orders values (6); insert into people values (6)")

    capture.load("--backfill", "--table", capture.source.qualify_table("orders"))

    capture.assert_equal("orders")
    capture.commit("update orders set id = 7 where id = 6; update people set id = 7 where id = 6")
    capture.wait_until_equal(run)
    assert get_table_report(interrupt_run(run), "people")["notes"] == []


@pytest.mark.parametrize("failpoint", ["publish.before_commit", "publish.after_commit"])
def test_a_killed_snapshot_is_completed_by_the_next_run(capture: Capture, failpoint: str) -> None:
    capture.create_table()
    assert capture.tailrace.run(capture.build_job(), env=build_failpoint_env(f"{failpoint}=kill")).code < 0
    capture.commit("insert into orders values (6); delete from orders where id = 1")

    capture.load_and_compare()

    assert len(capture.list_slots()) == 1


@on_both_targets
@pytest.mark.parametrize("keys", [{}, {"split_rows": 5000}], ids=["parallel_read", "splits"])
def test_a_large_snapshot_is_read_in_ranges(capture: Capture, keys: dict[str, int]) -> None:
    capture.create_table(rows="select n, repeat('x', 100) from generate_series(1, 20000) n")
    capture.entries["orders"] = keys
    capture.commit("analyze orders")

    table = capture.tailrace.run(capture.build_job(), env=build_parallel_read_env(1 << 20)).expect().table

    assert table["rows"] == 20000
    capture.load_changes_and_compare("delete from orders where id % 7 = 0")
    assert len(capture.list_slots()) == 1
