"""Sources, staging views, tags and names, as dbt parsed them."""

from harness import quote
from integrations.dbt_models import special_names
from integrations.dbt_models.warehouse import Warehouse


def list_columns(warehouse: Warehouse, view: str) -> list[str]:
    query = "select attname::text from pg_attribute where attrelid = %s::regclass and attnum > 0 order by attnum"
    return warehouse.target.fetch_column(query, [f"core.{quote(view)}"])


def get_generic_tests(warehouse: Warehouse, source: str) -> set[tuple[str, str]]:
    id = warehouse.project.read_manifest("sources")[source]["unique_id"]
    tests = [node for node in warehouse.project.read_manifest("nodes").values() if "test_metadata" in node]
    source_tests = (test for test in tests if id in test["depends_on"]["nodes"])
    return {(test["test_metadata"]["name"], test["column_name"].strip('"')) for test in source_tests}


def test_a_source_has_its_columns_and_their_types(warehouse: Warehouse) -> None:
    sources = warehouse.project.read_manifest("sources")
    assert {name: column["data_type"] for name, column in sources["люди"]["columns"].items()} == {
        "Код": "varchar(10)",
        "Полное имя": "varchar(30)",
    }
    assert sources["люди"]["description"] == "Loaded from public.люди."
    assert "value" in sources["everything"]["columns"]


def test_a_key_is_tested_where_it_must_hold(warehouse: Warehouse) -> None:
    assert get_generic_tests(warehouse, "люди") == {("unique", "Код"), ("not_null", "Код")}
    assert get_generic_tests(warehouse, "events_merged_0") == {("unique", "id"), ("not_null", "id")}
    assert get_generic_tests(warehouse, "composite_merge") == {("not_null", "shop_code"), ("not_null", "id")}
    assert get_generic_tests(warehouse, "stated_key") == {("unique", "id")}
    for source in ("keyless", "history", "events_appended_0", "everything"):
        assert get_generic_tests(warehouse, source) == set()


def test_each_table_but_the_raw_one_has_a_view_in_snake_case(warehouse: Warehouse) -> None:
    tables = warehouse.target.fetch_value("select count(*) from pg_tables where schemaname ~ '^(raw$|bus$|Схема)'")
    views = warehouse.target.fetch_column("select viewname::text from pg_views where schemaname = 'core'")
    assert len(views) == tables - 1
    assert "stg_bus__everything" not in views
    assert list_columns(warehouse, "stg_raw__люди") == ["код", "полное_имя"]
    added = {"_topic", "_partition", "_offset", "_timestamp", "_key", "_absent"}
    assert set(list_columns(warehouse, "stg_bus__composite_merge_0")) == {"shop_code", "id", "name", *added}
    assert set(list_columns(warehouse, "stg_bus__events_appended_0")) == {"id", "name", "_deleted", *added}


def test_entry_tags_apply_to_the_source_the_view_and_the_entity(warehouse: Warehouse) -> None:
    nodes = warehouse.project.read_manifest("nodes")
    assert nodes["stg_raw__table_alone"]["tags"] == nodes["table_alone"]["tags"] == ["daily", "справочники"]
    assert nodes["stg_raw__two_aggregates"]["tags"] == ["daily"]
    assert nodes["stg_bus__two_aggregates_0"]["tags"] == ["live"]
    assert nodes["stg_bus__two_aggregates_1"]["tags"] == []
    assert nodes["two_aggregates"]["tags"] == ["daily", "live"]
    # Otherwise a build by tag would leave out the tests of its key.
    assert warehouse.project.read_manifest("sources")["table_alone"]["tags"] == ["daily", "справочники"]


def test_special_characters_in_names_and_comments_are_escaped(warehouse: Warehouse) -> None:
    (source,) = (
        node for node in warehouse.project.read_manifest("sources").values() if special_names.KEY in node["columns"]
    )
    assert source["description"] == source["columns"]["select"]["description"] == special_names.COMMENT
    assert list(source["columns"]) == list(special_names.COLUMNS)
    assert (
        source["tags"] == warehouse.project.read_manifest("nodes")[special_names.MODEL]["tags"] == [special_names.TAG]
    )
    assert list_columns(warehouse, special_names.MODEL)[:-3] == list(special_names.COLUMNS.values())
    for build in warehouse.builds.values():
        assert build.result.statuses[special_names.MODEL] == "success", build.result.log
    rows = warehouse.target.fetch_rows(f'select key, "select" from core.{special_names.MODEL} order by 1')
    assert rows == [("1", "loaded"), ("2", "sent")]


def test_long_names_are_truncated_and_stay_unique(warehouse: Warehouse) -> None:
    models = [name for name in warehouse.target.list_tables_in("core") if name.startswith("очень_длинное")]
    assert sorted(warehouse.target.fetch_value(f"select id from core.{quote(name)}") for name in models) == [0, 1]
    for name in models:
        assert warehouse.builds["unchanged"].result.statuses[name] == "success"
