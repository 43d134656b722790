"""`mode: merge` keeps the newest event of each key."""

import random

import pytest

from e2e.kafka.events import (
    NEW_YEAR,
    Events,
    build_event,
    build_order_events,
    build_person_events,
    get_table_report,
    on_both_targets,
    on_both_targets_if_slow,
)
from harness import Message, quote

MERGE = {"mode": "merge", "key": "id", "delete_when": {"op": ["DELETE", "PURGE"]}}


def build_person_event(id: int | None, name: str | None, partition: int, second: int, **message: object) -> Message:
    return build_event("Person", id, name, partition=partition, timestamp=NEW_YEAR + 1000 * second, **message)


def build_tombstone(key: str, partition: int, second: int = 1000, **message: object) -> Message:
    return Message(None, key=key, partition=partition, timestamp=NEW_YEAR + 1000 * second, **message)


@on_both_targets
@pytest.mark.parametrize("load_between", [False, True], ids=["one run", "two runs"])
def test_the_newest_event_wins(events: Events, load_between: bool) -> None:
    events.keep_only_people_table(**MERGE)
    events.send(
        [
            build_person_event(1, "old", 0, 9),
            build_person_event(2, "later", 0, 9),
            build_person_event(3, "earlier", 0, 1),
            build_person_event(4, "old", 1, 1),
        ]
    )
    if load_between:
        events.load()
    events.send(
        [
            build_person_event(1, "higher offset", 0, 1),
            build_person_event(2, "earlier", 1, 1),
            build_person_event(3, "later", 1, 9),
        ]
    )
    events.send([build_person_event(4, None, 1, 2), build_person_event(None, "no key", 1, 3)])
    events.load()
    assert events.fetch_names() == [(1, "higher offset"), (2, "later"), (3, "later"), (4, None)]
    assert events.fetch_offsets("people") == [(0, 1), (0, 3), (1, 2), (1, 3)]
    assert events.fetch_rejected_offsets() == [(1, 4)]


@on_both_targets
def test_a_deleted_key_stays_deleted_until_a_newer_event(events: Events) -> None:
    events.keep_only_people_table(**MERGE)
    events.send(build_person_event(id, "saved", 0, 1) for id in range(1, 6))
    events.load()
    events.send(
        [
            build_person_event(1, None, 1, 5, op="DELETE"),
            build_person_event(2, None, 1, 5, op="PURGE"),
            build_tombstone("3", 1, 5),
        ]
    )
    events.send(
        [
            build_person_event(4, None, 1, 0, op="DELETE"),
            build_person_event(6, None, 1, 5, op="DELETE"),
            build_tombstone("7", 1, 5),
        ]
    )
    assert get_table_report(events.load(), "people")["deleted"] == 3
    assert events.fetch_ids() == [4, 5]
    assert events.target.count_rows("tailrace.deleted_keys") > 0

    # The delete events are removed from the topic, and older events for their keys arrive late.
    events.topic.delete_records({1: 6})
    events.send(
        [build_person_event(6, "late", 0, 4), build_person_event(7, "late", 0, 4), build_person_event(2, "again", 0, 6)]
    )
    events.load("--offsets", "earliest")
    assert events.fetch_names() == [(2, "again"), (4, "saved"), (5, "saved")]


def test_the_message_key_is_the_default_key(events: Events) -> None:
    events.keep_only_people_table(mode="merge")
    events.send(
        [
            build_person_event(1, "a", 0, 1, key="k"),
            build_person_event(2, "b", 0, 2, key="k"),
            build_person_event(3, "c", 0, 3, key=None),
        ]
    )
    events.send(
        [
            build_person_event(4, "d", 0, 4, key=b"\xff"),
            build_tombstone(b"\xff", 0),
            build_person_event(5, "e", 0, 5, key=b"\xfe"),
        ]
    )
    events.load()
    assert (events.fetch_names(), events.fetch_rejected_offsets()) == ([(2, "b"), (5, "e")], [(0, 2)])


