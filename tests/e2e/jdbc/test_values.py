"""Each driver's types get the documented target types, and their values arrive exactly."""

import pytest

from e2e.jdbc.jdbc_source import JdbcSource, Samples, parametrize_databases
from harness import Schema
from harness.assertions import assert_same_values, assert_table_failed
from harness.jdbc import build_jdbc_connection

TIMESTAMP = "timestamp without time zone"
TIME = "time without time zone"


def build_quoted_literals(*texts: str, prefix: str = "") -> dict[str, str]:
    return {f"{prefix}'{text}'": text for text in texts}


def build_unquoted_literals(*texts: str) -> dict[str, str]:
    return {text: text for text in texts}


# In the daylight-saving gaps of the worker's zone and of the JVM's.
DST_GAP_TIMESTAMPS = ("2024-03-10 02:30:00", "2024-10-06 02:30:00")
COMMON: Samples = {
    "small": ("smallint", "smallint", build_unquoted_literals("-32768", "32767")),
    "integer": ("int", "integer", build_unquoted_literals("-2147483648", "0")),
    "big": ("bigint", "bigint", build_unquoted_literals("-9223372036854775808", "9223372036854775807")),
    "decimal": (
        "decimal(31,10)",
        "numeric(31,10)",
        build_unquoted_literals("-123456789012345678901.0123456789", "0.0000000001"),
    ),
    "real": ("real", "real", build_unquoted_literals("0.1", "1.1754944e-38")),
    "double": ("double precision", "double precision", build_unquoted_literals("0.30000000000000004", "1e+300")),
    "boolean": ("boolean", "boolean", {"true": "t", "false": "f"}),
    "padded": ("char(3)", "text", {"'a'": "a  "}),
    "text": ("varchar(40)", "text", build_quoted_literals("", "\\N", "\\.", "NULL", "\t\r\n\\", "Ж?😀")),
    "date": ("date", "date", build_quoted_literals("2024-02-29", "1969-12-31", "9999-12-31")),
    "time": ("time", TIME, build_quoted_literals("00:00:00", "23:59:59")),
    "timestamp": ("timestamp", TIMESTAMP, build_quoted_literals(*DST_GAP_TIMESTAMPS, "1969-12-31 23:59:59.5")),
}
JULIAN_ERA_DATES = ("0001-01-01", "1500-03-01", "1582-10-04")
H2_ONLY: Samples = {
    "tiny": ("tinyint", "smallint", build_unquoted_literals("-128")),
    "any number": ("decfloat", "numeric", {"1e40": "1" + "0" * 40, "1.5e-9": "0.0000000015", "'NaN'": "NaN"}),
    "odd double": ("float", "double precision", {"'NaN'": "NaN", "'-Infinity'": "-Infinity", "'4.9e-324'": "5e-324"}),
    "clob": ("clob", "text", build_quoted_literals("", "я" * 70_000)),
    "blob": ("blob", "bytea", {"X''": "\\x", "X'00ff'": "\\x00ff"}),
    "bytes": ("varbinary(256)", "bytea", {f"X'{bytes(range(256)).hex()}'": f"\\x{bytes(range(256)).hex()}"}),
    "old date": (
        "date",
        "date",
        {**build_quoted_literals(*JULIAN_ERA_DATES, "1582-10-10", "20000-01-01"), "'-0043-03-15'": "0044-03-15 BC"},
    ),
    # The first value is also in the daylight-saving gap of the server's time zone.
    "micros": ("timestamp(9)", TIMESTAMP, build_quoted_literals("2024-03-31 02:30:00.000001", "1500-03-01 01:02:03")),
    "fine time": ("time(6)", TIME, build_quoted_literals("23:59:59.999999")),
    "instant": (
        "timestamp with time zone",
        "timestamp with time zone",
        {"'2024-01-01 00:00:00.5+03'": "2023-12-31 21:00:00.5+00"},
    ),
    "zoned time": (
        "time with time zone",
        "time with time zone",
        build_quoted_literals("10:00:00+05:30", "10:00:00-03"),
    ),
    "uuid": ("uuid", "uuid", build_quoted_literals("73114148-1fb7-479e-a4ef-8ca1f522087f")),
    "numbers": ("int array", "integer[]", {"array[1, null]": "{1,NULL}", "array[]": "{}"}),
    "texts": ("varchar array", "text[]", {r"""array['', 'NULL', 'a,"\']""": r'{"","NULL","a,\"\\"}'}),
    "days": ("date array", "date[]", {"array[date '1500-03-01']": "{1500-03-01}"}),
    "enum": ("enum('new')", "text", build_quoted_literals("new")),
}
DERBY_ONLY: Samples = {
    "clob": ("clob", "text", build_quoted_literals("", "я" * 30_000)),
    "long": ("long varchar", "text", build_quoted_literals("long")),
    "blob": ("blob", "bytea", {"cast(X'00ff' as blob)": "\\x00ff"}),
    "bytes": ("varchar(2) for bit data", "bytea", {"X'00ff'": "\\x00ff"}),
    "old date": ("date", "date", build_quoted_literals(*JULIAN_ERA_DATES)),
    "micros": ("timestamp", TIMESTAMP, build_quoted_literals("2024-01-01 00:00:00.000001", "1500-03-01 01:02:03")),
}
AVATICA_ONLY: Samples = {
    "bytes": ("varbinary(2)", "bytea", {"X''": "\\x", "X'00ff'": "\\x00ff"}),
    "millis": ("timestamp", TIMESTAMP, build_quoted_literals("2024-01-01 00:00:00.001")),
}

