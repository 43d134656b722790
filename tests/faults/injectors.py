"""Fault injectors. Each injects a fault into a suspended load, waits for the run to end, and verifies the target."""

import signal
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from faults import injection_points
from faults.injection_points import InjectionPoint
from faults.scenario import RUN_TIMEOUT, Scenario, SuspendedRun
from harness import Database, Process, wait_until
from harness.etcd import MIN_LEASE_SECONDS


@dataclass(frozen=True)
class Fault[S: SuspendedRun]:
    inject: Callable[[S], None]
    injection_points: Sequence[InjectionPoint] = injection_points.ALL
    # Whether the target table must exist before the load.
    needs_target: bool = False

    @property
    def name(self) -> str:
        return self.inject.__name__


def kill_worker(scenario: SuspendedRun) -> None:
    scenario.worker.kill()
    # Otherwise its session stays open on the server, as when a whole machine is lost.
    if scenario.choose_boolean():
        scenario.release()
    scenario.check_succeeds()


def kill_leader(scenario: SuspendedRun) -> None:
    leader = scenario.cluster.wait_for_leader()
    leader.kill()
    if scenario.choose_boolean():
        scenario.environment.wait_for_new_leader(leader)
    scenario.release()
    scenario.check_succeeds()


def pause_worker(scenario: SuspendedRun) -> None:
    scenario.worker.pause()
    scenario.release()
    wait_until(
        lambda: not scenario.environment.find_worker_status(scenario.worker),
        "the paused worker to lose its lease",
        interval=0.2,
    )
    # Otherwise the worker resumes only after the run.
    if scenario.choose_boolean():
        scenario.worker.resume()
    scenario.check_succeeds()


def pause_leader(scenario: SuspendedRun) -> None:
    leader = scenario.cluster.wait_for_leader()
    leader.pause()
    if scenario.choose_boolean():
        scenario.release()
    scenario.environment.wait_for_new_leader(leader)
    if scenario.choose_boolean():
        leader.resume()
    scenario.release()
    scenario.check_succeeds()


def drain_worker(scenario: SuspendedRun) -> None:
    scenario.worker.send_signal(signal.SIGTERM)
    scenario.worker.wait_for(
        lambda: scenario.environment.find_worker_status(scenario.worker)["draining"], "the worker to start draining"
    )
    scenario.release()
    scenario.check_succeeds()
    assert scenario.worker.wait() == 0


def stop_etcd(scenario: SuspendedRun) -> None:
    etcd = scenario.cluster.etcd
    etcd.kill()
    if scenario.choose_boolean():
        scenario.release()
    time.sleep(MIN_LEASE_SECONDS + scenario.random.random())
    etcd.start()
    scenario.release()
    scenario.check_succeeds()


def wipe_etcd(scenario: Scenario) -> None:
    if scenario.choose_boolean():
        scenario.cluster.etcd.kill()
        scenario.release()
    scenario.cluster.etcd.wipe()
    scenario.release()
    # The cluster may lose the run, but the client must exit, and the run id must remain usable.
    if scenario.client.wait_for_result(RUN_TIMEOUT).code != 0:
        scenario.bank.verify_target()
        scenario.submit_again()
    scenario.check_loaded()


def restart_source(scenario: Scenario) -> None:
    server = scenario.environment.postgres
    restart_server(scenario, server.stop, server.kill, server.start)


def restart_target(scenario: SuspendedRun) -> None:
    server = scenario.environment.greenplum
    restart_server(scenario, server.stop, server.kill, server.start)


def restart_segment(scenario: SuspendedRun) -> None:
    server = scenario.environment.greenplum
    segment = scenario.random.choice(server.segments)
    restart_server(scenario, segment.stop, segment.kill, server.start)


def cut_commit(scenario: SuspendedRun) -> None:
    """Disconnects at COMMIT.

    The server has already committed, never receives it, or receives it after the disconnect.
    """
    if scenario.choose_boolean():
        scenario.connection.disconnect()
    else:
        scenario.connection.disconnect_worker()
        time.sleep(scenario.random.random() / 2)
    scenario.release()
    scenario.check_succeeds()


def cancel(scenario: Scenario) -> None:
    command = scenario.cluster.start("cancel", scenario.run_id)
    scenario.connection.wait_for_worker_disconnect()
    scenario.release()
    command.wait_for_result(RUN_TIMEOUT).expect()
    state = scenario.client.wait_for_result(RUN_TIMEOUT).table["state"]
    # An in-flight COMMIT races with the cancellation, and the report must show the actual outcome.
    allowed = {injection_points.COMMITTING: ["cancelled", "succeeded"], injection_points.COMMITTED: ["succeeded"]}
    assert state in allowed.get(scenario.injection_point, ["cancelled"])
    if state == "cancelled":
        scenario.wait_for_end(1)
        scenario.check_unchanged()
        scenario.resume()
    scenario.check_loaded()


