"""DDL in the source: `schema_changes`, and a snapshot if rows have changed without being logged."""

import pytest

from e2e.capture.scenario import SNAPSHOT_NOTE, Capture, interrupt_run, list_snapshot_notes, on_both_targets
from harness.assertions import assert_contains
from harness.catalog import get_column_types

COLUMNS = "id int primary key, status varchar(10), total int, mood mood, created timestamp"
ROWS = "select n, 'new', n, 'calm', '2024-01-01' from generate_series(1, 5) n"

LOGGED_CHANGES = {
    "nullable_column": "alter table orders add note text",
    "wider_varchar": "alter table orders alter status type varchar(20)",
    "varchar_to_text": "alter table orders alter status type text",
    "vacuum_full": "vacuum full orders",
    "new_default": "alter table orders alter total set default 7, alter status set not null",
    "index": "create index on orders (status)",
    "enum_label": "alter type mood add value 'glad'",
    "grant": "grant select (id), update on orders to public",
}
UNLOGGED_CHANGES = {
    "volatile_default": "alter table orders add token float8 default random()",
    "serial": "alter table orders add number serial",
    "dropped_default": "alter table orders add note text default 'x'; alter table orders alter note drop default",
    "wider_type": "alter table orders alter total type bigint",
    "recreated_column": "alter table orders drop total, add total int",
    "swapped_columns": """
        alter table orders rename id to swapped; alter table orders rename total to id;
        alter table orders rename swapped to total; alter table orders drop constraint orders_pkey, add primary key (id)
    """,
    "renamed_enum_label": "alter type mood rename value 'calm' to 'quiet'",
    "replaced_table": """
        create table other (like orders including all); insert into other (id) values (9);
        drop table orders; alter table other rename to orders
    """,
    "republished_table": """
        alter publication shop drop table orders; update orders set total = -total;
        alter publication shop add table orders
    """,
}


@pytest.fixture(autouse=True)
def orders(capture: Capture) -> None:
    capture.source.execute("create type mood as enum ('calm')")
    capture.create_table(columns=COLUMNS, rows=ROWS)
    capture.job_keys["slot"] = "shop"


@pytest.mark.slow
@on_both_targets
def test_an_added_column_is_loaded_without_a_snapshot(capture: Capture) -> None:
    capture.load()

    capture.load_changes_and_compare(
        "update orders set total = 10 where id = 1",
        "alter table orders add note text",
        "update orders set note = 'later' where id = 2",
    )

    assert capture.fetch_ids(where="note = 'later'") == [2]


@pytest.mark.parametrize(
    "statement",
    ["alter table orders add note text default 'x'", "alter table orders alter total type int using total * 100"],
    ids=["default", "using"],
)
def test_ddl_that_sets_values_causes_a_snapshot(capture: Capture, statement: str) -> None:
    capture.load()
    capture.commit("update orders set total = 10 where id = 1", statement, "update orders set total = 20 where id = 2")

    (note,) = list_snapshot_notes(capture.load_and_compare())

    assert_contains(note, "values that are not in the log")


@pytest.mark.slow
@pytest.mark.parametrize("statement", LOGGED_CHANGES.values(), ids=LOGGED_CHANGES)
def test_ddl_that_changes_no_row_needs_no_snapshot(capture: Capture, statement: str) -> None:
    capture.load()

    capture.load_changes_and_compare("delete from orders where id = 1", statement, "update orders set total = 0")

    assert get_column_types(capture.target, "orders") == get_column_types(capture.source, "orders") | {"mood": "text"}


@pytest.mark.slow
@pytest.mark.parametrize("statement", UNLOGGED_CHANGES.values(), ids=UNLOGGED_CHANGES)
def test_ddl_that_changes_rows_causes_one_snapshot(capture: Capture, statement: str) -> None:
    capture.load()
    capture.commit("update orders set total = 10 where id = 1", statement)

    assert len(list_snapshot_notes(capture.load_and_compare())) == 1

    capture.load_changes_and_compare("update orders set status = 'paid'")


@pytest.mark.slow
def test_a_default_is_loaded_after_vacuum_full_has_stored_it(capture: Capture) -> None:
    capture.load()
    capture.commit("alter table orders add note text default 'x'", "vacuum full orders")

    capture.load()

    assert capture.fetch_ids(where="note = 'x'") == [1, 2, 3, 4, 5]


@pytest.mark.slow
def test_a_column_that_is_renamed_and_renamed_back_keeps_its_values(capture: Capture) -> None:
    capture.load()
    capture.commit(
        "alter table orders rename total to amount",
        "update orders set amount = 10 where id = 1",
        "alter table orders rename amount to total",
    )

    capture.load()

    capture.assert_equal()


@pytest.mark.slow
@on_both_targets
def test_a_removed_column_fails_until_schema_changes_allows_it(capture: Capture) -> None:
    capture.load()
    capture.commit("update orders set status = 'before' where id = 1", "alter table orders drop total")
    capture.commit("update orders set status = 'after' where id = 2")
    assert_contains(capture.load_expecting_error(), "total", "schema_changes")
    capture.entries["orders"] = {"schema_changes": "follow"}

    capture.load_and_compare()

    assert capture.fetch_ids(where="total is not null")[-3:] == [3, 4, 5]


@pytest.mark.slow
def test_a_renamed_column_is_filled_by_a_snapshot(capture: Capture) -> None:
    capture.entries["orders"] = {"schema_changes": "follow"}
    capture.load()
    capture.commit("alter table orders rename total to amount")

    (note,) = list_snapshot_notes(capture.load_and_compare())

    assert_contains(note, "amount")


@pytest.mark.slow
def test_schema_changes_fail_refuses_an_added_column(capture: Capture) -> None:
    capture.entries["orders"] = {"schema_changes": "fail"}
    capture.load()
    capture.commit("alter table orders add note text", "update orders set note = 'x' where id = 1")

    assert_contains(capture.load_expecting_error(), "note", "schema_changes")

    capture.entries["orders"] = {}
    capture.load_changes_and_compare()


@pytest.mark.slow
@on_both_targets
@pytest.mark.parametrize("change", ["alter total type date using null", "drop total"], ids=["type", "drop"])
def test_schema_changes_recreate_loads_a_new_table(capture: Capture, change: str) -> None:
    capture.entries["orders"] = {"schema_changes": "recreate"}
    capture.load()
    capture.commit(f"alter table orders {change}")

    capture.load_and_compare()

    assert get_column_types(capture.target, "orders") == get_column_types(capture.source, "orders") | {"mood": "text"}
    capture.load_changes_and_compare("delete from orders where id = 1")


@pytest.mark.slow
def test_changes_without_a_replica_identity_for_the_key_cause_a_snapshot(capture: Capture) -> None:
    capture.load()
    capture.commit(
        "alter table orders alter total set not null; create unique index by_total on orders (total)",
        "alter table orders replica identity using index by_total",
        "update orders set id = 10 where id = 1; delete from orders where id = 2",
        "alter table orders replica identity default",
    )

    (note,) = list_snapshot_notes(capture.load_and_compare())

    assert_contains(note, "replica identity")


@pytest.mark.slow
@on_both_targets
def test_a_follow_continues_through_ddl(capture: Capture) -> None:
    run = capture.follow()
    capture.wait_until_equal(run)
    for number in range(4):
        for change in (f"add note_{number} text", f"add flag_{number} int default {number}"):
            capture.commit(f"alter table orders {change}", f"update orders set note_{number} = 'x' where id = 1")
            capture.wait_until_equal(run)

    interrupt_run(run)
    assert run.log.count(SNAPSHOT_NOTE) == 4
