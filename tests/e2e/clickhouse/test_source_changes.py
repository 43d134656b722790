"""A cursor load into ClickHouse stays correct when the source or its entry changes between runs."""

import pytest

from e2e.clickhouse.scenario import LOAD_VARIANTS, Scenario, mark_slow
from harness import Result
from harness.assertions import assert_contains, assert_table_failed
from harness.jobs import build_job


def test_a_row_that_moves_to_another_partition_is_not_duplicated(scenario: Scenario) -> None:
    scenario.source.execute("insert into orders values (1001, '2023-12-31', 1, 'the only row of its day')")
    keys = LOAD_VARIANTS["delete_insert"] | {"cursor": "id"}
    scenario.load(**keys)
    scenario.source.execute("update orders set day = '2024-01-03' where id in (1, 1001)")

    scenario.load(**keys)

    assert scenario.fetch_target_rows() == scenario.fetch_source_rows()
    assert scenario.list_staging_tables() == []


@pytest.mark.parametrize("mode", ["append", mark_slow("merge"), mark_slow("delete_insert")])
def test_a_new_column_is_filled_and_no_history_is_deleted(scenario: Scenario, mode: str) -> None:
    scenario.source.execute("insert into orders values (0, '2023-12-31', 1, 'history')")
    keys = LOAD_VARIANTS[mode] | {"cursor": "id"}
    scenario.load(**keys)
    scenario.source.execute("delete from orders where id = 0; alter table orders add region text default 'south'")

    scenario.load(**keys)

    rows = scenario.database.fetch_rows(
        f"SELECT id, region FROM {scenario.database.get_final_relation('orders')} ORDER BY id"
    )
    assert rows == [(0, None), *((id, "south") for id in range(1, 1001))]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["append", "merge"])
def test_a_table_swapped_by_rename_is_read_again(scenario: Scenario, mode: str) -> None:
    scenario.source.execute("""
        create table rebuilt (like orders including all);
        insert into rebuilt select id, day, total + 1, note from orders
    """)
    keys = LOAD_VARIANTS[mode] | {"cursor": "id"}
    scenario.load(**keys)
    scenario.source.execute("drop table orders; alter table rebuilt rename to orders")

    scenario.load(**keys)

    assert scenario.fetch_target_rows() == scenario.fetch_source_rows()


@pytest.mark.slow
def test_a_renamed_table_creates_no_duplicates(scenario: Scenario) -> None:
    keys = LOAD_VARIANTS["append"] | {"cursor": "id", "into": scenario.database.qualify_table("orders")}
    scenario.load(**keys)
    scenario.source.execute("insert into orders values (1001, '2024-01-01', 1, 'new')")
    expected = scenario.fetch_source_rows()
    scenario.source.execute("alter table orders rename to purchases")

    scenario.load(table="purchases", **keys)

    assert scenario.fetch_target_rows() == expected


@pytest.mark.slow
def test_replace_with_a_changed_parameter_requires_replace_where(scenario: Scenario) -> None:
    def run_day(day: str, **keys: object) -> Result:
        daily_job = build_job(scenario.source, mode="replace", where="day = {{ day }}", **keys) | {
            "params": {"day": day}
        }
        return scenario.tailrace.run(daily_job)

    run_day("2024-01-01").expect()

    assert_table_failed(run_day("2024-01-02"), "replace_where: true")
    assert scenario.fetch_target_rows() == scenario.fetch_source_rows("day = '2024-01-01'")
    run_day("2024-01-02", replace_where=True).expect()
    assert scenario.fetch_target_rows() == scenario.fetch_source_rows("day = '2024-01-02'")


@pytest.mark.slow
def test_replace_from_an_emptied_source_reports_the_deleted_rows(scenario: Scenario) -> None:
    scenario.load()
    scenario.source.execute("delete from orders")

    assert scenario.call("plan").expect().table["detail"]["expected_deleted_rows"] == 1000
    assert_contains(scenario.tailrace.call("run", scenario.write_job_file()).expect().stderr, "1,000 deleted")

    assert scenario.fetch_target_rows() == []


def test_restarted_ids_do_not_overwrite_the_loaded_rows(scenario: Scenario) -> None:
    keys = LOAD_VARIANTS["append"] | {"cursor": "id"}
    scenario.load(**keys)
    loaded_rows = scenario.fetch_target_rows()
    scenario.source.execute("""
        truncate orders;
        insert into orders select id, '2025-06-01', -id, 'restarted' from generate_series(1, 5) id
    """)

    assert_table_failed(scenario.run(**keys), "other rows under cursor values", "--backfill")

    assert scenario.fetch_target_rows() == loaded_rows
