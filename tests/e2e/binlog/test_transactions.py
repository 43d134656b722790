"""Rollbacks, XA transactions, and sessions that log their changes in another form."""

from collections.abc import Callable

import pytest

from e2e.binlog.scenario import Capture, list_snapshot_notes, on_mariadb, on_mysql
from harness.assertions import assert_contains
from harness.markers import mark_slow

CREATE_FUNCTION = """
    create function pay_orders() returns int deterministic begin update orders set status = 'paid'; return 1; end
"""


def build_prepare(xa_id: str, statements: str) -> str:
    return f"xa start {xa_id}; {statements}; xa end {xa_id}; xa prepare {xa_id}"


def test_rolled_back_changes_are_not_loaded(capture: Capture) -> None:
    capture.create_and_load()

    capture.load_changes_and_compare(
        "begin; delete from orders; rollback",
        """begin; insert into orders values (4, 'kept'); savepoint first; delete from orders where id = 1;
        rollback to first; insert into orders values (5, 'kept'); release savepoint first; commit""",
    )

    assert capture.fetch_ids() == [1, 2, 3, 4, 5]


@pytest.mark.slow
@on_mariadb
@pytest.mark.parametrize("ending", ["rollback to first; commit", "rollback"])
def test_rolled_back_rows_that_a_myisam_table_forces_into_the_log(capture: Capture, ending: str) -> None:
    """MySQL's default GTID settings refuse such a transaction."""
    capture.source.execute("create table audit (id int) engine = MyISAM")
    capture.create_and_load()
    capture.source.execute(f"""
        begin; insert into orders values (4, 'kept'); savepoint first; delete from orders where id = 1;
        insert into audit values (1); create temporary table scratch (id int); {ending}
    """)

    capture.load_and_compare()


def test_an_xa_transaction_applies_only_if_it_commits(capture: Capture) -> None:
    capture.create_and_load()

    capture.load_changes_and_compare(
        build_prepare("'a', 'branch', 7", "update orders set status = 'paid' where id = 1")
        + "; xa commit 'a', 'branch', 7",
        build_prepare("'b'", "delete from orders where id = 2") + "; xa rollback 'b'",
        "xa start 'c'; insert into orders values (4, 'new'); xa end 'c'; xa commit 'c' one phase",
        "xa start 'd'; insert into orders values (5, 'new'); xa end 'd'; xa rollback 'd'",
        build_prepare("'b'", "delete from orders where id = 3") + "; xa commit 'b'",
    )

    assert capture.fetch_ids() == [1, 2, 4]


def test_an_xa_transaction_stays_prepared_across_runs(capture: Capture) -> None:
    capture.create_and_load(mode="history")
    capture.load_changes_and_compare(
        build_prepare("'a'", "update orders set status = 'paid' where id = 1"),
        build_prepare("'b'", "delete from orders where id = 2"),
        "update orders set status = 'sent' where id = 3",
        "flush binary logs",
    )

    capture.load_changes_and_compare("xa rollback 'b'")
    capture.load_changes_and_compare("xa commit 'a'")
    capture.load_changes_and_compare()

    # The later runs read the update of row 3 again, and must not apply it again.
    assert capture.fetch_ids() == [1, 1, 2, 3, 3]


@on_mariadb
@pytest.mark.parametrize(("ending", "rotates"), [("commit", True), *mark_slow(("commit", False), ("rollback", True))])
def test_an_xa_transaction_that_was_prepared_before_the_snapshot(capture: Capture, ending: str, rotates: bool) -> None:
    """Its rows are found in the snapshot's binlog file. Those in an earlier file need another snapshot."""
    capture.create_table()
    capture.source.execute(build_prepare("'a'", "update orders set status = 'paid' where id = 1"))
    if rotates:
        capture.source.execute("flush binary logs")
    capture.load_and_compare()
    capture.source.execute(f"xa {ending} 'a'")

    report = capture.load_and_compare()

    assert len(list_snapshot_notes(report)) == (ending == "commit" and rotates)


@on_mysql
def test_an_xa_transaction_that_is_prepared_while_the_first_run_starts(capture: Capture) -> None:
    """The prepared transaction's metadata lock may delay the snapshot's LOCK TABLES, but not other writers for long."""
    capture.create_table()
    capture.source.execute(build_prepare("'a'", "update orders set status = 'paid' where id = 1"))
    run = capture.follow()
    is_waiting = "information_schema.processlist where state like 'Waiting for table%'"
    run.wait_for(lambda: capture.target.has_table("orders") or capture.source.count_rows(is_waiting), "the snapshot")

    capture.source.execute("set lock_wait_timeout = 100; insert into orders values (4, 'new')")
    capture.source.execute("xa commit 'a'")

    capture.wait_until_equal(run)
    assert capture.fetch_ids() == [1, 2, 3, 4]


@pytest.mark.slow
def test_an_xa_transaction_that_is_too_large_to_hold(capture: Capture) -> None:
    capture.create_table("orders", "id int primary key, status longtext")
    capture.load()
    prepare = build_prepare("'a'", "update orders set status = repeat('x', 12000000)")

    assert_contains(capture.load_by_snapshot(f"{prepare}; xa commit 'a'"), "XA transaction")


