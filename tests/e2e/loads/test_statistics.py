"""The statistics that a load leaves for the planner."""

import pytest

from harness import Schema, Tailrace
from harness.jobs import build_job

ROW_COUNT = 20_000
FILLER_COLUMNS = ", ".join(f"null::integer as filler_{index}" for index in range(200))


def load_wide_table(tailrace: Tailrace, source: Schema) -> None:
    source.execute(
        f"create table wide as select id, id % 1000 as customer, floor(log(id))::integer as status, {FILLER_COLUMNS}"
        f" from generate_series(1, {ROW_COUNT}) id"
    )
    tailrace.run(build_job(source, "wide")).expect()


def count_histogram_buckets(target: Schema, column: str) -> int:
    condition = f"schemaname = '{target.schema}' and tablename = 'wide' and attname = '{column}'"
    return int(target.fetch_value(f"select array_length(histogram_bounds, 1) - 1 from pg_stats where {condition}"))


def test_a_wide_table_gets_a_smaller_sample_and_close_estimates(
    tailrace: Tailrace, source: Schema, target: Schema
) -> None:
    load_wide_table(tailrace, source)

    assert count_histogram_buckets(target, "id") == 25
    for rows in (
        "wide where id < 5000",
        "wide where status = 3",
        "wide where customer in (7, 8, 9) or id > 15000",
        "wide a join wide b on a.id = b.customer",
    ):
        plan = target.fetch_value(f"explain (format json) select 1 from {rows}")[0]["Plan"]
        assert plan["Plan Rows"] == pytest.approx(target.count_rows(rows), rel=0.2), rows


def test_a_columns_own_statistics_target_is_kept(tailrace: Tailrace, source: Schema, target: Schema) -> None:
    target.execute(
        f"create table wide as select 1 as id, 1 as customer, 1 as status, {FILLER_COLUMNS} limit 0;"
        " alter table wide alter id set statistics 40"
    )

    load_wide_table(tailrace, source)

    assert count_histogram_buckets(target, "id") == 40
