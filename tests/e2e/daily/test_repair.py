"""`verify --repair` writes only the rows that differ."""

import pytest

from e2e.daily.orders import Orders, build_insert, build_update, format_day, slow_on_greenplum
from harness.assertions import assert_contains
from harness.markers import on_postgres

CORRUPT_TARGET_SQL = """
    update orders set status = 'damaged' where id = 7; delete from orders where id = 1234;
    insert into orders (id, status) values (9000, 'extra')
"""
WRITTEN_IDS_QUERY = "select id from orders where _run_id <> 'first' order by id"


@pytest.mark.parametrize(
    ("keys", "deleted_count"),
    # `replace` also counts the changed row, which it deletes and inserts.
    [
        pytest.param({}, 2, id="replace"),
        pytest.param({"mode": "merge", "cursor": "id"}, 0, id="merge"),
        pytest.param({"mode": "append", "cursor": "id"}, 0, id="append", marks=pytest.mark.slow),
        pytest.param({"mode": "append"}, 0, id="append_without_cursor", marks=pytest.mark.slow),
        pytest.param({"mode": "merge", "cursor": "id", "deletes": True}, 1, id="deletes", marks=pytest.mark.slow),
        pytest.param({"mode": "merge"}, 0, id="merge_without_cursor", marks=pytest.mark.slow),
        pytest.param({"select": "id, lower(status) as status", "key": "id"}, 2, id="select", marks=pytest.mark.slow),
        pytest.param({"replace_by": "truncate"}, 2, id="truncate", marks=pytest.mark.slow),
        pytest.param({"split_rows": 500, "split_by": "id"}, 2, id="staged", marks=pytest.mark.slow),
    ],
)
def test_only_the_rows_that_differ_are_written(orders: Orders, keys: dict[str, object], deleted_count: int) -> None:
    orders.create("id int primary key, status text", "select generate_series(1, 2000), 'new'", **keys)
    orders.keys["audit_columns"] = ["_run_id"]
    orders.load("--run-id", "first")
    orders.target.execute(CORRUPT_TARGET_SQL)

    report = orders.repair()

    assert (report["rows"], report["deleted"]) == (2, deleted_count)
    assert orders.target.fetch_column(WRITTEN_IDS_QUERY) == [7, 1234]
    extra_rows = [] if deleted_count else [(9000, "extra")]
    expected = [(id, "new") for id in range(1, 2001)] + extra_rows
    assert orders.target.fetch_rows("select id, status from orders order by id") == expected


@slow_on_greenplum
def test_an_equal_table_is_not_modified(orders: Orders) -> None:
    orders.create(audit_columns=["_run_id"])
    orders.load("--run-id", "first")

    report = orders.repair()

    assert (report["state"], report["rows"], report["deleted"]) == ("succeeded", 0, 0)
    assert orders.target.fetch_column(WRITTEN_IDS_QUERY) == []


@slow_on_greenplum
@pytest.mark.parametrize("mode", ["append", "merge"])
def test_the_position_is_unchanged_and_the_next_run_adds_no_duplicates(orders: Orders, mode: str) -> None:
    orders.create(mode=mode, cursor="updated_at")
    orders.load()
    orders.source.execute(build_insert(11))

    assert orders.repair()["rows"] == 1

    assert orders.get_position() == format_day(10)
    orders.source.execute(build_insert(12))
    orders.load_and_compare()


@slow_on_greenplum
def test_older_row_versions_are_kept_in_append_mode(orders: Orders) -> None:
    orders.create(mode="append", cursor="updated_at")
    orders.load()
    orders.source.execute(build_update(3, on_day=11))
    orders.load()
    orders.target.execute("update orders set status = 'damaged' where status = 'paid'")

    assert orders.repair()["rows"] == 1

    assert orders.target.fetch_column("select status from orders where id = 3 order by updated_at") == ["new", "paid"]


@slow_on_greenplum
def test_delete_insert_deletes_extra_rows_only_for_keys_in_the_source(orders: Orders) -> None:
    rows = "values (1, 'north'), (2, 'north'), (3, 'south')"
    orders.create("id int primary key, region text", rows, mode="delete_insert", key="region", cursor="id")
    orders.load()
    orders.target.execute("delete from orders where id = 1; insert into orders values (8, 'north'), (9, 'closed')")

    orders.repair()

    assert orders.fetch_ids() == [1, 2, 3, 9]


@slow_on_greenplum
@pytest.mark.parametrize(
    ("constraint", "mode"), [("primary key", "replace"), ("", "replace"), ("primary key", "merge")]
)
def test_duplicate_rows_are_removed(orders: Orders, constraint: str, mode: str) -> None:
    orders.create(f"id int {constraint}, status text, updated_at timestamptz", mode=mode)
    orders.load()
    orders.target.execute("insert into orders select * from orders where id = 3; delete from orders where id = 4")

    orders.repair()

    orders.assert_equal()


@slow_on_greenplum
def test_rows_outside_replace_where_are_kept(orders: Orders) -> None:
    orders.create()
    orders.load()
    orders.target.execute("update orders set status = 'damaged' where id in (1, 8); insert into orders values (20)")

    report = orders.repair(mode="replace", where="id > 6", replace_where="id > 6")

    assert (report["rows"], report["deleted"]) == (1, 2)
    assert orders.fetch_ids() == list(range(1, 11))
    assert orders.target.fetch_column("select id from orders where status = 'damaged'") == [1]


@slow_on_greenplum
def test_many_rows_under_a_composite_text_key_with_nulls(orders: Orders) -> None:
    rows = "select (array['a', 'B', 'я', null])[n % 4 + 1] || n / 8, n, 'new' from generate_series(1, 3000) n"
    orders.create('code text collate "und-x-icu", line int, status text', rows, key=["code", "line"])
    orders.load()
    orders.target.execute("update orders set status = 'damaged' where line % 75 = 0")

    assert orders.repair()["rows"] == 40

    orders.assert_equal()


@on_postgres
def test_max_shrink_bounds_a_repair(orders: Orders) -> None:
    orders.create(max_shrink="10%")
    orders.load()
    orders.source.execute("delete from orders where id > 5")

    assert_contains(orders.call("verify", "--repair", "--json").expect(1).table["error"], "max_shrink")

    assert orders.fetch_ids() == list(range(1, 11))


@on_postgres
def test_a_table_of_another_loader_is_not_repaired(orders: Orders) -> None:
    orders.create()
    orders.create_target("id int, status text, updated_at timestamptz", "values (99, 'spark', null)")

    assert_contains(orders.call("verify", "--repair", "--json").expect(1).table["error"], "--adopt")

    assert orders.fetch_ids() == [99]
