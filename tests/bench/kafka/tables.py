"""The target tables of one Kafka load: the job, the DDL and the row checks."""

import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from bench.benchmark_case import expect_equal
from bench.kafka.aggregates import Aggregate
from bench.kafka.producer import RAW, build_checksum_query
from bench.locations import DatabaseLocation
from bench.table import build_digest_query, connect_for_check
from harness import Checksum

_POSITION = {
    "_topic": "text",
    "_partition": "integer",
    "_offset": "bigint",
    "_timestamp": "timestamptz",
    "_key": "text",
}
# `numeric` is hashed as text, because `hash_numeric` ignores the sign and the scale.
_HASH_EXPRESSIONS = {
    "bigint": "hashint8({})",
    "integer": "hashint4({})",
    "boolean": "hashint4({}::integer)",
    "date": "hashint4({} - date '2000-01-01')",
    "timestamptz": "hashfloat8(date_part('epoch', {}))",
}
_RAW_LAYOUT = "with (appendonly=true, orientation=row, compresstype=zstd, compresslevel=1) distributed randomly"
_MERGE = {"mode": "merge", "key": "id", "delete_when": {"operation": "DELETE"}}


class Tables:
    """Uses a new schema, because the ledger keeps the state of a dropped table."""

    def __init__(self, target: DatabaseLocation, topic_name: str, aggregates: Sequence[Aggregate]) -> None:
        self.schema = target.database.create_schema(f"events_{uuid.uuid4().hex[:8]}")
        self.columns = {RAW: {"aggregate": "text", "value": "text"}} | {
            aggregate.table: {path.replace(".", "_"): column_type for path, column_type in aggregate.columns.items()}
            for aggregate in aggregates
        }
        self.job: dict[str, Any] = {
            "name": self.schema.schema,
            "source": "bus",
            "topic": topic_name,
            "target": target.name,
            "route_by": "aggregateName",
            "payload": "value",
            "raw": self.schema.qualify_table(RAW),
            "tables": [
                {
                    "from": aggregate.name,
                    "into": self.schema.qualify_table(aggregate.table),
                    "columns": aggregate.columns,
                }
                | (_MERGE if aggregate.merged else {})
                for aggregate in aggregates
            ],
        }

    def create(self) -> None:
        """Creates the tables as Tailrace would, so that all tools write to the same layout."""
        with self.schema.connect() as connection:
            for table, columns in self.columns.items():
                definitions = ", ".join(f"{name} {column_type}" for name, column_type in (columns | _POSITION).items())
                layout = _RAW_LAYOUT if table == RAW else "distributed randomly"
                connection.execute(f"create table {table} ({definitions}) {layout if self.schema.is_greenplum else ''}")

    def check(self, expected: Mapping[str, Checksum]) -> None:
        """Compares a checksum of all values in each table with `expected`."""
        with connect_for_check(self.schema) as connection:
            for table, columns in self.columns.items():
                [(rows, digest)] = connection.execute(build_checksum_query(table, list(columns))).fetchall()
                expect_equal(self.schema.qualify_table(table), Checksum(rows, int(digest)), expected[table])

    def compute_digests(self) -> dict[str, list[int]]:
        """Returns each table's row count and a hash of all its values, at a fraction of the cost of `check`."""
        digests = {}
        with connect_for_check(self.schema) as connection:
            for table, columns in self.columns.items():
                [(rows, digest)] = connection.execute(build_digest_query(table, columns | _POSITION, _HASH_EXPRESSIONS))
                digests[table] = [rows, int(digest)]
        return digests

    def check_analyzed(self, expected: Mapping[str, Checksum]) -> None:
        analyzed = self.schema.fetch_column("select tablename::text from pg_stats where schemaname = current_schema")
        non_empty = {table for table in self.columns if expected[table].row_count}
        expect_equal("tables without statistics", sorted(non_empty - set(analyzed)), [])

    def drop(self) -> None:
        with self.schema.connect() as connection:
            # One transaction per table, because a single transaction would exhaust the lock table.
            for table in self.columns:
                connection.execute(f"drop table {table}")
            # Dead catalog rows would make each case slower than the previous one.
            for catalog_table in ("pg_class", "pg_attribute", "pg_type", "pg_depend", "pg_statistic"):
                connection.execute(f"vacuum {catalog_table}")
