from collections.abc import Iterator

import pytest

pytest.register_assert_rewrite("e2e.mysql.orders_job")

from e2e.mysql.orders_job import MySqlOrdersJob  # noqa: E402
from harness import MySqlDatabase, MySqlServer, Schema, Tailrace  # noqa: E402


@pytest.fixture(scope="session", params=["mariadb", pytest.param("mysql", marks=pytest.mark.slow)])
def server(request: pytest.FixtureRequest) -> MySqlServer:
    return request.getfixturevalue(request.param)


@pytest.fixture
def source(server: MySqlServer, schema: str, tailrace: Tailrace) -> Iterator[MySqlDatabase]:
    """A new database, with the name of the target's schema."""
    database = server.create_database(schema)
    tailrace.connections["source"] = database.url
    yield database
    tailrace.kill_all()
    server.admin.execute(f"set lock_wait_timeout = 60; drop database {schema}")


@pytest.fixture
def orders_job(request: pytest.FixtureRequest, source: MySqlDatabase, tailrace: Tailrace) -> MySqlOrdersJob:
    target: Schema = request.getfixturevalue(f"{getattr(request, 'param', 'postgres')}_target")
    return MySqlOrdersJob(source, target, tailrace)
