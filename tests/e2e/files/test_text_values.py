"""Type inference never alters a value, and delimited text preserves every character."""

import pytest

from e2e.files.batch import Batch, File

UUID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
HUGE_INT = "12345678901234567890123"
# A shortest round-trip representation with two equally close candidates, and the output of C's `%.17g`.
FLOATS = ["105756230033219.62", "0.10000000000000001"]
TIMESTAMP, TIMESTAMPTZ = "timestamp without time zone", "timestamp with time zone"

# Case name to (input values, inferred type, expected text if it differs from the input).
INFERRED = {
    "integers": (["1", "-9223372036854775808", "9223372036854775807"], "bigint"),
    "past_bigint": (["1", "9223372036854775808", HUGE_INT], "numeric"),
    "money": (["19.90", "0.10", "5", "12345678901234567.89"], "numeric"),
    "long_fraction": (["0.1234567890123456789012345678901234567890"], "numeric"),
    "leading_zeros": (["12", "007"], "text"),
    "zeros_before_a_fraction": (["1.5", "01.10"], "text"),
    "phones": (["+79001234567", "79001234568"], "text"),
    "versions": (["1.2", "1.2.3"], "text"),
    "not_available": (["1", "n/a"], "text"),
    "words_for_null": (["NULL", "NA"], "text"),
    "ones_and_zeros": (["1", "0"], "bigint"),
    "booleans": (["true", "false"], "boolean"),
    "letters": (["t", "f", "m"], "text"),
    "country_codes": (["no", "NO"], "text"),
    "dates": (["2024-02-29", "0001-01-01"], "date"),
    "no_such_day": (["2024-02-29", "2023-02-29"], "text"),
    "slashed_dates": (["01/02/2024", "13/04/2024"], "date", ["2024-02-01", "2024-04-13"]),
    "timestamps": (["2024-03-31 02:30:00", "2024-01-01 00:00:00.000001"], TIMESTAMP),
    "nanoseconds": (["2024-01-01 00:00:00.123456789"], "text"),
    "zones": (["2024-01-01T03:00:00+03:00", "2024-01-01T00:00:00Z"], TIMESTAMPTZ, ["2024-01-01 00:00:00+00"] * 2),
    "some_with_a_zone": (["2024-01-01T03:00:00+03:00", "2024-01-01T00:00:00"], "text"),
    "uuids": ([UUID], "uuid"),
    "hashes": ([UUID.replace("-", "")], "text"),
}

# Raw CSV field to its expected value.
FIELDS = {
    "": None,
    '""': "",
    '""""': '"',
    " padded ": " padded ",
    '"a,b"': "a,b",
    '"a\r\nb\rc\n"': "a\r\nb\rc\n",
    '"\n\n"': "\n\n",
    "tab\there": "tab\there",
    "back\\slash\\": "back\\slash\\",
    '"ends in \\"': "ends in \\",
    r"\N": r"\N",
    "\\.": "\\.",
    "NULL": "NULL",
    '5" disk': '5" disk',
    '"1,5"': "1,5",
    "31.01.2024": "31.01.2024",
    "🙂 e\u0301 \u2028 \ufeff": "🙂 e\u0301 \u2028 \ufeff",
    "x" * 5_000_000: "x" * 5_000_000,
}


def build_csv_file(values, **keys) -> File:
    return File("id,v\n" + "".join(f"{n},{value}\n" for n, value in enumerate(values)), keys)


FILES = {case: build_csv_file(values) for case, (values, *_) in INFERRED.items()} | {
    "fields": build_csv_file(FIELDS, escape=""),
    "lists_beside_prices": File('id,price,v\n1,1.50,"101,102"\n2,2.25,103\n'),
    "floats": build_csv_file(FLOATS, columns={"id": "integer", "v": "double precision"}),
    "only_nulls": build_csv_file(["", ""]),
    "null_text": build_csv_file(["NA", '"NA"', "x"], null_text="NA"),
    "no_quote": build_csv_file(['"a', 'b"', '""'], quote=""),
    "nul": build_csv_file(["a\0b"]),
    "nul_replaced": build_csv_file(["a\0b"], replace_nul="?"),
    "one_column": File("v\nSmith\nJones\n"),
    "dbgen": File('1|"a|\n2|b,c|\n', {"columns": {"id": "integer", "v": "text"}}, "data.tbl"),
    "json_values": File(
        f'{{"id": 1, "big": {HUGE_INT}, "money": 19.90, "code": "007", "nested": {{"n": [{HUGE_INT}]}}, "v": ""}}\n'
        '{"id": 2, "big": 1, "money": 0.1, "code": "12", "nested": [1], "v": "\\t\\\\N\\ud83d\\ude42"}\n',
        name="data.jsonl",
    ),
}


@pytest.mark.parametrize("case", INFERRED)
def test_inference(batch: Batch, case: str) -> None:
    values, type_name, *expected_texts = INFERRED[case]
    file_source = batch.assert_loaded(case)
    assert (file_source.get_column_types(case)["v"], file_source.fetch_text_values("v", case)) == (
        type_name,
        expected_texts[0] if expected_texts else values,
    )


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        pytest.param(case, expected, id=case)
        for case, expected in {
            "fields": list(FIELDS.values()),
            "only_nulls": [None, None],
            "null_text": [None, "NA", "x"],
            "no_quote": ['"a', 'b"', '""'],
            "nul_replaced": ["a?b"],
            "dbgen": ['"a', "b,c"],
        }.items()
    ],
)
def test_texts(batch: Batch, case: str, expected: list[str | None]) -> None:
    assert batch.assert_loaded(case).fetch_text_values("v", case) == expected


def test_a_comma_separated_list_is_not_parsed_as_a_number(batch: Batch) -> None:
    case = "lists_beside_prices"
    if batch.reports[case]["state"] == "failed":
        batch.assert_failed(case, "`decimal")
    else:
        assert batch.file_source.fetch_text_values("v", case) == ["101,102", "103"]


def test_floats_formatted_by_other_programs_are_loaded_exactly(batch: Batch) -> None:
    assert batch.assert_loaded("floats").fetch_rows("floats") == list(enumerate(map(float, FLOATS)))


def test_the_error_for_a_nul_character_names_replace_nul(batch: Batch) -> None:
    batch.assert_failed("nul", "replace_nul")


def test_a_file_of_one_column(batch: Batch) -> None:
    assert batch.assert_loaded("one_column").fetch_rows("one_column") == [("Jones",), ("Smith",)]


def test_json_keeps_every_digit(batch: Batch) -> None:
    file_source = batch.assert_loaded("json_values")
    types = file_source.get_column_types("json_values")
    assert {name: (types[name], file_source.fetch_text_values(name, "json_values")) for name in types} == {
        "id": ("bigint", ["1", "2"]),
        "big": ("numeric", [HUGE_INT, "1"]),
        "money": ("numeric", ["19.90", "0.1"]),
        "code": ("text", ["007", "12"]),
        "nested": ("jsonb", [f'{{"n": [{HUGE_INT}]}}', "[1]"]),
        "v": ("text", ["", "\t\\N🙂"]),
    }
