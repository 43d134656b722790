"""The target's contents after repeated runs in each mode."""

import pytest

from e2e.clickhouse.scenario import BY_DAY, COLUMNS, LOAD_VARIANTS, Scenario, mark_slow
from harness.assertions import assert_table_failed
from harness.jobs import build_entry

INSERT_AND_DELETE_SQL = (
    "insert into orders values (2000, '2025-01-01', 1, 'new'); delete from orders where day = '2024-01-02'"
)


@pytest.mark.parametrize("keys", [mark_slow({}), BY_DAY], ids=["whole", "partitioned"])
def test_replace_leaves_only_the_new_rows_even_if_there_are_none(scenario: Scenario, keys: dict[str, object]) -> None:
    scenario.load(**keys)
    scenario.source.execute(INSERT_AND_DELETE_SQL)

    report = scenario.load(split_rows=250, **keys)

    assert (report["rows"], report["splits"] > 1) == (751, True)
    assert scenario.fetch_target_rows() == scenario.fetch_source_rows()
    scenario.source.execute("delete from orders")
    scenario.load(**keys)
    assert scenario.fetch_target_rows() == scenario.list_staging_tables() == []


@pytest.mark.slow
def test_append_keeps_identical_rows_and_identical_loads(scenario: Scenario) -> None:
    for _ in range(2):
        scenario.load(mode="append", select="1 as one", split_rows=250)

    assert scenario.database.count_rows("orders") == 2000


def test_merge_keeps_the_arriving_row_of_each_key(scenario: Scenario) -> None:
    scenario.load(mode="merge")
    deleted_rows = scenario.fetch_source_rows("day = '2024-01-02'")
    scenario.source.execute(INSERT_AND_DELETE_SQL)
    scenario.update_source_rows()

    scenario.load(mode="merge", split_rows=250)

    assert scenario.fetch_target_rows() == sorted(scenario.fetch_source_rows() + deleted_rows)


@pytest.mark.slow
def test_merge_keeps_the_highest_version(scenario: Scenario) -> None:
    keys = {"mode": "merge", "key": "day", "version_by": "id"}
    scenario.load(split_rows=250, **keys)
    newest = scenario.fetch_source_rows("id > 996")
    scenario.source.execute("delete from orders where id > 500")

    scenario.load(**keys)

    assert scenario.fetch_target_rows() == newest


def test_merge_refuses_a_repeated_key_that_has_no_version(scenario: Scenario) -> None:
    assert_table_failed(scenario.run(mode="merge", key="day"), "version_by")


def test_delete_insert_replaces_only_the_partitions_that_arrive(scenario: Scenario) -> None:
    scenario.load(**LOAD_VARIANTS["delete_insert"])
    retained_rows = scenario.fetch_source_rows("day = '2024-01-02'")
    scenario.source.execute(f"{INSERT_AND_DELETE_SQL}; delete from orders where id < 100")
    scenario.update_source_rows()

    scenario.load(split_rows=250, **LOAD_VARIANTS["delete_insert"])

    assert scenario.database.get_table_property("orders", "partition_key").strip("()") == "day"
    assert scenario.fetch_target_rows() == sorted(scenario.fetch_source_rows() + retained_rows)


@pytest.mark.slow
def test_a_load_that_exceeds_the_partition_limit_of_one_insert(scenario: Scenario) -> None:
    scenario.source.execute("update orders set day = date '2024-01-01' + id % 120")

    scenario.load(**LOAD_VARIANTS["delete_insert"])

    assert scenario.fetch_target_rows() == scenario.fetch_source_rows()


@pytest.mark.parametrize("mode", ["append", mark_slow("merge"), mark_slow("delete_insert")])
def test_a_cursor_loads_each_row_once_though_one_commits_late(scenario: Scenario, mode: str) -> None:
    keys = LOAD_VARIANTS[mode] | {"cursor": "id"}
    with scenario.source.connect(autocommit=False) as late_writer:
        late_writer.execute("insert into orders values (1001, '2024-01-01', 1, 'late')")
        scenario.source.execute("insert into orders values (1002, '2024-01-02', 1, 'prompt')")
        assert scenario.load(**keys)["rows"] == 1001
    scenario.source.execute("insert into orders values (1003, '2024-01-02', 1, 'next')")

    scenario.load(**keys)
    assert scenario.fetch_target_rows() == scenario.fetch_source_rows()
    assert scenario.load(**keys)["rows"] < 1000

    assert scenario.fetch_target_rows() == scenario.fetch_source_rows()
    state_result = scenario.tailrace.call("state", "show", scenario.write_job_file(**keys), "--json").expect()
    assert state_result.table["detail"]["position"] == "1003"


@pytest.mark.slow
def test_append_adds_a_row_again_only_if_its_cursor_has_moved(scenario: Scenario) -> None:
    keys = {"mode": "append", "cursor": "day"}
    scenario.load(**keys)
    before = scenario.fetch_target_rows()
    scenario.source.execute(
        "update orders set day = '2024-02-01' where id = 1; update orders set total = 0 where id = 3"
    )

    scenario.load(**keys)

    assert scenario.fetch_target_rows() == sorted(
        [row for row in before if row[0] != 3] + scenario.fetch_source_rows("id in (1, 3)")
    )


@pytest.mark.slow
def test_a_full_refresh_empties_the_table_first(scenario: Scenario) -> None:
    keys = LOAD_VARIANTS["append"] | {"cursor": "id"}
    scenario.load(**keys)
    scenario.source.execute(INSERT_AND_DELETE_SQL)

    scenario.load("--full-refresh", **keys)

    assert scenario.fetch_target_rows() == scenario.fetch_source_rows()


@pytest.mark.slow
def test_a_cursor_starts_from_the_targets_maximum(scenario: Scenario) -> None:
    scenario.database.create_table(f"orders ({COLUMNS})")
    scenario.database.execute("INSERT INTO orders VALUES (900, '2024-01-01', 1125, 'заказ 900')")

    scenario.load("--adopt", mode="append", cursor="id", initial="target")

    assert scenario.fetch_target_rows() == scenario.fetch_source_rows("id >= 900")


@pytest.mark.slow
def test_the_same_run_id_changes_nothing_and_is_refused_for_another_job(scenario: Scenario) -> None:
    scenario.load("--run-id", "once", mode="append")
    first = scenario.fetch_target_rows()
    scenario.update_source_rows()
    scenario.load(mode="append")

    assert scenario.load("--run-id", "once", mode="append")["rows"] == 1000
    assert "once" in scenario.run("--run-id", "once", mode="replace").stderr

    assert scenario.fetch_target_rows() == sorted(first + scenario.fetch_source_rows())


@pytest.mark.slow
def test_max_shrink_and_audit_columns(scenario: Scenario) -> None:
    keys = {"max_shrink": "10%", "audit_columns": ["_run_id", "_loaded_at"]}
    scenario.load("--run-id", "audited", **keys)
    scenario.source.execute(INSERT_AND_DELETE_SQL)

    assert_table_failed(scenario.run(**keys), "max_shrink")

    assert scenario.database.count_rows("orders WHERE _run_id = 'audited' AND _loaded_at > '2020-01-01'") == 1000


@pytest.mark.slow
def test_two_entries_fill_one_table(scenario: Scenario) -> None:
    scenario.source.execute("create table others as select * from orders")
    into = scenario.database.qualify_table("orders")
    entries = [build_entry(scenario.source, table, into=into, mode="append") for table in ("orders", "others")]

    scenario.tailrace.run({"tables": entries}).expect()

    assert scenario.fetch_target_rows() == sorted(scenario.fetch_source_rows() * 2)
