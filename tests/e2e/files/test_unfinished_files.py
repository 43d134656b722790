"""A local file that is still being written is neither loaded nor archived."""

import os
import time
from pathlib import Path

import pytest

from e2e.files.file_source import FileSource
from harness import Process, Result
from harness.assertions import assert_contains
from harness.failpoints import resume_and_wait, start_paused_run

HEADER = "id,total\n"
NOBODY_UID = 65534


@pytest.mark.parametrize(
    ("name", "head", "tail"),
    [
        ("b.csv", f"{HEADER}2,25", "00\n3,30\n"),
        ("b.csv", f"{HEADER}2,2500\n", "3,30\n"),
        ("b.csv", "", f"{HEADER}2,2500\n3,30\n"),
        ("b.jsonl", '{"id": 2, "total": 2500}\n', '{"id": 3, "total": 30}\n'),
    ],
    ids=["inside_a_value", "after_a_line", "empty", "jsonl"],
)
def test_append_skips_an_open_file_until_it_is_closed(
    file_source: FileSource, root_directory: Path, name: str, head: str, tail: str
) -> None:
    file_source.keys = {"mode": "append", "archive": "done"}
    closed_name = name.replace("b.", "a.")
    file_source.put(f"in/{closed_name}", f"{HEADER}1,10\n" if name.endswith(".csv") else '{"id": 1, "total": 10}\n')
    with (root_directory / "in" / name).open("wb", buffering=0) as writer:
        writer.write(head.encode())
        report = file_source.load("in/")
        assert_contains(" ".join(report["notes"]), f"in/{name}")
        assert file_source.fetch_rows() == [(1, 10)]
        assert file_source.file_store.list_names() == [f"done/{closed_name}", f"in/{name}"]
        writer.write(tail.encode())

    file_source.load("in/")

    assert file_source.fetch_rows() == [(1, 10), (2, 2500), (3, 30)]
    assert file_source.file_store.list_names("in/") == []
    assert file_source.file_store.get(f"done/{name}").decode() == head + tail


def test_a_skipped_file_is_not_recorded_as_loaded(file_source: FileSource, root_directory: Path) -> None:
    """Without `archive`, a file that grows after it is recorded as loaded would fail the table."""
    file_source.keys = {"mode": "append"}
    file_source.put("in/a.csv", f"{HEADER}1,10\n")
    file_source.load("in/")
    with (root_directory / "in/b.csv").open("wb", buffering=0) as writer:
        writer.write(f"{HEADER}2,25".encode())
        assert file_source.load("in/")["rows"] == 0
        writer.write(b"00\n")

    file_source.load("in/")

    assert file_source.fetch_rows() == [(1, 10), (2, 2500)]


@pytest.mark.parametrize(
    "keys",
    [{"mode": "replace"}, {"mode": "merge", "key": "id"}, {"mode": "delete_insert", "key": "id", "archive": "done"}],
    ids=lambda keys: keys["mode"],
)
def test_other_modes_fail_on_an_open_file(file_source: FileSource, root_directory: Path, keys: dict) -> None:
    file_source.keys = keys
    file_source.put("in/a.csv", f"{HEADER}1,10\n")
    with (root_directory / "in/b.csv").open("wb", buffering=0) as writer:
        writer.write(f"{HEADER}2,25".encode())
        file_source.load_expecting_error("in/", "in/b.csv", "still being written")
        assert file_source.file_store.list_names() == ["in/a.csv", "in/b.csv"]
        writer.write(b"00\n")

    file_source.load("in/")

    assert file_source.fetch_rows() == [(1, 10), (2, 2500)]


def test_a_file_that_is_open_for_reading_is_loaded(file_source: FileSource, root_directory: Path) -> None:
    file_source.put("a.csv", f"{HEADER}1,10")
    with (root_directory / "a.csv").open("rb"):
        file_source.load("a.csv")
    assert file_source.fetch_rows() == [(1, 10)]


@pytest.mark.parametrize("failpoint", ["publish.after_commit", "archive.before_move"])
def test_a_writer_that_opens_a_loaded_file_before_its_move_loses_no_row(
    file_source: FileSource, root_directory: Path, failpoint: str
) -> None:
    file_source.keys = {"mode": "append", "archive": "done"}
    file_source.put("in/a.csv", f"{HEADER}1,10\n")
    run = start_paused_run(file_source.tailrace, file_source.build_job("in/"), failpoint)
    with (root_directory / "in/a.csv").open("ab", buffering=0) as writer:
        resume_and_wait(run).expect()
        writer.write(b"2,2500\n")

    file_source.load("in/")

    assert file_source.fetch_rows() == [(1, 10), (2, 2500)]
    assert file_source.file_store.read_all() == {"done/a.csv": f"{HEADER}1,10\n2,2500\n".encode()}


def test_local_archiving_renames_the_file(file_source: FileSource, root_directory: Path) -> None:
    """A copy would lose what a writer adds through a descriptor of the original."""
    file_source.put("in/a.csv", f"{HEADER}1,10\n")
    inode = (root_directory / "in/a.csv").stat().st_ino
    file_source.load("in/", mode="append", archive="done")
    assert (root_directory / "done/a.csv").stat().st_ino == inode


def load_without_lease_capability(file_source: FileSource, glob: str) -> dict:
    """Runs without CAP_LEASE, so that root, like an ordinary user, cannot detect writers of another user's file."""
    tailrace = file_source.tailrace
    command = tailrace.build_command_line("run", tailrace.write_job_file(file_source.build_job(glob)), "--json")
    stdout = tailrace.directory / f"without-lease-{len(tailrace.processes)}.stdout"
    process = Process(["setpriv", "--bounding-set=-lease", "--", *command], stdout.with_suffix(".log"), stdout=stdout)
    tailrace.processes.append(process)
    process.start()
    return Result(process.wait(), stdout.read_text(), process.log).expect().table


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can create a file that belongs to another user")
def test_another_users_recent_file_needs_a_final_line_break(file_source: FileSource, root_directory: Path) -> None:
    file_source.keys = {"mode": "append"}
    file_source.put("in/a.csv", f"{HEADER}1,10\n")
    file_source.put("in/b.csv", f"{HEADER}2,25")
    for name in ("in/a.csv", "in/b.csv"):
        os.chown(root_directory / name, NOBODY_UID, -1)

    report = load_without_lease_capability(file_source, "in/")

    assert_contains(" ".join(report["notes"]), "in/b.csv")
    assert file_source.fetch_rows() == [(1, 10)]

    two_minutes_ago = time.time() - 120
    os.utime(root_directory / "in/b.csv", (two_minutes_ago, two_minutes_ago))
    load_without_lease_capability(file_source, "in/")
    assert file_source.fetch_rows() == [(1, 10), (2, 25)]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can create a file that belongs to another user")
def test_another_users_recent_json_file_must_end_in_a_whole_row(file_source: FileSource, root_directory: Path) -> None:
    file_source.keys = {"mode": "append", "max_rejects": 5}
    file_source.put("in/a.jsonl", '{"id": 1, "amount": 10}')
    file_source.put("in/b.jsonl", '{"id": 2, "amount": 25}\n{"id": 3, "amo')
    for name in ("in/a.jsonl", "in/b.jsonl"):
        os.chown(root_directory / name, NOBODY_UID, -1)

    report = load_without_lease_capability(file_source, "in/")

    assert_contains(" ".join(report["notes"]), "in/b.jsonl")
    assert file_source.fetch_rows() == [(1, 10)]
