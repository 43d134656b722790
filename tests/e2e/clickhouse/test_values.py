"""Each value is loaded unchanged or its row is rejected. ClickHouse alone would overflow it or use a default."""

import json
from collections.abc import Sequence

from e2e.clickhouse.scenario import Scenario
from harness.assertions import assert_table_failed
from harness.jobs import build_entry

# (source type, ClickHouse type, values as ClickHouse prints them and PostgreSQL parses them)
NEW_COLUMN_CASES = [
    ("smallint", "Int16", ["-32768", "32767"]),
    ("integer", "Int32", ["-2147483648", "2147483647"]),
    ("bigint", "Int64", ["-9223372036854775808", "9223372036854775807"]),
    ("real", "Float32", ["1e-45", "-0", "nan", "7.038531e-26"]),
    ("float8", "Float64", ["0.30000000000000004", "5e-324", "-0", "-inf"]),
    ("boolean", "Bool", ["true", "false"]),
    ("numeric(9,2)", "Decimal(9, 2)", ["-9999999.99", "0.01"]),
    ("numeric(18,0)", "Decimal(18, 0)", ["9" * 18, "0"]),
    ("numeric(38,38)", "Decimal(38, 38)", ["-0." + "9" * 38]),
    ("numeric(76,6)", "Decimal(76, 6)", ["9" * 70 + ".999999", "-" + "9" * 70 + ".000001"]),
    ("numeric(77,0)", "String", ["9" * 77]),
    ("numeric", "Decimal(76, 30)", ["9" * 46 + "." + "9" * 30, "-0." + "0" * 29 + "1", "1.5"]),
    ("date", "Date32", ["1900-01-01", "1969-12-31", "2299-12-31"]),
    ("timestamp", "DateTime64(6, 'UTC')", ["1900-01-01 00:00:00.000000", "2299-12-31 23:59:59.999999"]),
    ("timestamptz", "DateTime64(6, 'UTC')", ["1969-12-31 23:59:59.999999", "2024-03-10 02:30:00.000001"]),
    ("uuid", "UUID", ["00112233-4455-6677-8899-aabbccddeeff"]),
    ("text", "String", ["", "\\N", "NULL", "Ёж\t\r\n\\'😀", "я" * 70_000]),
    ("char(4)", "String", ["ab  "]),
    ("jsonb", "String", ['{"n": 12345678901234567890123}']),
    ("time", "String", ["23:59:59.999999"]),
    ("interval", "String", ["1 mon -2 days"]),
    ("integer[]", "String", ["{1,NULL}"]),
]

