"""The extension's formatter refuses malformed rows, and accepts only values that an input function could return."""

import random
import struct
from collections.abc import Iterator
from pathlib import Path

import psycopg
import pytest
from psycopg.errors import ExternalRoutineException

from harness.greenplum import Greenplum
from harness.queries import Row

MICROSECONDS_PER_DAY = 86_400_000_000
# 0001-01-01 and 10000-01-01, in days since 2000.
FIRST_DAY = -730_119
END_DAY = 2_921_940
NULL = b"\0"


def encode_row(*values: bytes) -> bytes:
    return struct.pack("<I", sum(map(len, values))) + b"".join(values)


def encode_fixed(layout: str, value: float | bytes) -> bytes:
    return b"\x80" + struct.pack(f"<{layout}", value)


def encode_short_varlena(payload: bytes) -> bytes:
    return bytes([len(payload) + 1]) + payload


def encode_long_varlena(payload: bytes) -> bytes:
    return b"\x81" + encode_row(payload)


def encode_text(payload: bytes) -> bytes:
    return b"\x82" + encode_row(payload)


def encode_numeric(*digits: int, weight: int = 0, scale: int = 0, is_negative: bool = False) -> bytes:
    header = 0x8000 | is_negative << 13 | scale << 7 | weight & 0x7F
    return encode_short_varlena(struct.pack(f"<{len(digits) + 1}H", header, *digits))


class ExternalTable:
    """The table `input`, which reads the file `path` through the formatter."""

    def __init__(self, connection: psycopg.Connection[Row], path: Path) -> None:
        self.connection = connection
        self.path = path
        self.notices: list[str] = []
        connection.add_notice_handler(lambda notice: self.notices.append(notice.message_primary or ""))

    def create(self, columns: str, options: str = "") -> None:
        self._replace_table(f"table input ({columns}) location ('file://localhost{self.path}')", options)

    def create_on_coordinator(self, columns: str) -> None:
        """For tests with many errors: a query that fails on a segment takes up to 250 ms to cancel."""
        self._replace_table(f"web table input ({columns}) execute 'exec cat {self.path}' on master")

    def _replace_table(self, definition: str, options: str = "") -> None:
        self.connection.execute(
            "drop external table if exists input;"
            f" create external {definition} format 'custom' (formatter='tailrace_read_row') {options}"
        )

    def read_rows(self, data: bytes, expressions: str = "*") -> list[Row]:
        # ext4 flushes a file that is truncated and rewritten.
        self.path.unlink(missing_ok=True)
        self.path.write_bytes(data)
        self.path.chmod(0o644)
        return self.connection.execute(f"select {expressions} from input", prepare=False).fetchall()

    def is_accepted(self, row: bytes) -> bool:
        try:
            # Cloudberry drops a truncated row with a warning.
            return self.read_rows(row, "count(*)") != [(0,)]
        except ExternalRoutineException, psycopg.DataError:
            return False

    def assert_refused(self, data: bytes, message: str) -> None:
        with pytest.raises(ExternalRoutineException, match=f"^tailrace_read_row: {message}"):
            self.read_rows(data)
        # After a crash, the node would be in recovery and this scan would fail.
        assert self.read_rows(b"") == []


@pytest.fixture(scope="module")
def table(greenplum: Greenplum) -> Iterator[ExternalTable]:
    database = greenplum.get_database("dwh")
    with database.create_schema("malformed_rows").connect() as connection:
        # ORCA's planning would take most of the tests' time.
        connection.execute("set optimizer = off; set extra_float_digits = 3; set statement_timeout = '20s'")
        connection.execute("create domain positive as int not null check (value > 0)")
        yield ExternalTable(connection, greenplum.directory / "malformed_rows.bin")
    database.execute("drop schema malformed_rows cascade")


