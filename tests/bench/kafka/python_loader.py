"""A baseline loader: one confluent-kafka consumer, a COPY for each table, and offsets in the same transaction."""

import gc
import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path
from typing import Any

import orjson  # type: ignore[import-not-found]
import psycopg
from confluent_kafka import Consumer, KafkaException, TopicPartition

# About 32 MiB, as in Tailrace.
BATCH_SIZE = 65_536

Rows = dict[str, list[list[Any]]]


class Loader:
    def __init__(self, job: dict[str, Any], database: psycopg.Connection[Any]) -> None:
        self._job = job
        self._database = database
        self._offsets_table = f"{job['name']}.offsets"
        self._routes = {entry["from"]: (entry["into"], _group_fields(entry["columns"])) for entry in job["tables"]}
        database.execute(f"create table if not exists {self._offsets_table} (part int, next_offset bigint)")
        self._offsets: dict[int, int] = dict(database.execute(f"table {self._offsets_table}").fetchall())

    def load(self, consumer: Consumer, end_offsets: list[int]) -> None:
        for batch in self._consume_batches(consumer, end_offsets):
            with self._database.transaction(), self._database.cursor() as cursor:
                for table, rows in batch.items():
                    with cursor.copy(f"copy {table} from stdin") as copy:
                        for row in rows:
                            copy.write_row(row)
                offsets = ", ".join(map(str, self._offsets.items()))
                cursor.execute(f"delete from {self._offsets_table}; insert into {self._offsets_table} values {offsets}")
        for table in [self._job["raw"], *(table for table, _ in self._routes.values())]:
            self._database.execute(f"analyze {table}")

    def _consume_batches(self, consumer: Consumer, end_offsets: list[int]) -> Iterator[Rows]:
        start_offsets = [self._offsets.get(partition, 0) for partition in range(len(end_offsets))]
        consumer.assign([TopicPartition(self._job["topic"], *location) for location in enumerate(start_offsets)])
        remaining = sum(end_offsets) - sum(start_offsets)
        while remaining:
            messages = consumer.consume(min(BATCH_SIZE, remaining), timeout=5)
            remaining -= len(messages)
            if messages:
                yield self._decode_messages(messages)

    def _decode_messages(self, messages: list[Any]) -> Rows:
        batch: Rows = defaultdict(list)
        raw, routes, offsets = batch[self._job["raw"]], self._routes, self._offsets
        topic, route_by, payload_field = self._job["topic"], self._job["route_by"], self._job["payload"]
        for message in messages:
            if message.error():
                raise KafkaException(message.error())
            partition, offset, value = message.partition(), message.offset(), message.value()
            timestamp = datetime.fromtimestamp(message.timestamp()[1] / 1000, UTC)
            position = (topic, partition, offset, timestamp, message.key().decode())
            event = orjson.loads(value)
            raw.append([event[route_by], value.decode(), *position])
            if route := routes.get(event[route_by]):
                table, groups = route
                payload = event[payload_field]
                row: list[Any] = []
                for parent, names in groups:
                    row += map(((payload.get(parent) or {}) if parent else payload).get, names)
                row += position
                batch[table].append(row)
            offsets[partition] = offset + 1
        return batch


def _group_fields(paths: list[str]) -> list[tuple[str, list[str]]]:
    """Groups consecutive field paths by their parent object."""
    groups = groupby((path.rpartition(".") for path in paths), key=lambda parts: parts[0])
    return [(parent, [name for _, _, name in group]) for parent, group in groups]


def main() -> None:
    task = json.loads(Path(sys.argv[1]).read_text())
    # Rows have no reference cycles, and the garbage collector would traverse each batch many times.
    gc.disable()
    settings = {"group.id": "unused", "enable.auto.commit": False, "isolation.level": "read_committed"}
    # By default a consumer whose queue was full waits a second before it fetches again.
    consumer = Consumer({"bootstrap.servers": task["brokers"], "fetch.queue.backoff.ms": 10, **settings})
    with psycopg.connect(task["url"], autocommit=True) as database:
        Loader(task["job"], database).load(consumer, task["ends"])
    consumer.close()


if __name__ == "__main__":
    main()
