"""`select` and `where`."""

import pytest

from e2e.capture.scenario import Capture, build_large_value, list_snapshot_notes, on_both_targets
from harness.assertions import assert_contains
from harness.catalog import get_column_types
from harness.jobs import Json


@on_both_targets
def test_rows_enter_and_leave_the_filter_with_their_unchanged_values(capture: Capture) -> None:
    capture.create_toast_table(where="status = 'paid'")
    capture.commit("update orders set status = 'paid' where id <= 2")
    capture.load_and_compare()

    capture.load_changes_and_compare(
        "update orders set status = null where id = 1",
        "update orders set id = 20 where id = 2",
        "update orders set status = 'paid' where id = 3",
        "update orders set status = 'paid', id = 40 where id = 4",
        "update orders set status = 'paid' where id = 5",
        "delete from orders where id = 5",
        "insert into orders values (6, 'new'), (7, 'paid')",
    )

    assert capture.fetch_ids() == [3, 7, 20, 40]


def test_select_omits_columns_that_where_may_still_use(capture: Capture) -> None:
    capture.create_toast_table(select=["body", "id"], where="status <> 'hidden'")
    capture.load()

    capture.load_changes_and_compare(
        "update orders set status = 'hidden' where id = 1",
        "update orders set body = 'short' where id = 2",
        "alter table orders add secret text default 'x'",
        "insert into orders values (6, 'new', 'body', 'secret')",
    )

    assert list(get_column_types(capture.target, "orders")) == ["body", "id"]
    assert capture.fetch_ids() == [2, 3, 4, 5, 6]


@pytest.mark.slow
@pytest.mark.parametrize("columns", [["id", "status", "body"], ["id", "status"]], ids=["selected", "omitted"])
def test_a_filter_on_an_unchanged_value(capture: Capture, columns: list[str]) -> None:
    capture.create_toast_table(select=columns, where="body < 'b'")
    capture.load_and_compare()
    assert capture.fetch_ids() == [4]

    capture.load_changes_and_compare("update orders set status = 'paid'", "update orders set id = id + 10")
    capture.load_changes_and_compare(
        "update orders set status = 'sent'",
        f"update orders set body = {build_large_value(1)} where id = 14",
        f"update orders set body = {build_large_value(4)} where id = 11",
    )

    assert capture.fetch_ids() == [11]


@pytest.mark.slow
def test_where_has_the_sources_types_and_collations(capture: Capture) -> None:
    capture.source.execute("create type level as enum ('low', 'middle', 'high')")
    capture.create_table(
        columns='id int primary key, level level, "Name" text collate "und-x-icu", code char(3), total numeric',
        rows="values (0)",
        where="""orders.level > 'low' and "Name" < 'b' and code = 'x' and TOTAL > 9 -- comment""",
    )
    capture.load()

    capture.load_changes("""
        insert into orders values (1, 'high', 'A', 'x', 10), (2, 'low', 'A', 'x', 10), (3, 'high', 'Z', 'x', 10),
            (4, 'high', 'A', 'y', 10), (5, 'high', 'A', 'x', 9)
    """)

    assert capture.fetch_ids() == [1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"where": "id < 4"}, {"where": "id > 2"}),
        ({"where": "id < 4"}, {}),
        ({"select": ["id"]}, {"select": ["id", "status"]}),
        ({"deletes": False}, {}),
    ],
    ids=["where", "removed_where", "select", "deletes"],
)
def test_a_changed_entry_causes_a_snapshot(capture: Capture, before: Json, after: Json) -> None:
    capture.create_table(**before)
    capture.load()
    capture.load_changes("delete from orders where id = 3")
    capture.entries["orders"] = after

    (note,) = list_snapshot_notes(capture.load_and_compare())

    assert_contains(note, "has changed")
    capture.load_changes_and_compare("update orders set status = 'paid'")
