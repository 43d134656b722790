"""Changes to a topic or a target table between runs."""

import pytest
from confluent_kafka import Consumer, TopicPartition

from e2e.kafka.events import (
    NEW_YEAR,
    Events,
    build_event,
    build_order_events,
    build_person_events,
    get_lags,
    on_both_targets_if_slow,
)
from harness import Kafka, wait_until
from harness.assertions import assert_contains


def test_every_codec_is_read(events: Events) -> None:
    for index, codec in enumerate(["gzip", "snappy", "lz4", "zstd"]):
        # The producer sends a batch uncompressed if compression would not make it smaller.
        events.topic.produce([build_event("Person", index, codec * 500)], codec=codec)
    events.load()
    assert events.fetch_names() == [(0, "gzip" * 500), (1, "snappy" * 500), (2, "lz4" * 500), (3, "zstd" * 500)]


def test_only_committed_messages_load_and_a_transaction_marker_does_not_block_the_run(events: Events) -> None:
    topic = events.topic
    with topic.transaction() as producer:
        topic.produce(build_person_events([0, 1]), producer=producer)
    with topic.transaction(abort=True) as producer:
        topic.produce(build_person_events([2, 4]), producer=producer)
    wait_until(lambda: topic.get_end_offsets() == {0: 5, 1: 2}, "the markers")
    assert get_lags(events.load()) == {0: (5, 5, 0), 1: (2, 2, 0)}
    assert (events.fetch_ids(), events.fetch_offsets()) == ([0, 1], [(0, 0), (1, 0)])

    with topic.transaction() as producer:
        topic.produce(build_person_events([6]), producer=producer)
        events.send(build_person_events([8, 3]))
        events.load()
        assert events.fetch_ids() == [0, 1, 3]
    wait_until(lambda: topic.get_end_offsets()[0] == 8, "the marker")
    events.load()
    assert events.fetch_ids() == [0, 1, 3, 6, 8]


def test_a_compacted_topic_loads_and_a_replay_keeps_what_compaction_removed(events: Events, kafka: Kafka) -> None:
    def fetch_remaining_offsets() -> list[int]:
        consumer = Consumer(kafka.client_settings | {"group.id": "unused", "enable.auto.commit": False})
        consumer.assign([TopicPartition(events.topic.name, 0, 0)])
        offsets = [message.offset() for message in consumer.consume(10, timeout=0.3)]
        consumer.close()
        return offsets

    events.topic.delete()
    events.topic.create(1, {"cleanup.policy": "compact", "segment.ms": "5000", "min.cleanable.dirty.ratio": "0"})
    events.send(build_event("Person", id, key=key, partition=0) for id, key in enumerate("abbcb"))
    events.load("--table", "Person")
    # This message's later timestamp rolls the log segment, which the log cleaner can then compact.
    events.send([build_event("Person", 60, partition=0)])
    wait_until(lambda: fetch_remaining_offsets() == [0, 3, 4, 5], "compaction")
    events.load("--offsets", "earliest")
    assert events.fetch_offsets() == [(0, 0), (0, 3), (0, 4), (0, 5)]
    assert events.fetch_ids() == [0, 1, 2, 3, 4, 60]


def test_a_new_table_starts_at_the_oldest_message_and_a_new_partition_at_its_first(events: Events) -> None:
    events.send(build_person_events(range(4)))
    events.topic.delete_records({0: 1, 1: 2})
    events.load()
    events.topic.set_partition_count(3)
    events.send([build_event("Person", 7, partition=2), build_event("Person", 8, partition=2)])
    events.load()
    assert (events.fetch_ids(), events.fetch_offsets()) == ([2, 7, 8], [(0, 1), (2, 0), (2, 1)])


def test_a_position_that_retention_removed_fails_only_its_table(events: Events) -> None:
    events.send(build_person_events(range(0, 22, 2)))
    events.load()
    events.send(build_person_events(range(22, 40, 2)))
    events.load("--table", "Order", "--table", "everything")
    events.topic.delete_records({0: 17})
    events.send(build_order_events([0]))

    assert_contains(events.load_expecting_error("people"), "partition 0", "11", "16", "--offsets earliest")

    assert events.fetch_ids("orders") == [0]
    events.load("--table", "Person", "--offsets", "earliest")
    assert events.fetch_ids() == [*range(0, 22, 2), 34, 36, 38]
    events.load("--table", "Person", "--offsets", "raw")
    assert events.fetch_ids() == list(range(0, 40, 2))


def test_an_idle_table_is_not_stopped_by_retention(events: Events) -> None:
    events.send(build_person_events(range(4)))
    events.load()
    events.topic.delete_records()
    events.send(build_order_events([0]))
    events.load()
    assert events.fetch_ids("orders") == [0]


@on_both_targets_if_slow
def test_a_recreated_topic_fails_the_run_until_offsets_are_given(events: Events) -> None:
    events.tables["orders"] |= {"mode": "merge", "key": "id"}
    events.send(build_person_events([0, 1]), [build_event("Order", 0, "old topic")])
    events.load()
    events.topic.delete()
    events.topic.create(2)
    # Send more messages than before, so that the offsets do not reveal that the topic was recreated.
    events.send([build_event("Order", 0, "new topic", timestamp=NEW_YEAR + 1)], build_person_events(range(10, 16)))

    assert_contains(events.load_expecting_error("people"), "created again", "--offsets earliest")

    for _ in range(2):
        events.load("--offsets", "earliest")
        assert (events.fetch_ids(), events.fetch_names("orders")) == ([0, 1, *range(10, 16)], [(0, "new topic")])
        assert events.target.count_rows("everything") == 10


@pytest.mark.parametrize("is_recreated", [False, True])
def test_a_dropped_table_does_not_affect_the_others(events: Events, is_recreated: bool) -> None:
    events.send(build_person_events(range(4)))
    events.load()
    events.target.execute("alter table people rename to old")
    events.target.execute(f"{'create table people (like old);' * is_recreated} drop table old")
    events.send(build_person_events([4]), build_order_events([0]))
    assert_contains(events.load_expecting_error("people"), "dropped", "--full-refresh")
    assert events.fetch_ids("orders") == [0]
    events.load("--table", "Person", "--full-refresh")
    assert events.fetch_ids() == [0, 1, 2, 3, 4]


def test_a_message_corrupted_on_the_broker_is_not_loaded(events: Events, kafka: Kafka) -> None:
    events.keep_only_people_table()
    events.load()
    events.topic.produce([build_event("Person", 1, "undamaged")])
    [log] = [log for log in kafka.directory.glob(f"data/{events.topic.name}-*/*.log") if log.stat().st_size]
    with log.open("r+b") as file:
        file.seek(file.read().index(b"undamaged"))
        file.write(b"..")

    assert "damaged messages" in events.load_expecting_error("people")
