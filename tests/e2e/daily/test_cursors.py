"""Which rows an incremental run reads."""

from collections.abc import Callable

import pytest

from e2e.daily.orders import Orders, both_modes, build_insert, build_update, format_day
from harness import Postgres
from harness.assertions import assert_contains
from harness.markers import on_postgres

table_and_query = pytest.mark.parametrize("as_query", [False, True], ids=["table", "query"])


@both_modes
def test_each_run_loads_only_what_is_new(orders: Orders, mode: str) -> None:
    orders.create(mode=mode, cursor="updated_at")
    assert orders.load_and_compare()["rows"] == 10
    orders.source.execute(f"{build_insert(11)}; {build_insert(12)}")
    assert orders.load_and_compare()["rows"] == 2
    assert orders.load_and_compare()["rows"] == 0


@both_modes
@table_and_query
def test_a_run_with_nothing_new_does_no_ddl(
    orders: Orders, read_ddl_log: Callable[[], list[str]], mode: str, as_query: bool
) -> None:
    orders.create(mode=mode, cursor="updated_at")
    if as_query:
        orders.read_as_query()
    orders.load()
    assert read_ddl_log()
    orders.load_and_compare()
    assert read_ddl_log() == []


@both_modes
@table_and_query
def test_a_late_commit_and_an_equal_cursor_value_are_loaded_once(orders: Orders, mode: str, as_query: bool) -> None:
    orders.create(mode=mode, cursor="updated_at")
    if as_query:
        orders.read_as_query()
    orders.load()
    with orders.source.connect(autocommit=False) as slow_writer:
        slow_writer.execute(build_insert(11))
        orders.source.execute(build_insert(12))
        orders.load_and_compare()
        orders.source.execute(build_insert(13))
        orders.load_and_compare()
    orders.load_and_compare()
    orders.source.execute(build_insert(14, on_day=13))
    orders.load_and_compare()
    assert orders.fetch_ids() == list(range(1, 15))


@on_postgres
def test_a_late_commit_may_overwrite_the_newest_row(orders: Orders) -> None:
    """`now()` is a transaction's start, so a slow writer lowers the maximum with no backup restored."""
    orders.create(mode="merge", cursor="updated_at")
    orders.load()
    with orders.source.connect(autocommit=False) as slow_writer:
        slow_writer.execute("select 1")
        orders.source.execute("update orders set status = 'paid', updated_at = now() where id = 1")
        orders.load_and_compare()
        slow_writer.execute("update orders set status = 'sent', updated_at = now() where id = 1")
    orders.load_and_compare()


@on_postgres
@table_and_query
def test_a_prepared_transaction_counts_as_open(orders: Orders, schema: str, as_query: bool) -> None:
    orders.create(mode="append", cursor="id")
    if as_query:
        orders.read_as_query()
    orders.load()
    orders.source.execute(f"begin; {build_insert(11)}; prepare transaction '{schema}'")
    try:
        orders.source.execute(build_insert(12))
        orders.load_and_compare()
        orders.load_and_compare()
    finally:
        orders.source.execute(f"commit prepared '{schema}'")
    assert orders.load_and_compare()["rows"] == 1


@both_modes
def test_back_dated_rows_are_found_even_under_a_savepoint(orders: Orders, mode: str) -> None:
    orders.create(mode=mode, cursor="updated_at")
    orders.load()
    with orders.source.connect(autocommit=False) as slow_writer:
        slow_writer.execute(f"savepoint s; {build_insert(11, on_day=1)}; release s")
        orders.source.execute(build_insert(12, on_day=2))
        orders.load_and_compare()
    orders.load_and_compare()


@on_postgres
def test_late_commits_are_loaded_from_a_standby(orders: Orders, postgres: Postgres) -> None:
    orders.create(mode="append", cursor="id")
    with postgres.create_standby() as standby:
        orders.tailrace.connections["source"] = standby.get_database("source").url
        with orders.source.connect(autocommit=False) as slow_writer:
            slow_writer.execute(build_insert(11))
            orders.source.execute(build_insert(12))
            standby.wait_for_replay()
            orders.load_and_compare()
        standby.wait_for_replay()
        assert orders.load_and_compare()["rows"] == 1


