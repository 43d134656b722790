"""The suite's rows as Arrow tables."""

import uuid
from collections.abc import Callable, Sequence
from datetime import date
from typing import Any

import pyarrow as pa

from conformance.protocols import Columns, LogicalType, Row

TYPES = {
    LogicalType.BOOLEAN: pa.bool_(),
    LogicalType.SMALLINT: pa.int16(),
    LogicalType.INTEGER: pa.int32(),
    LogicalType.BIGINT: pa.int64(),
    LogicalType.DECIMAL: pa.decimal128(28, 6),
    LogicalType.REAL: pa.float32(),
    LogicalType.DOUBLE: pa.float64(),
    LogicalType.TEXT: pa.string(),
    LogicalType.BYTES: pa.binary(),
    LogicalType.DATE: pa.date32(),
    LogicalType.TIMESTAMP: pa.timestamp("us"),
    LogicalType.TIMESTAMPTZ: pa.timestamp("us", "UTC"),
    LogicalType.UUID: pa.uuid(),
}
# Parsers for the types that pyarrow reads as strings from some file formats.
PARSERS: dict[LogicalType, Callable[[str], object]] = {
    LogicalType.BYTES: lambda text: bytes.fromhex(text.removeprefix("\\x")),
    LogicalType.DATE: date.fromisoformat,
    LogicalType.UUID: uuid.UUID,
}


def build_arrow_table(columns: Columns, rows: Sequence[Row]) -> pa.Table:
    arrays = {
        name: pa.array(
            [value.bytes if isinstance(value, uuid.UUID) else value for value in values], TYPES[logical_type]
        )
        for (name, logical_type), values in zip(columns.items(), zip(*rows, strict=True), strict=True)
    }
    return pa.table(arrays)


def extract_rows(table: pa.Table, columns: Columns) -> list[Row]:
    return [
        tuple(_parse_value(row[name], logical_type) for name, logical_type in columns.items())
        for row in table.to_pylist()
    ]


def _parse_value(value: Any, logical_type: LogicalType) -> object:
    return PARSERS[logical_type](value) if logical_type in PARSERS and isinstance(value, str) else value
