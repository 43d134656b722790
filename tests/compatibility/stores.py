"""Copying records out of the places where Tailrace stores them, and back in."""

import base64
import json
import re
import shutil
import subprocess
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from compatibility.environment import CLICKHOUSE_DATABASES, ETCD_PREFIX, Environment
from compatibility.placeholders import insert_placeholders, resolve_placeholders
from compatibility.records import Record
from harness import Database, quote
from harness.clickhouse_database import ClickHouseDatabase
from harness.postgres import find_postgres_home


def dump_records(environment: Environment) -> list[Record]:
    """Everything in the environment's targets, its source directory and etcd, with placeholders."""
    records: list[Record] = []
    if environment.has_resource("landing"):
        records += _dump_directory("source_file", environment.landing)
    if environment.has_resource("warehouse"):
        records += _dump_postgres_schema(environment.warehouse)
        records += dump_postgres_rows(environment.warehouse)
    if environment.has_resource("clickhouse"):
        records += _dump_clickhouse(environment.clickhouse)
    if environment.has_resource("lake"):
        records += _dump_directory("target_file", environment.lake)
    if environment.has_resource("etcd"):
        for key, value in environment.etcd.read_keys(ETCD_PREFIX).items():
            records.append(Record("etcd", key.removeprefix(ETCD_PREFIX), _decode_if_text(value)))
    return insert_placeholders(environment, records)


def restore_records(environment: Environment, records: list[Record]) -> None:
    """Fills the empty targets, and replaces the source directory's files."""
    if environment.has_resource("landing"):
        shutil.rmtree(environment.landing)
    # Placeholders refer to these tables' oids and these files' inode numbers.
    for record in records:
        if record.kind == "source_file":
            environment.write_source_file(record.name, record.value)
    if statements := [record.value for record in records if record.kind == "postgres_ddl"]:
        environment.warehouse.execute(";".join(statements))

    records = resolve_placeholders(environment, records)
    if rows := [record for record in records if record.kind == "postgres_row"]:
        _insert_postgres_rows(environment.warehouse, rows)
    for record in records:
        match record.kind:
            case "clickhouse_ddl":
                environment.clickhouse.execute("CREATE DATABASE IF NOT EXISTS tailrace", record.value)
            case "clickhouse_row":
                _insert_clickhouse_row(environment.clickhouse, record)
            case "target_file":
                file = environment.lake / record.name
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(_encode_if_text(record.value))
            # The other keys are leased, so they expire with the processes that wrote them.
            case "etcd" if record.name.startswith(("/runs/", "/parts/")):
                _put_etcd_key(environment.etcd.url, ETCD_PREFIX + record.name, _encode_if_text(record.value))


def dump_postgres_rows(database: Database) -> Iterator[Record]:
    tables = """
        select c.oid::regclass::text, array_agg(attname::text order by attnum)
        from pg_class c join pg_namespace n on n.oid = relnamespace join pg_attribute on attrelid = c.oid
        where nspname in ('raw', 'tailrace') and relkind = 'r' and attnum > 0 and not attisdropped
        group by 1 order by 1"""
    with database.connect() as connection:
        connection.execute("set timezone = 'UTC'")
        for table, columns in connection.execute(tables).fetchall():
            select_list = ", ".join(f"{quote(column)}::text" for column in columns)
            for row in sorted(connection.execute(f"select {select_list} from {table}").fetchall(), key=str):
                yield Record("postgres_row", table, dict(zip(columns, row, strict=True)))


def _dump_postgres_schema(database: Database) -> Iterator[Record]:
    command = [str(find_postgres_home() / "bin/pg_dump"), "--schema-only", "--no-owner", database.url]
    script = subprocess.run(command, check=True, capture_output=True, text=True, timeout=60).stdout
    for statement in re.findall(r"^(?:CREATE|ALTER) .*?(?=;$)", script, re.MULTILINE | re.DOTALL):
        yield Record("postgres_ddl", "", " ".join(statement.split()))


def _insert_postgres_rows(database: Database, records: list[Record]) -> None:
    with database.connect(autocommit=False) as connection:
        for record in records:
            columns = ", ".join(map(quote, record.value))
            with connection.cursor().copy(f"copy {record.name} ({columns}) from stdin") as copy:
                copy.write_row(list(record.value.values()))


def _dump_clickhouse(database: ClickHouseDatabase) -> Iterator[Record]:
    for name in CLICKHOUSE_DATABASES:
        for table in database.with_name(name).list_tables():
            qualified_name = f"{name}.`{table}`"
            # The journal identifies a table by its UUID, which the restored table therefore keeps.
            statement = database.post(
                f"SHOW CREATE TABLE {qualified_name} FORMAT TSVRaw",
                show_table_uuid_in_table_create_query_if_not_nil="1",
            )
            yield Record("clickhouse_ddl", "", " ".join(statement.decode().split()))
            rows = database.post(
                f"SELECT * FROM {qualified_name} FORMAT JSONEachRow", output_format_json_quote_64bit_integers="1"
            )
            for line in sorted(rows.splitlines()):
                yield Record("clickhouse_row", qualified_name, json.loads(line, parse_int=str))


def _insert_clickhouse_row(database: ClickHouseDatabase, record: Record) -> None:
    # The server remembers a journal record's key as its token, and so drops a second record with that key.
    settings = {"insert_deduplication_token": record.value["key"]} if record.name == "tailrace.`records`" else {}
    database.post(f"INSERT INTO {record.name} FORMAT JSONEachRow {json.dumps(record.value)}", **settings)


def _dump_directory(kind: str, directory: Path) -> Iterator[Record]:
    for file in sorted(directory.rglob("*")):
        if file.is_file():
            yield Record(kind, str(file.relative_to(directory)), _decode_if_text(file.read_bytes()))


def _put_etcd_key(url: str, key: str, value: bytes) -> None:
    """Uses the HTTP gateway, because a command line cannot carry a value with zero bytes."""
    body = {"key": base64.b64encode(key.encode()).decode(), "value": base64.b64encode(value).decode()}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.open(f"{url}/v3/kv/put", json.dumps(body).encode(), timeout=60).close()


def _decode_if_text(content: bytes) -> str | bytes:
    try:
        return content.decode()
    except UnicodeDecodeError:
        return content


def _encode_if_text(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content
