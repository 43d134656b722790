"""What readers of the output directory see when writers fail, are killed, are paused or run concurrently."""

import signal
from pathlib import Path

import pytest

from e2e.files.file_sink import MANIFEST, OUTPUT_DIRECTORY, FileSink
from e2e.files.stores import all_stores, buckets_when_slow
from harness import Process, wait_until
from harness.assertions import assert_table_failed
from harness.failpoints import ONE_SLOT, build_failpoint_env, resume_and_wait, start_paused_run, start_sleeping_run

OLD_IDS, NEW_IDS, NEWER_IDS = range(100), range(100, 700), range(700, 1300)
BEFORE_COMMIT = ["transfer.chunk", "write.before_commit", "write.after_commit", "publish.before_commit"]
AFTER_COMMIT = ["publish.after_commit", "apply.step"]
both_modes = pytest.mark.parametrize("mode", ["replace", "append"])


@pytest.fixture
def loaded_sink(file_sink: FileSink, mode: str) -> FileSink:
    """The output directory contains OLD_IDS, and the source contains NEW_IDS."""
    file_sink.keys |= {"mode": mode, "split_rows": 200}
    file_sink.replace_rows(OLD_IDS)
    file_sink.load_table()
    file_sink.replace_rows(NEW_IDS)
    return file_sink


def compute_expected_ids(mode: str, *loads: range) -> list[int]:
    return sorted(n for ids in ([OLD_IDS, *loads] if mode == "append" else loads[-1:]) for n in ids)


def wait_for_exit_or_stop(run: Process) -> bool:
    """Returns True if `run` exited, and False if it was stopped by SIGSTOP."""
    status_path = Path(f"/proc/{run.pid}/status")
    wait_until(lambda: not run.is_running or "T (stopped)" in status_path.read_text(), "the run to stop or end")
    return not run.is_running


def assert_no_staging_files(file_sink: FileSink) -> None:
    assert [
        name for name, content in file_sink.file_store.read_all("_tailrace/").items() if content.startswith(b"PAR1")
    ] == []


@buckets_when_slow
@both_modes
@pytest.mark.parametrize("failpoint", BEFORE_COMMIT)
def test_a_killed_attempt_publishes_nothing(loaded_sink: FileSink, mode: str, failpoint: str) -> None:
    before = loaded_sink.file_store.read_all(OUTPUT_DIRECTORY)
    loaded_sink.run_job("--run-id", "interrupted", env=build_failpoint_env(f"{failpoint}=kill")).expect(-signal.SIGKILL)
    assert loaded_sink.file_store.read_all(OUTPUT_DIRECTORY) == before
    loaded_sink.assert_rows(list(OLD_IDS))

    loaded_sink.load_table("--run-id", "interrupted")

    loaded_sink.assert_rows(compute_expected_ids(mode, NEW_IDS))
    assert_no_staging_files(loaded_sink)


@buckets_when_slow
@both_modes
def test_the_manifest_is_consistent_at_every_apply_step(loaded_sink: FileSink, mode: str) -> None:
    """Each attempt is killed one apply step later than the previous attempt."""
    loaded_sink.run_job("--run-id", "interrupted", env=build_failpoint_env("publish.after_commit=kill")).expect(
        -signal.SIGKILL
    )
    # The rows must come from what was committed, and not from the source again.
    loaded_sink.replace_rows(NEWER_IDS)
    observed_ids = [loaded_sink.read_ids()]
    while (
        loaded_sink.run_job(
            "--run-id", "interrupted", env=build_failpoint_env(f"apply.step=kill@{len(observed_ids)}")
        ).code
        == -signal.SIGKILL
    ):
        observed_ids.append(loaded_sink.read_ids())
        assert observed_ids[-1] in (observed_ids[-2], compute_expected_ids(mode, NEW_IDS))
    assert observed_ids[0] == list(OLD_IDS)
    assert len(observed_ids) > 2
    loaded_sink.assert_rows(compute_expected_ids(mode, NEW_IDS))
    assert_no_staging_files(loaded_sink)


@all_stores
@both_modes
def test_the_next_run_finishes_a_committed_load(loaded_sink: FileSink, mode: str) -> None:
    loaded_sink.run_job(env=build_failpoint_env("apply.step=kill@2")).expect(-signal.SIGKILL)
    loaded_sink.replace_rows(NEWER_IDS)
    loaded_sink.load_table()
    loaded_sink.assert_rows(compute_expected_ids(mode, NEW_IDS, NEWER_IDS))
    assert_no_staging_files(loaded_sink)


