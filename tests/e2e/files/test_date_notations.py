"""Dates, times and numbers in common notations get their types, and an ambiguous date is an error."""

import json

import pytest

from e2e.files.batch import Batch, File, build_file_set

TIMESTAMP = "timestamp without time zone"
TIMESTAMPTZ = "timestamp with time zone"
NANOSECONDS = "2024-01-31T10:00:00.123456789Z"
TRIMMED = ["2024-01-31 10:00:00.123456+00"]
TRIM_TIMES = {"trim_times": True}
ZONED_COLUMNS = {"columns": {"id": "integer", "v": "timestamptz"}}


def build_csv(*values: str, first_id: int = 0) -> str:
    return "id;v\n" + "".join(f"{row_id};{value}\n" for row_id, value in enumerate(values, first_id))


def build_json_file(values: list, keys: dict, existing: str | None = None) -> File:
    lines = (json.dumps({"id": row_id, "v": value}) for row_id, value in enumerate(values))
    return File("\n".join(lines), keys, "a.jsonl", existing)


# Exceeds the 500-row sample used for layout detection.
AMBIGUOUS_ROW_COUNT = 600
LATE_UNAMBIGUOUS_CSV = build_csv(*["01/02/2024"] * AMBIGUOUS_ROW_COUNT, "13/02/2024")
LATE_UNAMBIGUOUS_DATES = ["2024-02-01"] * AMBIGUOUS_ROW_COUNT + ["2024-02-13"]

# Case name to (file, expected type of column `v`, expected values of `v` as text).
LOADED = {
    "month_first": (File(build_csv("1/2/2024", "5/31/2024")), "date", ["2024-01-02", "2024-05-31"]),
    "day_first": (File(build_csv("01/02/2024", "31/05/2024")), "date", ["2024-02-01", "2024-05-31"]),
    "hyphens": (File(build_csv("01-02-2024", "31-05-2024")), "date", ["2024-02-01", "2024-05-31"]),
    "year_first": (File(build_csv("2024/01/31", "2024/1/2")), "date", ["2024-01-31", "2024-01-02"]),
    "month_names": (
        File(build_csv("31 Jan 2024", "1-FEB-2024", "Mar 3, 2024")),
        "date",
        ["2024-01-31", "2024-02-01", "2024-03-03"],
    ),
    "dates_among_times": (
        File(build_csv("5/31/2024", "5/31/2024 1:02:03 PM")),
        TIMESTAMP,
        ["2024-05-31 00:00:00", "2024-05-31 13:02:03"],
    ),
    "noon_and_midnight": (
        File(build_csv("5/31/2024 12:00 AM", "5/31/2024 12:30:00 pm", "5/31/2024 23:59")),
        TIMESTAMP,
        ["2024-05-31 00:00:00", "2024-05-31 12:30:00", "2024-05-31 23:59:00"],
    ),
    "existing_date_column": (File(build_csv("31/05/2024"), existing_columns="id int, v date"), "date", ["2024-05-31"]),
    "existing_text_column": (File(build_csv("01/02/2024"), existing_columns="id int, v text"), "text", ["01/02/2024"]),
    "stated_order": (File(build_csv("01/02/2024"), {"date_format": "%m/%d/%Y"}), "date", ["2024-01-02"]),
    "proved_by_another_column": (File("id;v;w\n1;01/02/2024;31/05/2024\n"), "date", ["2024-02-01"]),
    "proved_late": (File(LATE_UNAMBIGUOUS_CSV), "date", LATE_UNAMBIGUOUS_DATES),
    "proved_in_another_split": (File(LATE_UNAMBIGUOUS_CSV, {"split_rows": 200}), "date", LATE_UNAMBIGUOUS_DATES),
    "order_per_file": (
        build_file_set(
            {"a.csv": build_csv("1/2/2024", "5/31/2024"), "b.csv": build_csv("1/2/2024", "31/5/2024", first_id=2)}
        ),
        "date",
        ["2024-01-02", "2024-05-31", "2024-02-01", "2024-05-31"],
    ),
    "not_dates": (File(build_csv("31/02/2024", "45/67/2024")), "text", ["31/02/2024", "45/67/2024"]),
    "nan_among_decimals": (File(build_csv("1.5", "NaN")), "numeric", ["1.5", "NaN"]),
    "nan_among_integers": (File(build_csv("1", "NaN", "2")), "numeric", ["1", "NaN", "2"]),
    "nan_among_words": (File(build_csv("Ann", "NaN", "Nan")), "text", ["Ann", "NaN", "Nan"]),
    "trimmed_csv": (File(build_csv(NANOSECONDS), TRIM_TIMES | ZONED_COLUMNS), TIMESTAMPTZ, TRIMMED),
    "trimmed_json": (build_json_file([NANOSECONDS], TRIM_TIMES | ZONED_COLUMNS), TIMESTAMPTZ, TRIMMED),
    "trimmed_json_into_target": (
        build_json_file([NANOSECONDS], TRIM_TIMES, "id int, v timestamptz"),
        TIMESTAMPTZ,
        TRIMMED,
    ),
    "epoch_of_a_json_column": (
        build_json_file([44_582_400_000_000], ZONED_COLUMNS | {"epoch": {"v": "microseconds"}}),
        TIMESTAMPTZ,
        ["1971-06-01 00:00:00+00"],
    ),
}
# Case name to (file, expected error fragment).
REFUSED = {
    "ambiguous": (File(build_csv("01/02/2024", "03/04/2024")), "date_format"),
    "ambiguous_hyphens": (File(build_csv("01-02-2024 10:00"), existing_columns="id int, v timestamp"), "date_format"),
    "both_orders": (File(build_csv("5/31/2024", "31/5/2024"), existing_columns="id int, v date"), "date_format"),
    "proved_only_by_another_file": (
        build_file_set({"a.csv": build_csv("5/31/2024"), "b.csv": build_csv("1/2/2024")}),
        "date_format",
    ),
    "ambiguous_json": (build_json_file(["01/02/2024"], {}, "id int, v date"), "01/02/2024"),
    "untrimmed_json": (build_json_file([NANOSECONDS], ZONED_COLUMNS), "trim_times"),
}
FILES = {case: file for case, (file, *_) in (LOADED | REFUSED).items()}


@pytest.mark.parametrize("case", LOADED)
def test_types_are_inferred_and_values_parsed(batch: Batch, case: str) -> None:
    _, expected_type, expected_texts = LOADED[case]
    file_source = batch.assert_loaded(case)
    assert (file_source.get_column_types(case)["v"], file_source.fetch_text_values("v", case)) == (
        expected_type,
        expected_texts,
    )


@pytest.mark.parametrize("case", REFUSED)
def test_the_error_names_the_cause(batch: Batch, case: str) -> None:
    batch.assert_failed(case, REFUSED[case][1])
