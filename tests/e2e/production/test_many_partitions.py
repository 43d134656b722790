"""A few rows merge into a Greenplum table of many partitions, and only their partitions are accessed."""

from dataclasses import dataclass
from typing import Any

import pytest

from e2e.production.roles import create_role
from harness import Schema, Tailrace, wait_until
from harness.assertions import assert_copied
from harness.catalog import count_loader_sessions
from harness.jobs import Json, build_job

COLUMNS = "id integer, day integer, amount integer, version integer"
CHANGED_DAYS = range(11, 21)
ROWS_PER_PARTITION = 2

# The partition count and `statement_mem`. Greenplum reserves 100 kB of that for each node of a plan.
FEW_PARTITIONS = pytest.param((40, "4MB"), id="40 partitions")
MANY_PARTITIONS = pytest.param((1000, "125MB"), id="1000 partitions", marks=pytest.mark.slow)


@dataclass(frozen=True)
class Sales:
    """Has two rows for each day, and the target has one partition for each."""

    tailrace: Tailrace
    source: Schema
    target: Schema

    def load(self, **keys: object) -> Any:
        keys = {"mode": "merge", "where": "version > 0"} | keys
        return self.tailrace.run(build_job(self.source, "sales", **keys), "--adopt", timeout=500).expect().table

    def read_partition_counters(self, expression: str) -> dict[str, int]:
        """Sums an expression of `pg_stat_all_tables` over the segments."""
        # Cloudberry's view has summed them already.
        counters = "gp_dist_random('pg_stat_all_tables')" if self.target.is_greenplum_6 else "pg_stat_all_tables"
        query = f"""
            select relname::text, sum({expression})::int from {counters}
            where schemaname = '{self.target.schema}' and relname ~ '_prt_' group by 1
        """
        return dict(self.target.fetch_rows(query))

    def read_row_versions(self) -> list[tuple[object, ...]]:
        return self.target.fetch_rows("select id, xmin::text, ctid::text from sales where version = 0 order by id")


@pytest.fixture
def sales(request: pytest.FixtureRequest, tailrace: Tailrace, source: Schema, greenplum_target: Schema) -> Sales:
    partition_count, statement_mem = request.param
    insert_sql = f"insert into sales select n, n / 2, n, 0 from generate_series(0, {partition_count * 2 - 1}) n"
    source.execute(f"create table sales ({COLUMNS}); {insert_sql}")
    greenplum_target.execute(f"""
        set gp_autostats_mode = none;
        create table sales ({COLUMNS}) distributed by (id)
        partition by range (day) (start (0) end ({partition_count}) every (1));
        {insert_sql}
    """)
    tailrace.connections["dwh"] = create_role(greenplum_target, "loader", {"statement_mem": statement_mem}).url
    source.execute("update sales set amount = -1, version = 1 where id %% 2 = 0 and day = any(%s)", [[*CHANGED_DAYS]])
    return Sales(tailrace, source, greenplum_target)


@pytest.mark.parametrize("sales", [FEW_PARTITIONS, MANY_PARTITIONS], indirect=True)
def test_a_key_with_the_partition_column_scans_only_its_partitions(sales: Sales) -> None:
    assert sales.load(key=["id", "day"])["rows"] == len(CHANGED_DAYS)

    def read_scanned_row_counts() -> dict[str, int] | None:
        """Returns None until the loader's sessions have ended and the statistics collector has their counters."""
        changes = sales.read_partition_counters("n_tup_upd + n_tup_del")
        is_reported = not count_loader_sessions(sales.target) and sum(changes.values()) == len(CHANGED_DAYS)
        # `seq_scan` would also count each scan that a plan opens and never reads.
        return sales.read_partition_counters("seq_tup_read") if is_reported else None

    # Under Cloudberry's ORCA, the `LIMIT 1` of the check for rows reads ahead through all these tiny partitions.
    read_ahead_count = 0 if sales.target.is_greenplum_6 else ROWS_PER_PARTITION
    row_counts = wait_until(read_scanned_row_counts, "the segments' statistics")
    scanned = [name for name, count in row_counts.items() if count > read_ahead_count]
    # The check whether the table has any row may read another partition or two.
    assert len(CHANGED_DAYS) <= len(scanned) <= len(CHANGED_DAYS) + 3, sorted(scanned)
    assert_copied(sales.source, sales.target, "sales")


@pytest.mark.parametrize("sales", [FEW_PARTITIONS, MANY_PARTITIONS], indirect=True)
def test_a_row_that_moves_to_another_partition_leaves_its_old_one(sales: Sales) -> None:
    sales.source.execute("update sales set day = 39, version = 1 where id = 1")
    sales.source.execute("insert into sales values (-1, 0, 5, 1)")
    unchanged_ids = sales.source.fetch_column("select id from sales where version = 0")
    expected_versions = [row for row in sales.read_row_versions() if row[0] in unchanged_ids]

    assert sales.load(key="id")["retries"] == 0

    assert_copied(sales.source, sales.target, "sales")
    assert sales.read_row_versions() == expected_versions


@pytest.mark.parametrize("sales", [FEW_PARTITIONS], indirect=True)
def test_the_merge_stays_within_a_resource_queues_memory_limit(sales: Sales) -> None:
    """`memory_limit` is sufficient for a plan over the changed partitions, but not for a plan over all."""
    name = sales.target.schema
    sales.target.execute(f"create resource queue {name} with (active_statements = 4, memory_limit = '16MB')")
    sales.target.execute(f"alter role {name}_loader resource queue {name}")

    assert sales.load(key=["id", "day"])["retries"] == 0

    assert_copied(sales.source, sales.target, "sales")


@pytest.mark.parametrize("sales", [FEW_PARTITIONS], indirect=True)
@pytest.mark.parametrize(
    "keys",
    [
        {"mode": "delete_insert", "key": "day", "where": "day between 11 and 20"},
        {"mode": "replace", "where": "day between 11 and 20", "replace_where": "day between 11 and 20"},
        {"key": "id", "cursor": "version", "where": "true", "deletes": True},
    ],
    ids=["delete_insert", "replace_where", "cursor and deletes"],
)
def test_other_modes_load_within_the_same_memory(sales: Sales, keys: Json) -> None:
    assert sales.load(**keys)["retries"] == 0

    assert_copied(sales.source, sales.target, "sales")
