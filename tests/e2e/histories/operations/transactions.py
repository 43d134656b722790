"""Transactions with several writes. A late one writes before a run and ends after it."""

from random import Random

from e2e.histories.operations import Operation, rows
from e2e.histories.source import LateTransaction, Source, Statement


def write_in_transaction(source: Source, random: Random) -> None:
    """The table has few rows, so the transaction often writes one of them twice."""
    writes: list[Operation] = [
        rows.insert_rows,
        rows.insert_deleted_key,
        rows.update_row,
        rows.update_document,
        rows.update_status,
        rows.change_row_key,
        rows.exchange_row_keys,
        rows.delete_row,
        rows.delete_newest_row,
    ]
    source.execute("begin")
    with source.group_writes():
        for write in random.choices(writes, k=random.randint(2, 6)):
            write(source, random)
    if source.transaction is None and random.random() < 0.3:
        for text in ("savepoint discarded", f"delete from {source.table.name}", "rollback to savepoint discarded"):
            source.execute(text)
    source.execute("commit")


def begin_late_transaction(source: Source, random: Random) -> None:
    writes: list[Operation] = [rows.insert_rows, rows.update_row, rows.change_day, rows.delete_row]
    # The position moves before the commit, so a value that is within `lookback` now may not be by then.
    if source.entry.backdating_limit is None:
        writes += [rows.insert_backdated_row, rows.update_without_cursor]
    source.transaction = LateTransaction()
    source.is_writing_late = True
    source.execute("begin")
    if random.random() < 0.3:
        # Rows then carry a subtransaction's id, which a snapshot does not list.
        source.execute("savepoint nested")
    for write in random.sample(writes, 2):
        write(source, random)
    source.is_writing_late = False
    # Committed rows take the cursor's maximum past the transaction's values.
    rows.insert_rows(source, random)


def end_late_transaction(source: Source, random: Random) -> None:
    if source.transaction is None:
        return
    commits = random.random() < 0.9
    source.statements.append(Statement("commit" if commits else "rollback", is_late=True))
    if commits:
        with source.group_writes():
            for write in source.transaction.writes:
                write()
    source.transaction = None
