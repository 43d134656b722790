"""A file that grows between its load and its move to `archive` has each row loaded once."""

import signal
from pathlib import Path

import pytest

from e2e.files.file_source import FileSource, build_csv, build_jsonl, build_rows
from e2e.files.stores import all_stores
from harness.failpoints import build_failpoint_env, resume_and_wait, start_paused_run
from harness.file_formats import compress


@pytest.fixture
def file_source(file_source: FileSource) -> FileSource:
    file_source.keys = {"mode": "append", "archive": "done"}
    return file_source


def load_without_moving(file_source: FileSource) -> None:
    file_source.run("in/", env=build_failpoint_env("publish.after_commit=kill")).expect(-signal.SIGKILL)


@all_stores
@pytest.mark.parametrize("failpoint", ["publish.before_commit", "archive.before_move"])
def test_only_the_line_appended_before_archiving_is_loaded(file_source: FileSource, failpoint: str) -> None:
    file_source.put("in/a.csv", build_csv([1, 2]))
    run = start_paused_run(file_source.tailrace, file_source.build_job("in/"), failpoint)
    file_source.put("in/a.csv", build_csv([1, 2, 3]))
    resume_and_wait(run).expect()

    assert file_source.load("in/")["rows"] == 1

    assert file_source.fetch_rows() == build_rows([1, 2, 3])
    assert file_source.file_store.read_all() == {"done/a.csv": build_csv([1, 2, 3]).encode()}


@pytest.mark.parametrize(
    ("name", "head", "tail"),
    [
        ("a.jsonl", build_jsonl([1, 2]).encode(), build_jsonl([3]).encode()),
        ("a.csv", build_csv([1, 2]).rstrip().encode(), "\n3,заказ 3\n".encode()),
        ("a.csv", build_csv([1, 2]).encode("utf-16"), "3,заказ 3\n".encode("utf-16-le")),
        ("a.csv.gz", compress(build_csv([1, 2]), "gzip"), compress("3,заказ 3\n", "gzip")),
    ],
    ids=["jsonl", "no_final_line_break", "utf16", "gzip"],
)
def test_only_the_new_rows_are_loaded_after_a_crash(
    file_source: FileSource, root_directory: Path, name: str, head: bytes, tail: bytes
) -> None:
    file_source.put(f"in/{name}", head)
    load_without_moving(file_source)
    with (root_directory / "in" / name).open("ab") as writer:
        writer.write(tail)

    file_source.load("in/")

    assert file_source.fetch_rows() == build_rows([1, 2, 3])
    assert file_source.file_store.read_all() == {f"done/{name}": head + tail}


def test_a_file_that_grows_twice_and_is_split(file_source: FileSource) -> None:
    file_source.keys["split_rows"] = 100
    for row_count in (300, 600):
        file_source.put("in/a.csv", build_csv(range(row_count)))
        load_without_moving(file_source)
    file_source.put("in/a.csv", build_csv(range(900)))

    file_source.load("in/")

    assert file_source.fetch_rows() == build_rows(range(900))


def test_a_last_loaded_line_that_grew_is_an_error(file_source: FileSource) -> None:
    file_source.put("in/a.csv", "id,total\n1,10\n2,25")
    load_without_moving(file_source)
    grown_content = b"id,total\n1,10\n2,2500\n3,30\n"
    file_source.put("in/a.csv", grown_content)

    file_source.load_expecting_error("in/", "in/a.csv", "line")

    assert file_source.file_store.read_all() == {"in/a.csv": grown_content}


def test_a_longer_file_with_other_rows_is_loaded_whole(file_source: FileSource) -> None:
    file_source.put("in/a.csv", build_csv([1, 2]))
    load_without_moving(file_source)
    file_source.put("in/a.csv", build_csv([3, 4, 5]))

    file_source.load("in/")

    assert file_source.fetch_ids() == [1, 2, 3, 4, 5]


def test_a_file_delivered_after_the_move_is_loaded_whole(file_source: FileSource) -> None:
    """It starts with the bytes of the archived file, but is a new delivery."""
    file_source.put("in/a.csv", build_csv([1]))
    file_source.load("in/")
    file_source.put("in/a.csv", build_csv([1, 2]))

    file_source.load("in/")

    assert file_source.fetch_ids() == [1, 1, 2]