@on_both_targets_if_slow
def test_keys_are_compared_as_their_types(events: Events) -> None:
    events.disable_routing(mode="merge", key=["n", "u"], columns={"n": "numeric", "u": "uuid", "name": "text"})
    events.tables["people"]["delete_when"] = {"gone": True}
    uuid = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
    first = [{"n": 1, "name": "old"}, {"n": "1.0", "u": uuid.upper(), "name": "new"}, {"n": 2}, {"n": 3, "name": "3"}]
    events.send(Message({"u": uuid} | fields, partition=0, timestamp=NEW_YEAR) for fields in first)
    events.send([Message({"n": "2.00", "u": uuid.upper(), "gone": True}, partition=1, timestamp=NEW_YEAR + 1)])
    events.load()
    events.load("--offsets", "0=earliest")
    assert events.target.fetch_column("select name from people order by n") == ["new", "3"]


def test_a_delete_needs_only_a_valid_key(events: Events) -> None:
    events.keep_only_people_table(**MERGE)
    events.send(build_person_events([0, 2]))
    events.load()
    events.target.execute("alter table people alter name set not null")
    events.send([build_event("Person", 0, None, op="DELETE")])
    events.load()
    assert (events.fetch_ids(), events.fetch_rejects()) == ([2], [])


@on_both_targets_if_slow
def test_a_rejected_event_preserves_the_previous_version(events: Events) -> None:
    events.keep_only_people_table(**MERGE)
    events.send([build_person_event(1, "good", 0, 1)])
    events.load()
    events.target.execute("alter table people add constraint polite check (name <> 'bad')")
    events.send(
        [
            build_person_event(1, "bad", 0, 2),
            build_person_event(2, "good", 0, 3),
            build_person_event(2, "bad", 0, 4),
            build_person_event(3, "bad", 0, 5),
        ]
    )
    events.load()
    assert events.fetch_names() == [(1, "good"), (2, "good")]
    events.send([build_person_event(1, "newest", 0, 6)])
    events.load()
    events.target.execute("alter table people drop constraint polite")
    events.load("--offsets", "rejects")
    assert (events.fetch_names(), events.fetch_rejects()) == ([(1, "newest"), (2, "bad"), (3, "bad")], [])


def test_a_tombstone_applies_to_each_table_with_tombstones_unless_a_header_routes_it(events: Events) -> None:
    events.tables["journal"] = dict(events.tables["people"])
    events.tables["people"] |= MERGE
    events.tables["orders"] |= MERGE
    events.send(
        build_person_events([0, 2, 4]),
        build_order_events([0, 2, 4]),
        [build_tombstone("0", 0), build_tombstone("2", 0, headers={"kind": "Order"})],
    )
    report = events.load(route_by=["header:kind", "type"], defaults={"tombstones": True})
    assert (events.fetch_ids("people"), events.fetch_ids("orders"), events.fetch_ids("journal")) == (
        [2, 4],
        [4],
        [0, 2, 4],
    )
    assert report["topic"]["unrouted"] == {}
    events.assert_raw_table_complete()


@on_both_targets_if_slow
def test_two_aggregates_merge_into_one_table(events: Events) -> None:
    events.tables["people"] |= MERGE
    events.tables["orders"] |= MERGE | {"into": events.target.qualify_table("people")}
    events.send(
        [build_event("Person", 0, "first"), build_event("Order", 0, "second"), build_event("Order", 1, "first")]
    )
    events.send([build_event("Person", 1, "second"), build_event("Person", 2), build_event("Order", 2, op="DELETE")])
    events.load()
    assert events.fetch_names() == [(0, "second"), (1, "second")]
    events.load("--table", "Person", "--offsets", "earliest")
    assert events.fetch_names() == [(0, "second"), (1, "second")]


