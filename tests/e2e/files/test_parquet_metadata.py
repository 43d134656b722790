"""Parquet files with an incorrect footer row count, missing type annotations, or differing columns."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from e2e.files.batch import Batch, File, build_file_set
from e2e.files.file_source import FileSource, build_parquet, build_rows
from harness.file_formats import encode_parquet

CITY = "Тверь"


def build_miscounted_file(footer_row_count: int) -> bytes:
    """Builds a file of three rows whose footer reports `footer_row_count` rows."""
    # In Thrift's compact encoding: `num_rows` as a zigzag integer, then the header of a list of one row group.
    content = build_parquet([1, 2, 3]).replace(b"\x16\x06\x19\x1c", b"\x16%c\x19\x1c" % (footer_row_count * 2), 1)
    metadata = pq.read_metadata(pa.BufferReader(content))
    assert (metadata.num_rows, metadata.row_group(0).num_rows) == (footer_row_count, 3)
    return content


def build_binary_file(value: bytes, column_type: str | None = None, keys: dict | None = None) -> File:
    """Impala and old versions of Hive write strings as BYTE_ARRAY with no annotation."""
    content = encode_parquet({"id": [1], "city": pa.array([value], pa.binary())}, store_schema=False)
    return File(content, keys or {}, "a.parquet", column_type and f"id int, city {column_type}")


CONFIGURED_TEXT_COLUMNS = {"columns": {"id": "integer", "city": "text"}}
BINARY_CASES = {
    "into_text": (build_binary_file(CITY.encode(), "text"), CITY),
    "into_varchar": (build_binary_file(CITY.encode(), "varchar(5)"), CITY),
    "stated_text": (build_binary_file(CITY.encode(), keys=CONFIGURED_TEXT_COLUMNS), CITY),
    "filtered_text": (build_binary_file(CITY.encode(), "text", {"where": f"city = '{CITY}'"}), CITY),
    "into_bytea": (build_binary_file(CITY.encode(), "bytea"), CITY.encode()),
    "new_table": (build_binary_file(b"\xff\x00"), b"\xff\x00"),
}

OLD_FILE = encode_parquet({"id": [1]})
NEW_FILE = build_parquet([2])
EVOLVED = {"a.parquet": OLD_FILE, "b.parquet": NEW_FILE}
EVOLVED_ROWS = [(1, None), (2, "заказ 2")]
EVOLUTION_CASES = {
    "older_file_first": (build_file_set(EVOLVED), EVOLVED_ROWS),
    "older_file_last": (build_file_set({"b.parquet": OLD_FILE, "a.parquet": NEW_FILE}), EVOLVED_ROWS),
    "existing_target": (build_file_set(EVOLVED, existing_columns="id int, note text"), EVOLVED_ROWS),
    "stated_columns": (build_file_set(EVOLVED, {"columns": {"id": "integer", "note": "text"}}), EVOLVED_ROWS),
    "selected_alone": (build_file_set(EVOLVED, {"select": ["note"]}), [("заказ 2",), (None,)]),
    "where_is_null": (build_file_set(EVOLVED, {"where": "note is null"}), EVOLVED_ROWS[:1]),
    "where_equals": (build_file_set(EVOLVED, {"where": "note = 'заказ 2'"}), EVOLVED_ROWS[1:]),
    "many_older_files": (
        build_file_set({f"a{index}.parquet": OLD_FILE for index in range(20)} | {"b.parquet": NEW_FILE}),
        [(1, None)] * 20 + [(2, "заказ 2")],
    ),
}

FILES = {
    **{f"footer_{count}": File(build_miscounted_file(count), name="a.parquet") for count in (1, 50)},
    **{case: file for case, (file, _) in (BINARY_CASES | EVOLUTION_CASES).items()},
    "cp1251_bytes": build_binary_file(CITY.encode("cp1251"), "text"),
    "annotated_in_one_file": build_file_set(
        {
            "a.parquet": build_binary_file(CITY.encode()).content,
            "b.parquet": encode_parquet({"id": [2], "city": ["Омск"]}),
        }
    ),
    "absent_everywhere": build_file_set(EVOLVED, {"columns": {"id": "integer", "total": "numeric"}}),
}


def test_a_footer_of_zero_rows_does_not_empty_the_target(file_source: FileSource) -> None:
    file_source.target.execute("create table orders (id int, note text)")
    file_source.put("a.parquet", build_miscounted_file(0))
    assert file_source.call("verify", "a.parquet").expect(1).table["detail"]["source_rows"] == 3

    file_source.load("a.parquet")

    assert file_source.fetch_rows() == build_rows([1, 2, 3])


@pytest.mark.parametrize("case", ["footer_1", "footer_50"])
def test_the_row_count_comes_from_the_row_groups(batch: Batch, case: str) -> None:
    assert batch.read_rows(case) == build_rows([1, 2, 3])


@pytest.mark.parametrize("case", BINARY_CASES)
def test_unannotated_binary_follows_the_column_type(batch: Batch, case: str) -> None:
    assert batch.read_rows(case) == [(1, BINARY_CASES[case][1])]


def test_binary_is_text_where_another_file_annotates_it(batch: Batch) -> None:
    assert batch.read_rows("annotated_in_one_file") == [(1, CITY), (2, "Омск")]


def test_binary_that_is_not_utf8_is_refused_for_a_text_column(batch: Batch) -> None:
    batch.assert_failed("cp1251_bytes", "city", "UTF-8")


@pytest.mark.parametrize("case", EVOLUTION_CASES)
def test_a_column_that_one_file_lacks_is_null(batch: Batch, case: str) -> None:
    assert batch.read_rows(case) == EVOLUTION_CASES[case][1]


def test_a_configured_column_that_no_file_has_is_refused(batch: Batch) -> None:
    batch.assert_failed("absent_everywhere", "total")