@pytest.mark.parametrize(
    "statements",
    [
        "update orders set status = 'paid' where id = 1",
        *mark_slow(
            "use mysql; delete from {database}.orders where id = 1",
            "update orders_view set status = 'paid'",
            "use mysql; update {database}.orders_view set status = 'paid'",
            "set @status = 'paid'; begin; update orders set status = @status; commit",
            "select pay_orders()",
        ),
    ],
)
def test_a_statement_format_event_causes_a_snapshot(capture: Capture, statements: str) -> None:
    capture.create_table()
    capture.source.execute(f"create view orders_view as select * from orders; {CREATE_FUNCTION}")
    capture.load()

    note = capture.load_by_snapshot(
        f"set binlog_format = 'STATEMENT'; {statements.format(database=capture.source.database)}"
    )

    assert_contains(note, "binlog_format")


@pytest.mark.slow
@on_mariadb
def test_a_statement_format_create_table_that_calls_a_function_causes_a_snapshot(capture: Capture) -> None:
    """MySQL refuses the statement."""
    capture.create_table()
    capture.source.execute(CREATE_FUNCTION)
    capture.load()

    note = capture.load_by_snapshot("set binlog_format = 'STATEMENT'; create table result as select pay_orders() as v")

    assert_contains(note, "binlog_format")


@pytest.mark.parametrize("row_image", ["MINIMAL", *mark_slow("NOBLOB")])
def test_a_partial_row_image_causes_a_snapshot(capture: Capture, row_image: str) -> None:
    capture.create_table("orders", "id int primary key, status varchar(9), note text", "(1, 'new', 'kept')")
    capture.load()

    note = capture.load_by_snapshot(f"set binlog_row_image = '{row_image}'; update orders set status = 'paid'")

    assert_contains(note, "binlog_row_image")


@on_mysql
def test_a_partial_json_update_causes_a_snapshot(capture: Capture) -> None:
    capture.create_table("orders", "id int primary key, body json", "(1, json_object('a', repeat('x', 99), 'b', 1))")
    capture.load()
    capture.source.execute(
        "set binlog_row_value_options = 'PARTIAL_JSON'; update orders set body = json_set(body, '$.b', 2)"
    )

    (note,) = list_snapshot_notes(capture.load())

    assert_contains(note, "binlog_row_value_options")
    assert capture.target.fetch_value("select body from orders") == {"a": "x" * 99, "b": 2}


@on_mysql
def test_compressed_transactions(capture: Capture) -> None:
    capture.create_table("orders", "id int primary key, status longtext")
    capture.load()
    compress = "set binlog_transaction_compression = on"

    capture.load_changes_and_compare(
        f"{compress}; begin; update orders set status = repeat('paid', 99); delete from orders where id = 2; commit",
        "insert into orders values (4, 'uncompressed')",
        f"{compress}; insert into orders values (5, repeat('large', 1000000))",
    )
    assert capture.get_detail("state show")["position"] == capture.get_log_position()
    prepare = build_prepare("'a'", "update orders set status = repeat('sent', 99)")
    capture.load_changes_and_compare(f"{compress}; {prepare}")
    capture.load_changes_and_compare("xa commit 'a'")

    file_name = capture.get_log_position().split(":")[0]
    assert "Transaction_payload" in [
        row[2] for row in capture.source.fetch_rows(f"show binlog events in '{file_name}'")
    ]


@on_mariadb
def test_an_unknown_event_is_an_error(capture: Capture, set_global: Callable[[str, object], None]) -> None:
    capture.create_table("orders", "id int primary key, status text")
    # After XA, a snapshot's reader starts at the beginning of the file, and so passes the unknown event again.
    capture.source.execute(build_prepare("'a'", "update orders set status = 'paid'") + "; xa commit 'a'")
    capture.load()
    set_global("log_bin_compress", 1)
    capture.source.execute("insert into orders values (4, repeat('compressed', 99))")
    assert_contains(capture.load_expecting_error(), "log_bin_compress")
    set_global("log_bin_compress", 0)

    assert_contains(capture.load_expecting_error(), "event type", "FLUSH BINARY LOGS", "--backfill")

    assert capture.fetch_ids() == [1, 2, 3]
    capture.source.execute("flush binary logs")
    capture.load_and_compare("--backfill")
    capture.load_changes_and_compare("delete from orders where id = 1")


@pytest.mark.parametrize(
    ("engine", "name", "value"),
    mark_slow(
        ("mariadb", "binlog_checksum", "NONE"),
        ("mariadb", "binlog_row_metadata", "FULL"),
        ("mariadb", "binlog_annotate_row_events", 0),
        ("mysql", "binlog_checksum", "NONE"),
        ("mysql", "binlog_row_metadata", "FULL"),
        ("mysql", "binlog_rows_query_log_events", 1),
    ),
    indirect=["engine"],
)
def test_an_optional_setting_changes_between_transactions(
    capture: Capture, set_global: Callable[[str, object], None], name: str, value: object
) -> None:
    capture.create_and_load()
    capture.source.execute("delete from orders where id = 1")
    set_global(name, value)

    capture.load_changes_and_compare("update orders set status = 'paid'")
    capture.load_changes_and_compare("flush binary logs; insert into orders values (4, 'new')")
