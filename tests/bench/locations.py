"""Source and target locations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from harness import Database, Process

Kind = Literal["PostgreSQL", "Greenplum", "MariaDB", "ClickHouse", "Kafka", "files"]


@dataclass(frozen=True, kw_only=True)
class Location:
    """`name` is the connection name in job files, and peers use `url`. For Greenplum, `server` is the coordinator."""

    kind: Kind
    name: str
    url: str
    server: Process | None = None
    segments: Sequence[Process] = ()

    def __str__(self) -> str:
        return self.kind

    def flush(self) -> None:
        """Flushes dirty pages left by the setup, so that the measurement excludes them."""


@dataclass(frozen=True, kw_only=True)
class DatabaseLocation(Location):
    database: Database

    def flush(self) -> None:
        self.database.execute("checkpoint")
