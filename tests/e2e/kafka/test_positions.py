"""Per-table positions: catch-up, replay, `state` commands and run ids."""

from e2e.kafka.events import (
    COLUMNS,
    Events,
    build_event,
    build_order_events,
    build_person_events,
    get_table_report,
    on_both_targets,
    on_both_targets_if_slow,
)
from harness import Message, wait_until
from harness.assertions import assert_contains


def mark_loaded_rows(events: Events) -> None:
    events.target.execute("update people set name = 'marked'")


def fetch_reloaded_ids(events: Events) -> list[int]:
    return [id for id, name in events.fetch_names() if name != "marked"]


def test_an_added_aggregate_catches_up_without_duplicating_the_others(events: Events) -> None:
    orders_entry = events.tables.pop("orders")
    events.send(build_person_events(range(4)), build_order_events(range(4)))
    events.load()
    events.tables["orders"] = orders_entry
    events.send(build_person_events([4]), build_order_events([4]))
    report = events.load()
    assert [get_table_report(report, table)["rows"] for table in ("people", "orders", "everything")] == [1, 5, 2]
    assert events.fetch_ids("people") == events.fetch_ids("orders") == [0, 1, 2, 3, 4]
    events.assert_raw_table_complete()


def test_positions_belong_to_the_table_and_not_to_the_job(events: Events) -> None:
    events.send(build_person_events(range(4)), build_order_events(range(4)))
    events.load("--table", "Person")
    assert (events.fetch_ids("people"), events.target.list_tables()) == ([0, 1, 2, 3], ["people"])
    events.tailrace.connections["renamed"] = events.tailrace.connections["bus"]
    events.load(name="renamed", source="renamed")
    assert events.fetch_ids("people") == events.fetch_ids("orders") == [0, 1, 2, 3]
    events.assert_raw_table_complete()


def test_two_topics_fill_one_table(events: Events, kafka) -> None:
    events.keep_only_people_table()
    other_topic = kafka.create_topic(f"{events.topic.name}_other", 2)
    other_topic.produce(build_person_events([10, 11]))
    events.send(build_person_events([0, 1]))
    events.load()
    events.load(topic=other_topic.name)
    events.load("--offsets", "earliest")
    assert events.fetch_ids() == [0, 1, 10, 11]


@on_both_targets
def test_a_replay_replaces_its_own_rows_and_keeps_what_retention_removed(events: Events) -> None:
    events.send(build_person_events(range(6)), build_order_events(range(2)))
    events.load()
    mark_loaded_rows(events)
    events.target.execute("update orders set name = 'marked'; delete from people where id = 5")
    events.topic.delete_records({0: 1, 1: 1})
    events.send(build_person_events([6]))

    events.load("--table", "Person", "--offsets", "earliest")
    assert (events.fetch_ids(), fetch_reloaded_ids(events)) == (list(range(7)), [2, 3, 4, 5, 6])
    assert events.fetch_names("orders") == [(0, "marked"), (1, "marked")]

    events.load("--offsets", "earliest")
    assert (events.fetch_ids("people"), events.fetch_ids("orders")) == (list(range(7)), [0, 1])
    events.assert_raw_table_complete()


def test_offsets_rewinds_to_a_timestamp_explicit_offsets_or_a_group(events: Events) -> None:
    events.keep_only_people_table()
    events.send(build_person_events(range(8)))
    events.load()
    events.topic.commit_group_offsets("old", {0: 3, 1: 2})
    for offsets, expected in [
        ("2024-01-01T00:00:03Z", [3, 4, 5, 6, 7]),
        ("2024-01-01T03:00:07+03:00", [7]),
        ("0=2", [4, 6]),
        ("0=3,1=earliest", [1, 3, 5, 6, 7]),
        ("group:old", [5, 6, 7]),
    ]:
        mark_loaded_rows(events)
        events.load("--offsets", offsets)
        assert (events.fetch_ids(), fetch_reloaded_ids(events)) == (list(range(8)), expected), offsets


def test_offsets_skip_only_for_a_table_with_no_position(events: Events) -> None:
    events.send(build_person_events(range(2)), build_order_events(range(2)))
    events.load("--table", "Person")
    events.send(build_person_events([2, 3]))
    events.load("--offsets", "latest")
    assert (events.fetch_ids("people"), events.fetch_ids("orders")) == ([0, 1, 2, 3], [])
    events.send(build_order_events([2]))
    events.load()
    assert events.fetch_ids("orders") == [2]


@on_both_targets
def test_the_raw_table_restores_messages_that_retention_removed(events: Events) -> None:
    orders_entry = events.tables.pop("orders")
    events.send(
        build_order_events(range(4)),
        build_person_events([0]),
        [build_event("Order", 4, "таб\t\\"), build_event("Order", "bad")],
    )
    events.send([Message(None, key="1", partition=1), Message(b"\xff", partition=1), *build_order_events([5])])
    events.load()
    events.topic.delete_records({0: 5, 1: 4})
    events.send(build_order_events([6]))
    events.tables |= {"orders": orders_entry, "merged": orders_entry | {"mode": "merge"}}

    for _ in range(2):
        events.load("--table", "Order", "--offsets", "raw")
        assert (events.fetch_ids("orders"), events.fetch_ids("merged")) == (list(range(7)), [0, 2, 3, 4, 5, 6])
        assert events.fetch_rejected_offsets("orders") == [(0, 4)]

    metadata_query = (
        "select name, _topic, _partition, _offset, _key, extract(epoch from _timestamp) from orders where id = 4"
    )
    assert events.target.fetch_rows(metadata_query) == [("таб\t\\", events.topic.name, 0, 3, "4", 1_704_067_204)]
    events.load()
    assert events.fetch_ids("people") == [0]
    events.assert_raw_table_complete()


