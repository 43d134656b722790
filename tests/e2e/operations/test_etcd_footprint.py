"""Many runs, and one run of many tables, against an etcd with its default limits. Run with -s to see the figures."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from e2e.operations.orders import Orders
from e2e.operations.synchronization import collect_samples
from harness import Cluster, Tailrace
from harness.markers import on_postgres

MIB = 1 << 20
REQUEST_LIMIT = 1.5 * MIB
STORAGE_LIMIT = 2048 * MIB

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600), on_postgres]


@contextmanager
def start_measured_cluster(tailrace: Tailrace, run_count: int) -> Iterator[Cluster]:
    with Cluster(tailrace, worker_args=["--slots", "4"]) as cluster:
        etcd, leader, started = cluster.etcd, cluster.wait_for_leader(), time.monotonic()
        writes = leader.get_metrics()["tailrace_etcd_writes_total"]

        def get_max_value_size() -> int:
            return max(map(len, etcd.read_keys().values()))

        with collect_samples(get_max_value_size, interval=10) as max_value_sizes:
            yield cluster
        writes = leader.get_metrics()["tailrace_etcd_writes_total"] - writes
        # The database file never shrinks, so its final size is its maximum.
        metrics, contents = etcd.get_metrics(), etcd.read_keys()
        size = metrics["etcd_mvcc_db_total_size_in_bytes"]

    print(
        f"\n{time.monotonic() - started:.0f} s, {writes / run_count:.2f} etcd writes per run"
        f" ({metrics['etcd_mvcc_put_total'] / run_count:.2f} keys put), largest value {max(max_value_sizes)} bytes,"
        f" {len(contents)} keys with {sum(map(len, contents.values()))} bytes kept, database {size / MIB:.1f} MiB"
    )
    assert max(max_value_sizes) < REQUEST_LIMIT / 2
    assert size < STORAGE_LIMIT / 10


def test_ten_thousand_runs(tailrace: Tailrace, orders: Orders) -> None:
    client_count, runs_per_client = 8, 1250
    tables = [orders.create_another(f"client_{number}", row_count=1) for number in range(client_count)]

    with (
        start_measured_cluster(tailrace, client_count * runs_per_client) as cluster,
        ThreadPoolExecutor(client_count) as pool,
    ):

        def submit_all(table: Orders) -> int:
            job = tailrace.write_job_file(table.build_job(mode="append"))
            for _ in range(runs_per_client):
                cluster.submit(job).expect()
            return table.target.count_rows(table.name)

        assert list(pool.map(submit_all, tables)) == [runs_per_client] * client_count


def test_one_run_of_five_thousand_tables(tailrace: Tailrace, orders: Orders) -> None:
    names = [f"справочник_{number}" for number in range(5000)]
    with orders.source.connect() as connection:
        for name in names:
            connection.execute(f"create table {name} as select 1 as id")
    job = {"tables": [{"from": orders.source.qualify_table(name)} for name in names]}

    with start_measured_cluster(tailrace, 1) as cluster:
        report = cluster.submit(job, timeout=3000).expect().report
    assert [table["rows"] for table in report["tables"]] == [1] * len(names)

    # Dropping them with their schema would take more locks than one transaction may hold.
    for database in (orders.source, orders.target):
        with database.connect() as connection:
            for name in names:
                connection.execute(f"drop table {name}")