@on_postgres
def test_a_future_cursor_value_skips_no_rows(orders: Orders) -> None:
    orders.create(mode="append", cursor="updated_at")
    orders.read_as_query()
    orders.source.execute("insert into orders values (11, 'typo', '2999-01-01')")
    orders.load()
    orders.source.execute("insert into orders values (12, 'new', now())")
    assert orders.load_and_compare()["rows"] == 1


@both_modes
def test_null_cursors_are_loaded_once_and_counted(orders: Orders, mode: str) -> None:
    orders.create(mode=mode, cursor="updated_at")
    orders.source.execute("update orders set updated_at = null where id <= 3")
    assert_contains(" ".join(orders.load_and_compare()["notes"]), "3 rows", "NULL")
    orders.source.execute(f"{build_insert(11)}; insert into orders values (12, 'new', null)")
    assert orders.load_and_compare()["rows"] == 2


@both_modes
@table_and_query
def test_a_cursor_with_higher_precision_than_the_target_column(orders: Orders, mode: str, as_query: bool) -> None:
    """Tailrace never rounds implicitly, so `select` casts the column. Rows 1 to 4 round up to the same second."""
    timestamp_expression = "timestamp '2024-01-01 10:00:00.5' + n * interval '100 microseconds'"
    orders.create("id int primary key, at timestamp", f"select n, {timestamp_expression} from generate_series(1, 2) n")
    if as_query:
        orders.read_as_query()
    orders.create_target("id int, at timestamp(0)")
    orders.keys |= {"mode": mode, "cursor": "at"}
    assert_contains(orders.load_expecting_error(schema_changes="fail"), '"at"', "rounded")

    orders.keys["select"] = "id, at::timestamp(0) as at"
    orders.load()
    for n in (3, 4):
        orders.source.execute(f"insert into orders select n, {timestamp_expression} from (values ({n})) v(n)")
        orders.load()
    assert orders.fetch_ids() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("cursor_type", "value"),
    [
        ("bigint", "9007199254740992 + n"),
        ("numeric(30,20)", "1 + n * 1e-20"),
        ("date", "date '2024-01-01' + n"),
        ("timestamp", "timestamp '2024-03-31 02:30' + n * interval '1 microsecond'"),
        ("text", "'д''' || n"),
    ],
    ids=["bigint", "numeric", "date", "timestamp", "text"],
)
@on_postgres
def test_the_position_keeps_full_precision(orders: Orders, cursor_type: str, value: str) -> None:
    rows = f"select n, {value} from generate_series"
    orders.create(f"id int, version {cursor_type}", f"{rows}(1, 3) n", mode="append", cursor="version")
    orders.read_as_query()
    orders.load()
    assert orders.get_position() == orders.source.fetch_value("select max(version)::text from orders")
    orders.source.execute(f"insert into orders {rows}(4, 4) n")
    assert orders.load_and_compare()["rows"] == 1


def test_identical_rows_without_a_key_are_all_loaded(orders: Orders) -> None:
    duplicate_row = "('2024-01-01', 'click')"
    orders.create("day date, event text", f"values {duplicate_row}, {duplicate_row}", mode="append", cursor="day")
    orders.load()
    orders.source.execute(f"insert into orders values {duplicate_row}")
    assert orders.load_and_compare()["rows"] == 1


@pytest.mark.parametrize("constraint", ["primary key", ""], ids=["primary_key", "stated_key"])
def test_append_does_not_duplicate_a_row_updated_in_place(orders: Orders, constraint: str) -> None:
    orders.create(f"id int {constraint}, status text, updated_at timestamptz", mode="append", cursor="id", key="id")
    orders.load()
    orders.source.execute("update orders set status = 'paid' where id = 3")
    assert orders.load_and_compare()["rows"] == 1
    assert orders.fetch_ids() == list(range(1, 11))


