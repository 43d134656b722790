"""Values that loaders are known to change: each is loaded exactly, or the error names its column and row."""

from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from e2e.loads.support import Route, on_every_route
from harness import Database, Greenplum, Postgres, Schema, Tailrace, quote
from harness.assertions import assert_same_values, assert_table_failed
from harness.catalog import get_column_types
from harness.jobs import build_job
from harness.orders import create_large_orders

# A type, and SQL for its values.
EDGE_CASE_VALUES = {
    "long numeric": ("numeric", ["12345678901234567890123456789012345.1234567890123456789012345", "1.500", "'NaN'"]),
    "negative scale": ("numeric(3,-2)", ["12300", "-100"]),
    "infinite timestamp": ("timestamptz", ["'infinity'", "'-infinity'", "'20000-01-01 00:00:00.000001+00'"]),
    "far date": ("date", ["'20000-01-01'", "'0044-03-15 BC'", "'infinity'"]),
    "null lookalikes": ("text", ["''", "null", r"'\N'", r"'\.'", "'NULL'", "' '"]),
    "control characters": ("text", [r"E'\t'", r"E'\r'", r"E'\n'", r"'\'", r"E'a\r\n\\.\r\nb'", r"'\t'"]),
    "long jsonb number": ("jsonb", ["""'{"n": 12345678901234567890123}'""", "'0.10000000000000000000001'"]),
    "json as written": ("json", ["""'{"n":  12345678901234567890123, "n": 1E+2, "z": "\\u0000"}'"""]),
    "double": ("float8", ["0.1::float8 + 0.2", "'-0'", "'5e-324'", "'2.2250738585072014e-308'"]),
    # Greenplum 6 parses a double as a long double first, which rounds the shortest text of these values twice.
    "double near a midpoint": ("float8", ["'45.001417'", "'-45.001417'", "1.5"]),
    "array of doubles near a midpoint": ("float8[]", ["'{45.001417,NULL,NaN}'", "'[0:0]={-45.001417}'"]),
    "real": ("real", ["0.1::real + 0.2::real", "'-0'", "'1e-45'", "'1.17549435e-38'"]),
    "every byte": ("bytea", [rf"'\x{bytes(range(256)).hex()}'"]),
}


def create_samples(source: Database, type_name: str, values: list[str], table: str = "samples") -> None:
    """The values are in the column `v`, in rows with ids from 41."""
    rows = ", ".join(f"({row_id}, {value})" for row_id, value in enumerate(values, start=41))
    source.execute(f"create table {table} (id integer primary key, v {type_name}); insert into {table} values {rows}")


@contextmanager
def override_database_settings(database: Database, **settings: str) -> Iterator[None]:
    alter = f"alter database {database.database}"
    try:
        database.execute(";".join(f"{alter} set {name} = '{value}'" for name, value in settings.items()))
        yield
    finally:
        database.execute(f"{alter} reset all")


@pytest.mark.parametrize("case", EDGE_CASE_VALUES)
def test_edge_case_values_are_loaded_unchanged(route: Route, case: str) -> None:
    create_samples(route.source, *EDGE_CASE_VALUES[case])

    route.load("samples")

    assert_same_values(route.source, route.target, "samples")
    assert get_column_types(route.target, "samples")["v"].startswith(get_column_types(route.source, "samples")["v"][:4])


def test_a_real_whose_shortest_text_greenplum_rounds_twice(route: Route) -> None:
    # Greenplum 6 parses a real as a double first, so this text is rounded twice, to the adjacent real.
    create_samples(route.source, "real", ["'7.038531e-26'", "'-7.038531e-26'"])

    route.load("samples")

    assert route.target.compute_checksum("samples") == route.source.compute_checksum("samples")


@on_every_route
def test_a_single_column_table_keeps_rows_that_resemble_the_end_of_data_marker(route: Route) -> None:
    values = ["\\.", "", None, "\\N", "\r", "\n", "after"]
    route.source.execute("create table lines as select unnest(%s::text[]) as line", [values])

    route.load("lines")

    assert sorted(route.target.fetch_column("select line from lines"), key=repr) == sorted(values, key=repr)


def test_a_5_mb_value(route: Route) -> None:
    large_value = r"(select string_agg(md5(n::text) || E'\tЯ\\\n', '') from generate_series(1, 145000) n)"
    create_samples(route.source, "text", ["'before'", large_value, "'after'"])

    route.load("samples")

    assert route.target.fetch_value("select max(octet_length(v)) from samples") > 5 << 20
    assert route.target.compute_checksum("samples") == route.source.compute_checksum("samples")


def test_an_extension_type_that_the_target_lacks_becomes_text(route: Route) -> None:
    route.source.execute(f"create extension hstore schema {route.source.schema}")
    create_samples(route.source, "hstore", ["""'"ключ"=>"a\\"b", n=>NULL'""", "''"])

    route.load("samples")

    assert get_column_types(route.target, "samples")["v"] == "text"
    assert_same_values(route.source, route.target, "samples")


