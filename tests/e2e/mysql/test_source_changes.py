"""A cursor load stays correct when the source table or its entry changes between runs."""

from datetime import datetime

import pytest

from e2e.mysql.orders_job import COLUMNS, MySqlOrdersJob, build_order, mark_slow_after
from harness.assertions import assert_contains

both_modes = pytest.mark.parametrize("mode", mark_slow_after(["merge", "append"]))


@both_modes
def test_a_table_swapped_by_rename_is_read_again(orders_job: MySqlOrdersJob, mode: str) -> None:
    orders_job.create(mode=mode, cursor="updated_at")
    orders_job.load()
    # `create_time` has a resolution of one second.
    orders_job.source.execute("""
        do sleep(1); create table rebuilt like orders; insert into rebuilt select id, 'rebuilt', updated_at from orders;
        rename table orders to retired, rebuilt to orders
    """)

    assert orders_job.load_and_compare()["rows"] == 10


@both_modes
def test_a_new_column_and_a_column_added_again_are_filled(orders_job: MySqlOrdersJob, mode: str) -> None:
    orders_job.create(mode=mode, cursor="updated_at")
    orders_job.load()
    orders_job.source.execute("alter table orders add region varchar(9) default 'south'")
    assert orders_job.load_and_compare()["rows"] == 10

    orders_job.source.execute(
        "alter table orders drop region; alter table orders add region varchar(9) default 'north'"
    )

    assert orders_job.load_and_compare()["rows"] == 10


@pytest.mark.slow
def test_an_exchanged_partition_is_loaded(orders_job: MySqlOrdersJob) -> None:
    orders_job.create(mode="merge", cursor="updated_at")
    orders_job.source.execute(f"""
        alter table orders partition by range (id) (
            partition live values less than (100), partition archived values less than maxvalue
        );
        create table standalone ({COLUMNS}); insert into standalone values (101, 'old', '2020-01-01');
        do sleep(1)
    """)
    orders_job.load()
    orders_job.source.execute("do sleep(1); alter table orders exchange partition archived with table standalone")

    assert orders_job.load_and_compare()["rows"] == 1


def test_another_name_for_the_table_creates_no_duplicates(orders_job: MySqlOrdersJob) -> None:
    orders_job.create(mode="append", cursor="updated_at")
    orders_job.load(**{"from": "orders"})
    orders_job.upsert(build_order(11))
    assert orders_job.load_and_compare()["rows"] == 1

    orders_job.upsert(build_order(12))
    orders_job.source.execute("rename table orders to purchases")

    assert orders_job.load(**{"from": orders_job.source.qualify_table("purchases")})["rows"] == 1
    assert orders_job.fetch_ids() == list(range(1, 13))


def test_a_query_in_place_of_the_table_creates_no_duplicates(orders_job: MySqlOrdersJob) -> None:
    orders_job.create(mode="append", cursor="updated_at")
    orders_job.load()
    orders_job.upsert(build_order(11))
    orders_job.keys |= {"from": None, "query": "select * from orders"}

    assert_contains(orders_job.load_expecting_error(), "--backfill")

    assert orders_job.load_and_compare("--backfill")["rows"] == 1


def test_a_changed_select_expression_needs_a_backfill(orders_job: MySqlOrdersJob) -> None:
    orders_job.create(mode="merge", key="id", cursor="updated_at")
    orders_job.load(select="id, upper(`status`) as `status`, updated_at")

    assert_contains(orders_job.load_expecting_error(), "--backfill")

    assert orders_job.load_and_compare("--backfill")["rows"] == 10


def test_a_row_that_moves_to_another_delete_insert_key_is_not_duplicated(orders_job: MySqlOrdersJob) -> None:
    orders_job.create(COLUMNS, [build_order(1), build_order(2), build_order(3, status="paid")])
    orders_job.keys |= {"mode": "delete_insert", "key": "status", "cursor": "updated_at"}
    orders_job.load()
    orders_job.upsert(build_order(1, on_day=4, status="paid"))

    orders_job.load_and_compare()

    assert orders_job.fetch_ids() == [1, 2, 3]


@both_modes
def test_null_cursors_and_late_commits_are_loaded_without_the_process_privilege(
    orders_job: MySqlOrdersJob, schema: str, mode: str
) -> None:
    orders_job.create(mode=mode, cursor="updated_at")
    orders_job.tailrace.connections["source"] = orders_job.source.create_user(schema).url
    with orders_job.source.connect(autocommit=False) as late_writer:
        late_writer.query("insert into orders values (11, 'late', '2024-01-09 23:01:00')")
        orders_job.load()
        late_writer.commit()
    orders_job.upsert((12, "new", None))

    assert orders_job.load_and_compare()["rows"] == 2
    assert orders_job.load_and_compare()["rows"] == 0


def test_a_zero_date_cursor_is_read_by_every_run(orders_job: MySqlOrdersJob) -> None:
    orders_job.create(mode="append", cursor="updated_at")
    orders_job.load()
    orders_job.upsert((11, "new", "0000-00-00"))

    for _ in range(2):
        orders_job.load()
        assert orders_job.fetch_ids() == list(range(1, 12))


def test_local_timestamps_in_the_target_require_target_time_zone(orders_job: MySqlOrdersJob) -> None:
    rows = [(hour, datetime(2024, 1, 1, hour)) for hour in range(10)]
    orders_job.create("id int primary key, at timestamp null", rows, mode="append", cursor="at", initial="target")
    orders_job.target.execute(
        "create table orders (id int, at timestamp); insert into orders values (0, '2024-01-01 03:00')"
    )

    assert_contains(orders_job.load_expecting_error("--adopt"), "+03:00", "target_time_zone")
    orders_job.load("--adopt", target_time_zone="Europe/Moscow")

    assert sorted(orders_job.fetch_target_rows().elements()) == [
        (hour, datetime(2024, 1, 1, hour + 3)) for hour in range(10)
    ]
    orders_job.call("verify", target_time_zone="Europe/Moscow").expect()
