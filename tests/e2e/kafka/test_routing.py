"""Routing of messages to tables, and mapping of fields to columns."""

import json
from datetime import UTC, datetime

import pytest

from e2e.kafka.events import (
    ADDED_COLUMNS,
    COLUMNS,
    Events,
    build_event,
    build_order_events,
    build_person_events,
    get_lags,
    get_table_report,
    on_both_targets,
    on_both_targets_if_slow,
)
from harness import Message
from harness.catalog import get_column_types


@on_both_targets
def test_each_message_is_in_each_of_its_tables_once(events: Events) -> None:
    events.send(
        build_person_events(range(5)),
        build_order_events(range(3)),
        [build_event("Invoice", 0), build_event("Invoice", 1)],
    )
    events.send([Message({"data": {"id": 9}}, partition=0), Message(None, key="gone", partition=1)])

    report = events.load()

    assert (events.fetch_ids("people"), events.fetch_ids("orders")) == ([0, 1, 2, 3, 4], [0, 1, 2])
    events.assert_raw_table_complete()
    assert [get_table_report(report, table)["rows"] for table in ("people", "orders", "everything")] == [5, 3, 12]
    assert report["topic"]["unrouted"] == {"Invoice": 2, "(no aggregate)": 1, "(tombstone)": 1}
    assert get_lags(report) == {0: (7, 7, 0), 1: (5, 5, 0)}
    assert set(get_column_types(events.target, "people")) == {*COLUMNS, *ADDED_COLUMNS}
    assert set(get_column_types(events.target, "everything")) == {"aggregate", "value", *ADDED_COLUMNS}
    expected_metadata = (events.topic.name, 1, 1, datetime(2024, 1, 1, 0, 0, 3, tzinfo=UTC), "3")
    assert events.target.fetch_rows(f"select {', '.join(ADDED_COLUMNS)} from people where id = 3") == [
        expected_metadata
    ]
    raw = events.target.fetch_rows("select aggregate, value from everything where _partition = 1 order by _offset")
    assert raw[1] == ("Person", json.dumps(build_event("Person", 3).value))
    assert raw[-2:] == [("Invoice", json.dumps(build_event("Invoice", 1).value)), (None, None)]

    events.send(build_person_events([5]))
    assert events.load()["rows"] == 2
    assert events.fetch_ids() == [0, 1, 2, 3, 4, 5]
    events.assert_raw_table_complete()
    loaded_rows_query = "select sum(rows) from tailrace.loads where target = %s"
    assert events.target.fetch_value(loaded_rows_query, [events.target.qualify_table("people")]) == 6


def test_an_empty_topic_gives_empty_tables(events: Events) -> None:
    assert events.load()["rows"] == 0
    assert events.target.list_tables() == ["everything", "orders", "people"]


def test_route_by_takes_the_first_of_a_list_that_is_present(events: Events) -> None:
    events.topic.produce(
        [
            Message({"meta": {"type": "Order"}, "data": {"id": 1}}, headers={"other": "x", "kind": "Person"}),
            Message({"meta": {"type": "Order"}, "type": "Person", "data": {"id": 2}}, headers={"other": "Person"}),
            Message({"data": {"id": 3}, "type": "Person"}),
            Message({"meta": {"type": None}, "type": "Person", "data": {"id": 4}}),
            Message('{"type": "P\\u0065rson", "data": {"id": 5}}'),
            Message({"type": "person", "data": {"id": 6}}),
        ]
    )
    report = events.load(route_by=["header:kind", "meta.type", "type"])
    assert (events.fetch_ids("people"), events.fetch_ids("orders")) == ([1, 3, 4, 5], [2])
    assert report["topic"]["unrouted"] == {"person": 1}


def test_without_route_by_or_columns_whole_messages_go_to_one_jsonb_column(events: Events) -> None:
    events.disable_routing()
    messages = [{"a": {"b": [1, "два"]}}, {"c": None}, [1, 2]]
    events.topic.produce(Message(message, partition=0) for message in messages)
    events.load()
    assert get_column_types(events.target, "people")["value"] == "jsonb"
    assert events.target.fetch_column("select value from people order by _offset") == messages


def test_a_job_may_have_only_a_raw_table(events: Events) -> None:
    events.send(build_person_events(range(3)))
    events.load(tables=None)
    events.assert_raw_table_complete()
    assert events.target.list_tables() == ["everything"]


def test_the_payload_may_be_json_inside_a_string(events: Events) -> None:
    events.keep_only_people_table(columns=COLUMNS | {"$.body.version": "integer"})
    inner = {"id": 1, "name": 'Пётр "I"\\'}
    bodies = [{"data": json.dumps(inner), "version": 7}, {"data": inner | {"id": 2}}, {"data": '{"id": 3'}]
    events.topic.produce(Message({"type": "Person", "body": body}, partition=0) for body in bodies)
    events.load(payload="body.data")
    assert events.target.fetch_rows("select id, name, body_version from people order by id") == [
        (1, inner["name"], 7),
        (2, inner["name"], None),
    ]
    assert events.fetch_rejected_offsets() == [(0, 2)]


def test_paths_select_fields_in_nested_objects_and_arrays(events: Events) -> None:
    columns = {"address.city": "text", "address": "jsonb", "phone": "text", "dotted": "text", "op": "text"}
    paths = {"phone": "phones[1].number", "dotted": '"a.b".c', "op": "$.op"}
    events.keep_only_people_table(columns=columns | {"Имя": "text", "desc": "text"}, paths=paths)
    full_payload = {
        "address": {"city": "Тверь"},
        "phones": [{}, {"number": "02"}],
        "a.b": {"c": "dot"},
        "a": {"b": {"c": 0}},
    }
    payloads = [
        full_payload | {"Имя": "Ия", "desc": "d", "op": "inner"},
        {"address": None, "phones": [{"number": "01"}]},
    ]
    events.topic.produce(Message({"type": "Person", "op": "outer", "data": data}, partition=0) for data in payloads)
    events.load()
    assert events.target.fetch_rows(
        'select address_city, address, phone, dotted, op, "Имя", "desc" from people order by _offset'
    ) == [
        ("Тверь", {"city": "Тверь"}, "02", "dot", "outer", "Ия", "d"),
        (None, None, None, None, "outer", None, None),
    ]


