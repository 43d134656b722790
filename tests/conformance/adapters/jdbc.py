"""Sources behind the JDBC bridge: H2, Derby, Avatica, and PostgreSQL with its JDBC driver."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import pytest

from conformance.adapters import postgres
from conformance.protocols import Columns, Keys, LogicalType, Row
from harness.jdbc import H2, Avatica, Derby, JdbcServer, build_jdbc_connection

_H2_TYPES = {logical_type: logical_type.value for logical_type in LogicalType} | {
    LogicalType.TEXT: "varchar(400)",
    LogicalType.BYTES: "varbinary(200)",
    LogicalType.TIMESTAMPTZ: "timestamp with time zone",
}
_DERBY_TYPES = {
    logical_type: name
    for logical_type, name in _H2_TYPES.items()
    if logical_type not in (LogicalType.TIMESTAMPTZ, LogicalType.UUID)
} | {LogicalType.BYTES: "varchar(200) for bit data"}
_AVATICA_TYPES = {
    logical_type: _H2_TYPES[logical_type]
    for logical_type in set(LogicalType) - {LogicalType.TIMESTAMPTZ, LogicalType.UUID}
}


@dataclass(frozen=True)
class Tables:
    server: JdbcServer
    types: Mapping[LogicalType, str]

    has_cursors = True

    @property
    def logical_types(self) -> Collection[LogicalType]:
        return self.types.keys()

    @property
    def port(self) -> int:
        return self.server.port

    def build_connection(self, port: int | None) -> Keys:
        return self.server.build_connection(port)

    def create(self, table: str, columns: Columns) -> None:
        definitions = ", ".join(f'"{name}" {self.types[logical_type]}' for name, logical_type in columns.items())
        self.server.execute(f'create table "{table}" ({definitions}, primary key ("id"))')

    def insert(self, table: str, columns: Columns, rows: Sequence[Row]) -> None:
        values = [f"({', '.join(map(_format_literal, row))})" for row in rows]
        # Derby compiles each statement into a Java class, whose size is limited.
        for start in range(0, len(values), 100):
            self.server.execute(f'insert into "{table}" values {", ".join(values[start : start + 100])}')

    def update(self, table: str, columns: Columns, rows: Sequence[Row]) -> None:
        self.server.execute(f'delete from "{table}" where "id" in ({", ".join(str(row[0]) for row in rows)})')
        self.insert(table, columns, rows)

    def build_read_options(self, table: str, columns: Columns) -> Keys:
        # Avatica does not show primary keys.
        return {"from": table, **({"key": ["id"], "split_by": "id"} if isinstance(self.server, Avatica) else {})}


def _format_literal(value: Any) -> str:
    match value:
        case None:
            return "null"
        case bytes():
            return f"X'{value.hex()}'"
        case float():
            return f"{value:.17e}"
        case Decimal():
            return f"{value:f}"
        case int():
            return str(value)
        case _:
            return "'" + str(value).replace("'", "''") + "'"


class PostgresTables(postgres.Tables):
    def build_connection(self, port: int | None) -> Keys:
        return build_jdbc_connection(self.schema, port)


def open_h2(request: pytest.FixtureRequest) -> Iterator[Tables]:
    with H2() as server:
        yield Tables(server, _H2_TYPES)


def open_derby(request: pytest.FixtureRequest) -> Iterator[Tables]:
    with Derby() as server:
        yield Tables(server, _DERBY_TYPES)


def open_avatica(request: pytest.FixtureRequest) -> Iterator[Tables]:
    with Avatica() as server:
        yield Tables(server, _AVATICA_TYPES)


def open_postgresql(request: pytest.FixtureRequest) -> Iterator[PostgresTables]:
    for tables in postgres.open_postgres(request):
        yield PostgresTables(tables.schema)
