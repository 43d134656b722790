"""Poolers, standbys, and segments that cannot reach the worker."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

import psycopg
import pytest

from e2e.operations.orders import INCREMENTAL, STAGED, Orders
from e2e.operations.synchronization import ReadBarrier, start_half_staged_run
from harness import Database, PgBouncer, Postgres, Tailrace, allocate_port
from harness.assertions import assert_contains
from harness.failpoints import resume_and_wait
from harness.jobs import configure_connection
from harness.markers import on_greenplum, on_postgres
from harness.ports import HOST
from harness.postgres import Standby

SESSION_SETTINGS_QUERY = "select name, setting from pg_settings where source = 'session' and name <> 'application_name'"


@pytest.mark.parametrize(
    ("pooled", "target"), [("source", "postgres"), ("dwh", "postgres"), ("dwh", "greenplum")], indirect=["target"]
)
def test_a_database_behind_pgbouncer_in_transaction_mode(tailrace: Tailrace, orders: Orders, pooled: str) -> None:
    database = orders.source if pooled == "source" else orders.target
    tables = [orders, orders.create_another("staged"), orders.create_another("merged")]
    job = {
        "tables": [
            tables[0].build_entry(**INCREMENTAL),
            tables[1].build_entry(**STAGED),
            tables[2].build_entry(mode="merge"),
        ]
    }
    with PgBouncer(database) as pool:
        tailrace.connections[pooled] = pool.url
        client = Database(port=pool.port, database=database.database)
        settings = client.fetch_rows(SESSION_SETTINGS_QUERY)
        for _ in range(2):
            for table in tables:
                table.insert_rows(100)
            report = tailrace.run(job).expect().report
            assert [table["retries"] for table in report["tables"]] == [0, 0, 0]
            assert report["tables"][1]["splits"] > 1
            for table in tables:
                table.assert_loaded()

        # Later clients of the pool inherit any session state that is left on its backends.
        for _ in range(8):
            assert client.fetch_rows(SESSION_SETTINGS_QUERY) == settings
            assert client.count_rows("pg_prepared_statements") == 0


@on_postgres
def test_a_wrong_pooler_password_is_not_treated_as_an_outage(tailrace: Tailrace, orders: Orders) -> None:
    with PgBouncer(replace(orders.source, password="right"), settings={"auth_type": "md5"}) as pool:
        tailrace.connections["source"] = pool.url.replace(":right@", ":wrong@")
        result = tailrace.run(orders.build_job()).expect(1)
        assert 1 <= pool.process.log.count("pooler error: password authentication failed") <= 3
    assert_contains(result.stderr, "password authentication failed", "check the user and password")


@on_postgres
def test_a_run_waits_for_a_full_pooler(tailrace: Tailrace, orders: Orders) -> None:
    settings = {"auth_type": "md5", "max_client_conn": 8}
    with PgBouncer(replace(orders.source, password="right"), settings=settings) as pool, ExitStack() as clients:
        for _ in range(8):
            clients.enter_context(psycopg.connect(pool.url))
        tailrace.connections["source"] = pool.url
        run = tailrace.start_run(orders.build_job())
        # Each attempt connects twice, and an unreachable server gets three attempts.
        run.wait_for(lambda: pool.process.log.count("pooler error: no more connections") > 6, "a fourth attempt")
        clients.close()
        run.wait_for_result().expect()
    orders.assert_loaded()


@on_postgres
def test_a_pool_no_larger_than_max_connections_is_enough(tailrace: Tailrace, orders: Orders) -> None:
    with PgBouncer(orders.source, settings={"default_pool_size": 2, "query_wait_timeout": 20}) as pool:
        configure_connection(tailrace, "source", url=pool.url, max_connections=2)
        other = orders.create_another("other")
        report = tailrace.run({"tables": [orders.build_entry(**STAGED), other.build_entry(**STAGED)]}).expect().report
    assert [table["retries"] for table in report["tables"]] == [0, 0]
    orders.assert_loaded()
    other.assert_loaded()


@pytest.fixture
def standby(tailrace: Tailrace, orders: Orders, postgres: Postgres) -> Iterator[Standby]:
    """A standby that is the source, and that immediately cancels any query that conflicts with recovery."""
    with postgres.create_standby({"max_standby_streaming_delay": 0}) as server:
        tailrace.connections["source"] = replace(orders.source, port=server.port).url
        yield server


def cause_recovery_conflict(orders: Orders, standby: Standby) -> None:
    orders.rewrite()
    orders.source.execute("vacuum (truncate false) orders")
    standby.wait_for_replay()
    assert "conflict with recovery" in standby.process.log


@on_postgres
def test_a_read_that_a_standby_cancels_is_retried(tailrace: Tailrace, orders: Orders, standby: Standby) -> None:
    barrier = ReadBarrier(orders.source)
    standby.wait_for_replay()
    run = tailrace.start_run({"defaults": {"mode": "append"}, **barrier.job})
    barrier.wait_for_reader(standby.admin)
    cause_recovery_conflict(orders, standby)
    barrier.open()

    assert run.wait_for_result().expect().table["retries"] >= 1
    orders.assert_loaded()


@on_postgres
def test_a_load_restarts_when_a_standby_terminates_its_snapshot_session(
    tailrace: Tailrace, orders: Orders, standby: Standby
) -> None:
    run = start_half_staged_run(tailrace, orders.build_job(mode="append", **STAGED))
    cause_recovery_conflict(orders, standby)

    assert resume_and_wait(run).expect().table["retries"] >= 1
    orders.assert_loaded()


@pytest.fixture
def silent_address() -> Iterator[str]:
    """Accepts connections and never responds, which simulates a firewall that drops packets."""
    with socket.create_server((HOST, 0)) as listener:
        yield f"{HOST}:{listener.getsockname()[1]}"


@pytest.fixture
def closed_address() -> str:
    return f"{HOST}:{allocate_port()}"


@pytest.mark.parametrize("kind", ["closed_address", "silent_address"])
@on_greenplum
def test_auto_falls_back_to_copy_when_the_segments_cannot_reach_the_worker(
    tailrace: Tailrace, orders: Orders, request: pytest.FixtureRequest, kind: str
) -> None:
    address = request.getfixturevalue(kind)
    # Large enough for `auto` to prefer the segments.
    orders.source.execute("update orders set note = repeat(note, 100)")

    table = tailrace.run(orders.build_job(), "--gpfdist-advertise", address, timeout=60).expect().table
    assert table["load_path"] == "copy"
    (note,) = [note for note in table["notes"] if "cannot reach" in note]
    assert address in note
    assert "--gpfdist-advertise" in note
    orders.assert_loaded()


@on_greenplum
def test_load_path_segments_fails_with_the_cause_when_the_worker_is_unreachable(
    tailrace: Tailrace, orders: Orders, closed_address: str
) -> None:
    result = tailrace.run(
        orders.build_job(load_path="segments"), "--gpfdist-advertise", closed_address, timeout=60
    ).expect(1)
    assert f"cannot reach this worker at gpfdist://{closed_address}" in result.table["error"]
    assert not orders.target.has_table("orders")
