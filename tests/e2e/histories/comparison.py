"""Compares the target's rows with the model's, and classifies each difference."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from e2e.histories.configuration import Row
from e2e.histories.model import ExpectedRow, get_values


@dataclass(frozen=True)
class Difference:
    kind: str
    description: str


def normalize_rows(rows: Iterable[Row], columns: Iterable[str], cursor: str) -> list[Row]:
    """Keeps `columns`, as text since a target's text column can hold a source's numbers. `cursor` keeps its order."""
    return [
        {
            column: row.get(column) if column == cursor or row.get(column) is None else str(row[column])
            for column in columns
        }
        for row in rows
    ]


def compare_rows(expected_rows: list[ExpectedRow], actual_rows: list[Row], key: Sequence[str]) -> list[Difference]:
    """`key` only classifies the differences: rows are matched by all their values."""
    unexpected_rows = list(actual_rows)
    missing_rows = []
    # The strictest first, so that a row with alternatives does not take another's only match.
    for expected in sorted(expected_rows, key=lambda expected: (expected.is_optional, len(expected.alternatives))):
        if match := next((row for row in expected.alternatives if row in unexpected_rows), None):
            unexpected_rows.remove(match)
        elif not expected.is_optional:
            missing_rows.append(expected.alternatives[0])

    differences = []
    for row in missing_rows:
        if actual := next((other for other in unexpected_rows if get_values(other, key) == get_values(row, key)), None):
            unexpected_rows.remove(actual)
            wrong_values = {column: value for column, value in actual.items() if value != row[column]}
            description = f"expected {_format_row(row)}, found {_format_row(wrong_values)}"
            differences.append(Difference("wrong value", description))
        else:
            differences.append(Difference("missing row", _format_row(row)))
    actual_keys = [get_values(row, key) for row in actual_rows]
    for row in unexpected_rows:
        kind = "doubled row" if actual_keys.count(get_values(row, key)) > 1 else "extra row"
        differences.append(Difference(kind, _format_row(row)))
    return differences


def _format_row(row: Row) -> str:
    return f"({', '.join(f'{column}={"NULL" if value is None else value}' for column, value in row.items())})"
