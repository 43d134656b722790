"""`merge`, `delete_insert` and `deletes`."""

import pytest

from e2e.daily.orders import Orders, build_insert, build_update, format_day
from harness.assertions import assert_contains
from harness.markers import on_greenplum, on_postgres

direct_and_staged_splits = pytest.mark.parametrize("split_rows", [None, 1], ids=["direct", "staged"])
MOVE_TO_FEBRUARY = "update orders set status = 'paid', updated_at = '2024-02-10' where id = 3"
LINE_COLUMNS = "region text, number int, item text, version serial"


@direct_and_staged_splits
def test_merge_updates_and_inserts(orders: Orders, split_rows: int | None) -> None:
    orders.create(mode="merge", cursor="updated_at")
    orders.load()
    orders.source.execute(f"{build_update(3, on_day=11)}; {build_insert(12)}; {build_insert(13)}")
    report = orders.load_and_compare(split_rows=split_rows, split_by="id")
    assert (report["rows"], report["deleted"]) == (3, 0)
    assert orders.target.list_tables() == ["orders"]


@on_greenplum
@pytest.mark.parametrize(
    "layout",
    [
        {"distributed_by": "id"},
        {"distributed_by": "status"},
        {"distributed_by": "random", "storage": "row"},
        {"distributed_by": "replicated"},
        {"storage": "column", "load_path": "segments"},
    ],
    ids=["by_key", "by_changing_column", "random_row", "replicated", "column_through_segments"],
)
def test_merge_into_each_layout(orders: Orders, layout: dict[str, str]) -> None:
    orders.create(mode="merge", cursor="updated_at", **layout)
    orders.load()
    orders.source.execute(f"{build_update(3, on_day=11)}; {build_insert(12)}")
    orders.load_and_compare()
    # Preserving a target-only column requires different statements.
    orders.target.execute("alter table orders add column note text default 'none'; update orders set note = 'kept'")
    orders.source.execute(f"{build_update(3, on_day=13, status='sent')}; {build_insert(14)}")
    orders.load_and_compare()
    assert orders.target.fetch_column("select note from orders where id in (3, 14) order by id") == ["kept", "none"]


@direct_and_staged_splits
def test_merge_keeps_the_newest_row_of_each_key(orders: Orders, split_rows: int | None) -> None:
    rows = "values (1, 'second', 2), (1, 'third', 3), (1, 'first', 1), (2, 'only', 1)"
    orders.create("id int, status text, version int", rows, mode="merge", key="id", cursor="version")
    orders.keys |= {"distributed_by": "id", "split_rows": split_rows, "split_by": "version"}
    status_query = "select status from orders order by id"
    orders.load()
    assert orders.target.fetch_column(status_query) == ["third", "only"]
    orders.source.execute("insert into orders values (2, 'last', 6), (2, 'earlier', 5), (1, 'late and older', 2)")
    orders.load()
    assert orders.target.fetch_column(status_query) == ["third", "last"]


def test_version_by_takes_precedence_over_the_cursor(orders: Orders) -> None:
    orders.create("id int, revision int, arrival serial", "values (1, 5), (1, 4), (2, 1), (3, null)")
    orders.keys |= {"mode": "merge", "key": "id", "cursor": "arrival", "version_by": "revision"}
    orders.load()
    orders.source.execute("insert into orders values (1, 3), (2, 2), (2, null), (3, 1)")
    orders.load()
    assert orders.target.fetch_rows("select id, revision from orders order by id") == [(1, 5), (2, 2), (3, 1)]


def test_merge_fails_on_duplicate_keys_without_a_version(orders: Orders) -> None:
    orders.create("id int, status text", "values (1, 'a'), (7, 'b'), (7, 'c')", mode="merge")
    assert_contains(orders.load_expecting_error(), "`key`")
    assert_contains(orders.load_expecting_error(key="id"), "id=7", "version_by")


def test_merge_without_a_cursor_keeps_rows_deleted_from_the_source(orders: Orders) -> None:
    orders.create(mode="merge")
    orders.load()
    orders.source.execute("delete from orders where id > 1; update orders set status = 'paid'")
    orders.load()
    assert orders.target.fetch_column("select status from orders order by id") == ["paid"] + ["new"] * 9


def test_merge_where_every_column_is_in_the_key(orders: Orders) -> None:
    orders.create("a int, b int, primary key (a, b)", "values (1, 1), (1, 2)", mode="merge")
    orders.load()
    orders.source.execute("insert into orders values (2, 1)")
    orders.load_and_compare()


@pytest.mark.parametrize("keys", [{"mode": "merge"}, {"mode": "merge", "deletes": True}, {"mode": "delete_insert"}])
def test_composite_keys_match_null_to_null(orders: Orders, keys: dict[str, object]) -> None:
    rows = "values ('юг', 1), ('юг', 2), ('юг', null), (null, 1), (null, null), ('', 1), ('', null)"
    orders.create(LINE_COLUMNS, rows, key=["region", "number"], cursor="version", **keys)
    orders.load()
    orders.source.execute("""
        update orders set item = 'changed', version = default where region is null or (region, number) = ('юг', 2);
        insert into orders values (null, 2)
    """)
    orders.load_and_compare()


