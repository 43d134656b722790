"""Rewrites, swaps and partitions, which bring in rows with old cursor values and old transaction ids."""

from random import Random

from e2e.histories.configuration import Row
from e2e.histories.entry import EXPRESSIONS
from e2e.histories.source import Source, Table


def vacuum_table(source: Source, random: Random) -> None:
    source.execute(f"vacuum {random.choice(['full', 'full', 'freeze'])} {source.table.name}")


def optimize_table(source: Source, random: Random) -> None:
    source.execute(f"optimize table {source.table.name}")


def change_replica_identity(source: Source, random: Random) -> None:
    """With `full`, the log has the old row, including its TOAST values. A partition has its own setting."""
    name = random.choice([source.table.name, *source.table.partitions.values()])
    source.execute(f"alter table {name} replica identity {random.choice(['full', 'full', 'default'])}")


def set_required_replica_identity(source: Source, random: Random) -> None:
    if source.configuration.filter_needs_old_rows and source.entry.where:
        for name in (source.table.name, *source.table.partitions.values()):
            source.execute(f"alter table {name} replica identity full")


def truncate_and_refill(source: Source, random: Random) -> None:
    rows = _generate_edited_copy(source, random) if random.random() < 0.85 else []
    source.execute(f"truncate {source.table.name}")
    source.table.rows = []
    source.record_state()
    source.insert_rows(rows)
    source.changes.is_table_replaced = True


def fill_replacement(source: Source, random: Random) -> None:
    source.replacement = source.create_table(source.table.partitions)
    source.insert_rows(_generate_edited_copy(source, random), source.replacement)


def swap_replacement(source: Source, random: Random) -> None:
    # Another table under another name is another source.
    if source.replacement is None or source.changes.is_relation_renamed:
        return
    name = source.table.name
    source.execute(f"alter table {name} rename to {source.allocate_name('old')}")
    source.execute(f"alter table {source.replacement.name} rename to {name}")
    source.table = Table(name, source.replacement.rows, source.replacement.partitions)
    source.define_view()
    source.changes.is_table_replaced = True
    source.changes.has_opaque_change = True
    source.changes.is_relation_recreated = True
    source.replacement = None
    # The new table may have their keys.
    source.standalone_partition = None
    source.deleted_ids.clear()


def fill_and_swap_replacement(source: Source, random: Random) -> None:
    fill_replacement(source, random)
    swap_replacement(source, random)


def fill_partition(source: Source, random: Random) -> None:
    if source.configuration.is_partitioned:
        shard = source.allocate_unique_integer()
        source.standalone_partition = source.create_table()
        rows = [_generate_old_row(source, random) | {"shard": shard} for _ in range(random.randint(1, 3))]
        source.insert_rows(rows, source.standalone_partition)


def attach_partition(source: Source, random: Random) -> None:
    if partition := source.standalone_partition:
        shard = partition.rows[0]["shard"]
        source.execute(f"alter table {source.table.name} attach partition {partition.name} for values in ({shard})")
        source.table.partitions[shard] = partition.name
        source.table.rows += partition.rows
        source.standalone_partition = None


def detach_partition(source: Source, random: Random) -> None:
    if len(source.table.partitions) > 1:
        shard = random.choice(list(source.table.partitions))
        name = source.table.partitions.pop(shard)
        source.execute(f"alter table {source.table.name} detach partition {name}")
        rows = [row for row in source.table.rows if row["shard"] == shard]
        source.table.rows = [row for row in source.table.rows if row["shard"] != shard]
        source.standalone_partition = Table(name, rows) if rows else None


def redefine_view(source: Source, random: Random) -> None:
    if source.configuration.is_view:
        source.view_expression = random.choice([other for other in EXPRESSIONS if other != source.view_expression])
        source.define_view()
        source.changes.columns.add("email")


def _generate_old_row(source: Source, random: Random) -> Row:
    return source.generate_row(random, source.clock.choose_past_value(random, limit=None))


def _generate_edited_copy(source: Source, random: Random) -> list[Row]:
    """The table's rows with some left out, some edited under the same cursor value, and some added."""
    rows = [dict(row) for row in source.table.rows if random.random() < 0.85]
    for row in rows:
        if random.random() < 0.3:
            column = random.choice(["day", "email", *source.changeable_columns])
            row[column] = source.generate_value(random, column)
    return rows + [_generate_old_row(source, random) for _ in range(random.randint(0, 2))]
