"""The consistency of split reads, and identifiers that the server would truncate."""

from typing import Any

import pytest

from e2e.operations.orders import ROWS, STAGED, Orders, list_qualified_staging_tables
from e2e.operations.synchronization import collect_samples, start_half_staged_run, terminate_sessions
from harness import Tailrace
from harness.failpoints import ONE_SLOT, build_failpoint_env, resume_and_wait
from harness.markers import on_postgres

# 58 bytes, 5 fewer than the identifier limit.
LONG_STEM = "я" * 29


@on_postgres
def test_a_load_restarts_when_its_snapshot_is_lost(tailrace: Tailrace, orders: Orders) -> None:
    run = start_half_staged_run(tailrace, orders.build_job(**STAGED))
    terminate_sessions(orders.source)
    orders.rewrite()
    orders.source.execute("vacuum full orders")

    assert resume_and_wait(run).expect().table["retries"] >= 1
    orders.assert_loaded()
    assert list_qualified_staging_tables(orders.target) == []


@on_postgres
def test_a_load_restarts_a_bounded_number_of_times(tailrace: Tailrace, orders: Orders) -> None:
    seen_staging_tables: set[str] = set()

    def terminate_snapshot_sessions() -> None:
        if staging := set(list_qualified_staging_tables(orders.target)) - seen_staging_tables:
            seen_staging_tables.update(staging)
            terminate_sessions(orders.source)

    with collect_samples(terminate_snapshot_sessions):
        slow_env = build_failpoint_env("write.after_commit=sleep(200)@*")
        table = tailrace.run(orders.build_job(split_rows=100), *ONE_SLOT, env=slow_env).expect(1).table
    assert len(seen_staging_tables) > 1
    assert "snapshot" in table["error"]
    assert not orders.target.has_table("orders")


@on_postgres
def test_a_killed_run_resumes_table_by_table(tailrace: Tailrace, orders: Orders) -> None:
    second = orders.create_another("second")
    job = {
        "tables": [
            orders.build_entry(mode="append"),
            second.build_entry(**STAGED, needs=orders.source.qualify_table("orders")),
        ]
    }
    start_half_staged_run(tailrace, job, "--run-id", "nightly").kill()
    published = orders.compute_source_checksum()
    orders.rewrite()
    second.rewrite()

    report = tailrace.run(job, "--run-id", "nightly").expect().report
    assert [table["rows"] for table in report["tables"]] == [ROWS, ROWS]
    assert orders.compute_target_checksum() == published
    second.assert_loaded()


@on_postgres
def test_a_role_that_may_read_only_the_parent_loads_in_splits(tailrace: Tailrace, orders: Orders, schema: str) -> None:
    tailrace.connections["source"] = orders.source.create_role(schema).url
    orders.source.execute(f"""
        create table parts (like orders) partition by hash (id);
        create table even partition of parts for values with (modulus 2, remainder 0);
        create table odd partition of parts for values with (modulus 2, remainder 1);
        insert into parts select * from orders;
        grant usage on schema {schema} to {schema};
        grant select on parts to {schema}
    """)
    parts = Orders(orders.source, orders.target, "parts")
    assert tailrace.run(parts.build_job(**STAGED)).expect().table["splits"] > 1
    parts.assert_loaded()


@on_postgres
def test_a_nondeterministic_source_is_one_split_unless_split_by_is_set(tailrace: Tailrace, orders: Orders) -> None:
    source, name = orders.source, orders.source.qualify_table
    source.execute(f"""
        create view recent as select * from orders where now() > '2000-01-01';
        create extension if not exists postgres_fdw;
        create server {source.schema} foreign data wrapper postgres_fdw
            options (host '127.0.0.1', port '{source.port}', dbname '{source.database}');
        create user mapping for current_user server {source.schema} options (user '{source.user}');
        create foreign table remote (id integer, amount integer, note text)
            server {source.schema} options (table_name 'orders');
        analyze orders, remote
    """)
    entries: dict[str, Any] = {
        "query": {"query": f"select * from {name('orders')} limit {ROWS}"},
        "view": {"from": name("recent")},
        "filter": {"from": name("orders"), "where": "now() > '2000-01-01'"},
        "foreign": {"from": name("remote")},
    }
    tables = [{**entry, "into": name(kind), "mode": "replace", **STAGED} for kind, entry in entries.items()]

    for defaults in ({}, {"split_by": "id"}):
        report = tailrace.run({"defaults": defaults, "tables": tables}).expect().report
        for kind, table in zip(entries, report["tables"], strict=True):
            assert (table["splits"] > 1) == bool(defaults), table
            assert Orders(source, orders.target, kind).compute_target_checksum() == orders.compute_source_checksum()


def test_a_name_that_the_server_would_truncate_is_rejected(tailrace: Tailrace, orders: Orders) -> None:
    truncated_name = f"{LONG_STEM}__202"
    orders.target.execute(f'create table "{truncated_name}" (id integer, amount integer, note text)')

    result = tailrace.run(orders.build_job(mode="append", into=orders.target.qualify_table(f"{truncated_name}6")))
    assert result.code in (1, 2)
    assert "64 bytes" in result.stderr
    assert orders.target.count_rows(f'"{truncated_name}"') == 0


def test_maximum_length_names_get_distinct_staging_tables(tailrace: Tailrace, orders: Orders) -> None:
    years = [orders.create_another(f"{LONG_STEM}_{year}") for year in (2025, 2026)]
    job = {"tables": [year.build_entry(**STAGED) for year in years]}
    # The first run creates the tables, and the second replaces their rows.
    for _ in range(2):
        tailrace.run(job).expect()
        for year in years:
            year.assert_loaded()
            year.rewrite()


@pytest.mark.parametrize("wildcard", [False, True], ids=["listed", "wildcard"])
@on_postgres
def test_two_replace_entries_with_one_target_are_rejected(tailrace: Tailrace, orders: Orders, wildcard: bool) -> None:
    other = orders.create_another("other")
    tables = [{"from": orders.source.qualify_table("*")}] if wildcard else [orders.build_entry(), other.build_entry()]
    result = tailrace.run({"defaults": {"into": orders.target.qualify_table("both")}, "tables": tables}).expect(2)
    assert "both go into" in result.stderr
    assert orders.target.list_tables() == []
