"""Cursor values are compared in the sort order of the column's type and collation."""

import pytest

from e2e.daily.orders import Orders
from harness.assertions import assert_contains
from harness.markers import on_postgres


@on_postgres
@pytest.mark.parametrize("as_query", [False, True], ids=["table", "query"])
@pytest.mark.parametrize(
    ("cursor_type", "low", "high"),
    [
        ("stage", "new", "done"),
        ("pg_lsn", "9/0", "10/0"),
        # Whatever the database's collation, it disagrees with one of these two.
        ('text collate "C"', "B", "a"),
        ('text collate "und-x-icu"', "a", "B"),
    ],
    ids=["enum", "pg_lsn", "bytewise", "linguistic"],
)
def test_the_source_is_reread_only_if_the_cursor_maximum_decreases(
    orders: Orders, cursor_type: str, low: str, high: str, as_query: bool
) -> None:
    if "icu" in cursor_type and not orders.source.count_rows("pg_collation where collname = 'und-x-icu'"):
        pytest.skip("the server has no ICU")
    orders.source.execute("create type stage as enum ('new', 'done')")
    orders.create(f"id int, version {cursor_type}", f"values (1, '{low}')", mode="append", cursor="version")
    if as_query:
        orders.read_as_query()
    orders.load()

    orders.source.execute(f"insert into orders values (2, '{high}')")
    assert "decreased" not in " ".join(orders.load()["notes"])
    assert orders.fetch_ids() == [1, 2]
    assert orders.get_position() == high

    orders.source.execute("delete from orders where id = 2")
    assert_contains(" ".join(orders.load()["notes"]), "decreased", low)
    assert (orders.fetch_ids(), orders.get_position()) == ([1, 2], low)
