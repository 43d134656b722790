from collections.abc import Iterator

import pytest

from compatibility.environment import Environment, create_idle_postgres
from harness import Postgres, Tailrace
from harness.clickhouse import ClickHouse

pytest.register_assert_rewrite("compatibility.scenarios")


@pytest.fixture(scope="session")
def clickhouse() -> Iterator[ClickHouse]:
    with ClickHouse() as server:
        yield server


@pytest.fixture(scope="session")
def idle_postgres() -> Iterator[Postgres]:
    with create_idle_postgres() as server:
        yield server


@pytest.fixture
def environment(request: pytest.FixtureRequest, tailrace: Tailrace) -> Iterator[Environment]:
    """Its warehouse is PostgreSQL, unless the test's indirect parameter names another server."""
    with Environment(tailrace, request.getfixturevalue, getattr(request, "param", "postgres")) as created:
        yield created
