from collections.abc import Iterator
from pathlib import Path

import pytest

pytest.register_assert_rewrite("e2e.retention.orders")

from e2e.retention.orders import CursorOrders, FileOrders, Orders, TableOrders  # noqa: E402
from harness import Schema, Tailrace, create_temporary_schema  # noqa: E402


@pytest.fixture
def target(request: pytest.FixtureRequest, schema: str, tailrace: Tailrace) -> Iterator[Schema]:
    """A PostgreSQL schema, unless a mark such as `on_both_targets` selects the server."""
    server = request.getfixturevalue(getattr(request, "param", "postgres"))
    with create_temporary_schema(server.get_database("dwh"), schema, tailrace) as temporary_schema:
        yield temporary_schema


@pytest.fixture
def orders(request: pytest.FixtureRequest, target: Schema, tailrace: Tailrace, tmp_path: Path) -> Orders:
    """A table that is read whole, unless a mark such as `slow_from_other_sources` selects "cursor" or "file"."""
    source_kind = getattr(request, "param", "table")
    if source_kind == "file":
        return FileOrders(target, tailrace, tmp_path)
    orders_class = CursorOrders if source_kind == "cursor" else TableOrders
    return orders_class(target, tailrace, request.getfixturevalue("source"))
