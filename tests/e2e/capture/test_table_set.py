"""Tables that join, leave or fail, while the job's other tables continue."""

import pytest

from e2e.capture.scenario import COLUMNS, FIVE_ROWS, Capture, get_table_report, interrupt_run, list_snapshot_notes
from harness.assertions import assert_contains
from harness.barrier import hold_barrier

CHANGE_BOTH_TABLES = "insert into orders values (6, 'bad'); insert into people values (6, 'good')"


@pytest.fixture(autouse=True)
def two_tables(capture: Capture) -> None:
    capture.create_table()
    capture.create_table("people")


@pytest.mark.slow
def test_a_wildcard_includes_a_table_that_is_created_later(capture: Capture) -> None:
    capture.entries = {"*": {}}
    capture.load()
    capture.commit(f"create table lines ({COLUMNS}); insert into lines {FIVE_ROWS}", "delete from orders where id = 1")

    report = capture.load()

    assert [get_table_report(report, table)["rows"] for table in ("lines", "orders", "people")] == [5, 0, 0]
    capture.load_changes("update lines set id = 10 where id = 1")
    capture.assert_equal("lines", "orders", "people")
    assert (len(capture.list_slots()), capture.list_published_tables()) == (1, ["lines", "orders", "people"])


def test_a_failed_table_holds_the_slot_while_the_others_continue(capture: Capture) -> None:
    capture.load()
    capture.target.execute("alter table orders add constraint is_good check (status <> 'bad')")
    capture.commit(CHANGE_BOTH_TABLES)
    commit_end = capture.get_source_lsn()

    assert_contains(capture.load_expecting_error(), "is_good")

    capture.assert_equal("people")
    assert capture.get_confirmed_lsn() < commit_end
    capture.target.execute("alter table orders drop constraint is_good")
    assert get_table_report(capture.load_changes_and_compare(), "people")["rows"] == 0
    assert capture.get_confirmed_lsn() >= commit_end


def test_a_table_that_the_table_option_omits_holds_the_slot(capture: Capture) -> None:
    capture.load()
    capture.commit(CHANGE_BOTH_TABLES)

    capture.load("--table", capture.source.qualify_table("people"))

    assert (capture.fetch_ids("people")[-1], capture.fetch_ids()[-1]) == (6, 5)
    capture.load_changes_and_compare("delete from people where id = 6")


@pytest.mark.slow
def test_tables_are_first_loaded_one_at_a_time_with_the_table_option(capture: Capture) -> None:
    for table in ("people", "orders"):
        capture.load("--table", capture.source.qualify_table(table))
        capture.commit(f"update people set status = 'after {table}'")

    capture.load_changes_and_compare()


@pytest.mark.slow
def test_an_inactive_table_releases_the_slot_and_returns_with_a_snapshot(capture: Capture) -> None:
    capture.load()
    capture.commit(CHANGE_BOTH_TABLES)
    commit_end = capture.get_source_lsn()
    capture.entries["orders"] = {"active": False}
    capture.load()
    assert capture.get_confirmed_lsn() >= commit_end
    assert capture.list_published_tables() == ["people"]
    capture.entries["orders"] = {}

    (note,) = list_snapshot_notes(capture.load_and_compare())

    assert_contains(note, "publication")


@pytest.mark.slow
def test_a_table_that_is_dropped_in_the_source_fails_alone(capture: Capture) -> None:
    run = capture.follow()
    capture.wait_until_equal(run)
    capture.commit("drop table orders", "insert into people values (6)")
    capture.wait_until_equal(run, "people")

    report = interrupt_run(run, code=1)

    assert_contains(get_table_report(report)["error"], "orders")
    assert capture.fetch_ids() == [1, 2, 3, 4, 5]


@pytest.mark.slow
@pytest.mark.parametrize("is_new", [True, False], ids=["added", "repaired"])
def test_other_tables_continue_during_a_snapshot(capture: Capture, is_new: bool) -> None:
    if is_new:
        capture.load("--table", capture.source.qualify_table("people"))
        capture.target.execute(f"create table orders ({COLUMNS})")
    else:
        capture.load()
        capture.commit("alter table orders alter status type text using status || '!'")
    with hold_barrier(capture.target) as barrier:
        capture.target.execute(f"alter table orders add check ({barrier.sql_expression}) not valid")
        run = capture.follow()
        barrier.wait_for_arrival()
        capture.commit(CHANGE_BOTH_TABLES)
        capture.wait_until_equal(run, "people")

    capture.wait_until_equal(run)

    assert get_table_report(interrupt_run(run), "people")["rows"] == 1


@pytest.mark.slow
def test_two_jobs_have_separate_slots(capture: Capture) -> None:
    jobs = [capture.build_job() | {"name": f"job_{n}", "tables": [capture.build_job()["tables"][n]]} for n in range(2)]
    for statements in ("select", CHANGE_BOTH_TABLES):
        capture.commit(statements)
        for job in jobs:
            assert list_snapshot_notes(capture.tailrace.run(job).expect().report) == []

    capture.assert_equal()
    assert len(capture.list_slots()) == 2


@pytest.mark.slow
def test_a_job_with_other_tables_cannot_use_the_slot(capture: Capture) -> None:
    del capture.entries["people"]
    capture.load()
    capture.load_changes("insert into orders values (7)")
    capture.commit(CHANGE_BOTH_TABLES)
    other_job = capture.build_job() | {"tables": [{"from": capture.source.qualify_table("people")}]}

    result = capture.tailrace.run(other_job).expect(1)

    assert_contains(result.stderr, "other tables", "`slot`")
    capture.load_changes_and_compare()