INVALID_FIXED_VALUES = {
    "boolean 2": ("bool", encode_fixed("B", 2)),
    "date before year 1": ("date", encode_fixed("i", FIRST_DAY - 1)),
    "date in year 10000": ("date", encode_fixed("i", END_DAY)),
    "negative time": ("time", encode_fixed("q", -1)),
    "time after midnight": ("time", encode_fixed("q", MICROSECONDS_PER_DAY + 1)),
    "unrounded time": ("time(0)", encode_fixed("q", 500_000)),
    "timestamp before year 1": ("timestamp", encode_fixed("q", FIRST_DAY * MICROSECONDS_PER_DAY - 1)),
    "timestamp in year 10000": ("timestamptz", encode_fixed("q", END_DAY * MICROSECONDS_PER_DAY)),
    "unrounded timestamp": ("timestamp(3)", encode_fixed("q", -1)),
    "variable-size type": ("text", encode_fixed("q", 1)),
    "unsupported type": ("interval", encode_fixed("16s", b"")),
    "domain": ("positive", encode_fixed("i", -1)),
}
INVALID_VARLENA_VALUES = {
    "NUL": ("text", encode_short_varlena(b"0123\x00567")),
    "continuation byte": ("text", encode_short_varlena(b"0123456\x80")),
    "truncated character": ("text", encode_short_varlena(b"\xe2\x82")),
    "overlong character": ("text", encode_short_varlena(b"\xc0\x80")),
    "surrogate": ("text", encode_long_varlena(b"\xed\xa0\x80")),
    "code point above U+10FFFF": ("text", encode_long_varlena(b"\xf4\x90\x80\x80")),
    "long varchar": ("varchar(2)", encode_short_varlena("жжж".encode())),
    "long char": ("char(2)", encode_short_varlena(b"abc")),
    "unpadded char": ("char(2)", encode_short_varlena("ж".encode())),
    "numeric without header": ("numeric", encode_short_varlena(b"")),
    "numeric of odd length": ("numeric", encode_short_varlena(b"\x00\x80\x01")),
    "truncated long numeric": ("numeric", encode_short_varlena(b"\x00\x00")),
    "digit above 9999": ("numeric", encode_numeric(10_000)),
    "leading zero digit": ("numeric", encode_numeric(0, 1, weight=1)),
    "trailing zero digit": ("numeric", encode_numeric(1, 0, weight=1)),
    "negative zero": ("numeric", encode_numeric(is_negative=True)),
    "zero with weight": ("numeric", encode_numeric(weight=1)),
    "digit beyond scale": ("numeric", encode_numeric(1, 2345, scale=3)),
    "scale mismatch": ("numeric(5,2)", encode_numeric(1, scale=1)),
    "precision overflow": ("numeric(5,2)", encode_numeric(1000, scale=2)),
    "fixed-size type": ("int8", encode_short_varlena(bytes(8))),
    "array": ("int[]", encode_long_varlena(b"\xff" * 20)),
}


@pytest.mark.parametrize(("type_name", "value"), INVALID_FIXED_VALUES.values(), ids=list(INVALID_FIXED_VALUES))
def test_invalid_fixed_size_value_is_refused(table: ExternalTable, type_name: str, value: bytes) -> None:
    table.create_on_coordinator(f"v {type_name}")
    table.assert_refused(encode_row(value), 'column "v" has an invalid fixed-size value')


@pytest.mark.parametrize(("type_name", "value"), INVALID_VARLENA_VALUES.values(), ids=list(INVALID_VARLENA_VALUES))
def test_invalid_variable_size_value_is_refused(table: ExternalTable, type_name: str, value: bytes) -> None:
    table.create_on_coordinator(f"v {type_name}")
    table.assert_refused(encode_row(value), 'column "v" has an invalid variable-size value')


