"""The choices that hold for a whole history: the mode, the cursor and the kind of source relation."""

from dataclasses import dataclass, replace
from enum import StrEnum
from random import Random
from typing import Any

Row = dict[str, Any]


class Mode(StrEnum):
    MERGE = "merge"
    MERGE_WITH_DELETES = "merge with deletes"
    APPEND_WITH_KEY = "append with a key"
    APPEND_WITHOUT_KEY = "append without a key"
    DELETE_INSERT = "delete_insert"
    DELETE_INSERT_WITHOUT_PRIMARY_KEY = "delete_insert without a primary key"

    @property
    def job_value(self) -> str:
        return self.split()[0]


class CaptureMode(StrEnum):
    """What a job with `capture: log` does with the rows that the source replaces or deletes."""

    APPLY_DELETES = "apply deletes"
    IGNORE_DELETES = "ignore deletes"
    MARK_DELETES = "mark deletes"
    HISTORY = "history"


@dataclass(frozen=True)
class Configuration:
    mode: Mode
    # "updated_at" is a time, "revision" a sequence, and "id" a sequence that is also the key.
    cursor: str
    is_partitioned: bool
    is_view: bool
    find_backdated: bool
    # In seconds for a time cursor. None leaves the key out.
    lookback: int | None
    follows_schema_changes: bool
    is_split: bool
    # Which of the remedies for an incompatible type to take.
    prefers_recreate: bool
    # None for a load by cursor.
    capture_mode: CaptureMode | None = None
    is_mariadb: bool = False

    @classmethod
    def generate(cls, random: Random) -> Configuration:
        return cls(
            mode=random.choice(list(Mode)),
            cursor=random.choice(["updated_at", "updated_at", "revision", "revision", "id"]),
            is_partitioned=random.random() < 0.35,
            is_view=random.random() < 0.25,
            find_backdated=random.random() < 0.9,
            lookback=random.choice([None, None, None, None, 0, 7200]),
            follows_schema_changes=random.random() < 0.3,
            is_split=random.random() < 0.05,
            prefers_recreate=random.random() < 0.3,
        )

    def convert_to_capture(self, capture_mode: CaptureMode, *, is_mariadb: bool) -> Configuration:
        """A capture needs a table with a primary key, and finds every write. The cursor is then an ordinary column."""
        return replace(
            self,
            mode=Mode.MERGE_WITH_DELETES,
            cursor="revision" if is_mariadb else self.cursor,
            is_partitioned=self.is_partitioned and not is_mariadb,
            is_view=False,
            find_backdated=True,
            is_split=self.is_split and not is_mariadb,
            # A job refuses `schema_changes: recreate` in the other modes.
            prefers_recreate=self.prefers_recreate
            and capture_mode not in (CaptureMode.MARK_DELETES, CaptureMode.HISTORY),
            capture_mode=capture_mode,
            is_mariadb=is_mariadb,
        )

    @property
    def filter_needs_old_rows(self) -> bool:
        """Whether `where` needs `REPLICA IDENTITY FULL`, since a retained row's TOAST values may be nowhere else."""
        return self.capture_mode not in (None, CaptureMode.APPLY_DELETES) and not self.is_mariadb

    @property
    def has_time_cursor(self) -> bool:
        return self.cursor == "updated_at"

    @property
    def has_primary_key(self) -> bool:
        return self.mode not in (Mode.APPEND_WITHOUT_KEY, Mode.DELETE_INSERT_WITHOUT_PRIMARY_KEY)

    @property
    def row_key(self) -> tuple[str, ...]:
        """The columns that identify a source row, whether or not a primary key declares them."""
        return ("shard", "id") if self.is_partitioned else ("id",)
