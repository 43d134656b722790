"""Fencing of stale batches. One test disables the fence, to show that verification detects duplicates."""

import pytest

from faults.bank import InconsistentTargetError
from faults.kafka.injection_points import NONTRANSACTIONAL_FAILPOINTS
from faults.kafka.stream import OpenStream, StreamConfiguration
from harness import Tailrace
from harness.failpoints import build_failpoint_env, resume_and_wait, wait_for_stop

on_warehouses = pytest.mark.parametrize("stream_target", ["greenplum", "postgres"], indirect=True)


def race_two_runs(tailrace: Tailrace, open_stream: OpenStream, failpoint: str, *other_failpoints: str) -> None:
    """Pauses one run at `failpoint` while a second run loads the same messages, then resumes the first."""
    stream = open_stream(StreamConfiguration(has_merge_table=False, partition_count=1))
    stream.send_messages(100)
    tailrace.run(stream.job).expect()

    stream.send_messages(100)
    stale_run = tailrace.start_run(stream.job, env=build_failpoint_env(f"{failpoint}=stop", *other_failpoints))
    wait_for_stop(stale_run)
    end_offsets = stream.send_messages(100)
    tailrace.run(stream.job).expect()
    resume_and_wait(stale_run).expect()
    stream.verify_target(end_offsets)


@on_warehouses
def test_fence_rejects_stale_batch(tailrace: Tailrace, open_stream: OpenStream) -> None:
    race_two_runs(tailrace, open_stream, "batch.before_link")


@on_warehouses
def test_stale_batch_duplicates_messages_without_fence(tailrace: Tailrace, open_stream: OpenStream) -> None:
    with pytest.raises(InconsistentTargetError, match="rows with duplicate offsets"):
        race_two_runs(tailrace, open_stream, "batch.before_link", "offsets.fence=skip@*")


@pytest.mark.slow
@pytest.mark.parametrize("failpoint", [failpoint.name for failpoint in NONTRANSACTIONAL_FAILPOINTS])
@pytest.mark.parametrize("stream_target", ["clickhouse", "parquet"], indirect=True)
def test_stale_batch_does_not_change_nontransactional_target(
    tailrace: Tailrace, open_stream: OpenStream, failpoint: str
) -> None:
    race_two_runs(tailrace, open_stream, failpoint)
