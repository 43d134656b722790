"""Sources with no `xmin` scan: NULL cursors are always read, and a default window covers late rows."""

import pytest

from e2e.daily.orders import Orders, both_modes, build_insert, cursor_modes, format_day, slow_on_greenplum


def create_view(orders: Orders, **keys: object) -> None:
    orders.create(**{"key": "id", "cursor": "updated_at", "from": orders.source.qualify_table("orders_view"), **keys})
    orders.source.execute("create view orders_view as select * from orders")


def build_insert_before_position(order: int, interval: str) -> str:
    return f"insert into orders values ({order}, 'late', timestamptz '{format_day(10)}' - interval '{interval}')"


@cursor_modes
def test_null_cursors_and_late_rows_of_a_view_are_loaded_once(orders: Orders, mode: str) -> None:
    create_view(orders, mode=mode)
    orders.load()
    orders.source.execute(f"insert into orders values (11, 'new', null); {build_insert_before_position(12, '59 min')}")

    orders.load_and_compare()
    orders.load_and_compare()

    assert orders.fetch_ids() == list(range(1, 13))


@both_modes
@slow_on_greenplum
def test_rows_that_are_read_again_unchanged_are_not_written(orders: Orders, mode: str) -> None:
    create_view(orders, mode=mode, audit_columns=["_run_id"])
    orders.source.execute(f"insert into orders values (11, 'new', null); {build_insert_before_position(12, '1 min')}")
    orders.load("--run-id", "first")

    assert orders.load_and_compare()["rows"] == 0

    assert orders.target.fetch_column("select distinct _run_id from orders") == ["first"]


@slow_on_greenplum
def test_merge_follows_an_update_of_a_row_with_a_null_cursor(orders: Orders) -> None:
    create_view(orders, mode="merge")
    orders.source.execute("insert into orders values (11, 'new', null)")
    orders.load()
    orders.source.execute("update orders set status = 'paid' where id = 11")

    assert orders.load_and_compare()["rows"] == 1


@slow_on_greenplum
def test_identical_rows_with_a_null_cursor_are_counted(orders: Orders) -> None:
    create_view(orders, mode="append", key=None)
    orders.source.execute(
        "alter table orders drop constraint orders_pkey; insert into orders values (11, 'twin', null)"
    )
    orders.load()
    orders.source.execute("insert into orders values (11, 'twin', null)")

    assert orders.load_and_compare()["rows"] == 1
    assert orders.load_and_compare()["rows"] == 0


@slow_on_greenplum
def test_a_row_that_commits_late_behind_a_view_is_loaded(orders: Orders) -> None:
    create_view(orders, mode="append")
    with orders.source.connect(autocommit=False) as late_writer:
        late_writer.execute(build_insert(11))
        orders.source.execute(build_insert(12))
        orders.load_and_compare()

    assert orders.load_and_compare()["rows"] == 1


@slow_on_greenplum
def test_the_default_window_of_a_numeric_cursor_is_10000(orders: Orders) -> None:
    create_view(orders, mode="append", cursor="id")
    orders.source.execute(build_insert(50_000, on_day=1))
    orders.load()
    orders.source.execute(f"{build_insert(40_000, on_day=1)}; {build_insert(39_999, on_day=1)}")

    orders.load()

    assert orders.fetch_ids() == [*range(1, 11), 40_000, 50_000]


@slow_on_greenplum
@pytest.mark.parametrize("cursor", ["updated_at", "id"])
def test_lookback_0_disables_the_window_and_still_reads_null_cursors(orders: Orders, cursor: str) -> None:
    create_view(orders, mode="append", cursor=cursor, lookback=0)
    orders.source.execute("alter table orders drop constraint orders_pkey, alter id drop not null")
    orders.load()
    orders.source.execute(
        f"{build_insert_before_position(0, '1 min')}; insert into orders values (null, 'unset', null)"
    )

    orders.load()

    assert orders.target.fetch_column("select status from orders where status <> 'new'") == ["unset"]


@slow_on_greenplum
def test_the_default_window_of_a_date_cursor_covers_the_previous_day(orders: Orders) -> None:
    orders.create("id int, day date", "values (1, date '2024-01-02')", mode="append", cursor="day")
    orders.read_as_query()
    orders.load()
    orders.source.execute("insert into orders values (2, '2024-01-01')")

    assert orders.load_and_compare()["rows"] == 1


@slow_on_greenplum
def test_the_default_window_stops_at_initial(orders: Orders) -> None:
    create_view(orders, mode="append", cursor="id", initial=8)

    for _ in range(2):
        orders.load()
        assert orders.fetch_ids() == [8, 9, 10]
