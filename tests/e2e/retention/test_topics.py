"""`mode: history` and `deletes: mark` for a topic. Times are shown as seconds after `NEW_YEAR`."""

import random
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import pytest

from e2e.retention.orders import HISTORY, MARK, get_end_column, on_both_targets, slow_on_greenplum, with_each_retention
from harness import Message, Result, Schema, Tailrace, Topic
from harness.assertions import assert_contains, assert_table_failed
from harness.jobs import Json
from harness.markers import mark_slow
from harness.queries import Row

# 2024-01-01T00:00:00Z, in seconds.
NEW_YEAR = 1_704_067_200


def build_save(id: int, name: str, second: int, partition: int = 0) -> Message:
    return Message({"id": id, "name": name, "op": "save"}, str(id), partition, (NEW_YEAR + second) * 1000)


def build_delete(id: int, second: int, partition: int = 0) -> Message:
    return Message({"id": id, "op": "delete"}, str(id), partition, (NEW_YEAR + second) * 1000)


def build_tombstone(id: int, second: int, partition: int = 0) -> Message:
    return Message(None, str(id), partition, (NEW_YEAR + second) * 1000)


@dataclass
class People:
    """Keyword arguments are table keys, which apply to one call, on top of `keys`."""

    topic: Topic
    target: Schema
    tailrace: Tailrace
    keys: Json = field(default_factory=dict)

    def run(self, *arguments: str, **keys: Any) -> Result:
        entry = {
            "into": self.target.qualify_table("people"),
            "key": "id",
            "columns": {"id": "bigint", "name": "text"},
            "delete_when": {"op": "delete"},
        }
        job = {"source": "bus", "topic": self.topic.name, "tables": [entry | self.keys | keys]}
        return self.tailrace.run(job, *arguments)

    def load(self, *messages: Message, **keys: Any) -> Any:
        """Sends `messages`, runs the job, and returns the table's report."""
        self.topic.produce(messages)
        return self.run(**keys).expect().table

    def replay(self) -> None:
        self.run("--offsets", "earliest").expect()

    def fetch_rows(self, columns: str) -> list[Row]:
        rows = self.target.fetch_rows(f"select {columns} from people order by id, _timestamp, _offset")
        return [
            tuple(value.timestamp() - NEW_YEAR if isinstance(value, datetime) else value for value in row)
            for row in rows
        ]

    def fetch_versions(self) -> list[Row]:
        return self.fetch_rows("id, name, _valid_from, _valid_to")

    def fetch_marks(self) -> list[Row]:
        return self.fetch_rows("id, name, _deleted_at")

    def fetch_retained_rows(self) -> list[Row]:
        return self.fetch_versions() if self.keys["mode"] == "history" else self.fetch_marks()


@pytest.fixture
def people(topic: Topic, target: Schema, tailrace: Tailrace) -> People:
    return People(topic, target, tailrace, {"mode": "merge"})


MESSAGES = [
    *(build_save(id, "a", id) for id in range(1, 7)),
    # Two more versions.
    build_save(1, "b", 10),
    build_save(1, "c", 11),
    # A version, and then each kind of delete.
    build_save(2, "b", 20),
    build_delete(2, 21),
    build_save(3, "b", 30),
    build_tombstone(3, 31),
    # Each kind of delete, and then the key again.
    build_delete(4, 40),
    build_save(4, "b", 41),
    build_tombstone(5, 50),
    build_save(5, "b", 51),
    # Only the first delete of a row applies. A delete of an unknown key leaves no row.
    build_tombstone(6, 60),
    build_delete(6, 61),
    build_delete(7, 70),
    build_tombstone(8, 80),
]
EXPECTED_VERSIONS = [
    *((1, "a", 1, 10), (1, "b", 10, 11), (1, "c", 11, None)),
    *((2, "a", 2, 20), (2, "b", 20, 21)),
    *((3, "a", 3, 30), (3, "b", 30, 31)),
    *((4, "a", 4, 40), (4, "b", 41, None)),
    *((5, "a", 5, 50), (5, "b", 51, None)),
    (6, "a", 6, 60),
]
EXPECTED_MARKS = [(1, "c", None), (2, "b", 21), (3, "b", 31), (4, "b", None), (5, "b", None), (6, "a", 60)]


@pytest.mark.parametrize(
    ("target", "batch_starts"),
    [
        ("postgres", [0]),
        ("greenplum", [0, 6]),
        *mark_slow(("postgres", [0, 6]), ("greenplum", [0]), ("postgres", [0, 6, 7, 9, 11, 13, 15, 17])),
    ],
    indirect=["target"],
    ids=lambda value: value if isinstance(value, str) else f"{len(value)}_batches",
)
@with_each_retention
def test_the_result_is_independent_of_batches_and_replays(
    people: People, retention: Json, batch_starts: list[int]
) -> None:
    people.keys |= retention
    expected = EXPECTED_VERSIONS if retention == HISTORY else EXPECTED_MARKS

    for start, end in zip(batch_starts, [*batch_starts[1:], None], strict=True):
        people.load(*MESSAGES[start:end])
    assert people.fetch_retained_rows() == expected

    people.replay()
    assert people.fetch_retained_rows() == expected


