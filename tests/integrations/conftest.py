"""A source that allows `capture: log`. The shared PostgreSQL server does not have `wal_level = logical`."""

from collections.abc import Iterator

import pytest

from harness import Database, Postgres, Schema, Tailrace, create_temporary_schema
from harness.postgres import CAPTURE_SETTINGS


@pytest.fixture(scope="session")
def capture_database() -> Iterator[Database]:
    with Postgres(settings=CAPTURE_SETTINGS) as server:
        yield server.create_database("captured")


@pytest.fixture
def capture_source(capture_database: Database, schema: str, tailrace: Tailrace) -> Iterator[Schema]:
    """The connection "captured". List it before `cluster`, whose workers read their connections when they start."""
    with create_temporary_schema(capture_database, schema, tailrace) as temporary_schema:
        yield temporary_schema
