from collections.abc import Iterator
from contextlib import contextmanager

import pytest

pytest.register_assert_rewrite("conformance.scenario", "conformance.injectors")

from conformance.adapters.postgres import open_postgres  # noqa: E402
from conformance.pair import ConnectorPair  # noqa: E402
from conformance.registry import SINKS, SOURCES  # noqa: E402

_CONNECTOR_PARAMS = [
    pytest.param((side, connector), id=f"{side}_{connector.name}", marks=[pytest.mark.slow] if connector.slow else [])
    for side, connectors in (("from", SOURCES), ("into", SINKS))
    for connector in connectors
]


@pytest.fixture(scope="package", params=_CONNECTOR_PARAMS)
def pair(request: pytest.FixtureRequest) -> Iterator[ConnectorPair]:
    side, connector = request.param
    with (
        contextmanager(connector.adapter)(request) as tested,
        contextmanager(open_postgres)(request) as postgres_tables,
    ):
        yield (
            ConnectorPair(tested, postgres_tables, True)
            if side == "from"
            else ConnectorPair(postgres_tables, tested, False)
        )
