"""`state show`, `state set` and `state drop-capture`."""

import pytest

from e2e.capture.scenario import Capture, interrupt_run
from harness.assertions import assert_contains
from harness.error_output import assert_error_message


@pytest.fixture(autouse=True)
def orders(capture: Capture) -> None:
    capture.create_table()


def test_state_shows_the_position_and_the_lag(capture: Capture) -> None:
    assert capture.get_detail("state show")["position"] is None
    report = capture.load()["capture"]
    capture.commit("insert into orders select n, 'new' from generate_series(6, 5000) n")

    state = capture.get_detail("state show")

    assert (state["capture"], state["position"]) == (report["name"], report["position"])
    assert capture.list_slots() == [report["name"]]
    assert state["retained_bytes"] >= state["lag_bytes"] > 200_000
    assert_contains(capture.call("state show").expect().stdout, report["position"], "lag", "retained")
    capture.load_changes_and_compare()
    assert capture.get_detail("state show")["lag_bytes"] < 200_000
    result = capture.call("state set", "--table", capture.source.qualify_table("orders"), "0/0")
    assert_error_message(result, 2, "cannot be set", "--backfill")


def test_drop_capture_removes_the_slot_the_publication_and_the_positions(capture: Capture) -> None:
    capture.create_table("people")
    capture.load()
    capture.load_changes("insert into orders values (6)")

    for _ in range(2):
        capture.call("state drop-capture").expect()

    assert (capture.list_slots(), capture.list_publications()) == ([], [])
    assert capture.get_detail("state show")["position"] is None
    assert capture.fetch_ids() == [1, 2, 3, 4, 5, 6]
    capture.commit("delete from orders where id = 1")
    capture.load_and_compare()


@pytest.mark.slow
def test_drop_capture_is_refused_during_a_run(capture: Capture) -> None:
    run = capture.follow()
    capture.wait_until(run, capture.get_reader_pid, "the reader")

    assert_contains(capture.call("state drop-capture", "--json").expect(1).table["error"], "cancel that run")

    capture.commit("insert into orders values (6)")
    capture.wait_until_equal(run)
    interrupt_run(run)


@pytest.mark.slow
def test_drop_capture_needs_no_source_table(capture: Capture) -> None:
    capture.load()
    capture.commit("drop table orders")

    capture.call("state drop-capture").expect()

    assert (capture.list_slots(), capture.list_publications()) == ([], [])


@pytest.mark.slow
def test_a_renamed_job_continues_with_its_slot(capture: Capture) -> None:
    slot = capture.load()["capture"]["name"]
    capture.job_keys["name"] = "renamed"

    assert_contains(capture.load_expecting_error(), f"slot: {slot}")
    assert_contains(capture.load_expecting_error("--backfill"), f"slot: {slot}")

    capture.job_keys["slot"] = slot
    capture.load_changes_and_compare("delete from orders where id = 1")
    assert capture.list_slots() == [slot]


@pytest.mark.slow
def test_a_dropped_capture_is_reused_for_other_tables(capture: Capture) -> None:
    capture.load()
    capture.load_changes("insert into orders values (6)")
    capture.call("state drop-capture").expect()
    capture.entries.clear()
    capture.create_table("people")
    capture.load()

    capture.load_changes_and_compare("delete from people where id = 1")
