"""Each file loads once, and is archived only when its rows are published."""

import signal
import time

import pytest

from e2e.files.file_source import FileSource, build_csv, build_rows
from e2e.files.stores import all_stores, buckets_when_slow, s3_only
from harness.failpoints import build_failpoint_env, resume_and_wait, start_paused_run

INPUT_GLOB = "in/*.csv"


@pytest.fixture
def append_source(file_source: FileSource) -> FileSource:
    file_source.keys = {"mode": "append"}
    file_source.put("in/b.csv", build_csv([1, 2]))
    file_source.put("in/c.csv", build_csv([3]))
    return file_source


@pytest.fixture
def archiving_source(append_source: FileSource) -> FileSource:
    append_source.keys["archive"] = "done"
    return append_source


def read_archived_texts(file_source: FileSource) -> list[str]:
    return sorted(content.decode() for content in file_source.file_store.read_all("done/").values())


@all_stores
def test_append_loads_each_file_once(append_source: FileSource) -> None:
    assert [append_source.load(INPUT_GLOB)["rows"] for _ in range(2)] == [3, 0]
    # The new file sorts first by name, and has the same content as in/c.csv.
    append_source.put("in/a.csv", build_csv([3]))
    assert [append_source.load(INPUT_GLOB)["rows"] for _ in range(2)] == [1, 0]
    assert append_source.fetch_ids() == [1, 2, 3, 3]


@buckets_when_slow
def test_a_changed_file_stops_an_append_until_a_full_refresh(append_source: FileSource) -> None:
    append_source.load(INPUT_GLOB)
    append_source.put("in/c.csv", build_csv([4]))
    append_source.put("in/d.csv", build_csv([5]))
    append_source.load_expecting_error(INPUT_GLOB, "in/c.csv", "--full-refresh")

    append_source.load(INPUT_GLOB, "--full-refresh")

    assert append_source.load(INPUT_GLOB)["rows"] == 0
    assert append_source.fetch_ids() == [1, 2, 4, 5]


@buckets_when_slow
def test_a_deleted_and_restored_file_is_not_loaded_again(append_source: FileSource) -> None:
    append_source.load(INPUT_GLOB)
    append_source.file_store.delete("in/c.csv")
    append_source.put("in/d.csv", build_csv([4]))
    append_source.load(INPUT_GLOB)
    append_source.put("in/c.csv", build_csv([3]))
    # In a local store the file has a new modification time, so it may be treated as changed.
    append_source.run(INPUT_GLOB)
    assert append_source.fetch_ids() == [1, 2, 3, 4]


@pytest.mark.slow
def test_a_file_count_above_the_ledgers_limit_for_deleted_files_loads_once(append_source: FileSource) -> None:
    for n in range(4, 1500):
        append_source.put(f"in/{n}.csv", build_csv([n]))
    assert [append_source.load(INPUT_GLOB)["rows"] for _ in range(2)] == [1499, 0]


def test_other_modes_read_every_file_each_time(append_source: FileSource) -> None:
    assert append_source.load(INPUT_GLOB, mode="merge", key="id")["rows"] == 3
    append_source.put("in/c.csv", build_csv([3, 4], "new"))
    append_source.load(INPUT_GLOB, mode="merge", key="id")
    assert append_source.fetch_rows() == build_rows([1, 2]) + build_rows([3, 4], "new")


def test_two_concurrent_runs_load_a_file_once(append_source: FileSource) -> None:
    append_source.load(INPUT_GLOB)
    append_source.put("in/d.csv", build_csv(range(4, 100)))
    paused_run = start_paused_run(
        append_source.tailrace, append_source.build_job(INPUT_GLOB, split_rows=30), "write.after_commit", "--slots", "1"
    )
    append_source.load(INPUT_GLOB, split_rows=30)
    resume_and_wait(paused_run).expect()
    assert append_source.fetch_ids() == list(range(1, 100))


@all_stores
def test_files_are_archived_and_a_name_may_be_used_again(archiving_source: FileSource) -> None:
    archiving_source.load(INPUT_GLOB)
    assert archiving_source.file_store.list_names("in/") == []
    assert archiving_source.load(INPUT_GLOB)["rows"] == 0

    archiving_source.put("in/c.csv", build_csv([4]))
    archiving_source.load(INPUT_GLOB)

    assert (archiving_source.fetch_ids(), archiving_source.file_store.list_names("in/")) == ([1, 2, 3, 4], [])
    assert read_archived_texts(archiving_source) == [build_csv([1, 2]), build_csv([3]), build_csv([4])]