@buckets_when_slow
@pytest.mark.parametrize("mode", ["append"])
@pytest.mark.parametrize("failpoint", BEFORE_COMMIT + AFTER_COMMIT)
def test_a_transient_error_is_retried(loaded_sink: FileSink, mode: str, failpoint: str) -> None:
    result = loaded_sink.run_job(env=build_failpoint_env(f"{failpoint}=error")).expect()
    assert f"failpoint {failpoint}: error" in result.stderr
    loaded_sink.assert_rows(compute_expected_ids(mode, NEW_IDS))
    assert_no_staging_files(loaded_sink)


@buckets_when_slow
def test_a_failed_first_load_leaves_nothing(file_sink: FileSink) -> None:
    file_sink.replace_rows(NEW_IDS)
    assert_table_failed(file_sink.run_job(select="id, 1 / (699 - id) as ratio", split_rows=200), "division by zero")
    assert (file_sink.list_glob_matches(), file_sink.file_store.list_names(OUTPUT_DIRECTORY)) == ([], [])
    assert_no_staging_files(file_sink)


@pytest.mark.parametrize("mode", ["replace"])
def test_a_cancelled_load_leaves_nothing(loaded_sink: FileSink) -> None:
    run = start_sleeping_run(loaded_sink.tailrace, loaded_sink.build_job(), "write.after_commit", *ONE_SLOT)
    run.interrupt()
    assert run.wait_for_result().expect(1).table["state"] == "cancelled"
    loaded_sink.assert_rows(list(OLD_IDS))
    assert_no_staging_files(loaded_sink)


@buckets_when_slow
@both_modes
@pytest.mark.parametrize("failpoint", ["write.before_commit", "publish.before_commit", "apply.step"])
def test_a_writer_resumed_after_newer_runs_changes_nothing(loaded_sink: FileSink, mode: str, failpoint: str) -> None:
    """While the writer is paused, another process completes its run id and a later run commits."""
    paused_run = start_paused_run(
        loaded_sink.tailrace, loaded_sink.build_job(), failpoint, "--run-id", "slow", *ONE_SLOT
    )
    loaded_sink.load_table("--run-id", "slow")
    loaded_sink.replace_rows(NEWER_IDS)
    loaded_sink.load_table()
    manifest = loaded_sink.file_store.get(MANIFEST)

    resume_and_wait(paused_run).expect()

    assert loaded_sink.file_store.get(MANIFEST) == manifest
    loaded_sink.assert_rows(compute_expected_ids(mode, NEW_IDS, NEWER_IDS))
    assert_no_staging_files(loaded_sink)


@both_modes
def test_a_writer_resumed_at_any_apply_step_preserves_newer_output(loaded_sink: FileSink, mode: str) -> None:
    """The resumed writer must not overwrite a newer manifest or delete newer files."""
    loads = []
    for step in range(1, 30):
        loads.append(range(step * 1000, step * 1000 + 10))
        loaded_sink.replace_rows(loads[-1])
        paused_run = loaded_sink.tailrace.start_run(
            loaded_sink.build_job(), env=build_failpoint_env(f"apply.step=stop@{step}")
        )
        if wait_for_exit_or_stop(paused_run):
            break
        loads.append(range(step * 1000 + 10, step * 1000 + 20))
        loaded_sink.replace_rows(loads[-1])
        loaded_sink.load_table()
        resume_and_wait(paused_run).expect()
        loaded_sink.assert_rows(compute_expected_ids(mode, *loads))
    assert 1 < step < 29


@all_stores
@both_modes
def test_an_older_run_commits_after_a_newer_concurrent_run(loaded_sink: FileSink, mode: str) -> None:
    older_run = start_paused_run(loaded_sink.tailrace, loaded_sink.build_job(), "publish.before_commit")
    loaded_sink.keys["where"] = "id < 110"
    loaded_sink.load_table()

    state = resume_and_wait(older_run).expect().table["state"]

    assert state == ("superseded" if mode == "replace" else "succeeded")
    loaded_sink.assert_rows(compute_expected_ids(mode, NEW_IDS, range(100, 110)))


@buckets_when_slow
@pytest.mark.parametrize("mode", ["append"])
def test_concurrent_runs_load_once_per_run_id(loaded_sink: FileSink, mode: str) -> None:
    runs = [
        loaded_sink.tailrace.start_run(loaded_sink.build_job(), "--run-id", run_id) for run_id in ("a", "a", "b", "c")
    ]
    for run in runs:
        run.wait_for_result().expect()
    loaded_sink.assert_rows(compute_expected_ids(mode, NEW_IDS, NEW_IDS, NEW_IDS))
