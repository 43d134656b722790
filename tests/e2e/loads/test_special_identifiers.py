"""Identifiers are preserved exactly, or are rejected if the server would truncate them."""

import pytest

from e2e.loads.support import Route
from harness import Schema, Tailrace, quote
from harness.assertions import assert_copied, assert_table_failed
from harness.catalog import get_column_types
from harness.jobs import build_entry, build_job
from harness.orders import create_orders

COLUMNS = ["desc", "Имя", 'a"b', "ID", "id", "a'b\\", "with space", "a.b", "$1", "я" * 31]


@pytest.mark.parametrize("keys", [{}, {"split_rows": 100, "split_by": 'a"b'}], ids=["direct", "staged"])
def test_table_and_column_names(route: Route, keys: dict[str, object]) -> None:
    table = quote("Order Items")
    values = ", ".join(f"n + {index} as {quote(name)}" for index, name in enumerate(COLUMNS))
    route.source.execute(f"""
        create table {table} as select {values} from generate_series(1, 300) n;
        alter table {table} add primary key ("ID", "desc")
    """)

    # The second load writes to an existing table.
    for _ in range(2):
        route.load("Order Items", **keys)

    assert route.target.list_tables() == ["Order Items"]
    assert list(get_column_types(route.target, table)) == COLUMNS
    assert_copied(route.source, route.target, table)


def test_a_wildcard_preserves_table_names_with_special_characters(
    tailrace: Tailrace, source: Schema, target: Schema
) -> None:
    names = ["orders", "Orders", "select", "a.b", 'a"b', "it's", "back\\slash", "what?", "{table}", "Заказы", " pad "]
    for row_count, name in enumerate(names, start=1):
        source.execute(f"create table {quote(name)} as select generate_series(1, {row_count}) as n")

    tailrace.run(build_job(source, "*")).expect()

    assert target.list_tables() == sorted(names)
    assert [target.count_rows(quote(name)) for name in names] == list(range(1, len(names) + 1))


def test_a_target_name_that_the_server_would_truncate_is_rejected(
    tailrace: Tailrace, source: Schema, target: Schema
) -> None:
    create_orders(source)
    longest_name = "я" * 29 + "_2025"
    tailrace.run(build_job(source, into=target.qualify_table(longest_name))).expect()

    result = tailrace.run(
        {"tables": [build_entry(source, into=target.qualify_table(f"{longest_name}_2"), mode="append")]}
    )

    assert_table_failed(result, f"{longest_name}_2", "63")
    assert_copied(source, target, into=quote(longest_name))


def test_a_column_that_differs_from_the_targets_only_in_case_is_rejected(
    tailrace: Tailrace, source: Schema, target: Schema
) -> None:
    source.execute('create table people as select 1 as id, 2 as "lastName"')
    target.execute("create table people (id integer, lastname integer)")

    assert_table_failed(tailrace.run(build_job(source, "people")), "lastName", "lastname", "select")
    assert list(get_column_types(target, "people")) == ["id", "lastname"]
