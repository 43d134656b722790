"""`tables_from` and `resolve`, over the documented example."""

import re
from collections.abc import Callable

import pytest

from e2e.daily.orders import Orders, build_insert, build_update, format_day
from harness import Database
from harness.assertions import assert_contains
from harness.markers import on_postgres
from harness.tailrace import REPOSITORY

EXAMPLE = REPOSITORY / "examples/tables-from.yaml"
SALES_ARGUMENTS = ("--param", "module=sales")
ConfigRowInserter = Callable[..., None]


@pytest.fixture
def insert_config_row(orders: Orders, other_database: Database) -> ConfigRowInserter:
    """Creates the table that the example's comment describes. Returns a function that adds a row to it."""
    ddl_match = re.search(r"create table etl\.loads.*?\);", EXAMPLE.read_text().replace("\n#", "\n"), re.DOTALL)
    assert ddl_match
    other_database.execute(f"create schema etl; {ddl_match[0]}")
    orders.tailrace.connections["config"] = other_database.url
    orders.create()

    def insert_row(name: str, load_mode: str, **column_values: object) -> None:
        row = {
            "module_name": "sales",
            "is_active": True,
            "source_connection": "source",
            "source_table": orders.name,
            "target_connection": "dwh",
            "target_table": orders.target.qualify_table(name),
            "load_mode": load_mode,
            **column_values,
        }
        placeholders = ", ".join(["%s"] * len(row))
        other_database.execute(f"insert into etl.loads ({', '.join(row)}) values ({placeholders})", list(row.values()))

    return insert_row


def configure_module(orders: Orders, insert_config_row: ConfigRowInserter) -> None:
    query = f"select id, status || ': ''ок'' # 1' as label -- a comment\nfrom {orders.name} where id < 4;"
    insert_config_row("orders", "upsert", filter_column="updated_at", select_text="")
    insert_config_row("recent", "increment", filter_column="updated_at", filter_value=format_day(8))
    insert_config_row("labels", "full", select_text=query, filter_column="left over", filter_value="0")
    insert_config_row("retired", "whatever", is_active=False)
    insert_config_row("of_another_module", "full", module_name="hr")


def count_rows_by_table(orders: Orders) -> dict[str, int]:
    return {table: orders.target.count_rows(table) for table in orders.target.list_tables()}


def test_the_example_loads_a_module_on_repeated_runs(orders: Orders, insert_config_row: ConfigRowInserter) -> None:
    configure_module(orders, insert_config_row)
    orders.tailrace.run(EXAMPLE, *SALES_ARGUMENTS).expect()
    assert count_rows_by_table(orders) == {"labels": 3, "orders": 10, "recent": 3}

    orders.source.execute(f"{build_insert(11)}; {build_update(1, on_day=12)}")
    insert_config_row("added", "full")
    orders.tailrace.run(EXAMPLE, *SALES_ARGUMENTS).expect()
    assert count_rows_by_table(orders) == {"added": 11, "labels": 3, "orders": 11, "recent": 5}
    orders.assert_equal()


@on_postgres
def test_resolve_prints_a_job_that_needs_no_configuration(orders: Orders, insert_config_row: ConfigRowInserter) -> None:
    configure_module(orders, insert_config_row)
    resolved = orders.tailrace.call("resolve", EXAMPLE, *SALES_ARGUMENTS).expect().stdout
    assert count_rows_by_table(orders) == {}
    del orders.tailrace.connections["config"]
    orders.tailrace.run(resolved).expect()
    assert count_rows_by_table(orders) == {"labels": 3, "orders": 10, "recent": 3}
    assert orders.target.fetch_column("select distinct label from labels") == ["new: 'ок' # 1"]
    assert orders.tailrace.call("resolve", orders.tailrace.write_job_file(resolved)).expect().stdout == resolved


@on_postgres
def test_resolve_expands_wildcards_defaults_and_parameters(orders: Orders) -> None:
    orders.create()
    orders.source.execute("create table skipped (id int); create table lines as select 1 id, 'x' status")
    job = {
        "params": {"status": None},
        "defaults": {"into": orders.target.qualify_table("src__{table}"), "mode": "replace"},
        "tables": [
            {"from": orders.source.qualify_table("*"), "except": "skipped"},
            {"from": orders.name, "where": "status = {{ status }} and id < 3"},
        ],
    }
    resolved = (
        orders.tailrace.call("resolve", orders.tailrace.write_job_file(job), "--param", "status=new").expect().stdout
    )
    assert "*" not in resolved
    orders.tailrace.run(resolved).expect()
    assert count_rows_by_table(orders) == {"src__lines": 1, "src__orders": 2}


@on_postgres
def test_resolve_prints_no_password(orders: Orders) -> None:
    orders.create()
    url = orders.source.url.replace("@", ":hunter2@")
    result = orders.tailrace.call(
        "resolve", orders.tailrace.write_job_file(orders.build_job() | {"source": url})
    ).expect()
    assert "hunter2" not in result.stdout + result.stderr


@on_postgres
def test_check_needs_no_configuration_database(orders: Orders) -> None:
    orders.tailrace.call("check", EXAMPLE, *SALES_ARGUMENTS, connections=False).expect()
    assert_contains(orders.tailrace.call("run", EXAMPLE).expect(2).stderr, "--param module=")


@on_postgres
def test_the_table_option_selects_among_the_configured_tables(
    orders: Orders, insert_config_row: ConfigRowInserter
) -> None:
    configure_module(orders, insert_config_row)
    assert_contains(
        orders.tailrace.call("run", EXAMPLE, *SALES_ARGUMENTS, "--table", "retired").expect(2).stderr, "retired"
    )
    orders.tailrace.run(EXAMPLE, *SALES_ARGUMENTS, "--table", "recent").expect()
    assert count_rows_by_table(orders) == {"recent": 3}


@on_postgres
def test_a_module_without_tables_is_reported(orders: Orders, insert_config_row: ConfigRowInserter) -> None:
    insert_config_row("orders", "full")
    assert_contains(orders.tailrace.call("run", EXAMPLE, "--param", "module=slaes").stderr, "no table")


@on_postgres
@pytest.mark.parametrize(
    ("column_values", "fragments"),
    [
        ({"load_mode": "weekly"}, ["weekly", "replace"]),
        ({"source_table": None}, ["`from`", "`query`"]),
        ({"source_connection": "postgres://127.0.0.1:1/shop"}, ["connection names"]),
    ],
    ids=["mode", "no_source", "url"],
)
def test_an_invalid_config_row_is_reported(
    orders: Orders, insert_config_row: ConfigRowInserter, column_values: dict[str, object], fragments: list[str]
) -> None:
    insert_config_row("a_good_one", "full")
    insert_config_row("wrong", **{"load_mode": "full", **column_values})
    error = orders.tailrace.call("run", EXAMPLE, *SALES_ARGUMENTS).expect(2).stderr
    assert_contains(error, "`tables_from` row 2", orders.target.qualify_table("wrong"), *fragments)
    assert count_rows_by_table(orders) == {}


@on_postgres
def test_config_columns_may_contain_lists_maps_and_numbers(orders: Orders) -> None:
    orders.create()
    query = f"""
        select '{orders.name}' as "from", 'merge' as mode, array['id', 'status'] as key, 'id' as cursor, 9 as initial,
               '{{"id": "bigint"}}'::json as columns, 5 as split_rows, true as active, null as "where"
    """
    orders.tailrace.run({"tables_from": {"connection": "source", "query": query}}).expect()
    assert (orders.fetch_ids(), orders.get_column_types()["id"]) == ([9, 10], "bigint")
