"""A read through the segments returns each selected row exactly once, unchanged, and from one snapshot."""

from random import Random

import pytest

from harness import Greenplum, Schema, Tailrace, quote
from harness.assertions import assert_copied, assert_same_values, assert_table_failed
from harness.jobs import build_entry, build_job
from harness.orders import create_large_orders, create_orders
from harness.proxies.gpfdist import Block, GpfdistProxy
from harness.random_values import COMMON_TYPES, make_array_generator


@pytest.mark.parametrize("read_path", ["segments", pytest.param("copy", marks=pytest.mark.slow)])
@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 5))])
def test_random_values_of_every_type(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema, read_path: str, seed: int
) -> None:
    """The role's own settings would round floats and reorder dates, on the segments too."""
    random = Random(seed)
    generators = COMMON_TYPES | {
        f"{name}[]": make_array_generator(COMMON_TYPES[name]) for name in ("text", "double precision")
    }
    columns = ", ".join(f"{quote(name)} {name}" for name in generators)
    source.execute(f"create table samples (id integer primary key, {columns})")
    rows = [
        [n, *(None if random.random() < 0.1 else generator(random) for generator in generators.values())]
        for n in range(150)
    ]
    with source.connect() as connection:
        # Greenplum's ANALYZE overflows on the largest floats.
        connection.execute("set gp_autostats_mode = none")
        with connection.cursor().copy("copy samples from stdin") as copy:
            for row in rows:
                copy.write_row(row)
    role = source.create_role(f"{source.schema}_reader", "superuser")
    settings = ["extra_float_digits = -3", "datestyle = 'SQL, DMY'", "timezone = 'Asia/Kathmandu'"]
    settings += ["intervalstyle = 'sql_standard'", "bytea_output = 'escape'"]
    source.execute(";".join(f"alter role {role.user} set {setting}" for setting in settings))
    tailrace.connections["source"] = role.url

    tailrace.run(build_job(source, "samples", read_path=read_path)).expect()

    assert_same_values(source, greenplum_target, "samples")


def test_floats_keep_their_bits_and_a_large_value_its_length(
    tailrace: Tailrace, source: Schema, postgres_target: Schema
) -> None:
    source.execute(r"""
        create table orders (id int, d float8, r real, note text) distributed by (id);
        insert into orders values (1, 0.1::float8 + 0.2, 1.0000001, '\.'), (2, '-0', '-0', ''),
            (3, '4.9406564584124654e-324', '1.4e-45', repeat(E'я\n\\', 1250000)), (4, 'NaN', '-Infinity', null)
    """)

    tailrace.run(build_job(source, read_path="segments")).expect()

    assert_copied(source, postgres_target)


def test_each_kind_of_table_and_query(tailrace: Tailrace, source: Schema, postgres_target: Schema) -> None:
    create_orders(source)
    source.execute("""
        create table replicated as select * from orders distributed replicated;
        create table columnar with (appendonly = true, orientation = column) as select * from orders;
        create table parted (like orders) partition by range (id) (start (1) end (9), default partition z);
        insert into parted select * from orders;
        create table "Order Items" as select id "ID", id, note "a""b", day "desc" from orders;
        create view totals as select day, sum(total) total, null::text nothing from orders group by day;
        create view newest as select * from orders order by id desc limit 7;
        create view constant as select 'a'::text only_row;
        create table empty (id int)
    """)
    tables = ["replicated", "columnar", "parted", "Order Items", "totals", "newest", "constant", "empty"]
    query = {"query": "select 'a' as only_row -- a note", "into": source.qualify_table("queried"), "mode": "replace"}

    tailrace.run(
        {"defaults": {"read_path": "segments"}, "tables": [*(build_entry(source, t) for t in tables), query]}
    ).expect()

    for table in tables:
        assert postgres_target.compute_checksum(quote(table)) == source.compute_checksum(quote(table)), table
    assert_copied(source, postgres_target, "constant", "queried")


