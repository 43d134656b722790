"""`plan` reports what `run` would do, and writes nothing."""

from collections.abc import Callable

import pytest

from e2e.daily.orders import Orders, build_insert, format_day
from harness.assertions import assert_contains
from harness.markers import on_greenplum, on_postgres

DdlLogReader = Callable[[], list[str]]


def count_ledger_rows(orders: Orders) -> dict[str, int]:
    return {table: orders.target.count_rows(f"tailrace.{table}") for table in orders.target.list_tables_in("tailrace")}


def test_plan_writes_nothing(orders: Orders, read_ddl_log: DdlLogReader) -> None:
    orders.create(mode="merge", cursor="updated_at")
    assert orders.plan()["ddl"]
    assert (read_ddl_log(), count_ledger_rows(orders)) == ([], {})

    orders.load()
    orders.source.execute(f"{build_insert(11)}; alter table orders add note text")
    before = (count_ledger_rows(orders), orders.target.compute_checksum("orders"))
    read_ddl_log()
    assert orders.plan()["position"] == format_day(10)
    orders.plan("--full-refresh", split_rows=3, split_by="id", before=f"delete from {orders.name}")
    assert (read_ddl_log(), count_ledger_rows(orders), orders.target.compute_checksum("orders")) == ([], *before)
    assert orders.load_and_compare()["rows"] == 1


def test_the_planned_ddl_is_what_run_executes(orders: Orders, read_ddl_log: DdlLogReader) -> None:
    orders.create()
    steps: list[tuple[str, dict[str, object]]] = [
        ("select 1", {}),
        ("alter table orders add note varchar(5), alter id type bigint", {"audit_columns": ["_run_id"]}),
        ("alter table orders alter id type text", {"schema_changes": "recreate"}),
    ]
    for change, keys in steps:
        orders.source.execute(change)
        planned = orders.plan(**keys)["ddl"]
        orders.load_and_compare(**keys)
        assert planned
        assert [statement for statement in read_ddl_log() if "orders" in statement] == planned
    assert orders.plan()["ddl"] == []


def test_the_planned_ddl_creates_the_same_table_as_a_staged_load(orders: Orders, schema: str) -> None:
    orders.create(split_rows=3, split_by="id")
    planned = orders.plan()
    report = orders.load_and_compare()
    assert planned["staged"]
    assert planned["splits"] > 1
    assert [planned[key] for key in ("splits", "consistency", "load_path")] == [
        report[key] for key in ("splits", "consistency", "load_path")
    ]
    types = orders.get_column_types()
    orders.target.execute(f"drop schema {schema} cascade")
    orders.target.execute(";".join(orders.plan()["ddl"]))
    assert orders.get_column_types() == types


def test_every_type_that_changes_is_listed(orders: Orders) -> None:
    orders.source.execute("create type mood as enum ('glad'); create domain price as numeric(9,2)")
    orders.create("id int, mood mood, price price, code int", "values (1, 'glad', 1, 1)", columns={"code": "bigint"})
    changes = {change["column"]: change["to"] for change in orders.plan()["type_changes"]}
    assert changes == {"mood": "text", "price": "numeric(9,2)", "code": "bigint"}


def test_the_types_of_an_existing_target_are_listed(orders: Orders) -> None:
    orders.create()
    orders.create_target("updated_at timestamp, status text, id bigint")
    assert orders.plan()["type_changes"] == [
        {"column": "id", "from": "integer", "to": "bigint"},
        {"column": "updated_at", "from": "timestamptz", "to": "timestamp"},
    ]


@on_greenplum
def test_a_skewed_distribution_key_is_reported(orders: Orders) -> None:
    orders.create("id int primary key, status text", "select generate_series(1, 2000), 'new'")
    by_key, by_status = orders.plan(), orders.plan(distributed_by="status")
    assert (by_key["distributed_by"], by_status["distributed_by"]) == (["id"], ["status"])
    assert by_key["skew"] < 1.2
    assert by_status["skew"] == pytest.approx(2)


@on_greenplum
@pytest.mark.parametrize("load_path", ["copy", "segments", "native"])
def test_run_uses_the_planned_load_path(orders: Orders, read_ddl_log: DdlLogReader, load_path: str) -> None:
    orders.create(load_path=load_path)
    assert orders.plan()["load_path"] == load_path
    assert read_ddl_log() == []
    assert orders.load_and_compare()["load_path"] == load_path


@pytest.mark.parametrize("existing", ["nothing", "table", "ledger"])
def test_all_missing_grants_are_reported_in_one_pass(orders: Orders, schema: str, existing: str) -> None:
    orders.create(mode="merge", cursor="updated_at", load_path="segments" if orders.target.is_greenplum else None)
    if existing == "table":
        orders.create_target("id int, status text, updated_at timestamptz")
    if existing == "ledger":
        orders.load(into=orders.target.qualify_table("of_another_role"))
    databases = {f"{schema}_reader": orders.source, f"{schema}_loader": orders.target}
    for role, database in databases.items():
        orders.tailrace.connections[database.database] = database.create_role(role).url

    grants = orders.call("plan", "--json").expect(1).table["detail"]["missing_grants"]
    assert_contains(orders.call("plan").expect(1).stdout, *grants)
    for role, database in databases.items():
        database.execute("\n".join(grant for grant in grants if role in grant))
    assert orders.plan()["missing_grants"] == []
    orders.load_and_compare()
    orders.source.execute(build_insert(11))
    orders.load_and_compare()


@on_postgres
def test_errors_of_all_tables_are_reported_in_one_pass(orders: Orders) -> None:
    orders.create()
    orders.create_target("id int", "values (1)")
    table = orders.source.qualify_table
    entries = [
        {"from": orders.name},
        {"from": table("absent")},
        {"from": orders.name, "into": table("a"), "mode": "append", "cursor": "nope"},
        {"from": orders.name, "into": table("b"), "needs": table("absent")},
    ]
    job = orders.tailrace.write_job_file({"tables": entries})
    unmanaged, absent, mistyped, valid = orders.tailrace.call("plan", job, "--json").expect(1).report["tables"]
    assert_contains(unmanaged["error"], "--adopt")
    assert_contains(absent["error"], "absent")
    assert_contains(mistyped["error"], "nope")
    assert valid["detail"]["ddl"]
    assert orders.plan("--adopt")["ddl"]


def test_the_text_names_hosts_and_ddl_but_no_password(orders: Orders) -> None:
    orders.create()
    orders.tailrace.connections["dwh"] = orders.target.url.replace("@", ":hunter2@")
    result = orders.call("plan").expect()
    assert_contains(result.stdout, f":{orders.source.port}/source", f":{orders.target.port}/dwh", *orders.plan()["ddl"])
    assert "hunter2" not in result.stdout + result.stderr
