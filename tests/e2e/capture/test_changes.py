"""Inserts, updates, deletes, key changes and TRUNCATE."""

from random import Random

import pytest

from e2e.capture.scenario import Capture, get_table_report, on_both_targets, on_both_versions
from harness.catalog import list_staging_tables


@on_both_targets
@on_both_versions
def test_inserts_updates_and_deletes_follow_the_snapshot(capture: Capture) -> None:
    capture.create_table()
    assert get_table_report(capture.load_and_compare())["rows"] == 5

    report = capture.load_changes_and_compare(
        "insert into orders values (6, 'new'), (7, null)",
        "update orders set status = 'paid' where id = 2",
        "delete from orders where id = 3",
    )

    assert (get_table_report(report)["rows"], get_table_report(report)["deleted"]) == (3, 1)
    assert get_table_report(capture.load_changes_and_compare())["rows"] == 0
    assert list_staging_tables(capture.target) == []


@on_both_targets
def test_a_changed_key_deletes_the_old_row(capture: Capture) -> None:
    capture.create_table()
    capture.load()
    swap = """
        update orders set id = -1, status = 'was 1' where id = 1;
        update orders set id = 1, status = 'was 2' where id = 2;
        update orders set id = 2 where id = -1
    """
    reuse = "delete from orders where id = 4; update orders set id = 4, status = 'was 5' where id = 5"

    capture.load_changes_and_compare(swap, "update orders set id = 30 where id = 3", reuse)

    assert capture.fetch_ids() == [1, 2, 4, 30]


@on_both_targets
def test_truncate_removes_only_the_preceding_rows(capture: Capture) -> None:
    capture.create_table()
    capture.create_table("lines", "id int primary key, order_id int references orders", "values (1, 1)")
    capture.create_table("people")
    capture.load()

    capture.load_changes_and_compare(
        "insert into orders values (6, 'before')",
        "insert into orders values (7, 'before'); truncate orders cascade; insert into orders values (1, 'after')",
        "insert into orders values (8, 'after')",
    )

    assert [capture.fetch_ids(table) for table in capture.entries] == [[1, 8], [], [1, 2, 3, 4, 5]]


@pytest.mark.slow
def test_a_table_starts_empty_and_loses_its_last_row(capture: Capture) -> None:
    capture.create_table(rows="select 1, '' where false")
    capture.load_and_compare()
    capture.load_changes_and_compare("insert into orders values (1)")
    capture.load_changes_and_compare("delete from orders")
    capture.commit("insert into orders values (2)")

    capture.load()

    assert capture.fetch_ids() == [2]


@pytest.mark.slow
def test_rolled_back_changes_are_not_loaded(capture: Capture) -> None:
    capture.create_table()
    capture.load()

    capture.load_changes_and_compare(
        "begin; truncate orders; rollback",
        "begin; insert into orders values (6); savepoint s; delete from orders; rollback to s; commit",
    )

    assert capture.fetch_ids() == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
@on_both_targets
def test_deletes_false_keeps_deleted_rows(capture: Capture) -> None:
    capture.create_table(deletes=False)
    capture.load()

    capture.load_changes("delete from orders where id = 1", "update orders set id = 20 where id = 2", "truncate orders")
    capture.load_changes("insert into orders values (1, 'again')")

    assert capture.fetch_ids() == [1, 2, 3, 4, 5, 20]
    assert capture.fetch_ids(where="status = 'again'") == [1]


@pytest.mark.slow
def test_one_table_is_loaded_into_two_targets(capture: Capture) -> None:
    capture.create_table()
    job = capture.build_job()
    job["tables"].append(job["tables"][0] | {"into": capture.target.qualify_table("paid"), "where": "status = 'paid'"})
    capture.tailrace.run(job).expect()
    capture.commit("update orders set status = 'paid' where id < 3", "delete from orders where id = 1")

    capture.tailrace.run(job).expect()

    capture.assert_equal()
    assert capture.fetch_ids("paid") == [2]


@pytest.mark.slow
@on_both_targets
@pytest.mark.parametrize(
    "keys",
    [{}, {"where": "status < 'm'"}, {"mode": "history"}, {"deletes": "mark"}, {"mode": "history", "where": "id < 6"}],
    ids=["merge", "where", "history", "mark", "history_where"],
)
def test_random_transactions_on_few_keys(capture: Capture, keys: dict[str, str]) -> None:
    random = Random(17)
    capture.create_toast_table(**keys)
    if {"mode", "where"} <= keys.keys():
        capture.commit("alter table orders replica identity full")
    # A target that has become empty gets a snapshot, so one row always remains.
    insert_permanent_row = "insert into orders values (-1, 'a')"
    capture.commit(insert_permanent_row)
    capture.load()

    def generate_statement() -> str:
        id, other_id, status = random.randrange(9), random.randrange(9), random.choice("az") + str(random.random())
        body = random.choice([f"repeat('{status}', 300)"] * 3 + ["'short'", "null"])
        statements = {
            f"insert into orders values ({id}, '{status}', {body}) on conflict do nothing": 30,
            f"update orders set status = '{status}' where id = {id}": 25,
            f"update orders set body = {body} where id = {id}": 10,
            f"update orders set id = {other_id} where id = {id} and {other_id} not in (select id from orders)": 25,
            f"delete from orders where id = {id}": 9,
            f"truncate orders; {insert_permanent_row}": 1,
        }
        return random.choices(list(statements), list(statements.values()))[0]

    for _ in range(12):
        transactions = [";".join(generate_statement() for _ in range(random.randint(1, 4))) for _ in range(6)]
        capture.load_changes_and_compare(*transactions)
