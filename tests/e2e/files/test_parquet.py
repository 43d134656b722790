"""Loading Parquet files written by pyarrow."""

import uuid
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from e2e.files.batch import Batch, File
from e2e.files.file_source import FileSource, build_parquet, build_rows
from e2e.files.stores import all_stores
from harness.file_formats import encode_parquet

TIMESTAMP, TIMESTAMPTZ = "timestamp without time zone", "timestamp with time zone"
TIME = "time without time zone"
PRE_EPOCH_TIMESTAMP = datetime(1969, 12, 31, 23, 59, 59, 999000)
TEXTS = ["", "\\N", "a\tb\r\nc\\", "Имя 🙂"]
UUID = uuid.UUID("a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11")
WIDE_DECIMAL = "9" * 35 + "." + "1" * 25


def build_numeric_case(arrow_type: pa.DataType, type_name: str, *values: object) -> tuple:
    return arrow_type, values, type_name, [str(value) for value in values]


# Case name to (Arrow type, values, expected column type, expected values as text).
TYPES = {
    "bool": (pa.bool_(), [True, False], "boolean", ["true", "false"]),
    "int8": build_numeric_case(pa.int8(), "smallint", -128, 127),
    "int16": build_numeric_case(pa.int16(), "smallint", -(2**15), 2**15 - 1),
    "int32": build_numeric_case(pa.int32(), "integer", -(2**31), 2**31 - 1),
    "int64": build_numeric_case(pa.int64(), "bigint", -(2**63), 2**63 - 1),
    "uint8": build_numeric_case(pa.uint8(), "smallint", 255),
    "uint16": build_numeric_case(pa.uint16(), "integer", 2**16 - 1),
    "uint32": build_numeric_case(pa.uint32(), "bigint", 2**32 - 1),
    "uint64": build_numeric_case(pa.uint64(), "numeric(20,0)", 2**64 - 1),
    "float16": build_numeric_case(pa.float16(), "real", 1.5),
    "float32": (pa.float32(), [0.1, 1e-45, float("-inf")], "real", ["0.1", "1e-45", "-Infinity"]),
    "float64": (
        pa.float64(),
        [0.1 + 0.2, -0.0, 5e-324, float("nan")],
        "double precision",
        ["0.30000000000000004", "-0", "5e-324", "NaN"],
    ),
    "decimal": build_numeric_case(pa.decimal128(9, 2), "numeric(9,2)", Decimal("-0.05"), Decimal("9999999.99")),
    "decimal_38": build_numeric_case(pa.decimal128(38, 0), "numeric(38,0)", Decimal("-" + "9" * 38)),
    "decimal_60": build_numeric_case(pa.decimal256(60, 25), "numeric(60,25)", Decimal(WIDE_DECIMAL)),
    "string": (pa.string(), TEXTS, "text", TEXTS),
    "large_string": (pa.large_string(), TEXTS, "text", TEXTS),
    "string_view": (pa.string_view(), TEXTS, "text", TEXTS),
    "dictionary": (pa.dictionary(pa.int8(), pa.string()), TEXTS, "text", TEXTS),
    "binary": (pa.binary(), [b"", b"\0\xff\\"], "bytea", ["\\x", "\\x00ff5c"]),
    "fixed_binary": (pa.binary(2), [b"\0\xff"], "bytea", ["\\x00ff"]),
    "uuid": (pa.uuid(), [UUID.bytes], "uuid", [str(UUID)]),
    "date32": (pa.date32(), [date(1, 1, 1), 6585338, -719163], "date", ["0001-01-01", "20000-01-17", "0001-12-31 BC"]),
    "date64": (pa.date64(), [date(1969, 12, 31)], "date", ["1969-12-31"]),
    "time_ms": (pa.time32("ms"), [time(23, 59, 59, 999000)], TIME, ["23:59:59.999"]),
    "time_ns": (pa.time64("ns"), [time(0, 0, 0, 1)], TIME, ["00:00:00.000001"]),
    **{
        f"timestamp_{unit}": (pa.timestamp(unit), [PRE_EPOCH_TIMESTAMP], TIMESTAMP, [str(PRE_EPOCH_TIMESTAMP)[:-3]])
        for unit in ("ms", "us", "ns")
    },
    "zoned": (pa.timestamp("us", "Europe/Moscow"), [-1], TIMESTAMPTZ, ["1969-12-31 23:59:59.999999+00"]),
    "duration": (pa.duration("us"), [timedelta(hours=-1, microseconds=1)], "interval", ["-00:59:59.999999"]),
    "nulls": (pa.null(), [], "text", []),
    "list": (pa.list_(pa.int32()), [[1, None], []], "integer[]", ["{1,NULL}", "{}"]),
    "text_list": (
        pa.large_list(pa.string()),
        [["NULL", None, "", 'a"\\,{}', " "]],
        "text[]",
        ['{"NULL",NULL,"","a\\"\\\\,{}"," "}'],
    ),
    "struct": (
        pa.struct({"n": pa.decimal128(30, 2), "s": pa.string(), "l": pa.list_(pa.int64())}),
        [{"n": Decimal("12345678901234567890123.10"), "s": 'a"\n', "l": [2**63 - 1, None]}],
        "jsonb",
        ['{"l": [9223372036854775807, null], "n": 12345678901234567890123.10, "s": "a\\"\\n"}'],
    ),
    "map": (pa.map_(pa.int32(), pa.string()), [[(1, "a")], []], "jsonb", ['{"1": "a"}', "{}"]),
    "ragged_lists": (pa.list_(pa.list_(pa.int32())), [[[1], [2, 3]]], "jsonb", ["[[1], [2, 3]]"]),
}


