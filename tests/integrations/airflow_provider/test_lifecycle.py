"""What retrying, clearing, killing and deferring a task do to its run."""

import os
import signal

import pytest

from integrations.airflow_provider.scenario import BARRIER_SQL, Scenario

pytestmark = pytest.mark.slow
blocking_and_deferred = pytest.mark.parametrize("deferrable", [False, True], ids=["blocking", "deferred"])


def add_job_with_barrier(scenario: Scenario) -> None:
    scenario.add_job(scenario.build_entry("first"), scenario.build_entry("second", needs="first", before=BARRIER_SQL))


def wait_until_blocked(scenario: Scenario, deferrable: bool) -> None:
    """Waits until the task or its trigger is watching a run that is blocked at the barrier."""
    scenario.wait_for_barrier_arrival()
    if deferrable:
        scenario.run.wait_for_state("deferred")

    def read_log() -> str:
        return (
            scenario.airflow.services["triggerer"].log
            if deferrable and scenario.airflow.is_airflow_2
            else scenario.run.read_log()
        )

    scenario.airflow.wait_for(lambda: f"{scenario.name}.second: running" in read_log(), "progress in the log")


def clear_until_next_try(scenario: Scenario, deferrable: bool) -> None:
    """Clears the task and waits for its next try.

    Airflow 2 may defer the task again before the old trigger has polled. The run then continues, as for a retry.
    """
    started_at, try_count = scenario.cluster.list_runs()[0]["started_at"], scenario.run.read_log().count("Tailrace run")
    scenario.run.clear()
    if deferrable and scenario.airflow.is_airflow_2:
        scenario.run.wait_for_log("Tailrace run", times=try_count + 1)
        scenario.run.wait_for_state("deferred")
    else:
        scenario.airflow.wait_for(lambda: scenario.cluster.list_runs()[0]["started_at"] != started_at, "the next start")
        # The triggerer may cancel the earlier run only after the next has started.
        scenario.airflow.wait_for(
            lambda: all(run["state"] != "running" for run in scenario.cluster.list_runs()[1:]), "the earlier run to end"
        )


def test_a_retry_resumes_and_a_cleared_task_starts_a_new_run(scenario: Scenario) -> None:
    # Fails the first time only.
    scenario.target.execute("create sequence tries")
    fail_once_sql = f"select 1 / (nextval('{scenario.name}.tries') - 1)"
    scenario.add_job(scenario.build_entry("first"), scenario.build_entry("second", before=fail_once_sql))
    scenario.schedule_operator("retries=2")
    scenario.run.expect()
    assert scenario.run.list_task_instances()[0]["try_number"] == 2
    assert scenario.count_target_rows() == {"first": 3, "second": 3}
    assert scenario.get_single_run()["state"] == "succeeded"

    for rows in (6, 9):
        scenario.run.clear()
        scenario.run.expect()
        assert scenario.count_target_rows() == {"first": rows, "second": rows}


def test_a_deleted_dag_run_reloads_when_it_is_scheduled_again(scenario: Scenario) -> None:
    scenario.add_job(scenario.build_entry("first"))
    scenario.schedule_operator()
    scenario.run.expect()
    scenario.airflow.call("airflow", "dags", "delete", scenario.name, "--yes")
    scenario.schedule_operator()
    scenario.run.expect()

    assert scenario.count_target_rows() == {"first": 6}
    assert len({run["run_id"].rpartition("/")[0] for run in scenario.cluster.list_runs()}) == 1


def test_a_retry_attaches_to_the_run_of_a_task_that_died(scenario: Scenario) -> None:
    add_job_with_barrier(scenario)
    with scenario.hold_barrier():
        scenario.schedule_operator("retries=1")
        wait_until_blocked(scenario, deferrable=False)
        started_at = scenario.get_single_run()["started_at"]
        os.kill(scenario.run.list_task_instances()[0]["pid"], signal.SIGKILL)
        scenario.run.wait_for_log("first: succeeded", times=2)
    scenario.run.expect()

    assert scenario.get_single_run()["started_at"] == started_at
    assert scenario.count_target_rows() == {"first": 3, "second": 3}


def test_a_retry_with_different_parameters_is_rejected(scenario: Scenario) -> None:
    scenario.add_job(
        scenario.build_entry("first"), scenario.build_entry("second", before="select 1 / 0"), params={"n": None}
    )
    scenario.schedule_operator("""retries=3, job_params={"n": "{{ ti.try_number }}"}""")
    scenario.run.expect("failed")

    assert "clear the task to load afresh" in scenario.run.read_log()
    assert scenario.count_target_rows() == {"first": 3}


