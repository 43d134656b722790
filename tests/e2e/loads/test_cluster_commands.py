"""Commands that monitor and control a cluster: `submit`, `runs`, `status`, `cancel` and `workers`."""

import pytest

from harness import Cluster, Schema, wait_until
from harness.assertions import assert_contains, assert_copied
from harness.barrier import hold_barrier
from harness.catalog import list_staging_tables
from harness.jobs import build_job
from harness.orders import create_orders


@pytest.fixture(autouse=True)
def orders(source: Schema) -> None:
    create_orders(source)


def wait_for_state(cluster: Cluster, run_id: str, state: str) -> None:
    wait_until(lambda: cluster.get_status(run_id)["state"] == state, f"the run to be {state}", interval=0.2)


def get_stdout(cluster: Cluster, *arguments: str) -> str:
    return cluster.call(*arguments).expect().stdout


def test_a_submitted_run_can_be_monitored_until_it_completes(cluster: Cluster, source: Schema, target: Schema) -> None:
    with hold_barrier(target) as barrier:
        file = cluster.tailrace.write_job_file(
            build_job(source, split_rows=250, after=f"select {barrier.sql_expression}")
        )
        [run_id] = cluster.call("submit", file).expect().stdout.split()
        barrier.wait_for_arrival()

        status = cluster.get_status(run_id)
        [table] = status["tables"]
        assert (status["state"], table["state"], table["rows"]) == ("running", "running", 1000)
        assert table["splits_done"] == table["splits"] > 1
        assert [(run["run_id"], run["state"]) for run in cluster.list_runs()] == [(run_id, "running")]
        [busy_worker] = [worker for worker in cluster.list_workers() if worker["busy"]]
        assert_contains(" ".join(busy_worker["tasks"]), target.qualify_table("orders"))
        assert_contains(get_stdout(cluster, "status", run_id), run_id, "running", target.qualify_table("orders"))

    wait_for_state(cluster, run_id, "succeeded")
    assert_copied(source, target)
    wait_until(lambda: not any(worker["busy"] for worker in cluster.list_workers()), "idle workers")


def test_runs_lists_the_newest_first_after_a_coordinator_restart(
    cluster: Cluster, source: Schema, postgres_target: Schema
) -> None:
    succeeded_report = cluster.submit(build_job(source), "--run-id", "good").expect().report
    failed_report = cluster.submit(build_job(source, "absent"), "--run-id", "bad").expect(1).report

    cluster.coordinators[0].terminate()
    cluster.coordinators[0].start()
    cluster.wait_ready()

    listed_runs = [(run["run_id"], run["job"], run["state"], run["rows"]) for run in cluster.list_runs()]
    assert listed_runs == [("bad", "test", "failed", 0), ("good", "test", "succeeded", 1000)]
    assert [run["run_id"] for run in cluster.call("runs", "--json", "--limit", "1").report] == ["bad"]
    assert_contains(get_stdout(cluster, "runs"), "good", "succeeded", "bad", "failed")
    assert [cluster.get_status("good"), cluster.get_status("bad")] == [succeeded_report, failed_report]
    assert_contains(cluster.call("status", "bad").stdout, source.qualify_table("absent"), "does not exist")


@pytest.mark.parametrize("cancel_method", ["cancel", "ctrl-c"])
def test_cancelling_leaves_the_table_unchanged(
    cluster: Cluster, source: Schema, target: Schema, cancel_method: str
) -> None:
    cluster.submit(build_job(source)).expect()
    before = target.compute_checksum("orders")
    source.execute("update orders set note = 'new'")

    with hold_barrier(target) as barrier:
        submit = cluster.start_submit(
            build_job(source, split_rows=250, after=f"select {barrier.sql_expression}"), "--run-id", "doomed"
        )
        barrier.wait_for_arrival()

        if cancel_method == "cancel":
            cluster.call("cancel", "doomed").expect()
        else:
            submit.interrupt()

        assert submit.wait_for_result(30).expect(1).table["state"] == "cancelled"

    assert cluster.get_status("doomed")["state"] == "cancelled"
    assert target.compute_checksum("orders") == before
    assert list_staging_tables(target) == []
    cluster.submit(build_job(source)).expect()
    assert_copied(source, target)


def test_a_run_continues_after_its_client_is_killed(cluster: Cluster, source: Schema, postgres_target: Schema) -> None:
    with hold_barrier(postgres_target) as barrier:
        submit = cluster.start_submit(build_job(source, after=f"select {barrier.sql_expression}"), "--run-id", "orphan")
        barrier.wait_for_arrival()
        submit.kill()

    wait_for_state(cluster, "orphan", "succeeded")
    assert_copied(source, postgres_target)


def test_cancelling_a_finished_run_changes_nothing(cluster: Cluster, source: Schema, postgres_target: Schema) -> None:
    cluster.submit(build_job(source), "--run-id", "done").expect()

    result = cluster.call("cancel", "done")

    assert_contains(result.stdout + result.stderr, "succeeded")
    assert cluster.get_status("done")["state"] == "succeeded"
    assert_copied(source, postgres_target)


def test_workers_reflects_added_and_removed_workers(cluster: Cluster) -> None:
    def get_slot_counts() -> dict[str, int]:
        return {worker["name"]: worker["slots"] for worker in cluster.list_workers()}

    cluster.add_worker("--slots", "7")
    cluster.wait_ready()
    assert get_slot_counts()["worker-3"] == 7
    assert_contains(get_stdout(cluster, "workers"), "worker-1", "worker-2", "worker-3")

    assert cluster.workers[0].terminate() == 0

    wait_until(
        lambda: sorted(get_slot_counts()) == ["worker-2", "worker-3"], "the worker to leave the list", interval=0.2
    )


def test_invalid_requests_are_rejected_with_the_reason(
    cluster: Cluster, source: Schema, postgres_target: Schema
) -> None:
    for command in ("status", "cancel"):
        assert_contains(cluster.call(command, "no-such-run").expect(2).stderr, "no-such-run")
    assert_contains(cluster.submit(build_job(source) | {"source": source.url}).expect(2).stderr, "connection", "name")
    assert_contains(cluster.submit(build_job(source) | {"source": "sorce"}).expect(2).stderr, "sorce")
    assert postgres_target.list_tables() == []
