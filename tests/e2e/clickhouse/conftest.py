from collections.abc import Iterator

import pytest

from e2e.clickhouse.scenario import Scenario
from harness import Certificates, Schema, Tailrace
from harness.clickhouse import NEWEST_VERSION, OLDEST_VERSION, ClickHouse
from harness.orders import create_orders
from harness.proxies.clickhouse import ClickHouseProxy


@pytest.fixture(scope="session", params=[NEWEST_VERSION, pytest.param(OLDEST_VERSION, marks=pytest.mark.slow)])
def clickhouse(request: pytest.FixtureRequest, certificates: Certificates) -> Iterator[ClickHouse]:
    """Shared by all tests, so a test that stops the server must restart it."""
    with ClickHouse(request.param, tls=certificates) as server:
        yield server


@pytest.fixture
def scenario(tailrace: Tailrace, source: Schema, clickhouse: ClickHouse) -> Scenario:
    """The source table `orders` has 1000 rows."""
    create_orders(source)
    return Scenario(tailrace, source, clickhouse.create_database(source.schema))


@pytest.fixture
def proxy(scenario: Scenario) -> Iterator[ClickHouseProxy]:
    """An HTTP proxy between Tailrace and ClickHouse."""
    with ClickHouseProxy(scenario.database.port) as running_proxy:
        scenario.connect(running_proxy.port)
        yield running_proxy