VALID_ROW = encode_row(encode_fixed("i", 1), NULL)
MALFORMED_ROWS = {
    "empty row": (encode_row(), "a value extends past the end of its row"),
    "missing value": (encode_row(NULL), "a value extends past the end of its row"),
    "extra value": (encode_row(NULL, NULL, NULL), "a row has more values than the table has columns"),
    "truncated fixed value": (encode_row(b"\x80\0\0") + VALID_ROW, "a value extends past the end of its row"),
    "truncated short varlena": (encode_row(NULL, b"\x03a") + VALID_ROW, "a value extends past the end of its row"),
    "truncated value length": (encode_row(NULL, b"\x81\0\0"), "a value extends past the end of its row"),
    "maximum varlena length": (encode_row(NULL, b"\x81\xff\xff\xff\xff"), "a value extends past the end of its row"),
    "maximum text length": (encode_row(NULL, b"\x82\xff\xff\xff\xff"), "a value extends past the end of its row"),
    "unknown tag": (encode_row(NULL, b"\x83"), 'column "b" has an unknown tag'),
    "maximum row length": (b"\xff\xff\xff\xff", "a row's length is 1 GB or more"),
}


@pytest.mark.parametrize(("data", "message"), MALFORMED_ROWS.values(), ids=list(MALFORMED_ROWS))
def test_malformed_row_ends_the_scan_despite_a_reject_limit(table: ExternalTable, data: bytes, message: str) -> None:
    table.create("a int, b text", "segment reject limit 1000000000")
    table.assert_refused(VALID_ROW + data, message)


@pytest.mark.parametrize("size", [3, len(VALID_ROW) - 1], ids=["in the length", "in a value"])
def test_truncated_last_row_is_reported(greenplum: Greenplum, table: ExternalTable, size: int) -> None:
    table.create("a int, b text", "segment reject limit 1000000000")
    data = VALID_ROW + VALID_ROW[:size]
    if not greenplum.is_cloudberry:
        table.assert_refused(data, "the data ends inside a row")
        return
    # Cloudberry does not call the formatter after a read of 0 bytes, so only its own warning reports the row.
    table.notices.clear()
    assert table.read_rows(data) == [(1, None)]
    assert any(notice.startswith("unexpected end of file") for notice in table.notices)


@pytest.mark.parametrize("text", [b"1\0", b"\xff"], ids=["NUL", "invalid UTF-8"])
def test_invalid_text_for_an_input_function_is_a_data_error(table: ExternalTable, text: bytes) -> None:
    table.create("a text")
    with pytest.raises(psycopg.DataError, match='column "a" has text with a NUL or invalid UTF-8'):
        table.read_rows(encode_row(encode_text(text)))


def test_reject_limit_skips_each_input_function_error_once(table: ExternalTable) -> None:
    table.create("a int", "log errors segment reject limit 10")
    data = b"".join(encode_row(encode_text(text)) for text in (b"x", b"1", b"y", b"2", b"z"))
    assert table.read_rows(data) == [(1,), (2,)]
    errors = table.connection.execute("select errmsg from gp_read_error_log('input')").fetchall()
    assert sorted(message.split()[-1] for (message,) in errors) == ['"x"', '"y"', '"z"']
    with pytest.raises(psycopg.OperationalError, match="reject limit reached"):
        table.read_rows(data * 4)


def test_domain_constraints_apply(table: ExternalTable) -> None:
    table.create("v positive")
    assert table.read_rows(encode_row(encode_text(b"1"))) == [(1,)]
    with pytest.raises(psycopg.errors.CheckViolation):
        table.read_rows(encode_row(encode_text(b"0")))
    with pytest.raises(psycopg.errors.NotNullViolation):
        table.read_rows(encode_row(NULL))


@pytest.mark.parametrize("data", [encode_row(NULL), encode_row(NULL, encode_text(b"1"))], ids=["omitted", "sent"])
def test_dropped_column_is_refused(table: ExternalTable, data: bytes) -> None:
    table.create("a int, b int")
    table.connection.execute("alter external table input drop column b")
    table.assert_refused(data, "the external table has a dropped column")


@pytest.mark.parametrize("query", ["select tailrace_read_row()", "select * from tailrace_read_row() as t (a int)"])
def test_direct_call_is_refused(table: ExternalTable, query: str) -> None:
    with pytest.raises(ExternalRoutineException, match="only an external table can call this function"):
        table.connection.execute(query)


