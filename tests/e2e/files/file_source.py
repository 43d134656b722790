"""Helpers that load files from a directory into the table `orders`."""

from collections.abc import Iterable, Mapping
from typing import Any

from harness import Result, Schema, Tailrace
from harness.assertions import assert_table_failed
from harness.catalog import get_column_types
from harness.file_formats import encode_parquet
from harness.file_store import FileStore
from harness.jobs import Json


def build_csv(ids: Iterable[int], note: str = "заказ") -> str:
    return "id,note\n" + "".join(f"{n},{note} {n}\n" for n in ids)


def build_jsonl(ids: Iterable[int], note: str = "заказ") -> str:
    return "".join(f'{{"id": {n}, "note": "{note} {n}"}}\n' for n in ids)


def build_rows(ids: Iterable[int], note: str = "заказ") -> list[tuple[int, str]]:
    return [(n, f"{note} {n}") for n in ids]


def build_parquet(ids: Iterable[int], note: str = "заказ", **options: Any) -> bytes:
    return encode_parquet({"id": list(ids), "note": [text for _, text in build_rows(ids, note)]}, **options)


WRITERS = {"csv": build_csv, "jsonl": build_jsonl, "parquet": build_parquet}


class FileSource:
    """`keys` are added to every table entry. Keyword arguments of a call override them."""

    def __init__(self, tailrace: Tailrace, file_store: FileStore, target: Schema) -> None:
        self.tailrace = tailrace
        self.file_store = file_store
        self.target = target
        self.put = file_store.put
        self.keys: Json = {}
        tailrace.connections["source"] = file_store.url

    def build_entry(self, path: str, table: str = "orders", **keys: Any) -> Json:
        return {"from": path, "into": self.target.qualify_table(table), **self.keys, **keys}

    def build_job(self, path: str, **keys: Any) -> Json:
        return {"tables": [self.build_entry(path, **keys)]}

    def run(self, path: str, *arguments: str, env: Mapping[str, str] | None = None, **keys: Any) -> Result:
        return self.tailrace.run(self.build_job(path, **keys), *arguments, env=env)

    def run_each(self, entries: Mapping[str, tuple[str, Json]]) -> dict[str, Any]:
        """Loads `entries` (table name to path and keys) in one run. Returns the reports by table name."""
        tables = [self.build_entry(path, table, **keys) for table, (path, keys) in entries.items()]
        reports = {report["into"]: report for report in self.tailrace.run({"tables": tables}).report["tables"]}
        return {table: reports[self.target.qualify_table(table)] for table in entries}

    def call(self, command: str, path: str, *arguments: str, **keys: Any) -> Result:
        return self.tailrace.call(
            command, self.tailrace.write_job_file(self.build_job(path, **keys)), "--json", *arguments
        )

    def load(self, path: str, *arguments: str, **keys: Any) -> Any:
        return self.run(path, *arguments, **keys).expect().table

    def load_expecting_error(self, path: str, *fragments: str, **keys: Any) -> None:
        """Asserts that the load fails with an error containing `fragments`, and leaves `orders` unchanged."""
        before = self.target.has_table("orders") and self.target.compute_checksum("orders")
        assert_table_failed(self.run(path, **keys), *fragments)
        assert (self.target.has_table("orders") and self.target.compute_checksum("orders")) == before

    def fetch_rows(self, table: str = "orders", columns: str = "*") -> list[Any]:
        return self.target.fetch_rows(f"select {columns} from {table} order by 1")

    def fetch_ids(self, table: str = "orders") -> list[int]:
        return self.target.fetch_column(f"select id from {table} order by id")

    def fetch_text_values(self, column: str, table: str = "orders") -> list[str | None]:
        """Returns the values of `column` as text in the UTC time zone, ordered by `id`."""
        with self.target.connect() as connection:
            connection.execute("set timezone = 'UTC'")
            return [text for (text,) in connection.execute(f'select "{column}"::text from {table} order by id')]

    def get_column_types(self, table: str = "orders") -> dict[str, str]:
        return get_column_types(self.target, table)