def test_wildcards_skip_the_archive_and_equal_names_do_not_collide(archiving_source: FileSource) -> None:
    archiving_source.put("in/more/c.csv", build_csv([4]))
    assert [archiving_source.load("**/*.csv")["rows"] for _ in range(2)] == [4, 0]
    assert read_archived_texts(archiving_source) == [build_csv([1, 2]), build_csv([3]), build_csv([4])]


def test_a_failed_load_plan_and_verify_archive_nothing(archiving_source: FileSource) -> None:
    before = archiving_source.file_store.read_all()
    archiving_source.load_expecting_error(INPUT_GLOB, "division by zero", after="select 1 / 0")
    archiving_source.call("plan", INPUT_GLOB).expect()
    archiving_source.call("verify", INPUT_GLOB)
    assert archiving_source.file_store.read_all() == before


@buckets_when_slow
@pytest.mark.parametrize(
    "failpoint", ["publish.before_commit=kill", "publish.after_commit=kill", "archive.before_move=kill@2"]
)
def test_the_next_run_completes_a_killed_load_and_archive(archiving_source: FileSource, failpoint: str) -> None:
    archiving_source.run(INPUT_GLOB, env=build_failpoint_env(failpoint)).expect(-signal.SIGKILL)
    assert archiving_source.file_store.list_names("in/")
    archiving_source.put("in/d.csv", build_csv([4]))

    archiving_source.load(INPUT_GLOB)

    assert (archiving_source.fetch_ids(), archiving_source.file_store.list_names("in/")) == ([1, 2, 3, 4], [])
    assert read_archived_texts(archiving_source) == [build_csv([1, 2]), build_csv([3]), build_csv([4])]


@pytest.mark.parametrize("run_id", ["struck", "next"])
def test_the_move_is_finished_when_there_is_nothing_to_load(archiving_source: FileSource, run_id: str) -> None:
    archiving_source.run(INPUT_GLOB, "--run-id", "struck", env=build_failpoint_env("archive.before_move=kill")).expect(
        -signal.SIGKILL
    )
    archiving_source.load(INPUT_GLOB, "--run-id", run_id)
    assert (archiving_source.fetch_ids(), archiving_source.file_store.list_names("in/")) == ([1, 2, 3], [])


@buckets_when_slow
def test_a_file_replaced_before_archiving_is_loaded_by_the_next_run(archiving_source: FileSource) -> None:
    run = start_paused_run(archiving_source.tailrace, archiving_source.build_job(INPUT_GLOB), "publish.after_commit")
    archiving_source.put("in/c.csv", build_csv([4]))
    resume_and_wait(run).expect()
    assert archiving_source.file_store.list_names("in/") == ["in/c.csv"]

    archiving_source.load(INPUT_GLOB)

    assert (archiving_source.fetch_ids(), archiving_source.file_store.list_names("in/")) == ([1, 2, 3, 4], [])


@buckets_when_slow
def test_a_resumed_run_does_not_archive_a_new_file_with_the_same_name(archiving_source: FileSource) -> None:
    paused_run = start_paused_run(
        archiving_source.tailrace, archiving_source.build_job(INPUT_GLOB), "archive.before_move"
    )
    archiving_source.load(INPUT_GLOB)
    archiving_source.put("in/b.csv", build_csv([4]))
    resume_and_wait(paused_run).expect()

    archiving_source.load(INPUT_GLOB)

    assert archiving_source.fetch_ids() == [1, 2, 3, 4]
    assert read_archived_texts(archiving_source) == [build_csv([1, 2]), build_csv([3]), build_csv([4])]


@s3_only
def test_a_correction_can_be_undone_by_uploading_the_first_file_again(archiving_source: FileSource) -> None:
    archiving_source.keys |= {"mode": "delete_insert", "key": "id"}
    for note in ("first", "second", "first"):
        archiving_source.put("in/c.csv", build_csv([3], note))
        archiving_source.load(INPUT_GLOB)
        assert archiving_source.fetch_rows()[-1] == (3, f"{note} 3")
        archiving_source.load(INPUT_GLOB)
        # S3 modification times have a resolution of one second.
        time.sleep(1)
