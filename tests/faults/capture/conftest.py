from collections.abc import Iterator

import pytest

from faults.capture.schedule import Schedule
from harness import Postgres
from harness.postgres import CAPTURE_SETTINGS


@pytest.fixture(scope="package")
def postgres() -> Iterator[Postgres]:
    """Replaces the shared server with one that allows logical replication."""
    with Postgres(settings=CAPTURE_SETTINGS) as server:
        server.create_database("source")
        server.create_database("dwh")
        yield server


@pytest.fixture
def schedule(request: pytest.FixtureRequest) -> Schedule:
    selected: Schedule = request.param
    request.node.user_properties.append(("fault", f"capture {selected.fault.name}"))
    return selected