def fail_write(scenario: Scenario) -> None:
    """The segments reject every row, with either a transient error (a full disk) or a permanent one."""
    is_transient = scenario.choose_boolean()
    set_write_error(scenario.bank.target, "disk_full" if is_transient else "insufficient_privilege")
    scenario.release()
    if is_transient:
        scenario.client.wait_for(
            lambda: scenario.environment.get_progress(scenario.run_id)["retries"], "the write to fail"
        )
    else:
        assert "the write failed" in scenario.wait_for_end(1)["error"]
    scenario.check_unchanged()
    set_write_error(scenario.bank.target, None)
    if is_transient:
        scenario.wait_for_end()
    else:
        scenario.resume()
    scenario.check_loaded()


def set_write_error(target: Database, condition: str | None) -> None:
    """Defines `may_write`, for a target's CHECK constraint. Replacing a function waits for no table's lock."""
    body = f"raise {condition} using message = 'the write failed'" if condition else "return true"
    target.execute(
        f"create or replace function may_write(int) returns bool language plpgsql as $$ begin {body}; end $$"
    )


def second_run(scenario: Scenario) -> None:
    """Starts a concurrent standalone `run`, which the cluster's scheduler cannot serialize with the first."""
    source_before = scenario.bank.make_transfers(10)
    concurrent_run = scenario.environment.tailrace.start_run(scenario.bank.job)
    wait_until_done_or_blocked(concurrent_run, scenario.bank.target)
    scenario.release()
    concurrent_run.wait_for_result(RUN_TIMEOUT).expect()
    state = scenario.wait_for_end()["state"]
    # The older run must not overwrite the newer run's rows.
    scenario.bank.verify_target(at_least=source_before)
    assert scenario.bank.count_publishes(scenario.run_id) == {"succeeded": 1, "superseded": 0}[state]


def alter_source(scenario: Scenario) -> None:
    """A volatile default rewrites the table, which an older snapshot would then see as empty."""
    _change_source(scenario, f"alter table {scenario.bank.table} add column luck float8 default random()")


def truncate_source(scenario: Scenario) -> None:
    """Reinserts the rows in the same transaction, so the source itself never violates the invariant."""
    table = scenario.bank.table
    refill = f"create temp table kept as table {table}; truncate {table}; insert into {table} table kept"
    _change_source(scenario, f"begin; lock table {table}; {refill}; commit")


def restart_server(
    scenario: SuspendedRun, stop: Callable[[], None], crash: Callable[[], None], start: Callable[[], None]
) -> None:
    scenario.random.choice([stop, crash])()
    if scenario.choose_boolean():
        scenario.release()
    start()
    scenario.release()
    scenario.check_succeeds()


def _change_source(scenario: Scenario, statements: str) -> None:
    source = scenario.bank.source
    with ThreadPoolExecutor() as executor:
        change = executor.submit(source.execute, f"set lock_timeout = '{RUN_TIMEOUT}s'; {statements}")
        wait_until(lambda: change.done() or _has_lock_waiter(source), "the change to reach the table")
        scenario.release()
        change.result()
    scenario.check_succeeds()


def wait_until_done_or_blocked(process: Process, database: Database) -> None:
    wait_until(lambda: not process.is_running or _has_lock_waiter(database), f"{process} to exit or to wait for a lock")


def _has_lock_waiter(database: Database) -> bool:
    return bool(database.count_rows("pg_locks where not granted and locktype <> 'advisory'"))


_ALL: list[Fault[Scenario]] = [
    Fault(kill_worker),
    Fault(kill_leader),
    Fault(pause_worker),
    Fault(pause_leader),
    Fault(drain_worker),
    Fault(stop_etcd),
    Fault(wipe_etcd),
    Fault(restart_source, injection_points.BEFORE_PUBLISH),
    Fault(restart_target),
    Fault(restart_segment),
    Fault(cut_commit, injection_points.COMMITS),
    Fault(cancel),
    Fault(fail_write, [injection_points.READING], needs_target=True),
    Fault(second_run),
    Fault(alter_source, injection_points.BEFORE_PUBLISH),
    Fault(truncate_source, injection_points.BEFORE_PUBLISH),
]
FAULTS = {fault.name: fault for fault in _ALL}
