"""Each value is loaded unchanged, or its message is rejected."""

import json

import pytest

from e2e.kafka.events import NEW_YEAR, Events, build_event, get_table_report, on_both_targets_if_slow
from harness import Message

REJECTED = object()
HUGE_INTEGER = "12345678901234567890123"
SIXTY_DIGITS = "12345678901234567890123456789012345.1234567890123456789012345"
NOON = "2024-03-10 12:00:00"
TEXTS = ["", "\\N", "\\.", "NULL", "a\tb\rc\nd\\e", "Ёжик \"в\" 'тумане'", "😀", " padded ", "\x01\x1f\x7f", "\n\\.\n"]

# Column type to pairs of (JSON input, expected SQL literal). Numeric timestamps in one column share an epoch
# unit; test_time_units.py covers the other units.
CASES = {
    "text": [
        *((json.dumps(text), text) for text in TEXTS),
        *((json.dumps(text, ensure_ascii=False), text) for text in TEXTS),
        ('"a\\/b"', "a/b"),
        ('"\\\\u0000"', "\\u0000"),
        ("null", None),
        ("1.50", "1.50"),
        ("true", "true"),
        ('{"a":[1,"\\n"]}', '{"a":[1,"\\n"]}'),
        ('"a\\u0000b"', REJECTED),
        ('"\\ud83d"', REJECTED),
    ],
    "varchar(3)": [('"абв"', "абв"), ('"абвг"', REJECTED), ('"ab   "', REJECTED)],
    "json": [(f'{{"b": {HUGE_INTEGER}, "a": 1.0e2}}',) * 2, ('"text"', '"text"')],
    "jsonb": [
        (f'{{"n": {HUGE_INTEGER}, "f": 0.10}}',) * 2,
        ('["\\t\\"\\\\", "ё\\u0451"]',) * 2,
        ('{\n\t"a": 1\r\n}', '{"a": 1}'),
        ('"text"', '"text"'),
        ("null", None),
    ],
    "numeric": [
        (SIXTY_DIGITS, SIXTY_DIGITS),
        (f'"{HUGE_INTEGER}"', HUGE_INTEGER),
        ("1.10", "1.10"),
        ("-1.5E+3", "-1500"),
        ('"abc"', REJECTED),
        ("[1]", REJECTED),
    ],
    "numeric(5,2)": [("1.5", "1.50"), ("1.230", "1.23"), ("1.234", REJECTED), ("1e-3", REJECTED), ("1000", REJECTED)],
    "integer": [
        ('"42"', "42"),
        ("-2147483648", "-2147483648"),
        ("7.0", "7"),
        ("1e3", "1000"),
        ("2147483648", REJECTED),
        ("1.5", REJECTED),
        ('""', REJECTED),
        ("true", REJECTED),
        ("{}", REJECTED),
    ],
    "bigint": [("9007199254740993",) * 2, ("9223372036854775807",) * 2, ("9223372036854775808", REJECTED)],
    "double precision": [("0.30000000000000004",) * 2, ("-0.0", "-0"), ('"NaN"', "NaN"), ("1e400", REJECTED)],
    "boolean": [("true", "t"), ("0", "f"), ("1", "t"), ('"no"', "f"), ("2", REJECTED), ('"maybe"', REJECTED)],
    "timestamptz": [
        ('"2024-03-10T12:00:00Z"', f"{NOON}+00"),
        ('"2024-03-10T15:00:00.123456+03:00"', f"{NOON}.123456+00"),
        ('"2024-03-10T15:00:00+0300"', f"{NOON}+00"),
        ('"2024-03-10T12:00Z"', f"{NOON}+00"),
        ('"2024-03-10T12:00:00"', f"{NOON}+00"),
        ("1710072000123456000", f"{NOON}.123456+00"),
        ('"2024-03-10T12:00:00.123456789Z"', REJECTED),
        ("1710072000123456789", REJECTED),
        ('"2024-02-30T00:00:00Z"', REJECTED),
        ('"01/02/2024"', REJECTED),
        ('"now"', REJECTED),
    ],
    "timestamp": [
        ('"2024-03-31T02:30:00"', "2024-03-31 02:30:00"),
        ('"2024-03-10T15:00:00+03:00"', REJECTED),
        ('"2024-03-10T12:00:00Z"', NOON),
        ("1710072000000", NOON),
    ],
    "date": [
        ('"2024-03-10"', "2024-03-10"),
        ('"2024-03-10T00:00:00Z"', "2024-03-10"),
        ("1710028800", "2024-03-10"),
        ("1710072000", REJECTED),
        ('"2024-03-10T12:00:00Z"', REJECTED),
        ('"10.03.2024"', REJECTED),
    ],
    "integer[]": [
        ('[1, null, "3"]', "{1,NULL,3}"),
        ("[]", "{}"),
        ("[[1, 2], [3, 4]]", "{{1,2},{3,4}}"),
        ("[1.5]", REJECTED),
        ("[[1], [2, 3]]", REJECTED),
        ("7", REJECTED),
    ],
    "text[]": [(json.dumps(["NULL", None, "", 'a,"b"\\', "{я}\t"]), '{"NULL",NULL,"","a,\\"b\\"\\\\","{я}\t"}')],
    "numeric(3,1)[]": [("[1.5]", "{1.5}"), ("[1.55]", REJECTED)],
    "timestamptz[]": [('[1710072000, "2024-03-10T12:00:00Z"]', f'{{"{NOON}+00","{NOON}+00"}}')],
    "bytea": [('"AAH/"', "\\x0001ff"), ('"\\\\x0001ff"', "\\x0001ff"), ('""', ""), ('"not base64!"', REJECTED)],
    "uuid": [('"A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11"', "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"), ('"a0"', REJECTED)],
    "interval": [('"1 day 02:00:00"', "1 day 02:00:00"), ('"P1DT2H"', "1 day 02:00:00")],
    "inet": [('"10.0.0.1/8"', "10.0.0.1/8"), ('"10.0.0.256"', REJECTED)],
}


