"""Builds that could corrupt a core table: two concurrent builds, and a build after a column type change."""

from decimal import Decimal

import pytest

from harness import wait_until
from integrations.dbt_models.warehouse import Warehouse

# Each starts dbt twice.
pytestmark = pytest.mark.slow


def test_concurrent_builds_do_not_duplicate_rows(warehouse: Warehouse) -> None:
    target = warehouse.target
    query = "select id, name from core.events_merged order by id"
    expected = target.fetch_rows(query)
    target.execute("delete from core.events_merged")
    waiting_query = """
        select count(distinct pid) from pg_locks
        where not granted and pid in (select pid from pg_stat_activity where datname = current_database())
    """
    with target.connect(autocommit=False) as lock_connection:
        # This lets a build find the keys that the table lacks, but not write them.
        lock_connection.execute("lock table core.events_merged in share mode")
        builds = [warehouse.project.start_dbt("run", "--select", "events_merged") for _ in range(2)]
        wait_until(lambda: target.fetch_value(waiting_query) == 2, "both builds to wait for a lock", timeout=180)
    for build in builds:
        log, _ = build.communicate(timeout=120)
        assert build.returncode == 0, log
    assert target.fetch_rows(query) == expected


def test_a_wider_scale_stops_the_model_until_it_is_refreshed(warehouse: Warehouse) -> None:
    warehouse.target.execute("""
        drop view core.stg_raw__table_alone;
        alter table raw.table_alone alter price type numeric(10, 4);
        update raw.table_alone set price = 1.2345 where id = 1
    """)
    query = "select price from core.table_alone where id = 1"

    result = warehouse.project.run_dbt("run", "--select", "+table_alone")

    assert result.statuses["table_alone"] == "error", result.log
    assert "numeric(10,4)" in result.log and "--full-refresh" in result.log
    assert warehouse.target.fetch_value(query) is None
    assert warehouse.project.run_dbt("run", "--select", "table_alone", "--full-refresh").code == 0
    assert warehouse.target.fetch_value(query) == Decimal("1.2345")