def build_file(arrow_type: pa.DataType, values: list, keys: dict | None = None, **options: object) -> File:
    content = encode_parquet({"id": range(len(values) + 1), "v": pa.array([*values, None], arrow_type)}, **options)
    return File(content, keys or {}, "data.parquet")


WRITER_OPTIONS = {
    **{codec: {"compression": codec} for codec in ("none", "gzip", "zstd", "lz4", "brotli")},
    "version_1": {"version": "1.0", "store_schema": False, "write_statistics": False},
    "page_version_2": {"data_page_version": "2.0", "write_page_index": True},
    "delta": {"use_dictionary": False, "column_encoding": {"id": "DELTA_BINARY_PACKED", "note": "DELTA_BYTE_ARRAY"}},
}

INT96 = {"use_deprecated_int96_timestamps": True, "store_schema": False}
FILES = {
    **{f"of_{case}": build_file(arrow_type, values) for case, (arrow_type, values, *_) in TYPES.items()},
    **{
        f"by_{case}": File(build_parquet(range(50), **options), name="a.parquet")
        for case, options in WRITER_OPTIONS.items()
    },
    "int96": build_file(pa.timestamp("us"), [datetime(9999, 12, 31), PRE_EPOCH_TIMESTAMP], **INT96),
    "nanosecond_int96": build_file(pa.timestamp("ns"), [1_123_456_789], **INT96),
    "int96_list": build_file(pa.list_(pa.timestamp("ns")), [[1_000, 1_008]], **INT96),
    "trimmed_int96": build_file(pa.timestamp("ns"), [1_123_456_789], {"trim_times": True}, **INT96),
    "nanoseconds": build_file(pa.timestamp("ns"), [1_123_456_789]),
    "trimmed": build_file(pa.timestamp("ns"), [1_123_456_789], {"trim_times": True}),
    "narrowed": build_file(pa.int64(), [2**31], {"columns": {"id": "integer", "v": "integer"}}),
    "no_rows": File(encode_parquet(pa.table({"id": [1]}).slice(0, 0)), name="data.parquet"),
    "truncated_footer": File(build_parquet(range(50))[:-9], name="data.parquet"),
    "not_parquet": File("id,note\n1,a\n", name="data.parquet"),
}


