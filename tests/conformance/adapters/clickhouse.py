"""ClickHouse as a sink."""

import struct
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from conformance.protocols import RECORD_FAILPOINTS, Columns, Keys, LogicalType, Row
from harness.clickhouse import NEWEST_VERSION, OLDEST_VERSION, ClickHouse
from harness.clickhouse_database import ClickHouseDatabase

# Parsers for ClickHouse's text representation of each type.
_PARSERS: dict[LogicalType, Callable[[bytes], object]] = {
    LogicalType.BOOLEAN: {b"true": True, b"false": False}.__getitem__,
    LogicalType.SMALLINT: int,
    LogicalType.INTEGER: int,
    LogicalType.BIGINT: int,
    LogicalType.DECIMAL: lambda text: Decimal(text.decode()),
    LogicalType.REAL: lambda text: struct.unpack("f", struct.pack("f", float(text)))[0],
    LogicalType.DOUBLE: float,
    LogicalType.TEXT: bytes.decode,
    LogicalType.BYTES: bytes,
    LogicalType.DATE: lambda text: date.fromisoformat(text.decode()),
    LogicalType.TIMESTAMP: lambda text: datetime.fromisoformat(text.decode()),
    LogicalType.TIMESTAMPTZ: lambda text: datetime.fromisoformat(text.decode()).replace(tzinfo=UTC),
    LogicalType.UUID: lambda text: uuid.UUID(text.decode()),
}


@dataclass(frozen=True)
class Tables:
    database: ClickHouseDatabase

    logical_types = frozenset(LogicalType)
    modes = ("replace", "append", "merge")
    failpoints = RECORD_FAILPOINTS

    @property
    def port(self) -> int:
        return self.database.port

    def build_connection(self, port: int | None) -> Keys:
        return {"url": replace(self.database, port=port or self.port).url}

    def build_write_options(self, table: str) -> Keys:
        return {"into": self.database.qualify_table(table)}

    def fetch_rows(self, table: str, columns: Columns) -> list[Row]:
        if table not in self.database.list_tables():
            return []
        texts = ", ".join(f"hex(toString(`{name}`))" for name in columns)
        parsers = [_PARSERS[logical_type] for logical_type in columns.values()]
        return [
            tuple(
                None if text is None else parse(bytes.fromhex(text)) for parse, text in zip(parsers, row, strict=True)
            )
            for row in self.database.fetch_rows(f"SELECT {texts} FROM {self.database.get_final_relation(table)}")
        ]


def _open_tables(version: str) -> Iterator[Tables]:
    with ClickHouse(version) as server:
        yield Tables(server.create_database("conformance"))


def open_clickhouse(request: pytest.FixtureRequest) -> Iterator[Tables]:
    return _open_tables(NEWEST_VERSION)


def open_clickhouse_22(request: pytest.FixtureRequest) -> Iterator[Tables]:
    return _open_tables(OLDEST_VERSION)
