"""Input text at the limits of each type that has a native form, keyed by the type with its modifier."""

_FLOATS = ["0", "-0", "1", "0.1", "1e3", "1E+3", ".5", "5.", "+1.5", " 1.5 ", "NaN", "Infinity", "-Infinity"]

# A numeric's short header holds a scale of up to 63 and a weight from -64 to 63, in base-10000 digits.
_NUMERICS = [
    *("0", "-0", "0.00", "-0.000", "1", "-1", "9999", "10000", "10001", "100000000", "0.0001", "0.00001", "1.500"),
    *("007.50", ".5", "5.", "+5", " 5 ", "1e3", "1.5e-3", "NaN", "10000.0001", "-99999999.99999999"),
    *(f"0.{'0' * (scale - 1)}{digit}" for scale in (62, 63, 64, 65, 256, 257, 261) for digit in "01"),
    *(f"1{'0' * zero_count}" for zero_count in (251, 252, 255, 256, 260, 1000)),
    # The stored sizes are on both sides of 127 bytes, which is the limit of a short varlena, and of 256 bytes.
    *("9" * digit_count for digit_count in (38, 39, 244, 248, 252, 256, 257, 508, 512, 900)),
    f"{'9' * 256}.{'9' * 63}",
]

_DATES = [
    *("0001-01-01", "0001-12-31 BC", "0099-01-01", "1582-10-10", "1900-03-01", "1969-12-31", "1999-12-31"),
    *("2000-01-01", "2000-02-29", "2100-02-28", "9999-12-31", "10000-01-01", "4713-01-01 BC", "2024-1-5"),
    *("infinity", "-infinity"),
]

_TIMESTAMPS = [
    *("0001-01-01 00:00:00", "1969-12-31 23:59:59", "2000-01-01 00:00:00", "2024-02-29 12:34:56"),
    *("9999-12-31 23:59:59", "10000-01-01 00:00:00", "0001-12-31 23:59:59 BC", "2024-02-29T12:34:56"),
    *("2024-02-29 12:34", "2024-02-29", "2024-02-29 24:00:00", "2016-12-31 23:59:60", "infinity", "-infinity"),
]

# The first two are outside the years 1 to 9999 in UTC.
_ZONED_TIMESTAMPS = [
    *("0001-01-01 00:00:00+01", "9999-12-31 23:59:59-01", "2024-02-29 12:34:56+00", "2024-02-29T12:34:56Z"),
    *("2024-02-29 00:00:00+05:45", "2024-02-29 23:00:00-0330", "1900-01-01 00:00:00+02:30:17"),
]

# The sizes are on both sides of the limits of a short varlena, of TOAST, and of the formatter's 64 KiB read buffer.
_SIZES = (125, 126, 127, 128, 255, 256, 2100, 9000, 33_000, 70_000)
_SHORT_TEXTS = ["", " ", "a", "a ", "я", "я€😀", "\\N", "\\.", "\t\r\n", "\\", "\x01\x7f", "\U0010ffff"]
_TEXTS = [*_SHORT_TEXTS, *("x" * size for size in _SIZES), "я" * 63, "я" * 64, "\\\t" * 63, "\n" * 127]


def _list_integers(bit_count: int) -> list[str]:
    limit = 2 ** (bit_count - 1)
    return [str(-limit), str(limit - 1), "0", "-0", "-1", "+1", "007", " 12 "]


def _list_bounded_numerics(precision: int, scale: int) -> list[str]:
    largest = f"{'9' * (precision - scale) or '0'}.{'9' * scale}".rstrip(".")
    smallest = f"0.{'0' * (scale - 1)}1" if scale else "1"
    padded = ["1"] * (precision > scale) + ["0.5"] * (scale > 0)
    return [largest, f"-{largest}", smallest, f"-{smallest}", "0", "-0", f"0.{'0' * (scale + 1)}", "NaN", *padded]


