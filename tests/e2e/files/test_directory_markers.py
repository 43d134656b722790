"""Directory markers (empty objects that represent directories in a bucket) are not treated as files."""

import pytest

from e2e.files.file_source import FileSource, build_jsonl
from e2e.files.stores import s3_only

pytestmark = s3_only
each_marker = pytest.mark.parametrize("marker", ["in/2024/", "in/2024_$folder$"], ids=["console", "hadoop"])


@each_marker
def test_markers_alone_do_not_empty_the_table(file_source: FileSource, marker: str) -> None:
    file_source.keys = {"format": "jsonl", "columns": {"id": "integer", "note": "text"}}
    file_source.put("in/a.jsonl", build_jsonl([1]))
    file_source.load("in/")
    file_source.put(marker, b"")
    file_source.file_store.delete("in/a.jsonl")

    file_source.load_expecting_error("in/", "matches no file")

    assert file_source.fetch_ids() == [1]


@each_marker
def test_markers_beside_files_are_neither_loaded_nor_archived(file_source: FileSource, marker: str) -> None:
    file_source.put(marker, b"")
    file_source.put("in/2024/a.jsonl", build_jsonl([1]))

    report = file_source.load("in/", mode="append", archive="done")

    assert (file_source.fetch_ids(), report["notes"]) == ([1], [])
    assert file_source.file_store.list_names("done/") == ["done/2024/a.jsonl"]
