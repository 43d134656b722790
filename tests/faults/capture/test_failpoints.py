"""A `tailrace run` is killed, or gets a transient error, at each step of a snapshot's or a batch's commit."""

import signal
from collections.abc import Iterator

import pytest

from faults.bank import list_staging_tables
from faults.capture.bank import CaptureConfiguration, CaptureSource, CaptureWorkload
from faults.capture.injection_points import LOG_FAILPOINTS, SNAPSHOT_FAILPOINTS
from faults.capture.schedule import drop_capture
from harness import BackgroundCommand, Postgres, Schema, Tailrace
from harness.failpoints import build_failpoint_env

# A snapshot's second hit belongs to the second table, and a batch's third hit comes after two commits.
FAULTS = [*((name, 2) for name in SNAPSHOT_FAILPOINTS), *((name, 3) for name in LOG_FAILPOINTS)]
QUICK_FAILPOINTS = ("batch.before_commit", "capture.before_acknowledge")
KILL_CASES = [
    pytest.param(
        target, name, hit_number, marks=() if target == "postgres" and name in QUICK_FAILPOINTS else pytest.mark.slow
    )
    for target in ("postgres", "greenplum")
    for name, hit_number in FAULTS
]


@pytest.fixture
def bank(postgres: Postgres, source: Schema, target: Schema) -> Iterator[CaptureWorkload]:
    with CaptureWorkload(CaptureSource("source", postgres, source), target, CaptureConfiguration()) as workload:
        yield workload


def start_run(tailrace: Tailrace, bank: CaptureWorkload, *failpoints: str) -> BackgroundCommand:
    return tailrace.start_run(bank.job, "--run-id", "faulted", "--follow", env=build_failpoint_env(*failpoints))


def finish_run(tailrace: Tailrace, run: BackgroundCommand, bank: CaptureWorkload) -> None:
    transfer = bank.make_transfers()
    run.wait_for(lambda: bank.has_reached(transfer), f"the run to reach transfer {transfer}")
    last_transfer = bank.stop_writer()
    run.wait_for(lambda: bank.has_reached(last_transfer), f"the run to reach transfer {last_transfer}")
    run.interrupt()
    run.wait_for_result().expect()
    bank.verify_target(at_least=last_transfer)
    bank.verify_equals_source()
    assert list_staging_tables(bank.target) == []
    drop_capture(tailrace, bank)


@pytest.mark.parametrize(("target", "failpoint", "hit_number"), KILL_CASES, indirect=["target"])
def test_killed_run_resumes_exactly_once(
    tailrace: Tailrace, bank: CaptureWorkload, failpoint: str, hit_number: int
) -> None:
    start_run(tailrace, bank, f"{failpoint}=kill@{hit_number}").wait_for_result().expect(-signal.SIGKILL)
    bank.verify_target()
    finish_run(tailrace, start_run(tailrace, bank), bank)


@pytest.mark.slow
@pytest.mark.parametrize(("failpoint", "hit_number"), FAULTS)
def test_transient_error_is_retried(tailrace: Tailrace, bank: CaptureWorkload, failpoint: str, hit_number: int) -> None:
    run = start_run(tailrace, bank, f"{failpoint}=error@{hit_number}")
    run.wait_for(lambda: f"failpoint {failpoint}: error" in run.log, f"hit {hit_number} of {failpoint}")
    finish_run(tailrace, run, bank)
