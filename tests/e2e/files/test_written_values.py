"""pyarrow, DuckDB and Tailrace itself read back exactly what was written."""

import json
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest

from e2e.files.file_sink import OUTPUT_DIRECTORY, FileSink
from e2e.files.stores import all_stores
from harness import Schema
from harness.assertions import assert_contains, assert_same_values, assert_table_failed

LONG_DECIMAL = "9" * 35 + "." + "1" * 25
TIMESTAMPS = [datetime(1969, 12, 31, 23, 59, 59, 999999), datetime(2024, 3, 31, 2, 30), datetime(9999, 12, 31)]
TEXTS = ["", "\\N", "NULL", "\\.", 'a,"b"', "a\tb\r\nc\rd\n\\", " Имя 🙂 ", "\x01\x7f"]

# Column name to (PostgreSQL type, Arrow type, DuckDB type, values).
COLUMNS = {
    "flag": ("boolean", pa.bool_(), "boolean", [True, False]),
    "small": ("smallint", pa.int16(), "smallint", [-(2**15), 2**15 - 1]),
    "medium": ("integer", pa.int32(), "integer", [-(2**31), 2**31 - 1]),
    "big": ("bigint", pa.int64(), "bigint", [-(2**63), 2**63 - 1]),
    "single": ("real", pa.float32(), "float", [0.5, 2.0**-149, 2.0**127]),
    "twice": ("double precision", pa.float64(), "double", [0.1 + 0.2, 5e-324, 1.7976931348623157e308]),
    "price": ("numeric(15,2)", pa.decimal128(15, 2), "decimal(15,2)", [Decimal("-0.05"), Decimal("9" * 13 + ".90")]),
    "wide": ("numeric(38,10)", pa.decimal128(38, 10), "decimal(38,10)", [Decimal("-" + "9" * 28 + "." + "9" * 10)]),
    'Имя, "a"': ("text", pa.string(), "varchar", TEXTS),
    "day": ("date", pa.date32(), "date", [date(1, 1, 1), date(9999, 12, 31)]),
    "clock": ("time", pa.time64("us"), "time", [time(0), time(23, 59, 59, 999999)]),
    "moment": ("timestamp", pa.timestamp("us"), "timestamp", TIMESTAMPS),
    "instant": (
        "timestamptz",
        pa.timestamp("us", "UTC"),
        "timestamptz",
        [timestamp.replace(tzinfo=UTC) for timestamp in TIMESTAMPS],
    ),
}
ROW_COUNT = len(TEXTS) + 1
EXPECTED = pa.table(
    {"id": range(ROW_COUNT)}
    | {
        name: pa.array(values + [None] * (ROW_COUNT - len(values)), arrow_type)
        for name, (_, arrow_type, _, values) in COLUMNS.items()
    }
)

CREATE_OTHER_TYPES_SQL = f"""
    create table orders as select 1 as id, {LONG_DECIMAL} as long, '\\x00ff'::bytea as bytes, 'NaN'::float8 as nan,
        '-0'::float8 as zero, '{{"n": 12345678901234567890123}}'::jsonb as doc, E'[1,\\n2]'::json as lines,
        array[1, null] as numbers, array['a,"b"', 'NULL', null, ''] as words, interval '1 mon -02:00' as span,
        'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'::uuid as code, 'ab'::char(4) as padded
"""
AS_TEXT = {"id": 1, "span": "1 mon -02:00:00", "code": "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", "padded": "ab  "}


def quote_name(name: str, quote_character: str = '"') -> str:
    return quote_character + name.replace(quote_character, quote_character * 2) + quote_character


def create_typed_table(source: Schema) -> None:
    definitions = ", ".join(f"{quote_name(name)} {postgres_type}" for name, (postgres_type, *_) in COLUMNS.items())
    source.execute(f"create table orders (id bigint primary key, {definitions})")
    with source.connect() as connection, connection.cursor().copy("copy orders from stdin") as copy:
        for row in EXPECTED.to_pylist():
            copy.write_row(list(row.values()))


def read_with_duckdb(file_sink: FileSink, file_format: str, names: list[str]) -> pa.Table:
    types = {name: "bigint" if name == "id" else COLUMNS[name][2] for name in names}
    texts = ", ".join(f"json ->> {quote_name('/' + name, chr(39))} as {quote_name(name)}" for name in types)
    reader = {
        "parquet": "read_parquet(FILES)",
        "csv": "read_csv(FILES, all_varchar = true, allow_quoted_nulls = false)",
        "jsonl": f"(select {texts} from read_json_objects(FILES, format = 'newline_delimited'))",
    }[file_format]
    casts = (
        "*"
        if file_format == "parquet"
        else ", ".join(f"{quote_name(n)}::{type_name} as {quote_name(n)}" for n, type_name in types.items())
    )
    return file_sink.query_output(f"select {casts} from {reader} order by id")