@pytest.mark.slow
@slow_on_greenplum
def test_each_message_is_a_version_even_with_equal_values_and_timestamps(people: People) -> None:
    people.keys |= HISTORY
    people.load(build_save(1, "a", 5), build_save(1, "a", 5))

    people.load(build_save(1, "a", 5))
    people.replay()

    assert people.fetch_versions() == [(1, "a", 5, 5), (1, "a", 5, 5), (1, "a", 5, None)]


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [3, 1])
def test_decreasing_timestamps_give_no_negative_interval(people: People, batch_size: int) -> None:
    people.keys |= HISTORY
    messages = [build_save(1, "a", 9), build_save(1, "b", 5), build_save(1, "c", 1)]

    for start in range(0, 3, batch_size):
        people.load(*messages[start : start + batch_size])

    assert people.target.fetch_column("select name from people where _valid_to is null") == ["c"]
    assert (people.target.count_rows("people"), people.target.count_rows("people where _valid_to < _valid_from")) == (
        3,
        0,
    )


@pytest.mark.slow
@slow_on_greenplum
@with_each_retention
def test_a_late_message_in_another_partition_does_not_become_current(people: People, retention: Json) -> None:
    people.keys |= retention
    people.load(build_save(1, "a", 2), build_save(2, "a", 3), build_delete(2, 4))

    people.load(build_save(1, "late", 1, partition=1), build_save(2, "late", 1, partition=1))
    retained_rows = people.fetch_retained_rows()
    people.replay()

    assert people.fetch_retained_rows() == retained_rows
    query = f"select id, name from people where {get_end_column(retention)} is null"
    assert people.target.fetch_rows(query) == [(1, "a")]


@pytest.mark.slow
def test_a_message_that_is_older_than_the_current_version_adds_none(people: People) -> None:
    people.keys |= HISTORY
    people.load(build_save(1, "b", 2))

    people.load(build_save(1, "a", 1, partition=1), build_save(1, "c", 3, partition=1))

    assert people.fetch_versions() == [(1, "b", 2, 3), (1, "c", 3, None)]


@pytest.mark.slow
@on_both_targets
@with_each_retention
def test_a_merged_table_switches_to_a_retention(people: People, retention: Json) -> None:
    people.load(build_save(1, "a", 1), build_save(2, "a", 2), build_save(3, "a", 3))
    people.keys |= retention

    people.load(build_save(1, "b", 10), build_delete(2, 20))

    expected_versions = [(1, "a", None, 10), (1, "b", 10, None), (2, "a", None, 20), (3, "a", None, None)]
    expected_marks = [(1, "b", None), (2, "a", 20), (3, "a", None)]
    assert people.fetch_retained_rows() == (expected_versions if retention == HISTORY else expected_marks)


@pytest.mark.slow
@with_each_retention
def test_leaving_a_retention_needs_a_full_refresh(people: People, retention: Json) -> None:
    people.load(build_save(1, "a", 1), build_save(1, "b", 2), build_save(2, "a", 3), build_delete(2, 4), **retention)

    assert_table_failed(people.run(), "--full-refresh")

    people.run("--full-refresh").expect()
    assert people.fetch_rows("id, name") == [(1, "b")]


@pytest.mark.slow
@on_both_targets
@with_each_retention
def test_a_rejected_message_ends_no_version(people: People, retention: Json) -> None:
    people.keys |= retention | {"columns": {"id": "bigint", "name": "varchar(1)"}, "audit_columns": ["_run_id"]}
    people.load(build_save(1, "a", 1))

    report = people.load(build_save(1, "too long", 2), build_save(2, "a", 3), build_save(2, "too long", 4))

    assert report["rejected"] == 2
    assert people.fetch_rows(f"id, name, {get_end_column(retention)}") == [(1, "a", None), (2, "a", None)]
    assert people.target.fetch_value("select count(distinct _run_id) from people") == 2


@pytest.mark.parametrize("keys", [{"deletes": True}, HISTORY | MARK, MARK | {"mode": "append"}])
def test_conflicting_keys_are_refused(people: People, keys: Json) -> None:
    assert_contains(people.run(**keys).expect(2).stderr, "`deletes`")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "load_path"),
    [("postgres", "copy"), ("greenplum", "native"), ("greenplum", "segments")],
    indirect=["target"],
)
@with_each_retention
def test_random_messages_match_a_model(people: People, retention: Json, load_path: str) -> None:
    people.keys |= retention | {"load_path": load_path}
    generator = random.Random(17)
    versions: dict[int, list[list[Any]]] = {}
    for first_second in range(0, 6000, 2000):
        messages = []
        for second in range(first_second, first_second + 2000):
            id = generator.randrange(1000)
            if id in versions and versions[id][-1][-1] is None:
                versions[id][-1][-1] = second
            if generator.random() < 0.6:
                messages.append(build_save(id, f"v{second}", second, id % 2))
                versions.setdefault(id, []).append([id, f"v{second}", second, None])
            else:
                messages.append(generator.choice([build_delete, build_tombstone])(id, second, id % 2))
        assert people.load(*messages)["load_path"] == load_path
    expected_versions = [tuple(version) for id in sorted(versions) for version in versions[id]]
    expected_marks = [(id, versions[id][-1][1], versions[id][-1][3]) for id in sorted(versions)]
    expected = expected_versions if retention == HISTORY else expected_marks
    assert people.fetch_retained_rows() == expected

    people.replay()

    assert people.fetch_retained_rows() == expected
