"""`delete_insert` with a cursor deletes the old version of a row whose `key` value has changed."""

import pytest

from e2e.daily.orders import Orders, slow_on_greenplum

ROWS = """
    values (1, date '2024-01-01', 1), (2, '2024-01-01', 2), (3, '2024-01-02', 3), (4, null, 4), (5, '2024-01-03', 5)
"""


def create_and_load_orders(orders: Orders, constraint: str = "primary key") -> None:
    orders.create(
        f"id int {constraint}, day date, version int", ROWS, mode="delete_insert", key="day", cursor="version"
    )
    orders.load()


@pytest.mark.parametrize("constraint", ["primary key", ""], ids=["key", "no_key"])
def test_a_row_that_moves_to_another_day_is_not_duplicated(orders: Orders, constraint: str) -> None:
    create_and_load_orders(orders, constraint)
    orders.source.execute("update orders set day = '2024-01-02', version = 6 where id = 1")

    orders.load_and_compare()

    assert orders.target.fetch_column("select day::text from orders where id = 1") == ["2024-01-02"]


@slow_on_greenplum
@pytest.mark.parametrize("keys", [{}, {"split_rows": 1, "split_by": "id"}], ids=["direct", "staged"])
def test_moves_that_empty_a_day_or_involve_null(orders: Orders, keys: dict[str, object]) -> None:
    create_and_load_orders(orders)
    orders.source.execute("""
        update orders set day = '2024-02-01', version = 6 where id in (3, 4);
        update orders set day = null, version = 7 where id = 1
    """)

    orders.load_and_compare(**keys)

    assert orders.fetch_ids() == [1, 2, 3, 4, 5]


@slow_on_greenplum
def test_a_move_keeps_the_history_of_other_days(orders: Orders) -> None:
    create_and_load_orders(orders)
    orders.source.execute("""
        delete from orders where id = 3;
        update orders set day = '2024-01-03', version = 6 where id = 1
    """)

    orders.load()

    assert orders.fetch_ids() == [1, 2, 3, 4, 5]
    assert orders.target.fetch_column("select id from orders where day = '2024-01-03' order by id") == [1, 5]


@slow_on_greenplum
def test_a_moved_row_read_through_a_view_is_not_duplicated(orders: Orders) -> None:
    orders.create("id int, day date, version int", ROWS, mode="delete_insert", key="day", cursor="version", lookback=0)
    orders.source.execute("create view orders_view as select * from orders")
    orders.keys["from"] = orders.source.qualify_table("orders_view")
    orders.load()
    orders.source.execute("update orders set day = '2024-01-02', version = 6 where id = 1")

    orders.load_and_compare()

    assert orders.fetch_ids() == [1, 2, 3, 4, 5]
