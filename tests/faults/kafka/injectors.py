"""The faults for Kafka runs: those shared with table loads, broker faults, and those with a different outcome."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from faults import injectors
from faults.injection_points import InjectionPoint
from faults.kafka import injection_points
from faults.kafka.injection_points import NONTRANSACTIONAL_FAILPOINTS, Failpoint
from faults.kafka.scenario import StreamScenario
from faults.scenario import RUN_TIMEOUT
from harness import wait_until


@dataclass(frozen=True)
class StreamFault:
    inject: Callable[[StreamScenario], None]
    # For Greenplum.
    injection_points: Sequence[InjectionPoint] = injection_points.ALL
    # For ClickHouse and file targets.
    failpoints: Sequence[Failpoint] = NONTRANSACTIONAL_FAILPOINTS

    @property
    def name(self) -> str:
        return self.inject.__name__


def kill_broker(scenario: StreamScenario) -> None:
    _restart_broker(scenario, scenario.stream.kafka.kill)


def stop_broker(scenario: StreamScenario) -> None:
    _restart_broker(scenario, scenario.stream.kafka.stop)


def _restart_broker(scenario: StreamScenario, stop_process: Callable[[], None]) -> None:
    stop_process()
    if scenario.choose_boolean():
        scenario.release()
    scenario.stream.kafka.start()
    scenario.release()
    scenario.check_succeeds()


def restart_target(scenario: StreamScenario) -> None:
    target = scenario.stream.target
    if target.is_transactional:
        injectors.restart_target(scenario)
        return
    assert target.server, f"the target {target.connection_name} has no server to restart"
    target.server.restart()
    scenario.check_succeeds()


def cut_commit(scenario: StreamScenario) -> None:
    """For a non-transactional target, the failpoint has already returned an error before or after the commit."""
    if scenario.stream.target.is_transactional:
        injectors.cut_commit(scenario)
    else:
        scenario.check_succeeds()


def wipe_etcd(scenario: StreamScenario) -> None:
    if scenario.choose_boolean():
        scenario.cluster.etcd.kill()
        scenario.release()
    scenario.cluster.etcd.wipe()
    scenario.release()
    # The coordinator may lose the run's state, but the run id must remain usable.
    if not scenario.is_following:
        scenario.client.wait_for_result(RUN_TIMEOUT)
    scenario.client.kill()
    scenario.cluster.wait_ready()
    scenario.stream.verify_target()
    scenario.resubmit_run()


def cancel_run(scenario: StreamScenario) -> None:
    command = scenario.cluster.start("cancel", scenario.run_id)
    # The suspended batch may resume before or after the cancellation reaches its worker.
    time.sleep(scenario.random.random())
    scenario.release()
    command.wait_for_result(RUN_TIMEOUT).expect()
    hash_after_cancel = scenario.stream.verify_target()
    result = scenario.client.wait_for_result(RUN_TIMEOUT)
    result.expect(0 if scenario.is_following or result.report["state"] == "succeeded" else 1)
    scenario.stream.send_messages(100)
    assert scenario.stream.verify_target() == hash_after_cancel
    scenario.resubmit_run()


def start_concurrent_run(scenario: StreamScenario) -> None:
    """The concurrent run is a standalone `tailrace run`, so no scheduler serializes the two."""
    end_offsets = scenario.stream.send_messages(100)
    # The probe ignores older sessions, in which the suspended run's other readers may also be waiting.
    is_blocked = scenario.stream.target.create_lock_probe()
    concurrent_run = scenario.environment.tailrace.start_run(scenario.stream.job)
    wait_until(
        lambda: not concurrent_run.is_running or is_blocked(),
        "the concurrent run to exit or to block on a lock",
        RUN_TIMEOUT,
    )
    scenario.release()
    concurrent_run.wait_for_result(RUN_TIMEOUT).expect()
    scenario.stream.verify_target(end_offsets)
    scenario.check_succeeds()


# At the later injection points, a short bounded run no longer needs the broker.
_BEFORE_FETCH = [injection_points.OFFSETS_READ]

FAULTS = {
    fault.name: fault
    for fault in [
        StreamFault(injectors.kill_worker),
        StreamFault(injectors.kill_leader),
        StreamFault(injectors.pause_worker),
        StreamFault(injectors.pause_leader),
        StreamFault(injectors.drain_worker),
        StreamFault(injectors.stop_etcd),
        StreamFault(wipe_etcd),
        StreamFault(kill_broker, _BEFORE_FETCH),
        StreamFault(stop_broker, _BEFORE_FETCH),
        StreamFault(restart_target),
        # Only Greenplum has segments.
        StreamFault(injectors.restart_segment, failpoints=()),
        StreamFault(cut_commit, injection_points.COMMITS, injection_points.COMMIT_ERRORS),
        StreamFault(cancel_run),
        StreamFault(start_concurrent_run),
    ]
}
