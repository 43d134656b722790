"""Staging tables, ledger entries and run history are deleted only when they are no longer needed."""

from e2e.operations.orders import INCREMENTAL, ROWS, STAGED, Orders, backdate_staging, list_qualified_staging_tables
from e2e.operations.synchronization import ReadBarrier, start_half_staged_run
from harness import Cluster, Etcd, Schema, Tailrace, wait_until
from harness.catalog import backdate_ledger
from harness.failpoints import ONE_SLOT, resume_and_wait, start_paused_run, start_sleeping_run
from harness.jobs import configure_connection
from harness.markers import on_postgres


def assert_no_staging_state(target: Schema) -> None:
    remaining = (
        list_qualified_staging_tables(target),
        target.count_rows("tailrace.stages"),
        target.count_rows("tailrace.receipts"),
    )
    assert remaining == ([], 0, 0)


def test_staging_is_dropped_after_success_failure_and_cancellation(tailrace: Tailrace, orders: Orders) -> None:
    tailrace.run(orders.build_job(**STAGED)).expect()
    assert_no_staging_state(orders.target)

    tailrace.run(orders.build_job(**STAGED, after="select 1 / 0")).expect(1)
    assert_no_staging_state(orders.target)

    cancelled = start_sleeping_run(tailrace, orders.build_job(**STAGED), "write.after_commit", *ONE_SLOT)
    assert list_qualified_staging_tables(orders.target)
    cancelled.interrupt()
    cancelled.wait_for_result().expect(1)
    assert_no_staging_state(orders.target)


def test_the_next_load_of_a_table_drops_a_killed_runs_staging(tailrace: Tailrace, orders: Orders) -> None:
    start_half_staged_run(tailrace, orders.build_job(**STAGED)).kill()
    assert list_qualified_staging_tables(orders.target)
    tailrace.run(orders.build_job()).expect()
    assert_no_staging_state(orders.target)


def test_any_run_drops_staging_that_has_been_idle_for_keep_scratch(tailrace: Tailrace, orders: Orders) -> None:
    configure_connection(tailrace, "dwh", keep_scratch="1h")
    other = orders.create_another("other")
    start_half_staged_run(tailrace, orders.build_job(**STAGED)).kill()
    (staging,) = list_qualified_staging_tables(orders.target)
    unmanaged_table = orders.target.qualify_table("_tailrace_0123456789abcdef")
    orders.target.execute(f"create table {unmanaged_table} (id integer)")

    backdate_staging(orders.target, "50 minutes")
    tailrace.run(other.build_job()).expect()
    assert set(list_qualified_staging_tables(orders.target)) == {staging, unmanaged_table}

    backdate_staging(orders.target, "20 minutes")
    tailrace.run(other.build_job()).expect()
    assert list_qualified_staging_tables(orders.target) == [unmanaged_table]


@on_postgres
def test_old_staging_that_is_still_being_written_is_kept(tailrace: Tailrace, orders: Orders) -> None:
    paused_run = start_half_staged_run(tailrace, orders.build_job(**STAGED))
    staging = list_qualified_staging_tables(orders.target)
    orders.target.execute("update tailrace.stages set created_at = created_at - interval '2 days'")

    tailrace.run(orders.create_another("other").build_job()).expect()
    assert list_qualified_staging_tables(orders.target) == staging
    assert resume_and_wait(paused_run).expect().table["retries"] == 0


def test_garbage_collection_fences_a_load_before_dropping_its_staging(tailrace: Tailrace, orders: Orders) -> None:
    paused_run = start_half_staged_run(tailrace, orders.build_job(mode="append", **STAGED))
    backdate_staging(orders.target)

    collector = start_paused_run(tailrace, orders.create_another("other").build_job(), "collect.before_commit")
    assert list_qualified_staging_tables(orders.target)
    assert orders.list_ledger_entries() == [1]
    resume_and_wait(collector).expect()
    assert_no_staging_state(orders.target)

    resume_and_wait(paused_run).expect()
    orders.assert_loaded()
    assert_no_staging_state(orders.target)


def test_pruning_keeps_recent_rows_and_each_tables_position(tailrace: Tailrace, orders: Orders) -> None:
    configure_connection(tailrace, "dwh", keep_history="1h")
    other, job = orders.create_another("other"), orders.build_job(**INCREMENTAL)
    for _ in range(3):
        orders.insert_rows(10)
        tailrace.run(job).expect()
        backdate_ledger(orders.target, "25 minutes")

    tailrace.run(other.build_job()).expect()
    assert orders.list_ledger_entries() == [2, 3]

    backdate_ledger(orders.target)
    tailrace.run(other.build_job()).expect()
    assert orders.list_ledger_entries() == [3]

    orders.insert_rows(10)
    assert tailrace.run(job).expect().table["rows"] == 10
    orders.assert_loaded()


def test_a_run_id_older_than_the_ledgers_history_loads_nothing(tailrace: Tailrace, orders: Orders) -> None:
    job = orders.build_job(mode="append")
    for run_id in ("ancient", "old"):
        tailrace.run(job, "--run-id", run_id).expect()
    backdate_ledger(orders.target)
    orders.target.execute("update tailrace.runs set started_at = started_at - interval '1 year'")
    tailrace.run(orders.create_another("other").build_job()).expect()
    assert orders.list_ledger_entries() == [2]

    assert "use a new --run-id" in tailrace.run(job, "--run-id", "ancient").expect(1).table["error"]
    assert orders.target.count_rows("orders") == 2 * ROWS


@on_postgres
def test_run_history_is_pruned_without_reopening_a_run_id(tailrace: Tailrace, orders: Orders, etcd: Etcd) -> None:
    barrier, other = ReadBarrier(orders.source), orders.create_another("other", row_count=10)
    job = other.build_job(mode="append")
    with Cluster(tailrace, etcd=etcd, workers=1, coordinator_args=["--keep-runs", "3"]) as cluster:
        unfinished = cluster.start_submit(barrier.job, "--run-id", "unfinished")
        barrier.wait_for_reader()
        for number in range(5):
            cluster.submit(job, "--run-id", f"short-{number}").expect()

        expected_run_ids = ["short-4", "short-3", "unfinished"]
        wait_until(
            lambda: [run["run_id"] for run in cluster.list_runs()] == expected_run_ids, "the older runs to be pruned"
        )
        wait_until(
            lambda: "short-0" not in str(etcd.read_keys(cluster.prefix)), "the oldest run to be deleted from etcd"
        )
        assert "short-0" in cluster.call("status", "short-0").expect(2).stderr

        cluster.submit(job, "--run-id", "short-0").expect()
        assert orders.target.count_rows("other") == 50
        cluster.submit(other.build_job(), "--run-id", "short-1").expect(2)

        barrier.open()
        unfinished.wait_for_result().expect()
        orders.assert_loaded()
