"""Splits cover a table once, from one snapshot, whatever its key and its statistics."""

from typing import Any

import pytest

from e2e.loads.support import count_staged_splits, limit_source_rate
from harness import Schema, Tailrace, wait_until
from harness.assertions import assert_contains, assert_copied, assert_table_failed
from harness.jobs import build_job
from harness.orders import create_orders

SERIES = "from generate_series(1, 4000) n"
CASE_INSENSITIVE_COLLATION = (
    "create collation blind (provider = icu, locale = 'und-u-ks-level2', deterministic = false)"
)

# SQL that creates `t` with 4000 rows, and the keys that split it.
TABLE_CASES: dict[str, tuple[str, dict[str, str]]] = {
    "nulls in the split column": (f"create table t as select n, nullif(n % 7, 0) * n as k {SERIES}", {"split_by": "k"}),
    "case-insensitive text key": (
        f"{CASE_INSENSITIVE_COLLATION}; create table t (k text collate blind);"
        f" insert into t select (array['a', 'B', 'b', 'b1', 'C', 'я', 'Я'])[1 + n % 7] || repeat('x', n % 3) {SERIES}",
        {"split_by": "k"},
    ),
    "text key full of quotes": (
        rf"create table t as select '''\' || n || E'\n%' as k {SERIES}",
        {"split_by": "k"},
    ),
    "float key with NaN and infinities": (
        f"create table t as select (array[n / 7.0, 'NaN', 'inf', '-inf', null]::real[])[1 + n % 5] k {SERIES}",
        {"split_by": "k"},
    ),
    "timestamp key": (
        f"create table t as select timestamptz '2024-01-01' + n * interval '1.000001 s' as k {SERIES}",
        {"split_by": "k"},
    ),
    "uuid key": (
        f"create table t (k uuid primary key); insert into t select md5(n::text)::uuid {SERIES}",
        {"consistency": "per_split"},
    ),
    "view": (
        f"create table base as select n {SERIES}; create view t as select n, n * 2 m from base",
        {"split_by": "m"},
    ),
    "materialised view": (f"create materialized view t as select n {SERIES}", {}),
    "no key, twin rows, no statistics": (f"create table t as select n % 10 as n {SERIES}", {}),
    "stale statistics": (
        f"create table t (n int) with (autovacuum_enabled = off); insert into t values (0); analyze t;"
        f" insert into t select n {SERIES} offset 1",
        {},
    ),
    "partitioned table": (
        f"""
        create table t (n int, k int) partition by range (k);
        create table low partition of t for values from (0) to (100);
        create table empty partition of t for values from (-5) to (0);
        create table rest (k int, n int) partition by hash (n);
        create table rest_0 partition of rest for values with (modulus 2, remainder 0);
        create table rest_1 partition of rest for values with (modulus 2, remainder 1);
        alter table t attach partition rest default;
        insert into t select n, nullif(n, 7) {SERIES}
        """,
        {},
    ),
    "inheritance": (
        f"create table t as select n {SERIES} limit 1000; create table child (extra int) inherits (t);"
        f" insert into child select n, n {SERIES} limit 3000",
        {},
    ),
}


@pytest.mark.parametrize("case", TABLE_CASES)
def test_each_row_is_read_once(tailrace: Tailrace, source: Schema, greenplum_target: Schema, case: str) -> None:
    ddl, keys = TABLE_CASES[case]
    source.execute(ddl)

    report = tailrace.run(build_job(source, "t", split_rows=500, **keys)).expect().table

    assert report["rows"] == 4000
    assert report["splits"] >= 3
    assert report["consistency"] == keys.get("consistency", "snapshot")
    assert_copied(source, greenplum_target, "t")


@pytest.mark.parametrize("keys", [{}, {"split_by": "k"}], ids=["chosen", "split_by"])
def test_a_skewed_key_produces_splits_of_similar_size(
    tailrace: Tailrace, source: Schema, postgres_target: Schema, keys: dict[str, str]
) -> None:
    source.execute("""
        create table t (k bigint primary key);
        insert into t select case when n <= 19800 then n else (n - 19800) * 10000 + 20000 end
        from generate_series(1, 20000) n
    """)
    sizes_table = postgres_target.qualify_table("sizes")
    record_sizes_sql = (
        f"create table {sizes_table} as select (receipt::json->>'rows')::int as size from tailrace.receipts"
    )

    tailrace.run(build_job(source, "t", split_rows=2500, before=record_sizes_sql, **keys)).expect()

    assert postgres_target.fetch_column("select size from sizes") == pytest.approx([2500] * 8, rel=0.25)
    assert_copied(source, postgres_target, "t")


@pytest.mark.parametrize("keys", [{}, {"split_by": "id"}], ids=["chosen", "split_by"])
def test_all_splits_read_one_snapshot(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema, keys: dict[str, Any]
) -> None:
    create_orders(source, 6000)
    before = source.compute_checksum("orders")
    limit_source_rate(tailrace, source, 2000)
    run = tailrace.start_run(build_job(source, split_rows=500, **keys), "--slots", "2")
    wait_until(lambda: count_staged_splits(greenplum_target), "the first split")

    source.execute("delete from orders where id % 5 = 0; update orders set id = -id, note = 'changed'")

    staged_split_count = count_staged_splits(greenplum_target)
    report = run.wait_for_result().expect().table
    assert 0 < staged_split_count < report["splits"] - 2, "no split began after the change"
    assert report["consistency"] == "snapshot"
    assert greenplum_target.compute_checksum("orders") == before


def test_a_volatile_filter_is_read_as_one_split(tailrace: Tailrace, source: Schema, postgres_target: Schema) -> None:
    create_orders(source)

    report = tailrace.run(build_job(source, mode="replace", where="random() < 2", split_rows=100)).expect().table

    assert report["splits"] == 1
    assert_contains(" ".join(report["notes"]), "one split", "split_by")
    assert_copied(source, postgres_target)


@pytest.mark.parametrize("values", ["null::int", "7"])
def test_a_split_column_with_one_value(
    tailrace: Tailrace, source: Schema, postgres_target: Schema, values: str
) -> None:
    source.execute(f"create table t as select n, {values} as k {SERIES}")

    tailrace.run(build_job(source, "t", split_rows=500, split_by="k")).expect()

    assert_copied(source, postgres_target, "t")


def test_an_unsortable_split_column_is_an_error(tailrace: Tailrace, source: Schema, postgres_target: Schema) -> None:
    source.execute(f"create table t as select n, to_json(n) as k {SERIES}")

    assert_table_failed(tailrace.run(build_job(source, "t", split_rows=500, split_by="k")), "split_by", "json")