# (type of the existing column, source type, valid values, invalid values)
EXISTING_COLUMN_CASES = [
    ("Int8", "integer", ["-128", "127"], ["128", "-129", None]),
    ("UInt8", "integer", ["0", "255"], ["256", "-1"]),
    ("UInt16", "integer", ["65535"], ["65536"]),
    ("Int32", "numeric", ["-2147483648"], ["2147483648", "1.5", "NaN"]),
    ("UInt32", "bigint", ["4294967295"], ["4294967296"]),
    ("UInt64", "numeric", [str(2**64 - 1)], [str(2**64), "-1"]),
    ("Int128", "numeric", [str(-(2**127))], [str(2**127)]),
    ("UInt128", "numeric", [str(2**128 - 1)], [str(2**128)]),
    ("Int256", "numeric", [str(-(2**255))], [str(2**255)]),
    ("UInt256", "numeric", [str(2**256 - 1)], [str(2**256), "-1"]),
    ("Float32", "float8", ["0.5"], ["0.30000000000000004", "1e300"]),
    ("Float64", "bigint", ["9007199254740992"], ["9007199254740993"]),
    ("Decimal(5, 2)", "numeric", ["-999.99"], ["1000", "0.001", "NaN", "Infinity"]),
    ("Date", "date", ["1970-01-01", "2149-06-06"], ["1969-12-31", "2149-06-07", "infinity"]),
    ("Date32", "date", ["1900-01-01"], ["0044-03-15 BC", "20000-01-01", "-infinity"]),
    (
        "DateTime('UTC')",
        "timestamptz",
        ["1970-01-01 00:00:00", "2106-02-07 06:28:15"],
        ["1969-12-31 23:59:59", "2106-02-07 06:28:16", "2024-01-01 00:00:00.5"],
    ),
    ("DateTime64(3, 'UTC')", "timestamp", ["1969-12-31 23:59:59.999"], ["2024-01-01 00:00:00.0001", "infinity"]),
    ("DateTime64(9, 'UTC')", "timestamp", ["2262-04-11 00:00:00.000001000"], ["2262-04-12"]),
    ("FixedString(4)", "text", ["Ёж"], ["Ёжи", "ab"]),
    ("Enum8('new' = 1, 'it\\'s, (b) = 2' = -2)", "text", ["new", "it's, (b) = 2"], ["old", "1"]),
    ("Enum16('оплачен' = 1000)", "text", ["оплачен"], [""]),
    ("LowCardinality(String)", "text", ["", "a"], [None]),
    ("LowCardinality(Nullable(String))", "text", ["a", None], []),
    ("UUID", "text", ["00112233-4455-6677-8899-aabbccddeeff"], ["0011"]),
]


