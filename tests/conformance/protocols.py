"""What the suite needs from a connector. An adapter implements one or both, and gets a line in `registry.py`.

The suite names the tables, each once, in lower-case letters, digits and `_`. Columns are named likewise.
"""

from collections.abc import Collection, Mapping, Sequence
from enum import Enum
from typing import Any, Protocol


class LogicalType(Enum):
    """A logical type, by its name in PostgreSQL. Values are Python's own, and None is NULL."""

    BOOLEAN = "boolean"
    SMALLINT = "smallint"
    INTEGER = "integer"
    BIGINT = "bigint"
    DECIMAL = "numeric(28,6)"  # Decimal
    REAL = "real"  # a finite float that 32 bits hold exactly
    DOUBLE = "double precision"  # a finite float
    TEXT = "text"  # up to 200 characters, of any but NUL
    BYTES = "bytea"  # up to 200 bytes
    DATE = "date"  # from 1930 to 2200
    TIMESTAMP = "timestamp"  # a naive datetime in the same years, with microseconds
    TIMESTAMPTZ = "timestamptz"  # an aware datetime, from 1971 to 2037
    UUID = "uuid"  # uuid.UUID


# The first is always `id`, a BIGINT that is the primary key. The others are nullable.
Columns = Mapping[str, LogicalType]
Row = tuple[Any, ...]
# Keys of a job's entry, or a connection's settings.
Keys = dict[str, Any]


class Endpoint(Protocol):
    @property
    def logical_types(self) -> Collection[LogicalType]:
        """The types that the endpoint supports."""

    @property
    def port(self) -> int | None:
        """The server's loopback port, which the suite proxies. None if there is no server."""

    def build_connection(self, port: int | None) -> Keys:
        """Returns the connection settings, including `url`, with `port` as the server's port."""


class Source(Endpoint, Protocol):
    @property
    def has_cursors(self) -> bool: ...

    def create(self, table: str, columns: Columns) -> None: ...

    def insert(self, table: str, columns: Columns, rows: Sequence[Row]) -> None: ...

    def update(self, table: str, columns: Columns, rows: Sequence[Row]) -> None:
        """Replaces the existing rows that have the same ids as `rows`."""

    def build_read_options(self, table: str, columns: Columns) -> Keys:
        """Returns `from` and any other required entry keys. With `split_rows`, they must produce several splits."""


class Sink(Endpoint, Protocol):
    @property
    def modes(self) -> Collection[str]:
        """The supported subset of "replace", "append" and "merge"."""

    @property
    def failpoints(self) -> Collection[str]:
        """The failpoints that a multi-split load reaches."""

    def build_write_options(self, table: str) -> Keys:
        """Returns `into` and any other required entry keys."""

    def fetch_rows(self, table: str, columns: Columns) -> list[Row]:
        """Returns the currently visible rows in any order, or an empty list if `table` does not exist."""


# For a sink that commits a ledger record and then publishes the rows in idempotent steps.
RECORD_FAILPOINTS = (
    "transfer.chunk",
    "write.before_commit",
    "write.after_commit",
    "publish.before_commit",
    "publish.after_commit",
    "apply.step",
)
