"""A connection's limits apply across workers and jobs, and jobs share the capacity fairly."""

import time

import pytest

from e2e.operations.orders import INCREMENTAL, ROWS, STAGED, Orders
from e2e.operations.synchronization import assert_peak_connections, collect_samples
from harness import Cluster, Database, Etcd, Tailrace, wait_until
from harness.failpoints import build_failpoint_env
from harness.jobs import configure_connection
from harness.markers import on_greenplum, on_postgres

SLOW_WRITES = build_failpoint_env("write.before_commit=sleep(200)@*", "publish.before_commit=sleep(200)@*")


def get_database(orders: Orders, connection: str) -> Database:
    return orders.source if connection == "source" else orders.target


@pytest.mark.parametrize(("connection", "limit"), [("source", 1), ("dwh", 1), ("source", 3), ("dwh", 3)])
@on_postgres
def test_max_connections_applies_across_workers_and_jobs(
    tailrace: Tailrace, orders: Orders, etcd: Etcd, connection: str, limit: int
) -> None:
    configure_connection(tailrace, connection, max_connections=limit)
    staged = [orders, orders.create_another("second")]
    small = [orders.create_another(f"small_{number}", row_count=10) for number in range(2)]
    jobs = [
        {"tables": [staged_table.build_entry(split_rows=1500), small_table.build_entry()]}
        for staged_table, small_table in zip(staged, small, strict=True)
    ]

    with (
        Cluster(tailrace, etcd=etcd, worker_args=["--slots", "4"], env=SLOW_WRITES) as cluster,
        assert_peak_connections(limit, get_database(orders, connection)),
    ):
        runs = [cluster.start_submit(job) for job in jobs]
        cluster.call("plan", tailrace.write_job_file(jobs[0])).expect()
        for run in runs:
            run.wait_for_result().expect()
    for table in staged + small:
        table.assert_loaded()


@pytest.mark.parametrize("limit", [1, 4])
def test_snapshot_sessions_do_not_exhaust_max_connections(tailrace: Tailrace, orders: Orders, limit: int) -> None:
    for connection in ("source", "dwh"):
        configure_connection(tailrace, connection, max_connections=limit)
    tables = [orders, *(orders.create_another(f"more_{number}") for number in range(limit))]

    with assert_peak_connections(limit, orders.source), assert_peak_connections(limit, orders.target):
        job = {"tables": [table.build_entry(split_rows=1500) for table in tables]}
        report = tailrace.run(job, "--slots", "8", env=SLOW_WRITES).expect().report
    assert all(table["splits"] > 1 and table["consistency"] == "snapshot" for table in report["tables"])
    for table in tables:
        table.assert_loaded()


@on_postgres
def test_max_connections_defaults_to_8(tailrace: Tailrace, orders: Orders) -> None:
    slow_env = build_failpoint_env("write.before_commit=sleep(600)@*")
    with assert_peak_connections(8, orders.source):
        tailrace.run(orders.build_job(split_rows=150), "--slots", "16", env=slow_env).expect()


@on_postgres
def test_loads_in_opposite_directions_share_one_connection_each(tailrace: Tailrace, orders: Orders) -> None:
    for connection in ("source", "dwh"):
        configure_connection(tailrace, connection, max_connections=1)
    reverse_orders = Orders(orders.target, orders.source, "back").create()

    tailrace.run(
        {"tables": [orders.build_entry(**STAGED), reverse_orders.build_entry(**STAGED, source="dwh", target="source")]}
    ).expect()
    orders.assert_loaded()
    reverse_orders.assert_loaded()


@pytest.mark.slow
@on_greenplum
def test_an_append_optimised_table_gets_at_most_127_writers(tailrace: Tailrace, orders: Orders) -> None:
    for connection in ("source", "dwh"):
        configure_connection(tailrace, connection, max_connections=140)
    orders.insert_rows(30_000)
    writers = "pg_stat_activity where application_name ~ '^tailrace .* write .' and xact_start is not null"

    with collect_samples(lambda: orders.target.count_rows(writers), interval=0.5) as counts:
        job, slow_env = (
            orders.build_job(split_rows=220, storage="column"),
            build_failpoint_env("write.before_commit=sleep(30000)@*"),
        )
        table = tailrace.run(job, "--slots", "140", env=slow_env, timeout=400).expect().table
    assert table["splits"] > 127
    assert 64 <= max(counts) <= 127
    assert table["retries"] == 0
    orders.assert_loaded()