@pytest.mark.slow
def test_a_database_in_another_encoding(
    tailrace: Tailrace, greenplum: Greenplum, postgres_target: Schema, schema: str
) -> None:
    win1251_source = greenplum.create_database(schema, "encoding 'WIN1251' lc_collate 'C' lc_ctype 'C'").create_schema(
        schema
    )
    create_orders(win1251_source)
    tailrace.connections["source"] = win1251_source.url

    tailrace.run(build_job(win1251_source, read_path="segments")).expect()

    assert_copied(win1251_source, postgres_target)


def test_a_cursor_and_deletes(tailrace: Tailrace, source: Schema, postgres_target: Schema) -> None:
    create_orders(source)
    incremental_job = build_job(source, read_path="segments", mode="merge", cursor="id", deletes=True)
    tailrace.run(incremental_job).expect()
    source.execute("delete from orders where id = 7; insert into orders values (1001)")

    assert tailrace.run(incremental_job).expect().table["deleted"] == 1

    assert_copied(source, postgres_target)


def test_an_error_on_one_segment_fails_the_table(tailrace: Tailrace, source: Schema, postgres_target: Schema) -> None:
    create_orders(source, note_bytes=500)

    result = tailrace.run(build_job(source, read_path="segments", select="note, 1 / (id - 990) as ratio"))

    assert_table_failed(result, "division by zero")
    assert postgres_target.list_tables() == []


def test_a_query_cannot_write(tailrace: Tailrace, source: Schema, postgres_target: Schema) -> None:
    """Creating the external table requires a read-write transaction, but the query must run read-only."""
    create_orders(source)
    source.execute(f"""
        create function wipe() returns int language plpgsql as $$
            begin delete from {source.qualify_table("orders")}; return 1; end $$
    """)
    query = {"query": f"select (select {source.qualify_table('wipe')}()) as done", "into": source.qualify_table("seen")}

    result = tailrace.run({"tables": [query | {"mode": "replace", "read_path": "segments"}]})

    assert_table_failed(result, "read-only")

    assert source.count_rows("orders") == 1000


def test_a_change_during_the_read_is_not_visible(
    tailrace: Tailrace, source: Schema, postgres_target: Schema, proxy: GpfdistProxy
) -> None:
    create_large_orders(source)
    before = source.compute_checksum("orders")

    def modify_table(block: Block) -> bool:
        if (block.segment, block.sequence_number) == (0, 2):
            source.execute("update orders set total = 0 where id % 50 = 0; delete from orders where id > 11000")
        return False

    proxy.should_drop_response = modify_table

    assert tailrace.run(build_job(source)).expect().table["retries"] == 0

    assert postgres_target.compute_checksum("orders") == before != source.compute_checksum("orders")


def test_a_resent_block_is_loaded_once(
    tailrace: Tailrace, source: Schema, postgres_target: Schema, proxy: GpfdistProxy
) -> None:
    create_large_orders(source)
    # Segment 0's initial block and a full data block; segment 1's first data block and its final block.
    proxy.should_drop_response = lambda block: (
        block.sequence_number in (1, 3) if block.segment == 0 else block.sequence_number == 2 or block.is_last
    )

    report = tailrace.run(build_job(source, mode="append")).expect().table

    assert {(block.segment, block.sequence_number) for block in proxy.get_repeated_blocks() if block.size} == {
        (0, 3),
        (1, 2),
    }
    assert (report["retries"], [note for note in report["notes"] if "COPY" in note]) == (0, [])
    assert_copied(source, postgres_target)


@pytest.mark.parametrize("lost_block", ["middle", "last"])
@pytest.mark.slow
def test_a_lost_block_is_detected(
    tailrace: Tailrace, source: Schema, postgres_target: Schema, proxy: GpfdistProxy, lost_block: str
) -> None:
    create_orders(source, rows=20 if lost_block == "last" else 5000, note_bytes=1000)
    dropped_blocks: list[Block] = []

    def should_drop_block(block: Block) -> bool:
        if not dropped_blocks and block.segment == 0 and block.size:
            dropped_blocks.append(block)
        return block in dropped_blocks

    proxy.should_drop_request = should_drop_block

    report = tailrace.run(build_job(source, read_path="segments")).expect().table

    assert dropped_blocks and report["retries"] >= 1
    assert_copied(source, postgres_target)