@all_stores
@pytest.mark.parametrize("file_format", ["parquet", "csv", "jsonl"])
def test_pyarrow_and_duckdb_read_the_same_values(file_sink: FileSink, file_format: str) -> None:
    create_typed_table(file_sink.source)
    file_sink.load_table(format=file_format)

    types = dict(zip(EXPECTED.column_names, EXPECTED.schema.types, strict=True))
    # pyarrow's JSON reader cannot parse dates and times, so `day` and `clock` are read as strings.
    pyarrow_table = file_sink.read_table(
        types | ({"day": pa.string(), "clock": pa.string()} if file_format == "jsonl" else {})
    )
    if file_format == "jsonl":
        rows = pyarrow_table.to_pylist()
        for row in rows:
            row["day"] = row["day"] and date.fromisoformat(row["day"])
            row["clock"] = row["clock"] and time.fromisoformat(row["clock"])
        pyarrow_table = pa.Table.from_pylist(rows, EXPECTED.schema)
    assert pyarrow_table.schema.types == EXPECTED.schema.types
    assert pyarrow_table.to_pylist() == EXPECTED.to_pylist()
    # DuckDB reads every JSON number with a fraction as a double, which keeps 15 digits.
    expected = EXPECTED.drop_columns("wide") if file_format == "jsonl" else EXPECTED
    assert read_with_duckdb(file_sink, file_format, expected.column_names).to_pylist() == expected.to_pylist()


def test_other_types_in_parquet(file_sink: FileSink) -> None:
    file_sink.source.execute(CREATE_OTHER_TYPES_SQL)
    file_sink.load_table()
    for table in (file_sink.read_table(), file_sink.query_output("from read_parquet(FILES)")):
        (row,) = table.to_pylist()
        assert (str(row.pop("nan")), str(row.pop("zero"))) == ("nan", "-0.0")
        assert row == AS_TEXT | {
            "long": LONG_DECIMAL,
            "bytes": b"\0\xff",
            "doc": '{"n": 12345678901234567890123}',
            "lines": "[1,\n2]",
            "numbers": [1, None],
            "words": ['a,"b"', "NULL", None, ""],
        }


def test_other_types_in_json_lines(file_sink: FileSink) -> None:
    file_sink.source.execute(CREATE_OTHER_TYPES_SQL)
    file_sink.load_table(format="jsonl")
    (line,) = file_sink.file_store.get(*file_sink.list_manifest_files()).splitlines()
    assert json.loads(line, parse_float=Decimal) == AS_TEXT | {
        "long": Decimal(LONG_DECIMAL),
        "bytes": "\\x00ff",
        "nan": "NaN",
        "zero": 0,
        "doc": {"n": 12345678901234567890123},
        "lines": [1, 2],
        "numbers": "{1,NULL}",
        "words": '{"a,\\"b\\"","NULL",NULL,""}',
    }


@pytest.mark.parametrize("file_format", ["parquet", "csv", "jsonl"])
def test_tailrace_reads_its_own_files_back(file_sink: FileSink, postgres_target: Schema, file_format: str) -> None:
    create_typed_table(file_sink.source)
    file_sink.tailrace.connections |= {"lake": file_sink.file_store.url, "dwh": postgres_target.url}
    file_sink.load_table(format=file_format, target="lake")
    columns = {column["name"]: column["type"] for column in file_sink.read_manifest()["columns"]}
    reload_entry = {
        "source": "lake",
        "from": f"{OUTPUT_DIRECTORY}/",
        "into": postgres_target.qualify_table("orders"),
        "columns": columns,
    }
    file_sink.tailrace.run({"tables": [reload_entry]}).expect()
    assert_same_values(file_sink.source, postgres_target, "orders")


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("'infinity'::timestamptz", "infinity"),
        ("'NaN'::numeric(15,2)", "NaN"),
        ("array[[1],[2]]", "{{1},{2}}"),
        ("'[0:1]={1,2}'::int[]", "[0:1]={1,2}"),
    ],
)
def test_a_value_that_parquet_cannot_represent_fails_unless_exported_as_text(
    file_sink: FileSink, value: str, text: str
) -> None:
    file_sink.source.execute(f"create table orders as select 1 as id, {value} as odd")
    assert_table_failed(file_sink.run_job(), "odd", text)
    assert file_sink.list_glob_matches() == []
    file_sink.load_table(columns={"odd": "text"})
    assert file_sink.read_table()["odd"].to_pylist() == [text]


def test_rejects_are_stored_outside_the_output_directory(file_sink: FileSink) -> None:
    file_sink.source.execute("create table orders as values (1, date '2024-01-01'), (2, 'infinity')")
    file_sink.source.execute("alter table orders rename column1 to id")
    assert file_sink.load_table(max_rejects=1)["rejected"] == 1
    file_sink.assert_rows([1])
    (rejects,) = (name for name in file_sink.file_store.list_names("_tailrace/") if "/rejects/" in name)
    assert_contains(str(json.loads(file_sink.file_store.get(rejects))), "infinity", "column2")
