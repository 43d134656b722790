"""A value from the binlog is identical to the value that a `replace` load reads with a query."""

import itertools
from typing import Any

import pytest

from e2e.binlog.scenario import Capture, on_mariadb, on_mysql
from e2e.binlog.values import Columns, build_tables
from harness import quote
from harness.assertions import assert_contains
from harness.catalog import get_column_types
from harness.markers import mark_slow


def create_empty_table(capture: Capture, table: str, columns: Columns) -> None:
    definitions = [f"c{index} {type_name}" for index, type_name in enumerate(columns)]
    capture.create_table(table, ", ".join(["id int primary key", *definitions]), "")


def build_insert(table: str, columns: Columns) -> str:
    """Row n has each column's nth value, or NULL. The last row has only NULLs."""
    rows = [*itertools.zip_longest(*columns.values(), fillvalue="null"), ["null"] * len(columns)]
    values = ", ".join(f"({id}, {', '.join(row)})" for id, row in enumerate(rows))
    return f"set sql_mode = ''; insert into {table} values {values}"


def assert_same_as_replace(capture: Capture) -> None:
    """Loads each entry into another table with `mode: replace`, and compares the types and the values' text."""
    entries = [
        entry | {"into": f"{entry['from']}_replaced", "mode": "replace"} for entry in capture.build_job()["tables"]
    ]
    capture.tailrace.run({"tables": entries}).expect()
    differences: list[str] = []
    with capture.target.connect() as connection:
        connection.execute("set extra_float_digits = 3")
        for table in capture.entries:
            types = get_column_types(capture.target, table)
            assert types == get_column_types(capture.target, f"{table}_replaced")
            source_types = {row[0]: row[1] for row in capture.source.fetch_rows(f"show columns from {table}")}
            query = f"select {', '.join(f'{quote(name)}::text' for name in types)} from {table}"
            actual, expected = (connection.execute(f"{query}{end} order by 1").fetchall() for end in ("", "_replaced"))
            if [row[0] for row in actual] != [row[0] for row in expected]:
                differences.append(f"{table}: keys {[row[0] for row in actual]}, not {[row[0] for row in expected]}")
                continue
            differences += [
                f"{table}, {source_types[name]:.60}: {actual_value!r:.200}, not {expected_value!r:.200}"
                for actual_row, expected_row in zip(actual, expected, strict=True)
                for name, actual_value, expected_value in zip(types, actual_row, expected_row, strict=True)
                if actual_value != expected_value
            ]
    assert not differences, "\n".join(differences)


@pytest.mark.parametrize(
    ("target", "load_path"),
    [("postgres", "copy"), *mark_slow(("greenplum", "copy"), ("greenplum", "native"), ("greenplum", "segments"))],
    indirect=["target"],
)
def test_every_type(capture: Capture, load_path: str) -> None:
    tables = build_tables(capture.source.is_mariadb)
    for table, columns in tables.items():
        create_empty_table(capture, table, columns)
        capture.entries[table]["load_path"] = load_path
    capture.tailrace.env["TZ"] = "Europe/Berlin"
    capture.load()

    capture.load_changes(
        *(build_insert(table, columns) for table, columns in tables.items()),
        # An update has two images of the row.
        *(f"set sql_mode = ''; update {table} set id = id + 1000 where id % 2 = 1" for table in tables),
    )

    assert all(capture.fetch_ids(table) for table in tables)
    assert_same_as_replace(capture)


