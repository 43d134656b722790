"""A large load through COPY switches to the binary format, which changes no value, and falls back to text if needed."""

from pathlib import Path
from random import Random

import pytest

from e2e.loads.support import Route
from harness import Schema, Tailrace, quote
from harness.assertions import assert_copied, assert_same_values, assert_table_failed
from harness.orders import ORDERS_COLUMNS, create_large_orders, create_orders
from harness.random_values import COMMON_TYPES

into_postgres = pytest.mark.parametrize("route", ["postgres"], indirect=True)

NUM_ROWS = 400
# A column with this default records which statement loaded each row.
STATEMENT_COLUMN = "statement text default current_query()"
# Ends a batch. The first batch is sent as text.
PADDING_BYTES = 300_000
# Greenplum gets the first 8 MiB as text, and the remaining rows in binary format only if the values are long.
GREENPLUM_PADDING_BYTES = 9 << 20

FAR_FUTURE_CONDITION = "isfinite({0}) and {0} > '262000-01-01'"
# The types that have a binary form, each with a condition for the values that are still sent as text.
TEXT_FALLBACK_CONDITIONS = {
    **dict.fromkeys(["boolean", "smallint", "integer", "bigint", "numeric", "numeric(15,2)", "uuid"], "false"),
    **dict.fromkeys(["text", "character varying(7)", "character(5)", "bytea", "json", "jsonb"], "false"),
    **dict.fromkeys(["timestamp without time zone", "timestamp(3) without time zone"], FAR_FUTURE_CONDITION),
    **dict.fromkeys(["timestamp with time zone", "date"], FAR_FUTURE_CONDITION),
    **dict.fromkeys(["time without time zone", "time(2) without time zone"], "{0} = '24:00'"),
    "real": "{0} <> 0 and abs({0}) < 1.2e-38",
    "double precision": "{0} <> 0 and abs({0}) < 2.3e-308",
}


def fetch_binary_loaded_ids(target: Schema, table: str) -> list[int]:
    return target.fetch_column(f"select id from {table} where statement ~ 'binary' order by id")


@pytest.mark.parametrize("route", ["postgres", "copy"], indirect=True)
@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 7))])
def test_random_values_are_loaded_unchanged(route: Route, seed: int) -> None:
    random, columns = Random(seed), ", ".join(f"{quote(name)} {name}" for name in TEXT_FALLBACK_CONDITIONS)
    route.source.execute(f"create table samples (id integer, padding text, {columns})")
    route.target.execute(f"create table samples (id integer, padding text, {columns}, {STATEMENT_COLUMN})")
    with route.source.connect() as connection, connection.cursor().copy("copy samples from stdin") as copy:
        for row_id in range(1, NUM_ROWS + 1):
            values = (
                None if random.random() < 0.1 else COMMON_TYPES[name](random) for name in TEXT_FALLBACK_CONDITIONS
            )
            copy.write_row([row_id, None, *values])
    for name, condition in TEXT_FALLBACK_CONDITIONS.items():
        route.source.execute(f"update samples set {quote(name)} = null where {condition.format(quote(name))}")
    first_padding_bytes = GREENPLUM_PADDING_BYTES if route.target.is_greenplum else PADDING_BYTES
    route.source.execute(f"""
        insert into samples
        values (0, repeat('.', {first_padding_bytes})), ({NUM_ROWS + 1}, repeat('.', {PADDING_BYTES}));
        insert into samples (id, "time without time zone") values ({NUM_ROWS + 2}, '24:00'), ({NUM_ROWS + 3}, '12:00');
        create view in_order as select * from samples order by id
    """)

    assert route.load("in_order", into=route.target.qualify_table("samples"))["rows"] == NUM_ROWS + 4

    assert_same_values(route.source, route.target, "samples")
    assert fetch_binary_loaded_ids(route.target, "samples") == list(range(1, NUM_ROWS + 2))


@into_postgres
def test_a_rejected_row_is_identified(route: Route) -> None:
    create_large_orders(route.source)
    route.target.execute("create table orders (id int check (id <> 11999), day date, total numeric(12,2), note text)")

    assert_table_failed(route.run(), "11999")
    assert route.target.count_rows("orders") == 0

    report = route.load(max_rejects=1)
    assert (report["rows"], report["rejected"]) == (11_999, 1)


def test_noncanonical_values_fall_back_to_text(tailrace: Tailrace, postgres_target: Schema, tmp_path: Path) -> None:
    rows = [f"{number},1.5,2024-01-31 10:00:00+00" for number in range(50_000)]
    (tmp_path / "a.csv").write_text("\n".join(["id,total,seen", *rows, "50000,15e-1,2024-01-31 13:00:00+03"]))
    postgres_target.execute(f"create table a (id integer, total numeric, seen timestamptz, {STATEMENT_COLUMN})")
    tailrace.connections["drop"] = tmp_path.as_uri()
    entry = {"source": "drop", "from": "a.csv", "into": postgres_target.qualify_table("a"), "mode": "replace"}

    tailrace.run({"tables": [entry]}).expect()

    assert postgres_target.count_rows("a where total = 1.5 and seen = '2024-01-31 10:00+00'") == 50_001
    assert 25_000 in fetch_binary_loaded_ids(postgres_target, "a")
    assert 50_000 not in fetch_binary_loaded_ids(postgres_target, "a")


@into_postgres
def test_a_foreign_key_of_a_partition_may_reference_later_rows(route: Route) -> None:
    create_large_orders(route.source)
    route.source.execute("alter table orders add last_id integer default 12000")
    route.target.execute("""
        create table orders (id int, day date, total numeric(12,2), note text, last_id int) partition by range (id);
        create table only_part partition of orders default;
        alter table only_part add primary key (id), add foreign key (last_id) references only_part
    """)

    route.load()

    assert_copied(route.source, route.target)


@pytest.mark.parametrize("route", ["copy"], indirect=True)
def test_copy_into_greenplum_uses_the_text_format_for_short_values(route: Route) -> None:
    create_orders(route.source, 120_000, note_bytes=60)
    route.target.execute(f"create table orders ({ORDERS_COLUMNS}, {STATEMENT_COLUMN})")

    route.load()

    assert route.target.count_rows("orders where statement ~ 'FROM STDIN$'") == 120_000