def load_and_list_mismatches(events: Events, cases: dict, **keys: object) -> list[str]:
    """Loads one message for each case, into a table with one column for each type."""
    flattened_cases = [
        (f"c{index}", type_name, *case) for index, type_name in enumerate(cases) for case in cases[type_name]
    ]
    events.disable_routing(columns={column: type_name for column, type_name, *_ in flattened_cases}, **keys)
    events.topic.produce(Message(f'{{"{column}": {sent}}}', partition=0) for column, _, sent, _ in flattened_cases)
    events.tailrace.env["TZ"] = "Europe/Berlin"
    report = events.load()
    reasons = {reject["offset"]: reject["reason"] for reject in events.fetch_rejects()}
    assert get_table_report(report, "people")["rejected"] == len(reasons)
    mismatches = []
    with events.target.connect() as connection:
        connection.execute("set extra_float_digits = 3")
        for offset, (column, type_name, sent, literal) in enumerate(flattened_cases):
            actual = connection.execute(f"select {column}::text from people where _offset = {offset}").fetchall()
            expected = (
                [] if literal is REJECTED else connection.execute(f"select %s::{type_name}::text", [literal]).fetchall()
            )
            if actual != expected or (offset in reasons) != (literal is REJECTED):
                mismatches.append(
                    f"{type_name} from {sent}: expected {expected}, actual {actual}, reject: {reasons.get(offset)}"
                )
    return mismatches


@pytest.mark.parametrize(
    ("target", "load_path"),
    [
        ("postgres", "copy"),
        ("greenplum", "copy"),
        ("greenplum", "native"),
        pytest.param("greenplum", "segments", marks=pytest.mark.slow),
    ],
    indirect=["target"],
)
def test_values_are_loaded_exactly_or_are_rejected(events: Events, load_path: str) -> None:
    mismatches = load_and_list_mismatches(events, CASES, load_path=load_path)
    assert not mismatches, "\n".join(mismatches)


@pytest.mark.parametrize(
    ("unit", "number", "expected_time"),
    [
        ("milliseconds", "86400000", "1970-01-02"),
        pytest.param("days", "2", "1970-01-03", marks=pytest.mark.slow),
        pytest.param("seconds", "86400", "1970-01-02", marks=pytest.mark.slow),
        pytest.param("microseconds", "-86400000000", "1969-12-31", marks=pytest.mark.slow),
        pytest.param("nanoseconds", "86400000000000", "1970-01-02", marks=pytest.mark.slow),
    ],
)
def test_epoch_sets_the_unit(events: Events, unit: str, number: str, expected_time: str) -> None:
    cases = {"timestamp": [(number, expected_time)], "date": [(number, expected_time)], "bigint": [(number, number)]}
    assert load_and_list_mismatches(events, cases, epoch=unit) == []