def test_a_replay_fills_a_new_column_of_a_merged_table(events: Events) -> None:
    events.keep_only_people_table(**MERGE, columns={"id": "bigint"})
    events.send([build_event("Person", 0, "old"), build_event("Person", 0, "new")])
    events.load()
    events.keep_only_people_table(columns={"id": "bigint", "name": "text"})
    events.load("--offsets", "earliest")
    assert events.fetch_names() == [(0, "new")]


@pytest.mark.parametrize(
    "reload_arguments", [("--full-refresh",), ("--offsets", "earliest")], ids=["refresh", "replay"]
)
def test_a_wrong_delete_when_is_undone(events: Events, reload_arguments: tuple[str, ...]) -> None:
    events.keep_only_people_table(mode="merge", key="id", delete_when={"op": "SAVE"})
    events.send(build_person_events([0, 1]))
    events.load()
    assert events.fetch_ids() == []
    events.keep_only_people_table(**MERGE)
    events.load(*reload_arguments)
    assert events.fetch_ids() == [0, 1]


@on_both_targets_if_slow
def test_columns_may_have_any_name(events: Events) -> None:
    names = ["n", "t", "s", "key", "row", "target", "offset", "partition", "deleted", "version", "Имя", 'a"b', "ID"]
    columns = {f"c{index}": "integer" for index in range(len(names))}
    paths = dict(zip(names, columns, strict=True))
    events.target.execute(f"create table model ({', '.join(f'{quote(name)} integer' for name in names)})")
    events.disable_routing(like=events.target.qualify_table("model"), paths=paths, mode="merge", key=names[:-1])
    events.tables["journal"] = {"like": events.target.qualify_table("model"), "paths": paths}
    values = [dict.fromkeys(columns, 1), dict.fromkeys(columns, 2), dict.fromkeys(columns, 1) | {paths["ID"]: 3}]
    events.send([Message(value, key=str(value["c0"]), partition=0) for value in values], [build_tombstone("2", 0)])
    for arguments in [(), ("--offsets", "earliest")]:
        events.load(*arguments)
        assert (events.target.fetch_rows('select n, "ID" from people'), events.target.count_rows("journal")) == (
            [(1, 3)],
            3,
        )


def test_full_refresh_clears_the_deleted_keys(events: Events) -> None:
    events.keep_only_people_table(**MERGE)
    events.send(
        [
            build_event("Person", 0, "saved"),
            build_event("Person", 0, "deleted", op="DELETE", partition=1, timestamp=2**41),
        ]
    )
    events.load()
    events.topic.delete_records({1: 1})
    events.load("--full-refresh")
    assert events.fetch_names() == [(0, "saved")]


@on_both_targets
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_random_histories_match_a_model(events: Events, seed: int) -> None:
    """Timestamps increase within each partition, so the newest event of a key has the latest timestamp."""
    rng = random.Random(seed)
    events.keep_only_people_table(**MERGE)
    events.topic.set_partition_count(4)
    clocks = list(range(4))
    newest: dict[int, tuple[int, str | None]] = {}
    for step in range(4):
        batch = []
        for _ in range(rng.randrange(20, 120)):
            id, partition = rng.randrange(40), rng.randrange(4)
            clocks[partition] += 4 * rng.randint(1, 1 + 3 * partition)
            second = clocks[partition]
            name, message = rng.choices(
                [
                    (str(second), build_person_event(id, str(second), partition, second)),
                    (None, build_person_event(id, "deleted", partition, second, op="DELETE")),
                    (None, build_tombstone(str(id), partition, second)),
                ],
                weights=[4, 1, 1],
            )[0]
            batch.append(message)
            newest[id] = max(newest.get(id, (0, None)), (second, name), key=lambda version: version[0])
        events.send(batch)
        replay = rng.choice([None, "earliest", f"{rng.randrange(4)}=earliest"]) if step else None
        events.load("--slots", rng.choice(["2", "4", "8"]), *(["--offsets", replay] if replay else []))
        assert events.fetch_names() == [(id, name) for id, (_, name) in sorted(newest.items()) if name], f"step {step}"
        events.topic.delete_records({partition: events.topic.get_end_offsets()[partition]})
