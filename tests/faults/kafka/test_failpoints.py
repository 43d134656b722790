"""A `tailrace run` is killed, or gets a transient error, at each step of a batch's commit."""

import signal

import pytest

from faults.kafka.injection_points import BATCH_FAILPOINTS, NONTRANSACTIONAL_FAILPOINTS
from faults.kafka.stream import Offsets, OpenStream, StreamConfiguration, StreamWorkload
from faults.kafka.targets import WarehouseTarget
from harness import BackgroundCommand, Tailrace
from harness.failpoints import build_failpoint_env
from harness.stream_targets import StreamTarget

WAREHOUSE_CASES = [(target, failpoint) for target in ("greenplum", "postgres") for failpoint in BATCH_FAILPOINTS]
NONTRANSACTIONAL_CASES = [
    (target, failpoint.name) for target in ("clickhouse", "parquet") for failpoint in NONTRANSACTIONAL_FAILPOINTS
]

bounded_and_following = pytest.mark.parametrize(
    "follow", [pytest.param(False, id="bounded"), pytest.param(True, id="follow", marks=pytest.mark.slow)]
)
at_every_failpoint = pytest.mark.parametrize(
    ("stream_target", "failpoint"), WAREHOUSE_CASES + NONTRANSACTIONAL_CASES, indirect=["stream_target"]
)


def start_run(tailrace: Tailrace, stream: StreamWorkload, *failpoints: str) -> BackgroundCommand:
    options = ["--follow"] if stream.configuration.follow else []
    return tailrace.start_run(stream.job, "--run-id", "faulted", *options, env=build_failpoint_env(*failpoints))


def finish_run(run: BackgroundCommand, stream: StreamWorkload, end_offsets: Offsets) -> None:
    if stream.configuration.follow:
        end_offsets = stream.send_messages(100)
        run.wait_for(lambda: stream.has_reached(end_offsets), f"the run to reach the offsets {end_offsets}")
        run.interrupt()
    run.wait_for_result().expect()
    stream.verify_target(end_offsets)


def prepare_stream(tailrace: Tailrace, open_stream: OpenStream, target: StreamTarget, follow: bool) -> StreamWorkload:
    uses_segments = isinstance(target, WarehouseTarget) and target.schema.is_greenplum and not follow
    stream = open_stream(StreamConfiguration(follow, "native" if uses_segments else "copy", target.is_transactional))
    if not target.is_transactional:
        # Creating a table also reaches `transfer.chunk` and `apply.step`, and the fault must occur in a batch.
        tailrace.run(stream.job).expect()
    return stream


def check_kill_and_rerun(tailrace: Tailrace, stream: StreamWorkload, failpoint: str, hit_number: int) -> None:
    end_offsets = stream.send_messages()
    start_run(tailrace, stream, f"{failpoint}=kill@{hit_number}").wait_for_result().expect(-signal.SIGKILL)
    stream.verify_target()
    finish_run(start_run(tailrace, stream), stream, end_offsets)
    assert stream.target.list_staging_objects() == []


@bounded_and_following
@at_every_failpoint
def test_killed_run_resumes_exactly_once(
    tailrace: Tailrace, stream_target: StreamTarget, open_stream: OpenStream, failpoint: str, follow: bool
) -> None:
    stream = prepare_stream(tailrace, open_stream, stream_target, follow)
    # Without a transaction, the second hit of a `batch` failpoint comes after the first table has committed.
    bounded_hit_number = 1 if stream_target.is_transactional else 2
    check_kill_and_rerun(tailrace, stream, failpoint, 5 if follow else bounded_hit_number)


@pytest.mark.slow
@pytest.mark.parametrize(("stream_target", "failpoint"), NONTRANSACTIONAL_CASES, indirect=["stream_target"])
def test_first_run_killed_at_first_hit_resumes_exactly_once(
    tailrace: Tailrace, open_stream: OpenStream, failpoint: str
) -> None:
    check_kill_and_rerun(tailrace, open_stream(StreamConfiguration(has_merge_table=False)), failpoint, 1)


@pytest.mark.slow
@bounded_and_following
@at_every_failpoint
def test_transient_error_is_retried(
    tailrace: Tailrace, stream_target: StreamTarget, open_stream: OpenStream, failpoint: str, follow: bool
) -> None:
    stream = prepare_stream(tailrace, open_stream, stream_target, follow)
    end_offsets = stream.send_messages()
    run = start_run(tailrace, stream, f"{failpoint}=error")
    finish_run(run, stream, end_offsets)
    assert f"failpoint {failpoint}: error" in run.log
