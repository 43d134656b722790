from collections.abc import Iterator

import pytest

from e2e.kafka.events import Events
from harness import Schema, Tailrace, Topic, create_temporary_schema


@pytest.fixture
def target(request: pytest.FixtureRequest, schema: str, tailrace: Tailrace) -> Iterator[Schema]:
    """A PostgreSQL schema, unless a mark such as `on_both_targets` or `on_greenplum` selects the server."""
    server = request.getfixturevalue(getattr(request, "param", "postgres"))
    with create_temporary_schema(server.get_database("dwh"), schema, tailrace) as temporary_schema:
        yield temporary_schema


@pytest.fixture
def events(topic: Topic, target: Schema, tailrace: Tailrace) -> Events:
    return Events(topic, target, tailrace)
