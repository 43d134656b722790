"""Creation of new target tables, and changes to existing ones."""

import pytest

from e2e.clickhouse.scenario import BY_DAY, COLUMNS, Scenario, mark_slow
from harness.assertions import assert_contains, assert_table_failed

LAYOUT = "concat(engine, '|', sorting_key, '|', partition_key)"


@pytest.mark.parametrize(
    ("keys", "layout", "nullable"),
    [
        ({}, "MergeTree|id|", ["day", "total", "note"]),
        (
            {"order_by": ["note", "id"], "partition_by": "toYYYYMM(day)"},
            "MergeTree|note, id|toYYYYMM(day)",
            ["total"],
        ),
        ({"mode": "merge", "version_by": "day"}, "ReplacingMergeTree|id|", ["total", "note"]),
        mark_slow({"engine": "ReplacingMergeTree"}, "ReplacingMergeTree|id|", ["day", "total", "note"]),
    ],
    ids=["default", "stated", "merge", "engine"],
)
def test_the_layout_of_a_new_table(
    scenario: Scenario, keys: dict[str, object], layout: str, nullable: list[str]
) -> None:
    scenario.load(**keys)

    assert (
        scenario.database.get_table_property("orders", LAYOUT).replace("(id)", "id").replace("(note, id)", "note, id")
        == layout
    )
    assert [
        name for name, type_name in scenario.database.get_column_types("orders").items() if "Nullable" in type_name
    ] == nullable
    assert scenario.fetch_target_rows() == scenario.fetch_source_rows()
    assert scenario.list_staging_tables() == []


@pytest.mark.slow
def test_a_table_with_no_key_is_not_sorted(scenario: Scenario) -> None:
    scenario.source.execute("alter table orders drop constraint orders_pkey")

    scenario.load()

    assert scenario.database.get_table_property("orders", LAYOUT) == "MergeTree||"
    assert scenario.database.get_column_types("orders")["id"] == "Nullable(Int32)"


@pytest.mark.slow
def test_special_characters_in_names_and_a_missing_database(scenario: Scenario) -> None:
    names = ["desc", "Имя", 'a"b', "a`b", "a\\b", "it's", "a\tb", "ID", "id"]
    columns = ", ".join(f'{n} as "{name.replace(chr(34), chr(34) * 2)}"' for n, name in enumerate(names))
    scenario.source.execute(f'create table "Order `Items\'" as select {columns}')
    database = scenario.database.with_name(f"{scenario.database.name} витрина")

    for _ in range(2):
        scenario.load(table="Order `Items'", into=f"{database.name}.Order `Items'", order_by="a`b")

    assert list(database.get_column_types("Order `Items'")) == names
    assert database.fetch_rows('SELECT * FROM "Order `Items\'"') == [tuple(range(len(names)))]


@pytest.mark.slow
def test_an_unqualified_name_uses_the_connections_database(scenario: Scenario) -> None:
    scenario.load(into="orders")

    assert scenario.fetch_target_rows() == scenario.fetch_source_rows()


@pytest.mark.parametrize("partitions", [mark_slow(""), "PARTITION BY day"], ids=["whole", "partitioned"])
def test_an_adopted_table_keeps_its_definition(scenario: Scenario, partitions: str) -> None:
    database = scenario.database
    database.execute(
        "CREATE TABLE orders (note String COMMENT 'Заметка' CODEC(ZSTD(3)), total Decimal(18, 4), day Date, id UInt32,"
        " origin String DEFAULT 'shop', twice UInt64 MATERIALIZED id * 2, half Float64 ALIAS id / 2,"
        " INDEX notes note TYPE bloom_filter GRANULARITY 1, PROJECTION days (SELECT day, count() GROUP BY day),"
        f" CONSTRAINT positive CHECK id > 0) ENGINE = MergeTree {partitions} PRIMARY KEY id ORDER BY (id, day)"
        " TTL day + INTERVAL 100 YEAR SETTINGS index_granularity = 1024 COMMENT 'Заказы'",
        "INSERT INTO orders (id, day) VALUES (5000, '2020-01-01')",
        f"CREATE VIEW totals AS SELECT count() AS n FROM {database.qualify_table('orders')}",
    )
    definition = database.get_table_property("orders", "create_table_query")

    assert_table_failed(scenario.run(), "--adopt")
    assert database.count_rows("orders") == 1
    scenario.load("--adopt")
    scenario.update_source_rows()
    scenario.load()

    assert scenario.fetch_target_rows() == scenario.fetch_source_rows()
    assert database.get_table_property("orders", "create_table_query") == definition
    assert (
        database.count_rows("orders WHERE origin = 'shop' AND twice = id * 2")
        == database.fetch_value("SELECT n FROM totals")
        == 1000
    )


