"""A JVM crash causes one retry, and no JVM outlives its worker."""

import os
import signal
from collections.abc import Iterator
from pathlib import Path

import pytest

from e2e.jdbc.jdbc_source import JdbcSource, parametrize_databases
from harness import Cluster, Etcd, Process, Schema, wait_until
from harness.assertions import assert_table_failed
from harness.barrier import hold_barrier

pytestmark = parametrize_databases("postgresql")

PASSWORD = "t0p-secret"


def list_jvm_pids(parent: Process) -> list[int]:
    threads = Path(f"/proc/{parent.pid}/task").glob("*/children")
    return [int(child) for children in threads for child in children.read_text().split()]


def has_exited(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except FileNotFoundError, ProcessLookupError:
        return True


def create_files_view(source: Schema, condition: str = "true") -> None:
    """Creates the view `files`: 49,999 small rows, then one row whose size is read from the table `sizes`."""
    source.execute(f"""
        create table sizes as select 1 as bytes;
        create view files as
        select n as id, case when n < 50000 then 'small' when {condition} then repeat('x', bytes) end as body
        from generate_series(1, 50000) n, sizes
    """)


@pytest.fixture
def single_worker_cluster(jdbc_source: JdbcSource, etcd: Etcd) -> Iterator[Cluster]:
    jdbc_source.configure(password=PASSWORD, java_options=["-Xmx24m"])
    with Cluster(jdbc_source.tailrace, etcd=etcd, workers=1) as cluster:
        yield cluster


@pytest.mark.parametrize("fault", ["killed", "out of memory"])
def test_a_jvm_crash_during_a_read_causes_one_retry(
    jdbc_source: JdbcSource, source: Schema, single_worker_cluster: Cluster, fault: str
) -> None:
    (worker,) = single_worker_cluster.workers
    with hold_barrier(source) as barrier:
        create_files_view(source, barrier.sql_expression)
        source.execute(f"update sizes set bytes = {30 << 20 if fault == 'out of memory' else 1}")
        run = single_worker_cluster.start_submit(jdbc_source.build_job("files"))
        barrier.wait_for_arrival()
        # The attempt that is blocked at the barrier still uses the size that it read at its start.
        source.execute("update sizes set bytes = 1")
        assert list_jvm_pids(worker)
        for pid in list_jvm_pids(worker):
            assert PASSWORD.encode() not in Path(f"/proc/{pid}/cmdline").read_bytes()
            if fault == "killed":
                os.kill(pid, signal.SIGKILL)

    report = run.wait_for_result().expect().table

    assert report["retries"] == 1 and worker.is_running
    assert jdbc_source.target.fetch_rows("select count(*), count(distinct id) from files") == [(50000, 50000)]
    assert PASSWORD not in worker.log


@pytest.mark.slow
def test_the_error_for_a_value_larger_than_the_heap_names_java_options(
    jdbc_source: JdbcSource, source: Schema, single_worker_cluster: Cluster
) -> None:
    create_files_view(source)
    source.execute(f"update sizes set bytes = {30 << 20}")

    assert_table_failed(
        single_worker_cluster.submit(jdbc_source.build_job("files")), "OutOfMemoryError", "-Xmx", "java_options"
    )

    single_worker_cluster.submit(jdbc_source.build_job("sizes")).expect()


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL], ids=["cancelled", "killed"])
def test_a_blocked_query_and_its_jvm_end_with_the_run(
    jdbc_source: JdbcSource, source: Schema, stop_signal: signal.Signals
) -> None:
    with hold_barrier(source) as barrier:
        create_files_view(source, barrier.sql_expression)
        run = jdbc_source.tailrace.start_run(jdbc_source.build_job("files"))
        barrier.wait_for_arrival()
        jvm_pids = list_jvm_pids(run)

        run.terminate(stop_signal=stop_signal)

        assert jvm_pids
        wait_until(lambda: all(map(has_exited, jvm_pids)), "the JVMs to end")
        wait_until(lambda: not source.count_rows("pg_locks where objid = 7002"), "the query to be cancelled")
    assert not jdbc_source.target.has_table("files")
