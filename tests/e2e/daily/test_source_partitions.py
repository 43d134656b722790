"""A cursor load detects partitions that are attached with rows older than its position."""

import pytest

from e2e.daily.orders import COLUMNS, Orders, build_insert, cursor_modes, format_day, slow_on_greenplum
from harness.assertions import assert_contains


def create_partitioned_source(orders: Orders, mode: str) -> None:
    """The standalone table `archived` has 500 rows, written before the 2 rows of `orders`."""
    orders.source.execute(f"""
        create table orders ({COLUMNS}) partition by range (id);
        create table live partition of orders for values from (1) to (1000);
        create table archived ({COLUMNS});
        insert into archived select n, 'old', '{format_day(1)}' from generate_series(1001, 1500) n
    """)
    orders.source.execute(f"{build_insert(5)}; {build_insert(6)}")
    orders.keys |= {"mode": mode, "key": "id", "cursor": "updated_at"}


ATTACH_SQL = "alter table orders attach partition archived for values from (1000) to (2000)"


@cursor_modes
def test_an_attached_partition_is_loaded(orders: Orders, mode: str) -> None:
    create_partitioned_source(orders, mode)
    assert orders.load()["rows"] == 2
    orders.source.execute(ATTACH_SQL)

    report = orders.load_and_compare()

    assert (report["rows"], orders.target.count_rows("orders")) == (500, 502)
    assert_contains(" ".join(report["notes"]), "partition")
    assert orders.load_and_compare()["rows"] == 0


@slow_on_greenplum
@pytest.mark.parametrize("find_backdated", [True, False])
def test_only_the_attached_partition_is_read_again(orders: Orders, find_backdated: bool) -> None:
    create_partitioned_source(orders, "merge")
    orders.load(find_backdated=find_backdated)
    # A read of the old partition would overwrite this value.
    orders.target.execute("update orders set status = 'not read again' where id = 5")
    orders.source.execute(ATTACH_SQL)

    orders.load(find_backdated=find_backdated)

    assert orders.target.count_rows("orders") == 502
    assert orders.target.fetch_value("select status from orders where id = 5") == "not read again"


@slow_on_greenplum
def test_a_partition_attached_to_a_subpartition_is_loaded(orders: Orders) -> None:
    create_partitioned_source(orders, "append")
    orders.source.execute(
        "create table older partition of orders for values from (1000) to (9000) partition by range (id)"
    )
    orders.load()
    orders.source.execute(ATTACH_SQL.replace("orders", "older"))

    assert orders.load_and_compare()["rows"] == 500


@slow_on_greenplum
def test_a_partition_changed_while_detached_is_read_again(orders: Orders) -> None:
    create_partitioned_source(orders, "merge")
    orders.source.execute(ATTACH_SQL)
    orders.load()
    orders.source.execute("alter table orders detach partition archived; update archived set status = 'corrected'")
    orders.load()
    assert orders.target.count_rows("orders where status = 'old'") == 500
    orders.source.execute(ATTACH_SQL)

    assert orders.load_and_compare()["rows"] == 500


@slow_on_greenplum
def test_a_table_that_starts_to_inherit_is_loaded(orders: Orders) -> None:
    orders.source.execute(
        f"create table archived ({COLUMNS}); insert into archived values (11, 'old', '{format_day(1)}')"
    )
    orders.create(mode="merge", cursor="updated_at")
    orders.load()
    orders.source.execute("alter table archived inherit orders")

    assert orders.load_and_compare()["rows"] == 1


@slow_on_greenplum
def test_a_partition_attached_under_a_view_is_loaded(orders: Orders) -> None:
    create_partitioned_source(orders, "merge")
    orders.source.execute("create view orders_view as select * from orders")
    orders.keys["from"] = orders.source.qualify_table("orders_view")
    orders.load()
    orders.source.execute(ATTACH_SQL)

    assert orders.load_and_compare()["rows"] == 500
