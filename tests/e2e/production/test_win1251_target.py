"""A character that the target's encoding lacks rejects its row, and no other."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from harness import Database, Schema, Tailrace, create_temporary_schema
from harness.assertions import assert_table_failed
from harness.jobs import Json, build_job
from harness.postmaster import DatabaseServer

NAMES = {1: "Тверь", 2: "Café", 3: "Ёж €", 4: "😀", 5: None}
ENCODABLE_ROWS = [(1, "Тверь"), (3, "Ёж €"), (5, None)]


@pytest.fixture(scope="session", params=["greenplum", "postgres"])
def win1251_database(request: pytest.FixtureRequest) -> Database:
    server: DatabaseServer = request.getfixturevalue(request.param)
    return server.create_database("win1251", "encoding 'WIN1251' lc_collate 'C' lc_ctype 'C'")


@pytest.fixture
def target(win1251_database: Database, schema: str, tailrace: Tailrace, source: Schema) -> Iterator[Schema]:
    """The source has `places`."""
    source.execute("create table places (id integer primary key, name text)")
    source.execute("insert into places select * from unnest(%s::int[], %s::text[])", [[*NAMES], [*NAMES.values()]])
    with create_temporary_schema(win1251_database, schema, tailrace) as temporary_schema:
        tailrace.connections["dwh"] = temporary_schema.url
        yield temporary_schema


def assert_rejected(target: Schema) -> None:
    """`rejects` has the character's code as plain text, since `->>` would fail on a JSON escape for it."""
    assert target.fetch_rows("select id, name from places order by id") == ENCODABLE_ROWS
    rejects = target.fetch_rows("""select "row"->>'id', "row"->>'name', reason from tailrace.rejects order by 1""")
    assert [(row_id, name) for row_id, name, _ in rejects] == [("2", r"Caf\u00e9"), ("4", r"\U0001f600")]
    assert all("WIN1251" in reason for _, _, reason in rejects)


@pytest.mark.parametrize(
    "keys", [{}, {"split_rows": 2}, {"mode": "merge", "key": "name"}], ids=["direct", "staged", "in the key"]
)
def test_only_unencodable_rows_are_rejected(tailrace: Tailrace, source: Schema, target: Schema, keys: Json) -> None:
    report = tailrace.run(build_job(source, "places", max_rejects=2, **keys)).expect().table

    assert (report["rows"], report["rejected"]) == (3, 2)
    assert_rejected(target)


@pytest.mark.parametrize("win1251_database", ["greenplum"], indirect=True)
def test_a_load_through_the_segments_rejects_unencodable_rows(
    tailrace: Tailrace, source: Schema, target: Schema
) -> None:
    assert (
        tailrace.run(build_job(source, "places", max_rejects=2, load_path="segments")).expect().table["rejected"] == 2
    )

    assert_rejected(target)


def test_a_reject_reason_escapes_an_unencodable_character(tailrace: Tailrace, target: Schema, tmp_path: Path) -> None:
    (tmp_path / "counts.csv").write_text("id,amount\n1,10\n2,é\n", encoding="utf-8")
    tailrace.connections["files"] = tmp_path.as_uri()
    columns = {"id": "integer", "amount": "integer"}
    entry = {"from": "counts.csv", "into": target.qualify_table("counts"), "columns": columns, "max_rejects": 1}

    tailrace.run({"source": "files", "tables": [entry | {"mode": "replace"}]}).expect()

    assert target.fetch_rows("select id, amount from counts") == [(1, 10)]
    assert r"\u00e9" in target.fetch_value("select reason from tailrace.rejects")


def test_more_unencodable_rows_than_max_rejects_fail_the_table(
    tailrace: Tailrace, source: Schema, target: Schema
) -> None:
    assert_table_failed(tailrace.run(build_job(source, "places", max_rejects=1)), "max_rejects", "WIN1251")

    assert target.list_tables() == []
