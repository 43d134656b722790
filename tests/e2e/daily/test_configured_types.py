"""A type under `columns` that is incompatible with an existing target is an error, and is never ignored."""

from e2e.daily.orders import Orders
from harness.assertions import assert_contains


def test_a_numeric_type_configured_for_an_existing_text_column_is_rejected(orders: Orders) -> None:
    orders.create("id int primary key, total numeric", "values (1, 92.77), (2, 285.39)")
    orders.create_target("id int, total text")
    orders.keys["columns"] = {"total": "numeric(18,2)"}

    planned_error = orders.call("plan", "--json").expect(1).table["error"]

    assert_contains(planned_error, '"total"', "`columns`", "text")
    assert orders.load_expecting_error() == planned_error