def test_the_settings_of_servers_and_worker_change_no_value(route: Route) -> None:
    # Both timestamps fall in a daylight-saving gap: the first in the source's zone, the second in the worker's.
    route.source.execute(r"""
        create table samples as
        select id, wall, wall at time zone 'UTC' as instant, date '2024-02-03' as day, 0.1::float8 + 0.2 as sum,
               interval '-1 day +2 hours' as span, '\x005c'::bytea as bytes, array[null, 'NULL', '\'] as texts
        from (values (1, timestamp '2024-03-10 02:30'), (2, '2024-03-31 02:30')) as v(id, wall)
    """)
    route.tailrace.env["TZ"] = "Europe/Berlin"
    with (
        override_database_settings(
            route.source,
            timezone="America/New_York",
            datestyle="SQL, DMY",
            intervalstyle="sql_standard",
            extra_float_digits="-3",
            bytea_output="escape",
            client_encoding="LATIN1",
            standard_conforming_strings="off",
        ),
        override_database_settings(
            route.target, timezone="Asia/Kathmandu", datestyle="German, YMD", intervalstyle="sql_standard"
        ),
    ):
        route.load("samples")

    assert route.target.fetch_column("select wall::text from samples order by id") == [
        "2024-03-10 02:30:00",
        "2024-03-31 02:30:00",
    ]
    assert_same_values(route.source, route.target, "samples")


def test_a_timestamp_is_loaded_into_a_timestamptz_column_as_utc(route: Route) -> None:
    create_samples(route.source, "timestamp", ["'2024-03-10 02:30'"])

    with override_database_settings(route.target, timezone="America/New_York"):
        route.load("samples", columns={"v": "timestamptz"})

    assert route.target.fetch_value("select v = '2024-03-10 02:30+00' from samples")


def test_null_array_elements_are_preserved_with_array_nulls_off(
    tailrace: Tailrace, source: Schema, target: Schema
) -> None:
    create_large_orders(source)
    source.execute("alter table orders add tags text[] default array[null, 'NULL']")

    with override_database_settings(target, array_nulls="off"):
        tailrace.run(build_job(source)).expect()

    assert target.fetch_column("select distinct tags from orders") == [[None, "NULL"]]


def test_a_source_in_win1251(route: Route, postgres: Postgres, schema: str) -> None:
    win1251_database = postgres.create_database(schema, "encoding 'WIN1251' locale 'C'").create_schema(schema)
    characters = bytes(byte for byte in range(1, 256) if byte != 0x98).decode("cp1251")
    win1251_database.execute('create table "Счета" as select %s::text as "Имя"', [characters])
    route.tailrace.connections["source"] = win1251_database.url

    route.load("Счета")

    assert route.target.fetch_column('select "Имя" from "Счета"') == [characters]


@pytest.mark.parametrize("load_path", ["segments", "copy"])
def test_a_greenplum_target_in_win1251(
    tailrace: Tailrace, source: Schema, greenplum: Greenplum, schema: str, load_path: str
) -> None:
    win1251_database = greenplum.create_database(schema, "encoding 'WIN1251' lc_collate 'C' lc_ctype 'C'")
    tailrace.connections["dwh"] = win1251_database.url
    create_samples(source, "text", ["'Ёж €'"])
    tailrace.run(build_job(source, "samples", load_path=load_path)).expect()
    source.execute("insert into samples values (42, '😀')")

    assert_table_failed(tailrace.run(build_job(source, "samples", load_path=load_path)), "id=42", "WIN1251")

    assert win1251_database.fetch_column(f"select v from {schema}.samples") == ["Ёж €"]


@pytest.mark.parametrize(
    ("source_type", "target_type", "exact_value", "lossy_value"),
    [
        ("numeric", "numeric(6,2)", "1.25", "1.255"),
        ("text", "varchar(3)", "'abc'", "'abc '"),
        ("timestamp", "timestamp(0)", "'2024-01-01 10:00:00'", "'2024-01-01 10:00:00.5'"),
        ("text", "integer", "'12'", "'twelve'"),
    ],
)
def test_a_value_that_the_configured_type_would_change_is_an_error(
    route: Route, source_type: str, target_type: str, exact_value: str, lossy_value: str
) -> None:
    create_samples(route.source, source_type, [exact_value, lossy_value, exact_value])

    result = route.run("samples", columns={"v": target_type})

    assert_table_failed(result, quote("v"), "id=42")
    assert route.target.list_tables() == []


@pytest.mark.parametrize("load_path", ["native", "segments", "copy"])
def test_a_value_that_greenplum_cannot_hold_is_an_error_until_its_column_is_text(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema, load_path: str
) -> None:
    create_samples(source, "numeric", ["1", "'Infinity'", "3"])

    result = tailrace.run(build_job(source, "samples", load_path=load_path))
    if greenplum_target.is_cloudberry:
        # Its numeric has infinities, so the value must load unchanged.
        result.expect()
        assert get_column_types(greenplum_target, "samples")["v"] == "numeric"
        assert_same_values(source, greenplum_target, "samples")
        return
    assert_table_failed(result, quote("v"), "id=42")
    tailrace.run(build_job(source, "samples", load_path=load_path, columns={"v": "text"})).expect()

    assert greenplum_target.fetch_column("select v from samples order by id") == ["1", "Infinity", "3"]
