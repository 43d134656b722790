"""Numeric timestamps have one epoch unit per column, and `trim_times` truncates excess precision."""

from typing import Any

import pytest

from e2e.kafka.events import Events, on_both_targets_if_slow
from harness import Message
from harness.assertions import assert_contains

NOON = "2024-03-10 12:00:00"
NOON_SECONDS = 1_710_072_000
NOON_MICROSECONDS = NOON_SECONDS * 10**6
# As milliseconds this is in the year 3382.
MICROSECONDS_IN_1971 = 44_582_400_000_000
# As milliseconds this is in 1972.
DAY_IN_MICROSECONDS = 86_400_000_000


def send_times(events: Events, *values: Any, partition: int = 0) -> None:
    events.send(Message({"at": value}, partition=partition) for value in values)


def read_times(events: Events, column: str = "at") -> list[str]:
    query = f"select {column}::text from people where {column} is not null order by _partition, _offset"
    with events.target.connect() as connection:
        connection.execute("set timezone = 'UTC'")
        return [text for (text,) in connection.execute(query)]


@on_both_targets_if_slow
def test_each_column_gets_the_unit_that_fits_all_its_values(events: Events) -> None:
    # Column name to (type, expected text by input number).
    cases: dict[str, tuple[str, dict[Any, str]]] = {
        "alone_in_1971": ("timestamp", {MICROSECONDS_IN_1971: "1971-06-01 00:00:00"}),
        "seconds": ("timestamp", {-1: "1969-12-31 23:59:59", NOON_SECONDS + 0.25: f"{NOON}.25"}),
        "milliseconds": (
            "timestamptz",
            {
                86_400_000: "1970-01-02 00:00:00+00",
                1_710_072_000_123: f"{NOON}.123+00",
                100_000_000_000: "1973-03-03 09:46:40+00",
                -631_152_000_001: "1949-12-31 23:59:59.999+00",
            },
        ),
        "microseconds": (
            "timestamp",
            {
                MICROSECONDS_IN_1971: "1971-06-01 00:00:00",
                -DAY_IN_MICROSECONDS: "1969-12-31 00:00:00",
                NOON_MICROSECONDS + 123_456: f"{NOON}.123456",
            },
        ),
        "nanoseconds": ("timestamp", {0: "1970-01-01 00:00:00", 1_710_072_000_123_456_000: f"{NOON}.123456"}),
        "open_ended": ("timestamp", {NOON_SECONDS: NOON, 253_402_214_400: "9999-12-31 00:00:00"}),
        "in_strings": ("timestamp", {"86400000": "1970-01-02 00:00:00", "1710072000000": NOON}),
        "date_in_days": ("date", {19_792: "2024-03-10", -1: "1969-12-31", 2_932_896: "9999-12-31"}),
        "date_in_seconds": ("date", {86_400: "1970-01-02", 1_710_028_800: "2024-03-10"}),
        "date_in_milliseconds": ("date", {86_400_000: "1970-01-02", 1_710_028_800_000: "2024-03-10"}),
    }
    columns = {column: data_type for column, (data_type, _) in cases.items()}
    events.disable_routing(columns=columns | {"in_array": "timestamp[]"})
    events.send(Message({column: value}, partition=0) for column, (_, values) in cases.items() for value in values)
    events.send([Message({"in_array": [DAY_IN_MICROSECONDS, NOON_MICROSECONDS]}, partition=0)])

    events.load()

    assert events.fetch_rejects() == []
    expected = {column: list(values.values()) for column, (_, values) in cases.items()}
    assert {column: read_times(events, column) for column in cases} == expected
    assert read_times(events, "in_array") == [f'{{"1970-01-02 00:00:00","{NOON}"}}']


@pytest.mark.parametrize("partition", [0, 1], ids=["same partition", "other partition"])
def test_a_later_run_keeps_the_unit(events: Events, partition: int) -> None:
    events.disable_routing(columns={"at": "timestamp"})
    send_times(events, NOON_MICROSECONDS)
    events.load()
    send_times(events, DAY_IN_MICROSECONDS, partition=partition)
    events.load()
    assert read_times(events) == [NOON, "1970-01-02 00:00:00"]


def test_a_value_in_another_unit_is_rejected(events: Events) -> None:
    events.disable_routing(columns={"at": "timestamp"})
    send_times(events, NOON_SECONDS * 1000)
    events.load()
    send_times(events, NOON_MICROSECONDS, NOON_SECONDS, NOON_SECONDS * 1000)
    events.load()
    assert (read_times(events), events.fetch_rejected_offsets()) == ([NOON, NOON], [(0, 1), (0, 2)])
    assert all("`epoch" in reject["reason"] for reject in events.fetch_rejects())


def test_epoch_and_a_replay_correct_a_wrong_unit(events: Events) -> None:
    events.disable_routing(columns={"at": "timestamp"})
    send_times(events, DAY_IN_MICROSECONDS)
    events.load()
    send_times(events, NOON_MICROSECONDS)
    events.load()
    assert events.fetch_rejected_offsets() == [(0, 1)]

    events.tables["people"]["epoch"] = {"at": "microseconds"}
    events.load("--offsets", "earliest")
    assert (read_times(events), events.fetch_rejects()) == (["1970-01-02 00:00:00", NOON], [])


def test_epoch_sets_a_unit_for_each_column(events: Events) -> None:
    columns = {"born": "timestamp", "audit.seen": "timestamp", "day": "date", "unstated": "timestamp"}
    events.disable_routing(columns=columns, epoch={"born": "microseconds", "audit_seen": "milliseconds", "day": "days"})
    events.send([{"born": 86_400_000, "audit": {"seen": 86_400_000}, "day": 1, "unstated": NOON_SECONDS}])
    events.load()
    assert events.target.fetch_rows("select born::text, audit_seen::text, day::text, unstated::text from people") == [
        ("1970-01-01 00:01:26.4", "1970-01-02 00:00:00", "1970-01-02", NOON)
    ]


def test_epoch_for_an_unknown_column_is_an_error(events: Events) -> None:
    events.disable_routing(columns={"born": "timestamp"}, epoch={"bron": "seconds"})
    result = events.call("run")
    assert result.code != 0
    assert_contains(result.stderr, "`epoch`", "bron")


@on_both_targets_if_slow
def test_trim_times_loads_nanoseconds(events: Events) -> None:
    nanoseconds = "2024-01-31T10:00:00.123456789Z"
    columns = {"zoned": "timestamptz", "plain": "timestamp", "coarse": "timestamp(3)", "counted": "timestamp"}
    events.disable_routing(columns=columns | {"listed": "timestamp[]", "clock": "time", "kept": "text"})
    fields = dict.fromkeys(["zoned", "plain", "coarse", "kept"], nanoseconds)
    events.send([fields | {"counted": 1_706_695_200_123_456_789, "listed": [nanoseconds], "clock": "10:00:00.9999999"}])
    events.load()
    assert (events.target.count_rows("people"), len(events.fetch_rejects())) == (0, 1)

    events.tables["people"]["trim_times"] = True
    events.load("--offsets", "rejects")

    trimmed = "2024-01-31 10:00:00.123456"
    expected = {
        "zoned": [f"{trimmed}+00"],
        "plain": [trimmed],
        "coarse": ["2024-01-31 10:00:00.123"],
        "counted": [trimmed],
        "listed": [f'{{"{trimmed}"}}'],
        "clock": ["10:00:00.999999"],
        "kept": [nanoseconds],
    }
    assert ({column: read_times(events, column) for column in expected}, events.fetch_rejects()) == (expected, [])
