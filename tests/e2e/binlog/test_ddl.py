"""DDL changes rows and logs none, so it causes a snapshot of its table."""

import pytest

from e2e.binlog.scenario import SERVER_CLASSES, Capture, get_table_report, interrupt_run, list_snapshot_notes
from harness.assertions import assert_contains
from harness.markers import mark_slow

SWAP_TABLES = """
    create table shadow like orders; insert into shadow values (7, 'swapped');
    rename table orders to retired, shadow to orders
"""


@pytest.mark.parametrize(
    "statements",
    [
        pytest.param("alter table orders add total int default 7 after id", id="add_column"),
        pytest.param(SWAP_TABLES, id="swap"),
        *(
            pytest.param(statements, id=name, marks=pytest.mark.slow)
            for name, statements in {
                "drop_column": "alter table orders drop status",
                "rename_column": "alter table orders rename column status to phase",
                "reorder_columns": "alter table orders modify status varchar(20) first",
                "widen_column": "alter table orders modify id bigint unsigned",
                "shorten_and_restore": "set sql_mode = ''; alter table orders modify status varchar(1); "
                "alter table orders modify status varchar(20)",
                "recreate": "drop table orders; create table orders (id int primary key, status varchar(20)); "
                "insert into orders values (8, 'created')",
                "executable_comment": "/*!50100 alter table orders add total int default 7 */",
                "change_key": "alter table orders drop primary key, add line int not null default 1, "
                "add primary key (id, line); insert into orders values (1, 'second', 2)",
            }.items()
        ),
    ],
)
def test_ddl_between_row_changes(capture: Capture, statements: str) -> None:
    capture.create_and_load("orders", "items", schema_changes="follow")

    capture.load_by_snapshot(
        "update orders set status = 'before' where id = 1; delete from items where id = 1",
        statements,
        "insert into orders (id) values (20); delete from items where id = 2",
    )


def test_statements_that_change_no_row_cause_no_snapshot(capture: Capture) -> None:
    capture.create_and_load()

    capture.load_changes_and_compare(
        "create index by_status on orders (status); update orders set status = 'paid' where id = 1",
        "drop index by_status on orders; analyze table orders; optimize table orders; flush tables",
        "create table orders_copy like orders; alter table orders_copy add note text; drop table orders_copy",
        "create view orders_view as select * from orders; drop view orders_view",
        "create procedure pay() update orders set status = 'sent'; call pay()",
    )


@pytest.mark.slow
def test_ddl_under_follow(capture: Capture) -> None:
    capture.create_and_load("orders", "items")
    run = capture.follow()

    for number in range(7):
        capture.source.execute(f"""
            alter table orders add c{number} int default {number} first;
            update orders set status = 'v{number}'; update items set status = 'v{number}'
        """)
        capture.wait_until_equal(run)

    assert list_snapshot_notes({"tables": [get_table_report(interrupt_run(run), "items")]}) == []


@pytest.mark.slow
def test_many_ddl_statements_in_one_backlog_cause_one_snapshot(capture: Capture) -> None:
    capture.create_and_load()

    capture.load_by_snapshot(*(f"alter table orders add c{number} int default 1" for number in range(10)))


@pytest.mark.slow
def test_a_reordered_enum_keeps_its_labels(capture: Capture) -> None:
    capture.create_table("orders", "id int primary key, status enum('new', 'paid')")
    capture.load()

    capture.load_by_snapshot(
        "update orders set status = 'paid' where id = 1",
        "alter table orders modify status enum('sent', 'paid', 'new')",
        "update orders set status = 'sent' where id = 2",
    )


@pytest.mark.slow
def test_schema_changes_fail_stops_only_the_changed_table(capture: Capture) -> None:
    capture.create_and_load("orders", "items", schema_changes="fail")
    capture.source.execute("alter table orders add total int; delete from orders; delete from items where id = 1")

    assert_contains(capture.load_expecting_error(), "total", "schema_changes")

    assert (capture.fetch_ids(), capture.fetch_ids("items")) == ([1, 2, 3], [2, 3])


@pytest.mark.parametrize(
    ("engine", "statement", "expected_error"),
    mark_slow(
        *((engine, "drop table orders", "does not exist") for engine in SERVER_CLASSES),
        *((engine, "alter table orders engine = MyISAM", "InnoDB") for engine in SERVER_CLASSES),
        ("mariadb", "alter table orders add foreign key (id) references items (id) on delete cascade", "cascading"),
    ),
    indirect=["engine"],
)
def test_a_table_that_can_no_longer_be_captured_fails(capture: Capture, statement: str, expected_error: str) -> None:
    capture.create_and_load("orders", "items")
    capture.source.execute(f"{statement}; delete from items where id = 1")

    assert_contains(capture.load_expecting_error(), expected_error)

    assert (capture.fetch_ids(), capture.fetch_ids("items")) == ([1, 2, 3], [2, 3])
