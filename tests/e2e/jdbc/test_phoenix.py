"""Phoenix on HBase, through its query server and the thin driver."""

from collections.abc import Iterator

import pytest

from e2e.jdbc.jdbc_source import JdbcSource, Samples
from harness import Schema, Tailrace
from harness.assertions import assert_contains, assert_table_failed
from harness.jdbc_phoenix import Phoenix

pytestmark = pytest.mark.slow

TIMESTAMP = "timestamp without time zone"
SAMPLE_TIMESTAMP = "2024-03-10 02:30:00.123"
MILLIS = {f"to_date('{SAMPLE_TIMESTAMP}')": SAMPLE_TIMESTAMP}
MICROS = {f"timestamp '{SAMPLE_TIMESTAMP}456'": f"{SAMPLE_TIMESTAMP}456"}
SAMPLES: Samples = {
    "tiny": ("tinyint", "smallint", {"-128": "-128"}),
    "unsigned": ("unsigned_long", "bigint", {"9223372036854775807": "9223372036854775807"}),
    "any number": ("decimal", "numeric", {"1234567890123456789012.345678": "1234567890123456789012.345678"}),
    "money": ("decimal(10,2)", "numeric(10,2)", {"100": "100.00"}),
    "float": ("float", "real", {"0.1": "0.1"}),
    "double": ("double", "double precision", {"0.30000000000000004": "0.30000000000000004"}),
    "boolean": ("boolean", "boolean", {"true": "t"}),
    "text": ("varchar", "text", {r"'Ж\\N''😀'": "Ж\\N'😀"}),
    "bytes": ("varbinary", "bytea", {"decode('00ff', 'HEX')": "\\x00ff"}),
    "date": ("date", TIMESTAMP, MILLIS | {"to_date('1500-03-01 01:02:03')": "1500-03-01 01:02:03"}),
    "time": ("time", TIMESTAMP, MILLIS),
    "timestamp": (
        "timestamp",
        TIMESTAMP,
        MICROS | {"timestamp '1969-12-31 23:59:58.000001'": "1969-12-31 23:59:58.000001"},
    ),
    "unsigned date": ("unsigned_date", TIMESTAMP, MILLIS),
    "unsigned timestamp": ("unsigned_timestamp", TIMESTAMP, MICROS),
    "numbers": ("integer array", "integer[]", {"array[1, 2]": "{1,2}"}),
    "floats": ("float array", "real[]", {"array[0.1]": "{0.1}"}),
    "texts": ("varchar array", "text[]", {"array['a b', null, 'c']": '{"a b",NULL,c}'}),
}


@pytest.fixture(scope="module")
def phoenix() -> Iterator[Phoenix]:
    with Phoenix() as server:
        yield server


@pytest.fixture
def jdbc_source(phoenix: Phoenix, tailrace: Tailrace, postgres_target: Schema) -> JdbcSource:
    """Phoenix has no current schema, so `@` in this source's SQL is replaced with the test's schema."""
    tailrace.connections["source"] = phoenix.build_connection(max_connections=2)
    tailrace.env["TZ"] = "America/New_York"

    def fetch_rows(*statements: str) -> list[tuple[str | None, ...]]:
        return phoenix.fetch_rows(*(sql.replace("@", f'"{postgres_target.schema}".') for sql in statements))

    return JdbcSource(tailrace, postgres_target, fetch_rows, fetch_rows)


def test_types_and_values(jdbc_source: JdbcSource) -> None:
    columns = ", ".join(f'"{name}" {source_type}' for name, (source_type, _, _) in SAMPLES.items())
    cells = [(name, sql) for name, (_, _, values) in SAMPLES.items() for sql in values]
    jdbc_source.execute(
        f'create table @"samples" ("id" integer primary key, {columns})',
        *(f'upsert into @"samples" ("id", "{name}") values ({n}, {sql})' for n, (name, sql) in enumerate(cells)),
    )

    jdbc_source.load("samples")

    jdbc_source.assert_samples(SAMPLES)
    jdbc_source.call("verify", "samples").expect()


@pytest.mark.parametrize("source_type", ["date", "time", "unsigned_date", "timestamp", "unsigned_timestamp"])
def test_a_time_as_key_and_as_cursor(jdbc_source: JdbcSource, source_type: str) -> None:
    def upsert_rows(ids: range) -> None:
        timestamp_template = (
            "timestamp '2024-03-10 02:30:00.000{:03}'"
            if "timestamp" in source_type
            else f"to_date('{SAMPLE_TIMESTAMP[:-3]}{{:03}}')"
        )
        jdbc_source.execute(
            *(
                f'upsert into @"events" values ({timestamp_template.format(n)}, {timestamp_template.format(n)}, {n})'
                for n in ids
            )
        )

    jdbc_source.execute(f'create table @"events" ("k" {source_type} primary key, "at" {source_type}, "id" integer)')
    entries = [
        jdbc_source.build_entry("events", split_rows=10),
        jdbc_source.build_entry("events", into=jdbc_source.target.qualify_table("by_key"), mode="append", cursor="k"),
        jdbc_source.build_entry(
            "events", into=jdbc_source.target.qualify_table("by_column"), mode="merge", cursor="at", lookback="1s"
        ),
    ]
    upsert_rows(range(30))
    assert jdbc_source.load_all(*entries)[0]["splits"] == 3
    upsert_rows(range(30, 33))

    jdbc_source.load_all(*entries)

    for table in ("events", "by_key", "by_column"):
        assert jdbc_source.target.fetch_column(f"select id from {table} order by id") == list(range(33)), table


