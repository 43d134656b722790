"""Assertions on loaded tables and run reports."""

from collections.abc import Sequence

import psycopg

from harness import Database, Result, quote
from harness.queries import Row

_SETTINGS = """
    set timezone = 'UTC'; set datestyle = 'ISO, YMD'; set intervalstyle = 'postgres';
    set bytea_output = 'hex'; set extra_float_digits = 3; set lc_monetary = 'C'
"""

# Without a type modifier, a cast cannot hide a wrong value by rounding or truncating it.
_UNBOUNDED_TYPES = """
    select attname::text, format_type(atttypid, -1) from pg_attribute
    where attrelid = %s::regclass and attnum > 0 and not attisdropped
"""


def assert_same_values(source: Database, target: Database, table: str) -> None:
    """Compares `table` in `source` and `target` value by value, matching rows by the column `id`.

    The source casts each target value back to the source type, so column types and server versions may differ.
    """
    differences = []
    with source.connect() as source_connection, target.connect() as target_connection:
        source_connection.execute(_SETTINGS)
        target_connection.execute(_SETTINGS)
        ids = _fetch_text_values(source_connection, f"select id from {table} order by id")
        assert ids and _fetch_text_values(target_connection, f"select id from {table} order by id") == ids, (
            "the rows differ"
        )
        for column, type_name in source_connection.execute(_UNBOUNDED_TYPES, [table]).fetchall():
            query = f"select {quote(column)} from {table} order by id"
            read_back = f"select v::{type_name} from unnest(%s::text[]) with ordinality as u(v, n) order by n"
            pairs = zip(
                ids,
                _fetch_text_values(source_connection, query),
                _fetch_text_values(source_connection, read_back, [_fetch_text_values(target_connection, query)]),
                strict=True,
            )
            differences += [
                f"{column} of {row}: {expected!r:.200} became {actual!r:.200}"
                for row, expected, actual in pairs
                if expected != actual
            ][:3]
    if differences:
        raise AssertionError("\n".join(differences))


def _fetch_text_values(
    connection: psycopg.Connection[Row], query: str, params: Sequence[object] | None = None
) -> list[str | None]:
    """Returns the first column as the server's text output, with no conversion to Python types."""
    result = connection.execute(query, params).pgresult
    assert result is not None
    values = (result.get_value(row, 0) for row in range(result.ntuples))
    return [None if value is None else bytes(value).decode() for value in values]


def assert_copied(source: Database, target: Database, table: str = "orders", into: str | None = None) -> None:
    expected, actual = source.compute_checksum(table), target.compute_checksum(into or table)
    assert expected.row_count > 0, f"{table} is empty in the source"
    assert actual == expected, f"{table}: the source has {expected}, and the target {actual}"


def assert_contains(text: str | None, *fragments: str) -> None:
    missing = [fragment for fragment in fragments if fragment not in (text or "")]
    assert not missing, f"{missing} not in: {text}"


def assert_table_failed(result: Result, *fragments: str) -> None:
    table = result.expect(1).table
    assert table["state"] == "failed", table
    assert_contains(table["error"], *fragments)
