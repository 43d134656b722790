"""Measures the latency from producing an event until it is visible in the target."""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

import psycopg

from bench.kafka.aggregates import Aggregate
from bench.kafka.producer import RAW
from bench.kafka.tables import Tables
from harness.queries import Row

_SENT_AT = "extract(epoch from _timestamp)::float8"


class VisibilityMonitor:
    """Polls the tables of `sampled_aggregates`, which must be small so that frequent reads do not slow the load.

    `poll_all_tables` measures the staleness of the other tables.
    """

    def __init__(self, tables: Tables, sampled_aggregates: Sequence[Aggregate]) -> None:
        self.staleness: list[float] = []
        self._tables = tables
        self._sampled_aggregates = sampled_aggregates
        self._connection = self._connect()
        # By table and partition: the highest offset at each poll, and the time at which that poll ended.
        self._observations: dict[tuple[str, int], list[tuple[int, float]]] = defaultdict(list)

    def poll_sampled_tables(self) -> None:
        rows = _fetch_partition_maximums(
            self._connection, [aggregate.table for aggregate in self._sampled_aggregates], "_offset"
        )
        now = time.time()
        for table, partition, offset in rows:
            self._observations[table, partition].append((offset, now))

    def poll_all_tables(self) -> None:
        """Records the age of the newest row in the table partition that lags most."""
        with self._connect() as connection:
            snapshot_at = time.time()
            rows = _fetch_partition_maximums(connection, list(self._tables.columns), "_timestamp")
        self.staleness.append(snapshot_at - min(sent_at for _, _, sent_at in rows).timestamp())

    def compute_latencies(self, since: float) -> list[float]:
        """Returns the sorted latencies, in seconds, of sampled events sent at or after `since`.

        The raw table must be fully loaded.
        """
        self.poll_sampled_tables()
        tables = {aggregate.name: aggregate.table for aggregate in self._sampled_aggregates}
        query = f"select aggregate, _partition, _offset, {_SENT_AT} from {RAW} where aggregate = any(%s)"
        latencies = []
        for name, partition, offset, sent_at in self._connection.execute(query, [list(tables)]):
            observations = self._observations[tables[name], partition]
            if sent_at >= since:
                latencies.append(observations[bisect_left(observations, (offset, 0))][1] - sent_at)
        return sorted(latencies)

    def close(self) -> None:
        self._connection.close()

    def _connect(self) -> psycopg.Connection[Row]:
        connection = self._tables.schema.connect()
        if self._tables.schema.is_greenplum:
            connection.execute("set optimizer = off")
        return connection


def _fetch_partition_maximums(connection: psycopg.Connection[Row], tables: Sequence[str], column: str) -> list[Row]:
    selects = (f"select '{table}'::text, _partition, max({column}) from {table} group by 2" for table in tables)
    return connection.execute(" union all ".join(selects)).fetchall()
