"""The source table of the SQL scenarios, and the result of each kind of entry that loads it."""

from typing import Any

from compatibility.environment import Environment
from compatibility.scenarios.base import Scenario, Target

# The times are a day apart, so that a small `lookback` reads no further row.
INSERT_ORDERS = """
    insert into shop.orders values
        (1, '2024-01-01', 'новый', '2024-01-01 12:00:00'), (2, '2024-01-02', 'paid', '2024-01-02 12:00:00'),
        (3, '2024-01-02', 'sent', '2024-01-03 12:00:00'), (4, '2024-01-04', 'open', '2024-01-04 12:00:00')"""
CHANGE_ORDERS = """
    delete from shop.orders where id = 1;
    update shop.orders set status = 'changed', updated_at = '2024-01-05 12:00:00' where id = 2;
    insert into shop.orders values (5, '2024-01-06', 'added', '2024-01-06 12:00:00')"""

FIRST_ROWS = [(1, "новый"), (2, "paid"), (3, "sent"), (4, "open")]
CHANGED_ROW = (2, "changed")
ADDED_ROW = (5, "added")
SOURCE_ROWS = [CHANGED_ROW, (3, "sent"), (4, "open"), ADDED_ROW]
# The row that the source has deleted stays, which also shows that the table was not loaded from the start.
MERGED_ROWS = [(1, "новый"), *SOURCE_ROWS]
LAST_TIME = "2024-01-04 12:00:00+00"
TABLE = {"from": "shop.orders"}


class PostgresOrders(Scenario):
    """Has the table `shop.orders` and the view `shop.orders_view`."""

    def fill_source(self, environment: Environment) -> None:
        environment.postgres_source.execute(
            f"""set timezone = 'UTC';
            create schema shop;
            create table shop.orders (id int primary key, day date, status text, updated_at timestamptz);
            create view shop.orders_view as select * from shop.orders;
            {INSERT_ORDERS}"""
        )

    def change_source(self, environment: Environment) -> None:
        environment.postgres_source.execute(f"set timezone = 'UTC'; {CHANGE_ORDERS}")


def define_replace(into: str, **keys: Any) -> Target:
    return Target(into, {**TABLE, "mode": "replace", **keys}, None, FIRST_ROWS, SOURCE_ROWS, 4, [])


def define_append(into: str, **keys: Any) -> Target:
    entry = {**TABLE, "mode": "append", **keys}
    return Target(into, entry, None, FIRST_ROWS, FIRST_ROWS + SOURCE_ROWS, 4, [1, 2, 3, 4])


def define_append_by_id(into: str, origin: dict[str, str] = TABLE, **keys: Any) -> Target:
    """The changed row keeps its key and its cursor value, so it is overwritten."""
    entry = {**origin, "mode": "append", "cursor": "id", **keys}
    return Target(into, entry, "4", FIRST_ROWS, MERGED_ROWS, 2, [1, 3, 4])


def define_merge_by_time(into: str, **keys: Any) -> Target:
    entry = {**TABLE, "mode": "merge", "cursor": "updated_at", **keys}
    return Target(into, entry, LAST_TIME, FIRST_ROWS, MERGED_ROWS, 2, [1, 3, 4])


def define_merge_with_overlap(into: str, origin: dict[str, str], position: str = LAST_TIME) -> Target:
    """Where the source shows no row versions, the row at the position is read again."""
    entry = {**origin, "mode": "merge", "key": "id", "cursor": "updated_at"}
    return Target(into, entry, position, FIRST_ROWS, MERGED_ROWS, 3, [1, 3])


def define_delete_insert(into: str) -> Target:
    """The changed row brings along row 3, which has the same `day`."""
    entry = {**TABLE, "mode": "delete_insert", "key": "day", "cursor": "updated_at"}
    return Target(into, entry, LAST_TIME, FIRST_ROWS, MERGED_ROWS, 3, [1, 4])
