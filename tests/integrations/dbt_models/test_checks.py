"""The generated tests fail on invalid rows, and prevent those rows from reaching the core models."""

from integrations.dbt_models.invalid_cases import INVALID_CASES
from integrations.dbt_models.warehouse import Warehouse


def test_only_the_invalid_tables_fail_their_tests(warehouse: Warehouse) -> None:
    result = warehouse.builds["second"].result
    failed = {name: result.failures[name] for name, status in result.statuses.items() if status in ("fail", "error")}
    assert failed == {
        "stg_bus__rejected_0_fits": 1,
        "stg_bus__cut_0_fits": 2,
        # The cast raises an error, so there is no failure count.
        "stg_bus__overflowing_0_fits": None,
        "source_unique_raw_doubled__id_": 1,
        "stg_raw__doubled_pair_key": 1,
        "source_not_null_raw_null_key__id_": 1,
    }, result.log
    assert "out of range" in result.log
    assert result.code == 1


def test_a_failed_test_skips_its_entity_model(warehouse: Warehouse) -> None:
    for case in INVALID_CASES:
        assert warehouse.builds["second"].result.statuses[case.name] == "skipped"
        assert warehouse.target.count_rows(f"core.{case.name}") == 1
