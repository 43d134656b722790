"""SQL expressions for the values of each column type, by the name of a table that has those columns."""

import ipaddress
import random
import struct
import uuid
from collections.abc import Callable

Columns = dict[str, list[str]]

SPECIAL_TEXTS = ["", " ", "a  ", "\\N", "\\.", "NULL", "\n\\.\n", "a\tb\r\nc\\", "'\"`", " Я€😀 ", "\ufeffa"]
SINGLE_BYTE_CHARSETS = ["latin1", "latin2", "cp866", "cp1250", "cp1251", "koi8r", "ascii"]
RANDOM_VALUE_COUNT = 60


def quote_texts(*texts: object) -> list[str]:
    return ["'" + str(text).replace("\\", "\\\\").replace("'", "''") + "'" for text in texts]


def generate_values(generate_value: Callable[[random.Random], object]) -> list[str]:
    generator = random.Random(17)
    return quote_texts(*(generate_value(generator) for _ in range(RANDOM_VALUE_COUNT)))


def generate_double(generator: random.Random) -> float:
    return round(generator.uniform(-10, 10), generator.randrange(17)) * 10.0 ** generator.randrange(-22, 22)


def build_integer_columns() -> Columns:
    columns = {}
    for name, bits in {"tinyint": 8, "smallint": 16, "mediumint": 24, "int": 32, "bigint": 64}.items():
        columns[name] = quote_texts(-(2 ** (bits - 1)), -1, 0, 1, 2 ** (bits - 1) - 1)
        columns[f"{name} unsigned"] = quote_texts(0, 2 ** (bits - 1) - 1, 2 ** (bits - 1), 2**bits - 1)
    for bits in (1, 7, 8, 9, 17, 63, 64):
        columns[f"bit({bits})"] = ["0", "1", str(2 ** (bits - 1)), str(2**bits - 1)]
    return columns | {
        "tinyint(1)": ["0", "1", "2", "-128"],
        "int(6) zerofill": ["42", "4294967295"],
        "year": ["0", "1901", "2000", "2027", "2028", "2155"],
    }


def build_decimal_columns() -> Columns:
    """The storage has groups of nine digits, so the sizes surround those boundaries."""
    columns = {}
    for whole, scale in [
        (1, 0),
        (0, 1),
        (0, 9),
        (0, 30),
        (8, 2),
        (9, 9),
        (10, 10),
        (18, 0),
        (19, 8),
        (35, 30),
        (65, 0),
    ]:
        highest = f"{'9' * whole or 0}.{'9' * scale}"
        smallest = f"0.{'0' * (scale - 1)}1" if scale else "1"
        powers = [f"1{'0' * exponent}" for exponent in (0, 8, 9, 10, 18) if exponent < whole]
        magnitudes = [highest, smallest, "0", "0.5" if scale else "5", *powers]
        columns[f"decimal({whole + scale},{scale})"] = [sign + value for value in magnitudes for sign in ("", "-")]
    return columns | {"decimal(5,2) unsigned": ["999.99", "0"], "decimal(8,2) zerofill": ["1.25"]}


def build_float_columns() -> Columns:
    doubles = generate_values(generate_double)
    return {
        "float": ["1.0000001", "16777215", "0.1", "-3.4028234e38", "1.1754944e-38", "1e-45", "-0e0", *doubles],
        "float(7,2)": ["12345.67", "-0.1"],
        "float unsigned": ["0.3"],
        "double": ["0.30000000000000004e0", "-1.7976931348623157e308", "5e-324", "1e22", "-0e0", *doubles],
        "double(20,3)": ["0.1", "12345678901234.567"],
    }


