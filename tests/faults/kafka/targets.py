"""The `StreamTarget` for Greenplum and PostgreSQL."""

import json
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

import psycopg

from faults.bank import list_staging_tables
from faults.periodic_thread import create_periodic_thread
from harness import Schema
from harness.jobs import Json
from harness.queries import Row
from harness.stream_targets import POLL_INTERVAL, SUMMARY_QUERY, PartitionSummary, StreamTarget


class WarehouseTarget(StreamTarget):
    connection_name = "dwh"
    is_transactional = True

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.connection = schema.url

    def build_table_keys(self, table: str) -> Json:
        return {"into": self.schema.qualify_table(table)}

    def read_rows(self, table: str, columns: Sequence[str]) -> list[Row]:
        return self._query_table(table, f"select {', '.join(columns)} from {table}")

    def read_rejects(self, table: str) -> list[Json]:
        return self.read_rows_and_rejects(table, ["_offset"])[1]

    def read_rows_and_rejects(self, table: str, columns: Sequence[str]) -> tuple[list[Row], list[Json]]:
        """Reads both in one statement, so that they come from the same snapshot."""
        query = f"""
            select null::text, null::text, {", ".join(columns)} from {table}
            union all
            select reason, "row"::text{", null" * len(columns)} from tailrace.rejects
            where target = '{self.schema.qualify_table(table)}'
        """
        results = self._query_table(table, query)
        rows = [result[2:] for result in results if result[1] is None]
        rejects = [{"reason": reason, "row": json.loads(row)} for reason, row, *_ in results if row is not None]
        return rows, rejects

    def summarize_partitions(self, table: str) -> list[PartitionSummary]:
        return [PartitionSummary(*row) for row in self._query_table(table, SUMMARY_QUERY.format(table=table))]

    def list_staging_objects(self) -> list[str]:
        return list_staging_tables(self.schema)

    def create_lock_probe(self) -> Callable[[], bool]:
        waiters = "pg_locks join pg_stat_activity on sess_id = mppsessionid where not granted"
        new_waiters = f"{waiters} and backend_start > '{self.schema.fetch_value('select now()')}'"
        return lambda: self.schema.count_rows(new_waiters) > 0

    def create_polling_thread(
        self, table: str, callback: Callable[[list[PartitionSummary]], None], stop_event: threading.Event
    ) -> threading.Thread:
        def poll_table(connection: psycopg.Connection[Row]) -> None:
            with suppress(psycopg.errors.UndefinedTable):
                rows = connection.execute(SUMMARY_QUERY.format(table=table), prepare=False)
                callback([PartitionSummary(*row) for row in rows])

        return create_periodic_thread(self.schema, poll_table, POLL_INTERVAL, stop_event)

    def _query_table(self, table: str, query: str) -> list[Row]:
        return self.schema.fetch_rows(query) if self.schema.has_table(table) else []