def test_like_takes_the_columns_of_another_table(events: Events) -> None:
    events.target.execute("create table model (id bigint, last_name varchar(40), paid numeric(8,2), city text)")
    events.keep_only_people_table(
        columns=None, like=events.target.qualify_table("model"), paths={"city": "address.city"}
    )
    payloads = [
        {"id": 1, "lastName": "a", "paid": 1.5, "address": {"city": "Уфа"}},
        {"id": 2, "LastName": "b", "unknown": 1},
        {"id": 3, "last_name": "c"},
    ]
    events.topic.produce({"type": "Person", "data": data} for data in payloads)
    events.load()
    assert get_column_types(events.target, "model").items() <= get_column_types(events.target, "people").items()
    assert events.target.fetch_rows("select id, last_name, paid::text, city from people order by id") == [
        (1, "a", "1.50", "Уфа"),
        (2, "b", None, None),
        (3, "c", None, None),
    ]


def test_into_is_named_after_the_topic_and_the_aggregate(events: Events) -> None:
    events.send([build_event("org.example.OrderLine", 1), build_event("org.example.Заказ", 2)])
    tables = [{"from": "org.example.OrderLine"}, {"from": "org.example.Заказ"}, {"from": "Idle", "active": False}]
    events.load(tables=tables, defaults={"into": "{schema}.src_{table}", "columns": COLUMNS})
    assert events.target.list_tables() == ["everything", "src_order_line", "src_заказ"]
    assert (events.fetch_ids("src_order_line"), events.fetch_ids("src_заказ")) == ([1], [2])
    assert "id" not in get_column_types(events.target, "everything"), "`defaults` reached the raw table"


def test_rename_and_audit_columns(events: Events) -> None:
    events.tables["people"] |= {"rename": {"_offset": "kafka_offset"}, "audit_columns": ["_run_id", "_loaded_at"]}
    raw = {
        "into": events.target.qualify_table("everything"),
        "rename": {"aggregate": "kind", "value": "body", "_key": "k"},
        "columns": {"body": "jsonb"},
    }
    events.send(build_person_events([0, 2]))
    events.load("--run-id", "first", raw=raw)
    assert events.target.fetch_rows(
        "select id, kafka_offset, _run_id, _loaded_at is not null from people order by 1"
    ) == [
        (0, 0, "first", True),
        (2, 1, "first", True),
    ]
    assert "_offset" not in get_column_types(events.target, "people")
    assert events.target.fetch_rows("select kind, body, k from everything where _offset = 1") == [
        ("Person", build_event("Person", 2).value, "2")
    ]


def test_append_records_a_delete_in_the_deleted_column(events: Events) -> None:
    events.keep_only_people_table(delete_when={"op": "DELETE"})
    events.send([build_event("Person", 0), build_event("Person", 0, op="DELETE")])
    events.load()
    assert events.target.fetch_column("select _deleted from people order by _offset") == [False, True]


def test_aggregates_may_share_a_table_and_one_may_fill_two(events: Events) -> None:
    events.tables["orders"]["into"] = events.target.qualify_table("people")
    events.tables["copy"] = {"from": "Person", "columns": {"id": "integer"}}
    events.send(build_person_events([1, 2]), build_order_events([3, 4]))
    events.load()
    events.load("--table", "Order", "--offsets", "earliest")
    assert (events.fetch_ids("people"), events.fetch_ids("copy")) == ([1, 2, 3, 4], [1, 2])


@on_both_targets_if_slow
def test_a_new_column_is_added_and_a_replay_fills_it(events: Events) -> None:
    events.keep_only_people_table(columns={"id": "integer"})
    events.send(build_person_events([1]))
    events.load()
    events.keep_only_people_table(columns=COLUMNS, schema_changes="fail")
    events.send(build_person_events([2]))
    assert "schema_changes" in events.load_expecting_error("people")
    events.keep_only_people_table(schema_changes=None)
    events.load()
    assert (events.fetch_names(), get_column_types(events.target, "people")["id"]) == ([(1, None), (2, "x")], "bigint")
    events.load("--offsets", "earliest")
    assert events.fetch_names() == [(1, "x"), (2, "x")]


def test_removing_a_column_from_the_job_requires_schema_changes_follow(events: Events) -> None:
    events.keep_only_people_table()
    events.send(build_person_events([1]))
    events.load()
    events.keep_only_people_table(columns={"id": "bigint"})
    events.send(build_person_events([2]))
    assert "name" in events.load_expecting_error("people")
    events.keep_only_people_table(schema_changes="follow")
    events.load()
    assert events.fetch_names() == [(1, "x"), (2, None)]


@pytest.mark.slow
def test_five_hundred_aggregates(events: Events) -> None:
    events.tables = {f"a{index}": {"from": f"A{index}", "columns": COLUMNS} for index in range(500)}
    events.send(build_event(f"A{id % 500}", id) for id in range(5000))
    events.load()
    union_query = " union all ".join(f"select {index} as n, id from a{index}" for index in range(500))
    assert events.target.fetch_rows(f"select id, n from ({union_query}) t order by id") == [
        (n, n % 500) for n in range(5000)
    ]