POSTGRESQL = {
    "numeric": ["'NaN'", "'1.500'", "12345678901234567890123456789012345.1234567890123456789012345"],
    "numeric(3,-2)": ["12300"],
    "float8": ["'-0'", "'5e-324'", "'Infinity'"],
    "real": ["'-0'", "'1e-45'", "'NaN'"],
    "date": ["'infinity'", "'20000-01-01'", "'0001-02-29 BC'", "'1582-10-10'"],
    "timestamp": ["'-infinity'", "'0044-03-15 01:00 BC'", *(f"'{gap}'" for gap in DST_GAP_TIMESTAMPS)],
    "timestamptz": ["'infinity'", "'1582-10-10 01:00+03'", "'2024-03-31 02:30:00.000001+02'"],
    "time": ["'24:00'"],
    "timetz": ["'24:00+03'", "'01:00+15:59'"],
    "boolean": ["true"],
    "bit(3)": ["B'101'"],
    "money": ["1234.56"],
    "oid": ["4294967295"],
    "interval": ["'-1 day +2 hours'"],
    "jsonb": ["""'{"n": 12345678901234567890123}'"""],
    "uuid": ["gen_random_uuid()"],
    "xml": ["'<a>я</a>'"],
    "bytea": [r"'\x005c'", "''"],
    "int[]": ["'[0:1]={1,2}'", "'{{1},{NULL}}'"],
    "timestamptz[]": ["'{infinity,2024-01-01 00:00+03}'"],
    "text[]": [r"array[null, 'NULL', '\']"],
}


@pytest.fixture(autouse=True)
def non_default_time_zones(jdbc_source: JdbcSource) -> None:
    jdbc_source.tailrace.env["TZ"] = "America/New_York"
    jdbc_source.configure(java_options=["-Duser.timezone=Australia/Sydney", "-Duser.language=th", "-Duser.country=TH"])


@pytest.mark.parametrize(
    ("jdbc_source", "samples"),
    [("h2", COMMON | H2_ONLY), ("derby", COMMON | DERBY_ONLY), ("avatica", COMMON | AVATICA_ONLY)],
    ids=["h2", "derby", "avatica"],
    indirect=["jdbc_source"],
)
def test_types_and_values(jdbc_source: JdbcSource, samples: Samples) -> None:
    jdbc_source.create_samples(samples)

    jdbc_source.load("samples")

    jdbc_source.assert_samples(samples)
    jdbc_source.call("verify", "samples").expect()


@parametrize_databases("postgresql")
def test_postgresql_values_that_java_has_no_type_for(jdbc_source: JdbcSource, source: Schema) -> None:
    jdbc_source.create_samples({name: (name, "", dict.fromkeys(values, "")) for name, values in POSTGRESQL.items()})

    jdbc_source.load("samples")

    assert_same_values(source, jdbc_source.target, "samples")
    jdbc_source.call("verify", "samples").expect()


