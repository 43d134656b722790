"""A run fails if the rejects of all its readers exceed a limit or indicate a misconfigured table."""

import pytest

from e2e.kafka.events import (
    COLUMNS,
    Events,
    build_event,
    build_order_events,
    build_person_events,
    get_table_report,
    on_both_targets_if_slow,
)
from harness import Cluster, Message
from harness.assertions import assert_contains

# Three readers, one for each partition.
THREE_READERS = ("--slots", "6")


def send_to_three_partitions(events: Events, bad_count: int) -> None:
    """Spreads 30 valid events, and `bad_count` events whose `name` is too long, evenly over three partitions."""
    events.topic.set_partition_count(3)
    events.tables["people"] |= {"columns": COLUMNS | {"name": "varchar(1)"}, "max_rejects": 100}
    events.send(build_event("Person", id, "x" if id < 30 else "long", partition=id % 3) for id in range(30 + bad_count))


def run_expecting_error(events: Events, *arguments: str) -> str:
    """Asserts that `people` fails, and returns its error. Batches before the failure may have committed."""
    report = events.call("run", "--json", *arguments).expect(1).report
    entry = get_table_report(report, "people")
    assert entry["state"] == "failed", report
    return entry["error"]


@on_both_targets_if_slow
def test_max_rejects_counts_the_rejects_of_all_readers(events: Events) -> None:
    send_to_three_partitions(events, bad_count=250)
    events.send(build_order_events(range(3)))

    assert_contains(run_expecting_error(events, *THREE_READERS), "max_rejects", "--offsets rejects")

    assert events.fetch_ids("orders") == [0, 1, 2]
    events.tables["people"]["columns"] = COLUMNS
    events.load("--offsets", "rejects", *THREE_READERS)
    assert (events.fetch_ids(), events.fetch_rejects()) == (list(range(280)), [])


def test_max_rejects_counts_the_rejects_of_all_workers(events: Events, cluster: Cluster) -> None:
    send_to_three_partitions(events, bad_count=101)
    report = cluster.submit(events.build_job()).expect(1).report
    assert_contains(get_table_report(report, "people")["error"], "max_rejects")


def test_exactly_max_rejects_over_all_readers_succeeds(events: Events) -> None:
    send_to_three_partitions(events, bad_count=100)
    assert get_table_report(events.load(*THREE_READERS), "people")["rejected"] == 100
    assert events.fetch_ids() == list(range(30))


def test_max_rejects_counts_the_rejects_of_all_readers_under_follow(events: Events) -> None:
    events.keep_only_people_table()
    send_to_three_partitions(events, bad_count=250)
    report = events.follow(*THREE_READERS).wait_for_result(30).expect(1).report
    assert_contains(get_table_report(report, "people")["error"], "max_rejects")


def test_unroutable_messages_are_counted_over_all_readers(events: Events) -> None:
    events.topic.set_partition_count(3)
    events.send(build_person_events([0]), (Message(f"line {index}", partition=index % 3) for index in range(250)))
    result = events.call("run", *THREE_READERS).expect(1)
    assert_contains(result.stdout + result.stderr, "max_rejects")


@on_both_targets_if_slow
def test_each_run_that_rejects_all_its_messages_fails_with_the_cause(events: Events) -> None:
    events.tables["people"]["columns"] = COLUMNS | {"name": "integer"}
    for first_id in (0, 90):
        events.send(build_person_events(range(first_id, first_id + 90)), build_order_events([first_id]))
        assert_contains(run_expecting_error(events), "name", "integer")

    assert (events.fetch_ids("people"), events.fetch_ids("orders")) == ([], [0, 90])
    events.target.execute("alter table people alter name type text")
    events.tables["people"]["columns"] = COLUMNS
    events.load("--offsets", "rejects")
    assert (events.fetch_ids(), events.fetch_rejects()) == (list(range(180)), [])


def test_three_rejected_messages_on_three_readers_fail_the_run(events: Events) -> None:
    events.topic.set_partition_count(3)
    events.send(build_event("Person", "bad", partition=partition) for partition in range(3))
    assert_contains(run_expecting_error(events, *THREE_READERS), "bigint")


@pytest.mark.parametrize(
    ("valid_count", "bad_count", "max_rejects"),
    [(0, 2, None), (1, 90, None), (0, 90, "100%")],
    ids=["two messages", "one loads on another reader", "a share"],
)
def test_rejects_within_the_limits_succeed(
    events: Events, valid_count: int, bad_count: int, max_rejects: str | None
) -> None:
    events.keep_only_people_table(max_rejects=max_rejects)
    events.send([build_event("Person", "bad", partition=1)] * bad_count, build_person_events(range(valid_count)))
    assert get_table_report(events.load(*THREE_READERS), "people")["rejected"] == bad_count
    assert (events.fetch_ids(), len(events.fetch_rejects())) == (list(range(valid_count)), bad_count)

    events.load("--offsets", "rejects")
    assert len(events.fetch_rejects()) == bad_count


@pytest.mark.parametrize("columns", [COLUMNS, {"id": "bigint"}], ids=["two fields", "one field"])
def test_a_missing_payload_key_fails_and_loads_no_all_null_rows(events: Events, columns: dict[str, str]) -> None:
    events.keep_only_people_table(columns=columns)
    events.keys["payload"] = None
    events.send(build_person_events(range(90)))

    assert_contains(run_expecting_error(events), "`payload`")

    assert events.fetch_ids() == []
    events.load("--offsets", "rejects", payload="data")
    assert (events.fetch_ids(), events.fetch_rejects()) == (list(range(90)), [])


def test_a_message_with_none_of_the_fields_is_rejected_but_one_with_nulls_is_not(events: Events) -> None:
    events.keep_only_people_table()
    payloads = [{"id": 1}, {"other": 2}, {"id": None, "name": None}, {"person": {"id": 3, "name": "x"}}]
    events.send(Message({"type": "Person", "data": data}, partition=0) for data in payloads)
    events.load()
    assert events.target.fetch_rows("select id, name from people order by _offset") == [(1, None), (None, None)]
    assert events.fetch_rejected_offsets() == [(0, 1), (0, 3)]
    assert all("`payload`" in reject["reason"] for reject in events.fetch_rejects())


def test_the_only_field_of_a_table_may_be_absent(events: Events) -> None:
    events.keep_only_people_table(columns={"nickname": "text"})
    events.send(build_person_events(range(3)))
    events.load()
    assert (events.target.fetch_column("select nickname from people"), events.fetch_rejects()) == ([None] * 3, [])


def test_a_route_by_that_finds_no_aggregate_fails_the_run(events: Events) -> None:
    events.send(build_person_events(range(6)))
    result = events.call("run", route_by="tpye").expect(1)
    assert_contains(result.stdout + result.stderr, "`route_by`", "--offsets earliest")
    events.load("--offsets", "earliest")
    assert events.fetch_ids() == list(range(6))
    events.assert_raw_table_complete()


def test_a_run_that_reads_only_heartbeats_succeeds(events: Events) -> None:
    events.send(build_person_events(range(20)))
    events.load()
    events.send([{"heartbeat": True}] * 3)
    assert events.load()["topic"]["unrouted"] == {"(no aggregate)": 3}
