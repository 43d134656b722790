"""`ALTER TABLE` on columns, which changes values and moves no cursor."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from random import Random
from typing import Any

from e2e.histories.configuration import Mode
from e2e.histories.source import Source, format_literal

# For each type: a new type, the `USING` expression, and the same function in Python.
CONVERSIONS: dict[str, list[tuple[str, str, Callable[[Any], Any]]]] = {
    "integer": [
        ("integer", "{} * 2", lambda value: value * 2),
        ("bigint", "{} * 100", lambda value: value * 100),
        ("text", "'#' || {}", lambda value: f"#{value}"),
    ],
    "bigint": [("bigint", "{} + 1", lambda value: value + 1), ("text", "'#' || {}", lambda value: f"#{value}")],
    "text": [("text", "{} || '!'", lambda value: f"{value}!"), ("integer", "length({})", len)],
}


def add_empty_column(source: Source, random: Random) -> None:
    if _can_alter(source):
        with _prepare_column_change(source):
            _add_column(source, *_choose_new_column(source, random))


def add_column_with_default(source: Source, random: Random) -> None:
    if _can_alter(source):
        with _prepare_column_change(source):
            _add_column(source, *_choose_new_column(source, random), default=random.randrange(1000))


def drop_column(source: Source, random: Random) -> None:
    if _can_alter(source) and len(source.changeable_columns) > 1:
        with _prepare_column_change(source):
            _drop_column(source, random.choice(source.changeable_columns))


def drop_and_add_column(source: Source, random: Random) -> None:
    if _can_alter(source):
        column = random.choice(source.changeable_columns)
        column_type = source.columns[column]
        with _prepare_column_change(source):
            _drop_column(source, column)
            _add_column(source, column, column_type, default=random.choice([None, random.randrange(1000)]))


def retype_column(source: Source, random: Random) -> None:
    column = random.choice(source.changeable_columns)
    new_type, using, convert = random.choice(CONVERSIONS[source.columns[column]])
    # With no key and the same type, this is either an edit of every row, which `append` adds, or a redefined column.
    is_ambiguous = source.configuration.mode == Mode.APPEND_WITHOUT_KEY and new_type == source.loaded_types.get(column)
    if not _can_alter(source) or is_ambiguous:
        return
    with _prepare_column_change(source):
        # `USING` does not apply to a default, which may have no cast to the new type.
        alterations = f"alter {column} drop default, alter {column} type {new_type} using {using.format(column)}"
        source.execute(f"alter table {source.table.name} {alterations}")
        source.columns[column] = new_type
        source.changes.columns.add(column)
        for row in source.table.rows:
            row[column] = None if row[column] is None else convert(row[column])


def modify_column_type(source: Source, random: Random) -> None:
    """MariaDB has no `USING`, so a number can only become a wider number or its text."""
    if columns := [column for column in source.changeable_columns if source.columns[column] == "integer"]:
        column = random.choice(columns)
        new_type = random.choice(["bigint", "text"])
        with _prepare_column_change(source):
            source.execute(f"alter table {source.table.name} modify {column} {new_type}")
            source.columns[column] = new_type
            source.changes.columns.add(column)
            for row in source.table.rows:
                row[column] = str(row[column]) if new_type == "text" and row[column] is not None else row[column]


def rename_column(source: Source, random: Random) -> None:
    if _can_alter(source):
        with _prepare_column_change(source):
            _rename_column(
                source, random.choice(source.changeable_columns), f"renamed_{source.allocate_unique_integer()}"
            )


def exchange_column_names(source: Source, random: Random) -> None:
    """The table's names and types stay as they were."""
    first = random.choice(source.changeable_columns)
    others = [name for name in source.changeable_columns if name != first]
    others = [name for name in others if source.columns[name] == source.columns[first]]
    if _can_alter(source) and others:
        second = random.choice(others)
        with _prepare_column_change(source):
            _rename_column(source, first, "exchanged")
            _rename_column(source, second, first)
            _rename_column(source, "exchanged", second)


def _can_alter(source: Source) -> bool:
    """A view is created again, and under a new name too it would be another source."""
    return not (source.configuration.is_view and source.changes.is_relation_renamed)


@contextmanager
def _prepare_column_change(source: Source) -> Iterator[None]:
    if source.configuration.is_view:
        source.execute(f"drop view {source.entry.relation}")
        source.changes.is_relation_recreated = True
    yield
    source.define_view()
    # Their columns no longer match.
    source.replacement = None
    source.standalone_partition = None


def _choose_new_column(source: Source, random: Random) -> tuple[str, str]:
    """Prefers a dropped column, whose old values the target still has."""
    dropped = [column for column in source.loaded_types.items() if column[0] not in source.columns]
    if dropped and random.random() < 0.7:
        return random.choice(dropped)
    return f"added_{source.allocate_unique_integer()}", random.choice(["integer", "text"])


def _add_column(source: Source, column: str, column_type: str, default: int | None = None) -> None:
    value = f"d{default}" if default is not None and column_type == "text" else default
    clause = "" if value is None else f" default {format_literal(value)}"
    source.execute(f"alter table {source.table.name} add {column} {column_type}{clause}")
    source.columns[column] = column_type
    source.changes.columns.add(column)
    for row in source.table.rows:
        row[column] = value


def _drop_column(source: Source, column: str) -> None:
    source.execute(f"alter table {source.table.name} drop {column}")
    del source.columns[column]
    for row in source.table.rows:
        del row[column]


def _rename_column(source: Source, column: str, new_name: str) -> None:
    source.execute(f"alter table {source.table.name} rename column {column} to {new_name}")
    source.columns = {new_name if name == column else name: value for name, value in source.columns.items()}
    source.changes.columns.add(new_name)
    for row in source.table.rows:
        row[new_name] = row.pop(column)
