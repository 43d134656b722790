"""Helpers that export the table `orders` to a directory and read the output files."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from harness import Result, Schema, Tailrace
from harness.file_formats import read_with_pyarrow
from harness.file_store import FileStore, LocalFileStore
from harness.jobs import Json, build_job

OUTPUT_DIRECTORY = "export/orders"
MANIFEST = f"{OUTPUT_DIRECTORY}/_manifest.json"
_EXTENSIONS = {".parquet", ".csv", ".jsonl", ".gz", ".zst"}


class FileSink:
    """`keys` are added to every table entry. Keyword arguments of a call override them."""

    def __init__(self, tailrace: Tailrace, file_store: FileStore, source: Schema) -> None:
        self.tailrace = tailrace
        self.file_store = file_store
        self.source = source
        self.keys: Json = {"into": OUTPUT_DIRECTORY}
        tailrace.connections["dwh"] = file_store.url

    def replace_rows(self, ids: range) -> list[int]:
        self.source.execute(f"""
            create table if not exists orders (id bigint primary key, note text);
            delete from orders;
            insert into orders select n, 'заказ ' || n from generate_series({ids.start}, {ids.stop - 1}) n;
            analyze orders
        """)
        return list(ids)

    def build_job(self, **keys: Any) -> Json:
        return build_job(self.source, **self.keys | keys)

    def run_job(self, *arguments: str, env: Mapping[str, str] | None = None, **keys: Any) -> Result:
        return self.tailrace.run(self.build_job(**keys), *arguments, env=env)

    def load_table(self, *arguments: str, **keys: Any) -> Any:
        return self.run_job(*arguments, **keys).expect().table

    def run_command(self, command: str, **keys: Any) -> Result:
        return self.tailrace.call(command, self.tailrace.write_job_file(self.build_job(**keys)), "--json")

    def read_manifest(self) -> Any:
        return json.loads(self.file_store.get(MANIFEST))

    def list_manifest_files(self) -> list[str]:
        return sorted(f"{OUTPUT_DIRECTORY}/{file['path']}" for file in self.read_manifest()["files"])

    def list_glob_matches(self) -> list[str]:
        """Lists the data files that a glob such as `**/*.parquet` matches, including hidden directories."""
        names = self.file_store.list_names()
        return [name for name in names if Path(name).suffix in _EXTENSIONS and "/rejects/" not in name]

    def read_table(self, types: Mapping[str, pa.DataType] | None = None) -> pa.Table:
        """Reads the files listed in the manifest, sorted by `id`."""
        parts = [read_with_pyarrow(name, self.file_store.get(name), types) for name in self.list_manifest_files()]
        return pa.concat_tables(parts, promote_options="default").sort_by("id")

    def read_ids(self) -> list[int]:
        return self.read_table()["id"].to_pylist()

    def query_output(self, select: str) -> pa.Table:
        """Runs `select` in DuckDB on a local copy of the output. `FILES` is replaced with a glob of the data files."""
        settings = {"autoinstall_known_extensions": False, "threads": 1}
        with tempfile.TemporaryDirectory() as temporary_directory, duckdb.connect(config=settings) as database:
            local_copy = LocalFileStore(Path(temporary_directory))
            for name, content in self.file_store.read_all(OUTPUT_DIRECTORY).items():
                local_copy.put(name, content)
            database.execute("set timezone = 'UTC'")
            return pa.table(database.sql(select.replace("FILES", f"'{temporary_directory}/{OUTPUT_DIRECTORY}/part-*'")))

    def assert_rows(self, ids: list[int]) -> None:
        """Asserts that the manifest and a glob both yield `ids`, and checks the manifest's counts and sizes."""
        assert self.read_ids() == ids
        assert self.list_glob_matches() == self.list_manifest_files()
        manifest = self.read_manifest()
        assert manifest["rows"] == sum(file["rows"] for file in manifest["files"]) == len(ids)
        for file in manifest["files"]:
            assert file["bytes"] == len(self.file_store.get(f"{OUTPUT_DIRECTORY}/{file['path']}"))
