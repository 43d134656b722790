"""Saved positions: `state`, `--full-refresh`, `max_shrink`, and the changes that invalidate a position."""

import pytest

from e2e.daily.orders import COLUMNS, TEN_ROWS, Orders, both_modes, build_insert, format_day
from harness import Database, Result
from harness.assertions import assert_contains
from harness.markers import on_postgres


def import_positions(orders: Orders, text: str) -> Result:
    file = orders.tailrace.directory / "positions.yaml"
    file.write_text(text)
    return orders.call("state import", str(file))


def test_state_show_reports_the_current_position(orders: Orders) -> None:
    orders.create(mode="append", cursor="updated_at")
    assert orders.call("state show", "--json").expect().table["detail"] == {"cursor": "updated_at", "position": None}
    assert not orders.target.has_table("tailrace.ledger")
    orders.load()
    assert orders.get_position() == format_day(10)
    assert_contains(orders.call("state show").expect().stdout, orders.name, "updated_at", format_day(10))


@both_modes
def test_state_set_advances_and_rewinds_without_duplicates(orders: Orders, mode: str) -> None:
    orders.create(mode=mode, cursor="id")
    orders.set_position("8")
    assert orders.get_position() == "8"
    orders.load()
    assert orders.fetch_ids() == [8, 9, 10]
    orders.set_position("6")
    orders.load()
    assert orders.fetch_ids() == [6, 7, 8, 9, 10]
    orders.set_position("--forget")
    assert orders.get_position() is None
    orders.load_and_compare()


@on_postgres
def test_state_set_rejects_invalid_arguments(orders: Orders) -> None:
    orders.create(mode="append", cursor="id")
    orders.load()
    for result, fragment in [
        (orders.call("state set", "--table", orders.name, "soon"), "soon"),
        (orders.call("state set", "--table", "no_such_table", "5"), "no_such_table"),
        (orders.call("state set", "--table", orders.name, "5", cursor=None), "cursor"),
        (orders.call("state set", "--table", orders.name), "VALUE"),
    ]:
        assert result.code in (1, 2), result
        assert_contains(result.stdout + result.stderr, fragment)
    assert orders.get_position() == "10"


def test_state_import_sets_the_tables_that_it_names(orders: Orders) -> None:
    orders.create()
    orders.source.execute("create table big as select 9007199254740990 + id as id from orders")
    orders.source.execute("create table rest as select id from orders")
    tables = [{"from": orders.name, "cursor": "updated_at"}, {"from": orders.source.qualify_table("*"), "cursor": "id"}]
    job = orders.tailrace.write_job_file({"defaults": {"mode": "append"}, "tables": tables})
    file = orders.tailrace.directory / "positions.yaml"
    file.write_text(f"# exported from the old loader\n{orders.name}: {format_day(9)}\nbig: 9007199254740997\n")
    orders.tailrace.call("state", "import", job, file).expect()
    orders.tailrace.run(job).expect()
    assert [orders.target.count_rows(table) for table in ("orders", "big", "rest")] == [2, 4, 10]


@on_postgres
@pytest.mark.parametrize("text", ["orders: 5\nodrers: 6\n", "- 5\n", "orders: [5]\n"], ids=["typo", "list", "nested"])
def test_an_invalid_import_sets_no_position(orders: Orders, text: str) -> None:
    orders.create(mode="append", cursor="id")
    import_positions(orders, text).expect(2)
    assert orders.get_position() is None


@on_postgres
def test_state_import_reads_json(orders: Orders) -> None:
    orders.create(mode="append", cursor="id")
    import_positions(orders, f'{{"{orders.name}": 7}}').expect()
    assert orders.get_position() == "7"


@on_postgres
def test_a_position_persists_after_renaming_the_job_and_connection(orders: Orders) -> None:
    orders.create(mode="merge", cursor="id")
    orders.load()
    orders.source.execute(build_insert(11))
    orders.tailrace.connections["shop"] = orders.source.url
    assert orders.tailrace.run(orders.build_job() | {"name": "renamed", "source": "shop"}).expect().table["rows"] == 1


