"""A schema that is dropped after one test or test module."""

from collections.abc import Iterator
from contextlib import contextmanager

from harness.database import Database, Schema
from harness.tailrace import Tailrace


@contextmanager
def create_temporary_schema(database: Database, name: str, tailrace: Tailrace) -> Iterator[Schema]:
    """Creates the schema `name`, and adds a connection named after `database` to `tailrace`."""
    tailrace.connections[database.database] = database.url
    yield database.create_schema(name)
    # Leftover processes may hold locks. The ledger is also dropped, so that no test sees another's runs.
    tailrace.kill_all()
    database.terminate_other_sessions()
    database.execute(f"set statement_timeout = '60s'; drop schema if exists {name}, tailrace cascade")
