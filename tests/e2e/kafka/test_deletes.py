"""Which tables a tombstone applies to, and where the key of a delete event is read from."""

import json
from typing import Any

import pytest

from e2e.kafka.events import (
    COLUMNS,
    NEW_YEAR,
    Events,
    build_order_events,
    build_person_events,
    get_table_report,
    on_both_targets_if_slow,
)
from harness import Message
from harness.assertions import assert_contains

MERGE = {"mode": "merge", "key": "id"}


def build_tombstone(id: int, **message: Any) -> Message:
    return Message(None, key=str(id), partition=id % 2, timestamp=NEW_YEAR + 60_000, **message)


def send_shared_key(events: Events) -> None:
    """Sends ids 7 and 8 for both merge tables, then a tombstone for 7 (partition 1, offset 2) with no aggregate."""
    events.tables["people"] |= MERGE
    events.tables["orders"] |= MERGE
    events.send(build_person_events([7, 8]), build_order_events([7, 8]), [build_tombstone(7)])


@on_both_targets_if_slow
def test_an_ambiguous_tombstone_is_rejected_until_the_job_names_its_table(events: Events) -> None:
    send_shared_key(events)

    events.load()

    for table in ("people", "orders"):
        assert (events.fetch_ids(table), events.fetch_rejected_offsets(table)) == ([7, 8], [(1, 2)])
        assert_contains(events.fetch_rejects(table)[0]["reason"], "`tombstones")
    events.assert_raw_table_complete()
    events.tables["orders"]["tombstones"] = True
    events.load("--offsets", "rejects")
    assert (events.fetch_ids("people"), events.fetch_ids("orders"), events.fetch_rejects("orders")) == ([7, 8], [8], [])


def test_a_tombstone_stays_ambiguous_in_a_run_of_one_table(events: Events) -> None:
    send_shared_key(events)
    events.load("--table", "Person")
    assert (events.fetch_ids(), events.fetch_rejected_offsets()) == ([7, 8], [(1, 2)])


def test_a_tombstone_for_another_table_is_ignored_in_a_run_of_one_table(events: Events) -> None:
    send_shared_key(events)
    events.tables["orders"]["tombstones"] = True
    events.load("--table", "Person")
    assert (events.fetch_ids(), events.fetch_rejects()) == ([7, 8], [])


@pytest.mark.parametrize(
    ("defaults", "people_keys", "expected_people", "expected_orders"),
    [
        ({}, {"tombstones": True}, [8], [7, 8]),
        ({"tombstones": True}, {}, [8], [8]),
        ({"tombstones": True}, {"tombstones": False}, [7, 8], [8]),
        ({"tombstones": False}, {}, [7, 8], [7, 8]),
    ],
    ids=["one table", "every table", "all but one", "no table"],
)
def test_the_tombstones_key_selects_the_tables_that_apply_them(
    events: Events,
    defaults: dict[str, bool],
    people_keys: dict[str, bool],
    expected_people: list[int],
    expected_orders: list[int],
) -> None:
    events.tables["journal"] = dict(events.tables["people"])
    send_shared_key(events)
    events.tables["people"] |= people_keys
    events.load(defaults=defaults)
    assert (events.fetch_ids("people"), events.fetch_ids("orders")) == (expected_people, expected_orders)
    assert (events.fetch_ids("journal"), events.fetch_rejects("people"), events.fetch_rejects("orders")) == (
        [7, 8],
        [],
        [],
    )


def test_a_routing_header_overrides_the_tombstones_key(events: Events) -> None:
    events.tables["people"] |= MERGE | {"tombstones": True}
    events.tables["orders"] |= MERGE | {"tombstones": False}
    events.send(build_person_events([7]), build_order_events([7]), [build_tombstone(7, headers={"kind": "Order"})])
    events.load(route_by=["header:kind", "type"])
    assert (events.fetch_ids("people"), events.fetch_ids("orders")) == ([7], [])


def test_the_only_merge_table_applies_tombstones(events: Events) -> None:
    events.tables["people"] |= MERGE
    events.send(build_person_events([7, 8]), build_order_events([7]), [build_tombstone(7)])
    events.load()
    assert (events.fetch_ids("people"), events.fetch_ids("orders"), events.fetch_rejects()) == ([8], [7], [])


def test_without_route_by_every_merge_table_applies_tombstones(events: Events) -> None:
    events.keys = {"payload": "data"}
    events.tables = {name: MERGE | {"columns": COLUMNS} for name in ("people", "copy")}
    events.send(build_person_events([7, 8]), [build_tombstone(7)])
    events.load()
    assert (events.fetch_ids("people"), events.fetch_ids("copy"), events.fetch_rejects()) == ([8], [8], [])


def send_changes(events: Events, *changes: dict[str, Any]) -> None:
    events.send(Message(change, partition=0) for change in changes)


@on_both_targets_if_slow
@pytest.mark.parametrize(("payload", "previous"), [("after", "before"), ("new", "old")])
def test_a_delete_without_a_payload_has_its_key_in_the_previous_row(
    events: Events, payload: str, previous: str
) -> None:
    events.disable_routing(**MERGE, columns=COLUMNS, delete_when={"op": "d"})
    send_changes(events, *({"op": "c", previous: None, payload: {"id": id, "name": "x"}} for id in range(1, 6)))
    events.load(payload=payload)
    send_changes(
        events,
        {"op": "d", previous: {"id": 1, "name": "x"}, payload: None},
        {"op": "d", previous: {"id": 2}},
        {"op": "d", previous: json.dumps({"id": 3}), payload: None},
        {"op": "u", previous: {"id": 4, "name": "x"}, payload: {"id": 4}},
        {"op": "u", previous: {"id": 5, "name": "x"}, payload: None},
        {"op": "d", previous: None, payload: None},
    )

    assert get_table_report(events.load(payload=payload), "people")["deleted"] == 3

    # Only a delete is read from the previous row.
    assert (events.fetch_names(), events.fetch_rejected_offsets()) == ([(4, None), (5, "x")], [(0, 9), (0, 10)])


def test_a_nested_envelope_has_the_previous_row_beside_its_payload(events: Events) -> None:
    events.target.execute("create table model (person_id bigint, name text)")
    like = events.target.qualify_table("model")
    events.disable_routing(mode="merge", key="person_id", like=like, delete_when={"payload.op": "d"})
    send_changes(
        events,
        *({"payload": {"op": "c", "after": {"personId": id, "name": "x"}}} for id in (1, 2)),
        {"payload": {"op": "d", "before": {"personId": 1}, "after": None}},
    )
    events.load(payload="payload.after")
    assert (events.target.fetch_column("select person_id from people"), events.fetch_rejects()) == ([2], [])


def test_an_appended_delete_has_the_values_of_the_previous_row(events: Events) -> None:
    events.disable_routing(columns=COLUMNS, delete_when={"op": "d"})
    row = {"id": 1, "name": "x"}
    send_changes(events, {"op": "c", "before": None, "after": row}, {"op": "d", "before": row, "after": None})
    events.load(payload="after")
    loaded = events.target.fetch_rows("select id, name, _deleted from people order by _offset")
    assert loaded == [(1, "x", False), (1, "x", True)]
