"""PostgreSQL and Greenplum, each as a source and as a sink."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pytest

from conformance.protocols import Columns, Keys, LogicalType, Row
from harness import Schema
from harness.postmaster import DatabaseServer


@dataclass(frozen=True)
class Tables:
    schema: Schema
    load_path: str = "copy"
    read_path: str = "copy"

    logical_types = frozenset(LogicalType)
    has_cursors = True
    modes = ("replace", "append", "merge")
    failpoints = (
        "transfer.chunk",
        *(f"{step}.{side}_commit" for step in ("prepare", "write", "publish") for side in ("before", "after")),
    )

    @property
    def port(self) -> int:
        return self.schema.port

    def build_connection(self, port: int | None) -> Keys:
        return {"url": replace(self.schema, port=port or self.port).url}

    def create(self, table: str, columns: Columns) -> None:
        definitions = ", ".join(f"{name} {logical_type.value}" for name, logical_type in columns.items())
        self.schema.execute(f"create table {table} ({definitions}, primary key (id))")

    def insert(self, table: str, columns: Columns, rows: Sequence[Row]) -> None:
        with self.schema.connect() as connection, connection.cursor().copy(f"copy {table} from stdin") as copy:
            for row in rows:
                copy.write_row(row)
        self.schema.execute(f"analyze {table}")

    def update(self, table: str, columns: Columns, rows: Sequence[Row]) -> None:
        self.schema.execute(f"delete from {table} where id = any(%s)", [[row[0] for row in rows]])
        self.insert(table, columns, rows)

    def build_read_options(self, table: str, columns: Columns) -> Keys:
        return {
            "from": self.schema.qualify_table(table),
            **({"read_path": self.read_path} if self.schema.is_greenplum else {}),
        }

    def build_write_options(self, table: str) -> Keys:
        return {"into": self.schema.qualify_table(table), "load_path": self.load_path}

    def fetch_rows(self, table: str, columns: Columns) -> list[Row]:
        if not self.schema.has_table(table):
            return []
        # Uses the binary format, so that floats are not rounded.
        with self.schema.connect() as connection:
            return connection.execute(f"select {', '.join(columns)} from {table}", binary=True).fetchall()


def _open_tables(server: DatabaseServer, **paths: str) -> Iterator[Tables]:
    schema = server.get_database("dwh").create_schema(f"conformance_{uuid.uuid4().hex[:10]}")
    yield Tables(schema, **paths)
    schema.terminate_other_sessions()
    schema.execute(f"drop schema if exists {schema.schema}, tailrace cascade")


def open_postgres(request: pytest.FixtureRequest) -> Iterator[Tables]:
    return _open_tables(request.getfixturevalue("postgres"))


def open_greenplum(request: pytest.FixtureRequest) -> Iterator[Tables]:
    return _open_tables(request.getfixturevalue("greenplum"), load_path="native", read_path="segments")


def open_greenplum_with_text(request: pytest.FixtureRequest) -> Iterator[Tables]:
    return _open_tables(request.getfixturevalue("greenplum"), load_path="segments")


def open_greenplum_with_copy(request: pytest.FixtureRequest) -> Iterator[Tables]:
    return _open_tables(request.getfixturevalue("greenplum"))
