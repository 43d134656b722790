"""`encoding` specifies how text in an SQL_ASCII database is decoded."""

from collections.abc import Iterator

import pytest

from harness import Database, Postgres, Result, Schema, Tailrace, create_temporary_schema
from harness.assertions import assert_table_failed
from harness.jobs import build_job
from harness.orders import create_orders

# "Рё" in windows-1251 is also valid UTF-8, for another letter.
CITIES = [(1, "Тверь"), (2, "Ёж\t№ 5\\"), (3, "plain"), (4, None), (5, "Рё")]


@pytest.fixture(scope="session")
def sql_ascii_database(postgres: Postgres) -> Database:
    """PostgreSQL only, since Greenplum cannot create an SQL_ASCII database."""
    return postgres.create_database("sql_ascii", "encoding 'SQL_ASCII' lc_collate 'C' lc_ctype 'C'")


@pytest.fixture
def sql_ascii_source(sql_ascii_database: Database, schema: str, tailrace: Tailrace) -> Iterator[Schema]:
    with create_temporary_schema(sql_ascii_database, schema, tailrace) as temporary_schema:
        tailrace.connections["source"] = temporary_schema.url
        temporary_schema.execute("create table cities (id integer primary key, name text)")
        for city_id, name in CITIES:
            insert_city(temporary_schema, city_id, name)
        yield temporary_schema


def insert_city(sql_ascii_source: Schema, city_id: int, name: str | None, encoding: str = "cp1251") -> None:
    encoded_name = None if name is None else name.encode(encoding)
    sql_ascii_source.execute("insert into cities values (%s, convert_from(%s, 'SQL_ASCII'))", [city_id, encoded_name])


def read_cities(target: Schema) -> list[tuple[object, ...]]:
    return target.fetch_rows("select id, name from cities order by id")


def test_windows_1251_bytes_are_decoded(tailrace: Tailrace, sql_ascii_source: Schema, postgres_target: Schema) -> None:
    cities_job = build_job(sql_ascii_source, "cities", encoding="windows-1251")

    tailrace.run(cities_job).expect()

    assert read_cities(postgres_target) == CITIES
    tailrace.call("verify", tailrace.write_job_file(cities_job)).expect()


def test_every_split_is_decoded(tailrace: Tailrace, sql_ascii_source: Schema, postgres_target: Schema) -> None:
    sql_ascii_source.execute("analyze cities")

    report = (
        tailrace.run(build_job(sql_ascii_source, "cities", encoding="windows-1251", split_by="id", split_rows=2))
        .expect()
        .table
    )

    assert report["splits"] > 1
    assert read_cities(postgres_target) == CITIES


@pytest.mark.parametrize(
    "keys",
    [{"where": "name = {}"}, {"select": "id, coalesce(name, {}) as name", "where": "id in (1, 4)"}],
    ids=["where", "select"],
)
def test_a_literal_must_be_written_as_the_stored_bytes(
    tailrace: Tailrace, sql_ascii_source: Schema, postgres_target: Schema, keys: dict[str, str]
) -> None:
    """The server would not convert a literal's UTF-8 bytes, so they would match no stored text."""

    def run_with_literal(literal: str) -> Result:
        formatted_keys = {key: text.format(literal) for key, text in keys.items()}
        return tailrace.run(
            build_job(sql_ascii_source, "cities", encoding="windows-1251", mode="replace", **formatted_keys)
        )

    run_with_literal(r"convert_from('\xd2e2e5f0fc', 'SQL_ASCII')").expect()
    assert postgres_target.fetch_column("select distinct name from cities") == ["Тверь"]

    assert_table_failed(run_with_literal("'Тверь'"), "ASCII", "convert_from")


def test_a_cursor_must_have_ascii_values(tailrace: Tailrace, sql_ascii_source: Schema, postgres_target: Schema) -> None:
    keys = {"encoding": "windows-1251", "mode": "merge"}
    assert_table_failed(tailrace.run(build_job(sql_ascii_source, "cities", cursor="name", **keys)), "`cursor`", "ASCII")
    assert postgres_target.list_tables() == []

    tailrace.run(build_job(sql_ascii_source, "cities", cursor="id", **keys)).expect()
    insert_city(sql_ascii_source, 6, "Ярославль")
    tailrace.run(build_job(sql_ascii_source, "cities", cursor="id", **keys)).expect()

    assert read_cities(postgres_target) == [*CITIES, (6, "Ярославль")]


def test_each_entry_has_its_own_encoding(tailrace: Tailrace, sql_ascii_source: Schema, postgres_target: Schema) -> None:
    """With one connection, each table is read by the session that read the one before."""
    insert_city(sql_ascii_source, 6, "Омск", "koi8-r")
    insert_city(sql_ascii_source, 7, "Уфа", "utf-8")
    tailrace.connections["source"] = {"url": sql_ascii_source.url, "max_connections": 1}
    keys_by_table = {
        "windows": {"where": "id = 1", "encoding": "windows-1251"},
        "koi": {"where": "id = 6", "encoding": "koi8-r"},
        "unicode": {"where": "id = 7"},
    }
    entries = [
        {"from": sql_ascii_source.qualify_table("cities"), "into": sql_ascii_source.qualify_table(name), **keys}
        for name, keys in keys_by_table.items()
    ]

    tailrace.run({"defaults": {"mode": "replace"}, "tables": entries}).expect()

    assert [postgres_target.fetch_value(f"select name from {name}") for name in keys_by_table] == [
        "Тверь",
        "Омск",
        "Уфа",
    ]


def test_without_encoding_the_error_names_it(
    tailrace: Tailrace, sql_ascii_source: Schema, postgres_target: Schema
) -> None:
    assert_table_failed(tailrace.run(build_job(sql_ascii_source, "cities")), "`encoding")

    assert postgres_target.list_tables() == []


def test_encoding_is_rejected_unless_the_database_is_sql_ascii(
    tailrace: Tailrace, source: Schema, postgres_target: Schema
) -> None:
    create_orders(source)

    assert_table_failed(tailrace.run(build_job(source, encoding="windows-1251")), "`encoding", "SQL_ASCII")

    assert postgres_target.list_tables() == []
