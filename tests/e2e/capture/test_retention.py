"""`mode: history` and `deletes: mark` under capture."""

from datetime import datetime
from itertools import pairwise

import pytest

from e2e.capture.scenario import Capture, list_snapshot_notes, on_both_targets


def fetch_versions(capture: Capture, id: int) -> list[tuple[str, bool]]:
    """Returns the status of each version of the row `id`, and whether that version is current."""
    query = "select status, _valid_to is null from orders where id = %s order by _valid_from"
    return capture.target.fetch_rows(query, [id])


def commit_with_times(capture: Capture, statements: str) -> tuple[datetime, datetime]:
    """Returns the source's time at the end of the transaction, and after its commit."""
    with capture.source.connect(autocommit=False) as connection:
        connection.execute(statements)
        [(before,)] = connection.execute("select clock_timestamp()").fetchall()
    return before, capture.source.fetch_value("select clock_timestamp()")


@on_both_targets
def test_history_has_one_version_for_each_transaction(capture: Capture) -> None:
    capture.create_toast_table(mode="history")
    capture.load()
    before, after = commit_with_times(capture, "update orders set status = 'paid' where id = 1")

    capture.load_changes_and_compare(
        "update orders set status = 'invisible' where id = 1; update orders set status = 'sent' where id = 1",
        "delete from orders where id = 2",
        "update orders set id = 30 where id = 3",
        "insert into orders values (6); delete from orders where id = 6",
    )

    assert fetch_versions(capture, 1) == [("new", False), ("paid", False), ("sent", True)]
    assert [fetch_versions(capture, id) for id in (2, 3, 30, 6)] == [[("new", False)]] * 2 + [[("new", True)], []]
    periods = capture.target.fetch_rows("select _valid_from, _valid_to from orders where id = 1 order by 1")
    assert all(earlier[1] == later[0] for earlier, later in pairwise(periods))
    assert before <= periods[1][0] <= after
    assert capture.fetch_ids(where="length(body) is distinct from 6400") == []


@pytest.mark.slow
@on_both_targets
def test_mark_keeps_a_deleted_row_until_its_key_returns(capture: Capture) -> None:
    capture.create_toast_table(deletes="mark")
    capture.load()
    capture.commit("update orders set status = 'last' where id = 1")
    before, after = commit_with_times(capture, "delete from orders where id = 1")

    capture.load_changes_and_compare("update orders set id = 20 where id = 2")

    [(status, length, deleted_at)] = capture.target.fetch_rows(
        "select status, length(body), _deleted_at from orders where id = 1"
    )
    assert (status, length) == ("last", 6400) and before <= deleted_at <= after
    assert capture.fetch_ids(where="_deleted_at is not null") == [1, 2]
    capture.load_changes_and_compare("insert into orders values (1, 'again')")
    assert capture.fetch_ids() == [1, 2, 3, 4, 5, 20]


@pytest.mark.slow
@on_both_targets
@pytest.mark.parametrize(
    ("keys", "expected_ids"),
    [({"mode": "history"}, [1, 1, 2, 3, 4, 5, 6]), ({"deletes": "mark"}, [1, 2, 3, 4, 5, 6])],
    ids=["history", "mark"],
)
def test_truncate_keeps_the_rows(capture: Capture, keys: dict[str, str], expected_ids: list[int]) -> None:
    capture.create_table(**keys)
    capture.load()

    capture.load_changes_and_compare("insert into orders values (6)", "truncate orders; insert into orders values (1)")

    assert capture.fetch_ids() == expected_ids
    capture.call("verify").expect()


@pytest.mark.slow
def test_a_later_snapshot_adds_versions_only_for_changed_rows(capture: Capture) -> None:
    capture.create_table(mode="history")
    capture.load()
    capture.load_changes("update orders set status = 'paid' where id = 1")
    capture.commit("alter table orders alter status type text using replace(status, 'paid', 'sent')")

    assert len(list_snapshot_notes(capture.load_and_compare())) == 1

    capture.load_changes_and_compare("delete from orders where id = 1")
    assert fetch_versions(capture, 1) == [("new", False), ("paid", False), ("sent", False)]
    assert fetch_versions(capture, 2) == [("new", True)]
    assert capture.fetch_ids(where="_valid_to <= _valid_from") == []