@pytest.mark.slow
def test_a_recreated_table_requires_adopt_again(scenario: Scenario) -> None:
    scenario.load()
    scenario.database.execute("DROP TABLE orders")
    scenario.database.create_table(f"orders ({COLUMNS})")
    scenario.database.execute("INSERT INTO orders (id) VALUES (5000)")

    assert_table_failed(scenario.run(), "--adopt")
    scenario.load(mode="append")

    assert scenario.database.count_rows("orders") == 1001


@pytest.mark.parametrize(
    "keys", [{"mode": "append"}, mark_slow(BY_DAY), mark_slow({})], ids=["append", "partitioned", "whole"]
)
def test_a_new_column_is_added_unless_the_job_forbids_it(scenario: Scenario, keys: dict[str, object]) -> None:
    scenario.load(**keys)
    scenario.source.execute("alter table orders add paid boolean default true")

    assert_table_failed(scenario.run(schema_changes="fail", **keys), "paid")
    assert "paid" not in scenario.database.get_column_types("orders")
    scenario.load(**keys)

    assert scenario.database.get_column_types("orders")["paid"] == "Nullable(Bool)"
    assert scenario.database.count_rows("orders WHERE paid") == 1000
    assert scenario.database.count_rows("orders WHERE paid IS NULL") == (1000 if "mode" in keys else 0)


@pytest.mark.slow
def test_a_dropped_source_column_requires_schema_changes_follow(scenario: Scenario) -> None:
    scenario.load()
    scenario.source.execute("alter table orders drop note")

    assert_table_failed(scenario.run(), "note", "schema_changes")
    scenario.load(schema_changes="follow")

    assert scenario.database.count_rows("orders WHERE note IS NULL") == 1000


@pytest.mark.slow
def test_a_column_is_not_widened_and_a_failed_load_adds_none(scenario: Scenario) -> None:
    scenario.load()
    before = scenario.database.get_column_types("orders"), scenario.fetch_target_rows()
    scenario.source.execute(
        "alter table orders alter id type bigint, add extra text; insert into orders values (1 << 30)"
    )
    scenario.source.execute("update orders set id = id * 2 where id > 1000")

    assert_table_failed(scenario.run(), '"id"', "2147483648")

    assert (scenario.database.get_column_types("orders"), scenario.fetch_target_rows()) == before


def test_plan_shows_the_ddl_and_writes_nothing(scenario: Scenario) -> None:
    detail = scenario.call("plan", **BY_DAY).expect().table["detail"]

    assert_contains(str(detail["ddl"]), "CREATE TABLE", "MergeTree", "PARTITION BY", "Decimal(12")
    assert scenario.database.list_tables() == []
    assert scenario.ledger.name not in scenario.database.fetch_column("SHOW DATABASES")


@pytest.mark.parametrize("keys", [{}, mark_slow({"mode": "merge"})], ids=["replace", "merge"])
def test_verify_names_the_rows_that_differ(scenario: Scenario, keys: dict[str, object]) -> None:
    for _ in range(2):
        scenario.load(**keys)
    assert scenario.call("verify", **keys).expect().table["detail"]["target_rows"] == 1000
    scenario.source.execute(
        "update orders set note = null where id = 7; delete from orders where id = 8; insert into orders values (4000)"
    )

    differences = scenario.call("verify", **keys).expect(1).table["detail"]["keys"]

    assert {key["key"]: key["difference"] for key in differences} == {
        "id=7": "changed",
        "id=8": "extra",
        "id=4000": "missing",
    }


@pytest.mark.slow
def test_a_dictionarys_source_table_is_replaced(scenario: Scenario) -> None:
    scenario.load()
    scenario.database.execute(
        "CREATE DICTIONARY notes (id Int32, note Nullable(String)) PRIMARY KEY id LAYOUT(COMPLEX_KEY_DIRECT())"
        f" SOURCE(CLICKHOUSE(DB '{scenario.database.name}' TABLE 'orders'))"
    )
    scenario.update_source_rows()

    scenario.load()

    assert scenario.fetch_target_rows() == scenario.fetch_source_rows()
    assert scenario.list_staging_tables() == ["notes"]
