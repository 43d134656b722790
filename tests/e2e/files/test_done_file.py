"""With `done_file`, a file is loaded only once its marker exists."""

import pytest

from e2e.files.file_source import FileSource, build_csv
from e2e.files.stores import all_stores
from harness.assertions import assert_contains


@all_stores
def test_a_directory_marker_covers_the_files_below_it(file_source: FileSource) -> None:
    file_source.keys = {"mode": "append", "done_file": "_SUCCESS"}
    file_source.put("in/first/a.csv", build_csv([1]))
    file_source.put("in/first/nested/b.csv", build_csv([2]))
    file_source.put("in/first/_SUCCESS", "")
    file_source.put("in/first-retry/c.csv", build_csv([3]))

    report = file_source.load("in/**/*.csv")

    assert file_source.fetch_ids() == [1, 2]
    assert_contains(" ".join(report["notes"]), "in/first-retry/c.csv")

    file_source.put("in/first-retry/c.csv", build_csv([3, 4]))
    file_source.put("in/first-retry/_SUCCESS", "")
    file_source.load("in/**/*.csv")
    assert file_source.fetch_ids() == [1, 2, 3, 4]


@pytest.mark.parametrize("glob", ["in/*.csv", "in/a.csv"])
def test_replace_fails_until_the_marker_exists(file_source: FileSource, glob: str) -> None:
    file_source.keys = {"done_file": "_SUCCESS"}
    file_source.put("in/a.csv", build_csv([1]))
    # This marker is above the glob's literal prefix, so it does not apply to in/a.csv.
    file_source.put("_SUCCESS", "")
    file_source.load_expecting_error(glob, "in/a.csv", "_SUCCESS")

    file_source.put("in/_SUCCESS", "")
    file_source.load(glob)

    assert file_source.fetch_ids() == [1]


def test_replace_fails_if_any_file_lacks_its_marker(file_source: FileSource) -> None:
    file_source.put("in/a.csv", build_csv([1]))
    file_source.put("in/a.csv.done", "")
    file_source.put("in/b.csv", build_csv([2]))
    file_source.load_expecting_error("in/*.csv", "in/b.csv", done_file="{file}.done")


@pytest.mark.parametrize(
    ("file_store", "done_file", "suffix"),
    [("local", "{file}.done", ".csv.done"), ("local", "{stem}.ok", ".ok"), ("s3", "{file}.done", ".csv.done")],
    indirect=["file_store"],
)
def test_a_per_file_marker_is_archived_with_its_file(file_source: FileSource, done_file: str, suffix: str) -> None:
    file_source.keys = {"mode": "append", "archive": "done", "done_file": done_file}
    file_source.put("in/a.csv", build_csv([1]))
    file_source.put(f"in/a{suffix}", build_csv([99]))
    file_source.put("in/b.csv", build_csv([2]))

    file_source.load("in/")

    assert file_source.fetch_ids() == [1]
    assert file_source.file_store.list_names() == ["done/a.csv", f"done/a{suffix}", "in/b.csv"]

    # A marker that was not archived would mark this new, incomplete file as complete.
    file_source.put("in/a.csv", build_csv([3]))
    file_source.put(f"in/b{suffix}", "")
    file_source.load("in/")
    assert file_source.fetch_ids() == [1, 2]
    assert file_source.file_store.list_names("in/") == ["in/a.csv"]


def test_a_marker_that_matches_the_glob_is_not_loaded(file_source: FileSource) -> None:
    file_source.put("in/a.csv", build_csv([1]))
    file_source.put("in/ready.csv", build_csv([99]))
    file_source.load("in/*.csv", done_file="ready.csv")
    assert file_source.fetch_ids() == [1]


def test_a_marker_without_its_file_is_not_loaded(file_source: FileSource) -> None:
    file_source.put("in/a.csv", build_csv([1]))
    file_source.put("in/a.csv.done", "")
    file_source.put("in/deleted.csv.done", build_csv([99]))
    file_source.load("in/", done_file="{file}.done")
    assert file_source.fetch_ids() == [1]


def test_a_loaded_file_whose_marker_was_removed_is_not_loaded_again(file_source: FileSource) -> None:
    file_source.keys = {"mode": "append", "done_file": "_SUCCESS"}
    file_source.put("in/a.csv", build_csv([1]))
    file_source.put("in/_SUCCESS", "")
    file_source.load("in/")
    file_source.file_store.delete("in/_SUCCESS")
    file_source.put("in/b.csv", build_csv([2]))
    assert file_source.load("in/")["rows"] == 0

    file_source.put("in/_SUCCESS", "")
    file_source.load("in/")

    assert file_source.fetch_ids() == [1, 2]
