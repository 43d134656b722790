"""Row changes, their order, and the keys that select rows and columns."""

import pytest

from e2e.binlog.scenario import Capture, get_table_report, on_mariadb, slow_on_greenplum
from harness.markers import mark_slow


@pytest.mark.parametrize("target", ["greenplum", *mark_slow("postgres")], indirect=True)
def test_inserts_updates_deletes_and_key_changes(capture: Capture) -> None:
    capture.create_and_load()

    capture.load_changes_and_compare(
        "insert into orders values (4, 'new'), (5, null), (6, 'new')",
        "update orders set status = 'paid' where id in (1, 4)",
        "delete from orders where id in (2, 6)",
        "update orders set id = id + 1 order by id desc",
        "replace into orders values (2, 'replaced')",
        "insert into orders values (4, ''), (9, '') on duplicate key update status = 'upserted'",
    )

    assert capture.fetch_ids() == [2, 4, 5, 6, 9]


def test_a_transaction_that_began_first_and_commits_last_is_loaded(capture: Capture) -> None:
    capture.create_and_load()
    with capture.source.connect(autocommit=False) as connection, connection.cursor() as cursor:
        cursor.execute("insert into orders values (4, 'early')")
        capture.load_changes_and_compare("update orders set status = 'second' where id = 1")
        assert capture.fetch_ids() == [1, 2, 3]
        capture.source.execute("update orders set status = 'third' where id = 1")
        cursor.execute("update orders set status = 'last' where id = 1")
        connection.commit()

    capture.load_changes_and_compare()


def test_a_run_ends_on_an_idle_source_at_the_end_of_the_log(capture: Capture) -> None:
    capture.create_and_load()

    assert capture.load_changes()["rows"] == 0
    report = capture.load_changes("create table other (id int); insert into other values (1); flush binary logs")

    assert report["rows"] == 0
    assert report["capture"]["position"].split(":")[0] == capture.get_log_position().split(":")[0]
    capture.load_changes("insert into other values (2)")
    assert capture.get_detail("state show")["position"].split(":")[0] == capture.get_log_position().split(":")[0]


@slow_on_greenplum
def test_truncate_is_applied_in_order(capture: Capture) -> None:
    capture.create_and_load("orders", "items")

    capture.load_changes_and_compare(
        "insert into orders values (4, 'new')",
        "/* job 7 */ TRUNCATE TABLE `orders`",
        "insert into orders values (2, 'again')",
    )
    capture.load_changes_and_compare(f"use mysql; truncate {capture.source.qualify_table('items')}")

    assert (capture.fetch_ids(), capture.fetch_ids("items")) == ([2], [])


@pytest.mark.slow
def test_a_table_with_the_same_name_in_another_database_is_ignored(capture: Capture) -> None:
    capture.create_and_load()

    report = capture.load_changes_and_compare(f"""
        create database {capture.source.database}_copy; use {capture.source.database}_copy;
        create table orders (id int primary key, status varchar(20)); insert into orders values (9, 'other');
        truncate orders; alter table orders add note text; drop database {capture.source.database}_copy
    """)

    assert report["rows"] == 0


@pytest.mark.slow
def test_changes_by_triggers_joins_and_bulk_statements(capture: Capture) -> None:
    capture.create_and_load("orders", "items")
    file = capture.tailrace.directory / "rows.tsv"
    file.write_text("7\tloaded\n8\t\\N\n")

    capture.load_changes_and_compare(
        "create trigger copy_row after insert on orders for each row insert into items values (new.id, 'copied')",
        f"load data local infile '{file}' into table orders",
        "update orders join items using (id) set orders.status = 'joined', items.status = 'too' where id < 3",
        "create table archive as select * from orders",
        "delete orders, items from orders join items using (id) where id = 3",
    )


@pytest.mark.slow
def test_a_partitioned_table(capture: Capture) -> None:
    capture.create_table()
    capture.source.execute("""alter table orders partition by range (id) (
        partition low values less than (3), partition high values less than maxvalue)""")
    capture.load()

    capture.load_changes_and_compare("update orders set id = 9 where id = 1; insert into orders values (0, 'new')")

    capture.load_by_snapshot("alter table orders truncate partition low")


