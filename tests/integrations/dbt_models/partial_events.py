"""Entities whose events have only some of their fields, so that a core row is made of several events."""

from decimal import Decimal
from typing import Any

from integrations.dbt_models.case import Case, Event, Round, build_delete_event, build_tombstone

TABLE = "id int primary key, name varchar(20), phone text"
SELECTED_COLUMNS = "id, name, phone"
DELETE_WHEN = {"delete_when": {"op": "DELETE"}}
MERGE = {"mode": "merge", "key": "id"}
NAMES = {"columns": {"id": "int", "name": "text"}, **DELETE_WHEN}
PHONES = {"columns": {"id": "int", "phone": "text"}, **DELETE_WHEN}


def build_patch(id: int, aggregate: int = 0, partition: int = 0, seconds_ago: int = 0, **fields: Any) -> Event:
    return Event({"id": id, **fields}, str(id), aggregate, partition, seconds_ago)


def build_insert_sql(row_count: int) -> str:
    return f"insert into THIS select id, 'Анна', '111' from generate_series(1, {row_count}) id"


def build_absent_field_case(mode: str) -> Case:
    """An absent field keeps the SQL row's value, unless that row has been deleted since."""
    name = f"absent_{mode}"
    first = Round(
        build_insert_sql(5),
        after=[
            *(build_patch(1, name="Аня"), build_patch(2, name="Аня", phone=None), build_patch(3)),
            *(build_delete_event(4), build_patch(4, name="Вера"), build_patch(6, phone="666")),
        ],
        expected_rows=[
            *((1, "Аня", "111"), (2, "Аня", None), (3, "Анна", "111")),
            *((4, "Вера", None), (5, "Анна", "111"), (6, None, "666")),
        ],
        selected_columns=SELECTED_COLUMNS,
    )
    second = Round(
        "update THIS set name = 'Ия', phone = '222'; delete from THIS where id in (2, 3, 5)",
        after=[build_patch(1, phone="333"), build_patch(4, name="Вера")],
        expected_rows=[(1, "Ия", "333"), (4, "Вера", "222")],
        selected_columns=SELECTED_COLUMNS,
    )
    return Case(name, first, second, TABLE, {}, [{"like": f"raw.{name}", "mode": mode, "key": "id", **DELETE_WHEN}])


def build_merged_delete_case(name: str, table: str | None, phones_keys: dict[str, str]) -> Case:
    """A delete in the merged aggregate of names also removes the key's earlier events in the aggregate of phones."""
    first = Round(
        build_insert_sql(5) if table else "",
        after=[
            *(build_patch(id, aggregate=1, phone="222") for id in (1, 2, 3, 4, 5, 6)),
            *(build_patch(1, name="Аня"), build_delete_event(2), build_tombstone(3), build_delete_event(6)),
            *(build_delete_event(4), build_patch(4, name="Вера")),
            *(build_tombstone(5), build_patch(5, aggregate=1, phone="555")),
        ],
        expected_rows=[(1, "Аня", "222"), (4, "Вера", None), (5, None, "555")],
        selected_columns=SELECTED_COLUMNS,
    )
    second = Round(
        "delete from THIS" if table else "",
        after=[
            build_delete_event(1),
            build_delete_event(4),
            build_tombstone(5),
            build_patch(2, aggregate=1, phone="777"),
        ],
        expected_rows=[(2, None, "777")],
        selected_columns=SELECTED_COLUMNS,
    )
    return Case(name, first, second, table, {}, [NAMES | MERGE, PHONES | phones_keys])


PARTIAL_EVENTS = [
    *(build_absent_field_case(mode) for mode in ("append", "merge")),
    build_merged_delete_case("merged_delete", TABLE, {}),
    build_merged_delete_case("merged_delete_in_both", TABLE, MERGE),
    build_merged_delete_case("merged_delete_no_table", None, {}),
    Case(
        "successive_patches",
        Round(
            build_insert_sql(5),
            before=[build_patch(5, phone="stale")],
            after=[
                *(build_patch(1, phone="222"), build_patch(1, phone="333"), build_patch(1, name="Аня")),
                *(build_patch(2, phone="222"), build_patch(2, phone=None), build_patch(2, name="Аня")),
                *(build_patch(3, phone="222"), build_delete_event(3), build_patch(3, name="Вера")),
                *(
                    build_patch(4, aggregate=1, phoneNumber="222"),
                    build_patch(4, name="Аня"),
                    build_patch(4, aggregate=1),
                ),
                build_patch(5, name="Аня"),
            ],
            expected_rows=[
                (1, "Аня", "333"),
                (2, "Аня", None),
                (3, "Вера", None),
                (4, "Аня", "222"),
                (5, "Аня", "111"),
            ],
            selected_columns=SELECTED_COLUMNS,
        ),
        Round(
            "delete from THIS where id > 1",
            after=[build_patch(1, name="Ия")],
            expected_rows=[(1, "Ия", "111")],
            selected_columns=SELECTED_COLUMNS,
        ),
        TABLE,
        aggregates=[
            {"like": "raw.successive_patches", **DELETE_WHEN, "rename": {"_absent": "missing"}},
            {"columns": {"id": "int", "Phone": "text"}, "paths": {"Phone": "phoneNumber"}},
        ],
    ),
    Case(
        "deleted_before_snapshot",
        Round(
            build_insert_sql(2),
            expected_rows=[(1, "Анна", "111"), (2, "Анна", "111")],
            selected_columns=SELECTED_COLUMNS,
        ),
        # The load does not propagate deletes, so it keeps the old row 1.
        Round(
            "delete from THIS where id = 1; update THIS set phone = '222', version = default",
            before=[build_delete_event(1), build_delete_event(2), build_patch(2, name="Анна", phone="222")],
            after=[build_patch(1, name="Вера"), build_patch(2, name="Аня")],
            expected_rows=[(1, "Вера", None), (2, "Аня", "222")],
            selected_columns=SELECTED_COLUMNS,
        ),
        f"{TABLE}, version serial",
        {"mode": "merge", "cursor": "version"},
        [{"columns": {"id": "int", "name": "text", "phone": "text"}, **DELETE_WHEN}],
    ),
    Case(
        "typed_patches",
        Round(
            after=[
                build_patch(1, seconds_ago=30, code="ab", doc={"a": 1}, marks=[1, 2], price=1.5),
                build_patch(1, partition=1, seconds_ago=60, code="old", marks=[]),
                build_patch(1, partition=1, price=2.5),
            ],
            expected_rows=[(1, "ab", '{"a": 1}', "{1,2}", Decimal("2.50"))],
            selected_columns="id, code, doc::text, marks::text, price",
        ),
        Round(
            after=[build_patch(1, marks=[3])],
            expected_rows=[(1, "ab", '{"a": 1}', "{3}", Decimal("2.50"))],
            selected_columns="id, code, doc::text, marks::text, price",
        ),
        None,
        aggregates=[
            {
                "columns": {
                    "id": "int",
                    "code": "varchar(3)",
                    "doc": "json",
                    "marks": "int[]",
                    "price": "numeric(8,2)",
                },
                "key": "id",
            }
        ],
    ),
]
