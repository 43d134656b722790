"""Each MySQL type is loaded exactly, into the documented target type."""

import struct

import pytest

from e2e.mysql.orders_job import MySqlOrdersJob, on_both_targets
from harness.catalog import get_column_types

TIMESTAMP, TIMESTAMPTZ = "timestamp without time zone", "timestamp with time zone"
SPECIAL_TEXTS = ["", "\\N", "\\.", "NULL", "\n\\.\n", "a\tb\r\nc\\", "'\"`", " Я€😀 "]

# (source type, target type, MySQL literal to the equivalent PostgreSQL input text)
Case = tuple[str, str, dict[str, str]]


def build_text_literals(*texts: str) -> dict[str, str]:
    return {"'" + text.replace("\\", "\\\\").replace("'", "''") + "'": text for text in texts}


def build_integer_cases(name: str, bits: int, signed: str, unsigned: str) -> list[Case]:
    return [
        (name, signed, build_text_literals(str(-(2 ** (bits - 1))), "0", str(2 ** (bits - 1) - 1))),
        (f"{name} unsigned", unsigned, build_text_literals("0", str(2 ** (bits - 1)), str(2**bits - 1))),
    ]


POINT = "\\x" + (bytes(4) + struct.pack("<BIdd", 1, 1, 1.5, -2)).hex()
COMMON_CASES: list[Case] = [
    *build_integer_cases("tinyint", 8, "smallint", "smallint"),
    *build_integer_cases("smallint", 16, "smallint", "integer"),
    *build_integer_cases("mediumint", 24, "integer", "integer"),
    *build_integer_cases("int", 32, "integer", "bigint"),
    *build_integer_cases("bigint", 64, "bigint", "numeric(20,0)"),
    ("tinyint(1)", "smallint", build_text_literals("0", "1", "2", "3", "-128")),
    ("int(6) zerofill", "bigint", build_text_literals("42", "4294967295")),
    ("year", "smallint", {"0": "0", **build_text_literals("1901", "2155")}),
    ("decimal(65,30)", "numeric(65,30)", build_text_literals(f"{'9' * 35}.{'9' * 30}", f"-0.{'0' * 29}1", "0")),
    ("decimal(15,2)", "numeric(15,2)", build_text_literals("-9999999999999.99", "-0.05", "1.50")),
    ("decimal(38,0)", "numeric(38,0)", build_text_literals("9" * 38, "-1")),
    ("decimal(5,5) unsigned", "numeric(5,5)", build_text_literals("0.99999", "0.00001")),
    ("decimal(8,2) zerofill", "numeric(8,2)", build_text_literals("1.25")),
    # MySQL prints a FLOAT with six digits, which is too few to read it back.
    ("float", "real", build_text_literals("1.0000001", "16777215", "0.1", "-3.4028234e38", "1.1754944e-38")),
    ("float(7,2)", "real", build_text_literals("12345.67")),
    (
        "double",
        "double precision",
        build_text_literals("0.30000000000000004", "-1.7976931348623157e308", "5e-324", "1e22"),
    ),
    ("date", "date", build_text_literals("0001-01-01", "1582-10-10", "2000-02-29", "9999-12-31")),
    ("datetime", TIMESTAMP, build_text_literals("1000-01-01 00:00:00", "2024-03-31 02:30:00")),
    ("datetime(3)", TIMESTAMP, build_text_literals("1969-12-31 23:59:59.001")),
    ("datetime(6)", TIMESTAMP, build_text_literals("9999-12-31 23:59:59.999999", "2024-01-01 00:00:00.000001")),
    ("timestamp(6) null", TIMESTAMPTZ, build_text_literals("1970-01-01 00:00:01", "2038-01-19 03:14:07.999999")),
    ("time", "interval", build_text_literals("25:00:00", "-01:00:00", "838:59:59", "-838:59:59", "00:00:00")),
    ("time(6)", "interval", build_text_literals("-00:00:00.000001", "-24:00:00.5", "23:59:59.999999")),
    ("char(5)", "character varying(5)", build_text_literals("", " a", "😀😀😀😀😀")),
    ("varchar(9)", "character varying(9)", build_text_literals(*SPECIAL_TEXTS)),
    ("varchar(4) collate utf8mb4_bin", "character varying(4)", build_text_literals("Яя")),
    ("varchar(4) character set latin1", "character varying(4)", build_text_literals("€", "Ÿ’é")),
    ("varchar(4) character set cp1251", "character varying(4)", build_text_literals("Ёж№")),
    ("varchar(4) character set utf16", "character varying(4)", build_text_literals("a😀")),
    *((name, "text", build_text_literals(*SPECIAL_TEXTS)) for name in ("tinytext", "text", "mediumtext", "longtext")),
    ("enum('b', 'a', 'так, ''да''')", "text", build_text_literals("a", "b", "так, 'да'")),
    ("set('b', 'a', 'я')", "text", build_text_literals("", "b,a,я")),
    ("bit(1)", "bit(1)", {"b'0'": "0", "b'1'": "1"}),
    ("bit(9)", "bit(9)", {"b'100000001'": "100000001", "b'1'": "000000001"}),
    ("bit(64)", "bit(64)", {"x'ffffffffffffffff'": "1" * 64, "b'0'": "0" * 64}),
    ("binary(3)", "bytea", {"x'00ff'": "\\x00ff00"}),
    *(
        (name, "bytea", {"''": "\\x", "x'005c0a09ff'": "\\x005c0a09ff"})
        for name in ("varbinary(9)", "tinyblob", "blob", "mediumblob", "longblob")
    ),
    *((name, "bytea", {"point(1.5, -2)": POINT}) for name in ("point", "geometry")),
]
DOCUMENT = '{"n": 18446744073709551615, "s": "Я\\n\\\\"}'
MARIADB_CASES: list[Case] = [
    ("json", "text", build_text_literals(DOCUMENT, "12345678901234567890123")),
    (
        "uuid",
        "uuid",
        build_text_literals("123e4567-e89b-12d3-a456-426655440000", "00000000-0000-0000-0000-000000000000"),
    ),
    ("inet6", "text", build_text_literals("2001:db8::1", "::ffff:192.0.2.1")),
    ("inet4", "text", build_text_literals("192.0.2.1")),
]
MYSQL_CASES: list[Case] = [("json", "json", build_text_literals(DOCUMENT, "null", "[]"))]


