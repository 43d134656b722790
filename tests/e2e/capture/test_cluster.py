"""A capture on a cluster: commands, `status` and metrics."""

import pytest

from e2e.capture.scenario import Capture, list_snapshot_notes
from harness import Cluster
from harness.assertions import assert_contains


def test_a_cluster_loads_follows_and_reports_the_lag(capture: Capture, cluster: Cluster) -> None:
    capture.create_table()
    capture.job_keys["slot"] = "shop"
    job_file = capture.tailrace.write_job_file(capture.build_job())
    assert cluster.submit(job_file).expect().report["capture"]["follow"] is False
    run = cluster.start_submit(job_file, "--follow", "--run-id", "live")
    capture.commit("update orders set id = 10 where id = 1")
    capture.wait_until_equal(run)

    capture.wait_until(run, lambda: cluster.get_status("live")["capture"].get("position"), "a position in `status`")

    status = cluster.get_status("live")["capture"]
    assert (status["name"], status["follow"]) == ("shop", True) and status["retained_bytes"] > 0
    assert_contains(cluster.call("status", "live").expect().stdout, "capture shop: position", "lag", "retained")
    gauges = {
        f'tailrace_capture_{name}{{run="live",capture="shop"}}'
        for name in ("lag_bytes", "lag_seconds", "retained_bytes")
    }
    leader = cluster.wait_for_leader()
    capture.wait_until(run, lambda: gauges <= leader.get_metrics().keys(), "the capture's metrics")
    cluster.call("cancel", "live").expect()
    run.wait_for_result().expect()
    assert not gauges & leader.get_metrics().keys()
    assert_contains(cluster.call("state", "show", job_file).expect().stdout, "capture shop")
    cluster.call("state", "drop-capture", job_file).expect()
    assert (capture.list_slots(), capture.list_publications()) == ([], [])


@pytest.mark.slow
def test_the_lag_is_reported_while_the_target_is_locked(capture: Capture, cluster: Cluster) -> None:
    capture.create_table()
    run = cluster.start_submit(capture.build_job(), "--follow", "--run-id", "live")
    capture.wait_until_equal(run)
    capture.wait_until(run, capture.get_reader_pid, "the reader")

    def get_lag_bytes() -> int:
        return int(cluster.get_status("live")["capture"]["lag_bytes"])

    with capture.target.connect(autocommit=False) as lock_holder:
        lock_holder.execute("lock table orders in exclusive mode")
        capture.commit("insert into orders select n, 'new' from generate_series(6, 5000) n")
        capture.wait_until(run, lambda: get_lag_bytes() > 200_000, "the lag to grow")
        assert cluster.get_status("live")["capture"]["lag_seconds"] > 0

    capture.wait_until(run, lambda: get_lag_bytes() < 200_000, "the lag to shrink")
    capture.assert_equal()


@pytest.mark.slow
def test_another_worker_takes_the_slot_of_a_paused_one(capture: Capture, cluster: Cluster) -> None:
    capture.create_table()
    capture.load()
    # With one worker, it is known which of them reads the slot.
    assert cluster.workers[1].terminate() == 0
    run = cluster.start_submit(capture.build_job(), "--follow", "--run-id", "live")
    capture.wait_until(run, capture.get_reader_pid, "the reader")
    paused_reader_pid = capture.get_reader_pid()
    cluster.add_worker()

    cluster.workers[0].pause()

    capture.commit("update orders set id = 10 where id = 1")
    capture.wait_until_equal(run)
    assert capture.get_reader_pid() != paused_reader_pid
    cluster.workers[0].resume()
    capture.commit("update orders set id = 1 where id = 10")
    capture.wait_until_equal(run)
    assert list_snapshot_notes(cluster.get_status("live")) == []
