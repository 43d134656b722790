"""Consecutive offset resets, and jobs that change between runs."""

from e2e.kafka.events import COLUMNS, Events, build_event, build_order_events, build_person_events, interrupt_run
from harness.assertions import assert_contains
from harness.catalog import get_column_types


def test_history_from_the_raw_table_loads_once_when_the_topic_is_empty(events: Events) -> None:
    orders_entry = events.tables.pop("orders")
    events.send(build_order_events(range(4)), [build_event("Order", 4, "too long")])
    events.load()
    events.topic.delete_records()
    events.tables["orders"] = orders_entry | {"columns": COLUMNS | {"name": "varchar(1)"}}
    for _ in range(2):
        events.load("--table", "Order", "--offsets", "raw")
        assert (events.fetch_ids("orders"), events.fetch_rejected_offsets("orders")) == ([0, 1, 2, 3], [(0, 2)])
    events.tables["orders"] = orders_entry
    events.load("--offsets", "rejects")
    assert (events.fetch_ids("orders"), events.fetch_rejects("orders")) == ([0, 1, 2, 3, 4], [])


def test_a_position_from_state_set_survives_the_next_offset_reset(events: Events) -> None:
    events.keep_only_people_table()
    events.send(build_person_events([0, 1]))
    events.load()
    events.send(build_person_events(range(2, 8)))
    events.call("state set", "--table", "Person", "0=3").expect()
    events.call("state set", "--table", "Person", "1=2").expect()
    assert events.call("state show", "--json").expect().table["detail"]["position"] == "0=3,1=2"
    events.load("--offsets", "rejects")
    assert events.fetch_ids() == [0, 1, 5, 6, 7]


def test_full_refresh_does_not_duplicate_the_rejects(events: Events) -> None:
    events.keep_only_people_table()
    events.send([build_event("Person", "bad")], build_person_events([0]))
    events.load()
    events.load("--full-refresh")
    assert (events.fetch_ids(), events.fetch_rejected_offsets()) == ([0], [(0, 0)])


def test_refreshing_one_aggregate_of_a_shared_table_loses_none_of_the_other(events: Events) -> None:
    events.tables["orders"] = {
        "from": "Order",
        "into": events.target.qualify_table("people"),
        "columns": {"id": "bigint"},
    }
    events.send(build_person_events([1, 2]), build_order_events([3, 4]))
    events.load()
    events.load("--table", "Person", "--full-refresh")
    events.load()
    assert events.fetch_names() == [(1, "x"), (2, "x"), (3, None), (4, None)]


def test_a_table_changed_from_append_to_merge_has_one_row_per_key(events: Events) -> None:
    events.keep_only_people_table()
    events.send([build_event("Person", 0, "old"), build_event("Person", 0, "new")])
    events.load()
    events.keep_only_people_table(mode="merge", key="id")
    assert_contains(events.load_expecting_error("people"), "--full-refresh")
    events.load("--full-refresh")
    assert events.fetch_names() == [(0, "new")]


def test_a_table_that_gains_a_route_does_not_load_its_messages_again(events: Events) -> None:
    events.keep_only_people_table(**{"from": None})
    events.send(build_person_events([0, 1]))
    events.load(route_by=None)
    events.keep_only_people_table(**{"from": "Person"})
    events.call("run").expect()
    assert events.fetch_ids() == [0, 1]


def test_a_replay_after_renaming_the_offset_column_is_refused(events: Events) -> None:
    events.keep_only_people_table()
    events.send(build_person_events([0, 1]))
    events.load()
    events.keep_only_people_table(rename={"_offset": "kafka_offset"}, schema_changes="follow")
    assert_contains(events.call("run", "--offsets", "earliest").expect(1).stderr, "kafka_offset", "rename the column")
    assert events.fetch_ids() == [0, 1]


def test_like_excludes_the_columns_that_tailrace_added(events: Events) -> None:
    events.tables["people"]["audit_columns"] = ["_run_id", "_loaded_at"]
    events.send(build_person_events([1]), build_order_events([2]))
    events.load("--table", "Person")
    events.tables["orders"] |= {
        "columns": None,
        "like": events.target.qualify_table("people"),
        "audit_columns": ["_run_id"],
    }
    events.load("--run-id", "second")
    assert events.target.fetch_rows("select id, _offset, _run_id from orders") == [(2, 0, "second")]
    assert "_loaded_at" not in get_column_types(events.target, "orders")


def test_a_follow_resumes_with_the_same_run_id_after_sigint(events: Events) -> None:
    for id in range(2):
        events.send(build_person_events([id]))
        run = events.follow("--run-id", "service")
        events.wait_for_ids(run, "people", range(id + 1))
        interrupt_run(run)
