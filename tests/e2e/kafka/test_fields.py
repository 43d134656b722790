"""Which field fills a column when several names match, and how a table records the fields that a message lacks."""

import json

import pytest

from e2e.kafka.events import COLUMNS, Events, build_event, build_person_events, on_both_targets_if_slow
from harness import Message
from harness.catalog import get_column_types


@pytest.mark.parametrize("source_of_columns", ["columns", "like"])
def test_an_exact_name_takes_precedence_over_a_loose_match(events: Events, source_of_columns: str) -> None:
    events.target.execute("create table model (id integer, last_name text)")
    choices = {"columns": {"id": "integer", "last_name": "text"}, "like": events.target.qualify_table("model")}
    events.disable_routing(**{source_of_columns: choices[source_of_columns]})
    payloads = [
        {"_id": "65a1", "id": 1, "lastName": "loose", "last_name": "exact"},
        {"id": 2, "_id": "65a2", "last_name": "exact", "lastName": "loose"},
        {"id": 3, "ID": 30, "last_name": None, "lastName": "loose"},
        {"_id": {"$oid": "65a4"}, "id": 4, "lastName": "loose", "last_name": None},
        {"id": 5, "_id": None, "last_name": "exact", "LastName": None},
    ]
    events.send(Message(payload, partition=0) for payload in payloads)
    events.load()
    expected = [(1, "exact"), (2, "exact"), (3, None), (4, None), (5, "exact")]
    assert (events.target.fetch_rows("select id, last_name from people order by _offset"), events.fetch_rejects()) == (
        expected,
        [],
    )


@on_both_targets_if_slow
@pytest.mark.parametrize("mode", ["append", "merge"])
def test_an_entity_table_lists_the_columns_whose_fields_are_absent(events: Events, mode: str) -> None:
    special_character_name = 'a,"b" {c}'
    columns = COLUMNS | {"address.city": "text", special_character_name: "text"}
    events.keep_only_people_table(
        columns=columns, paths={special_character_name: "odd"}, entity="person", mode=mode, key="id"
    )
    payloads = [
        {"id": 1, "name": "x", "address": {"city": "Уфа"}, "odd": "x"},
        {"id": 2, "name": None, "address": {"city": None}, "odd": None},
        {"id": 3},
        {"id": 4, "name": "x", "address": {}, "odd": "x"},
        # A null object sets the fields inside it to null.
        {"id": 5, "name": "x", "address": None, "odd": "x"},
        json.dumps({"id": 6, "name": None, "odd": "x"}),
    ]
    events.send({"type": "Person", "data": data} for data in payloads)
    events.load()
    assert events.target.fetch_rows("select id, _absent from people order by id") == [
        (1, None),
        (2, None),
        (3, ["name", "address_city", special_character_name]),
        (4, ["address_city"]),
        (5, None),
        (6, ["address_city"]),
    ]


def test_setting_entity_adds_the_absent_column_and_a_replay_fills_it(events: Events) -> None:
    events.keep_only_people_table(columns=COLUMNS | {"phone": "text"})
    events.send(build_person_events([0]))
    events.load()
    assert "_absent" not in get_column_types(events.target, "people")
    events.keep_only_people_table(entity="person", schema_changes="fail")
    events.send(build_person_events([1]))
    events.load()
    assert events.target.fetch_column("select _absent from people order by id") == [None, ["phone"]]
    events.load("--offsets", "earliest")
    assert events.target.fetch_column("select _absent from people order by id") == [["phone"], ["phone"]]


def test_like_does_not_copy_the_list_of_absent_fields(events: Events) -> None:
    events.tables["people"]["entity"] = "person"
    events.send(build_person_events([1]), [build_event("Order", 2)])
    events.load("--table", "Person")
    events.tables["orders"] |= {"columns": None, "like": events.target.qualify_table("people")}
    events.load()
    assert events.fetch_ids("orders") == [2]
    assert "_absent" not in get_column_types(events.target, "orders")


@on_both_targets_if_slow
def test_a_new_column_is_absent_from_the_rows_loaded_before_it(events: Events) -> None:
    events.keep_only_people_table(columns={"id": "bigint"}, entity="person")
    events.send(build_person_events([0]))
    events.load()
    events.keep_only_people_table(columns=COLUMNS)
    events.send(build_person_events([1]))
    events.load()
    assert events.target.fetch_rows("select name, _absent from people order by id") == [(None, ["name"]), ("x", None)]
