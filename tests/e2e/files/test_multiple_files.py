"""Multiple input files are loaded either as parts of one delivery or as versions of it (`multiple_files`)."""

import os
from pathlib import Path

import pytest

from e2e.files.file_source import FileSource
from harness import Schema, Tailrace
from harness.file_store import FileStore

ORIGINAL = "day,shop,amount\n1,a,10\n1,b,20\n2,a,30\n"
CORRECTION = "day,shop,amount\n1,a,11\n1,c,12\n"
ALL_ROWS = [(1, "a", 10), (1, "a", 11), (1, "b", 20), (1, "c", 12), (2, "a", 30)]
REPLACE = {"mode": "replace", "archive": "done"}
DELETE_INSERT = {"mode": "delete_insert", "key": "day", "archive": "done"}
MERGE = {"mode": "merge", "key": ["day", "shop"], "archive": "done"}
replacing_modes = pytest.mark.parametrize("keys", [REPLACE, DELETE_INSERT], ids=lambda keys: keys["mode"])


@pytest.fixture
def corrected_directory(file_store: FileStore, root_directory: Path) -> None:
    """The correction is newer, though its path sorts first."""
    for name, content, modified_at in [("in/z.csv", ORIGINAL, 1_700_000_000), ("in/a.csv", CORRECTION, 1_700_000_060)]:
        file_store.put(name, content)
        os.utime(root_directory / name, (modified_at, modified_at))


def read_sorted_rows(file_source: FileSource) -> list[tuple]:
    return sorted(file_source.fetch_rows())


@replacing_modes
@pytest.mark.usefixtures("corrected_directory")
def test_a_file_and_its_correction_are_ambiguous(file_source: FileSource, keys: dict) -> None:
    file_source.keys = keys
    file_source.load_expecting_error("in/", "multiple_files")
    assert file_source.file_store.list_names() == ["in/a.csv", "in/z.csv"]

    file_source.load("in/", multiple_files="parts")

    assert read_sorted_rows(file_source) == ALL_ROWS


@pytest.mark.parametrize(
    ("keys", "expected_rows"),
    [
        (REPLACE, [(1, "a", 11), (1, "c", 12)]),
        (DELETE_INSERT, [(1, "a", 11), (1, "c", 12), (2, "a", 30)]),
        (DELETE_INSERT | {"split_rows": 1}, [(1, "a", 11), (1, "c", 12), (2, "a", 30)]),
        (MERGE, [(1, "a", 11), (1, "b", 20), (1, "c", 12), (2, "a", 30)]),
    ],
    ids=["replace", "delete_insert", "delete_insert_in_splits", "merge"],
)
@pytest.mark.usefixtures("corrected_directory")
def test_newest_loads_the_correction(file_source: FileSource, keys: dict, expected_rows: list[tuple]) -> None:
    file_source.load("in/", multiple_files="newest", **keys)
    assert read_sorted_rows(file_source) == expected_rows
    assert file_source.file_store.list_names() == ["done/a.csv", "done/z.csv"]


@pytest.mark.usefixtures("corrected_directory")
def test_newest_into_greenplum(tailrace: Tailrace, file_store: FileStore, greenplum_target: Schema) -> None:
    file_source = FileSource(tailrace, file_store, greenplum_target)
    file_source.keys = DELETE_INSERT | {"load_path": "segments"}
    file_source.load_expecting_error("in/", "multiple_files")
    file_source.load("in/", multiple_files="newest")
    assert read_sorted_rows(file_source) == [(1, "a", 11), (1, "c", 12), (2, "a", 30)]


@replacing_modes
def test_the_path_breaks_a_tie_in_modification_time(file_source: FileSource, root_directory: Path, keys: dict) -> None:
    for name, amount in [("in/v2.csv", 11), ("in/v1.csv", 10)]:
        file_source.put(name, f"day,amount\n1,{amount}\n")
        os.utime(root_directory / name, (1_700_000_000, 1_700_000_000))
    file_source.load("in/", multiple_files="newest", **keys)
    assert file_source.fetch_rows() == [(1, 11)]


@pytest.mark.usefixtures("corrected_directory")
def test_newest_without_archive(file_source: FileSource) -> None:
    file_source.keys = {"multiple_files": "newest"}
    file_source.load("in/")
    assert read_sorted_rows(file_source) == [(1, "a", 11), (1, "c", 12)]
    file_source.call("verify", "in/").expect()


@pytest.mark.usefixtures("corrected_directory")
def test_without_archive_the_files_are_parts(file_source: FileSource) -> None:
    file_source.load("in/")
    assert read_sorted_rows(file_source) == ALL_ROWS


def test_files_with_different_keys_are_not_ambiguous(file_source: FileSource) -> None:
    file_source.put("in/a.csv", "day,amount\n1,10\n1,20\n")
    file_source.put("in/b.csv", "day,amount\n2,30\n")
    file_source.load("in/", **DELETE_INSERT)
    assert read_sorted_rows(file_source) == [(1, 10), (1, 20), (2, 30)]


def test_one_key_in_two_notations_is_ambiguous(file_source: FileSource) -> None:
    file_source.put("in/a.csv", "day,amount\n2024-01-31,10\n")
    file_source.put("in/b.csv", "day,amount\n31.01.2024,11\n")
    file_source.load_expecting_error("in/", "multiple_files", **DELETE_INSERT)
