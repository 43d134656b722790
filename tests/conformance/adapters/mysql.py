"""MariaDB and MySQL as sources."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import pytest

from conformance.protocols import Columns, Keys, LogicalType, Row
from harness import MySqlDatabase, MySqlServer

_TYPES = {
    LogicalType.SMALLINT: "smallint",
    LogicalType.INTEGER: "int",
    LogicalType.BIGINT: "bigint",
    LogicalType.DECIMAL: "decimal(28,6)",
    LogicalType.REAL: "float",
    LogicalType.DOUBLE: "double",
    LogicalType.TEXT: "text",
    LogicalType.BYTES: "blob",
    LogicalType.DATE: "date",
    LogicalType.TIMESTAMP: "datetime(6)",
    LogicalType.TIMESTAMPTZ: "timestamp(6) null",
}


@dataclass(frozen=True)
class Tables:
    database: MySqlDatabase

    logical_types = frozenset(_TYPES)
    has_cursors = True

    @property
    def port(self) -> int:
        return self.database.port

    def build_connection(self, port: int | None) -> Keys:
        return {"url": replace(self.database, port=port or self.port).url}

    def create(self, table: str, columns: Columns) -> None:
        definitions = ", ".join(f"{name} {_TYPES[logical_type]}" for name, logical_type in columns.items())
        self.database.execute(f"create table {table} ({definitions}, primary key (id))")

    def insert(self, table: str, columns: Columns, rows: Sequence[Row]) -> None:
        self.database.insert(table, _convert_to_utc(rows))

    def update(self, table: str, columns: Columns, rows: Sequence[Row]) -> None:
        self.database.insert(table, _convert_to_utc(rows), verb="replace")

    def build_read_options(self, table: str, columns: Columns) -> Keys:
        return {"from": self.database.qualify_table(table)}


def _convert_to_utc(rows: Sequence[Row]) -> list[Row]:
    """Converts aware datetimes to UTC, because the client drops the time zone."""
    return [
        tuple(value.astimezone(UTC) if isinstance(value, datetime) and value.tzinfo else value for value in row)
        for row in rows
    ]


def _open_tables(server: MySqlServer) -> Iterator[Tables]:
    yield Tables(server.create_database("conformance"))
    server.admin.execute("drop database conformance")


def open_mariadb(request: pytest.FixtureRequest) -> Iterator[Tables]:
    return _open_tables(request.getfixturevalue("mariadb"))


def open_mysql(request: pytest.FixtureRequest) -> Iterator[Tables]:
    return _open_tables(request.getfixturevalue("mysql"))
