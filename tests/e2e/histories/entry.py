"""A job's entry: its keys as the job file has them, and the rows that it selects, computed in Python."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from e2e.histories.configuration import CaptureMode, Configuration, Mode, Row

# SQL for the column `email`, in `select` or in a view, with the same function in Python.
EXPRESSIONS: dict[str, Callable[[str], str]] = {
    "email": lambda email: email,
    "upper(email)": str.upper,
    "md5(email)": lambda email: hashlib.md5(email.encode()).hexdigest(),
    "reverse(email)": lambda email: email[::-1],
}
FILTERS: dict[str | None, Callable[[Row], bool]] = {
    None: lambda row: True,
    "status <> 0": lambda row: row["status"] != 0,
    "status <> 1": lambda row: row["status"] != 1,
    "status >= 2": lambda row: row["status"] >= 2,
}
# Only a captured table has `document`, whose value the log omits if it is large and unchanged.
CAPTURE_FILTERS = FILTERS | {"document >= 'd4'": lambda row: (row["document"] or "") >= "d4"}
# The column that a capture's `select` leaves out. `where` may still use it.
OMITTED_COLUMNS = (None, "status", "email", "document")
_CAPTURE_MODE_KEYS: dict[CaptureMode, dict[str, Any]] = {
    CaptureMode.APPLY_DELETES: {},
    CaptureMode.IGNORE_DELETES: {"deletes": False},
    CaptureMode.MARK_DELETES: {"deletes": "mark"},
    CaptureMode.HISTORY: {"mode": "history"},
}


def list_filters(configuration: Configuration) -> list[str | None]:
    return list(CAPTURE_FILTERS if configuration.capture_mode else FILTERS)


def format_select_list(columns: Iterable[str], expression: str) -> str:
    return ", ".join(f"{expression} as email" if column == "email" else column for column in columns)


def apply_expression(rows: Iterable[Row], expression: str) -> list[Row]:
    return [row | {"email": EXPRESSIONS[expression](row["email"])} for row in rows]


@dataclass
class Entry:
    configuration: Configuration
    relation: str
    is_qualified: bool
    expression: str
    where: str | None
    is_query: bool = False
    omitted_column: str | None = None

    @property
    def reads_table(self) -> bool:
        """False for a view or a query, which have no primary key and no `xmin`."""
        return not (self.configuration.is_view or self.is_query)

    @property
    def backdating_limit(self) -> int | None:
        """How far below the position a written row is documented to be found. None means any distance."""
        configuration = self.configuration
        if self.reads_table and configuration.find_backdated:
            return None
        if configuration.lookback is not None or self.reads_table:
            return configuration.lookback or 0
        return 3600 if configuration.has_time_cursor else 10_000

    def select_rows(self, rows: Iterable[Row]) -> list[Row]:
        return apply_expression(filter(CAPTURE_FILTERS[self.where], rows), self.expression)

    def build_keys(self, schema: str, columns: Iterable[str]) -> dict[str, Any]:
        """Every key but `into`."""
        configuration = self.configuration
        relation = f"{schema}.{self.relation}" if self.is_qualified else self.relation
        keys: dict[str, Any] = {"query": f"select * from {relation}"} if self.is_query else {"from": relation}
        if configuration.capture_mode:
            keys |= _CAPTURE_MODE_KEYS[configuration.capture_mode]
        else:
            keys |= self._build_cursor_keys()
        if self.expression != "email":
            keys["select"] = format_select_list(columns, self.expression)
        elif self.omitted_column:
            keys["select"] = [column for column in columns if column != self.omitted_column]
        if self.where:
            keys["where"] = self.where
        if configuration.follows_schema_changes:
            keys["schema_changes"] = "follow"
        if configuration.is_split:
            keys["split_rows"] = 4
        return keys

    def _build_cursor_keys(self) -> dict[str, Any]:
        configuration = self.configuration
        keys: dict[str, Any] = {"mode": configuration.mode.job_value, "cursor": configuration.cursor}
        if configuration.mode.job_value == "delete_insert":
            keys["key"] = "day"
        elif configuration.has_primary_key and not self.reads_table:
            keys["key"] = list(configuration.row_key)
        if configuration.mode == Mode.MERGE_WITH_DELETES:
            keys["deletes"] = True
        if configuration.lookback is not None:
            unit = "s" if configuration.has_time_cursor and configuration.lookback else ""
            keys["lookback"] = f"{configuration.lookback}{unit}"
        if not configuration.find_backdated:
            keys["find_backdated"] = False
        return keys