def create_every_type(orders_job: MySqlOrdersJob) -> list[Case]:
    """Row n has each column's nth value, or NULL."""
    cases = COMMON_CASES + (MARIADB_CASES if orders_job.source.is_mariadb else MYSQL_CASES)
    if orders_job.source.fetch_value("select version()").startswith(tuple(f"10.{minor}." for minor in range(10))):
        pytest.skip("MariaDB before 10.10 lacks some of the types")
    orders_job.create(", ".join(["id int primary key", *(f"c{n} {name}" for n, (name, _, _) in enumerate(cases))]), [])
    for row in range(len(SPECIAL_TEXTS) + 1):
        values = [[*values, *["null"] * 9][row] for _, _, values in cases]
        orders_job.source.execute(f"insert into orders values ({row}, {', '.join(values)})")
    return cases


def assert_every_type_loaded(orders_job: MySqlOrdersJob, cases: list[Case]) -> None:
    actual_types = list(get_column_types(orders_job.target, "orders").values())[1:]
    assert [(name, actual) for (name, _, _), actual in zip(cases, actual_types, strict=True)] == [
        (name, expected) for name, expected, _ in cases
    ]
    mismatches = {}
    with orders_job.target.connect() as connection:
        connection.execute("set timezone = 'UTC'; set extra_float_digits = 3")
        for n, (name, target_type, values) in enumerate(cases):
            texts = [*values.values(), *[None] * (len(SPECIAL_TEXTS) + 1 - len(values))]
            expected_rows = connection.execute(f"select unnest(%s::text[])::{target_type}::text", [texts]).fetchall()
            if (actual := connection.execute(f"select c{n}::text from orders order by id").fetchall()) != expected_rows:
                mismatches[name] = [(a, b) for (a,), (b,) in zip(expected_rows, actual, strict=True) if a != b]
    assert mismatches == {}