@slow_on_greenplum
def test_rows_enter_and_leave_the_where_filter(capture: Capture) -> None:
    columns = "id int primary key, status varchar(20), note text"
    rows = "(1, 'new', 'a'), (2, 'paid', 'b'), (3, 'paid', 'c')"
    capture.create_table("orders", columns, rows, select=["id", "note"], where="status = 'PAID'")
    capture.load_and_compare()

    capture.load_changes_and_compare(
        "update orders set status = 'Paid' where id = 1",
        "update orders set status = null where id = 2",
        "update orders set note = 'changed' where id = 3",
        "insert into orders values (4, 'new', 'd'), (5, 'paid', 'e')",
    )

    assert capture.target.fetch_rows("select * from orders order by id") == [(1, "a"), (3, "changed"), (5, "e")]


@pytest.mark.slow
def test_a_where_filter_over_many_and_large_values(capture: Capture) -> None:
    """The tested values exceed the server's `max_allowed_packet`, 64 MB, once they are written as literals."""
    capture.create_table("orders", "id int primary key, note longtext", "", where="note like 'a%'")
    capture.load()
    capture.source.insert("orders", [(id, "ab"[id % 2]) for id in range(20_000)])

    capture.load_changes_and_compare(
        "update orders set note = concat(note, repeat('''', 100000)) where id < 400",
    )


@pytest.mark.slow
def test_a_key_that_changes_only_in_case_replaces_its_row(capture: Capture) -> None:
    capture.create_table("orders", "id varchar(9) primary key, status text", "('a', 'new'), ('b', 'new')")
    capture.load()

    capture.load_changes_and_compare("update orders set id = 'A' where id = 'a'; replace into orders values ('B', '')")


@pytest.mark.slow
def test_a_unique_index_as_the_key(capture: Capture) -> None:
    capture.create_table("orders", "id int not null, code char(3) not null, unique (code, id)", key=["id", "code"])
    capture.load()

    capture.load_changes_and_compare("update orders set code = 'old' where id = 1; delete from orders where id = 2")


@pytest.mark.slow
@slow_on_greenplum
def test_history_has_one_version_for_each_transaction(capture: Capture) -> None:
    capture.create_and_load(mode="history")

    capture.load_changes_and_compare(
        "begin; update orders set status = 'x' where id = 1; update orders set status = 'paid' where id = 1; commit",
        "update orders set status = 'sent' where id = 1",
        "delete from orders where id = 2",
        "insert into orders values (2, 'again')",
    )

    versions = capture.target.fetch_rows("select id, status, _valid_to is null from orders order by id, status")
    assert versions == [
        (1, "new", False),
        (1, "paid", False),
        (1, "sent", True),
        (2, "again", True),
        (2, "new", False),
        (3, "new", True),
    ]
    intervals = capture.target.fetch_rows("select _valid_from, _valid_to from orders where id = 1 order by status")
    assert [end for _, end in intervals] == [*(start for start, _ in intervals[1:]), None]
    assert capture.target.count_rows("orders where _valid_to < _valid_from") == 0


@pytest.mark.slow
@on_mariadb
def test_a_mark_has_the_commit_time(capture: Capture) -> None:
    capture.create_and_load(deletes="mark")

    # MariaDB logs the session's time. It is later than the snapshot's.
    capture.load_changes_and_compare("set timestamp = 2100000000; delete from orders where id = 2")

    marks = capture.target.fetch_rows("select id, extract(epoch from _deleted_at) from orders order by id")
    assert marks == [(1, None), (2, 2_100_000_000), (3, None)]


@pytest.mark.slow
def test_a_table_that_is_added_later_joins_the_log(capture: Capture) -> None:
    capture.create_and_load()
    capture.source.execute("delete from orders where id = 1")
    capture.create_table("items")
    capture.source.execute("update items set id = id + 10")

    report = capture.load_and_compare()

    assert (get_table_report(report)["rows"], get_table_report(report, "items")["rows"]) == (0, 3)
    capture.load_changes_and_compare("delete from orders; delete from items where id = 11")