@parametrize_databases("postgresql")
@pytest.mark.parametrize("options", ["", "?prepareThreshold=-1"], ids=["text", "binary"])
def test_postgresql_values_in_either_of_its_formats(jdbc_source: JdbcSource, source: Schema, options: str) -> None:
    source.execute(r"create table mixed as select 258 as n, 1.50 as price, 'Ж?' as name, '\x41ff'::bytea as content")
    jdbc_source.tailrace.connections["source"] = (connection := build_jdbc_connection(source)) | {
        "url": connection["url"] + options
    }

    jdbc_source.load("mixed", columns={"content": "text"})

    assert jdbc_source.target.fetch_rows("select n, price::text, name, content from mixed") == [
        (258, "1.50", "Ж?", r"\x41ff")
    ]


def test_nanoseconds_are_refused_unless_trimmed_or_kept_as_text(jdbc_source: JdbcSource) -> None:
    timestamp = "2024-01-01 23:59:59.999999999"
    jdbc_source.execute(
        'create table "events" ("id" int primary key, "at" timestamp(9), "clock" time(9))',
        f"""insert into "events" values (41, '{timestamp}', '{timestamp[11:]}')""",
    )
    assert_table_failed(jdbc_source.run("events"), '"at"', "id=41", "trim_times")

    as_text = {"into": jdbc_source.target.qualify_table("texts"), "columns": {"at": "text", "clock": "text"}}
    jdbc_source.load_all(
        jdbc_source.build_entry("events", trim_times=True), jdbc_source.build_entry("events", **as_text)
    )

    assert jdbc_source.target.fetch_rows('select "at"::text, clock::text from events') == [
        (timestamp[:-3], timestamp[11:-3])
    ]
    assert jdbc_source.target.fetch_rows('select "at", clock from texts') == [(timestamp, timestamp[11:])]


def test_text_that_the_target_cannot_hold_names_its_column_and_row(jdbc_source: JdbcSource) -> None:
    for table, character in (("half", "D800"), ("nul", "0000")):
        jdbc_source.execute(
            f"""create table "{table}" ("id" int primary key, "v" varchar) as values (41, U&'a\\{character}')"""
        )

    result = jdbc_source.tailrace.run({"tables": [jdbc_source.build_entry("half"), jdbc_source.build_entry("nul")]})

    surrogate_error, nul_error = (table["error"] for table in result.expect(1).report["tables"])
    assert all(part in surrogate_error for part in ('"v"', "id=41", "U+D800")), surrogate_error
    assert all(part in nul_error for part in ('"v"', "id=41", "replace_nul")), nul_error


@parametrize_databases("postgresql")
def test_large_values_that_follow_small_ones_fit_the_default_heap(jdbc_source: JdbcSource, source: Schema) -> None:
    size = "case when n = 1400 then 5 << 20 when n > 1100 then 1 << 20 else 1 end"
    source.execute(f"create view files as select n as id, repeat('x', {size}) as body from generate_series(1, 1400) n")
    jdbc_source.target.execute("create table files (id integer, body text compression lz4)")

    assert jdbc_source.load("files")["retries"] == 0

    totals_query = "select count(*), sum(octet_length(body)), max(octet_length(body)) from files"
    assert jdbc_source.target.fetch_rows(totals_query) == [(1400, 1100 + (304 << 20), 5 << 20)]


@parametrize_databases("avatica")
def test_avatica_times_are_not_truncated_or_shifted_after_the_first_hundred_rows(jdbc_source: JdbcSource) -> None:
    values = ("2024-01-01", "00:30:00.000001", "2024-03-31 02:30:00.123456")
    columns = '"day" date, "clock" time(6), "at" timestamp'
    jdbc_source.execute(f'create table "events" ({columns}) as select {repr(values)[1:-1]} from system_range(1, 150)')

    assert jdbc_source.load("events")["rows"] == 150

    assert jdbc_source.target.fetch_rows('select distinct day::text, clock::text, "at"::text from events') == [values]