@pytest.mark.parametrize(
    ("orders_job", "load_path"),
    [
        ("greenplum", "native"),
        pytest.param("greenplum", "segments", marks=pytest.mark.slow),
        ("greenplum", "copy"),
        ("postgres", "copy"),
    ],
    indirect=["orders_job"],
)
def test_every_type(orders_job: MySqlOrdersJob, load_path: str) -> None:
    cases = create_every_type(orders_job)
    orders_job.tailrace.env["TZ"] = "Europe/Berlin"

    assert orders_job.load(load_path=load_path)["load_path"] == load_path

    assert_every_type_loaded(orders_job, cases)


def test_every_type_through_a_query(orders_job: MySqlOrdersJob) -> None:
    """A query's column types come from result metadata, not from the catalog."""
    cases = create_every_type(orders_job)

    orders_job.load(**{"from": None}, query="select * from orders", mode="replace")

    lengths = {"uuid": 36, "inet6": 39, "inet4": 15}
    query_types = {name: f"character varying({length})" for name, length in lengths.items()}
    assert_every_type_loaded(
        orders_job, [(name, query_types.get(name, target_type), values) for name, target_type, values in cases]
    )


def test_every_type_with_delete_detection(orders_job: MySqlOrdersJob) -> None:
    """The statement that sends only the keys of unchanged rows must not convert the values of changed ones."""
    cases = create_every_type(orders_job)
    orders_job.source.execute(
        "alter table orders add edition int default 2; insert into orders (id, edition) values (-1, 1)"
    )
    orders_job.keys |= {"mode": "merge", "cursor": "edition", "deletes": True}
    orders_job.load()
    orders_job.source.execute("delete from orders where id = -1; update orders set edition = 3")

    assert orders_job.load()["deleted"] == 1

    orders_job.target.execute("alter table orders drop edition")
    assert_every_type_loaded(orders_job, cases)


@on_both_targets
def test_verify_compares_every_type(orders_job: MySqlOrdersJob) -> None:
    cases = create_every_type(orders_job)
    orders_job.load()
    orders_job.call("verify").expect()

    orders_job.source.execute(f"update orders set c{len(cases) - 1} = null where id = 0")

    expected = {"key": "id=0", "difference": "changed", "columns": [f"c{len(cases) - 1}"]}
    assert orders_job.call("verify").expect(1).table["detail"]["keys"] == [expected]


@pytest.mark.slow
def test_verify_detects_a_changed_value_of_each_type(orders_job: MySqlOrdersJob) -> None:
    cases = create_every_type(orders_job)
    orders_job.load()
    undetected_types = []
    for n, (name, _, values) in enumerate(cases):
        first, second, *_ = [*values, "null"]
        orders_job.source.execute(f"update orders set c{n} = {second} where id = 0")
        if not orders_job.call("verify").table["detail"]["keys"]:
            undetected_types.append(name)
        orders_job.source.execute(f"update orders set c{n} = {first} where id = 0")
    assert undetected_types == []


def test_the_types_of_expressions(orders_job: MySqlOrdersJob) -> None:
    orders_job.create(
        "id int primary key, total decimal(15,2), note text", [(1, "9999999999999.99", "a"), (2, "0.02", "я")]
    )
    query = """
        select count(*) n, sum(total) total, avg(id) mean, max(id) > 1 flag, null nothing, 'Я' constant,
               group_concat(note order by id) notes, cast(-1 as unsigned) highest, date('2024-02-29') leap
        from orders
    """

    orders_job.load(**{"from": None}, query=query, mode="replace")

    assert orders_job.target.fetch_value("select row(orders.*)::text from orders") == (
        '(2,10000000000000.01,1.5000,1,,Я,"a,я",18446744073709551615,2024-02-29)'
    )