# Each type has a value that is deleted, one that is updated, and one that is kept.
KEY_VALUES = {
    "mediumint": ["-8388608", "-1", "1"],
    "bigint unsigned": ["18446744073709551615", "9223372036854775808", "0"],
    "decimal(20,4)": ["-0.5", "1000000000", "0"],
    "float": ["0.1", "1.0000001", "1"],
    "double": ["0.1", "1e300", "1"],
    "bit(9)": ["256", "1", "0"],
    "year": ["0", "2155", "1901"],
    "date": ["'0001-01-01'", "'2024-02-29'", "'2024-03-01'"],
    "datetime(3)": ["'2024-01-01 00:00:00.001'", "'2024-01-01 00:00:00.1'", "'2024-01-01'"],
    "timestamp(6)": ["'2024-01-01 00:00:00.000001'", "'2024-07-01'", "'2024-01-01'"],
    "time(2)": ["'-00:00:00.01'", "'100:00:00'", "'00:00:00.01'"],
    "char(5)": ["'я '", "''", "' я'"],
    "varchar(5) character set latin1": ["'€ '", "'\\\\'", "'a'"],
    "binary(3)": ["x'01'", "x''", "x'0101'"],
    "enum('b', 'a''', 'c')": ["'a'''", "'b'", "'c'"],
    "set('b', 'a')": ["'a,b'", "''", "'a'"],
}
MARIADB_KEY_VALUES = {
    "uuid": [f"'123e4567-e89b-12d3-a456-4266554400{suffix}'" for suffix in ("00", "20", "01")],
    "inet6": ["'1:0:1:1:1:1:1:1'", "'::192.0.2.1'", "'::'"],
}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["postgres", "greenplum"], indirect=True)
def test_a_key_of_each_type_matches_the_row_of_the_snapshot(capture: Capture) -> None:
    key_values = KEY_VALUES | (MARIADB_KEY_VALUES if capture.source.is_mariadb else {})
    for index, (type_name, values) in enumerate(key_values.items()):
        rows = ", ".join(f"({value}, {number})" for number, value in enumerate(values))
        capture.create_table(f"t{index}", f"id {type_name} primary key, number int", rows)
    capture.load()

    capture.load_changes(
        *(
            f"delete from {table} where number = 0; update {table} set number = 9 where number = 1"
            for table in capture.entries
        )
    )

    assert_same_as_replace(capture)


# (type, filter, values of which the filter selects some but not all)
FILTERS = [
    ("bigint unsigned", "value > 9223372036854775807", ["18446744073709551615", "9223372036854775807"]),
    ("int", "value div 2 = -1 or value is null", ["-3", "2", "null"]),
    ("int unsigned", "~value & 1", ["1", "2"]),
    ("decimal(30,20)", "value > 0.1", ["0.10000000000000000001", "0.1"]),
    ("float", "value > 0.1", ["0.1", "0.05"]),
    ("double", "value = 0.1e0 + 0.2e0", ["0.30000000000000004e0", "0.3"]),
    ("bit(9)", "value & 256", ["257", "1"]),
    ("bit(1)", "value = b'1'", ["1", "0"]),
    ("year", "value > 1970", ["1969", "1971"]),
    ("date", "value >= '2024-1-2'", ["'2024-01-10'", "'2024-01-01'"]),
    ("date", "value < '2000-01-01'", ["'0000-00-00'", "'2024-01-01'"]),
    ("date not null", "value is null", ["'0000-00-00'", "'2024-01-01'"]),
    ("date", "value is null", ["'0000-00-00'", "null"]),
    ("date", "value = '0000-00-00'", ["'0000-00-00'", "'2024-01-01'"]),
    ("datetime(3)", "value > '2024-01-01'", ["'2024-01-01 00:00:00.001'", "'2024-01-01'"]),
    ("timestamp null", "value = '2024-01-01 03:00:00'", ["'2024-01-01 03:00:00'", "'2023-12-31 21:15:00'"]),
    ("time(1)", "value < '-1:00:00'", ["'-100:00:00.5'", "'-00:30:00'"]),
    ("varchar(9)", "value like 'Я''_'", ["'я''\\\\'", "'я'"]),
    ("varchar(9) collate utf8mb4_bin", "value = 'a'", ["'a'", "'A'"]),
    ("char(5) character set cp1251", "upper(value) = 'ЁЖ'", ["'ёж '", "'ё'"]),
    ("varbinary(5)", "value = x'00ff'", ["x'00ff'", "x'00'"]),
    ("enum('b', 'a')", "value = 'A'", ["'a'", "'b'"]),
    ("set('b', 'a')", "value like '%,a'", ["'a,b'", "'b'"]),
    ("json", "value = 1", ["'1'", "'2'"]),
    ("point", "value is not null", ["point(1, 2)"]),
]
MARIADB_FILTERS = [
    ("uuid", "value = '123E4567E89B12D3A456426655440000'", ["'123e4567-e89b-12d3-a456-426655440000'", "uuid()"]),
    ("inet6", "value > '::9'", ["'::10'", "'::8'"]),
]


