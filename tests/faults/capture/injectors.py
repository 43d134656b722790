"""The faults for captures: those shared with table loads, and those with a different server or outcome."""

import time

from faults import injectors
from faults.capture import injection_points
from faults.capture.scenario import CaptureScenario
from faults.injectors import Fault
from faults.scenario import RUN_TIMEOUT


def crash_source(scenario: CaptureScenario) -> None:
    """PostgreSQL then recovers the slot from its last checkpoint, at an older position."""
    server = scenario.bank.source.server
    injectors.restart_server(scenario, server.kill, server.kill, server.start)


def stop_source(scenario: CaptureScenario) -> None:
    """PostgreSQL's shutdown waits for the slot's reader, and must end although the run is suspended."""
    server = scenario.bank.source.server
    injectors.restart_server(scenario, server.stop, server.stop, server.start)


def cancel_run(scenario: CaptureScenario) -> None:
    command = scenario.cluster.start("cancel", scenario.run_id)
    # The suspended step may resume before or after the cancellation reaches its worker.
    time.sleep(scenario.random.random())
    scenario.release()
    command.wait_for_result(RUN_TIMEOUT).expect()
    progress = scenario.bank.verify_target()
    result = scenario.client.wait_for_result(RUN_TIMEOUT)
    result.expect(0 if scenario.is_following or result.report["state"] == "succeeded" else 1)
    scenario.bank.make_transfers()
    assert scenario.bank.verify_target() == progress
    scenario.resubmit_run()


def start_concurrent_run(scenario: CaptureScenario) -> None:
    """The concurrent run is a standalone `tailrace run`, so no scheduler serializes the two."""
    bank = scenario.bank
    transfer = bank.make_transfers()
    if scenario.injection_point in injection_points.SNAPSHOT:
        # A run leaves a table out of its batches during its snapshot, even if the other run has loaded the table.
        with bank.allow_partial_batches():
            _run_concurrently(scenario)
        assert all((last_transfer or 0) >= transfer for last_transfer in bank.verify_target())
    else:
        _run_concurrently(scenario)
        bank.verify_target(at_least=transfer)
    scenario.check_succeeds()


def _run_concurrently(scenario: CaptureScenario) -> None:
    concurrent_run = scenario.environment.tailrace.start_run(scenario.bank.job)
    injectors.wait_until_done_or_blocked(concurrent_run, scenario.bank.target)
    scenario.release()
    concurrent_run.wait_for_result(RUN_TIMEOUT).expect()


# At `SLOT_CREATED`, the concurrent run waits for an advisory lock in the source, which the injector does not detect.
_AFTER_SLOT_CREATION = [point for point in injection_points.ALL if point is not injection_points.SLOT_CREATED]

_ALL: list[Fault[CaptureScenario]] = [
    Fault(injectors.kill_worker, injection_points.ALL),
    Fault(injectors.kill_leader, injection_points.ALL),
    Fault(injectors.pause_worker, injection_points.ALL),
    Fault(injectors.pause_leader, injection_points.ALL),
    Fault(injectors.drain_worker, injection_points.ALL),
    Fault(injectors.stop_etcd, injection_points.ALL),
    Fault(crash_source, injection_points.ALL),
    Fault(stop_source, injection_points.ALL),
    Fault(injectors.restart_target, injection_points.ALL),
    Fault(injectors.restart_segment, injection_points.ALL),
    Fault(injectors.cut_commit, injection_points.COMMITS),
    Fault(cancel_run, injection_points.ALL),
    Fault(start_concurrent_run, _AFTER_SLOT_CREATION),
]
FAULTS = {fault.name: fault for fault in _ALL}
