"""Configurations that cannot be loaded exactly once fail with a specific error, before any change is made."""

import pytest

from e2e.clickhouse.scenario import COLUMNS, Scenario
from harness import Schema, Tailrace
from harness.assertions import assert_contains, assert_table_failed
from harness.clickhouse import ClickHouse
from harness.clickhouse_debian import DebianClickHouse
from harness.jobs import build_entry, build_job
from harness.orders import create_orders

ORDER_BY = "ORDER BY id"

# (engine of the existing table, table keys, expected error fragment)
UNSUPPORTED_TABLES = [
    ("Memory", {}, "Memory"),
    ("Log", {"mode": "append"}, "Log"),
    (f"SummingMergeTree {ORDER_BY}", {}, "SummingMergeTree"),
    (f"AggregatingMergeTree {ORDER_BY}", {"mode": "append"}, "AggregatingMergeTree"),
    (f"MergeTree {ORDER_BY}", {"mode": "merge"}, "ReplacingMergeTree"),
    ("ReplacingMergeTree ORDER BY (id, day)", {"mode": "merge"}, "key"),
    ("ReplacingMergeTree ORDER BY id", {"mode": "merge", "key": "day", "version_by": "id"}, "key"),
    ("ReplacingMergeTree ORDER BY id", {"mode": "merge", "version_by": "day"}, "version_by"),
    (f"MergeTree {ORDER_BY}", {"mode": "delete_insert", "key": "day"}, "partition"),
    (f"MergeTree PARTITION BY toYYYYMM(day) {ORDER_BY}", {"mode": "delete_insert", "key": "day"}, "partition"),
]

# (table keys for a new table, expected error fragment)
UNSUPPORTED_KEYS = [
    ({"before": "SELECT 1"}, "before"),
    ({"after": "SELECT 1"}, "after"),
    ({"replace_where": "id > 1"}, "replace_where"),
    ({"mode": "merge", "cursor": "id", "deletes": True}, "deletes"),
    ({"engine": "Memory"}, "Memory"),
    ({"engine": "ReplicatedMergeTree('/a', 'b')"}, "Replicated"),
    ({"mode": "merge", "order_by": "day"}, "sorting key"),
    ({"mode": "merge", "engine": "MergeTree"}, "ReplacingMergeTree"),
    ({"mode": "delete_insert", "key": "day", "partition_by": "toYYYYMM(day)"}, "partition"),
    ({"mode": "append", "cursor": "day", "select": "day"}, "key"),
    ({"order_by": "colour"}, "colour"),
    ({"partition_by": "toColour(day)"}, "toColour"),
]


def list_unexpected_results(scenario: Scenario, cases: list[tuple[dict[str, object], str]]) -> list[object]:
    """Loads case n into the table t{n}. Returns the cases that were retried or lack the expected error fragment."""
    entries = [
        build_entry(scenario.source, into=scenario.database.qualify_table(f"t{n}"), **keys)
        for n, (keys, _) in enumerate(cases)
    ]
    tables = scenario.tailrace.run({"tables": entries}, "--adopt").report["tables"]
    return [
        (case, table["error"])
        for case, table in zip(cases, tables, strict=True)
        if case[1] not in (table["error"] or "") or table["retries"]
    ]


def test_incompatible_existing_tables_are_refused(scenario: Scenario) -> None:
    for n, (engine, _, _) in enumerate(UNSUPPORTED_TABLES):
        scenario.database.create_table(f"t{n} ({COLUMNS})", engine)

    assert list_unexpected_results(scenario, [(keys, cause) for _, keys, cause in UNSUPPORTED_TABLES]) == []

    assert [scenario.database.count_rows(table) for table in scenario.database.list_tables()] == [0] * len(
        UNSUPPORTED_TABLES
    )


@pytest.mark.slow
def test_unsupported_keys_are_refused(scenario: Scenario) -> None:
    assert list_unexpected_results(scenario, UNSUPPORTED_KEYS) == []

    assert scenario.database.list_tables() == []


@pytest.mark.slow
def test_views_view_sources_distributed_tables_and_unknown_types_are_refused(scenario: Scenario) -> None:
    database = scenario.database
    database.create_table(f"t0 ({COLUMNS})")
    database.create_table("t1 (id Int32, day Date, total Decimal(12, 2), note Map(String, String))")
    database.execute(
        f"CREATE MATERIALIZED VIEW fed ENGINE = MergeTree {ORDER_BY} AS SELECT id FROM {database.qualify_table('t0')}",
        f"CREATE VIEW t2 AS SELECT * FROM {database.qualify_table('t0')}",
        f"CREATE TABLE t3 ({COLUMNS}) ENGINE = Distributed(shards, {database.name}, t0)",
    )

    assert (
        list_unexpected_results(scenario, [({}, "fed"), ({}, "Map(String, String)"), ({}, "View"), ({}, "Distributed")])
        == []
    )


@pytest.mark.slow
def test_clickhouse_is_refused_as_a_source(scenario: Scenario) -> None:
    result = scenario.tailrace.run({"source": "dwh", "target": "source", "tables": [{"from": "system.one"}]})

    assert_contains(result.expect(2).stderr, "ClickHouse, which cannot be a source")


def test_a_wrong_password_is_not_retried_or_printed(scenario: Scenario, clickhouse: ClickHouse) -> None:
    scenario.tailrace.connections["dwh"] = f"clickhouse://loader:not-this-one@127.0.0.1:{clickhouse.port}/default"

    result = scenario.run()

    assert_table_failed(result, "Authentication failed")
    assert result.table["retries"] == 0
    assert "not-this-one" not in result.stdout + result.stderr


@pytest.mark.slow
def test_a_server_before_22_3_is_refused_by_its_version(tailrace: Tailrace, source: Schema) -> None:
    create_orders(source)
    with DebianClickHouse() as server:
        tailrace.connections["dwh"] = server.url

        assert_table_failed(tailrace.run(build_job(source)), "18.16", "22.3")
