"""Loads by roles with minimal privileges."""

import pytest

from e2e.loads.support import Route
from harness import Schema, Tailrace
from harness.assertions import assert_copied, assert_table_failed
from harness.catalog import list_staging_tables
from harness.jobs import Json, build_job
from harness.markers import direct_and_staged
from harness.orders import ORDERS_COLUMNS, create_orders


@pytest.fixture
def reader_role(tailrace: Tailrace, source: Schema, schema: str) -> str:
    """The source's role. It has USAGE on the schema, and no privilege on `orders`."""
    create_orders(source)
    role = source.create_role(f"{schema}_reader")
    source.execute(f"grant usage on schema {schema} to {role.user}")
    tailrace.connections["source"] = role.url
    return role.user


def use_writer_role(
    tailrace: Tailrace, target: Schema, privileges: str, options: str = "", ledger_schema: str = "tailrace"
) -> str:
    """Loads as a role that has `privileges` on an existing `orders`, and owns nothing but the ledger's schema."""
    role = target.create_role(f"{target.schema}_writer", options)
    target.execute(f"""
        create table orders ({ORDERS_COLUMNS});
        grant usage on schema {target.schema} to {role.user};
        grant {privileges} on orders to {role.user};
        create schema {ledger_schema} authorization {role.user}
    """)
    tailrace.connections["dwh"] = {"url": role.url, "ledger_schema": ledger_schema}
    return role.user


@direct_and_staged
def test_select_on_the_source_and_dml_on_the_target_are_enough(route: Route, reader_role: str, splitting: Json) -> None:
    route.source.execute(f"grant select on orders to {reader_role}")
    options = "" if route.load_path == "copy" else "createexttable"
    use_writer_role(route.tailrace, route.target, "select, insert, update, delete", options)

    route.load(**splitting)
    route.source.execute("update orders set note = 'new'")
    report = route.load(**splitting)

    assert (report["splits"] > 1) == bool(splitting)
    assert_copied(route.source, route.target)
    assert list_staging_tables(route.target) == []


@direct_and_staged
def test_append_needs_only_insert(tailrace: Tailrace, source: Schema, target: Schema, splitting: Json) -> None:
    create_orders(source)
    use_writer_role(tailrace, target, "insert")

    tailrace.run(build_job(source, mode="append", **splitting)).expect()

    assert_copied(source, target)


def test_the_roles_own_schema_can_have_any_name(
    tailrace: Tailrace, source: Schema, postgres_target: Schema, other_schema: str
) -> None:
    create_orders(source)
    use_writer_role(tailrace, postgres_target, "select, insert, delete", ledger_schema=other_schema)

    tailrace.run(build_job(source, split_rows=250)).expect()

    assert_copied(source, postgres_target)
    assert postgres_target.count_rows(f"{other_schema}.loads") == 1
    assert postgres_target.list_tables_in("tailrace") == []


def test_a_grant_on_a_partitioned_parent_is_enough(
    tailrace: Tailrace, source: Schema, postgres_target: Schema, reader_role: str
) -> None:
    source.execute(f"""
        create table parted (like orders) partition by range (id);
        create table low partition of parted for values from (1) to (300);
        create table high partition of parted default;
        insert into parted select * from orders;
        grant select on parted to {reader_role}
    """)

    assert tailrace.run(build_job(source, "parted", split_rows=250)).expect().table["splits"] > 1

    assert_copied(source, postgres_target, "parted")


def test_a_grant_on_the_selected_columns_is_enough(
    tailrace: Tailrace, source: Schema, postgres_target: Schema, reader_role: str
) -> None:
    source.execute(f"grant select (id, day) on orders to {reader_role}")

    assert tailrace.run(build_job(source, select=["id", "day"], split_rows=250)).expect().table["splits"] > 1

    assert postgres_target.compute_checksum("orders") == source.compute_checksum("orders", ["id", "day"])


@pytest.mark.parametrize("splitting", [{}, {"split_rows": 100}], ids=["direct", "staged"])
def test_row_level_security_is_an_error_without_allow_row_security(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema, reader_role: str, splitting: Json
) -> None:
    source.execute(f"""
        grant select on orders to {reader_role};
        alter table orders enable row level security;
        create policy half on orders using (id % 2 = 0)
    """)

    assert_table_failed(tailrace.run(build_job(source, **splitting)), "row-level security", "allow_row_security")
    assert greenplum_target.list_tables() == []

    tailrace.run(build_job(source, allow_row_security=True, **splitting)).expect()
    assert greenplum_target.compute_checksum("orders") == source.compute_checksum("orders", where="id % 2 = 0")


@pytest.mark.usefixtures("reader_role", "postgres_target")
def test_a_missing_source_grant_is_explained(tailrace: Tailrace, source: Schema) -> None:
    assert_table_failed(tailrace.run(build_job(source)), "permission denied", "orders", "Grant")


def test_the_error_for_a_missing_target_grant_has_the_grant_statement(
    tailrace: Tailrace, source: Schema, target: Schema
) -> None:
    create_orders(source)
    writer_role = use_writer_role(tailrace, target, "select, insert")
    grant = f'GRANT DELETE ON "{target.schema}"."orders" TO {writer_role};'

    assert_table_failed(tailrace.run(build_job(source)), grant)

    target.execute(grant)
    tailrace.run(build_job(source)).expect()


def test_the_error_for_a_missing_ledger_schema_names_the_setting(
    tailrace: Tailrace, source: Schema, target: Schema
) -> None:
    create_orders(source)
    use_writer_role(tailrace, target, "select, insert, delete")
    target.execute("drop schema tailrace")

    assert_table_failed(tailrace.run(build_job(source)), "tailrace", "ledger_schema")
