"""Directories named `name=value` are columns, and `where` skips files by them."""

from datetime import date

import pytest

from e2e.files.batch import Batch, build_file_set
from e2e.files.file_source import WRITERS, FileSource, build_csv, build_parquet
from e2e.files.stores import all_stores
from harness.assertions import assert_contains
from harness.file_formats import encode_parquet

JAN_1 = date(2024, 1, 1)
JAN_2 = date(2024, 1, 2)
NOT_PARQUET = b"opening this file fails the load"


def build_partitions(*directories: str) -> dict[str, bytes]:
    """Builds one single-row Parquet file in each of `directories`, with ids starting at 1."""
    return {f"{name}/a.parquet": encode_parquet({"id": [row_id]}) for row_id, name in enumerate(directories, 1)}


DAYS = build_partitions("day=2024-01-01", "day=2024-01-02")
MONTHS = build_partitions("month=9", "month=10", "month=__HIVE_DEFAULT_PARTITION__")
FIXED_GLOB = "day=2024-01-01/*.parquet"

# Case name to (files, expected rows).
LOADED = {
    "existing_target": (build_file_set(DAYS, existing_columns="id int, day date"), [(1, JAN_1), (2, JAN_2)]),
    "inferred_date": (build_file_set(DAYS), [(1, JAN_1), (2, JAN_2)]),
    "stated_type": (
        build_file_set(DAYS, {"columns": {"id": "integer", "day": "text"}}),
        [(1, "2024-01-01"), (2, "2024-01-02")],
    ),
    "left_out_by_columns": (build_file_set(DAYS, {"columns": {"id": "integer"}}), [(1,), (2,)]),
    "only_partition_selected": (build_file_set(DAYS, {"select": ["day"]}), [(JAN_1,), (JAN_2,)]),
    "renamed": (
        build_file_set(DAYS, {"rename": {"day": "sold_on"}}, "id int, sold_on date"),
        [(1, JAN_1), (2, JAN_2)],
    ),
    "upper_case": (
        build_file_set(build_partitions("DAY=2024-01-01"), existing_columns="id int, day date"),
        [(1, JAN_1)],
    ),
    "underscore_name": (build_file_set(build_partitions("_day=2024-01-01")), [(1, JAN_1)]),
    "default_partition": (build_file_set(MONTHS), [(1, 9), (2, 10), (3, None)]),
    "leading_zeros": (build_file_set(build_partitions("shop=007", "shop=12")), [(1, "007"), (2, "12")]),
    "padded_month_into_integer": (
        build_file_set(build_partitions("month=01"), {"columns": {"id": "integer", "month": "integer"}}),
        [(1, 1)],
    ),
    "percent_encoded": (
        build_file_set(build_partitions("v=a%2Fb%3Dc%25", "v=%D0%AF 1+1", "v=Тверь")),
        [(1, "a/b=c%"), (2, "Я 1+1"), (3, "Тверь")],
    ),
    "nested": (
        build_file_set(build_partitions("year=2024/region=north", "year=2023/batch/region=south")),
        [(1, 2024, "north"), (2, 2023, "south")],
    ),
    "text_in_the_last_of_many": (
        build_file_set(build_partitions(*(f"shop={number}" for number in range(10, 30)), "shop=web")),
        [*((number - 9, str(number)) for number in range(10, 30)), (21, "web")],
    ),
    "also_in_the_file": (
        build_file_set({"day=2024-01-01/a.parquet": encode_parquet({"id": [1], "day": [JAN_1]})}),
        [(1, JAN_1)],
    ),
    "equals_sign_in_a_file_name": (build_file_set({"day=1.parquet": encode_parquet({"id": [1]})}), [(1,)]),
    "headerless_csv": (
        build_file_set({"day=2024-01-01/a.csv": "1,x\n"}, {"header": False}, "id int, day date, note text"),
        [(1, JAN_1, "x")],
    ),
    **{
        f"format_{extension}": (
            build_file_set({f"day=2024-01-01/a.{extension}": write([1])}),
            [(1, "заказ 1", JAN_1)],
        )
        for extension, write in WRITERS.items()
    },
    "fixed_part_unused": (build_file_set(DAYS, glob=FIXED_GLOB), [(1,)]),
    "fixed_part_in_target": (build_file_set(DAYS, existing_columns="id int, day date", glob=FIXED_GLOB), [(1, JAN_1)]),
    "fixed_part_in_select": (build_file_set(DAYS, {"select": ["id", "day"]}, glob=FIXED_GLOB), [(1, JAN_1)]),
    "fixed_part_in_columns": (
        build_file_set(DAYS, {"columns": {"id": "integer", "day": "date"}}, glob="day=2024-01-01/a.parquet"),
        [(1, JAN_1)],
    ),
}

