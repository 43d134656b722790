"""Loads many small test cases as the tables of one run, to avoid starting a process per case."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pytest

from e2e.files.file_source import FileSource
from harness import Postgres, Tailrace, create_temporary_schema
from harness.assertions import assert_contains
from harness.file_store import LocalFileStore
from harness.jobs import Json


@dataclass(frozen=True)
class File:
    content: str | bytes
    keys: Json = field(default_factory=dict)
    name: str = "data.csv"
    # Column definitions of a target table to create before the load.
    existing_columns: str | None = None
    # Additional files of the same case, keyed by path.
    siblings: Mapping[str, str | bytes] = field(default_factory=dict)
    # The entry's `from`, if it is not `name`.
    glob: str | None = None


def build_file_set(
    contents: Mapping[str, str | bytes], keys: Json | None = None, existing_columns: str | None = None, glob: str = ""
) -> File:
    """Builds a case from `contents`, keyed by path. The default `glob` matches all of the files."""
    (name, content), *siblings = contents.items()
    return File(content, keys or {}, name, existing_columns, dict(siblings), glob)


@dataclass(frozen=True)
class Batch:
    file_source: FileSource
    reports: Mapping[str, Any]

    def assert_loaded(self, case: str) -> FileSource:
        assert self.reports[case]["state"] == "succeeded", self.reports[case]["error"]
        return self.file_source

    def read_rows(self, case: str, columns: str = "*") -> list[Any]:
        return self.assert_loaded(case).fetch_rows(case, columns)

    def assert_failed(self, case: str, *fragments: str) -> None:
        sample_query = f"select t::text from {case} t limit 5"
        assert self.reports[case]["state"] == "failed", (
            f"loaded rows: {self.file_source.target.fetch_column(sample_query)}"
        )
        # Remove the case name from the error, so that it cannot match one of `fragments`.
        error = self.reports[case]["error"]
        assert_contains(
            error.replace(f"{case}/", "").replace(self.file_source.target.qualify_table(case), ""), *fragments
        )


@contextmanager
def load_batch(
    postgres: Postgres, tmp_path_factory: pytest.TempPathFactory, files: Mapping[str, File]
) -> Iterator[Batch]:
    """Loads `files` in one run. Each key is the name of the case's directory and of its target table."""
    directory = tmp_path_factory.mktemp("batch")
    with (
        Tailrace(directory) as tailrace,
        create_temporary_schema(postgres.get_database("dwh"), directory.name, tailrace) as target,
    ):
        file_source = FileSource(tailrace, LocalFileStore(directory / "root"), target)
        # An entry with `where` requires an explicit `mode`.
        file_source.keys = {"mode": "replace"}
        for case, file in files.items():
            for name, content in {file.name: file.content, **file.siblings}.items():
                file_source.put(f"{case}/{name}", content)
            if file.existing_columns:
                target.execute(f"create table {case} ({file.existing_columns})")
        entries = {
            case: (f"{case}/{file.name if file.glob is None else file.glob}", file.keys) for case, file in files.items()
        }
        yield Batch(file_source, file_source.run_each(entries))
