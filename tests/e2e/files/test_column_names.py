"""How the names in files are matched to columns, and changed by `rename`."""

import pytest

from e2e.files.batch import Batch, File
from e2e.files.file_source import WRITERS, FileSource
from harness.file_formats import encode_parquet

# 36 Cyrillic letters (72 bytes), which exceeds PostgreSQL's 63-byte identifier limit.
LONG_NAME = "Наименованиеорганизациигрузополучате"
LONG_HEADER_CSV = f"id,{LONG_NAME}\n1,Вектор\n"
RENAME_NOTE = {"rename": {"note": "title"}}
ID_COLUMN = {"columns": {"id": "int"}}

# Case name to (file, expected row).
LOADED = {
    "exact_name_last": (File('{"_id": "65a1", "id": 1}', ID_COLUMN, "a.json"), {"id": 1}),
    "exact_name_first": (File('{"id": 1, "_id": "65a1"}', ID_COLUMN, "a.json"), {"id": 1}),
    "exact_name_in_csv": (File("_id,id\n65a1,1\n", ID_COLUMN), {"id": 1}),
    "exact_name_in_parquet": (File(encode_parquet({"_id": ["65a1"], "id": [1]}), ID_COLUMN, "a.parquet"), {"id": 1}),
    "both_names_inferred": (File('{"_id": "65a1", "id": 1}', name="a.json"), {"_id": "65a1", "id": 1}),
    "both_names_into_target": (
        File('{"_id": "65a1", "id": 1}', name="a.json", existing_columns="id int"),
        {"id": 1, "_id": "65a1"},
    ),
    "long_name": (File(LONG_HEADER_CSV, {"rename": {LONG_NAME: "consignee"}}), {"id": 1, "consignee": "Вектор"}),
    "long_name_left_out": (File(LONG_HEADER_CSV, {"select": ["id"]}), {"id": 1}),
    **{
        f"renamed_{extension}": (File(write([1]), RENAME_NOTE, f"a.{extension}"), {"id": 1, "title": "заказ 1"})
        for extension, write in WRITERS.items()
    },
    "swapped_names": (File("a,b\n1,2\n", {"rename": {"a": "b", "b": "a"}}), {"b": 1, "a": 2}),
    "renamed_into_target": (
        File(
            "Код,Имя\nRU,Россия\n", {"rename": {"Код": "code", "Имя": "name"}}, existing_columns="name text, code text"
        ),
        {"name": "Россия", "code": "RU"},
    ),
    "new_names_in_other_keys": (
        File(
            "Номер,note\n1,a\n2,b\n",
            {
                "rename": {"Номер": "id", "note": "title"},
                "columns": {"id": "integer", "title": "text"},
                "select": ["title", "id"],
                "where": "title = 'b'",
                "mode": "merge",
                "key": "id",
            },
        ),
        {"title": "b", "id": 2},
    ),
}
# Case name to (file, expected error fragments).
REFUSED = {
    "too_long": (File(LONG_HEADER_CSV), [LONG_NAME.lower(), "rename"]),
    "unknown_source_name": (File("id,note\n1,a\n", {"rename": {"remark": "title"}}), ["rename", "remark"]),
    "duplicate_result": (File("id,note,title\n1,a,b\n", RENAME_NOTE), ["title"]),
}
FILES = {case: file for case, (file, _) in (LOADED | REFUSED).items()}


@pytest.mark.parametrize("case", LOADED)
def test_fields_are_mapped_to_columns(batch: Batch, case: str) -> None:
    (row,) = batch.read_rows(case)
    assert dict(zip(batch.file_source.get_column_types(case), row, strict=True)) == LOADED[case][1]


@pytest.mark.parametrize("case", REFUSED)
def test_unusable_names_are_refused(batch: Batch, case: str) -> None:
    batch.assert_failed(case, *REFUSED[case][1])


def test_a_loose_match_is_not_used_when_the_exact_field_is_absent(file_source: FileSource) -> None:
    file_source.put("a.jsonl", '{"n": 1, "_id": "65a1", "id": "7"}\n{"n": 2, "_id": "65a2"}\n')
    file_source.load("a.jsonl", columns={"n": "integer", "id": "text"})
    assert file_source.fetch_rows() == [(1, "7"), (2, None)]


@pytest.mark.parametrize("content", ["id,doubled\n3,6\n", "id\n3\n"], ids=["in_the_file", "not_in_the_file"])
def test_a_generated_column_is_computed_by_the_target(file_source: FileSource, content: str) -> None:
    file_source.target.execute("create table orders (id int, doubled int generated always as (id * 2) stored)")
    file_source.put("a.csv", content)
    file_source.load("a.csv")
    assert file_source.fetch_rows() == [(3, 6)]
