"""`--backfill` and `verify --repair` with ClickHouse as the target."""

import pytest

from e2e.clickhouse.scenario import LOAD_VARIANTS, Scenario, mark_slow
from harness.assertions import assert_table_failed

HISTORY_ROW = "insert into orders values (0, '2023-12-31', 1, 'history')"


@pytest.mark.parametrize("mode", [mark_slow("append"), "merge", mark_slow("delete_insert")])
def test_a_backfill_applies_a_changed_expression_and_keeps_history(scenario: Scenario, mode: str) -> None:
    scenario.source.execute(HISTORY_ROW)
    keys = {"key": "id", "cursor": "id"} | LOAD_VARIANTS[mode]
    scenario.load(select="id, day, total, lower(note) || '!' as note", **keys)
    history = [row for row in scenario.fetch_target_rows() if row[0] == 0]
    scenario.source.execute("delete from orders where id = 0")

    assert_table_failed(scenario.run(**keys), "--backfill")
    scenario.load("--backfill", **keys)

    assert scenario.fetch_target_rows() == history + scenario.fetch_source_rows()


@pytest.mark.parametrize("mode", [mark_slow("replace"), "append", mark_slow("merge"), mark_slow("delete_insert")])
def test_repair_restores_the_rows_that_verify_names(scenario: Scenario, mode: str) -> None:
    scenario.source.execute(HISTORY_ROW)
    keys = LOAD_VARIANTS[mode] | ({} if mode == "replace" else {"cursor": "id"})
    scenario.load(**keys)
    assert scenario.call("verify", "--repair", **keys).expect().table["rows"] == 0
    history = [] if mode == "replace" else scenario.fetch_source_rows("id = 0")
    scenario.source.execute("delete from orders where id = 0")
    scenario.database.execute("ALTER TABLE orders UPDATE note = 'damaged' WHERE id = 7 SETTINGS mutations_sync = 1")

    differences = scenario.call("verify", **keys).expect(1).table["detail"]["keys"]
    scenario.call("verify", "--repair", **keys).expect()

    if mode != "delete_insert":
        assert {"key": "id=7", "difference": "changed", "columns": ["note"]} in differences
    assert scenario.fetch_target_rows() == history + scenario.fetch_source_rows()