@blocking_and_deferred
def test_killing_the_task_cancels_the_run(scenario: Scenario, deferrable: bool) -> None:
    add_job_with_barrier(scenario)
    with scenario.hold_barrier():
        scenario.schedule_operator(f"deferrable={deferrable}")
        wait_until_blocked(scenario, deferrable)
        scenario.run.mark_failed()
        scenario.wait_for_cancellation()
    assert scenario.count_target_rows() == {"first": 3}


@blocking_and_deferred
def test_a_timeout_cancels_the_run(scenario: Scenario, deferrable: bool) -> None:
    scenario.add_job(scenario.build_entry("first", before=BARRIER_SQL))
    with scenario.hold_barrier():
        scenario.schedule_operator(f"deferrable={deferrable}, execution_timeout=timedelta(seconds=10)")
        scenario.run.expect("failed")
        scenario.wait_for_cancellation()
    assert scenario.count_target_rows() == {}


@blocking_and_deferred
def test_a_task_that_is_cleared_while_it_runs_starts_again(scenario: Scenario, deferrable: bool) -> None:
    add_job_with_barrier(scenario)
    with scenario.hold_barrier():
        scenario.schedule_operator(f"deferrable={deferrable}")
        wait_until_blocked(scenario, deferrable)
        clear_until_next_try(scenario, deferrable)
    scenario.run.expect()

    # Airflow 2 counts this as a retry.
    assert scenario.count_target_rows() == {"first": 3 if scenario.airflow.is_airflow_2 else 6, "second": 3}


def test_clearing_a_deferred_task_does_not_reuse_an_earlier_run(scenario: Scenario) -> None:
    scenario.add_job(scenario.build_entry("second", before=BARRIER_SQL))
    scenario.schedule_operator("deferrable=True")
    scenario.run.expect()
    with scenario.hold_barrier():
        scenario.run.clear()
        scenario.wait_for_barrier_arrival()
        scenario.run.wait_for_state("deferred")
        clear_until_next_try(scenario, deferrable=True)
    scenario.run.expect()

    assert scenario.count_target_rows() == {"second": 6}


def test_a_deferred_task_survives_a_triggerer_restart(scenario: Scenario) -> None:
    add_job_with_barrier(scenario)
    with scenario.hold_barrier():
        scenario.schedule_operator("deferrable=True")
        wait_until_blocked(scenario, deferrable=True)
        scenario.airflow.stop("triggerer")
        assert scenario.get_single_run()["state"] == "running"
    scenario.airflow.start()
    scenario.run.expect()

    assert scenario.run.get_xcoms()[0]["rows"] == 6
    assert "second: succeeded, 3 rows" in scenario.run.read_log()


@blocking_and_deferred
def test_a_task_survives_a_paused_leader(scenario: Scenario, deferrable: bool) -> None:
    leader, successor = scenario.cluster.wait_for_leader(), scenario.cluster.add_coordinator()
    for worker in scenario.cluster.workers:
        worker.command[worker.command.index(leader.url)] = scenario.cluster.url
        worker.restart()
    hosts = f"{successor.url},{leader.url}"
    scenario.airflow.database.execute("update connection set host = %s where conn_id = %s", [hosts, scenario.name])
    add_job_with_barrier(scenario)
    with scenario.hold_barrier():
        scenario.schedule_operator(f"deferrable={deferrable}")
        wait_until_blocked(scenario, deferrable)
        leader.pause()
        scenario.airflow.wait_for(lambda: successor.get_metrics().get("tailrace_leader") == 1, "the successor to lead")
        assert scenario.cluster.wait_for_leader() is successor
    scenario.run.expect()

    assert scenario.count_target_rows() == {"first": 3, "second": 3}


@blocking_and_deferred
def test_a_run_is_resubmitted_after_the_cluster_loses_its_state(scenario: Scenario, deferrable: bool) -> None:
    (coordinator,) = scenario.cluster.coordinators
    add_job_with_barrier(scenario)
    with scenario.hold_barrier():
        scenario.schedule_operator(f"deferrable={deferrable}")
        wait_until_blocked(scenario, deferrable)
        # Changing the prefix is equivalent to deleting etcd's data.
        coordinator.command[coordinator.command.index(scenario.cluster.prefix)] += "-wiped"
        coordinator.restart()
        scenario.airflow.wait_for(scenario.cluster.list_runs, "the run to be submitted again")
    scenario.run.expect()

    assert scenario.count_target_rows() == {"first": 3, "second": 3}
