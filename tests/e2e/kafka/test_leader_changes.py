"""A new leader may have a lower high watermark than the old one, or after an unclean election a shorter log."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, fields

import pytest
from confluent_kafka import KafkaException

from e2e.kafka.events import NEW_YEAR, Events, build_event, get_table_report, interrupt_run
from harness import Kafka, Message, Postgres, Tailrace, wait_until
from harness.assertions import assert_contains
from harness.proxies.kafka import LaggingLeaderProxy


def build_people(ids: Iterable[int]) -> list[Message]:
    return [build_event("Person", id, partition=0) for id in ids]


@pytest.mark.parametrize("high_watermark", [0, 4])
@pytest.mark.parametrize("follow", [False, True], ids=["bounded", "follow"])
def test_a_lower_high_watermark_skips_no_messages(
    events: Events, kafka: Kafka, high_watermark: int, follow: bool
) -> None:
    events.topic.delete()
    events.topic.create(1)
    events.keep_only_people_table()
    events.send(build_people(range(4)))
    events.send(build_people(range(4, 10)))
    with LaggingLeaderProxy(kafka, high_watermark, response_count=5) as proxy:
        events.tailrace.connections["bus"] = proxy.url
        if follow:
            run = events.follow()
            events.wait_until(run, lambda: not proxy.remaining_response_count, "the high watermark to recover")
            events.send(build_people([10]))
            events.wait_until(run, lambda: 10 in events.fetch_ids(), "the last message")
            interrupt_run(run)
        else:
            events.load()
    end_offset = events.topic.get_end_offsets()[0]
    assert events.fetch_ids() == list(range(end_offset))
    assert proxy.remaining_response_count == 0


def wait_for_end_offset(events: Events, end_offset: int) -> None:
    def has_end_offset() -> bool:
        try:
            return events.topic.get_end_offsets()[0] == end_offset
        except KafkaException:
            return False

    wait_until(has_end_offset, f"partition 0 to end at offset {end_offset}")


@dataclass(frozen=True)
class TruncatedTopics:
    """Each job has loaded offsets 0 to 9, and the log was then truncated to offset 5, except where noted."""

    regrown: Events
    regrown_to_position: Events
    shorter: Events
    merged: Events
    # The job has loaded only offsets 0 to 4.
    unread_tail: Events
    # The log was not truncated.
    intact: Events


@pytest.fixture(scope="module")
def truncated_topics(
    kafka: Kafka, postgres: Postgres, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[TruncatedTopics]:
    """Shares one restart of the broker among the tests."""
    with ExitStack() as stack:
        jobs = {}
        for field in fields(TruncatedTopics):
            name = f"truncated_{field.name}"
            tailrace = stack.enter_context(Tailrace(tmp_path_factory.mktemp("tailrace")))
            tailrace.connections["bus"] = kafka.url
            target = postgres.create_database(name).create_schema(name)
            tailrace.connections["dwh"] = target.url
            topic = kafka.create_topic(name)
            stack.callback(topic.delete)
            events = jobs[field.name] = Events(topic, target, tailrace)
            events.keep_only_people_table(**({"mode": "merge", "key": "id"} if field.name == "merged" else {}))
            events.send(build_people(range(5)))
            if field.name == "unread_tail":
                events.load()
            events.send(build_people(range(5, 10)))
            if field.name != "unread_tail":
                events.load()
        kafka.truncate_logs({(events.topic.name, 0): 5 for name, events in jobs.items() if name != "intact"})
        for name, events in jobs.items():
            wait_for_end_offset(events, 10 if name == "intact" else 5)
        yield TruncatedTopics(**jobs)


@pytest.mark.parametrize(("name", "new_count"), [("regrown", 8), ("regrown_to_position", 5), ("shorter", 2)])
def test_a_log_truncated_between_runs_stops_the_table(
    truncated_topics: TruncatedTopics, name: str, new_count: int
) -> None:
    events: Events = getattr(truncated_topics, name)
    new_ids = list(range(100, 100 + new_count))
    events.send(build_people(new_ids))

    for _ in range(2):
        assert_contains(events.load_expecting_error("people"), "truncated", "--offsets")

    events.load("--offsets", "earliest")
    events.send(build_people([200]))
    events.load()
    # The table has the only copy of the lost messages.
    assert events.fetch_ids() == [*range(10), *new_ids, 200]


def test_after_a_truncation_a_new_event_replaces_a_lost_one_with_a_higher_offset(
    truncated_topics: TruncatedTopics,
) -> None:
    events = truncated_topics.merged
    events.send(
        [build_event("Person", 9, "new", partition=0, timestamp=NEW_YEAR + 60_000)], build_people(range(100, 108))
    )

    assert_contains(events.load_expecting_error("people"), "truncated", "--offsets")

    events.load("--offsets", "earliest")
    assert events.fetch_names() == [*((id, "x") for id in range(9)), (9, "new"), *((id, "x") for id in range(100, 108))]


@pytest.mark.parametrize(("name", "loaded_count"), [("intact", 10), ("unread_tail", 5)])
def test_a_new_leader_that_has_every_loaded_message_causes_no_error(
    truncated_topics: TruncatedTopics, name: str, loaded_count: int
) -> None:
    events: Events = getattr(truncated_topics, name)
    assert events.load()["rows"] == 0
    events.send(build_people(range(100, 108)))
    events.load()
    assert events.fetch_ids() == [*range(loaded_count), *range(100, 108)]


@pytest.mark.slow
def test_a_log_truncated_under_follow_stops_the_run(events: Events, kafka: Kafka) -> None:
    events.keep_only_people_table()
    events.send(build_people(range(5)))
    events.send(build_people(range(5, 10)))
    run = events.follow()
    events.wait_for_ids(run, "people", range(10))
    # Pause the run until the log has grown past its position, so that the end offset does not reveal the truncation.
    run.pause()
    try:
        kafka.truncate_logs({(events.topic.name, 0): 5})
        wait_for_end_offset(events, 5)
        events.send(build_people(range(100, 108)))
    finally:
        run.resume()

    wait_until(
        lambda: not run.is_running or events.fetch_ids() != list(range(10)), "the run to end or to load more", 120
    )
    assert events.fetch_ids() == list(range(10))
    report = run.wait_for_result().expect(1).report
    assert_contains(get_table_report(report, "people")["error"] or report["error"], "truncated", "--offsets")