def build_time_columns() -> Columns:
    fractions = ["", ".000001", ".000010", ".000100", ".001000", ".010000", ".100000", ".5", ".123456"]
    times = [sign + time + part for sign in ("", "-") for time in ("00:00:00", "25:01:01") for part in fractions]
    moments = [f"2024-03-31 02:30:00{part}" for part in fractions]
    columns = {"date": quote_texts("0000-00-00", "0001-01-01", "1582-10-10", "2000-02-29", "9999-12-31")}
    for precision in range(7):
        nines = f".{'9' * precision}".rstrip(".")
        columns[f"time({precision})"] = quote_texts(*times, "838:59:59", "-838:59:59", f"-23:59:59{nines}")
        columns[f"datetime({precision})"] = quote_texts(
            *moments, "0000-00-00 00:00:00", "0001-01-01", "1969-12-31 23:59:59", f"9999-12-31 23:59:59{nines}"
        )
        columns[f"timestamp({precision}) null"] = quote_texts(
            *moments, "0000-00-00 00:00:00", "1970-01-01 00:00:01", f"2038-01-19 03:14:07{nines}"
        )
    return columns


def build_text_columns() -> Columns:
    """A length prefix has two bytes from 256 bytes, which for CHAR also changes the column's metadata."""
    texts = quote_texts(*SPECIAL_TEXTS)
    texts_of_252_bytes, texts_of_256_bytes, texts_of_1020_bytes, texts_of_80000_bytes = (
        [*texts, f"repeat('😀', {length})"] for length in (63, 64, 255, 20_000)
    )
    return {
        **dict.fromkeys(["char(9)", "char(9) collate utf8mb4_bin", "varchar(9)"], texts),
        **dict.fromkeys(["char(63)", "varchar(63)", "tinytext"], texts_of_252_bytes),
        **dict.fromkeys(["char(64)", "varchar(64)"], texts_of_256_bytes),
        **dict.fromkeys(["char(255)", "varchar(300)", "text"], texts_of_1020_bytes),
        **dict.fromkeys(["mediumtext", "longtext"], texts_of_80000_bytes),
        "char(0)": ["''"],
        "varchar(9) character set utf8mb3": quote_texts("", "Я€ "),
        **{f"{name}(9) character set utf16": texts for name in ("char", "varchar")},
        **{f"{name}(9) character set ucs2": quote_texts("", " ", "Я€ ", "\u2020") for name in ("char", "varchar")},
    }


def build_charset_columns() -> Columns:
    """Every byte but NUL, in rows of 15."""
    return {
        f"varchar(15) character set {charset}": [
            f"x'{bytes(range(start, start + 15)).hex()}'" for start in range(1, 114 if charset == "ascii" else 256, 15)
        ]
        for charset in SINGLE_BYTE_CHARSETS
    } | {"char(5) character set latin1": quote_texts("€é ", " "), "text character set cp1251": quote_texts("Ёж№")}


def build_binary_columns() -> Columns:
    values = ["''", "x'00'", "x'0100'", "x'2020'", "x'005c0a09ff'"]
    names = ["binary(5)", "binary(255)", "varbinary(5)", "varbinary(300)", "tinyblob", "blob", "mediumblob", "longblob"]
    shapes = {
        "point": "point(1.5 -2)",
        "linestring": "linestring(0 0, 1 1)",
        "polygon": "polygon((0 0, 1 0, 1 1, 0 0))",
        "multipoint": "multipoint(0 0, 1 1)",
        "geometrycollection": "geometrycollection(point(1 1))",
    }
    return {
        **dict.fromkeys(names, values),
        "char(5) character set binary": values,
        **{name: [f"st_geomfromtext('{shape}')"] for name, shape in shapes.items()},
        "geometry": ["st_geomfromtext('point(10 20)', 4326)"],
    }


def build_label_columns() -> Columns:
    labels = ["it's", 'a "b"', "c\\d", "e\nf", "g\th", "так", "(i)", " j", "7", " unsigned"]
    listed_labels = ", ".join(quote_texts(*labels))
    numbered_labels = quote_texts(*(f"v{number}" for number in range(300)))
    return {
        f"enum('', 'a,b', {listed_labels})": [*quote_texts("", "a,b", *labels), "'not a label'"],
        f"set({listed_labels})": quote_texts("", *labels, ",".join(labels)),
        f"enum({', '.join(numbered_labels)})": numbered_labels[254:258],
        **{f"set({', '.join(numbered_labels[:size])})": ["1", str(2**size - 1)] for size in (8, 9, 17, 33, 64)},
        "set('', 'a')": ["1", "2", "3"],
        "enum('é', '€') character set latin1": ["1", "2"],
        "set('ё', 'ж') character set cp1251": ["3"],
    }


