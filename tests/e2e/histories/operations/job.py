"""Edits of the job's entry."""

from random import Random

from e2e.histories.entry import EXPRESSIONS, OMITTED_COLUMNS, list_filters
from e2e.histories.source import Source


def toggle_qualified_name(source: Source, random: Random) -> None:
    source.entry.is_qualified = not source.entry.is_qualified


def rename_relation(source: Source, random: Random) -> None:
    # Another relation under another name is another source.
    if source.changes.is_relation_recreated:
        return
    name = source.allocate_name("renamed")
    source.execute(f"alter table {source.entry.relation} rename to {name}")
    source.entry.relation = name
    if not source.configuration.is_view:
        source.table.name = name
    source.changes.is_relation_renamed = True


def toggle_query(source: Source, random: Random) -> None:
    source.entry.is_query = not source.entry.is_query


def change_select(source: Source, random: Random) -> None:
    source.entry.expression = random.choice([other for other in EXPRESSIONS if other != source.entry.expression])
    source.changes.columns.add("email")


def change_where(source: Source, random: Random) -> None:
    filters = list_filters(source.configuration)
    source.entry.where = random.choice([other for other in filters if other != source.entry.where])


def change_column_list(source: Source, random: Random) -> None:
    if column := source.entry.omitted_column:
        source.changes.columns.add(column)
    source.entry.omitted_column = random.choice([other for other in OMITTED_COLUMNS if other != column])
