"""A `numeric` with no precision stays a number, and a type under `columns` is never ignored."""

from decimal import Decimal

import pytest

from e2e.clickhouse.scenario import Scenario
from harness import Result
from harness.assertions import assert_table_failed


def run_sums(scenario: Scenario, command: str = "run", **keys: object) -> Result:
    """Runs `command` on a query that returns 92.77 and 285.39, which sort in reverse order as text."""
    payments = "(values (1, 90), (1, 2.77), (2, 285.39)) payments (id, amount)"
    query = f"select id, sum(amount) as amount from {payments} group by id"
    entry = {"query": query, "into": scenario.database.qualify_table("sums"), "mode": "replace", **keys}
    return scenario.tailrace.call(command, scenario.tailrace.write_job_file({"tables": [entry]}), "--json")


def test_a_sum_is_a_decimal_and_sorts_as_one(scenario: Scenario) -> None:
    run_sums(scenario).expect()

    assert scenario.database.get_column_types("sums")["amount"] == "Nullable(Decimal(76, 30))"
    assert scenario.database.fetch_column("SELECT amount FROM sums ORDER BY amount") == [
        Decimal("92.77"),
        Decimal("285.39"),
    ]
    run_sums(scenario, "verify").expect()


@pytest.mark.parametrize("existing_type", ["String", "Decimal(76, 30)"])
def test_a_configured_type_that_differs_from_the_existing_column_is_an_error(
    scenario: Scenario, existing_type: str
) -> None:
    scenario.database.create_table(f"sums (id Int32, amount {existing_type})")

    for command in ("plan", "run"):
        result = run_sums(scenario, command, columns={"amount": "numeric(18,2)"})
        assert_table_failed(result, '"amount"', "`columns`", existing_type)

    assert scenario.database.count_rows("sums") == 0


@pytest.mark.slow
def test_a_configured_type_creates_the_column_and_loads_again(scenario: Scenario) -> None:
    for _ in range(2):
        run_sums(scenario, columns={"amount": "numeric(18,2)"}).expect()

    assert scenario.database.get_column_types("sums")["amount"] == "Nullable(Decimal(18, 2))"
    assert scenario.database.fetch_value("SELECT max(amount) FROM sums") == Decimal("285.39")


@pytest.mark.slow
@pytest.mark.parametrize("value", ["1e-31", "1e46", "NaN"])
def test_a_value_that_the_decimal_cannot_hold_needs_text(scenario: Scenario, value: str) -> None:
    scenario.source.execute(f"create table samples as select 1 as id, numeric '{value}' as amount")

    assert_table_failed(scenario.run(table="samples"), '"amount"')
    scenario.load(table="samples", columns={"amount": "text"})

    assert scenario.database.fetch_value("SELECT amount FROM samples") == scenario.source.fetch_value(
        "select amount::text from samples"
    )