def test_two_sources_keep_their_own_positions_in_one_target(orders: Orders, other_database: Database) -> None:
    orders.create(mode="append", cursor="id")
    branch = other_database.create_schema(orders.source.schema)
    branch.execute(f"create table orders ({COLUMNS}); {build_insert(1)}")
    orders.tailrace.connections["branch"] = branch.url
    job = {"tables": orders.build_job()["tables"] + orders.build_job(source="branch")["tables"]}
    orders.tailrace.run(job).expect()
    branch.execute(build_insert(2, on_day=20))
    orders.tailrace.run(job).expect()
    assert orders.fetch_ids() == [1, 1, 2, *range(2, 11)]
    orders.tailrace.run(job, "--full-refresh").expect()
    assert orders.fetch_ids() == [1, 1, 2, *range(2, 11)]


@pytest.mark.parametrize("mode", ["append", "merge", "delete_insert"])
def test_full_refresh_reloads_and_then_resumes_incrementally(orders: Orders, mode: str) -> None:
    orders.create(mode=mode, key="id", cursor="updated_at")
    orders.load()
    orders.source.execute("delete from orders where id in (1, 10)")
    orders.target.execute("update orders set status = 'damaged'; create view report as select * from orders")
    assert orders.load_and_compare("--full-refresh")["rows"] == 8
    orders.source.execute(build_insert(11))
    assert orders.load_and_compare()["rows"] == 1
    assert orders.target.count_rows("report") == 9


@pytest.mark.parametrize("keys", [{}, {"replace_by": "truncate"}, {"mode": "merge", "cursor": "id"}])
def test_a_load_that_exceeds_max_shrink_fails(orders: Orders, keys: dict[str, str]) -> None:
    orders.create(**keys)
    orders.load()
    orders.source.execute("delete from orders where id <= 3")
    assert_contains(orders.load_expecting_error("--full-refresh", max_shrink="29%"), "max_shrink", "10", "7")
    orders.load_and_compare("--full-refresh", max_shrink=0.3)


@on_postgres
@pytest.mark.parametrize(("change", "fragment"), [({"cursor": "id"}, "`cursor`"), ({"where": "id > 0"}, "`where`")])
def test_a_changed_cursor_or_filter_stops_the_load(orders: Orders, change: dict[str, str], fragment: str) -> None:
    orders.create(mode="append", cursor="updated_at")
    orders.load()
    orders.source.execute(build_insert(11))
    orders.keys |= change
    assert_contains(orders.load_expecting_error(), fragment, "--backfill")
    orders.load_and_compare("--full-refresh")
    assert orders.load_and_compare()["rows"] == 0


@on_postgres
def test_a_changed_source_database_stops_the_load(orders: Orders, other_database: Database) -> None:
    orders.create(mode="append", cursor="id")
    orders.load()
    orders.source = other_database.create_schema(orders.source.schema)
    orders.create()
    orders.source.execute(build_insert(11))
    orders.tailrace.connections["source"] = other_database.url
    assert_contains(orders.load_expecting_error(), "database", "--backfill")
    orders.set_position("10")
    assert orders.load_and_compare()["rows"] == 1


def test_a_restored_source_is_read_again(orders: Orders) -> None:
    orders.create(mode="merge", cursor="id")
    orders.load()
    orders.source.execute(f"drop table orders; create table orders ({COLUMNS}); insert into orders {TEN_ROWS} limit 6")
    assert orders.load()["rows"] == 0
    assert (orders.fetch_ids(), orders.get_position()) == (list(range(1, 11)), "6")
    orders.source.execute(f"insert into orders values (7, 'after the restore', '{format_day(7)}')")
    assert orders.load()["rows"] == 1
    assert orders.target.fetch_column("select status from orders where id = 7") == ["after the restore"]


@pytest.mark.parametrize("is_recreated", [False, True])
def test_a_dropped_target_stops_the_load(orders: Orders, is_recreated: bool) -> None:
    orders.create(mode="append", cursor="id")
    orders.load()
    orders.target.execute("drop table orders")
    if is_recreated:
        orders.create_target(COLUMNS, greenplum="")
    assert_contains(orders.load_expecting_error(), "dropped", "--backfill", "--full-refresh")
    orders.load_and_compare("--full-refresh")
    assert orders.load_and_compare()["rows"] == 0


def test_a_target_rebuilt_with_its_rows_resumes_after_adopt(orders: Orders) -> None:
    orders.create(mode="append", cursor="id")
    orders.load()
    orders.target.execute("create table t as select * from orders; drop table orders; alter table t rename to orders")
    orders.source.execute(build_insert(11))
    assert_contains(orders.load_expecting_error(), "--adopt")
    assert orders.load_and_compare("--adopt")["rows"] == 1
    assert orders.load_and_compare()["rows"] == 0
