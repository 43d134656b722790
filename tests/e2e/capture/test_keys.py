"""Keys of any type and content identify their rows in the target."""

import pytest

from e2e.capture.scenario import Capture, build_large_value, on_both_targets
from harness import quote

TEXT_KEYS = [
    "",
    " ",
    "a",
    "a ",
    "A",
    "NULL",
    "\\N",
    "\\",
    "\\\\",
    "it's",
    '"',
    "{a,b}",
    "a\tb\nc\r",
    "Ёж",
    "😀",
    "$$%s",
]

# Three values of each type.
TYPED_KEYS = {
    "bigint": ["-9223372036854775808", "0", "9223372036854775807"],
    "numeric": ["1.50", "NaN", "1e-30"],
    "double precision": ["0.30000000000000004", "0.3", "5e-324"],
    "real": ["1.1", "1.1000001", "Infinity"],
    "char(4)": ["a", "я b", ""],
    "bytea": ["\\x", "\\x005c", "\\xff27"],
    "uuid": [f"{digit * 8}-0000-0000-0000-000000000000" for digit in "05f"],
    "date": ["infinity", "0044-03-15 BC", "2024-02-29"],
    "timestamptz": ["2024-03-31 01:30:00.000001+05:45", "2024-03-31 01:30:00.000002+05:45", "-infinity"],
    "interval": ["1 mon", "-1 day 00:00:00.000001", "0"],
    "inet": ["10.0.0.1", "10.0.0.1/8", "::1"],
    "bit(3)": ["101", "100", "000"],
    "int[]": ["{}", "{1,2}", "{{1},{2}}"],
    "mood": ["", "так себе", "NULL"],
}


@on_both_targets
def test_a_composite_key_with_special_characters(capture: Capture) -> None:
    capture.source.execute("""
        create table orders (status text, "Имя ""x"" " text, body text, shop int, primary key (shop, "Имя ""x"" "));
        alter table orders alter body set storage external
    """)
    capture.source.execute(
        f"insert into orders select 'new', name, {build_large_value('name || shop')}, shop"
        " from unnest(%s::text[]) name, generate_series(1, 4) shop",
        [TEXT_KEYS],
    )
    capture.entries["orders"] = {}
    capture.load()

    capture.load_changes_and_compare(
        "update orders set status = 'paid' where shop = 1",
        "delete from orders where shop = 2",
        r"""update orders set "Имя ""x"" " = "Имя ""x"" " || '\''' where shop = 3""",
    )

    assert capture.target.count_rows("orders") == 3 * len(TEXT_KEYS)


@pytest.mark.slow
@on_both_targets
def test_keys_of_other_types(capture: Capture) -> None:
    capture.source.execute("create type mood as enum ('', 'так себе', 'NULL')")
    tables = [f"by_{type_name.split('(')[0].split()[0].replace('[]', '_array')}" for type_name in TYPED_KEYS]
    for table, (type_name, values) in zip(tables, TYPED_KEYS.items(), strict=True):
        capture.source.execute(f"""
            create table {table} (id {type_name} primary key, number int, body text);
            alter table {table} alter body set storage external
        """)
        capture.source.execute(
            f"insert into {table} select value::{type_name}, n, {build_large_value('n')}"
            " from unnest(%s::text[]) with ordinality u(value, n)",
            [values],
        )
        capture.entries[table] = {}
    capture.load_and_compare()

    capture.load_changes_and_compare(*(f"update {table} set number = -number" for table in tables))
    for number in (-1, -2):
        capture.load_changes_and_compare(*(f"delete from {table} where number = {number}" for table in tables))


@pytest.mark.slow
@on_both_targets
def test_a_configured_key_with_a_replica_identity_index(capture: Capture) -> None:
    capture.create_table(columns="id int not null, status text", key="id")
    capture.source.execute(
        "create unique index by_id on orders (id); alter table orders replica identity using index by_id"
    )
    capture.load()

    capture.load_changes_and_compare("update orders set id = 10 where id = 1", "delete from orders where id = 2")

    assert capture.fetch_ids() == [3, 4, 5, 10]


@pytest.mark.slow
@on_both_targets
def test_a_table_name_with_special_characters(capture: Capture) -> None:
    table = quote("Заказы 'a' \"b\" \\.c")
    capture.create_table(table, where="status <> 'hidden'")
    capture.load()

    capture.load_changes_and_compare(f"update {table} set id = 10 where id = 1", f"delete from {table} where id = 2")

    assert capture.fetch_ids(table) == [3, 4, 5, 10]
