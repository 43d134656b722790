"""`audit_columns: [_file]` records the file that each row came from."""

import pytest

from e2e.files.file_source import WRITERS, FileSource, build_csv
from harness import Schema, Tailrace
from harness.assertions import assert_contains
from harness.jobs import build_job
from harness.orders import create_orders


@pytest.mark.parametrize("extension", WRITERS)
def test_each_row_has_the_path_of_its_file(file_source: FileSource, extension: str) -> None:
    paths = [f"in/a.{extension}", f"in/май/b 1.{extension}"]
    file_source.put(paths[0], WRITERS[extension](range(100)))
    file_source.put(paths[1], WRITERS[extension](range(100, 200)))
    file_source.keys = {"audit_columns": ["_file", "_run_id"], "split_rows": 70}

    file_source.load("in/", "--run-id", "first")

    assert file_source.fetch_rows(columns="id, _file, _run_id") == [(n, paths[n // 100], "first") for n in range(200)]
    file_source.call("verify", "in/").expect()


def test_a_headerless_file_does_not_fill_the_file_column(file_source: FileSource) -> None:
    file_source.keys = {"mode": "append", "header": False, "audit_columns": ["_file"], "archive": "done"}
    file_source.target.execute("create table orders (id int, _file text, note text)")
    file_source.put("in/a.csv", "1,x\n")
    file_source.load("in/")
    assert file_source.fetch_rows() == [(1, "in/a.csv", "x")]


def test_merge_records_the_file_that_changed_the_row(file_source: FileSource) -> None:
    file_source.keys = {"mode": "merge", "key": "id", "audit_columns": ["_file"], "archive": "done"}
    file_source.put("in/a.csv", build_csv([1, 2]))
    file_source.load("in/")
    file_source.put("in/b.csv", build_csv([2], "new"))

    file_source.load("in/")

    assert file_source.fetch_rows(columns="id, note, _file") == [(1, "заказ 1", "in/a.csv"), (2, "new 2", "in/b.csv")]


def test_a_sql_source_has_no_file_column(tailrace: Tailrace, source: Schema, postgres_target: Schema) -> None:
    create_orders(source, 1)
    result = tailrace.run(build_job(source, audit_columns=["_file"]))
    assert result.code in (1, 2), result
    assert_contains(result.stderr, "_file")
    assert postgres_target.list_tables() == []
