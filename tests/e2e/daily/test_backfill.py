"""`--backfill` reads the whole source again and upserts it, and deletes no history."""

import pytest

from e2e.daily.orders import COLUMNS, Orders, build_insert, build_update, cursor_modes, format_day, slow_on_greenplum
from harness import Database
from harness.assertions import assert_contains
from harness.markers import on_postgres

CORRUPT_TARGET_SQL = "update orders set status = 'damaged' where id = 2; delete from orders where id = 3"
ORIGINAL_ROWS = [(id, "new") for id in range(1, 11)]


def read_statuses(orders: Orders) -> list[tuple[int, str]]:
    return orders.target.fetch_rows("select id, status from orders order by id, updated_at")


@cursor_modes
@pytest.mark.parametrize(
    "keys", [{}, pytest.param({"split_rows": 3, "split_by": "id"}, marks=pytest.mark.slow)], ids=["direct", "staged"]
)
def test_a_backfill_restores_rows_and_keeps_history(orders: Orders, mode: str, keys: dict[str, object]) -> None:
    orders.create(mode=mode, key="id", cursor="updated_at", audit_columns=["_run_id"])
    orders.load("--run-id", "first")
    orders.target.execute(CORRUPT_TARGET_SQL)
    orders.source.execute(f"delete from orders where id = 1; {build_insert(11)}")

    report = orders.load("--backfill", "--run-id", "backfill", **keys)

    assert read_statuses(orders) == [*ORIGINAL_ROWS, (11, "new")]
    expected_ids = [2, 3, 11]
    assert orders.target.fetch_column("select id from orders where _run_id = 'backfill' order by id") == expected_ids
    assert report["rows"] == len(expected_ids)
    assert orders.get_position() == format_day(11)
    assert orders.load()["rows"] == 0


@slow_on_greenplum
def test_a_backfill_keeps_older_row_versions_in_append_mode(orders: Orders) -> None:
    orders.create(mode="append", cursor="updated_at")
    orders.load()
    orders.source.execute(build_update(3, on_day=11))
    orders.load()
    orders.target.execute("update orders set status = 'damaged' where status = 'paid'")

    assert orders.load("--backfill")["rows"] == 1

    assert read_statuses(orders) == sorted([*ORIGINAL_ROWS, (3, "paid")])


@slow_on_greenplum
@pytest.mark.parametrize("cursor", ["day", None])
def test_a_backfill_without_a_key_adds_only_the_missing_copies(orders: Orders, cursor: str | None) -> None:
    rows = "values (1, date '2024-01-01'), (1, '2024-01-01'), (1, '2024-01-01'), (2, null), (3, '2024-01-02')"
    orders.create("id int, day date", rows, mode="append", cursor=cursor)
    orders.load()
    orders.target.execute("delete from orders where id = 1; insert into orders values (1, '2024-01-01')")

    assert orders.load_and_compare("--backfill")["rows"] == 2


@slow_on_greenplum
def test_a_backfill_starts_at_initial(orders: Orders) -> None:
    orders.create(mode="merge", cursor="updated_at", initial=format_day(8))
    orders.load()
    orders.target.execute("delete from orders where id = 8")

    assert orders.load("--backfill")["rows"] == 1

    assert orders.fetch_ids() == [8, 9, 10]


@slow_on_greenplum
def test_a_backfill_loads_missing_rows_below_the_adopted_maximum(orders: Orders) -> None:
    orders.create(mode="append", cursor="updated_at", initial="target")
    orders.create_target("id int, status text, updated_at timestamptz", f"values (8, 'new', '{format_day(8)}')")
    assert_contains(orders.load_expecting_error("--backfill"), "--adopt")
    assert orders.load("--adopt")["rows"] == 2

    assert orders.load_and_compare("--backfill")["rows"] == 7


@slow_on_greenplum
@pytest.mark.parametrize("keys", [{}, {"mode": "merge", "cursor": "id", "deletes": True}], ids=["replace", "deletes"])
def test_a_backfill_deletes_rows_with_replace_or_deletes(orders: Orders, keys: dict[str, object]) -> None:
    orders.create(**keys)
    orders.load()
    orders.target.execute(CORRUPT_TARGET_SQL)
    orders.source.execute("delete from orders where id = 1")

    orders.load_and_compare("--backfill")

    assert orders.fetch_ids() == list(range(2, 11))


@slow_on_greenplum
def test_a_backfill_keeps_the_targets_own_columns(orders: Orders) -> None:
    orders.create(mode="append", cursor="updated_at")
    orders.load()
    orders.target.execute(f"alter table orders add note text; update orders set note = 'kept'; {CORRUPT_TARGET_SQL}")

    orders.load_and_compare("--backfill")

    assert orders.target.fetch_column("select id from orders where note is null") == [3]


@slow_on_greenplum
def test_a_backfill_fills_a_dropped_target(orders: Orders) -> None:
    orders.create(mode="append", cursor="updated_at")
    orders.load()
    orders.target.execute("drop table orders")

    assert_contains(orders.load_expecting_error(), "dropped", "--backfill")

    assert orders.load_and_compare("--backfill")["rows"] == 10


@slow_on_greenplum
def test_a_backfill_resumes_loading_after_the_source_database_changes(orders: Orders, other_database: Database) -> None:
    orders.create(mode="append", cursor="updated_at")
    orders.load()
    orders.source = other_database.create_schema(orders.source.schema)
    orders.create()
    orders.source.execute(build_insert(11, on_day=1))
    orders.tailrace.connections["source"] = other_database.url

    assert_contains(orders.load_expecting_error(), "database", "--backfill")

    assert orders.load_and_compare("--backfill")["rows"] == 1
    assert orders.load_and_compare()["rows"] == 0


@slow_on_greenplum
def test_a_backfill_of_one_source_keeps_the_rows_of_another(orders: Orders) -> None:
    orders.create(mode="append", cursor="updated_at")
    orders.source.execute(
        f"create table branch ({COLUMNS}); insert into branch values (1, 'branch', '{format_day(1)}')"
    )
    branch = orders.build_job(**{"from": orders.source.qualify_table("branch")})
    job = {"tables": orders.build_job()["tables"] + branch["tables"]}
    orders.tailrace.run(job).expect()
    orders.target.execute("delete from orders where id = 3")

    orders.tailrace.run(job, "--backfill").expect()

    assert sorted(read_statuses(orders)) == [(1, "branch"), *ORIGINAL_ROWS]


@on_postgres
def test_plan_of_a_backfill_writes_nothing(orders: Orders) -> None:
    orders.create(mode="merge", cursor="updated_at")
    orders.load()
    orders.target.execute(CORRUPT_TARGET_SQL)
    corrupted_rows = read_statuses(orders)

    assert not orders.plan("--backfill", where="id > 0").get("expected_deleted_rows")

    assert (read_statuses(orders), orders.get_position()) == (corrupted_rows, format_day(10))


@on_postgres
def test_a_backfill_is_rejected_with_full_refresh_or_a_reused_run_id(orders: Orders) -> None:
    orders.create(mode="merge", cursor="updated_at")
    orders.load("--run-id", "nightly")

    assert_contains(orders.call("run", "--backfill", "--full-refresh").expect(2).stderr, "--backfill", "--full-refresh")
    reused = orders.call("run", "--backfill", "--run-id", "nightly")

    assert reused.code in (1, 2), reused
    assert_contains(reused.stderr, "nightly")
