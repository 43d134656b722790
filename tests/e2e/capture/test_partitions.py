"""Partitioned source tables. Attaching, detaching and truncating a partition change rows that the log lacks."""

import pytest

from e2e.capture.scenario import Capture, build_large_value, list_snapshot_notes, on_both_targets
from harness.assertions import assert_contains


@pytest.fixture(autouse=True)
def partitioned_orders(capture: Capture) -> None:
    """The columns of `orders_2` are in another order than the parent's."""
    capture.source.execute(f"""
        create table orders (id int primary key, status text, body text) partition by range (id);
        alter table orders alter body set storage external;
        create table orders_1 partition of orders for values from (0) to (10);
        create table orders_2 (body text, dropped int, status text, id int not null);
        alter table orders_2 drop dropped, alter body set storage external;
        alter table orders attach partition orders_2 for values from (10) to (20);
        insert into orders select n, 'new', {build_large_value("n")} from unnest(array[1, 2, 3, 11, 12, 13]) n
    """)
    capture.entries["orders"] = {}


@on_both_targets
def test_changes_in_partitions_arrive_in_one_table(capture: Capture) -> None:
    capture.load_and_compare()

    capture.load_changes_and_compare(
        "update orders set status = 'paid' where id in (1, 11)",
        "update orders set id = 15 where id = 2",
        "update orders set id = 5 where id = 12",
        "delete from orders_2 where id = 13",
        "insert into orders_2 (id, status) values (14, 'direct')",
    )

    assert capture.fetch_ids() == [1, 3, 5, 11, 14, 15]
    assert capture.target.list_tables() == ["orders"]


def test_an_attached_partition_with_rows_causes_a_snapshot(capture: Capture) -> None:
    capture.load()
    capture.commit(
        "create table orders_3 (like orders); insert into orders_3 values (21, 'attached')",
        "alter table orders attach partition orders_3 for values from (20) to (30)",
    )

    (note,) = list_snapshot_notes(capture.load_and_compare())

    assert_contains(note, "attached")
    capture.load_changes_and_compare("update orders set status = 'paid' where id = 21")


@pytest.mark.slow
@pytest.mark.parametrize(
    "transactions",
    [
        ["alter table orders detach partition orders_2"],
        ["drop table orders_2"],
        ["truncate orders_2"],
        [
            "alter table orders detach partition orders_2",
            "update orders_2 set status = 'detached'",
            "alter table orders attach partition orders_2 for values from (10) to (20)",
        ],
        [
            "create table orders_3 (like orders); insert into orders_3 values (21);"
            "alter table orders attach partition orders_3 for values from (20) to (30)"
        ],
    ],
    ids=["detach", "drop", "truncate", "reattach", "fill_and_attach"],
)
def test_unlogged_partition_changes_cause_a_snapshot(capture: Capture, transactions: list[str]) -> None:
    capture.load()
    capture.commit(*transactions)

    assert len(list_snapshot_notes(capture.load_and_compare())) == 1


@pytest.mark.slow
def test_a_partition_that_exists_only_between_two_runs_leaves_no_rows(capture: Capture) -> None:
    capture.load()
    capture.commit(
        "create table orders_3 partition of orders for values from (20) to (30)",
        "insert into orders values (21), (4)",
        "drop table orders_3",
    )

    capture.load()

    assert capture.fetch_ids() == [1, 2, 3, 4, 11, 12, 13]


@pytest.mark.slow
def test_new_empty_partitions_need_no_snapshot(capture: Capture) -> None:
    capture.load()

    capture.load_changes_and_compare(
        "create table orders_3 partition of orders for values from (20) to (40) partition by range (id)",
        "create table orders_3a partition of orders_3 for values from (20) to (30)",
        "insert into orders values (21), (22)",
        "delete from orders where id = 22",
    )

    assert capture.fetch_ids(where="id > 20") == [21]


@pytest.mark.slow
def test_deletes_false_keeps_the_rows_of_a_dropped_partition(capture: Capture) -> None:
    capture.entries["orders"] = {"deletes": False}
    capture.load()

    capture.load_changes("drop table orders_2", "insert into orders values (4)")

    assert capture.fetch_ids() == [1, 2, 3, 4, 11, 12, 13]


@pytest.mark.slow
def test_truncate_of_the_parent(capture: Capture) -> None:
    capture.load()
    capture.commit("truncate orders", "insert into orders values (14)")

    capture.load()

    assert capture.fetch_ids() == [14]


@pytest.mark.slow
def test_a_partition_with_full_replica_identity_keeps_unchanged_values(capture: Capture) -> None:
    capture.commit("alter table orders_2 replica identity full")
    capture.load()

    capture.load_changes_and_compare("update orders set status = 'paid'", "delete from orders where id in (1, 11)")

    assert capture.fetch_ids() == [2, 3, 12, 13]