# `where` expression to the ids that it selects from MONTHS.
FILTERS = {
    "month = 10": [2],
    "month > 9": [2],
    "month <> 9": [2],
    "month in (9, 11)": [1],
    "month between 2 and 10 and id > 1": [2],
    "month is null": [3],
    "month is not null": [1, 2],
}
FILES = {
    **{case: file for case, (file, _) in LOADED.items()},
    **{f"where_{index}": build_file_set(MONTHS, {"where": where}) for index, where in enumerate(FILTERS)},
    "invalid_value": build_file_set(build_partitions("day=yesterday"), existing_columns="id int, day date"),
}


@pytest.mark.parametrize("case", LOADED)
def test_directory_values_are_loaded(batch: Batch, case: str) -> None:
    assert batch.read_rows(case) == LOADED[case][1]


@pytest.mark.parametrize("where", FILTERS)
def test_where_compares_directory_values_by_type(batch: Batch, where: str) -> None:
    case = f"where_{list(FILTERS).index(where)}"
    assert batch.assert_loaded(case).fetch_ids(case) == FILTERS[where]


def test_a_directory_value_of_the_wrong_type_is_refused(batch: Batch) -> None:
    batch.assert_failed("invalid_value", "yesterday", "date")


@all_stores
def test_where_skips_files_without_opening_them(file_source: FileSource) -> None:
    file_source.put("in/day=2023-12-31/a.parquet", NOT_PARQUET)
    file_source.put("in/day=2024-01-01/a.parquet", build_parquet([1]))
    file_source.load("in/", mode="replace", where="day >= '2024-01-01'")
    assert file_source.fetch_rows() == [(1, "заказ 1", JAN_1)]


@pytest.mark.parametrize("keys", [{}, {"archive": "done"}], ids=["tracked", "archived"])
def test_skipped_files_are_left_for_a_later_run(file_source: FileSource, keys: dict) -> None:
    file_source.put("in/day=2024-01-01/a.csv", build_csv([1]))
    file_source.put("in/day=2024-01-02/a.csv", build_csv([2]))
    job = file_source.build_job("in/", mode="append", where="day = {{ day }}", **keys) | {"params": {"day": None}}
    file_source.tailrace.run(job, "--param", "day=2024-01-01").expect()
    assert file_source.fetch_ids() == [1]
    assert "in/day=2024-01-02/a.csv" in file_source.file_store.list_names()

    file_source.tailrace.run(job, "--param", "day=2024-01-02").expect()

    assert file_source.fetch_rows(columns="id, day") == [(1, JAN_1), (2, JAN_2)]


def test_verify_compares_directory_values(file_source: FileSource) -> None:
    file_source.target.execute("create table orders (id int, note text, day date)")
    file_source.put("in/day=2024-01-01/a.parquet", build_parquet([1]))
    file_source.load("in/")
    file_source.call("verify", "in/").expect()

    file_source.target.execute("update orders set day = null")

    assert file_source.call("verify", "in/").expect(1).table["detail"]["source_rows"] == 1


def test_a_directory_value_is_a_key(file_source: FileSource) -> None:
    file_source.keys = {"mode": "delete_insert", "key": "day", "archive": "done"}
    file_source.put("in/day=2024-01-01/a.csv", build_csv([1]))
    file_source.put("in/day=2024-01-02/a.csv", build_csv([2]))
    file_source.load("in/")
    file_source.put("in/day=2024-01-01/b.csv", build_csv([3]))

    file_source.load("in/")

    assert file_source.fetch_rows(columns="id, day") == [(2, JAN_2), (3, JAN_1)]


def test_discover_lists_the_directory_column(file_source: FileSource) -> None:
    file_source.put("in/sold_on=2024-01-01/a.parquet", build_parquet([1]))
    job_text = file_source.tailrace.call("discover", "source", "--files", "in/", "--target", "dwh").expect().stdout
    assert_contains(job_text, "sold_on: date")
