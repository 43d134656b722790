"""`verify` finds what differs between a source and a target, and nothing else."""

from collections.abc import Callable
from typing import Any

import pytest

from e2e.daily.orders import Orders, format_day
from harness import Postgres
from harness.assertions import assert_contains
from harness.markers import on_postgres

# Types that PostgreSQL and Greenplum 6 print differently, or that one of them lacks: two nearly equal values of each.
VALUE_PAIRS = {
    "float8": ("0.1::float8 + 0.2", "0.3"),
    "real": ("1.1", "1.1000001"),
    "float8[]": ("array[0.1::float8 + 0.2]", "'{0.3}'"),
    "numeric": ("1e-25", "2e-25"),
    "text": ("''", "null"),
    "varchar(9)": ("'Ж, \"x\"'", "'Ж, \"x\" '"),
    "bytea": (r"'\x00ff'", r"'\x00fe'"),
    "timestamptz": ("'2024-03-31 01:30:00.000001+00'", "'2024-03-31 01:30:00.000002+00'"),
    "interval": ("'1 day'", "'24 hours'"),
    "jsonb": ("'{\"n\": 12345678901234567890123}'", "'{\"n\": 12345678901234567890124}'"),
    "point": ("point(0.1::float8 + 0.2, 1)", "point(0.3, 1)"),
    "macaddr8": ("'08:00:2b:01:02:03:04:05'", "'08:00:2b:01:02:03:04:06'"),
    "boolean": ("false", "null"),
}


def verify_equal(orders: Orders, **keys: Any) -> Any:
    detail = orders.call("verify", "--json", **keys).expect().table["detail"]
    assert (detail["ranges"], detail["keys"]) == ([], [])
    return detail


def verify_different(orders: Orders, **keys: Any) -> Any:
    table = orders.call("verify", "--json", **keys).expect(1).table
    assert table["state"] == "failed"
    assert "detail" in table, table["error"]
    return table["detail"]


def get_differences(detail: Any) -> dict[str, str]:
    return {entry["key"]: entry["difference"] for entry in detail["keys"]}


def test_the_ranges_and_keys_that_differ_are_named(orders: Orders, read_ddl_log: Callable[[], list[str]]) -> None:
    orders.create("id int primary key, status text", "select generate_series(1, 20000), 'new'")
    orders.load()
    read_ddl_log()
    assert verify_equal(orders)["target_rows"] == 20000
    orders.target.execute("""
        update orders set status = 'neW' where id = 7; delete from orders where id = 12345;
        insert into orders values (20001, 'new')
    """)
    detail = verify_different(orders)
    assert (detail["source_rows"], detail["target_rows"]) == (20000, 20000)
    assert get_differences(detail) == {"id=7": "changed", "id=12345": "missing", "id=20001": "extra"}
    ranges = [range(int(key_range["from"] or 0), int(key_range["to"] or 20002)) for key_range in detail["ranges"]]
    assert [sum(id in ids for ids in ranges) for id in (7, 12345, 20001)] == [1, 1, 1]
    assert sum(map(len, ranges)) < 2000
    assert_contains(orders.call("verify").expect(1).stdout, "id=7", "id=12345", "id=20001")
    assert read_ddl_log() == []


def test_each_type_is_compared_exactly_across_engines(orders: Orders) -> None:
    """Row n has the other value in column n."""
    columns = ", ".join(f"c{n} {name}" for n, name in enumerate(VALUE_PAIRS))
    values = ", ".join(f"({value})::{name}" for name, (value, _) in VALUE_PAIRS.items())
    orders.create(f"id int primary key, {columns}", f"select n, {values} from generate_series(0, {len(VALUE_PAIRS)}) n")
    orders.load()
    verify_equal(orders)
    other_values = [other for _, other in VALUE_PAIRS.values()]
    # In two halves, since only a few keys are named at a time.
    for half in (range(0, len(other_values), 2), range(1, len(other_values), 2)):
        orders.source.execute(";".join(f"update orders set c{n} = {other_values[n]} where id = {n}" for n in half))
        assert get_differences(verify_different(orders)) == {f"id={n}": "changed" for n in half}
        orders.load()


def test_a_target_with_other_types_and_column_order(orders: Orders) -> None:
    columns = "id int primary key, amount numeric(9,2), paid boolean, code char(4), ratio real, day date"
    orders.create(columns, "values (1, 1.5, true, 'ab', 0.1, '2024-01-01'), (2, 20, false, '', 1e10, null)")
    orders.create_target(
        "day timestamp, ratio float8, code text, paid text, amount numeric(38,18), id numeric, own int"
    )
    orders.load()
    verify_equal(orders)
    orders.target.execute("update orders set amount = amount + 1e-18 where id = 2")
    assert get_differences(verify_different(orders)) == {"id=2": "changed"}


