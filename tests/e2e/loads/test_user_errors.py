"""A user error produces a short message with the cause and the remedy: never a panic, and never a password."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pytest

from harness import Database, Postgres, Result, Schema, Tailrace, allocate_port
from harness.assertions import assert_contains, assert_copied
from harness.error_output import PASSWORD, SECRET, assert_error_message
from harness.jobs import Json, build_entry, build_job
from harness.orders import create_orders

JOB_HEADER = "source: source\ntarget: dwh\n"
URL = f"postgres://me:{SECRET}@127.0.0.1:{allocate_port()}/db"

# A job's text, and what the message must mention.
INVALID_JOBS = {
    "empty": ("", ["no tables"]),
    "not a map": ("just words", ["line 1"]),
    "broken yaml": (JOB_HEADER + "tables:\n  - from: [a.b\n", ["line"]),
    "tab": (JOB_HEADER + "tables:\n\t- from: a.b\n", ["line 4"]),
    "unknown key": (JOB_HEADER + "tables:\n  - from: a.b\n    spilt_by: id\n", ["line 5", "spilt_by", '"split_by"']),
    "unknown top key": (JOB_HEADER + "tabels: []\n", ["line 3", '"tables"']),
    "repeated key": (JOB_HEADER + "tables:\n  - from: a.b\n    from: a.c\n", ["line 5", "from"]),
    "unknown value": (JOB_HEADER + "tables:\n  - {from: a.b, mode: upsert}\n", ["line 4", "upsert", "merge"]),
    "zero": (JOB_HEADER + "tables:\n  - {from: a.b, split_rows: 0}\n", ["line 4"]),
    "bare name": (JOB_HEADER + "tables:\n  - a.b\n", ["line 4", "from"]),
    "not a type": (JOB_HEADER + "tables: [{from: a.b, columns: {id: 'int; drop'}}]", ["line 3", "not a type"]),
    "no target": ("source: source\ntables: [{from: a.b}]", ["`target`", "missing"]),
    "from and query": (JOB_HEADER + "tables: [{from: a.b, query: select 1, mode: append}]", ["`from` or `query`"]),
    "query without into": (JOB_HEADER + "tables: [{query: select 1, mode: append}]", ["`into`"]),
    "where without mode": (JOB_HEADER + "tables: [{from: a.b, where: id > 1}]", ["a.b", "`mode`"]),
    "two statements": (JOB_HEADER + "tables: [{query: 'select 1; select 2', into: a.b, mode: append}]", ["`query`"]),
    "one target twice": (
        JOB_HEADER + "tables: [{from: a.b, into: x.y}, {from: a.c, into: x.y}]",
        ["a.b", "a.c", "x.y"],
    ),
    "unknown placeholder": (JOB_HEADER + "tables: [{from: a.b, into: 'x.{tabel}'}]", ["{table}"]),
    "unknown param": (JOB_HEADER + "tables: [{from: a.b, mode: append, where: 'd = {{ day }}'}]", ["day", "`params`"]),
    "password on the bad line": (f"target: dwh\nsource: [{URL}\n", ["line"]),
    "password as a key": (f"{JOB_HEADER}tables: [{{{URL}}}]", ["line 3"]),
    "bad port": (f"source: {URL.replace('/db', 'x/db')}\ntarget: dwh\ntables: [{{from: a.b}}]", ["port"]),
    "no scheme": (f"source: 'user=me password={SECRET}'\ntarget: dwh\ntables: [{{from: a.b}}]", ["postgres://"]),
}


def run_without_json(tailrace: Tailrace, content: Json | str | Path, *arguments: str) -> Result:
    """Runs the job with human-readable output."""
    return tailrace.call("run", tailrace.write_job_file(content), *arguments)


@pytest.fixture(scope="module")
def password_database() -> Iterator[Database]:
    """A database that requires a password, with the credentials of the role "me"."""
    with Postgres(hba=["host all me 127.0.0.1/32 scram-sha-256"]) as server:
        server.admin.execute("create table orders as select 1 as id")
        yield server.admin.create_role("me", "superuser", password=PASSWORD)


@pytest.mark.parametrize("command", ["check", "run"])
@pytest.mark.parametrize("case", INVALID_JOBS)
def test_an_invalid_job_file(tailrace: Tailrace, command: str, case: str) -> None:
    text, fragments = INVALID_JOBS[case]
    file = tailrace.write_job_file(text)

    result = tailrace.call(command, file)

    assert_error_message(result, 2, *fragments)
    assert result.stdout == ""


def test_a_job_file_that_cannot_be_read(tailrace: Tailrace, tmp_path: Path) -> None:
    cp1251_file = tmp_path / "legacy.yaml"
    cp1251_file.write_bytes("name: заказы".encode("cp1251"))

    assert_error_message(run_without_json(tailrace, tmp_path / "absent.yaml"), 2, "absent.yaml", "No such file")
    assert_error_message(run_without_json(tailrace, tmp_path), 2, str(tmp_path), "directory")
    assert_error_message(run_without_json(tailrace, cp1251_file), 2, "legacy.yaml", "UTF-8")


def test_check_needs_no_database(tailrace: Tailrace) -> None:
    result = tailrace.call("check", tailrace.write_job_file({"source": URL, "tables": [{"from": "shop.*"}]})).expect()

    assert SECRET not in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("arguments", "fragments"),
    [
        ([], ["--param day="]),
        (["--param", "day"], ["--param", "="]),
        (["--param", "day=1", "--param", "dya=2"], ["dya", "`params`"]),
        (["--param", "day=1", "--slots", "0"], ["--slots"]),
        (["--param", "day=1", "--run-id", ""], ["run"]),
        (["--adpot"], ["--adopt"]),
    ],
    ids=lambda words: " ".join(words),
)
def test_invalid_arguments(tailrace: Tailrace, arguments: list[str], fragments: list[str]) -> None:
    content = {"source": URL, "target": f"{URL}2", "params": {"day": None}, "tables": [{"from": "a.b"}]}

    assert_error_message(run_without_json(tailrace, content, *arguments), 2, *fragments)


@pytest.mark.parametrize(
    ("connection", "fragments"),
    [
        (None, ['"source"', "--connections", "TAILRACE_CONN_SOURCE"]),
        ({"url": URL, "max_conections": 2}, ["max_connections"]),
        (URL.replace("postgres:", "oracle:"), ["oracle", "postgres://"]),
        (f"{URL}?sslmode=strict", ["sslmode", "verify-full"]),
        (URL.replace("/db", "/${NOT_SET}"), ["NOT_SET"]),
    ],
    ids=["unknown name", "unknown setting", "unknown scheme", "unknown sslmode", "unset variable"],
)
def test_an_invalid_connection(
    tailrace: Tailrace, postgres_target: Schema, connection: Json | str | None, fragments: list[str]
) -> None:
    if connection:
        tailrace.connections["source"] = connection

    assert_error_message(run_without_json(tailrace, build_job(postgres_target)), 2, *fragments)


@pytest.mark.parametrize("side", ["source", "dwh"])
def test_a_wrong_password(
    tailrace: Tailrace, source: Schema, postgres_target: Schema, password_database: Database, side: str
) -> None:
    create_orders(source)
    tailrace.connections[side] = replace(password_database, password=SECRET).url

    assert_error_message(
        run_without_json(tailrace, build_job(source)),
        1,
        f"connection {side}",
        "password authentication failed",
        "check",
    )
    assert postgres_target.list_tables() == []


def test_no_password(tailrace: Tailrace, postgres_target: Schema, password_database: Database, tmp_path: Path) -> None:
    # The developer's own ~/.pgpass must not supply one.
    tailrace.env["HOME"] = str(tmp_path)
    tailrace.connections["source"] = replace(password_database, password=None).url

    assert_error_message(run_without_json(tailrace, build_job(postgres_target)), 1, "connection source", "password")


def test_a_missing_database(tailrace: Tailrace, postgres_target: Schema, password_database: Database) -> None:
    tailrace.connections["source"] = replace(password_database, database="shpo").url

    assert_error_message(run_without_json(tailrace, build_job(postgres_target)), 1, "shpo", "does not exist", "URL")


@pytest.mark.parametrize("side", ["source", "target"])
def test_a_closed_port_is_reported_once_for_all_its_tables(
    tailrace: Tailrace, source: Schema, postgres_target: Schema, side: str
) -> None:
    tables = [f"orders_{number}" for number in range(3)]
    for table in tables:
        create_orders(source, 1, table)

    result = run_without_json(tailrace, {side: URL, "tables": [build_entry(source, table) for table in tables]})

    assert_error_message(result, 1, "cannot reach", URL.partition("@")[2], "refused", "host and port")


@pytest.mark.parametrize("password_location", ["job", "file", "variable", "expanded"])
def test_a_correct_password_works_from_each_location_and_is_never_printed(
    tailrace: Tailrace, postgres_target: Schema, password_database: Database, password_location: str
) -> None:
    content: Json = {"tables": [{"from": "public.orders", "into": postgres_target.qualify_table("orders")}]}
    if password_location == "job":
        content["source"] = password_database.url
    elif password_location == "file":
        tailrace.connections["source"] = password_database.url
    elif password_location == "variable":
        tailrace.env["TAILRACE_CONN_SOURCE"] = password_database.url
    else:
        tailrace.connections["source"] = password_database.url.replace(
            password_database.url.partition("@")[0], "postgres://me:${SHOP}"
        )
        tailrace.env["SHOP"] = PASSWORD

    result = tailrace.run(content, env={"TAILRACE_LOG": "trace"}).expect()

    assert_copied(password_database, postgres_target)
    ledger_records = postgres_target.fetch_column("select l::text from tailrace.ledger l")
    assert SECRET not in "".join([result.stdout, result.stderr, *ledger_records])


@pytest.mark.parametrize(
    ("table", "keys", "fragments"),
    [
        ("ordres", {}, ["ordres", "does not exist", "did you mean"]),
        ("Orders", {}, ["Orders", "did you mean"]),
        ("invoices_*", {}, ["invoices_*", "matches no table"]),
        ("orders", {"select": ["id", "totl"]}, ["`select`", "totl", 'did you mean "total"']),
        ("orders", {"select": "id, totl"}, ["totl", "total"]),
        ("orders", {"where": "totl > 1", "mode": "replace"}, ["totl", "total"]),
        ("orders", {"where": "id >", "mode": "replace"}, ["syntax error", "`where`"]),
        ("orders", {"split_by": "idd"}, ["`split_by`", "idd", 'did you mean "id"']),
        ("orders", {"columns": {"totl": "text"}}, ["`columns`", "totl"]),
        ("orders", {"columns": {"note": "string"}}, ["string", "`columns`"]),
        ("orders", {"distributed_by": "idd"}, ["`distributed_by`", "idd"]),
        ("orders", {"replace_where": "dya = '2024-01-01'"}, ["dya", "`replace_where`"]),
    ],
    ids=lambda value: "" if isinstance(value, list) else str(value),
)
def test_a_missing_table_or_column(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema, table: str, keys: Json, fragments: list[str]
) -> None:
    create_orders(source, 5)

    assert_error_message(run_without_json(tailrace, build_job(source, table, **keys)), 1, *fragments)
    assert greenplum_target.list_tables() == []


def test_a_table_named_without_its_schema(tailrace: Tailrace, source: Schema, postgres_target: Schema) -> None:
    create_orders(source, 5)

    assert_error_message(
        run_without_json(tailrace, {"tables": [{"from": "orders"}]}),
        1,
        f'did you mean "{source.qualify_table("orders")}"',
    )


def test_a_target_that_is_a_view(tailrace: Tailrace, source: Schema, target: Schema) -> None:
    create_orders(source, 5)
    target.execute("create view orders as select 1 as id")

    assert_error_message(run_without_json(tailrace, build_job(source)), 1, "not a table", "`into`")


def test_a_table_cannot_replace_itself_under_another_connection_name(tailrace: Tailrace, source: Schema) -> None:
    create_orders(source, 5)
    tailrace.connections["dwh"] = source.url

    result = run_without_json(tailrace, build_job(source, mode="replace", where="id = 1"), "--adopt")

    assert source.count_rows("orders") == 5
    assert result.code != 0
    assert_contains(result.stderr, "itself", "`into`")


def test_an_unreachable_coordinator(tailrace: Tailrace) -> None:
    address = f"127.0.0.1:{allocate_port()}"

    assert_error_message(tailrace.call("runs", "--coordinator", f"http://{address}"), 1, address, "refused")
