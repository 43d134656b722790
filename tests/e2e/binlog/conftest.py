from collections.abc import Callable, Iterator
from contextlib import ExitStack

import pytest

pytest.register_assert_rewrite("e2e.binlog.scenario")

from e2e.binlog.scenario import SERVER_CLASSES, Capture  # noqa: E402
from harness import MySqlDatabase, MySqlServer, Schema, Tailrace, create_temporary_schema  # noqa: E402
from harness.fixtures import NON_UTC_SETTINGS  # noqa: E402
from harness.mysql import BINLOG_SETTINGS  # noqa: E402


@pytest.fixture(params=["mariadb", pytest.param("mysql", marks=pytest.mark.slow)])
def engine(request: pytest.FixtureRequest) -> str:
    return str(request.param)


@pytest.fixture(scope="session")
def get_binlog_server() -> Iterator[Callable[[str], MySqlServer]]:
    """Starts one server for each engine, on first use."""
    servers: dict[str, MySqlServer] = {}
    with ExitStack() as cleanup:

        def get_server(engine: str) -> MySqlServer:
            if engine not in servers:
                servers[engine] = cleanup.enter_context(
                    SERVER_CLASSES[engine](settings={**NON_UTC_SETTINGS, **BINLOG_SETTINGS})
                )
            return servers[engine]

        yield get_server


@pytest.fixture
def server(engine: str, get_binlog_server: Callable[[str], MySqlServer]) -> MySqlServer:
    """Shared: a test that stops it must start it again."""
    return get_binlog_server(engine)


@pytest.fixture
def source(server: MySqlServer, schema: str, tailrace: Tailrace) -> Iterator[MySqlDatabase]:
    """A new database, with the name of the target's schema."""
    database = server.create_database(schema)
    tailrace.connections["source"] = database.url
    yield database
    tailrace.kill_all()
    # A prepared transaction outlives its session, and holds its locks.
    for *_, xa_id in server.admin.fetch_rows("xa recover"):
        server.admin.execute("xa rollback %s", [xa_id])
    # After XA, a snapshot's reader starts at the beginning of its file, which must not have another test's events.
    server.admin.execute(f"set lock_wait_timeout = 60; drop database if exists {schema}; flush binary logs")


@pytest.fixture
def target(request: pytest.FixtureRequest, schema: str, tailrace: Tailrace) -> Iterator[Schema]:
    """A PostgreSQL schema, unless a mark such as `slow_on_greenplum` selects the server."""
    target_server = request.getfixturevalue(getattr(request, "param", "postgres"))
    with create_temporary_schema(target_server.get_database("dwh"), schema, tailrace) as temporary_schema:
        yield temporary_schema


@pytest.fixture
def capture(source: MySqlDatabase, target: Schema, tailrace: Tailrace) -> Capture:
    return Capture(source, target, tailrace)


@pytest.fixture
def set_global(server: MySqlServer) -> Iterator[Callable[[str, object], None]]:
    """Sets a global variable of the server until the test ends."""
    with ExitStack() as cleanup:

        def set_variable(name: str, value: object) -> None:
            statement = f"set global {name} = %s"
            cleanup.callback(server.admin.execute, statement, [server.admin.fetch_value(f"select @@global.{name}")])
            server.admin.execute(statement, [value])

        yield set_variable