@pytest.mark.parametrize("case", TYPES)
def test_types(batch: Batch, case: str) -> None:
    *_, type_name, texts = TYPES[case]
    table = f"of_{case}"
    file_source = batch.assert_loaded(table)
    assert (file_source.get_column_types(table)["v"], file_source.fetch_text_values("v", table)) == (
        type_name,
        [*texts, None],
    )


@pytest.mark.parametrize("case", WRITER_OPTIONS)
def test_codecs_and_encodings(batch: Batch, case: str) -> None:
    assert batch.assert_loaded(f"by_{case}").fetch_rows(f"by_{case}") == build_rows(range(50))


def test_sparks_timestamps_do_not_wrap_around(batch: Batch) -> None:
    texts = batch.assert_loaded("int96").fetch_text_values("v", "int96")
    assert [text.removesuffix("+00") for text in texts[:2]] == ["9999-12-31 00:00:00", "1969-12-31 23:59:59.999"]


def test_nanoseconds_are_truncated_only_with_trim_times(batch: Batch) -> None:
    batch.assert_failed("nanoseconds", "trim_times")
    assert batch.assert_loaded("trimmed").fetch_text_values("v", "trimmed") == ["1970-01-01 00:00:01.123456", None]


def test_int96_nanoseconds_are_truncated_only_with_trim_times(batch: Batch) -> None:
    batch.assert_failed("nanosecond_int96", '"v"', "trim_times")
    batch.assert_failed("int96_list", '"v"', "trim_times")
    assert batch.assert_loaded("trimmed_int96").fetch_text_values("v", "trimmed_int96") == [
        "1970-01-01 00:00:01.123456",
        None,
    ]


def test_a_value_out_of_range_for_the_configured_type_fails(batch: Batch) -> None:
    batch.assert_failed("narrowed", str(2**31), "integer")


def test_a_file_of_no_rows_gives_an_empty_table(batch: Batch) -> None:
    assert batch.assert_loaded("no_rows").get_column_types("no_rows") == {"id": "bigint"}


@pytest.mark.parametrize("case", ["truncated_footer", "not_parquet"])
def test_the_error_names_a_corrupt_file(batch: Batch, case: str) -> None:
    batch.assert_failed(case, "data.parquet")


def test_a_later_file_with_a_wider_type(file_source: FileSource) -> None:
    file_source.put("in/a.parquet", encode_parquet({"id": pa.array([1], pa.int32()), "note": ["a"]}))
    file_source.put("in/b.parquet", encode_parquet({"NOTE": ["b"], "id": [2**40]}))
    file_source.load("in/*.parquet")
    assert file_source.fetch_rows() == [(1, "a"), (2**40, "b")]


@all_stores
def test_other_columns_and_row_groups_are_not_read(file_source: FileSource) -> None:
    """The unneeded column chunks are corrupted, so reading any of them fails."""
    ids = range(400)
    content = bytearray(
        encode_parquet({"id": ids, "note": [f"заказ {n}" for n in ids], "rest": ids}, row_group_size=100)
    )
    metadata = pq.read_metadata(pa.BufferReader(bytes(content)))
    for group in range(4):
        for column in [2] if group == 2 else range(3):
            chunk = metadata.row_group(group).column(column)
            start, size = chunk.dictionary_page_offset, chunk.total_compressed_size
            content[start : start + size] = b"\xff" * size
    file_source.put("a.parquet", bytes(content))
    file_source.load_expecting_error("a.parquet", "a.parquet")

    file_source.load("a.parquet", select=["note"], where="id >= 200 and id < 203", mode="replace")

    assert file_source.fetch_rows() == [("заказ 200",), ("заказ 201",), ("заказ 202",)]


def test_a_partition_directory_gives_a_column(file_source: FileSource) -> None:
    """Spark stores a partition column only in the directory names."""
    file_source.put("in/region=north/part-0.snappy.parquet", build_parquet([1]))
    file_source.load("in/")
    assert file_source.fetch_rows(columns="id, region") == [(1, "north")]
