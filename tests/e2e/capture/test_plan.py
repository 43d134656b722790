"""`plan` describes a capture, and refuses a table before anything is created in the source."""

import pytest

from e2e.capture.scenario import COLUMNS, Capture, get_table_report, on_postgres_15, on_postgres_18
from harness import Postgres, Schema, Tailrace
from harness.assertions import assert_contains
from harness.error_output import assert_error_message
from harness.jobs import Json, build_job

TABLE = f"create table orders ({COLUMNS})"
GENERATED = "create table orders (id int primary key, doubled int generated always as (id * 2) {})"
# The source's DDL, the entry's keys, and a fragment of the error.
REFUSALS: dict[str, tuple[str, Json, str]] = {
    "deferrable_key": ("create table orders (id int primary key deferrable)", {}, "checked immediately"),
    "identity_nothing": (f"{TABLE}; alter table orders replica identity nothing", {}, "REPLICA IDENTITY DEFAULT"),
    "key_without_index": (TABLE, {"key": "status"}, "must be unique"),
    "key_without_identity": ("create table orders (id int not null unique)", {"key": "id"}, "USING INDEX"),
    "nullable_key": ("create table orders (id int unique)", {"key": "id"}, "NOT NULL"),
    "unselected_key": (TABLE, {"select": ["status"]}, "`key`"),
    "partition_identity": (
        f"{TABLE} partition by list (id); create table leaf partition of orders default;"
        "alter table leaf replica identity nothing",
        {},
        "leaf",
    ),
    "partition": (
        f"create table parent ({COLUMNS}) partition by list (id); create table orders partition of parent default",
        {},
        "is a partition",
    ),
    "inheritance": (f"{TABLE}; create table child () inherits (orders)", {}, "inheritance"),
    "unlogged": (f"create unlogged table orders ({COLUMNS})", {}, "unlogged"),
    "view": ("create view orders as select 1 as id", {"key": "id"}, "not a table"),
    "filtered_history": (TABLE, {"mode": "history", "where": "id > 0"}, "REPLICA IDENTITY FULL"),
    "volatile_where": (TABLE, {"where": "status > now()::text"}, "depend only on its row"),
}


def assert_refused(capture: Capture, *fragments: str) -> None:
    for command in ("plan", "run"):
        assert_contains(get_table_report(capture.call(command, "--json").expect(1).report)["error"], *fragments)
        assert (capture.list_slots(), capture.list_publications(), capture.target.list_tables()) == ([], [], [])


def test_plan_lists_what_a_run_creates(capture: Capture) -> None:
    capture.create_table()
    capture.job_keys["slot"] = "shop"

    detail = capture.get_detail("plan")

    assert (detail["capture"], detail["missing_grants"]) == ("shop", [])
    assert_contains("".join(detail["source_ddl"]), "CREATE PUBLICATION", "ADD TABLE", "logical_replication_slot('shop'")
    assert_contains(capture.call("plan").expect().stdout, "capture: shop", "on the source: CREATE PUBLICATION")
    assert (capture.list_slots(), capture.list_publications(), capture.target.list_tables()) == ([], [], [])
    position = capture.load()["capture"]["position"]
    assert (capture.list_slots(), capture.list_publications()) == (["shop"], ["shop"])
    detail = capture.get_detail("plan")
    assert (detail["source_ddl"], detail["position"]) == ([], position)


def test_a_table_without_a_key_is_never_published(capture: Capture) -> None:
    capture.create_table(columns="id int, status text")
    assert_refused(capture, "no primary key", "add one")
    capture.create_table("people")

    assert_contains(capture.load_expecting_error(), "no primary key")

    assert capture.list_published_tables() == ["people"]
    capture.commit("update orders set status = 'paid'", "delete from orders")


@pytest.mark.slow
@pytest.mark.parametrize(("ddl", "keys", "fragment"), REFUSALS.values(), ids=REFUSALS)
def test_an_unsuitable_table_is_refused(capture: Capture, ddl: str, keys: Json, fragment: str) -> None:
    capture.source.execute(ddl)
    capture.entries["orders"] = keys

    assert_refused(capture, fragment)


@pytest.mark.slow
@on_postgres_15
def test_a_generated_column_must_be_omitted_before_postgres_18(capture: Capture) -> None:
    capture.source.execute(GENERATED.format("stored"))
    capture.entries["orders"] = {}
    assert_refused(capture, "doubled", "`select`")
    capture.entries["orders"] = {"select": ["id"]}
    capture.load()

    capture.load_changes_and_compare("insert into orders values (1)")


@pytest.mark.slow
@on_postgres_18
def test_postgres_18_logs_stored_but_not_virtual_generated_columns(capture: Capture) -> None:
    capture.source.execute(GENERATED.format("virtual"))
    capture.entries["orders"] = {}
    assert_refused(capture, "doubled")
    capture.commit("drop table orders", GENERATED.format("stored"))
    capture.load()

    capture.load_changes_and_compare("insert into orders values (1), (2)", "update orders set id = 3 where id = 1")


def test_plan_lists_a_missing_wal_level(postgres: Postgres, postgres_target: Schema, tailrace: Tailrace) -> None:
    tailrace.connections["source"] = postgres.get_database("dwh").url
    postgres_target.execute(TABLE)
    job = build_job(postgres_target, into=postgres_target.qualify_table("copy")) | {"capture": "log"}

    plan = tailrace.call("plan", tailrace.write_job_file(job), "--json").table

    assert_contains("".join(plan["detail"]["missing_grants"]), "wal_level = logical")
    assert_contains(tailrace.run(job).expect(1).table["error"], "wal_level = logical")
    assert postgres_target.count_rows("pg_publication") == 0


@pytest.mark.parametrize(
    ("keys", "fragment"),
    [
        ({"cursor": "id"}, "`cursor` does not apply"),
        ({"mode": "append"}, "mode: merge"),
        ({"select": "id + 1 as id"}, "list of columns"),
        ({"max_rejects": 1}, "applied whole"),
    ],
    ids=["cursor", "mode", "select", "max_rejects"],
)
def test_an_unsupported_key_is_a_usage_error(tailrace: Tailrace, keys: Json, fragment: str) -> None:
    job = {"capture": "log", "tables": [{"from": "public.orders", **keys}]}

    assert_error_message(tailrace.call("plan", tailrace.write_job_file(job)), 2, fragment)
