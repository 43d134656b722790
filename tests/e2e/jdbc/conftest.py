from collections.abc import Iterator

import pytest

from e2e.jdbc.jdbc_source import JdbcSource
from harness import Schema, Tailrace, quote
from harness.jdbc import H2, Avatica, Derby, build_jdbc_connection


@pytest.fixture(scope="session")
def h2() -> Iterator[H2]:
    with H2() as server:
        yield server


@pytest.fixture(scope="session")
def derby() -> Iterator[Derby]:
    with Derby() as server:
        yield server


@pytest.fixture(scope="session")
def avatica() -> Iterator[Avatica]:
    with Avatica() as server:
        yield server


@pytest.fixture
def jdbc_source(request: pytest.FixtureRequest, tailrace: Tailrace, postgres_target: Schema, schema: str) -> JdbcSource:
    """The connection "source", limited to two JVMs. Uses H2 unless the test is parametrized with other databases."""
    database = getattr(request, "param", "h2")
    if database == "postgresql":
        source = request.getfixturevalue("source")
        tailrace.connections["source"] = {**build_jdbc_connection(source), "max_connections": 2}
        return JdbcSource(
            tailrace, postgres_target, lambda *statements: source.execute(";".join(statements)), source.fetch_rows
        )
    server = request.getfixturevalue(database)
    server.execute(f"create schema {quote(schema)}", f"set schema {quote(schema)}")
    tailrace.connections["source"] = server.build_connection(max_connections=2)
    return JdbcSource(tailrace, postgres_target, server.execute, server.fetch_rows)
