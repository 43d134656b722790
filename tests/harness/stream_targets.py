"""A common interface to the targets that a Kafka topic can be loaded into."""

import json
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from http.client import HTTPException
from typing import Any, NamedTuple

import pyarrow as pa
from botocore.exceptions import BotoCoreError, ClientError

from harness.clickhouse import ClickHouse
from harness.file_formats import read_with_pyarrow
from harness.file_store import FileStore
from harness.jobs import Json
from harness.queries import Row
from harness.server import Server

POLL_INTERVAL = 0.3
# Valid in PostgreSQL and in ClickHouse.
SUMMARY_QUERY = (
    "select _partition, count(*), count(distinct _offset), max(_offset) + 1 from {table} group by _partition"
)


class PartitionSummary(NamedTuple):
    """Describes the rows that a table has from one Kafka partition."""

    partition: int
    row_count: int
    distinct_offset_count: int
    next_offset: int


class StreamTarget(ABC):
    """A table that does not exist reads as empty."""

    connection_name: str
    # The connection's entry in a connections file.
    connection: str | Json
    # Whether one transaction commits the rows and the rejects of all tables.
    is_transactional = False
    # The server that a test may restart, if the target has one.
    server: Server | None = None

    @abstractmethod
    def build_table_keys(self, table: str) -> Json:
        """Returns the job keys that load into `table`."""

    @abstractmethod
    def read_rows(self, table: str, columns: Sequence[str]) -> list[Row]: ...

    @abstractmethod
    def read_rejects(self, table: str) -> list[Json]:
        """Returns the `reason` and the parsed `row` of each reject of `table`."""

    @abstractmethod
    def summarize_partitions(self, table: str) -> list[PartitionSummary]: ...

    @abstractmethod
    def list_staging_objects(self) -> list[str]:
        """Returns the staging tables, or the data files that no manifest lists."""

    def read_rows_and_rejects(self, table: str, columns: Sequence[str]) -> tuple[list[Row], list[Json]]:
        """The rejects include those of every batch whose rows are returned."""
        return self.read_rows(table, columns), self.read_rejects(table)

    def create_lock_probe(self) -> Callable[[], bool]:
        """Returns a function that checks whether a session opened after this call is waiting for a lock."""
        return lambda: False

    def create_polling_thread(
        self, table: str, callback: Callable[[list[PartitionSummary]], None], stop_event: threading.Event
    ) -> threading.Thread:
        """The thread passes summaries of `table` to `callback` until `stop_event` is set. It survives restarts."""

        def poll_table() -> None:
            while not stop_event.wait(POLL_INTERVAL):
                with suppress(ConnectionError, HTTPException, BotoCoreError, ClientError):
                    callback(self.summarize_partitions(table))

        return threading.Thread(target=poll_table, daemon=True)


class ClickHouseTarget(StreamTarget):
    """Creates the database `name`, and uses a separate ledger so that tests are isolated."""

    connection_name = "mart"

    def __init__(self, server: ClickHouse, name: str) -> None:
        self.server = server
        self.database = server.create_database(name)
        self.ledger = self.database.with_name(f"{name}_ledger")
        self.connection = {"url": self.database.url, "ledger_schema": self.ledger.name}

    def build_table_keys(self, table: str) -> Json:
        return {"into": self.database.qualify_table(table)}

    def read_rows(self, table: str, columns: Sequence[str]) -> list[Row]:
        return self._query_table(table, f"SELECT {', '.join(columns)} FROM {table}")

    def read_rejects(self, table: str) -> list[Json]:
        if "rejects" not in self.ledger.list_tables():
            return []
        query = f"SELECT reason, row FROM rejects WHERE target = '{self.database.qualify_table(table)}'"
        return [{"reason": reason, "row": json.loads(row)} for reason, row in self.ledger.fetch_rows(query)]

    def summarize_partitions(self, table: str) -> list[PartitionSummary]:
        return [PartitionSummary(*row) for row in self._query_table(table, SUMMARY_QUERY.format(table=table))]

    def list_staging_objects(self) -> list[str]:
        return [name for name in self.ledger.list_tables() if name not in ("records", "rejects")]

    def _query_table(self, table: str, query: str) -> list[Row]:
        return self.database.fetch_rows(query) if table in self.database.list_tables() else []


class FileTarget(StreamTarget):
    """Each table is a directory of `store`, and is read through its manifest."""

    connection_name = "lake"

    def __init__(self, store: FileStore, server: Server | None = None) -> None:
        self.store = store
        self.server = server
        self.connection = store.url
        # Data files are immutable, so each is parsed once.
        self._parsed_files: dict[str, pa.Table] = {}

    def build_table_keys(self, table: str) -> Json:
        return {"into": _get_directory(table)}

    def list_data_files(self, table: str) -> list[str]:
        return self._read_manifest_paths(_get_directory(table))

    def read_rows(self, table: str, columns: Sequence[str]) -> list[Row]:
        rows: list[Row] = []
        for name in self.list_data_files(table):
            if name not in self._parsed_files:
                content = self.store.get(name)
                self._parsed_files[name] = read_with_pyarrow(name, content) if content else pa.table({})
            data = self._parsed_files[name]
            # A file lacks the columns that were added after it was written.
            values = [
                data[column].to_pylist() if column in data.column_names else [None] * len(data) for column in columns
            ]
            rows += zip(*values, strict=True)
        return rows

    def read_rejects(self, table: str) -> list[Json]:
        # object_store writes a local file as NAME#N and then renames it.
        names = [name for name in self.store.list_names("_tailrace/") if "/rejects/" in name and "#" not in name]
        rejects = [json.loads(line) for name in names for line in self.store.get(name).splitlines()]
        return [reject for reject in rejects if reject["target"] == _get_directory(table)]

    def summarize_partitions(self, table: str) -> list[PartitionSummary]:
        offsets_by_partition = defaultdict(list)
        for partition, offset in self.read_rows(table, ["_partition", "_offset"]):
            offsets_by_partition[partition].append(offset)
        return [
            PartitionSummary(partition, len(offsets), len(set(offsets)), max(offsets) + 1)
            for partition, offsets in offsets_by_partition.items()
        ]

    def list_staging_objects(self) -> list[str]:
        names = self.store.list_names()
        data_files = {name for name in names if "/part-" in name}
        for directory in {name.rpartition("/")[0] for name in data_files}:
            data_files -= set(self._read_manifest_paths(directory))
        return sorted(data_files) + [name for name in names if "/stages/" in name]

    def _read_manifest_paths(self, directory: str) -> list[str]:
        try:
            manifest: Any = json.loads(self.store.get(f"{directory}/_manifest.json"))
        except FileNotFoundError:
            return []
        except ClientError as error:
            if error.response["Error"]["Code"] == "NoSuchKey":
                return []
            raise
        return [f"{directory}/{file['path']}" for file in manifest["files"]]


def _get_directory(table: str) -> str:
    return f"export/{table}"
