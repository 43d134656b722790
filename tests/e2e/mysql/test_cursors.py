"""Incremental loads: which rows are re-read, and which guarantees the report states."""

from datetime import date, datetime, timedelta

import pytest

from e2e.mysql.orders_job import COLUMNS, MySqlOrdersJob, build_order, mark_slow_after, on_both_targets
from harness import MySqlServer
from harness.assertions import assert_contains
from harness.ports import HOST, allocate_port

both_modes = pytest.mark.parametrize("mode", mark_slow_after(["append", "merge"]))


def get_lookback_notes(report: dict[str, list[str]]) -> str:
    return " ".join(note for note in report["notes"] if "lookback" in note)


@on_both_targets
@both_modes
def test_only_new_rows_are_loaded_and_ties_are_not_missed(orders_job: MySqlOrdersJob, mode: str) -> None:
    orders_job.create(mode=mode, cursor="updated_at")
    assert orders_job.load_and_compare()["rows"] == 10
    orders_job.upsert(build_order(11, on_day=10), build_order(12))

    assert orders_job.load_and_compare()["rows"] == 2

    assert orders_job.load_and_compare()["rows"] == 0
    assert_contains(orders_job.call("state show").expect().table["detail"]["position"], "2024-01-12")


@pytest.mark.parametrize(
    ("type_name", "first", "step"),
    mark_slow_after(
        [
            ("bigint unsigned", 2**64 - 9, 1),
            ("decimal(30,0)", 10**29, 1),
            ("date", date(2024, 1, 1), timedelta(days=1)),
            ("datetime(6)", datetime(2024, 1, 1), timedelta(microseconds=1)),
            ("timestamp(6) null", datetime(2024, 1, 1), timedelta(microseconds=1)),
        ]
    ),
)
def test_each_type_of_cursor_keeps_all_its_digits(orders_job: MySqlOrdersJob, type_name: str, first, step) -> None:
    orders_job.create(
        f"id int primary key, at {type_name}", [(n, first + n * step) for n in range(5)], mode="merge", cursor="at"
    )
    orders_job.load()
    orders_job.upsert((5, first + 5 * step))

    assert orders_job.load()["rows"] == 1

    assert orders_job.fetch_ids() == list(range(6))


def test_rows_with_a_null_or_zero_cursor_are_loaded_once(orders_job: MySqlOrdersJob) -> None:
    orders_job.create(mode="append", cursor="updated_at")
    orders_job.upsert((11, "new", None), (12, "new", "0000-00-00"))

    assert_contains(" ".join(orders_job.load()["notes"]), "NULL")
    orders_job.load()

    assert orders_job.fetch_ids() == list(range(1, 13))


@pytest.mark.slow
def test_an_empty_table_and_one_of_zero_dates_set_no_position(orders_job: MySqlOrdersJob) -> None:
    orders_job.create(COLUMNS, [], mode="merge", cursor="updated_at")
    orders_job.load()
    orders_job.upsert((1, "new", "0000-00-00"))
    orders_job.load()
    orders_job.upsert(build_order(2))

    orders_job.load()

    assert orders_job.fetch_ids() == [1, 2]


def test_a_time_in_the_future_does_not_move_the_position_past_the_clock(orders_job: MySqlOrdersJob) -> None:
    orders_job.create(mode="merge", cursor="updated_at")
    orders_job.upsert((11, "new", datetime(2200, 1, 1)))
    orders_job.load_and_compare()
    orders_job.source.execute("insert into orders values (12, 'new', now(6))")

    orders_job.load_and_compare()


@both_modes
def test_a_back_dated_row_is_found_within_lookback(orders_job: MySqlOrdersJob, mode: str) -> None:
    orders_job.create(mode=mode, cursor="updated_at", lookback="49h")
    orders_job.load_and_compare()
    orders_job.upsert(build_order(11, on_day=8), build_order(12, on_day=7))

    orders_job.load()

    assert orders_job.fetch_ids() == list(range(1, 12))


