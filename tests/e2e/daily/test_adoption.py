"""Adopting a table that Spark created and filled."""

import pytest

from e2e.daily.orders import Orders, both_modes, build_insert, format_day
from harness.assertions import assert_contains

SOURCE_COLUMNS = """
    id bigint primary key, code varchar(10), token uuid, payload jsonb, amount numeric, quantity smallint,
    paid boolean, updated_at timestamptz
"""
# The types that Spark's JDBC writer creates for SOURCE_COLUMNS, reordered and with one target-only column.
SPARK_COLUMNS = """
    updated_at timestamp, paid boolean, quantity smallint, amount numeric(38,18), payload text, token text, code text,
    id bigint, dwh_job text default 'tailrace'
"""
NORMALIZED_ROWS_QUERY = """
    select id, code::text, token::uuid, payload::jsonb, amount, quantity, paid,
           (extract(epoch from updated_at) * 1e6)::bigint
    from orders order by id
"""


def build_rows_sql(first_id: int, last_id: int) -> str:
    """Two orders share each `updated_at`."""
    return f"""
        (id, code, token, payload, amount, quantity, paid, updated_at)
        select n, 'Ж' || n, md5(n::text)::uuid, ('{{"n": ' || n || '}}')::jsonb, n * 1.25, n, n > 3,
               timestamp '2024-01-01 00:00:00.123456' + (n + 1) / 2 * interval '24h'
        from generate_series({first_id}, {last_id}) n
    """


@pytest.fixture
def spark_orders(orders: Orders) -> Orders:
    """Spark has loaded orders 1 to 5 of 8, and so stopped between two rows with one cursor value."""
    orders.source.execute(f"create table orders ({SOURCE_COLUMNS})")
    orders.source.execute(f"set timezone = 'UTC'; insert into orders {build_rows_sql(1, 8)}")
    orders.create_target(
        SPARK_COLUMNS, build_rows_sql(1, 5), greenplum="with (appendonly = true) distributed by (updated_at)"
    )
    orders.target.execute("update orders set dwh_job = 'spark'")
    return orders


def assert_same_values(orders: Orders) -> None:
    assert orders.target.fetch_rows(NORMALIZED_ROWS_QUERY) == orders.source.fetch_rows(NORMALIZED_ROWS_QUERY)


@pytest.mark.parametrize("mode", ["append", "merge", "delete_insert"])
def test_initial_target_continues_the_table(spark_orders: Orders, mode: str) -> None:
    spark_orders.keys |= {"mode": mode, "key": "id", "cursor": "updated_at", "initial": "target"}
    types = spark_orders.get_column_types()
    assert_contains(spark_orders.load_expecting_error(), "--adopt")
    spark_orders.load("--adopt")
    assert_same_values(spark_orders)
    spark_orders.source.execute(f"insert into orders {build_rows_sql(9, 9)}")
    assert spark_orders.load()["rows"] == 1
    assert_same_values(spark_orders)
    assert list(spark_orders.get_column_types().items()) == list(types.items())
    jobs = spark_orders.target.fetch_column("select dwh_job from orders where id <> 5 order by id")
    assert jobs == ["spark"] * 4 + ["tailrace"] * 4
    spark_orders.call("verify").expect()


@both_modes
def test_an_imported_position_continues_the_table(spark_orders: Orders, mode: str) -> None:
    spark_orders.keys |= {"mode": mode, "cursor": "updated_at"}
    file = spark_orders.tailrace.directory / "positions.yaml"
    file.write_text(f"{spark_orders.name}: {format_day(3)}\n")
    spark_orders.call("state import", str(file)).expect()
    assert_contains(spark_orders.load_expecting_error(), "--adopt")
    assert spark_orders.load("--adopt")["rows"] == {"append": 3, "merge": 6}[mode]
    assert_same_values(spark_orders)


def test_rows_without_a_key_are_not_duplicated(spark_orders: Orders) -> None:
    spark_orders.source.execute("alter table orders drop constraint orders_pkey")
    assert spark_orders.load("--adopt", mode="append", cursor="updated_at", initial="target")["rows"] == 3
    assert_same_values(spark_orders)


def test_adopting_without_a_position_adds_no_duplicates(spark_orders: Orders) -> None:
    assert spark_orders.load("--adopt", mode="append", cursor="id")["rows"] == 3
    assert_same_values(spark_orders)


def test_replacing_sparks_rows_needs_adopt_once(spark_orders: Orders) -> None:
    types = spark_orders.get_column_types()
    assert_contains(spark_orders.load_expecting_error(), "--adopt")
    assert_contains(spark_orders.load_expecting_error("--full-refresh", mode="merge", cursor="id"), "--adopt")
    spark_orders.load("--adopt")
    spark_orders.load()
    assert_same_values(spark_orders)
    assert spark_orders.get_column_types() == types


def test_a_value_beyond_the_scale_of_sparks_decimal_is_not_rounded(spark_orders: Orders) -> None:
    spark_orders.source.execute("update orders set amount = 1e-25 where id = 8")
    spark_orders.keys |= {"mode": "merge", "cursor": "updated_at", "initial": "target"}
    assert_contains(spark_orders.load_expecting_error("--adopt", schema_changes="fail"), '"amount"', "id=8")
    spark_orders.load("--adopt")
    assert_same_values(spark_orders)


def test_merge_deduplicates_a_key_that_spark_loaded_twice(spark_orders: Orders) -> None:
    spark_orders.target.execute(f"insert into orders {build_rows_sql(5, 5)}")
    spark_orders.load("--adopt", mode="merge", cursor="updated_at", initial="target")
    assert_same_values(spark_orders)


def test_a_maximum_in_sparks_local_time_skips_no_rows(spark_orders: Orders) -> None:
    spark_orders.target.execute(f"delete from orders; insert into orders {build_rows_sql(1, 4)}")
    spark_orders.source.execute("update orders set updated_at = updated_at - interval '3h'")
    spark_orders.keys |= {"mode": "append", "cursor": "updated_at", "initial": "target"}
    assert_contains(spark_orders.load_expecting_error("--adopt"), "+03:00", "target_time_zone")


def test_initial_target_loads_everything_where_there_is_no_table(orders: Orders) -> None:
    orders.create(mode="append", cursor="updated_at", initial="target")
    orders.load_and_compare()
    orders.source.execute(build_insert(11))
    assert orders.load_and_compare()["rows"] == 1


def test_initial_target_with_a_number_stored_as_text(orders: Orders) -> None:
    """As text, '9' is the maximum of 1 to 10."""
    orders.create(mode="append", cursor="id", initial="target", select=["id"])
    orders.create_target("id text", "select generate_series(1, 10)")
    orders.source.execute(build_insert(11))
    orders.load("--adopt")
    assert sorted(map(int, orders.fetch_ids())) == list(range(1, 12))