def test_a_salted_table_with_a_composite_key_in_every_mode(jdbc_source: JdbcSource) -> None:
    def upsert_rows(ids: range, status: str) -> None:
        jdbc_source.execute(*(rf"""upsert into @"orders" values ('a\\''{n % 2}', {n}, '{status}', {n})""" for n in ids))

    columns = '"shop" varchar not null, "id" bigint not null, "facts"."status" varchar, "version" integer'
    jdbc_source.execute(
        f'create table @"orders" ({columns} constraint pk primary key ("shop", "id" desc)) salt_buckets = 2'
    )
    query = f'select "id", "status" from "{jdbc_source.target.schema}"."orders" where "status" <> {{{{ skip }}}}'
    entries = [
        jdbc_source.build_entry(split_rows=50),
        jdbc_source.build_entry(
            into=jdbc_source.target.qualify_table("merged"), mode="merge", cursor="version", deletes=True
        ),
        jdbc_source.build_entry(
            into=jdbc_source.target.qualify_table("shops"), mode="delete_insert", key=["shop"], cursor="version"
        ),
        {"query": query, "into": jdbc_source.target.qualify_table("queried"), "mode": "replace"},
    ]
    job = {"params": {"skip": "it's\\"}, "tables": entries}
    upsert_rows(range(250), "new")
    assert jdbc_source.tailrace.run(job).expect().report["tables"][0]["splits"] == 5
    upsert_rows(range(250, 252), "newer")
    jdbc_source.execute('delete from @"orders" where "id" = 7')

    jdbc_source.tailrace.run(job).expect()

    expected = [(n, "new" if n < 250 else "newer") for n in range(252) if n != 7]
    for table in ("orders", "merged", "shops", "queried"):
        assert jdbc_source.target.fetch_rows(f"select id, status from {table} order by id") == expected, table


def test_times_after_the_first_hundred_rows_keep_their_zone(jdbc_source: JdbcSource) -> None:
    jdbc_source.execute(
        'create table @"events" ("id" integer primary key, "at" timestamp)',
        *(f"""upsert into @"events" values ({n}, timestamp '{SAMPLE_TIMESTAMP}')""" for n in range(150)),
    )

    jdbc_source.load("events")

    assert jdbc_source.target.fetch_rows('select "at"::text, count(*) from events group by 1') == [
        (SAMPLE_TIMESTAMP, 150)
    ]


def test_binary_keys_lose_no_row(jdbc_source: JdbcSource) -> None:
    # Phoenix compares 01 as neither less than nor greater than 0100.
    keys = {"fixed": ["0001", "0100", "7f00", "ff00"], "varying": ["0001", "01", "0100", "ff00"]}
    for table, source_type in (("fixed", "binary(2)"), ("varying", "varbinary")):
        jdbc_source.execute(
            f'create table @"{table}" ("k" {source_type} primary key)',
            *(f"""upsert into @"{table}" values (decode('{key}', 'HEX'))""" for key in keys[table]),
        )

    reports = jdbc_source.load_all(*(jdbc_source.build_entry(table, split_rows=2) for table in keys))

    assert [report["splits"] for report in reports] == [2, 1]
    assert {
        table: jdbc_source.target.fetch_column(f"""select encode(k, 'hex') from "{table}" order by k""")
        for table in keys
    } == keys


def test_a_table_without_a_schema_is_discovered_and_loaded(jdbc_source: JdbcSource, schema: str) -> None:
    name = schema.upper()
    jdbc_source.execute(
        f"create table {name} (id integer primary key, updated_at date)",
        f"upsert into {name} values (1, to_date('{SAMPLE_TIMESTAMP}'))",
    )

    job = jdbc_source.tailrace.call("discover", "source").expect().stdout
    jdbc_source.load_all(
        {"from": name, "into": jdbc_source.target.qualify_table("plain"), "mode": "merge", "cursor": "UPDATED_AT"}
    )

    assert_contains(job, f"from: {name}", "cursor: UPDATED_AT")
    assert "SYSTEM" not in job
    assert jdbc_source.target.fetch_rows('select "ID", "UPDATED_AT"::text from plain') == [(1, SAMPLE_TIMESTAMP)]


def test_an_array_of_dates_which_the_thin_driver_corrupts_is_refused(jdbc_source: JdbcSource) -> None:
    jdbc_source.execute(
        'create table @"visits" ("id" integer primary key, "days" date array)',
        f"""upsert into @"visits" values (41, array[to_date('{SAMPLE_TIMESTAMP}')])""",
    )

    assert_table_failed(jdbc_source.run("visits"), '"days"', "id=41", "garbles")