def test_lookback_below_zero_on_an_unsigned_cursor(orders_job: MySqlOrdersJob) -> None:
    orders_job.create("id bigint unsigned primary key", [(5,)], mode="append", cursor="id", lookback=100)
    orders_job.load_and_compare()
    orders_job.upsert((1,))

    orders_job.load_and_compare()


@on_both_targets
def test_deletes(orders_job: MySqlOrdersJob) -> None:
    orders_job.create(mode="merge", cursor="updated_at", deletes=True)
    orders_job.load_and_compare()
    orders_job.source.execute("delete from orders where id in (3, 10)")
    orders_job.upsert(build_order(4, on_day=11, status="paid"))

    assert orders_job.load_and_compare()["deleted"] == 2


def test_initial_and_state_set(orders_job: MySqlOrdersJob) -> None:
    orders_job.create(mode="append", cursor="updated_at", initial="2024-01-08")
    orders_job.load()
    assert orders_job.fetch_ids() == [8, 9, 10]

    orders_job.call("state set", "--table", orders_job.name, "2024-01-06 03:00:00+03", initial=None).expect()
    orders_job.load(initial=None)

    assert orders_job.fetch_ids() == [6, 7, 8, 9, 10]


@pytest.mark.parametrize("type_name", ["datetime(6)", "timestamp(6) null"])
@pytest.mark.slow
def test_a_cursor_starts_from_the_targets_maximum(orders_job: MySqlOrdersJob, type_name: str) -> None:
    orders_job.create(COLUMNS.replace("datetime(6)", type_name), mode="append", cursor="updated_at", initial="target")
    orders_job.target.execute(f"""
        create table orders (id int, status text, updated_at {"timestamptz" if "stamp" in type_name else "timestamp"});
        insert into orders values (8, 'new', '2024-01-08 00:00+00')
    """)

    orders_job.load("--adopt")

    assert orders_job.fetch_ids() == [8, 9, 10]


@pytest.mark.slow
def test_a_restored_backup_is_read_again(orders_job: MySqlOrdersJob) -> None:
    orders_job.create(mode="merge", cursor="updated_at")
    orders_job.load_and_compare()
    orders_job.source.execute("delete from orders where id > 5")
    orders_job.upsert(build_order(2, status="restored"))

    assert orders_job.load()["rows"] == 1

    assert orders_job.fetch_ids() == list(range(1, 11))
    assert build_order(2, status="restored") in orders_job.fetch_target_rows()


def test_a_cursor_on_a_query_and_in_splits(orders_job: MySqlOrdersJob) -> None:
    keys = {"from": None, "query": "select * from orders", "key": "id", "split_by": "id", "split_rows": 3}
    orders_job.create(mode="merge", cursor="updated_at", **keys)
    orders_job.load_and_compare()
    orders_job.upsert(*(build_order(number, on_day=20, status="paid") for number in range(5, 15)))

    orders_job.load_and_compare()


def test_the_report_notes_a_missing_process_privilege(orders_job: MySqlOrdersJob, schema: str) -> None:
    orders_job.create(mode="merge", cursor="updated_at")
    orders_job.tailrace.connections["source"] = orders_job.source.create_user(schema).url

    assert_contains(get_lookback_notes(orders_job.load_and_compare()), "PROCESS")

    orders_job.source.execute(f"grant process on *.* to {schema}")
    assert "PROCESS" not in get_lookback_notes(orders_job.load_and_compare())


def test_the_report_detects_a_writable_replica(orders_job: MySqlOrdersJob, server: MySqlServer) -> None:
    orders_job.create(mode="merge", cursor="updated_at")
    if server.is_mariadb:
        server.admin.execute(f"change master to master_host = '{HOST}', master_port = {allocate_port()}")
    else:
        server.admin.execute(f"change replication source to source_host = '{HOST}', source_port = {allocate_port()}")
    server.admin.execute("start replica sql_thread")
    try:
        assert_contains(get_lookback_notes(orders_job.load_and_compare()), "commits late", "replica")
    finally:
        server.admin.execute("stop replica; reset replica all")
