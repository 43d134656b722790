"""Routing, columns, rejects and `--follow`."""

import json

from e2e.streams.pipeline import COLUMNS, Pipeline, build_events, slow_on_clickhouse
from harness import Message
from harness.assertions import assert_contains


def test_each_message_is_routed_and_loaded_once(pipeline: Pipeline) -> None:
    pipeline.add_raw_table()
    pipeline.tables["people"]["columns"] = COLUMNS | {"address.city": "text"}
    people = build_events("Person", range(4), address={"city": "Kazan"})
    pipeline.topic.produce([*people, *build_events("Order", [10, 11])])

    assert pipeline.load_topic()["topic"]["unrouted"] == {"Order": 2}

    columns = ["id", "name", "address_city", "_topic", "_partition", "_offset", "_key"]
    assert sorted(pipeline.target.read_rows("people", columns)) == [
        (id, f"имя {id}", "Kazan", pipeline.topic.name, id % 2, id // 2, str(id)) for id in range(4)
    ]
    timestamps = pipeline.target.read_rows("people", ["_timestamp"])
    assert {str(timestamp)[:19] for (timestamp,) in timestamps} == {"2024-01-01 00:00:00"}
    _, aggregate, value = min(pipeline.target.read_rows("all_events", ["_key", "aggregate", "value"]))
    assert (aggregate, json.loads(value)) == ("Person", people[0].value)

    # The added table starts at the oldest message, and the others continue from their offsets.
    pipeline.add_orders_table()
    pipeline.produce_people([4])
    assert pipeline.load_topic()["rows"] == 4
    assert pipeline.load_topic()["rows"] == 0
    assert pipeline.read_ids() == [0, 1, 2, 3, 4]
    assert pipeline.read_ids("orders") == [10, 11]
    pipeline.assert_raw_table_complete()
    assert pipeline.get_state().count("0=4,1=3") == 3
    assert pipeline.target.list_staging_objects() == []


@slow_on_clickhouse
def test_two_aggregates_load_into_one_table(pipeline: Pipeline) -> None:
    pipeline.tables["orders"] = {"from": "Order", "columns": COLUMNS, **pipeline.target.build_table_keys("people")}
    pipeline.topic.produce([*build_events("Person", [0, 1]), *build_events("Order", [2, 3])])
    pipeline.load_topic()
    pipeline.topic.produce(build_events("Order", [4]))
    pipeline.load_topic()
    assert pipeline.read_ids() == [0, 1, 2, 3, 4]


@slow_on_clickhouse
def test_added_column_is_null_in_earlier_rows(pipeline: Pipeline) -> None:
    pipeline.produce_people([0], age=30)
    pipeline.load_topic()
    pipeline.tables["people"]["columns"] = COLUMNS | {"age": "integer"}
    pipeline.produce_people([1], age=31)
    pipeline.load_topic()
    assert sorted(pipeline.target.read_rows("people", ["id", "age"])) == [(0, None), (1, 31)]


def test_invalid_and_unparsable_messages_are_stored_as_rejects(pipeline: Pipeline) -> None:
    events = build_events("Person", [0, "two", 4])
    pipeline.topic.produce([*events, Message("<xml/>", partition=0)])

    report = pipeline.load_topic()
    pipeline.load_topic()

    assert (report["tables"][0]["rejected"], report["topic"]["rejected"]) == (1, 1)
    assert pipeline.read_ids() == [0, 4]
    invalid, unparsable = sorted(pipeline.target.read_rejects("people"), key=lambda reject: reject["row"]["offset"])
    assert_contains(invalid["reason"], "two", "bigint")
    assert (invalid["row"]["partition"], invalid["row"]["offset"]) == (0, 1)
    assert json.loads(invalid["row"]["value"]) == events[1].value
    assert_contains(unparsable["reason"], "JSON")
    assert unparsable["row"]["value"] == "<xml/>"


def test_exceeding_max_rejects_fails_only_that_table(pipeline: Pipeline) -> None:
    pipeline.add_orders_table()
    pipeline.tables["people"]["max_rejects"] = 0
    pipeline.topic.produce([*build_events("Person", [0, "two"]), *build_events("Order", [1])])

    people, orders = pipeline.call_command("run", "--json").expect(1).report["tables"]

    assert (people["state"], orders["state"]) == ("failed", "succeeded")
    assert_contains(people["error"], "max_rejects", "two")
    assert (pipeline.read_ids(), pipeline.read_ids("orders")) == ([], [1])
    pipeline.tables["people"]["max_rejects"] = 1
    pipeline.load_topic()
    assert (pipeline.read_ids(), pipeline.read_ids("orders")) == ([0], [1])


def test_follow_loads_new_messages_and_updates_the_group(pipeline: Pipeline) -> None:
    topic = pipeline.topic
    pipeline.job_keys |= {"group": topic.name, "commit_interval": "100ms"}
    pipeline.produce_people([0, 1])
    run = pipeline.tailrace.start_run(pipeline.build_job(), "--follow")
    run.wait_for(lambda: len(pipeline.read_ids()) >= 2, "2 rows in people")
    pipeline.produce_people([2, 3])
    run.wait_for(lambda: topic.get_group_offsets(topic.name) == {0: 2, 1: 2}, "the group to reach 0=2,1=2")

    run.interrupt()

    assert run.wait_for_result().expect().table["rows"] == 4
    assert pipeline.read_ids() == [0, 1, 2, 3]
