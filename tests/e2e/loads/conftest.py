from collections.abc import Iterator

import pytest

from e2e.loads.support import Route
from harness import Postgres, Schema, Tailrace


@pytest.fixture(params=["native", pytest.param("segments", marks=pytest.mark.slow), "copy", "postgres"])
def route(request: pytest.FixtureRequest, source: Schema, tailrace: Tailrace) -> Route:
    """Each load path: native rows or text to Greenplum's segments, COPY into Greenplum, and COPY into PostgreSQL."""
    if request.param == "postgres":
        return Route(tailrace, source, request.getfixturevalue("postgres_target"), "copy")
    return Route(tailrace, source, request.getfixturevalue("greenplum_target"), request.param)


@pytest.fixture
def other_schema(postgres: Postgres, postgres_target: Schema) -> Iterator[str]:
    """The name of a schema that the PostgreSQL target lacks."""
    name = f"{postgres_target.schema}_other"
    yield name
    postgres.get_database("dwh").execute(f"drop schema if exists {name} cascade")
