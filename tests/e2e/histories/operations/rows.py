"""Inserts, updates and deletes. None writes a cursor value below the entry's `backdating_limit`."""

from random import Random

from e2e.histories.configuration import Mode, Row
from e2e.histories.source import Source


def insert_initial_rows(source: Source, random: Random) -> None:
    row_count = random.choice([0, 5, 6, 7, 8, 8, 9, 10])
    source.insert_rows([source.generate_row(random, source.clock.advance(random)) for _ in range(row_count)])


def insert_rows(source: Source, random: Random) -> None:
    source.insert_rows([source.generate_row(random, source.clock.advance(random)) for _ in range(random.randint(1, 3))])


def insert_backdated_row(source: Source, random: Random) -> None:
    cursor_value = source.clock.choose_past_value(random, source.entry.backdating_limit)
    source.insert_rows([source.generate_row(random, cursor_value)])


def insert_row_with_null_cursor(source: Source, random: Random) -> None:
    if source.configuration.cursor != "id":
        source.insert_rows([source.generate_row(random, None)])


def insert_identical_row(source: Source, random: Random) -> None:
    if source.configuration.mode == Mode.APPEND_WITHOUT_KEY and (
        row := _choose_row_within_backdating_limit(source, random)
    ):
        source.insert_rows([row])


def insert_deleted_key(source: Source, random: Random) -> None:
    if source.deleted_ids and source.configuration.cursor != "id":
        row = source.generate_row(random, source.clock.advance(random))
        source.insert_rows([row | {"id": source.deleted_ids.pop()}])


def update_row(source: Source, random: Random) -> None:
    _update_with_cursor(source, random, _generate_update(source, random))


def update_without_cursor(source: Source, random: Random) -> None:
    if row := _choose_row_within_backdating_limit(source, random):
        source.update_rows(row["id"], _generate_update(source, random))


def update_to_backdated_cursor(source: Source, random: Random) -> None:
    if row := _choose_row(source, random):
        cursor_value = source.clock.choose_past_value(random, source.entry.backdating_limit)
        source.update_rows(row["id"], _generate_update(source, random) | {source.configuration.cursor: cursor_value})


def update_to_null_cursor(source: Source, random: Random) -> None:
    if source.configuration.cursor != "id" and (row := _choose_row(source, random)):
        source.update_rows(row["id"], _generate_update(source, random) | {source.configuration.cursor: None})


def change_row_key(source: Source, random: Random) -> None:
    """A new `shard` also moves the row to another partition."""
    if source.configuration.is_partitioned and random.random() < 0.5:
        _update_with_cursor(source, random, {"shard": source.generate_value(random, "shard")})
    else:
        _update_with_cursor(source, random, {"id": source.allocate_unique_integer()})


def exchange_row_keys(source: Source, random: Random) -> None:
    """Each key then has the other's `document`, which no update has logged."""
    if len(rows := source.list_unlocked_rows()) > 1:
        first_id, second_id = (row["id"] for row in random.sample(rows, 2))
        temporary_id = source.allocate_unique_integer()
        for old_id, new_id in ((first_id, temporary_id), (second_id, first_id), (temporary_id, second_id)):
            source.update_rows(old_id, {"id": new_id})


def update_document(source: Source, random: Random) -> None:
    _update_with_cursor(source, random, {"document": source.generate_value(random, "document")})


def update_status(source: Source, random: Random) -> None:
    """Most filters use `status`, so the row may enter or leave the selection."""
    _update_with_cursor(source, random, {"status": source.generate_value(random, "status")})


def change_day(source: Source, random: Random) -> None:
    """`day` is the `key` of `delete_insert`."""
    _update_with_cursor(source, random, {"day": source.generate_value(random, "day")})


def delete_row(source: Source, random: Random) -> None:
    if row := _choose_row(source, random):
        source.delete_rows(row["id"])


def delete_newest_row(source: Source, random: Random) -> None:
    cursor = source.configuration.cursor
    if rows := [row for row in source.list_unlocked_rows() if row[cursor] is not None]:
        source.delete_rows(max(rows, key=lambda row: row[cursor])["id"])


def _choose_row(source: Source, random: Random) -> Row | None:
    rows = source.list_unlocked_rows()
    return random.choice(rows) if rows else None


def _choose_row_within_backdating_limit(source: Source, random: Random) -> Row | None:
    cursor = source.configuration.cursor
    limit = source.entry.backdating_limit
    rows = [row for row in source.list_unlocked_rows() if source.clock.is_within_limit(row[cursor], limit)]
    return random.choice(rows) if rows else None


def _generate_update(source: Source, random: Random) -> Row:
    columns = random.sample(["day", "status", "email", *source.changeable_columns], random.randint(1, 2))
    return {column: source.generate_value(random, column) for column in columns}


def _update_with_cursor(source: Source, random: Random, values: Row) -> None:
    if row := _choose_row(source, random):
        source.update_rows(row["id"], values | {source.configuration.cursor: source.clock.advance(random)})
