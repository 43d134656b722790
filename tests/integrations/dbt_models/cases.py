"""The entities whose models must build and contain the expected rows."""

from datetime import date
from decimal import Decimal

from integrations.dbt_models.case import (
    PLAIN_EVENTS,
    PLAIN_TABLE,
    Case,
    Event,
    Round,
    build_delete_event,
    build_tombstone,
    build_upsert_event,
)
from integrations.dbt_models.partial_events import PARTIAL_EVENTS

MERGED_EVENTS = {**PLAIN_EVENTS, "mode": "merge", "key": "id"}
VERSIONED_TABLE = f"{PLAIN_TABLE}, version serial"
LOADS: dict[str, dict[str, object]] = {
    "replaced": {},
    "pruned": {"mode": "merge", "cursor": "version", "deletes": True},
    "growing": {"mode": "merge", "cursor": "version"},
}


def build_overlay_case(load: str, mode: str) -> Case:
    """Returns the case for one table configuration (`load`, a key of `LOADS`) and one event `mode`."""
    propagates_deletes, applies_tombstones = load != "growing", mode == "merge"
    first = Round(
        "insert into THIS select id, 'loaded' from generate_series(1, 9) id",
        before=[build_upsert_event(1, "stale"), build_delete_event(2), build_upsert_event(10, "gone since")],
        after=[
            *(
                build_upsert_event(3, "older"),
                build_upsert_event(3, "newer"),
                build_delete_event(4),
                build_delete_event(5),
                build_upsert_event(5, "back"),
            ),
            *(build_tombstone(6), build_upsert_event(11, "new"), build_delete_event(12)),
        ],
        expected_rows=[
            *[(1, "loaded"), (3, "newer"), (5, "back"), (7, "loaded"), (8, "loaded"), (9, "loaded"), (11, "new")],
            *[(2, "loaded")] * propagates_deletes,
            *[(6, "loaded")] * (not applies_tombstones),
        ],
    )
    second = Round(
        "update THIS set name = 'reloaded', version = default where id in (2, 3, 5, 6);"
        "delete from THIS where id in (4, 7); insert into THIS values (11, 'reloaded')",
        before=[build_upsert_event(2, "made again"), build_upsert_event(6, "made again")],
        after=[build_upsert_event(1, "changed"), build_delete_event(8)],
        expected_rows=[
            *[(1, "changed"), (9, "loaded"), *((id, "reloaded") for id in (2, 3, 5, 6, 11))],
            *[(7, "loaded")] * (not propagates_deletes),
        ],
    )
    events = MERGED_EVENTS if mode == "merge" else PLAIN_EVENTS
    return Case(f"{load}_{mode}", first, second, VERSIONED_TABLE, LOADS[load], [events])


def build_composite_key_case(mode: str) -> Case:
    def build_event(shop: str, id: int, **fields: str) -> Event:
        return Event({"shopCode": shop, "id": id, **fields})

    selected_columns = "shop_code, id, name"
    first = Round(
        "insert into THIS values ('а', 1, 'loaded'), ('а', 2, 'loaded'), ('б', 1, 'loaded')",
        after=[build_event("б", 1, name="changed"), build_event("а", 2, op="DELETE")],
        expected_rows=[("а", 1, "loaded"), ("б", 1, "changed")],
        selected_columns=selected_columns,
    )
    second = Round(
        "delete from THIS where id = 2",
        after=[build_event("б", 1, op="DELETE"), build_event("б", 2, name="new")],
        expected_rows=[("а", 1, "loaded"), ("б", 2, "new")],
        selected_columns=selected_columns,
    )
    # The events' types and names are not the table's.
    events = {**PLAIN_EVENTS, "columns": {"shopCode": "text", "id": "bigint", "name": "text"}, "mode": mode}
    table = "shop_code varchar(5), id int, name varchar(20), primary key (shop_code, id)"
    return Case(f"composite_{mode}", first, second, table, {}, [{**events, "key": ["id", "shopCode"]}])


TABLE_ONLY_CASES = [
    Case(
        "table_alone",
        Round("insert into THIS values (1, 'а'), (2, 'б'), (3, null)", expected_rows=[(1, "а"), (2, "б"), (3, None)]),
        Round(
            "update THIS set name = '' where id = 3; delete from THIS where id = 2; insert into THIS values (4, 'г')",
            expected_rows=[(1, "а"), (3, ""), (4, "г")],
        ),
        "id int primary key, name varchar(20), price numeric(8, 2), code char(3), doc json, marks int[]",
        {"tags": ["daily", "справочники"]},
    ),
    Case(
        "keyless",
        Round("insert into THIS values (1, 'а'), (1, 'а'), (2, 'б')", expected_rows=[(1, "а"), (1, "а"), (2, "б")]),
        Round(
            "delete from THIS where id = 1; insert into THIS values (1, 'а'), (2, 'б')",
            expected_rows=[(1, "а"), (2, "б"), (2, "б")],
        ),
        "id int, name text",
    ),
    Case(
        "stated_key",
        Round("insert into THIS values (1, 'а'), (null, 'б')", expected_rows=[(1, "а"), (None, "б")]),
        Round("update THIS set name = 'в' where id is null", expected_rows=[(1, "а"), (None, "в")]),
        "id int, name text",
        {"key": "id", "mode": "merge"},
    ),
    Case(
        "history",
        Round("insert into THIS values (1, 'а'), (2, 'б')", expected_rows=[(1, "а"), (2, "б")]),
        Round("update THIS set name = 'в', version = default where id = 2", expected_rows=[(1, "а"), (2, "в")]),
        VERSIONED_TABLE,
        {"mode": "append", "cursor": "version"},
    ),
    Case(
        "dictionary",
        Round(
            "insert into THIS values (1, 'до', 'A'), (2, 'после', 'A'), (3, 'до', 'B'), (4, 'после', 'B'),"
            " (5, 'до', 'C'), (6, 'после', 'C'), (7, 'до', 'D')",
            expected_rows=[(1, "до"), (2, "после"), (3, "до"), (4, "после"), (5, "до"), (6, "после"), (7, "до")],
        ),
        Round(
            "update THIS set name = 'иначе' where id = 2; delete from THIS where id in (6, 7)",
            expected_rows=[(1, "до"), (2, "иначе"), (3, "до"), (4, "после"), (5, "до")],
        ),
        f'{PLAIN_TABLE}, "ItemCode" text',
        {"business_key": "ItemCode"},
    ),
    Case(
        "added_column",
        Round("insert into THIS values (1, 'а'), (2, 'б')", expected_rows=[(1, "а"), (2, "б")]),
        Round(
            """alter table THIS add "ДатаРождения" date; update THIS set "ДатаРождения" = '1990-05-17' where id = 1""",
            expected_rows=[(1, "а", date(1990, 5, 17)), (2, "б", None)],
            selected_columns="id, name, дата_рождения",
        ),
    ),
]

