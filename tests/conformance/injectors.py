"""Fault injectors. Each injects a fault into the scenario's second load, and runs that load to completion."""

import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from conformance.scenario import Scenario
from harness import BackgroundCommand, Cluster, Process, wait_until
from harness.etcd import MIN_LEASE_SECONDS

_AFTER_COMMIT = ("publish.after_commit", "apply.step")
# A single-split load may write directly to the target, and then reaches only these failpoints.
_COMMON_FAILPOINTS = ("transfer.chunk", "publish.before_commit", *_AFTER_COMMIT)


@dataclass(frozen=True)
class Failpoint:
    name: str
    hit_number: int
    action: str

    @staticmethod
    def choose(scenario: Scenario, action: str, *, before_commit: bool = False) -> Failpoint:
        names = [name for name in scenario.pair.sink.failpoints if scenario.is_split or name in _COMMON_FAILPOINTS]
        name = scenario.random.choice([name for name in names if not (before_commit and name in _AFTER_COMMIT)])
        is_per_split = scenario.is_split and name.startswith(("transfer.", "write."))
        failpoint = Failpoint(name, scenario.random.randint(1, 2) if is_per_split else 1, action)
        print(failpoint)
        return failpoint

    @property
    def env(self) -> dict[str, str]:
        return {"TAILRACE_FAILPOINTS": f"{self.name}={self.action}@{self.hit_number}"}

    def assert_reached(self, process: Process) -> None:
        assert f"failpoint {self.name}: {self.action}" in process.log, (
            f"{self} was not reached:\n{process.get_log_tail()}"
        )

    def assert_unchanged_before_commit(self, scenario: Scenario) -> None:
        if self.name not in _AFTER_COMMIT:
            scenario.assert_unchanged()


def _start_run(scenario: Scenario, failpoint: Failpoint | None = None) -> BackgroundCommand:
    return scenario.tailrace.start_run(
        scenario.job, "--run-id", scenario.run_id, env=failpoint.env if failpoint else None
    )


def _is_paused(process: Process) -> bool:
    return Path(f"/proc/{process.pid}/stat").read_text().rpartition(") ")[2].startswith("T")


def kill(scenario: Scenario) -> None:
    failpoint = Failpoint.choose(scenario, "kill")
    run = _start_run(scenario, failpoint)
    run.wait_for_result().expect(-signal.SIGKILL)
    failpoint.assert_reached(run)
    failpoint.assert_unchanged_before_commit(scenario)
    _start_run(scenario).wait_for_result().expect()


def passing_error(scenario: Scenario) -> None:
    failpoint = Failpoint.choose(scenario, "error")
    run = _start_run(scenario, failpoint)
    run.wait_for_result().expect()
    failpoint.assert_reached(run)


def pause(scenario: Scenario) -> None:
    """Simulates a scheduler that times out on a paused run and restarts its run id. The paused run then resumes."""
    failpoint = Failpoint.choose(scenario, "stop")
    paused = _start_run(scenario, failpoint)
    paused.wait_for(lambda: _is_paused(paused), f"the run to reach {failpoint}")
    failpoint.assert_unchanged_before_commit(scenario)
    concurrent_run = _start_run(scenario)
    # The paused run may hold a lock that the concurrent run needs.
    with suppress(TimeoutError):
        concurrent_run.wait(5)
    paused.resume()
    concurrent_run.wait_for_result().expect()
    paused.wait_for_result().expect()


def cancel(scenario: Scenario) -> None:
    failpoint = Failpoint.choose(scenario, "sleep(60000)", before_commit=True)
    run = _start_run(scenario, failpoint)
    run.wait_for(lambda: f"failpoint {failpoint.name}" in run.log, f"the run to reach {failpoint}")
    run.interrupt()
    assert run.wait_for_result().expect(1).table["state"] == "cancelled"
    scenario.assert_unchanged()
    _start_run(scenario).wait_for_result().expect()


def cut_connection(scenario: Scenario) -> None:
    """Disconnects after a fraction of the bytes that the first load transferred.

    The second has at least twice the rows.
    """
    if scenario.proxy is None:
        pytest.skip("the connector has no server connection to disconnect")
    scenario.proxy.disconnect_after(int(scenario.proxy.forwarded_bytes * scenario.random.uniform(0.3, 0.7)))
    _start_run(scenario).wait_for_result().expect()
    assert scenario.proxy.has_disconnected


def _create_cluster(scenario: Scenario, coordinators: int) -> Cluster:
    lease = ["--lease", f"{MIN_LEASE_SECONDS}s"]
    return Cluster(scenario.tailrace, etcd=scenario.etcd, coordinators=coordinators, workers=0, coordinator_args=lease)


def kill_worker(scenario: Scenario) -> None:
    failpoint = Failpoint.choose(scenario, "kill")
    with _create_cluster(scenario, coordinators=1) as cluster:
        failing_worker = cluster.add_worker(env=failpoint.env)
        client = cluster.start_submit(scenario.job)
        wait_until(
            lambda: not (failing_worker.is_running and client.is_running), f"the worker to reach {failpoint}", 60
        )
        failpoint.assert_reached(failing_worker)
        failpoint.assert_unchanged_before_commit(scenario)
        cluster.add_worker()
        client.wait_for_result().expect()


def kill_leader(scenario: Scenario) -> None:
    failpoint = Failpoint.choose(scenario, "stop")
    with _create_cluster(scenario, coordinators=2) as cluster:
        leader, worker = cluster.wait_for_leader(), cluster.add_worker(env=failpoint.env)
        client = cluster.start_submit(scenario.job)
        client.wait_for(lambda: _is_paused(worker), f"the worker to reach {failpoint}")
        leader.kill()
        failpoint.assert_unchanged_before_commit(scenario)
        worker.resume()
        client.wait_for_result().expect()


# Seed n selects `FAULTS[n % len(FAULTS)]`.
FAULTS: list[Callable[[Scenario], None]] = [
    kill,
    cut_connection,
    kill_worker,
    pause,
    kill_leader,
    passing_error,
    cancel,
]