def build_json_columns() -> Columns:
    documents = [
        "null",
        "true",
        '""',
        "[]",
        "{}",
        '{"b": [1, {"c": [null, false, {}]}], "aa": {"": 1}, "Я\\"\\n": "😀"}',
        '"\\u0001\\b\\f\\n\\r\\t\\u001f\\u007f\\u2028/\\\\"',
        "[-32769, -32768, -1, 32767, 32768, 65535, 65536, -2147483649, -2147483648, 2147483647, 2147483648]",
        "[4294967295, 4294967296, -9223372036854775808, 9223372036854775807, 18446744073709551615]",
        "[0.0, -0.0, 1.0, 0.1, 1.5e300, 5e-324, 1.7976931348623157e308, 18446744073709551616, 1234567890123456.7]",
        *(f"[1e{exponent}, -1.25e{exponent}, 1.2345678901234567e{exponent}]" for exponent in range(-20, 24)),
    ]
    return {
        "json": [
            *quote_texts(*documents),
            *generate_values(generate_double),
            # Above 64 KB, offsets have four bytes, and 32-bit integers are stored inline.
            "json_array(repeat('x', 70000), -1, -70000, 70000, true, null, json_object('a', 1))",
            "json_object('a', repeat('я', 70000), 'b', -1, 'c', cast(4294967295 as unsigned), 'd', -2147483648)",
        ]
    }


def build_mysql_columns() -> Columns:
    """MySQL's binary JSON keeps the SQL type of a scalar."""
    scalars = [
        *("1.50", "-0.05", "0.000", "100", "cast(7 as decimal(20,0))", "12345678901234567890.1234567890123"),
        *("cast(40000 as unsigned)", "cast(1.1 as float)", "cast(2024 as year)"),
        *("date '2024-02-29'", "date '0001-01-01'", "timestamp '2024-02-29 01:02:03'"),
        *("timestamp '9999-12-31 23:59:59.000001'", "time '01:02:03'", "time '-838:59:59'", "time '-00:00:00.5'"),
        *("time '00:00:00'", "x''", "x'00ff'", "b'101'", "cast(repeat('z', 200) as binary)", "point(1, 2)"),
    ]
    return {
        "json": [f"json_array({scalar})" for scalar in scalars],
        "json null": [f"cast({scalar} as json)" for scalar in scalars[:17]],
    }


def build_mariadb_columns() -> Columns:
    def generate_inet6(generator: random.Random) -> str:
        groups = [generator.choice([0, 0, 1, 0xFFFF, 0xABC]) for _ in range(8)]
        return ipaddress.IPv6Address(struct.pack(">8H", *groups)).exploded

    return {
        "uuid": [
            *quote_texts(uuid.UUID(int=0), uuid.UUID(int=1 << 120), "ffffffff-ffff-ffff-ffff-ffffffffffff"),
            *generate_values(
                lambda generator: uuid.UUID(int=generator.getrandbits(128), version=generator.randint(1, 8))
            ),
        ],
        "inet4": quote_texts("0.0.0.0", "10.0.0.0", "192.0.2.32", "255.255.255.255"),
        "inet6": [
            *quote_texts(
                "::", "::1", "1::", "::1:0", "::192.0.2.1", "::ffff:192.0.2.1", "::ffff:0:0", "2001:db8::2020"
            ),
            *generate_values(generate_inet6),
        ],
    }


def build_tables(is_mariadb: bool) -> dict[str, Columns]:
    return {
        "integers": build_integer_columns(),
        "decimals": build_decimal_columns(),
        "floats": build_float_columns(),
        "times": build_time_columns(),
        "texts": build_text_columns(),
        "charsets": build_charset_columns(),
        "binaries": build_binary_columns(),
        "labels": build_label_columns(),
        "documents": build_json_columns(),
        "engine_types": build_mariadb_columns() if is_mariadb else build_mysql_columns(),
    }