@pytest.mark.parametrize("connection", ["source", "dwh"])
@on_postgres
def test_max_rows_per_second_applies_across_workers_and_jobs(
    tailrace: Tailrace, orders: Orders, etcd: Etcd, connection: str
) -> None:
    rate, split_rows = 1500, 300
    configure_connection(tailrace, connection, max_rows_per_second=rate)
    tables = [orders, orders.create_another("second")]

    with Cluster(tailrace, etcd=etcd, worker_args=["--slots", "1"]) as cluster:
        started = time.monotonic()
        runs = [cluster.start_submit(table.build_job(split_rows=split_rows)) for table in tables]
        workers = {worker for run in runs for worker in run.wait_for_result().expect().table["workers"]}
        elapsed = time.monotonic() - started

    assert len(workers) == 2
    # A lower bound, so a slow machine cannot fail it. It allows a burst of one second of rows.
    assert elapsed >= (2 * ROWS - rate) / rate
    for table in tables:
        table.assert_loaded()


@on_postgres
def test_a_read_only_connection_is_read_but_never_written(tailrace: Tailrace, orders: Orders, etcd: Etcd) -> None:
    configure_connection(tailrace, "source", read_only=True)
    tailrace.connections["frozen"] = {"url": orders.target.url, "read_only": True}
    job = tailrace.write_job_file({"target": "frozen", **orders.build_job(**INCREMENTAL)})
    set_state = ["state", "set", str(job), "--table", orders.source.qualify_table("orders"), "5"]

    with Cluster(tailrace, etcd=etcd) as cluster:
        for result in (tailrace.run(job), cluster.submit(job), tailrace.call(*set_state), cluster.call(*set_state)):
            assert result.code in (1, 2)
            assert "read_only" in result.stderr
        assert orders.target.list_tables() + orders.target.list_tables_in("tailrace") == []

        cluster.submit(orders.build_job()).expect()
        cluster.call("verify", tailrace.write_job_file({"target": "frozen", **orders.build_job()})).expect()


@on_postgres
def test_the_stricter_limit_applies_when_worker_settings_differ(
    tailrace: Tailrace, orders: Orders, cluster: Cluster
) -> None:
    configure_connection(tailrace, "dwh", read_only=True)
    cluster.add_worker()
    cluster.wait_ready()

    assert "read_only" in cluster.submit(orders.build_job()).stderr
    assert orders.target.list_tables() == []


@on_postgres
def test_a_query_cannot_write_to_its_source(tailrace: Tailrace, orders: Orders) -> None:
    source = orders.source
    source.execute(
        f"create function wipe() returns int language sql as 'delete from {source.qualify_table('orders')}; select 1'"
    )
    entry = {
        "query": f"select {source.qualify_table('wipe')}() as id",
        "into": source.qualify_table("wiped"),
        "mode": "replace",
    }

    assert "read-only transaction" in tailrace.run({"tables": [entry]}).expect(1).table["error"]
    assert source.count_rows("orders") == ROWS


@pytest.mark.parametrize("limited_resource", ["slots", "connections"])
@pytest.mark.parametrize("large_dimension", ["tables", "splits"])
@on_postgres
def test_a_large_job_does_not_starve_a_small_one(
    tailrace: Tailrace, orders: Orders, etcd: Etcd, limited_resource: str, large_dimension: str
) -> None:
    small = orders.create_another("small", row_count=10)
    if large_dimension == "tables":
        large = {
            "tables": [small.build_entry(into=orders.target.qualify_table(f"copy_{number}")) for number in range(300)]
        }
    else:
        orders.insert_rows(30_000)
        large = orders.build_job(split_rows=100)
    if limited_resource == "connections":
        configure_connection(tailrace, "source", max_connections=2)
    slots = ["--slots", "2" if limited_resource == "slots" else "8"]

    with Cluster(tailrace, etcd=etcd, workers=1, worker_args=slots, env=SLOW_WRITES) as cluster:

        def count_completed_splits() -> int:
            return sum(table["splits_done"] for table in cluster.get_status("large")["tables"])

        cluster.call("submit", tailrace.write_job_file(large), "--run-id", "large").expect()
        wait_until(lambda: count_completed_splits() >= 2, "the large job to complete two splits")
        cluster.submit(small.build_job()).expect()
        assert count_completed_splits() < 150
    small.assert_loaded()