def create_samples(scenario: Scenario, types: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Creates `samples` in the source, with ids from 0 and columns c0, c1 and so on."""
    columns = ", ".join(f"c{n} {type_name}" for n, type_name in enumerate(types))
    with scenario.source.connect() as connection:
        connection.execute(f"set timezone = 'UTC'; create table samples (id integer primary key, {columns})")
        with connection.cursor().copy("copy samples from stdin") as copy:
            for row_id, row in enumerate(rows):
                copy.write_row([row_id, *row])


def fetch_text_rows(scenario: Scenario, column_count: int) -> list[tuple[object, ...]]:
    select_list = ", ".join(f"toString(c{n})" for n in range(column_count))
    return scenario.database.fetch_rows(f"SELECT {select_list} FROM samples ORDER BY id")


def test_each_type_of_a_new_table_holds_its_values_exactly(scenario: Scenario) -> None:
    rows = [tuple(values[n] if n < len(values) else None for _, _, values in NEW_COLUMN_CASES) for n in range(6)]
    create_samples(scenario, [type_name for type_name, _, _ in NEW_COLUMN_CASES], rows)
    scenario.tailrace.env["TZ"] = "America/New_York"

    scenario.load(table="samples")

    assert list(scenario.database.get_column_types("samples").values())[1:] == [
        f"Nullable({type_name})" for _, type_name, _ in NEW_COLUMN_CASES
    ]
    assert fetch_text_rows(scenario, len(NEW_COLUMN_CASES)) == rows
    bits = scenario.source.fetch_value("select float4send(c3) from samples where id = 3")[::-1]
    assert scenario.database.fetch_value("SELECT lower(hex(c3)) FROM samples WHERE id = 3") == bits.hex()
    scenario.call("verify", table="samples").expect()


def test_bytes_and_configured_arrays(scenario: Scenario) -> None:
    every_byte = bytes(range(256))
    rows = [
        (every_byte, "{1,NULL}", '{NULL,"NULL","a\\"b,",""}', "{2024-02-29}"),
        (b"", "{}", "{}", "{}"),
        (b"", None, "{}", "{}"),
        (b"", "{{1},{2}}", "{}", "{}"),
        (b"", "{}", "{}", "{infinity}"),
    ]
    create_samples(scenario, ["bytea", "integer[]", "text[]", "date[]"], rows)

    report = scenario.load(table="samples", columns={"c1": "bigint[]", "c2": "text[]", "c3": "date[]"}, max_rejects=3)

    assert scenario.database.get_column_types("samples")["c1"] == "Array(Nullable(Int64))"
    assert scenario.database.fetch_rows("SELECT lower(hex(c0)), c1, c2, c3 FROM samples ORDER BY id") == [
        (every_byte.hex(), [1, None], [None, "NULL", 'a"b,', ""], ["2024-02-29"]),
        ("", [], [], []),
    ]
    assert report["rejected"] == 3


def test_an_existing_table_loads_valid_values_and_rejects_invalid_ones(scenario: Scenario) -> None:
    default_row = [valid_values[0] for _, _, valid_values, _ in EXISTING_COLUMN_CASES]

    def build_row(column: int, value: str | None) -> tuple[str | None, ...]:
        return (*default_row[:column], value, *default_row[column + 1 :])

    valid_rows = [
        build_row(n, value) for n, (_, _, valid_values, _) in enumerate(EXISTING_COLUMN_CASES) for value in valid_values
    ]
    invalid_cases = [
        (n, value) for n, (_, _, _, invalid_values) in enumerate(EXISTING_COLUMN_CASES) for value in invalid_values
    ]
    create_samples(
        scenario,
        [type_name for _, type_name, _, _ in EXISTING_COLUMN_CASES],
        valid_rows + [build_row(*invalid_case) for invalid_case in invalid_cases],
    )
    columns = ", ".join(f"c{n} {type_name}" for n, (type_name, _, _, _) in enumerate(EXISTING_COLUMN_CASES))
    scenario.database.create_table(f"samples (id Int32, {columns})")

    assert_table_failed(scenario.run(table="samples"), "of the row with id=", "out of range", "max_rejects")
    assert scenario.database.count_rows("samples") == 0
    report = scenario.load(table="samples", max_rejects=len(invalid_cases))

    rejects = scenario.ledger.fetch_rows("SELECT row, column_name FROM rejects")
    rejected = {int(json.loads(row)["id"]) - len(valid_rows): column for row, column in rejects}
    assert [
        (EXISTING_COLUMN_CASES[n][0], value)
        for index, (n, value) in enumerate(invalid_cases)
        if rejected.get(index) != f"c{n}"
    ] == []
    assert fetch_text_rows(scenario, len(EXISTING_COLUMN_CASES)) == valid_rows
    assert report["rejected"] == len(rejects) == len(invalid_cases)


def test_an_unrepresentable_value_fails_the_load_and_no_table_is_created(scenario: Scenario) -> None:
    cases = {
        "old": ("date '1899-12-31'", {}),
        "far": ("timestamp '2300-01-01'", {}),
        "nan": ("'NaN'::numeric(5,2)", {}),
        "sorted": ("null::integer", {"order_by": "v"}),
        "partitioned": ("null::date", {"partition_by": "toYYYYMM(v)"}),
    }
    for name, (value, _) in cases.items():
        scenario.source.execute(
            f"create table {name} as select 7 as id, {value} as v; alter table {name} add primary key (id)"
        )

    report = scenario.tailrace.run(
        {"tables": [build_entry(scenario.source, name, **keys) for name, (_, keys) in cases.items()]}
    )

    errors = [table["error"] or "" for table in report.expect(1).report["tables"]]
    assert ['"v"' in error and "id=7" in error for error in errors] == [True] * len(cases), errors
    assert scenario.database.list_tables() == scenario.list_staging_tables() == []


def test_a_column_in_another_time_zone_gets_the_same_instant(scenario: Scenario) -> None:
    create_samples(scenario, ["timestamp", "timestamptz"], [("2024-03-10 02:30", "2024-03-10 05:30+03")])
    scenario.database.create_table("samples (id Int32, c0 DateTime('America/New_York'), c1 DateTime)")

    scenario.load(table="samples")

    assert scenario.database.fetch_rows("SELECT toUInt32(c0), toUInt32(c1) FROM samples") == [(1710037800, 1710037800)]
