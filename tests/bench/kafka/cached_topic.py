"""A topic of generated events, which stays in the broker's cached data between benchmarks."""

import inspect
import json
import sys
import zlib
from dataclasses import asdict, dataclass, field
from typing import Any

from bench.kafka import aggregates, producer
from bench.kafka.aggregates import Aggregate
from bench.kafka.producer import EventProducer
from harness import Checksum, Kafka, Topic


@dataclass
class TopicPrefix:
    """The events below `end_offsets`.

    `checksums` come from the producer. `verified_digests` are `Tables.compute_digests` of a load that matched them.
    """

    end_offsets: list[int]
    checksums: dict[str, Checksum]
    verified_digests: dict[str, list[int]] = field(default_factory=dict)


class CachedTopic:
    """`spark_events` is the first `spark_share` of `all_events`."""

    def __init__(self, kafka: Kafka, aggregate_count: int, event_count: int, spark_share: float) -> None:
        self.name = f"events_{aggregate_count}_{event_count}"
        self.aggregates = [Aggregate(number + 1) for number in range(aggregate_count)]
        self._kafka = kafka
        self._data_directory = kafka.directory / "data"
        self._metadata_file = self._data_directory / f"{self.name}.json"
        self._version = zlib.crc32(
            f"{spark_share}{inspect.getsource(aggregates)}{inspect.getsource(producer)}".encode()
        )
        if self._load_metadata():
            self._warm_page_cache()
        else:
            self._generate_events(event_count, spark_share)

    def save_metadata(self) -> None:
        metadata = {
            "version": self._version,
            "event_bytes": self.event_bytes,
            "spark_events": asdict(self.spark_events),
            "all_events": asdict(self.all_events),
        }
        self._metadata_file.write_text(json.dumps(metadata))

    def _load_metadata(self) -> bool:
        """Returns `False` if the topic is missing, incomplete, or from another version of the generator."""
        if not self._metadata_file.exists():
            return False
        metadata = json.loads(self._metadata_file.read_text())
        if metadata["version"] != self._version:
            return False
        self.event_bytes: int = metadata["event_bytes"]
        self.spark_events = _parse_prefix(metadata["spark_events"])
        self.all_events = _parse_prefix(metadata["all_events"])
        topic = Topic(self._kafka.admin, self._kafka.client_settings, self.name)
        return topic.get_end_offsets() == dict(enumerate(self.all_events.end_offsets))

    def _generate_events(self, event_count: int, spark_share: float) -> None:
        print(f"==> Generating {self.name}", file=sys.stderr)
        self._metadata_file.unlink(missing_ok=True)
        event_producer = EventProducer(self._kafka, self.name, self.aggregates)
        event_producer.send(max(1, round(event_count * spark_share)))
        self.spark_events = TopicPrefix(list(event_producer.end_offsets), event_producer.flush())
        event_producer.send(event_count - event_producer.count)
        self.all_events = TopicPrefix(event_producer.end_offsets, event_producer.flush())
        self.event_bytes = event_producer.bytes // event_count
        self.save_metadata()

    def _warm_page_cache(self) -> None:
        """Keeps disk reads out of the first case's measurement."""
        for file in self._data_directory.glob(f"{self.name}-?/*.log"):
            with file.open("rb") as content:
                while content.read(1 << 20):
                    pass


def _parse_prefix(fields: dict[str, Any]) -> TopicPrefix:
    checksums = {table: Checksum(*checksum) for table, checksum in fields["checksums"].items()}
    return TopicPrefix(fields["end_offsets"], checksums, fields["verified_digests"])