@on_both_targets_if_slow
def test_the_raw_table_keeps_any_bytes(events: Events) -> None:
    text = '{"type": "Other",\r\n\t"n": ' + HUGE_INTEGER + ', "s": "\\\\N ё"}'
    sent = [(text, "ключ\t\\"), (b"\xff\xfe", b"\xc3"), (b"a\x00b", b"\x00"), ("\\x41", "\\x"), ("", ""), (None, None)]
    sent += [("\\.", "\\N")]
    events.topic.produce(Message(value, key=key, partition=0) for value, key in sent)
    events.load()
    assert events.target.fetch_rows("select value, _key from everything order by _offset") == [
        sent[0],
        ("\\xfffe", "\\xc3"),
        ("\\x610062", "\\x00"),
        ("\\x5c783431", "\\x5c78"),
        *sent[4:],
    ]


@on_both_targets_if_slow
def test_a_five_megabyte_value_loads(events: Events) -> None:
    name = "я\t" * 1_750_000
    events.topic.produce([{"type": "Person", "data": {"id": 1, "name": name}}])
    events.load()
    assert events.target.fetch_value("select name = %s from people", [name])
    assert events.target.fetch_value("select value::json -> 'data' ->> 'name' = %s from everything", [name])


def test_unusual_or_malformed_json_does_not_stop_the_load(events: Events) -> None:
    events.disable_routing(columns={"id": "integer", "extra": "jsonb"})
    deeply_nested_array = "[" * 100_000 + "]" * 100_000
    valid_messages = [
        ' \n{"id" : 0}\n',
        '{"\\u0069d": 1}',
        '{"id": 9, "id": 2}',
        '{"skipped": {"id": 9, "s": "}\\""}, "id": 3}',
    ]
    invalid_messages = [
        '{"id": 4} x',
        '{"id": 5,}',
        '{"id": 06}',
        '{"id": 7, "x": tru}',
        f'{{"id": 8, "extra": {deeply_nested_array}}}',
    ]
    events.topic.produce(
        Message(text, partition=0) for text in [*valid_messages, *invalid_messages, b'{"id": 9, "extra": "\xff"}']
    )
    events.load()
    assert events.fetch_ids() == [0, 1, 2, 3]
    assert events.fetch_rejected_offsets() == [(0, offset) for offset in range(4, 10)]


@on_both_targets_if_slow
def test_messages_with_invalid_aggregate_names_or_timestamps_reach_the_raw_table(events: Events) -> None:
    names = ['"a\\u0000b"', '"\\ud83d"', "7", '{"a": 1}', '""', json.dumps("я" * 5000)]
    events.send(Message(f'{{"type": {name}}}', partition=0) for name in names)
    # A producer that uses the wrong unit sends timestamps that are out of range for the column.
    times = [NEW_YEAR * 1000, NEW_YEAR * 1_000_000]
    events.send(
        [build_event("Person", 1, timestamp=time) for time in times], [Message("{}", headers={"kind": b"\xff\x00"})]
    )
    events.load(route_by=["header:kind", "type"])
    events.assert_raw_table_complete()
    assert events.fetch_ids() == [1, 1]


@on_both_targets_if_slow
def test_a_message_with_an_escaped_nul_can_be_loaded_from_the_rejects(events: Events) -> None:
    events.keep_only_people_table()
    events.send([build_event("Person", 0, "a\0b", key="k\\u0000")])
    events.load()
    assert events.fetch_rejected_offsets() == [(0, 0)]
    events.keep_only_people_table(
        columns={"id": "bigint", "name": "text", "whole": "text"}, paths={"name": "no", "whole": "$.data"}
    )
    events.load("--offsets", "rejects")
    assert events.target.fetch_rows("select whole, _key from people") == [
        ('{"id": 0, "name": "a\\u0000b"}', "k\\u0000")
    ]
