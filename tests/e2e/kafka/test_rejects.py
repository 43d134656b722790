"""Rejected messages, and tables that fail or are locked."""

import json

import pytest

from e2e.kafka.events import (
    COLUMNS,
    Events,
    build_event,
    build_order_events,
    build_person_events,
    get_lags,
    get_table_report,
    interrupt_run,
    on_both_targets,
    on_both_targets_if_slow,
)
from harness import Message
from harness.assertions import assert_contains


def build_invalid_person_events(count: int) -> list[Message]:
    return [build_event("Person", f"bad {index}") for index in range(count)]


@on_both_targets
def test_a_rejected_message_is_kept_whole_and_loads_once_the_job_is_fixed(events: Events) -> None:
    events.tables["people"]["columns"] = {"id": "bigint", "name": "varchar(3)"}
    too_long_event, invalid_id_event = build_event("Person", 2, 'Анна\t"\\'), build_event("Person", "two")
    events.send(build_person_events([0]), [too_long_event, invalid_id_event], build_person_events([4]))

    assert get_table_report(events.load(), "people")["rejected"] == 2

    assert events.fetch_ids() == [0, 4]
    first, second = events.fetch_rejects()
    assert (first["partition"], first["offset"], second["offset"]) == (0, 1, 2)
    assert_contains(second["reason"], "two", "bigint")
    row = first["row"]
    assert set(row) == {"topic", "partition", "offset", "timestamp", "key", "aggregate", "value"}
    assert (row["topic"], row["key"], row["aggregate"]) == (events.topic.name, "2", "Person")
    assert row["value"] == json.dumps(too_long_event.value, ensure_ascii=False)
    row_query = "select id, name, _partition, _offset, _key, extract(epoch from _timestamp) from people where id = 2"

    events.tables["people"]["columns"] = COLUMNS
    events.topic.delete_records()
    events.send(build_person_events([6]))
    for _ in range(2):
        events.load("--offsets", "rejects")
        assert events.fetch_ids() == [0, 2, 4, 6]
        assert events.target.fetch_rows(row_query) == [(2, 'Анна\t"\\', 0, 1, "2", too_long_event.timestamp // 1000)]
        assert events.fetch_rejected_offsets() == [(0, 2)]
    events.assert_raw_table_complete()


def test_a_replay_does_not_duplicate_rejects_and_removes_those_that_load(events: Events) -> None:
    events.keep_only_people_table(columns={"id": "bigint", "name": "varchar(1)"})
    events.send([build_event("Person", 0, "long"), build_event("Person", "bad")])
    events.load()
    events.keep_only_people_table(columns=COLUMNS)
    events.load("--offsets", "earliest")
    assert (events.fetch_ids(), events.fetch_rejected_offsets()) == ([0], [(0, 1)])
    events.load("--offsets", "rejects")
    assert (events.fetch_ids(), events.fetch_rejected_offsets()) == ([0], [(0, 1)])


@on_both_targets
def test_rows_that_only_the_database_refuses_are_rejected(events: Events) -> None:
    events.keep_only_people_table()
    events.load()
    events.target.execute("alter table people alter name set not null, add constraint lucky check (id <> 13)")
    events.send(build_person_events(range(20)), [build_event("Person", 20, None)])

    assert get_table_report(events.load(), "people")["rejected"] == 2

    assert events.fetch_ids() == [id for id in range(20) if id != 13]
    null_reject, check_reject = events.fetch_rejects()
    assert "null" in null_reject["reason"] and "lucky" in check_reject["reason"]
    assert json.loads(check_reject["row"]["value"]) == build_event("Person", 13).value
    events.target.execute("alter table people drop constraint lucky")
    events.load("--offsets", "rejects")
    assert (events.fetch_ids(), events.fetch_rejected_offsets()) == (list(range(20)), [(0, 10)])


@on_both_targets_if_slow
def test_a_message_that_is_not_json_is_kept_under_the_topic(events: Events) -> None:
    events.send(
        build_person_events([0]),
        [Message(value, partition=0) for value in ("<xml/>", b"\x00\xff", '{"ty')],
        build_person_events([2]),
    )
    events.load()
    events.load("--offsets", "earliest")
    assert events.fetch_ids() == [0, 2]
    events.assert_raw_table_complete()
    rejects = events.fetch_rejects(events.topic.name)
    assert [(reject["offset"], reject["row"]["value"]) for reject in rejects] == [
        (1, "<xml/>"),
        (2, "\\x00ff"),
        (3, '{"ty'),
    ]
    assert "JSON" in rejects[0]["reason"]


def test_a_topic_that_is_not_json_fails_the_run(events: Events) -> None:
    events.send(Message(f"line {index}", partition=0) for index in range(101))
    result = events.call("run").expect(1)
    assert_contains(result.stdout + result.stderr, "JSON", "101")


def test_the_default_reject_limit_is_100_rows_or_1_percent(events: Events) -> None:
    events.keep_only_people_table()
    events.send(build_person_events([3]), build_invalid_person_events(100))
    assert get_table_report(events.load(), "people")["rejected"] == 100
    events.send(build_person_events(range(0, 30_000, 2)), build_invalid_person_events(101))
    assert get_table_report(events.load(), "people")["rejected"] == 101
    events.send(build_person_events([1]), build_invalid_person_events(101))
    result = events.call("run", "--json").expect(1)
    assert "max_rejects" in result.table["error"]
    assert len(events.fetch_rejects()) == 201


@on_both_targets_if_slow
def test_a_table_past_max_rejects_falls_behind_and_catches_up(events: Events) -> None:
    events.tables["people"]["max_rejects"] = 1
    events.send(build_person_events([0]), build_invalid_person_events(2), build_order_events(range(4)))

    report = events.call("run", "--json").expect(1).report

    assert_contains(get_table_report(report, "people")["error"], "max_rejects", "bad ")
    assert [get_table_report(report, table)["state"] for table in ("orders", "everything")] == ["succeeded"] * 2
    assert (events.fetch_ids("people"), events.fetch_ids("orders"), events.fetch_rejects()) == ([], [0, 1, 2, 3], [])
    assert get_lags(report)[0] == (0, 5, 5)
    events.tables["people"]["max_rejects"] = "70%"
    events.load()
    assert (events.fetch_ids("people"), events.fetch_ids("orders"), len(events.fetch_rejects())) == (
        [0],
        [0, 1, 2, 3],
        2,
    )
    events.assert_raw_table_complete()


def test_an_error_in_one_table_does_not_stop_the_others(events: Events) -> None:
    events.load()
    events.target.execute("""
        create function broken() returns trigger language plpgsql as $$
            begin perform no_such_function(); return new; end $$;
        create trigger broken before insert on orders for each row execute procedure broken()
    """)
    events.send(build_person_events(range(4)), build_order_events(range(4)))
    assert "no_such_function" in events.load_expecting_error("orders")
    assert (events.fetch_ids("people"), events.fetch_rejects("orders")) == ([0, 1, 2, 3], [])
    events.target.execute("drop trigger broken on orders")
    events.load()
    assert events.fetch_ids("people") == events.fetch_ids("orders") == [0, 1, 2, 3]
    events.assert_raw_table_complete()


@on_both_targets_if_slow
def test_a_locked_table_falls_behind_and_catches_up(events: Events) -> None:
    events.send(build_order_events([0]))
    run = events.follow()
    events.wait_for_ids(run, "orders", [0])
    with events.target.connect(autocommit=False) as lock_holder:
        lock_holder.execute("lock table orders in exclusive mode")
        events.send(build_person_events(range(4)), build_order_events(range(1, 4)))
        events.wait_for_ids(run, "people", range(4))
        assert events.fetch_ids("orders") == [0]
    events.wait_for_ids(run, "orders", range(4))
    interrupt_run(run)
    assert events.fetch_ids("people") == [0, 1, 2, 3]
    events.assert_raw_table_complete()


@pytest.mark.slow
def test_a_lock_timeout_on_one_table_does_not_affect_the_others(events: Events) -> None:
    events.load()
    events.send(build_person_events(range(4)), build_order_events(range(4)))
    events.tailrace.connections["dwh"] = {"url": events.target.url, "lock_wait": "1s"}
    with events.target.connect(autocommit=False) as lock_holder:
        lock_holder.execute("lock table orders in access exclusive mode")
        report = events.call("run", "--json").expect(1).report
    assert "lock" in get_table_report(report, "orders")["error"]
    assert (events.fetch_ids("people"), events.fetch_ids("orders")) == ([0, 1, 2, 3], [])