def test_append_keeps_each_version_of_a_row(orders: Orders) -> None:
    orders.create(mode="append", cursor="updated_at")
    orders.load()
    orders.source.execute(build_update(3, on_day=11))
    orders.load()
    assert orders.target.fetch_column("select status from orders where id = 3 order by updated_at") == ["new", "paid"]


@both_modes
def test_initial_is_inclusive_and_excludes_older_rows(orders: Orders, mode: str) -> None:
    orders.create(mode=mode, cursor="updated_at", initial=format_day(8))
    orders.load()
    assert orders.fetch_ids() == [8, 9, 10]
    orders.source.execute(f"{build_insert(11)}; {build_insert(12, on_day=7)}")
    orders.load()
    assert orders.fetch_ids() == [8, 9, 10, 11]


@both_modes
@pytest.mark.parametrize(("cursor", "lookback"), [("updated_at", "2d"), ("id", 2)])
def test_lookback_reads_its_window_again(orders: Orders, mode: str, cursor: str, lookback: str | int) -> None:
    orders.create(mode=mode, cursor=cursor, lookback=lookback)
    orders.read_as_query()
    orders.source.execute("delete from orders where id in (7, 8)")
    assert_contains(" ".join(orders.load()["notes"]), "lookback")
    orders.source.execute(f"{build_insert(7)}; {build_insert(8)}")
    orders.load()
    assert orders.fetch_ids() == [1, 2, 3, 4, 5, 6, 8, 9, 10]


@on_postgres
def test_an_empty_source_starts_from_its_first_row(orders: Orders) -> None:
    orders.create(mode="merge", cursor="updated_at")
    orders.source.execute("delete from orders")
    assert orders.load_and_compare()["rows"] == 0
    assert orders.get_position() is None
    orders.source.execute(build_insert(1))
    assert orders.load_and_compare()["rows"] == 1


@on_postgres
def test_new_partitions_of_the_source_are_loaded(orders: Orders) -> None:
    orders.source.execute(f"""
        create table orders (id int primary key, status text, updated_at timestamptz) partition by range (id);
        create table low partition of orders for values from (1) to (10);
        create table high (like orders); insert into high values (15, 'old', '{format_day(1)}');
        {build_insert(5)}
    """)
    orders.keys |= {"mode": "append", "cursor": "id"}
    orders.load()
    orders.source.execute(f"alter table orders attach partition high for values from (10) to (20); {build_insert(6)}")
    assert orders.load_and_compare()["rows"] == 2


@both_modes
def test_rows_that_match_the_filter_later_are_loaded(orders: Orders, mode: str) -> None:
    """As with `day < current_date`, the rows were written before the run that left them out."""
    orders.source.execute(f"create table closed as select timestamptz '{format_day(5)}' as until")
    orders.create(
        mode=mode, cursor="updated_at", where=f"updated_at <= (table {orders.source.qualify_table('closed')})"
    )
    assert orders.load()["rows"] == 5
    orders.source.execute(f"update closed set until = '{format_day(10)}'")
    assert orders.load_and_compare()["rows"] == 5


@on_postgres
@pytest.mark.parametrize(
    ("keys", "hints"),
    [
        ({"cursor": "updated"}, ["`cursor`", "updated"]),
        ({"cursor": "id", "lookback": "2h"}, ["`lookback`", "number"]),
        ({"cursor": "updated_at", "lookback": 5}, ["`lookback`", "duration"]),
        ({"cursor": "updated_at", "initial": "last week"}, ["last week"]),
        ({"cursor": "updated_at", "select": ["id", "status"]}, ["`cursor`", "updated_at"]),
    ],
)
def test_an_invalid_cursor_setting_is_reported(orders: Orders, keys: dict[str, object], hints: list[str]) -> None:
    orders.create(mode="append")
    assert_contains(orders.load_expecting_error(**keys), *hints)
