"""Writes events to a new topic, and tracks the expected checksum of each table."""

import hashlib
import random
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate

from bench.benchmark_case import expect_equal
from bench.kafka.aggregates import Aggregate
from harness import Checksum, Kafka, Topic

PARTITIONS = 8
RAW = "raw_events"

_PRODUCER_SETTINGS = {"linger.ms": 20, "queue.buffering.max.messages": 200_000}


class EventProducer:
    """Aggregate n gets a fraction of the events proportional to 1/n. All events of one key go to one partition."""

    def __init__(self, kafka: Kafka, name: str, aggregates: Sequence[Aggregate]) -> None:
        # The broker keeps its topics between benchmarks.
        if name in kafka.admin.list_topics(timeout=60).topics:
            Topic(kafka.admin, kafka.client_settings, name).delete()
        self.topic = kafka.create_topic(name, PARTITIONS)
        self.aggregates = aggregates
        self.end_offsets = [0] * PARTITIONS
        self.bytes = 0
        self._producer = self.topic.create_producer(_PRODUCER_SETTINGS)
        self._generators = [
            (aggregate, aggregate.name.encode(), aggregate.generate_events()) for aggregate in aggregates
        ]
        self._weights = list(accumulate(1 / rank for rank in range(1, len(aggregates) + 1)))
        self._rng = random.Random(0)
        self._row_counts: Counter[str] = Counter()
        self._digests: Counter[str] = Counter()
        self._merged_digests: dict[str, dict[int, int]] = defaultdict(dict)

    @property
    def count(self) -> int:
        return sum(self.end_offsets)

    def send(self, count: int) -> None:
        topic = self.topic.name.encode()
        for aggregate, name, events in self._rng.choices(self._generators, cum_weights=self._weights, k=count):
            key, message, row = next(events)
            partition, now = key % PARTITIONS, time.time_ns() // 10**6
            self._produce(message, b"%d" % key, partition, now)
            position = b"%s|%d|%d|%d|%d" % (topic, partition, self.end_offsets[partition], now, key)
            self.end_offsets[partition] += 1
            self.bytes += len(message)
            self._add_row(RAW, _compute_digest(position, name, message))
            if row is None:
                self._merged_digests[aggregate.table].pop(key, None)
            elif aggregate.merged:
                self._merged_digests[aggregate.table][key] = _compute_digest(position, row)
            else:
                self._add_row(aggregate.table, _compute_digest(position, row))

    def flush(self) -> dict[str, Checksum]:
        """Waits until the broker has acknowledged all events, and returns the expected checksum of each table."""
        self._producer.flush(120)
        expect_equal("the topic's end offsets", self.topic.get_end_offsets(), dict(enumerate(self.end_offsets)))
        tables = [RAW, *(aggregate.table for aggregate in self.aggregates)]
        appended = {table: Checksum(self._row_counts[table], self._digests[table]) for table in tables}
        return appended | {
            table: Checksum(len(rows), sum(rows.values())) for table, rows in self._merged_digests.items()
        }

    def _add_row(self, table: str, digest: int) -> None:
        self._row_counts[table] += 1
        self._digests[table] += digest

    def _produce(self, message: bytes, key: bytes, partition: int, timestamp: int) -> None:
        while True:
            try:
                return self._producer.produce(self.topic.name, message, key, partition, timestamp=timestamp)
            except BufferError:
                self._producer.poll(0.05)


def build_checksum_query(table: str, columns: Sequence[str]) -> str:
    """Returns a query whose result, in a UTC session, is comparable to the checksums from `EventProducer.flush`.

    `columns` lists the table's columns, excluding the message position columns.
    """
    position = ["_topic", "_partition", "_offset", "(extract(epoch from _timestamp) * 1000)::bigint", "_key"]
    text = ", '|', ".join([*position, *columns])
    return f"select count(*), coalesce(sum(('x' || left(md5(concat({text})), 14))::bit(56)::bigint), 0) from {table}"


def _compute_digest(*parts: bytes) -> int:
    return int.from_bytes(hashlib.md5(b"|".join(parts)).digest()[:7], "big")