EVENT_ONLY_CASES = [
    Case(
        "events_appended",
        Round(
            after=[
                *(build_upsert_event(1, "lower offset"), build_upsert_event(1, "higher offset", seconds_ago=60)),
                *(build_upsert_event(2, "later"), build_upsert_event(2, "earlier", partition=1, seconds_ago=60)),
                *(build_upsert_event(3, "earlier", seconds_ago=60), build_upsert_event(3, "later", partition=1)),
                *(build_upsert_event(4, "а"), build_delete_event(4), Event({"name": "no key"})),
            ],
            expected_rows=[(1, "higher offset"), (2, "later"), (3, "later")],
        ),
        Round(
            after=[build_delete_event(1), build_upsert_event(4, "back")],
            expected_rows=[(2, "later"), (3, "later"), (4, "back")],
        ),
        None,
        aggregates=[{**PLAIN_EVENTS, "key": "id", "rename": {"_offset": "kafka_offset", "_timestamp": "sent"}}],
    ),
    Case(
        "events_merged",
        Round(
            after=[
                build_upsert_event(1, "а"),
                build_upsert_event(1, "б"),
                build_upsert_event(2, "в"),
                build_upsert_event(3, "г"),
            ],
            expected_rows=[(1, "б"), (2, "в"), (3, "г")],
        ),
        Round(
            after=[build_tombstone(1), build_delete_event(2), build_upsert_event(4, "д")],
            expected_rows=[(3, "г"), (4, "д")],
        ),
        None,
        aggregates=[MERGED_EVENTS],
    ),
    Case(
        "message_keys",
        Round(
            after=[build_upsert_event(1, "а"), Event({"id": 2, "name": "б"}, "1")],
            expected_rows=[("1", 2, "б")],
            selected_columns="_key, id, name",
        ),
        Round(
            after=[build_delete_event(1), build_upsert_event(3, "в")],
            expected_rows=[("3", 3, "в")],
            selected_columns="_key, id, name",
        ),
        None,
        aggregates=[PLAIN_EVENTS],
    ),
]

TABLE_AND_EVENT_CASES = [
    *(build_overlay_case(load, mode) for load in LOADS for mode in ("append", "merge")),
    *(build_composite_key_case(mode) for mode in ("append", "merge")),
    Case(
        "two_aggregates",
        Round(
            "insert into THIS select id, 'loaded', 'Тверь', 1.5 from generate_series(1, 4) id",
            after=[
                *(build_upsert_event(1, "renamed"), Event({"id": 2, "city": "Псков", "zip": 180000}, aggregate=1)),
                *(Event({"id": 3, "city": "Орёл"}, aggregate=1), build_delete_event(3), Event({"id": 4, "name": None})),
            ],
            expected_rows=[
                (1, "renamed", "Тверь", Decimal("1.5"), None),
                (2, "loaded", "Псков", Decimal("1.5"), 180000),
                (4, None, "Тверь", Decimal("1.5"), None),
            ],
            selected_columns="id, name, city, rate, zip",
        ),
        Round(
            "delete from THIS where id > 1",
            after=[build_upsert_event(5, "new"), Event({"id": 1, "city": "Омск"}, aggregate=1)],
            expected_rows=[(1, "loaded", "Омск"), (5, "new", None)],
            selected_columns="id, name, city",
        ),
        f"{PLAIN_TABLE}, city text, rate numeric",
        {"tags": "daily"},
        [{**PLAIN_EVENTS, "tags": "live"}, {"columns": {"id": "int", "city": "text", "zip": "int"}}],
    ),
    Case(
        "люди",
        Round(
            "insert into THIS values ('я1', 'Ёлкин'), ('я2', 'Щукин'), ('я3', 'Юдин')",
            after=[Event({"код": "я1", "полноеИмя": "Ёлкина"}, "я1"), Event(None, "я2")],
            expected_rows=[("я1", "Ёлкина"), ("я3", "Юдин")],
            selected_columns="код, полное_имя",
        ),
        Round(
            """delete from THIS where "Код" <> 'я3'""",
            expected_rows=[("я3", "Юдин")],
            selected_columns="код, полное_имя",
        ),
        '"Код" varchar(10) primary key, "Полное имя" varchar(30)',
        aggregates=[{"like": "raw.люди", "mode": "merge", "paths": {"Полное имя": "полноеИмя"}}],
    ),
]

CASES = [*TABLE_ONLY_CASES, *EVENT_ONLY_CASES, *TABLE_AND_EVENT_CASES, *PARTIAL_EVENTS]
