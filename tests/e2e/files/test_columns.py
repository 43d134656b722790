"""How the target's columns are determined, and how rows that do not match their types are handled."""

from decimal import Decimal

import pytest

from e2e.files.file_source import WRITERS, FileSource, build_csv, build_jsonl, build_rows
from harness import Postgres
from harness.assertions import assert_contains

# About 6 MB in total, which exceeds the sample used for type inference.
ROW_COUNT, PADDING = 6000, "." * 1000


def build_content_with_last_code(file_format: str, code: str) -> str:
    codes = [*map(str, range(ROW_COUNT)), code]
    if file_format == "csv":
        return "id,code,filler\n" + "".join(f"{n},{code},{PADDING}\n" for n, code in enumerate(codes))
    return "".join(f'{{"id": {n}, "code": {code}, "filler": "{PADDING}"}}\n' for n, code in enumerate(codes))


@pytest.mark.parametrize("file_format", WRITERS)
def test_configured_columns_set_names_order_and_types(file_source: FileSource, file_format: str) -> None:
    file_source.put(f"a.{file_format}", WRITERS[file_format](range(3)))
    file_source.load(f"a.{file_format}", columns={"Note": "varchar(20)", "ID": "smallint"})
    assert list(file_source.get_column_types().items()) == [("Note", "character varying(20)"), ("ID", "smallint")]
    assert file_source.fetch_rows(columns='"ID", "Note"') == build_rows(range(3))


def test_an_existing_target_keeps_its_types_and_gains_a_column(file_source: FileSource) -> None:
    file_source.target.execute("""create table orders ("Zip Code" text, id int, ratio float8, kept text default 'x')""")
    file_source.put("a.csv", "ID,zip_code,ratio,extra\n1,1.50,1e-3,7\n")
    file_source.load("a.csv")
    assert file_source.fetch_rows() == [("1.50", 1, 0.001, "x", 7)]
    assert file_source.get_column_types()["extra"] == "bigint"


def test_a_file_without_a_header_fills_the_target_in_order(file_source: FileSource) -> None:
    file_source.target.execute("create table orders (id int, code text, total numeric(5,2))")
    file_source.put("a.tbl", "1|12|1.5|\n")
    file_source.load("a.tbl")
    assert file_source.fetch_rows() == [(1, "12", Decimal("1.50"))]


def test_each_file_has_its_own_dialect_and_order(file_source: FileSource) -> None:
    file_source.put("in/a.csv", "id,total\n1,1.5\n")
    file_source.put("in/b.csv", "\ufeffTotal;ID\r\n2,5;2\r\n")
    file_source.put("in/c.csv", "id,total\n")
    file_source.load("in/*.csv")
    assert file_source.fetch_rows() == [(1, Decimal("1.5")), (2, Decimal("2.5"))]


def test_a_delimited_file_that_lacks_a_column(file_source: FileSource) -> None:
    file_source.put("in/a.csv", build_csv(range(3)))
    file_source.put("in/b.csv", "id\n3\n")
    file_source.load_expecting_error("in/", "b.csv", "note")


@pytest.mark.parametrize(
    ("file_format", "code", "type_name", "keys"),
    [
        ("csv", "007", "text", {}),
        ("csv", "1.50", "numeric", {"split_rows": ROW_COUNT // 4}),
        ("jsonl", "12345678901234567890123", "numeric", {}),
        pytest.param("csv", "n/a", "text", {"max_rejects": 5}, marks=pytest.mark.slow),
        pytest.param("jsonl", '"007"', "text", {}, marks=pytest.mark.slow),
    ],
)
def test_a_late_value_widens_a_new_table(
    file_source: FileSource, file_format: str, code: str, type_name: str, keys: dict
) -> None:
    file_source.put(f"a.{file_format}", build_content_with_last_code(file_format, code))
    report = file_source.load(f"a.{file_format}", **keys)
    assert (report["rows"], file_source.get_column_types()["code"]) == (ROW_COUNT + 1, type_name)
    assert file_source.fetch_text_values("code") == [*map(str, range(ROW_COUNT)), code.strip('"')]


def test_a_value_in_the_last_of_many_files_widens_a_new_table(file_source: FileSource) -> None:
    for n in range(150):
        file_source.put(f"in/{n:03}.csv", f"id,code\n{n},{'007' if n == 149 else n}\n")
    file_source.load("in/*.csv")
    assert file_source.fetch_text_values("code") == [*map(str, range(149)), "007"]


def test_a_json_key_first_seen_after_the_sample_is_loaded(file_source: FileSource) -> None:
    file_source.put("a.jsonl", build_jsonl(range(ROW_COUNT), PADDING) + f'{{"id": {ROW_COUNT}, "late": "here"}}\n')
    file_source.load("a.jsonl")
    assert file_source.fetch_text_values("late")[-2:] == [None, "here"]


def test_leading_zeros_load_into_a_numeric_column_only_if_its_type_is_configured(file_source: FileSource) -> None:
    file_source.target.execute("create table orders (id int, code bigint)")
    file_source.put("a.csv", "id,code\n1,12\n2,007\n")
    file_source.load_expecting_error("a.csv", "007", "code", "columns")
    file_source.load("a.csv", columns={"id": "integer", "code": "bigint"})
    assert file_source.fetch_rows() == [(1, 12), (2, 7)]


def test_a_value_is_not_rounded_to_fit(file_source: FileSource) -> None:
    file_source.put("a.csv", "id,total\n1,1.25\n2,1.255\n")
    file_source.load_expecting_error("a.csv", "1.255", "total", columns={"id": "integer", "total": "numeric(5,2)"})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", build_csv(range(3)) + "3,one,too many\nx4,bad id\n5,заказ 5\n"),
        ("a.jsonl", build_jsonl(range(3)) + '{"id": 3, too many\n{"id": "x4"}\n' + build_jsonl([5])),
    ],
    ids=["csv", "jsonl"],
)
def test_bad_rows_are_rejected_up_to_the_limit(file_source: FileSource, name: str, content: str) -> None:
    file_source.put(name, content)
    file_source.keys = {"columns": {"id": "integer", "note": "text"}}
    file_source.load_expecting_error(name, "max_rejects", max_rejects=1)

    report = file_source.load(name, "--run-id", "lenient", max_rejects=2)

    assert (report["rows"], report["rejected"]) == (4, 2)
    assert file_source.fetch_rows() == build_rows([0, 1, 2, 5])
    rejects = file_source.target.fetch_column(
        """select reason || "row"::text from tailrace.rejects where run_id = 'lenient'"""
    )
    assert len(rejects) == 2
    assert_contains(" ".join(rejects), "too many", "x4", name)


def test_a_character_outside_the_targets_encoding_is_rejected(
    file_source: FileSource, postgres: Postgres, schema: str
) -> None:
    database = postgres.create_database(schema, "encoding 'WIN1251' locale 'C'")
    file_source.tailrace.connections["dwh"] = database.url
    file_source.put("a.csv", "id,name\n1,Тверь\n2,Café\n")

    assert file_source.load("a.csv", into="public.orders", max_rejects=1)["rejected"] == 1

    assert database.fetch_rows("select * from orders") == [(1, "Тверь")]