def test_every_nan_is_stored_as_the_input_function_returns_it(table: ExternalTable) -> None:
    table.create("a float4, b float8")
    bit_patterns = [(0x7F80_0001, 0x7FF0_0000_0000_0001), (0xFFC0_0000, 0xFFF8_0000_0000_0000)]
    data = b"".join(encode_row(encode_fixed("I", a), encode_fixed("Q", b)) for a, b in bit_patterns)
    expressions = "float4send(a) = float4send('NaN'), float8send(b) = float8send('NaN')"
    assert table.read_rows(data, expressions) == [(True, True)] * 2


VALID_VALUES = {
    "bool": encode_fixed("B", 1),
    "int2": encode_fixed("h", -2),
    "float4": encode_fixed("f", float("inf")),
    "float8": encode_fixed("d", float("-inf")),
    "date": encode_fixed("i", FIRST_DAY),
    "time(5)": encode_fixed("q", MICROSECONDS_PER_DAY - 20),
    "timestamp(5)": encode_fixed("q", -10),
    "timestamptz": encode_fixed("q", END_DAY * MICROSECONDS_PER_DAY - 1),
    "uuid": encode_fixed("16s", bytes(range(16))),
    "bytea": encode_long_varlena(b"\0\xff" * 4),
    "text": encode_long_varlena("01234567ж€😀".encode()),
    "varchar(4)": encode_short_varlena("abжc".encode()),
    "char(4)": encode_short_varlena("aж  ".encode()),
    "numeric": encode_numeric(12, 3456, 7800, weight=1, scale=2),
    "numeric(5,2)": encode_numeric(999, 100, scale=2, is_negative=True),
    "numeric(8,8)": encode_numeric(1, weight=-2, scale=8),
    "numeric(3,1)": encode_text(b"12.34"),
}
MUTATION_COUNT = 25


def mutate_bytes(generator: random.Random, original: bytes) -> bytes:
    data = bytearray(original)
    index = generator.randrange(len(data))
    match generator.randrange(6):
        case 0:
            data.insert(index, generator.randrange(128))
        case 1:
            del data[index]
        case 2:
            data[index] = generator.choice([0, 1, 0x7F, 0x80, 0xFF])
        case 3:
            # No bit flip keeps a time's microseconds a multiple of 10.
            number = int.from_bytes(data, "little") + generator.choice([-10, -1, 1, 10])
            return (number % 256 ** len(data)).to_bytes(len(data), "little")
        case _:
            data[index] ^= 1 << generator.randrange(8)
    return bytes(data)


def encode_mutated_row(generator: random.Random, value: bytes) -> bytes:
    """Usually keeps the lengths consistent, so that the mutation reaches the value's validation."""
    if generator.random() < 0.1:
        return mutate_bytes(generator, encode_row(value))
    if value[0] < 0x80:
        return encode_row(encode_short_varlena(mutate_bytes(generator, value[1:])))
    if value[0] == 0x80:
        return encode_row(value[:1] + mutate_bytes(generator, value[1:]))
    return encode_row(value[:1] + encode_row(mutate_bytes(generator, value[5:])))


@pytest.mark.parametrize(("type_name", "value"), VALID_VALUES.items(), ids=list(VALID_VALUES))
def test_accepted_mutation_survives_a_text_round_trip(table: ExternalTable, type_name: str, value: bytes) -> None:
    table.create_on_coordinator(f"v {type_name}")
    generator = random.Random(type_name)
    mutated_rows = [encode_mutated_row(generator, value) for _ in range(MUTATION_COUNT)]
    accepted_rows = [row for row in mutated_rows if table.is_accepted(row)]
    assert 0 < len(accepted_rows) < MUTATION_COUNT

    # Compares the stored bytes, since `=` ignores a numeric's scale, a NaN's payload and a char's padding.
    is_unchanged = f"v is null or record_image_eq(row(v), row(format('%s', v)::{type_name}))"
    rows = [encode_row(value), *accepted_rows]
    results = table.read_rows(b"".join(rows), is_unchanged)
    assert [row.hex() for row, result in zip(rows, results, strict=True) if result != (True,)] == []