@direct_and_staged_splits
def test_delete_insert_replaces_all_rows_of_a_changed_key(orders: Orders, split_rows: int | None) -> None:
    rows = "values ('a', 1, 'kept'), ('a', 1, 'edited'), ('a', 1, 'removed'), ('a', 2, 'other'), ('b', 1, 'other')"
    orders.create(LINE_COLUMNS, rows, mode="delete_insert", key=["region", "number"], cursor="version")
    orders.load()
    orders.source.execute("""
        delete from orders where item = 'removed';
        update orders set item = 'new', version = default where item = 'edited';
        insert into orders values ('c', 1, 'first')
    """)
    report = orders.load_and_compare(split_rows=split_rows, split_by="version")
    assert (report["rows"], report["deleted"]) == (3, 3)


def test_delete_insert_keeps_keys_absent_from_the_input(orders: Orders) -> None:
    orders.create(LINE_COLUMNS, "values ('a', 1), ('a', 2), ('b', 1)", mode="delete_insert", key="region")
    orders.load()
    orders.source.execute("delete from orders; insert into orders values ('a', 3)")
    orders.load()
    assert orders.target.fetch_rows("select region, number from orders order by 1") == [("a", 3), ("b", 1)]


@pytest.mark.parametrize("mode", ["merge", "delete_insert"])
def test_a_row_moves_between_the_targets_partitions(orders: Orders, mode: str) -> None:
    orders.create(mode=mode, key="id", cursor="updated_at")
    orders.create_partitioned_target()
    orders.load()
    orders.source.execute(f"{MOVE_TO_FEBRUARY}; {build_update(4, on_day=11)}")
    orders.load_and_compare()
    assert orders.target.fetch_column("select id from orders_1_prt_february") == [3]


def test_merge_keeps_a_partitioned_targets_own_column(orders: Orders) -> None:
    orders.create(mode="merge", cursor="updated_at")
    orders.create_partitioned_target(", note text default 'none'")
    orders.load()
    orders.target.execute("update orders set note = 'kept'")
    orders.source.execute(f"{MOVE_TO_FEBRUARY}; {build_update(4, on_day=11)}")
    orders.load_and_compare()
    assert orders.target.fetch_column("select distinct note from orders") == ["kept"]


@on_greenplum
def test_merge_into_partitions_that_the_job_declares(orders: Orders) -> None:
    partitions = "list (status) (partition fresh values ('new'), default partition other)"
    orders.create(mode="merge", cursor="updated_at", partition_by=partitions)
    orders.load()
    orders.source.execute(build_update(3, on_day=11))
    orders.load_and_compare()
    assert orders.target.fetch_column("select id from orders_1_prt_other") == [3]


@on_postgres
def test_merge_keeps_rows_that_reference_the_target(orders: Orders) -> None:
    orders.create(mode="merge", cursor="updated_at")
    orders.create_target("id int primary key, status text, updated_at timestamptz")
    orders.load()
    orders.target.execute(
        "create table notes (id int references orders on delete cascade); insert into notes values (3)"
    )
    orders.source.execute(build_update(3, on_day=11))
    orders.load_and_compare()
    assert orders.target.count_rows("notes") == 1


@direct_and_staged_splits
@pytest.mark.parametrize("cursor", ["updated_at", None])
def test_deletes_are_propagated(orders: Orders, cursor: str | None, split_rows: int | None) -> None:
    orders.create(mode="merge", cursor=cursor, deletes=True)
    orders.load()
    orders.source.execute(f"delete from orders where id in (2, 10); {build_update(3, on_day=9)}")
    report = orders.load_and_compare(split_rows=split_rows and 4, split_by="id")
    assert (report["rows"], report["deleted"]) == (1 if cursor else 8, 2)


def test_deletes_of_every_row_are_subject_to_max_shrink(orders: Orders) -> None:
    orders.create(mode="merge", cursor="updated_at", deletes=True)
    orders.load()
    orders.source.execute("delete from orders")
    assert_contains(orders.load_expecting_error(max_shrink="50%"), "max_shrink")
    assert orders.load_and_compare()["deleted"] == 10


def test_deletes_with_a_select_list(orders: Orders) -> None:
    orders.create(mode="merge", key="id", cursor="updated_at", deletes=True, select="id, upper(status) as status")
    orders.load()
    orders.source.execute(f"delete from orders where id > 2; {build_update(2, on_day=11)}")
    orders.load()
    assert orders.target.fetch_rows("select * from orders order by id") == [(1, "NEW"), (2, "PAID")]


def test_deletes_exclude_rows_older_than_initial(orders: Orders) -> None:
    orders.create(mode="merge", cursor="updated_at", deletes=True)
    orders.create_target(
        "id int, status text, updated_at timestamptz", f"values (1, 'new', '{format_day(1)}'), (99, '', null)"
    )
    orders.load("--adopt", initial=format_day(9))
    assert orders.fetch_ids() == [1, 9, 10]
