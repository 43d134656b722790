"""Retained rows through each load path and layout of Greenplum."""

import pytest

from e2e.retention.orders import HISTORY, MARK, get_end_column, with_each_retention
from harness import Schema, Tailrace
from harness.catalog import get_column_types, list_staging_tables
from harness.failpoints import build_failpoint_env, build_parallel_read_env
from harness.jobs import Json, build_job
from harness.markers import mark_slow
from harness.orders import create_large_orders, create_orders

COLUMNS = ["id", "day", "total", "note"]
# Updates 10% of the rows, which also moves them to another partition, and deletes another 10%.
CHANGE_ORDERS = (
    "update orders set total = -total, day = day + 31 where id % 10 = 1; delete from orders where id % 10 = 2"
)


def assert_changes_retained(source: Schema, target: Schema, retention: Json, initial_row_count: int) -> None:
    end_column = get_end_column(retention)
    assert target.compute_checksum("orders", COLUMNS, f"{end_column} is null") == source.compute_checksum("orders")
    ended_counts = target.fetch_rows(
        f"select id % 10, count(*) from orders where {end_column} is not null and total > 0 group by 1 order by 1"
    )
    remainders = [1, 2] if retention == HISTORY else [2]
    assert ended_counts == [(remainder, initial_row_count // 10) for remainder in remainders]
    assert target.count_rows("orders") == source.count_rows("orders") + len(remainders) * initial_row_count // 10
    if retention == HISTORY:
        assert target.count_rows("orders where _valid_from is null or _valid_from >= _valid_to") == 0
    assert list_staging_tables(target) == []


@pytest.mark.parametrize("splitting", [{}, *mark_slow({"split_rows": 3000})], ids=["direct", "staged"])
@pytest.mark.parametrize("load_path", ["native", *mark_slow("segments", "copy")])
@with_each_retention
def test_a_large_load(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema, retention: Json, load_path: str, splitting: Json
) -> None:
    create_large_orders(source)
    job = build_job(source, load_path=load_path, audit_columns=["_run_id"], **retention, **splitting)
    assert tailrace.run(job).expect().table["load_path"] == load_path
    source.execute(CHANGE_ORDERS)

    report = tailrace.run(job).expect().table

    assert (report["load_path"], report["retries"], report["deleted"]) == (load_path, 0, 1200)
    assert_changes_retained(source, greenplum_target, retention, 12_000)


@pytest.mark.slow
@with_each_retention
def test_a_parallel_read(tailrace: Tailrace, source: Schema, greenplum_target: Schema, retention: Json) -> None:
    create_large_orders(source)
    tailrace.env |= build_parallel_read_env(1 << 20)
    tailrace.run(build_job(source, **retention)).expect()
    source.execute(CHANGE_ORDERS)

    tailrace.run(build_job(source, **retention)).expect()

    assert_changes_retained(source, greenplum_target, retention, 12_000)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [{"storage": "heap"}, {"storage": "column"}, {"distributed_by": "total"}, {"distributed_by": "random"}],
    ids=lambda layout: "_".join(layout.values()),
)
@with_each_retention
def test_each_layout(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema, retention: Json, layout: Json
) -> None:
    create_orders(source)
    job = build_job(source, **retention, **layout)
    tailrace.run(job).expect()
    source.execute(CHANGE_ORDERS)

    tailrace.run(job).expect()

    assert_changes_retained(source, greenplum_target, retention, 1000)


@pytest.mark.slow
@pytest.mark.parametrize("has_target_only_column", [False, True])
@with_each_retention
def test_a_row_moves_between_partitions(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema, retention: Json, has_target_only_column: bool
) -> None:
    create_orders(source)
    greenplum_target.execute(f"""
        create table orders (
            id int, day date, total numeric(12,2), note text {", review text" if has_target_only_column else ""}
        ) distributed by (id)
        partition by range (day) (start (date '2024-01-01') end (date '2024-03-01') every (interval '1 month'))
    """)
    tailrace.run(build_job(source, **retention)).expect()
    source.execute(CHANGE_ORDERS)

    tailrace.run(build_job(source, **retention)).expect()

    assert_changes_retained(source, greenplum_target, retention, 1000)


@pytest.mark.slow
@pytest.mark.parametrize("failpoint", ["publish.after_commit", "publish.before_commit"])
def test_a_retried_load_adds_each_version_once(
    tailrace: Tailrace, source: Schema, target: Schema, failpoint: str
) -> None:
    create_orders(source)
    tailrace.run(build_job(source, **HISTORY)).expect()
    source.execute(CHANGE_ORDERS)

    tailrace.run(build_job(source, **HISTORY), env=build_failpoint_env(f"{failpoint}=error")).expect()

    assert_changes_retained(source, target, HISTORY, 1000)


@pytest.mark.slow
def test_plan_shows_the_added_column_and_changes_nothing(tailrace: Tailrace, source: Schema, target: Schema) -> None:
    create_orders(source, 3)
    tailrace.run(build_job(source, mode="merge")).expect()

    plan = tailrace.call("plan", tailrace.write_job_file(build_job(source, **MARK)), "--json").expect().table["detail"]

    assert "_deleted_at" in " ".join(plan["ddl"])
    assert list(get_column_types(target, "orders")) == COLUMNS
