"""A `run` is killed just before or after each commit of a load, and is then repeated with the same run id."""

import re
import signal
from collections.abc import Iterator
from dataclasses import dataclass

import pytest

from faults.bank import (
    MODES,
    PARALLEL_READ_ENV,
    BankWorkload,
    LoadConfiguration,
    format_transfer_kind,
    list_staging_tables,
)
from faults.kafka.injection_points import BATCH_FAILPOINTS
from harness import Result, Schema, Tailrace
from harness.tailrace import REPOSITORY

RUN_ID = "struck"


@dataclass(frozen=True)
class Step:
    failpoint: str
    # Whether the load is in the target by then.
    published: bool = False
    staged: bool = True
    hit_number: int = 1
    parallel: bool = False

    def __str__(self) -> str:
        return f"{self.failpoint}-{format_transfer_kind(self.staged, self.parallel)}"


STEPS = [
    *(
        Step(f"{commit}.{side}_commit")
        for commit in ("setup", "enrol", "prune", "prepare", "fence")
        for side in ("before", "after")
    ),
    Step("transfer.chunk", staged=False),
    Step("write.before_commit", hit_number=2),
    Step("write.after_commit", hit_number=2),
    *(
        Step(f"publish.before_{operation}", staged=staged)
        for operation in ("link", "commit")
        for staged in (True, False)
    ),
    *(Step("publish.after_commit", published=True, staged=staged) for staged in (True, False)),
    Step("collect.before_commit", published=True),
    Step("collect.after_commit", published=True),
    Step("transfer.chunk", staged=False, parallel=True),
    Step("publish.after_commit", published=True, staged=False, parallel=True),
]

# The quick tests give each step one mode in turn, and the slow ones the other two.
CASES = [
    pytest.param(step, MODES[(index + offset) % len(MODES)], load_path, marks=pytest.mark.slow if offset else ())
    for index, step in enumerate(STEPS)
    for offset, load_path in enumerate(("native", "segments", "native"))
]


@pytest.fixture
def bank(
    tailrace: Tailrace, source: Schema, target: Schema, step: Step, mode: str, greenplum_load_path: str
) -> Iterator[BankWorkload]:
    """Prepares the target so that the next run reaches the step's failpoint."""
    load_path = greenplum_load_path if target.is_greenplum else "copy"
    tailrace.env |= PARALLEL_READ_ENV
    with BankWorkload(source, target, LoadConfiguration(mode, step.staged, load_path, parallel=step.parallel)) as bank:
        if not step.failpoint.startswith("setup."):
            tailrace.run(bank.job).expect()
        if step.failpoint.startswith("prune."):
            tailrace.run(bank.job).expect()
            target.execute("update tailrace.ledger set recorded_at = recorded_at - interval '1 year'")
        yield bank


def run_with_failpoint(tailrace: Tailrace, bank: BankWorkload, step: Step, action: str) -> Result:
    # Fencing happens on cancellation, so the load sleeps until it receives SIGINT.
    cancels = step.failpoint.startswith("fence.")
    failpoints = f"{step.failpoint}={action}@{step.hit_number}" + (
        ",write.after_commit=sleep(60000)" if cancels else ""
    )
    run = tailrace.start_run(bank.job, "--run-id", RUN_ID, env={"TAILRACE_FAILPOINTS": failpoints})
    if cancels:
        run.wait_for(lambda: "failpoint write.after_commit" in run.log, "a split to be staged")
        run.interrupt()
    result = run.wait_for_result()
    assert f"failpoint {step.failpoint}: {action}" in result.stderr, result
    return result


def check_resumes(tailrace: Tailrace, bank: BankWorkload, source_before: int, published: int | None) -> None:
    """`published` is the last transfer that the faulted run published, or None if it published nothing."""
    bank.make_transfers(10)
    report = tailrace.run(bank.job, "--run-id", RUN_ID).expect().table
    if bank.configuration.parallel and published is None:
        assert report["splits"] > 1
    resumed = bank.verify_target(at_least=source_before)
    assert published in (None, resumed)
    assert bank.count_publishes(RUN_ID) == 1
    assert list_staging_tables(bank.target) == []

    source_before = bank.make_transfers(10)
    tailrace.run(bank.job).expect()
    bank.verify_target(at_least=source_before)


@pytest.mark.parametrize(("step", "mode", "greenplum_load_path"), CASES, ids=str)
def test_a_killed_run_is_resumed_exactly_once(tailrace: Tailrace, bank: BankWorkload, step: Step) -> None:
    target_before, source_before = bank.verify_target(), bank.make_transfers()
    run_with_failpoint(tailrace, bank, step, "kill").expect(-signal.SIGKILL)
    if not step.published:
        assert bank.verify_target() == target_before
    check_resumes(tailrace, bank, source_before, bank.verify_target(at_least=source_before) if step.published else None)


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "greenplum_load_path"), [("append", "native")])
@pytest.mark.parametrize("step", STEPS, ids=str)
def test_a_transient_error_is_retried_automatically(tailrace: Tailrace, bank: BankWorkload, step: Step) -> None:
    target_before, source_before = bank.verify_target(), bank.make_transfers()
    result = run_with_failpoint(tailrace, bank, step, "error")
    if step.failpoint.startswith("fence."):
        assert result.expect(1).table["state"] == "cancelled"
        assert bank.verify_target() == target_before
        check_resumes(tailrace, bank, source_before, None)
    else:
        result.expect()
        check_resumes(tailrace, bank, source_before, bank.verify_target(at_least=source_before))


def test_every_failpoint_of_the_sink_has_a_step() -> None:
    code = "".join(file.read_text() for file in (REPOSITORY / "connectors/postgres/src").rglob("*.rs"))
    tested = {*(step.failpoint for step in STEPS), *BATCH_FAILPOINTS}
    assert set(re.findall(r'failpoint::reach\("([^"]+)"\)', code)) == tested
