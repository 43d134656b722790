"""`before`, `after` and `needs`."""

from typing import Any

import pytest

from e2e.daily.orders import Orders, build_insert
from harness.assertions import assert_contains
from harness.markers import on_postgres


@pytest.fixture
def trace_table(orders: Orders) -> str:
    orders.target.execute("create table trace (step text, seen bigint)")
    return orders.target.qualify_table("trace")


def build_star_schema_job(orders: Orders, **dimension_keys: Any) -> dict[str, Any]:
    """The fact table is the first entry, and its `before` hook records the dimension table's row count."""
    qualify_table = orders.source.qualify_table
    orders.create(
        needs="customers",
        before=f"insert into {qualify_table('trace')} select '', count(*) from {qualify_table('customers')}",
    )
    orders.source.execute(
        "create table customers as select generate_series(1, 3) id; create table other as select 1 id"
    )
    dimension = {"from": qualify_table("customers"), "after": "select pg_sleep(0.3)"} | dimension_keys
    return {"tables": [*orders.build_job()["tables"], dimension, {"from": qualify_table("other")}]}


@pytest.mark.parametrize("split_rows", [None, 4], ids=["direct", "staged"])
def test_hooks_see_the_table_before_and_after(orders: Orders, trace_table: str, split_rows: int | None) -> None:
    hooks = {
        step: f"insert into {trace_table} select '{step}', count(*) from {orders.name}" for step in ("before", "after")
    }
    orders.create(split_rows=split_rows, split_by="id", **hooks)
    orders.load()
    orders.source.execute(build_insert(11))
    orders.load_and_compare()
    assert sorted(orders.target.fetch_rows("select * from trace")) == [
        ("after", 10),
        ("after", 11),
        ("before", 0),
        ("before", 10),
    ]


@pytest.mark.parametrize("hook", ["before", "after"])
def test_a_failing_hook_rolls_back_the_load_and_its_position(orders: Orders, trace_table: str, hook: str) -> None:
    orders.create(mode="append", cursor="id")
    orders.load()
    orders.source.execute(build_insert(11))
    error = orders.load_expecting_error(**{hook: [f"insert into {trace_table} values ('first', 1)", "select 1 / 0"]})
    assert_contains(error, f"`{hook}`", "division by zero")
    assert orders.target.count_rows("trace") == 0
    assert orders.load_and_compare()["rows"] == 1


def test_hooks_take_parameters_and_run_once_per_run_id(orders: Orders, trace_table: str) -> None:
    orders.create(
        after=f"insert into {trace_table} values ({{{{ who }}}}, 1); insert into {trace_table} values ('a;b', 2);"
    )
    for _ in range(2):
        job = orders.build_job() | {"params": {"who": None}}
        orders.tailrace.run(job, "--param", "who=O'Brien", "--run-id", "nightly").expect()
    assert orders.target.fetch_column("select step from trace order by seen") == ["O'Brien", "a;b"]


@on_postgres
def test_a_hook_with_commit_is_rejected(orders: Orders) -> None:
    assert_contains(orders.call("check", before="select 1; commit").expect(2).stderr, "`before`", "COMMIT")


def test_facts_wait_for_their_dimension(orders: Orders, trace_table: str) -> None:
    orders.tailrace.run(build_star_schema_job(orders)).expect()
    assert orders.target.fetch_column(f"select seen from {trace_table}") == [3]


@on_postgres
@pytest.mark.usefixtures("trace_table")
def test_a_failed_dimension_blocks_only_its_dependents(orders: Orders) -> None:
    facts, dimension, other = (
        orders.tailrace.run(build_star_schema_job(orders, after="select 1 / 0")).expect(1).report["tables"]
    )
    assert (facts["state"], dimension["state"], other["state"]) == ("failed", "failed", "succeeded")
    assert_contains(facts["error"], "customers")
    assert orders.target.list_tables() == ["other", "trace"]


@on_postgres
@pytest.mark.parametrize(("keys", "arguments"), [({"active": False}, []), ({}, ["--table", "orders"])])
def test_a_dimension_left_out_of_the_run_is_not_waited_for(
    orders: Orders, trace_table: str, keys: dict[str, bool], arguments: list[str]
) -> None:
    orders.target.execute("create table customers (id int)")
    orders.tailrace.run(build_star_schema_job(orders, **keys), *arguments).expect()
    assert orders.target.fetch_column(f"select seen from {trace_table}") == [0]


@on_postgres
@pytest.mark.parametrize(
    ("needs", "hints"), [("orders", ["cycle", "orders", "customers"]), ("othre", ["othre", "not in the job"])]
)
def test_cyclic_or_unknown_needs_are_rejected(orders: Orders, needs: str, hints: list[str]) -> None:
    job = orders.tailrace.write_job_file(build_star_schema_job(orders, needs=needs))
    for command in ("check", "run"):
        assert_contains(orders.tailrace.call(command, job).expect(2).stderr, *hints)
    assert orders.target.list_tables() == []
