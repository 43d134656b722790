"""The remedies that an error can name, and the changes that justify a failure with each."""

from enum import StrEnum

from e2e.histories.history import Run


class Remedy(StrEnum):
    """Each value is the text by which an error names it. `--full-refresh` is none, since it deletes history."""

    BACKFILL = "--backfill"
    FOLLOW = "schema_changes: follow"
    ALTER_TARGET = "change the target's column"
    RECREATE = "schema_changes: recreate"


def find_remedy(error: str, *, prefers_recreate: bool) -> Remedy | None:
    if prefers_recreate and Remedy.RECREATE in error:
        return Remedy.RECREATE
    return next((remedy for remedy in Remedy if remedy in error), None)


def list_retyped_columns(previous: Run, run: Run) -> list[str]:
    return [
        name for name, new_type in run.column_types.items() if previous.column_types.get(name, new_type) != new_type
    ]


def is_justified(remedy: Remedy, previous: Run, run: Run) -> bool:
    """Without this check, a loader that always demands `--backfill` would pass."""
    match remedy:
        case Remedy.BACKFILL:
            is_edited = any(previous.keys.get(key) != run.keys.get(key) for key in ("query", "select", "where"))
            return is_edited or _has_ambiguous_delete(previous, run) or _has_ambiguous_append(run)
        case Remedy.FOLLOW:
            return bool(previous.column_types.keys() - run.column_types.keys())
        case Remedy.ALTER_TARGET | Remedy.RECREATE:
            return bool(list_retyped_columns(previous, run))


def _has_ambiguous_delete(previous: Run, run: Run) -> bool:
    """With no primary key, `delete_insert` cannot tell whether a row that left its `day` was deleted or moved."""
    before, after = ({(row["id"], row["day"]) for row in each.selected_rows} for each in (previous, run))
    return run.keys["mode"] == "delete_insert" and not run.has_primary_key and bool(before - after)


def _has_ambiguous_append(run: Run) -> bool:
    """Where only the cursor identifies a row, `append` cannot tell a corrected row from another with its value."""
    has_key = run.has_primary_key or "key" in run.keys
    is_replaced = run.changes.has_opaque_change or run.changes.is_table_replaced
    return run.keys["mode"] == "append" and is_replaced and (not has_key or run.keys["cursor"] == "id")
