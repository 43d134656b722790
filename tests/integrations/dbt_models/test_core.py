"""The rows, incremental writes and storage of core models."""

from collections import Counter

import pytest

from integrations.dbt_models.case import Case
from integrations.dbt_models.cases import CASES
from integrations.dbt_models.warehouse import Warehouse


def test_the_first_build_passes(warehouse: Warehouse) -> None:
    result = warehouse.builds["first"].result
    assert (result.code, set(result.statuses.values())) == (0, {"success", "pass"}), result.log
    assert "WARNING" not in result.log


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_core_has_the_expected_rows_after_each_build(warehouse: Warehouse, case: Case) -> None:
    for name, build in warehouse.builds.items():
        assert build.result.statuses[case.name] == "success", build.result.log
        expected = case.first if name == "first" else case.second
        assert Counter(build.rows[case.name]) == Counter(expected.expected_rows), f"in the {name} build"


def test_a_build_with_no_change_writes_nothing(warehouse: Warehouse) -> None:
    second, unchanged = warehouse.builds["second"].row_locations, warehouse.builds["unchanged"].row_locations
    assert unchanged == {case.name: second[case.name] for case in CASES}


def get_unwritten_ids(warehouse: Warehouse, model: str) -> set[int]:
    return {
        id
        for id, *_ in warehouse.builds["first"].row_locations[model] & warehouse.builds["second"].row_locations[model]
    }


def test_only_the_keys_that_differ_are_written(warehouse: Warehouse) -> None:
    assert get_unwritten_ids(warehouse, "table_alone") == {1}
    assert get_unwritten_ids(warehouse, "replaced_append") == {9}
    assert get_unwritten_ids(warehouse, "events_merged") == {3}


def test_all_periods_of_a_changed_code_are_replaced_together(warehouse: Warehouse) -> None:
    assert get_unwritten_ids(warehouse, "dictionary") == {3, 4}


def test_a_model_keeps_its_table_s_types(warehouse: Warehouse) -> None:
    for name, build in warehouse.builds.items():
        assert build.types["table_alone"] == [
            ("id", "integer"),
            ("name", "character varying(20)"),
            ("price", "numeric(8,2)"),
            ("code", "character(3)"),
            ("doc", "json"),
            ("marks", "integer[]"),
            ("_row_key", "text"),
            ("_row_hash", "text"),
            ("_deleted", "boolean"),
        ], f"in the {name} build"


def test_a_model_of_events_keeps_their_types(warehouse: Warehouse) -> None:
    for name, build in warehouse.builds.items():
        assert build.types["typed_patches"][:-3] == [
            ("id", "integer"),
            ("code", "character varying(3)"),
            ("doc", "json"),
            ("marks", "integer[]"),
            ("price", "numeric(8,2)"),
        ], f"in the {name} build"
        assert build.types["absent_merge"][:-3] == [
            ("id", "integer"),
            ("name", "character varying(20)"),
            ("phone", "text"),
        ], f"in the {name} build"


def test_each_build_leaves_one_set_of_indexes(warehouse: Warehouse) -> None:
    for name, build in warehouse.builds.items():
        assert build.indexes["table_alone"] == ["btree (_row_key)", "btree (id)"], name
        assert build.indexes["composite_merge"] == ["btree (_row_key)", "btree (shop_code, id)"], name
        assert build.indexes["люди"] == ['btree ("код")', "btree (_row_key)"], name
        assert build.indexes["keyless"] == ["btree (_row_key)"], name


@pytest.mark.slow
@pytest.mark.parametrize("warehouse", ["greenplum"], indirect=True)
def test_a_table_is_distributed_by_its_key(warehouse: Warehouse) -> None:
    keys = {"table_alone": "id", "composite_merge": "shop_code, id", "люди": '"код"', "keyless": "_row_key"}
    for model, key in keys.items():
        policy = warehouse.target.fetch_value("select pg_get_table_distributedby(%s::regclass)", [f"core.{model}"])
        assert policy == f"DISTRIBUTED BY ({key})"
