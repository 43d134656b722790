"""Random values of each logical type, within the bounds that `LogicalType` states."""

from collections.abc import Callable, Collection
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from random import Random
from uuid import UUID

from conformance.protocols import Columns, LogicalType, Row
from harness.random_values import (
    generate_finite_float,
    make_decimal_generator,
    make_signed_generator,
    make_text_generator,
)


def _generate_datetime(rng: Random, first_year: int, last_year: int) -> datetime:
    start, end = datetime(first_year, 1, 1), datetime(last_year + 1, 1, 1)
    return start + timedelta(microseconds=rng.randrange((end - start) // timedelta(microseconds=1)))


_GENERATORS: dict[LogicalType, Callable[[Random], object]] = {
    LogicalType.BOOLEAN: lambda rng: rng.random() < 0.5,
    LogicalType.SMALLINT: lambda rng: int(make_signed_generator(16)(rng)),
    LogicalType.INTEGER: lambda rng: int(make_signed_generator(32)(rng)),
    LogicalType.BIGINT: lambda rng: int(make_signed_generator(64)(rng)),
    LogicalType.DECIMAL: lambda rng: Decimal(make_decimal_generator(22, 6)(rng)) + 0,
    LogicalType.REAL: lambda rng: float(generate_finite_float(rng, "f")),
    LogicalType.DOUBLE: lambda rng: float(generate_finite_float(rng)),
    LogicalType.TEXT: make_text_generator(40),
    LogicalType.BYTES: lambda rng: rng.randbytes(rng.randrange(30)),
    LogicalType.DATE: lambda rng: _generate_datetime(rng, 1930, 2200).date(),
    LogicalType.TIMESTAMP: lambda rng: _generate_datetime(rng, 1930, 2200),
    LogicalType.TIMESTAMPTZ: lambda rng: _generate_datetime(rng, 1971, 2037).replace(tzinfo=UTC),
    LogicalType.UUID: lambda rng: UUID(bytes=rng.randbytes(16)),
}


def generate_table(rng: Random, logical_types: Collection[LogicalType], row_count: int) -> tuple[Columns, list[Row]]:
    """Returns an id column, one column per type in random order, and `row_count` random rows."""
    shuffled_types = rng.sample(
        [logical_type for logical_type in LogicalType if logical_type in logical_types], len(logical_types)
    )
    columns = {"id": LogicalType.BIGINT} | {
        f"of_{logical_type.name.lower()}": logical_type for logical_type in shuffled_types
    }
    return columns, [
        (n, *(None if rng.random() < 0.1 else _GENERATORS[logical_type](rng) for logical_type in shuffled_types))
        for n in range(row_count)
    ]
