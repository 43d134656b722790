from collections.abc import Iterator
from contextlib import closing

import pytest

from harness import Schema, Tailrace
from harness.proxies.gpfdist import GpfdistProxy


@pytest.fixture
def source(greenplum_source: Schema) -> Schema:
    return greenplum_source


@pytest.fixture
def proxy(tailrace: Tailrace) -> Iterator[GpfdistProxy]:
    """Whatever the segments send to a `run` passes through it."""
    with closing(GpfdistProxy()) as started:
        tailrace.env |= started.env
        yield started
