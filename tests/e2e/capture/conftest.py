from collections.abc import Iterator
from pathlib import Path

import pytest

from e2e.capture.scenario import Capture
from harness import Postgres, Schema, Tailrace, create_temporary_schema, wait_until
from harness.postgres import CAPTURE_SETTINGS, find_postgres_home, install_newest_postgres


@pytest.fixture(params=["pg15", pytest.param("pg18", marks=pytest.mark.slow)])
def source_home(request: pytest.FixtureRequest) -> Path:
    """The installation directory of the source's PostgreSQL version."""
    return install_newest_postgres() if request.param == "pg18" else find_postgres_home()


@pytest.fixture(scope="session")
def shared_servers() -> Iterator[dict[Path, Postgres]]:
    """The source servers that have been started, by installation directory."""
    servers: dict[Path, Postgres] = {}
    yield servers
    for server in servers.values():
        server.__exit__()


@pytest.fixture
def source_server(source_home: Path, shared_servers: dict[Path, Postgres]) -> Iterator[Postgres]:
    """Separate from the target's server, since creating a slot waits for the open transactions of every database."""
    if source_home not in shared_servers:
        # Autovacuum would write WAL, so the server would never be idle.
        server = Postgres(home=source_home, settings={**CAPTURE_SETTINGS, "autovacuum": "off"})
        shared_servers[source_home] = server.__enter__()
        server.create_database("source")
    yield shared_servers[source_home]
    database = shared_servers[source_home].get_database("source")
    wait_until(lambda: not database.count_rows("pg_replication_slots where active"), "the slots to become inactive")
    database.execute("select pg_drop_replication_slot(slot_name) from pg_replication_slots")
    for name in database.fetch_column("select quote_ident(pubname) from pg_publication"):
        database.execute(f"drop publication {name}")


@pytest.fixture
def source(source_server: Postgres, schema: str, tailrace: Tailrace) -> Iterator[Schema]:
    with create_temporary_schema(source_server.get_database("source"), schema, tailrace) as temporary_schema:
        yield temporary_schema


@pytest.fixture
def target(request: pytest.FixtureRequest, schema: str, tailrace: Tailrace) -> Iterator[Schema]:
    """A PostgreSQL schema, unless a mark such as `on_both_targets` or `on_greenplum` selects the server."""
    server = request.getfixturevalue(getattr(request, "param", "postgres"))
    with create_temporary_schema(server.get_database("dwh"), schema, tailrace) as temporary_schema:
        yield temporary_schema


@pytest.fixture
def capture(source: Schema, target: Schema, tailrace: Tailrace) -> Capture:
    return Capture(source, target, tailrace)