def test_a_source_value_that_the_target_would_round_differs(orders: Orders) -> None:
    orders.create("id int primary key, amount numeric, code text", "values (1, 1.5, 'abc'), (2, 1.5, 'abc')")
    orders.create_target("id int, amount numeric(5,2), code varchar(3)")
    orders.load()
    orders.source.execute("update orders set amount = 1.501 where id = 1; update orders set code = 'abcd' where id = 2")
    assert get_differences(verify_different(orders)) == {"id=1": "changed", "id=2": "changed"}


def test_a_composite_text_key_under_different_collations(orders: Orders) -> None:
    rows = "select (array['a', 'B', 'я', 'Ё'])[n % 4 + 1] || n / 8, n, 'new' from generate_series(1, 3000) n"
    orders.create('code text collate "und-x-icu", line int, status text', rows, key=["code", "line"])
    orders.source.execute("insert into orders values (null, 0, 'new')")
    orders.load()
    verify_equal(orders)
    orders.target.execute("update orders set status = 'paid' where line in (0, 803)")
    assert get_differences(verify_different(orders)) == {
        "code=NULL, line=0": "changed",
        "code=Ё100, line=803": "changed",
    }


@pytest.mark.parametrize("constraint", ["primary key", ""], ids=["key", "no_key"])
def test_duplicate_rows_do_not_cancel_out_in_the_checksum(orders: Orders, constraint: str) -> None:
    orders.create(f"id int {constraint}, status text, updated_at timestamptz")
    orders.load()
    verify_equal(orders)
    orders.target.execute(
        "insert into orders select * from orders where id = 3 union all select * from orders where id = 3"
    )
    detail = verify_different(orders)
    assert (detail["source_rows"], detail["target_rows"]) == (10, 12)
    [(key, difference)] = get_differences(detail).items()
    assert (key.split(",")[0], difference) == ("id=3", "extra")


def test_values_swapped_between_rows_or_columns_differ(orders: Orders) -> None:
    orders.create("id int primary key, a text, b text", "values (1, 'x', ''), (2, 'y', ''), (3, 'pq', 'r')")
    orders.load()
    orders.target.execute("update orders set a = (array['y', 'x', 'p'])[id], b = (array['', '', 'qr'])[id]")
    assert set(get_differences(verify_different(orders))) == {"id=1", "id=2", "id=3"}


@pytest.mark.parametrize("empty_side", ["source", "target"])
def test_an_empty_side_reports_only_a_sample_of_keys(orders: Orders, empty_side: str) -> None:
    orders.create("id int primary key", "select generate_series(1, 5000)")
    orders.load()
    getattr(orders, empty_side).execute("truncate orders")
    differences = get_differences(verify_different(orders))
    assert 0 < len(differences) <= 100
    assert set(differences.values()) == {"extra" if empty_side == "source" else "missing"}


@on_postgres
@pytest.mark.parametrize(
    "keys",
    [
        {"mode": "replace", "where": "id > 6", "select": "id, upper(status) as status"},
        {"mode": "append", "cursor": "updated_at", "initial": format_day(7)},
    ],
    ids=["where", "initial"],
)
def test_only_what_the_job_selects_is_compared(orders: Orders, keys: dict[str, str]) -> None:
    orders.create(**keys)
    orders.load()
    assert verify_equal(orders)["source_rows"] == 4


@on_postgres
def test_only_the_replace_where_slice_is_compared(orders: Orders) -> None:
    orders.create()
    orders.load()
    orders.target.execute("delete from orders where id = 1")
    assert verify_equal(orders, mode="replace", where="id > 6", replace_where="id > 6")["target_rows"] == 4


@on_postgres
def test_a_merged_table_is_compared_with_each_keys_newest_row(orders: Orders) -> None:
    orders.create("id int, version int", "values (1, 1), (1, 2), (2, 1)", mode="merge", key="id", cursor="version")
    orders.load()
    verify_equal(orders)


@on_postgres
def test_a_missing_table_or_column_is_a_difference(orders: Orders) -> None:
    orders.create()
    assert_contains(orders.call("verify", "--json").expect(1).table["error"], "orders")
    orders.load()
    orders.source.execute("alter table orders add note text default 'x'")
    assert_contains(orders.call("verify", "--json").expect(1).table["error"], "note")


def test_a_source_in_another_encoding_compares_equal(orders: Orders, postgres: Postgres, schema: str) -> None:
    win1251_source = postgres.create_database(schema, "encoding 'WIN1251' locale 'C'").create_schema(schema)
    win1251_source.execute(
        "create table orders (id text primary key); insert into orders values ('Ё'), ('А'), ('я'), ('ё')"
    )
    orders.tailrace.connections["source"] = win1251_source.url
    orders.load()
    orders.call("verify").expect()
    win1251_source.execute("update orders set id = 'Б' where id = 'А'")
    assert_contains(orders.call("verify").expect(1).stdout, "missing: id=Б", "extra: id=А")
