"""`retry` and a repeated run id load only the tables that have not been loaded yet."""

from collections.abc import Callable

import pytest

from faults import injection_points
from faults.bank import BankWorkload, LoadConfiguration
from faults.environment import TestEnvironment
from harness import Job, Result

RUN_ID = "nightly"


def retry(environment: TestEnvironment, job: Job) -> Result:
    return environment.cluster.call("retry", RUN_ID, "--wait", "--json")


def retry_under_a_new_leader(environment: TestEnvironment, job: Job) -> Result:
    environment.cluster.wait_for_leader().kill()
    return retry(environment, job)


def submit(environment: TestEnvironment, job: Job) -> Result:
    return environment.cluster.submit(job, "--run-id", RUN_ID)


def submit_after_etcd_is_wiped(environment: TestEnvironment, job: Job) -> Result:
    environment.cluster.etcd.wipe()
    for coordinator in environment.cluster.coordinators:
        coordinator.restart()
    environment.cluster.wait_ready()
    assert environment.cluster.list_runs() == []
    return submit(environment, job)


def run_without_the_cluster(environment: TestEnvironment, job: Job) -> Result:
    environment.tailrace.connections["source"] = environment.source_proxy.add_listener("run")
    return environment.tailrace.run(job, "--run-id", RUN_ID)


@pytest.mark.parametrize(
    "resume", [retry, retry_under_a_new_leader, submit, submit_after_etcd_is_wiped, run_without_the_cluster]
)
def test_only_the_table_that_failed_is_loaded_again(
    start_environment: Callable[..., TestEnvironment],
    open_bank: Callable[[LoadConfiguration], BankWorkload],
    resume: Callable[..., Result],
) -> None:
    environment, succeeding_bank, failing_bank = (
        start_environment(),
        open_bank(LoadConfiguration("append")),
        open_bank(LoadConfiguration("replace")),
    )
    job = {
        "tables": [
            succeeding_bank.entry,
            {**failing_bank.entry, "after": f"select {environment.target.qualify_table('missing')}()"},
        ]
    }
    first = submit(environment, job).expect(1).report["tables"]
    assert [table["state"] for table in first] == ["succeeded", "failed"]
    loaded = succeeding_bank.verify_target(at_least=1)
    assert failing_bank.verify_target() is None

    environment.target.execute("create function missing() returns int language sql as 'select 1'")
    succeeding_bank.make_transfers(10)
    source_before = failing_bank.make_transfers(10)
    environment.reset_proxies()
    second = resume(environment, job).expect().report["tables"]

    assert [table["state"] for table in second] == ["succeeded", "succeeded"]
    assert second[0]["rows"] == first[0]["rows"]
    assert succeeding_bank.verify_target() == loaded
    failing_bank.verify_target(at_least=source_before)
    reads = environment.source_proxy.find_statements(injection_points.READ)
    assert reads
    assert all(failing_bank.table in read.text for read in reads)
    assert (succeeding_bank.count_publishes(RUN_ID), failing_bank.count_publishes(RUN_ID)) == (1, 1)
