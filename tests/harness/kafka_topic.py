"""Produces to and administers one Kafka topic."""

import json
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec  # type: ignore[attr-defined]
from confluent_kafka.cimpl import NewPartitions, NewTopic

from harness.waiting import wait_until

_TIMEOUT = 60


@dataclass(frozen=True)
class Message:
    """Bytes and text are sent as they are, None as a tombstone, and any other `value` as JSON.

    `timestamp` is in milliseconds. Without `partition`, the key's hash decides.
    """

    value: Any
    key: str | bytes | None = None
    partition: int | None = None
    timestamp: int | None = None
    headers: Mapping[str, str | bytes | None] | None = None


class Topic:
    def __init__(self, admin: AdminClient, client_settings: Mapping[str, Any], name: str) -> None:
        self.name = name
        self._admin = admin
        self._client_settings = client_settings

    def create(self, partitions: int = 1, config: Mapping[str, str] | None = None) -> None:
        topic = NewTopic(self.name, partitions, 1, config=dict(config or {}))
        self._admin.create_topics([topic])[self.name].result(_TIMEOUT)
        self._wait_for_partitions(partitions)

    def delete(self) -> None:
        self._admin.delete_topics([self.name])[self.name].result(_TIMEOUT)
        wait_until(lambda: not self.list_partitions(), f"topic {self.name} to be deleted", interval=0.01)

    def set_partition_count(self, partitions: int) -> None:
        self._admin.create_partitions([NewPartitions(self.name, partitions)])[self.name].result(_TIMEOUT)
        self._wait_for_partitions(partitions)

    def _wait_for_partitions(self, count: int) -> None:
        def are_partitions_ready() -> bool:
            try:
                return len(self.get_end_offsets()) == count
            except KafkaException:
                return False

        wait_until(are_partitions_ready, f"{self.name} to have {count} partitions", interval=0.01)

    def list_partitions(self) -> list[int]:
        return sorted(self._admin.list_topics(self.name, timeout=_TIMEOUT).topics[self.name].partitions)

    def create_producer(self, settings: Mapping[str, Any] | None = None) -> Producer:
        """Returns a producer that is idempotent by default, so it preserves order across a broker restart."""
        defaults = {"enable.idempotence": True, "message.max.bytes": 16 << 20, "sticky.partitioning.linger.ms": 0}
        producer = Producer({**self._client_settings, **defaults, **(settings or {})})
        # Otherwise the first message can wait up to a second for a metadata refresh.
        producer.list_topics(self.name, timeout=_TIMEOUT)
        return producer

    def produce(self, messages: Iterable[Any], *, codec: str = "none", producer: Producer | None = None) -> None:
        """Sends each `Message` or plain value, and returns when the broker has acknowledged all of them."""
        if producer is None:
            # Obtaining a producer id would take half a second. One in-flight request preserves the order.
            producer = self.create_producer(
                {"compression.type": codec, "enable.idempotence": False, "max.in.flight": 1}
            )
        errors = []

        def record_delivery_error(error: object, _: object) -> None:
            if error:
                errors.append(error)

        for item in messages:
            fields = _build_produce_arguments(item if isinstance(item, Message) else Message(item))
            while True:
                try:
                    producer.produce(self.name, on_delivery=record_delivery_error, **fields)
                    break
                except BufferError:
                    producer.poll(0.05)
        if producer.flush(_TIMEOUT) or errors:
            raise RuntimeError(f"failed to deliver messages to topic {self.name}: {errors[:1]}")

    @contextmanager
    def transaction(self, *, abort: bool = False) -> Iterator[Producer]:
        """Yields a `producer` for `produce`. The broker writes the markers shortly after the block exits."""
        producer = self.create_producer({"transactional.id": uuid.uuid4().hex})
        producer.init_transactions(_TIMEOUT)
        producer.begin_transaction()
        yield producer
        (producer.abort_transaction if abort else producer.commit_transaction)(_TIMEOUT)

    def get_start_offsets(self) -> dict[int, int]:
        return self._list_offsets(OffsetSpec.earliest())  # type: ignore[no-untyped-call]

    def get_end_offsets(self) -> dict[int, int]:
        return self._list_offsets(OffsetSpec.latest())  # type: ignore[no-untyped-call]

    def _list_offsets(self, offset_spec: Any) -> dict[int, int]:
        requests = {TopicPartition(self.name, partition): offset_spec for partition in self.list_partitions()}
        futures = self._admin.list_offsets(requests) if requests else {}
        return {
            topic_partition.partition: future.result(_TIMEOUT).offset for topic_partition, future in futures.items()
        }

    def delete_records(self, before: Mapping[int, int] | None = None) -> None:
        """Simulates retention: deletes the messages below each partition's offset in `before`, or by default all."""
        for future in self._admin.delete_records(
            self._build_topic_partitions(before or self.get_end_offsets())
        ).values():
            future.result(_TIMEOUT)

    def get_group_offsets(self, group: str) -> dict[int, int]:
        with self._create_consumer(group) as consumer:
            topic_partitions = consumer.committed(
                self._build_topic_partitions(dict.fromkeys(self.list_partitions(), 0)), _TIMEOUT
            )
        return {
            topic_partition.partition: topic_partition.offset
            for topic_partition in topic_partitions
            if topic_partition.offset >= 0
        }

    def commit_group_offsets(self, group: str, offsets: Mapping[int, int]) -> None:
        # Reading offsets first waits for the group coordinator, which a new broker initializes lazily.
        self.get_group_offsets(group)
        with self._create_consumer(group) as consumer:
            consumer.commit(offsets=self._build_topic_partitions(offsets), asynchronous=False)

    def _create_consumer(self, group: str) -> closing[Consumer]:
        return closing(Consumer({**self._client_settings, "group.id": group, "enable.auto.commit": False}))

    def _build_topic_partitions(self, offsets: Mapping[int, int]) -> list[TopicPartition]:
        return [TopicPartition(self.name, partition, offset) for partition, offset in offsets.items()]


def _build_produce_arguments(message: Message) -> dict[str, Any]:
    value = message.value
    if not (value is None or isinstance(value, str | bytes)):
        value = json.dumps(value, ensure_ascii=False)
    headers = list(message.headers.items()) if message.headers else None
    optional = {"key": message.key, "partition": message.partition, "timestamp": message.timestamp, "headers": headers}
    return {"value": value} | {name: field for name, field in optional.items() if field is not None}