def test_a_finished_run_id_changes_nothing(events: Events) -> None:
    events.keep_only_people_table()
    events.send(build_person_events(range(4)))
    events.load()
    replay = ("--run-id", "replay", "--offsets", "earliest")
    events.load(*replay)
    mark_loaded_rows(events)
    events.send(build_person_events([4]))
    assert get_table_report(events.load(*replay), "people")["rows"] == 4
    assert (events.fetch_ids(), fetch_reloaded_ids(events)) == ([0, 1, 2, 3], [])
    result = events.call("run", "--run-id", "replay", "--offsets", "0=1")
    assert result.code != 0 and "replay" in result.stdout + result.stderr, result


def test_an_unfinished_run_id_moves_positions_back_only_once(events: Events) -> None:
    events.tables["orders"]["max_rejects"] = 0
    events.send(build_person_events(range(4)), build_order_events([0]))
    events.load()
    events.send(build_order_events([2]))
    events.target.execute("alter table orders add constraint small check (id < 2)")
    replay = ("--run-id", "replay", "--offsets", "earliest")
    events.call("run", *replay).expect(1)
    mark_loaded_rows(events)
    events.target.execute("alter table orders drop constraint small")
    events.load(*replay)
    assert (events.fetch_ids("people"), fetch_reloaded_ids(events), events.fetch_ids("orders")) == (
        [0, 1, 2, 3],
        [],
        [0, 2],
    )


@on_both_targets_if_slow
def test_full_refresh_empties_and_reloads_the_selected_tables(events: Events) -> None:
    events.send(build_person_events(range(4)), build_order_events(range(2)))
    events.load()
    events.topic.delete_records({0: 1, 1: 1})
    events.load("--table", "Person", "--full-refresh")
    assert (events.fetch_ids("people"), events.fetch_ids("orders")) == ([2, 3], [0, 1])
    events.assert_raw_table_complete()


def test_state_show_and_state_set_forward_and_backward(events: Events) -> None:
    events.send(build_person_events(range(8)))
    events.call("state show").expect()
    assert not events.target.has_table("tailrace.ledger")
    events.call("state set", "--table", "Person", "0=2,1=3").expect()
    assert (
        get_table_report(events.call("state show", "--json").expect().report, "people")["detail"]["position"]
        == "0=2,1=3"
    )
    events.load()
    assert events.fetch_ids() == [4, 6, 7]
    assert_contains(events.call("state show").expect().stdout, "people", "everything", "0=4,1=4")

    events.send(build_person_events([8, 9]))
    events.call("state set", "--table", "Person", "latest").expect()
    events.send(build_person_events([10]))
    events.load()
    assert events.fetch_ids() == [4, 6, 7, 10]
    events.call("state set", "--table", "Person", "earliest").expect()
    events.load()
    assert events.fetch_ids() == list(range(11))
    events.assert_raw_table_complete()


def test_state_import_sets_the_tables_that_it_names(events: Events) -> None:
    events.send(build_person_events(range(4)), build_order_events(range(4, 8)))
    file = events.tailrace.directory / "positions.yaml"
    file.write_text("Person: 0=1,1=2\norders: 2024-01-01T00:00:05Z\n")
    events.call("state import", str(file)).expect()
    events.load()
    assert (events.fetch_ids("people"), events.fetch_ids("orders")) == ([2], [5, 6, 7])
    events.assert_raw_table_complete()


def test_state_set_forget_is_refused_because_it_would_duplicate_rows(events: Events) -> None:
    events.keep_only_people_table()
    events.send(build_person_events(range(4)))
    events.load()
    assert "earliest" in events.call("state set", "--table", "Person", "--forget").expect(2).stderr
    assert events.load()["rows"] == 0


def test_offsets_are_copied_to_the_group(events: Events) -> None:
    group = events.keys["group"] = events.topic.name
    events.send(build_person_events(range(5)))
    events.load()
    wait_until(lambda: events.topic.get_group_offsets(group) == {0: 3, 1: 2}, "the group's offsets")
    events.send(build_person_events([5]))
    events.load("--table", "Person")
    assert events.topic.get_group_offsets(group) == {0: 3, 1: 2}
    events.topic.commit_group_offsets(group, {0: 0, 1: 0})
    events.load()
    assert (events.fetch_ids(), events.topic.get_group_offsets(group)) == (list(range(6)), {0: 3, 1: 3})


@on_both_targets_if_slow
def test_two_concurrent_runs_load_each_message_once(events: Events) -> None:
    events.tables["latest"] = {"from": "Person", "columns": COLUMNS, "mode": "merge"}
    events.send(build_person_events(range(5000)), build_order_events(range(5000)))
    runs = [events.tailrace.start_run(events.build_job(name=name)) for name in ("one", "two")]
    reports = [run.wait_for_result().expect().report for run in runs]
    assert events.fetch_ids("people") == events.fetch_ids("orders") == events.fetch_ids("latest") == list(range(5000))
    assert sum(get_table_report(report, "people")["rows"] for report in reports) == 5000
    events.assert_raw_table_complete()