@pytest.mark.slow
def test_a_where_filter_on_each_type_selects_the_same_rows(capture: Capture) -> None:
    inserts = []
    for index, (type_name, where, values) in enumerate(
        FILTERS + (MARIADB_FILTERS if capture.source.is_mariadb else [])
    ):
        capture.create_table(f"t{index}", f"id int primary key, value {type_name}", "", where=where)
        inserts.append(build_insert(f"t{index}", {type_name: values}))
    capture.load()

    capture.load_changes(*inserts)

    assert_same_as_replace(capture)
    assert [keys["where"] for table, keys in capture.entries.items() if not capture.fetch_ids(table)] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("type_name", "where", "expected_error"),
    [
        ("enum('b', 'a')", "value = 2", "labels instead of numbers"),
        ("set('b', 'a')", "value & 2", "labels instead of numbers"),
        ("year", "value > 70", "years of four digits"),
        ("int", "value > rand()", "must depend only on its row"),
    ],
)
def test_a_where_filter_that_cannot_be_evaluated_on_a_logged_value_is_refused(
    capture: Capture, type_name: str, where: str, expected_error: str
) -> None:
    capture.create_table("orders", f"id int primary key, value {type_name}", "", where=where)

    assert_contains(capture.load_expecting_error(), expected_error)


@pytest.mark.parametrize("keys", [{}, *mark_slow({"select": ["id", "hidden", "half"]})], ids=["all", "select"])
def test_generated_and_invisible_columns(capture: Capture, keys: dict[str, Any]) -> None:
    columns = """id int primary key, twice int as (id * 2) virtual, hidden int invisible default 7,
        half double as (id / 2) stored, note text, label varchar(30) as (concat(note, '!')) virtual"""
    capture.create_table("orders", columns, "", **keys)
    # Each engine backs its index with a column that the catalog does not show.
    index = "unique (note)" if capture.source.is_mariadb else "index ((id + 1))"
    capture.source.execute(f"alter table orders add {index}; insert into orders (id, note) values (1, 'a'), (2, 'b')")
    capture.load()

    capture.load_changes(
        "insert into orders (id, hidden, note) values (3, 8, 'c')",
        "update orders set id = 5 where id = 1; update orders set hidden = 9 where id = 2",
    )

    assert capture.fetch_ids() == [2, 3, 5]
    assert_same_as_replace(capture)


@on_mysql
def test_a_generated_invisible_primary_key(capture: Capture) -> None:
    capture.source.execute("set sql_generate_invisible_primary_key = on; create table orders (id int, status text)")
    capture.entries["orders"] = {"select": ["my_row_id", "id", "status"]}
    capture.load()

    capture.load_changes_and_compare("insert into orders values (1, 'a'), (1, 'a'); delete from orders limit 1")


@pytest.mark.slow
def test_a_row_that_is_larger_than_a_packet(capture: Capture) -> None:
    """Past 16 MB, the protocol sends an event in several packets."""
    capture.create_table("orders", "id int primary key, status longtext")
    capture.load()

    capture.load_changes_and_compare("update orders set status = repeat('я\\n\\\\', 5000000) where id = 1")


@pytest.mark.slow
def test_a_nul_character_fails_the_table_until_it_is_replaced(capture: Capture) -> None:
    capture.create_and_load()
    capture.source.execute("update orders set status = 'a\\0b' where id = 1")

    assert_contains(capture.load_expecting_error(), '"status"', "replace_nul")

    capture.entries["orders"]["replace_nul"] = "?"
    capture.load()
    assert_same_as_replace(capture)


@pytest.mark.slow
@on_mariadb
@pytest.mark.parametrize("value", ["2024-00-10", "2023-02-30"])
def test_a_date_that_does_not_exist_fails_the_table_until_it_is_corrected(capture: Capture, value: str) -> None:
    capture.create_table("orders", "id int primary key, day date", "(1, '2024-01-01')")
    capture.load()
    capture.source.execute("set sql_mode = 'ALLOW_INVALID_DATES'; insert into orders values (2, %s)", [value])

    assert_contains(capture.load_expecting_error(), '"day"', value)

    capture.source.execute("update orders set day = '2024-01-02' where id = 2")
    capture.load_and_compare()
