"""A workload that continuously produces to a topic, and verifies the tables that are loaded from it.

Entries are appended, accounts are merged and deleted, and every message goes to the raw table. A few entries have an
invalid amount, and must be rejected. Verification consumes the topic, so it does not depend on the producer's state.
"""

import json
import random
import threading
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from confluent_kafka import Consumer, TopicPartition

from faults.bank import InconsistentTargetError
from faults.kafka.model import Event, check_appended_rows, check_merged_rows
from harness import Kafka, wait_until
from harness.queries import Row
from harness.stream_targets import PartitionSummary, StreamTarget

_ACCOUNT_COUNT = 120
_INVALID_ENTRY_INTERVAL = 211
_INVALID_AMOUNT = "invalid"
_COLUMNS = ("_partition", "_offset", "id", "amount")

# Each partition's next offset.
Offsets = Mapping[int, int]


@dataclass(frozen=True)
class StreamConfiguration:
    follow: bool = False
    load_path: str = "copy"
    # A merge locks its table, which serializes concurrent runs. Only a transactional target can merge.
    has_merge_table: bool = True
    partition_count: int = 4

    def __str__(self) -> str:
        return f"{'follow' if self.follow else 'bounded'}-{self.load_path}{'' if self.has_merge_table else '-append'}"


class StreamWorkload:
    """Inside `with`, one thread produces to a new topic, and another polls the raw table for gaps and duplicates."""

    def __init__(self, kafka: Kafka, target: StreamTarget, configuration: StreamConfiguration) -> None:
        self.kafka = kafka
        self.target = target
        self.configuration = configuration
        self.name = f"stream_{uuid.uuid4().hex[:8]}"
        self._raw_table = f"{self.name}_raw"
        self._entries_table = f"{self.name}_entries"
        self._accounts_table = f"{self.name}_accounts"
        self._events: dict[int, list[Event]] = {partition: [] for partition in range(configuration.partition_count)}
        self._random = random.Random(0)
        self._produced_count = 0
        self._producer_lock = threading.RLock()
        self._stop_event = threading.Event()
        self._violations: list[str] = []
        self._threads = [
            threading.Thread(target=self._produce_continuously, daemon=True),
            target.create_polling_thread(self._raw_table, self._record_violations, self._stop_event),
        ]

    @property
    def job(self) -> dict[str, Any]:
        load_path = {"load_path": self.configuration.load_path} if self.target.is_transactional else {}
        entries = {"from": "Entry", **self.target.build_table_keys(self._entries_table)}
        accounts = {"from": "Account", **self.target.build_table_keys(self._accounts_table)}
        merge_keys = {"mode": "merge", "key": "id", "delete_when": {"is_delete": True}}
        return {
            "name": self.name,
            "source": "bus",
            "target": self.target.connection_name,
            "topic": self.name,
            "route_by": "aggregate",
            "commit_interval": "200ms",
            "raw": self.target.build_table_keys(self._raw_table) | load_path,
            "defaults": {"columns": {"id": "integer", "amount": "bigint"}, **load_path},
            "tables": [entries, accounts | merge_keys] if self.configuration.has_merge_table else [entries],
        }

    def send_messages(self, message_count: int = 1000) -> Offsets:
        """Returns end offsets that include these messages."""
        with self._producer_lock:
            self._produce_messages(message_count)
            wait_until(lambda: not self._producer.flush(1), "the broker to acknowledge the messages", 60)
        return self._topic.get_end_offsets()

    def has_reached(self, offsets: Offsets) -> bool:
        """Whether every table has a row at or past the last of `offsets`. The producer thread supplies such rows."""
        tables = [self._raw_table, self._entries_table, *[self._accounts_table] * self.configuration.has_merge_table]
        for table in tables:
            loaded = {summary.partition: summary.next_offset for summary in self.target.summarize_partitions(table)}
            if any(loaded.get(partition, 0) < offset for partition, offset in offsets.items()):
                return False
        return True

    def verify_target(self, min_offsets: Offsets | None = None) -> int:
        """Checks every row of every table, including that none below `min_offsets` is missing. Returns their hash."""
        if not all(thread.is_alive() for thread in self._threads):
            raise RuntimeError("the producer thread or the polling thread has exited")
        min_offsets = min_offsets or {}
        raw_rows = [
            _parse_row(*row) for row in self.target.read_rows(self._raw_table, ["_partition", "_offset", "value"])
        ]
        checks = [
            (self._raw_table, raw_rows, check_appended_rows, None),
            (self._entries_table, self._read_entries(min_offsets), check_appended_rows, "Entry"),
        ]
        if self.configuration.has_merge_table:
            account_rows = self.target.read_rows(self._accounts_table, _COLUMNS)
            checks.append((self._accounts_table, account_rows, check_merged_rows, "Account"))
        self._consume_new_events()
        for partition, events in self._events.items():
            for table, rows, check_rows, aggregate in checks:
                check_rows(
                    f"partition {partition} of {table}",
                    [row[1:] for row in rows if row[0] == partition],
                    [event for event in events if aggregate in (None, event.aggregate)],
                    min_offsets.get(partition, 0),
                )
        if self._violations:
            raise InconsistentTargetError(f"a concurrent query found that {self._violations[0]}")
        return hash(tuple(frozenset(rows) for _, rows, _, _ in checks))

    def _read_entries(self, min_offsets: Offsets) -> list[Row]:
        """Returns the rows and the rejects of the entries table."""
        rows, rejects = self.target.read_rows_and_rejects(self._entries_table, _COLUMNS)
        messages = [reject["row"] for reject in rejects]
        rejected_rows = [_parse_row(message["partition"], message["offset"], message["value"]) for message in messages]
        if self.target.is_transactional:
            return rows + rejected_rows
        # Rejects are written before the commit, so they include those of attempts that have not committed.
        committed_offsets = dict.fromkeys(self._events, 0) | dict(min_offsets)
        for partition, offset, *_ in rows:
            committed_offsets[partition] = max(committed_offsets[partition], offset + 1)
        return rows + [row for row in set(rejected_rows) if row[1] < committed_offsets[row[0]]]

    def _consume_new_events(self) -> None:
        end_offsets = self._topic.get_end_offsets()

        def consume_batch() -> bool:
            for message in self._consumer.consume(10_000, 0.02):
                partition = message.partition()
                offset = message.offset()
                value = message.value()
                if not message.error() and partition is not None and offset is not None and value:
                    self._events[partition].append(_parse_event(offset, value))
            return all(len(self._events[partition]) >= offset for partition, offset in end_offsets.items())

        wait_until(consume_batch, f"the consumer to reach the offsets {end_offsets}", 60, interval=0)

    def _produce_messages(self, message_count: int) -> None:
        with self._producer_lock:
            for index in range(self._produced_count, self._produced_count + message_count):
                aggregate = self._random.choice(["Entry", "Entry", "Account", "Account", "Unlisted"])
                key = self._random.randrange(_ACCOUNT_COUNT) if aggregate == "Account" else index
                is_invalid = aggregate == "Entry" and index % _INVALID_ENTRY_INTERVAL == 0
                amount = _INVALID_AMOUNT if is_invalid else index * 7
                is_delete = aggregate == "Account" and self._random.random() < 0.1
                value = json.dumps({"aggregate": aggregate, "id": key, "amount": amount, "is_delete": is_delete})
                partition = key % self.configuration.partition_count
                self._producer.produce(self.name, value.encode(), str(key).encode(), partition)
            self._produced_count += message_count

    def _produce_continuously(self) -> None:
        while not self._stop_event.wait(0.05):
            self._produce_messages(10)

    def _record_violations(self, summaries: list[PartitionSummary]) -> None:
        for summary in summaries:
            if not summary.row_count == summary.distinct_offset_count == summary.next_offset:
                self._violations.append(f"{self._raw_table} has gaps or duplicate offsets: {summary}")

    def __enter__(self) -> StreamWorkload:
        self._topic = self.kafka.create_topic(self.name, self.configuration.partition_count)
        self._producer = self._topic.create_producer()
        consumer_settings = {
            "group.id": "verification",
            "enable.auto.commit": False,
            "auto.offset.reset": "error",
            "fetch.wait.max.ms": 20,
            "fetch.error.backoff.ms": 20,
            "topic.metadata.refresh.interval.ms": 1000,
        }
        self._consumer = Consumer({**self.kafka.client_settings, **consumer_settings})
        self._consumer.assign([TopicPartition(self.name, partition, 0) for partition in self._events])
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        for thread in self._threads:
            # After a failure, the polling thread may be blocked on a lock that only fixture teardown releases.
            thread.join(5)
        self._consumer.close()
        self._producer.purge()
        # The broker is shared, and a test may fail while it is stopped.
        if not self.kafka.process.is_running:
            self.kafka.start()
        self._topic.delete()


OpenStream = Callable[[StreamConfiguration], StreamWorkload]


def _parse_event(offset: int, value: str | bytes) -> Event:
    message = json.loads(value)
    amount = None if message["amount"] == _INVALID_AMOUNT else message["amount"]
    return Event(offset, message["aggregate"], message["id"], amount, message["is_delete"])


def _parse_row(partition: int, offset: int, value: str) -> Row:
    return partition, *_parse_event(offset, value).row