def _build_time_types(precision: int | None) -> dict[str, list[str]]:
    modifier, digit_count = ("", 6) if precision is None else (f"({precision})", precision)
    fractions = [".000000", *([".5", f".{'9' * digit_count}", f".{1:0{digit_count}}"] if digit_count else [])]
    times = [f"23:59:59{fraction}" for fraction in fractions]
    timestamps = [*_TIMESTAMPS, *(f"{day} {time}" for day in ("1999-12-31", "9999-12-31") for time in times)]
    return {
        f"time{modifier}": ["00:00:00", "24:00:00", "12:34", "1:02:03", *times],
        f"timestamp{modifier}": timestamps,
        f"timestamptz{modifier}": [*timestamps, *_ZONED_TIMESTAMPS],
    }


VALID_VALUES: dict[str, list[str]] = {
    "boolean": ["t", "f", "true", "FALSE", "yes", "off", "1", "0", " t "],
    "smallint": _list_integers(16),
    "integer": _list_integers(32),
    "bigint": _list_integers(64),
    "real": ["7.038531e-26", *_FLOATS, "3.4028235e38", "1.1754944e-38", "1e-45", "16777216"],
    "double precision": [*_FLOATS, "1.7976931348623157e308", "2.2250738585072014e-308", "5e-324"],
    "numeric": _NUMERICS,
    **{
        f"numeric({precision},{scale})": _list_bounded_numerics(precision, scale)
        for precision, scale in [(1, 0), (4, 4), (5, 1), (15, 2), (9, 3), (38, 10), (70, 63), (70, 64), (1000, 500)]
    },
    "date": [*_DATES, "5874897-12-31"],
    **{name: values for precision in (None, *range(7)) for name, values in _build_time_types(precision).items()},
    "uuid": [
        "00000000-0000-0000-0000-000000000000",
        "ffffffff-ffff-ffff-ffff-ffffffffffff",
        "A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11",
        "{a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11}",
        "a0eebc999c0b4ef8bb6d6bb9bd380a11",
    ],
    "text": _TEXTS,
    "character varying": _TEXTS,
    "varchar(3)": _SHORT_TEXTS,
    "varchar(127)": ["x" * 126, "x" * 127, "😀" * 127],
    "bpchar": _TEXTS,
    "char(1)": ["", " ", "a", "😀"],
    "char(3)": _SHORT_TEXTS,
    "char(127)": ["", "x" * 126, "x" * 127, "я" * 126, "😀" * 127],
    "bytea": [r"\x", r"\x00", r"\xAB", rf"\x{bytes(range(256)).hex()}", *(r"\x" + "5c" * size for size in _SIZES)],
}

# Each value is refused by its type's input function, or would be rounded or truncated by it.
INVALID_VALUES: dict[str, list[str]] = {
    "boolean": ["", "2", "truth"],
    "smallint": ["32768", "-32769", "", "-", "1.5"],
    "integer": ["2147483648", "1 2"],
    "bigint": ["9223372036854775808", "-9223372036854775809"],
    "real": ["1e39", "1e-60", ""],
    "double precision": ["1e309", "1e-400", "1e"],
    "numeric": ["", ".", "-", "1.2.3"],
    "numeric(5,1)": ["10000", "9999.95", "1.25"],
    "numeric(4,4)": ["1"],
    "date": ["2023-02-29", "2024-04-31", "2024-13-01", "0000-01-01"],
    "time": ["24:00:01", "10:60:00"],
    "time(2)": ["10:00:00.001"],
    "timestamp": ["2023-02-29 00:00:00", "2024-01-01 25:00:00"],
    "timestamp(0)": ["2024-01-01 00:00:00.5"],
    "timestamptz": ["2024-01-01 00:00:00+16", "2024-01-01 00:00:00+05:60"],
    "timestamptz(3)": ["2024-01-01 00:00:00.0001+00"],
    "uuid": ["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a1g", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a1"],
    "varchar(3)": ["яяяя", "abc "],
    "char(3)": ["abcd"],
    "bytea": [r"\x0", r"\xzz"],
}
