"""Generates random input text for PostgreSQL's built-in types, within the ranges that Greenplum 6 supports."""

import json
import math
import struct
import uuid
from collections.abc import Callable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from random import Random

Generator = Callable[[Random], str]

# Characters that are special in COPY, arrays, JSON or SQL, and characters of every UTF-8 length.
_FRAGMENTS = [*"\t\r\n\\\"',{}()| \b\f\v\x01\x1a\x7fa0Яё€\u2028\ufeff😀", "\\N", "\\.", "\n\\.\n", "NULL", "\r\n"]


def make_choice_generator(*values: str) -> Generator:
    return lambda rng: rng.choice(values)


def add_edge_cases(generate: Generator, *edges: str) -> Generator:
    return lambda rng: rng.choice(edges) if rng.random() < 0.25 else generate(rng)


def make_integer_generator(low: int, high: int) -> Generator:
    return add_edge_cases(lambda rng: str(rng.randint(low, high)), str(low), str(high), "0")


def make_signed_generator(bits: int) -> Generator:
    return make_integer_generator(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def make_text_generator(length: int) -> Generator:
    return lambda rng: "".join(rng.choices(_FRAGMENTS, k=rng.randint(0, length)))[:length]


def generate_digits(rng: Random, max_count: int, alphabet: str = "0123456789", min_count: int = 0) -> str:
    return "".join(rng.choices(alphabet, k=rng.randint(min_count, max_count)))


def make_decimal_generator(integer_digits: int, after: int) -> Generator:
    return lambda rng: f"{rng.choice(['', '-'])}0{generate_digits(rng, integer_digits)}.{generate_digits(rng, after)}"


def generate_finite_float(rng: Random, struct_format: str = "d") -> str:
    """Samples bit patterns uniformly, so all exponents are equally likely."""
    (value,) = struct.unpack(struct_format, rng.randbytes(struct.calcsize(struct_format)))
    return repr(value) if math.isfinite(value) else "1"


def generate_coordinate(rng: Random) -> str:
    return repr(rng.uniform(-1e6, 1e6))


def make_points_generator(min_count: int, max_count: int) -> Generator:
    return lambda rng: ",".join(
        f"({generate_coordinate(rng)},{generate_coordinate(rng)})" for _ in range(rng.randint(min_count, max_count))
    )


def generate_time(rng: Random) -> str:
    return f"{rng.randrange(24):02}:{rng.randrange(60):02}:{rng.randrange(60):02}.{rng.randrange(10**6):06}"


def generate_utc_offset(rng: Random) -> str:
    return f"{rng.choice('+-')}{rng.randrange(15):02}:{rng.choice(['00', '30', '45', '17:09'])}"


def make_timestamp_generator(*parts: Generator) -> Generator:
    def generate(rng: Random) -> str:
        year, era = rng.choice(
            [(rng.randint(1900, 2100), ""), (rng.randint(1, 290_000), ""), (rng.randint(1, 4700), " BC")]
        )
        return (
            " ".join([f"{year:04}-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}", *(part(rng) for part in parts)])
            + era
        )

    return add_edge_cases(generate, "infinity", "-infinity", "epoch", "2000-02-29", "1582-10-10")


def generate_interval(rng: Random) -> str:
    months, days, hours = (rng.randint(-(10**size), 10**size) for size in rng.choices(range(7), k=3))
    return f"{months:+} months {days:+} days {hours:+}:{generate_time(rng)[3:]}"


def generate_json(rng: Random, depth: int = 2) -> str:
    kind = rng.randrange(6 if depth else 4)
    if kind == 4:
        return "[" + ", ".join(generate_json(rng, depth - 1) for _ in range(rng.randrange(4))) + "]"
    if kind == 5:
        return (
            "{"
            + ",\n\t".join(
                f"{json.dumps(make_text_generator(3)(rng))} :{generate_json(rng, depth - 1)}" for _ in range(3)
            )
            + "}"
        )
    number = f"{rng.randint(-(10**30), 10**30)}.{generate_digits(rng, 25, min_count=1)}"
    string = json.dumps(make_text_generator(12)(rng), ensure_ascii=rng.random() < 0.5)
    return [number, string, string, rng.choice(["null", "true", "false", "1e400"])][kind]


def generate_xml(rng: Random) -> str:
    """Avoids empty values, which Greenplum 6 rejects, and a leading line feed, which PostgreSQL's output drops."""
    content = "".join(rng.choices(["\t", "\n", "\\", "Я", "&amp;", "<b/>", "<![CDATA[<]]>", " "], k=rng.randrange(8)))
    return rng.choice([f'<a b="\\N">{content}</a>', f"x{content}"])


def generate_inet(rng: Random) -> str:
    return rng.choice([f"{IPv4Address(rng.randbytes(4))}/{rng.randint(0, 32)}", str(IPv6Address(rng.randbytes(16)))])


def generate_cidr(rng: Random) -> str:
    v4, v6 = (rng.getrandbits(32), rng.randint(0, 32)), (rng.getrandbits(128), rng.randint(0, 128))
    return str(rng.choice([IPv4Network(v4, strict=False), IPv6Network(v6, strict=False)]))


def generate_lexeme(rng: Random) -> str:
    return "'" + ("w" + make_text_generator(6)(rng)).replace("\\", "\\\\").replace("'", "''") + "'"


def generate_snapshot(rng: Random) -> str:
    low = rng.randint(3, 2**40)
    return f"{low}:{low + 9}:{rng.choice(['', f'{low + 1},{low + 5}'])}"


def make_range_generator(bound: Callable[[int], str]) -> Generator:
    """`bound` must keep the order of the numbers from 1000 to 9999."""

    def generate(rng: Random) -> str:
        low, high = (rng.choice([bound(number)] * 4 + [""]) for number in sorted(rng.sample(range(1000, 10_000), 2)))
        return f"{rng.choice('[(')}{low},{high}{rng.choice('])')}"

    return add_edge_cases(generate, "empty")


def make_multirange_generator(ranges: Generator) -> Generator:
    return lambda rng: "{" + ",".join(ranges(rng) for _ in range(rng.randrange(4))) + "}"


def make_array_generator(element: Generator, delimiter: str = ",") -> Generator:
    """Generates empty, one- and two-dimensional arrays, with NULLs and with lower bounds other than 1."""

    def generate_row(rng: Random, length: int) -> str:
        quoted = ('"' + element(rng).replace("\\", "\\\\").replace('"', '\\"') + '"' for _ in range(length))
        return "{" + delimiter.join("NULL" if rng.random() < 0.15 else value for value in quoted) + "}"

    def generate(rng: Random) -> str:
        length = rng.randint(1, 3)
        shape = rng.choice(["{}", "@", "@", f"[-1:{length - 2}]=@", "{@" + delimiter + "@}"]).split("@")
        return shape[0] + "".join(generate_row(rng, length) + after for after in shape[1:])

    return generate


_FLOAT_EDGES = ("NaN", "Infinity", "-Infinity", "-0", "0")
_RANGES = {
    "int4": make_range_generator(lambda n: str(n - 5000)),
    "int8": make_range_generator(lambda n: str(n * 10**14)),
    "num": make_range_generator(lambda n: f"{n}.{n}00"),
    "date": make_range_generator(lambda n: f"{n}-02-28"),
    "ts": make_range_generator(lambda n: f'"{n}-02-28 10:00:00.{n}"'),
    "tstz": make_range_generator(lambda n: f'"{n}-02-28 10:00:00.{n}+05:45"'),
}

# Types that Greenplum 6 also has, keyed by their `format_type` name.
COMMON_TYPES: dict[str, Generator] = {
    "boolean": make_choice_generator("t", "f"),
    "smallint": make_signed_generator(16),
    "integer": make_signed_generator(32),
    "bigint": make_signed_generator(64),
    "numeric": add_edge_cases(make_decimal_generator(60, 40), "NaN", "0.000", "1e-300", "1e300"),
    "numeric(15,2)": add_edge_cases(make_decimal_generator(13, 2), "NaN", "9999999999999.99"),
    "real": add_edge_cases(lambda rng: generate_finite_float(rng, "f"), *_FLOAT_EDGES, "1e-45", "3.4028235e38"),
    "double precision": add_edge_cases(generate_finite_float, *_FLOAT_EDGES, "5e-324", "1.7976931348623157e308"),
    "money": add_edge_cases(make_decimal_generator(16, 2), "92233720368547758.07", "-92233720368547758.07"),
    "text": make_text_generator(40),
    "character varying": make_text_generator(20),
    "character varying(7)": make_text_generator(7),
    "character(5)": make_text_generator(5),
    "name": make_text_generator(15),
    "bytea": lambda rng: "\\x" + rng.randbytes(rng.randrange(30)).hex(),
    "date": add_edge_cases(make_timestamp_generator(), "5874897-12-31", "4714-11-24 BC"),
    "time without time zone": add_edge_cases(generate_time, "24:00:00", "00:00:00"),
    "time(2) without time zone": generate_time,
    "time with time zone": lambda rng: generate_time(rng) + generate_utc_offset(rng),
    "timestamp without time zone": add_edge_cases(
        make_timestamp_generator(generate_time), "294276-12-31 23:59:59.999999"
    ),
    "timestamp(3) without time zone": make_timestamp_generator(generate_time),
    "timestamp with time zone": make_timestamp_generator(lambda rng: generate_time(rng) + generate_utc_offset(rng)),
    "interval": add_edge_cases(generate_interval, "0", "-0.000001 seconds", "178000000 years", "1 month -30 days"),
    "interval day to second(2)": generate_interval,
    "interval year to month": generate_interval,
    "uuid": lambda rng: str(uuid.UUID(bytes=rng.randbytes(16))),
    "json": generate_json,
    "jsonb": generate_json,
    "xml": generate_xml,
    "inet": generate_inet,
    "cidr": generate_cidr,
    "macaddr": lambda rng: rng.randbytes(6).hex(":"),
    "bit(9)": lambda rng: generate_digits(rng, 9, "01", min_count=9),
    "bit varying": lambda rng: generate_digits(rng, 70, "01"),
    "bit varying(5)": lambda rng: generate_digits(rng, 5, "01"),
    "point": lambda rng: f"({generate_finite_float(rng)},{generate_finite_float(rng)})",
    "line": lambda rng: f"{{{generate_coordinate(rng)},{generate_coordinate(rng)},{generate_coordinate(rng)}}}",
    "lseg": make_points_generator(2, 2),
    "box": make_points_generator(2, 2),
    "path": lambda rng: rng.choice(["[{}]", "({})"]).format(make_points_generator(1, 4)(rng)),
    "polygon": make_points_generator(1, 5),
    "circle": lambda rng: f"<{make_points_generator(1, 1)(rng)},{rng.uniform(0, 1e6)!r}>",
    "tsvector": lambda rng: " ".join(
        generate_lexeme(rng) + rng.choice(["", ":3", ":1A,7C"]) for _ in range(rng.randrange(4))
    ),
    "tsquery": lambda rng: rng.choice(["{}", "{} & !{}", "({}:AB | {}:*) & {}"]).format(
        *(generate_lexeme(rng) for _ in range(3))
    ),
    "oid": make_integer_generator(0, 2**32 - 1),
    "xid": make_integer_generator(0, 2**32 - 1),
    "cid": make_integer_generator(0, 2**32 - 1),
    "tid": lambda rng: f"({rng.getrandbits(32)},{rng.getrandbits(16)})",
    "pg_lsn": lambda rng: f"{rng.getrandbits(32):X}/{rng.getrandbits(32):X}",
    "txid_snapshot": generate_snapshot,
    "refcursor": make_text_generator(10),
    "int2vector": lambda rng: " ".join(make_signed_generator(16)(rng) for _ in range(rng.randrange(4))),
    "oidvector": lambda rng: " ".join(str(rng.getrandbits(32)) for _ in range(rng.randrange(4))),
    **{f"{name}range": ranges for name, ranges in _RANGES.items()},
}

# Types that become text in Greenplum 6.
NEWER_TYPES: dict[str, Generator] = {
    '"char"': make_choice_generator("", "a", "\\", "\t", "\\377"),
    "macaddr8": lambda rng: rng.randbytes(8).hex(":"),
    "jsonpath": lambda rng: (
        f"$.a[{rng.randrange(9)}] ? (@ == {json.dumps(make_text_generator(5)(rng), ensure_ascii=False)})"
    ),
    "xid8": make_integer_generator(0, 2**64 - 1),
    "pg_snapshot": generate_snapshot,
    **{f"{name}multirange": make_multirange_generator(ranges) for name, ranges in _RANGES.items()},
}

# Their values refer to objects in the source's catalog, so they become text in any target.
CATALOG_TYPES: dict[str, Generator] = {
    "aclitem": make_choice_generator("postgres=r/postgres", "=arw/postgres"),
    "regclass": make_choice_generator("pg_class", "information_schema.tables"),
    "regcollation": make_choice_generator('"C"', '"POSIX"'),
    "regconfig": make_choice_generator("russian", "simple"),
    "regdictionary": make_choice_generator("russian_stem", "simple"),
    "regnamespace": make_choice_generator("pg_catalog", "public"),
    "regoper": make_choice_generator("||/"),
    "regoperator": make_choice_generator("+(integer,integer)", "||(text,text)"),
    "regproc": make_choice_generator("now", "pg_backend_pid"),
    "regprocedure": make_choice_generator("abs(integer)", "now()"),
    "regrole": make_choice_generator("postgres", "pg_monitor"),
    "regtype": make_choice_generator("integer", "text[]"),
}

BUILT_IN_TYPES = COMMON_TYPES | NEWER_TYPES | CATALOG_TYPES
