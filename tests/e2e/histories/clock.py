"""Cursor values that grow in statement order, as a server's clock or sequence does, but are deterministic."""

from datetime import UTC, datetime, timedelta
from random import Random

EPOCH = datetime(2024, 1, 1, tzinfo=UTC)
# Greater than any `lookback`, so that re-reading does not hide a missed row.
LONG_INTERVAL = 50_000

CursorValue = datetime | int


class Clock:
    """Counts ticks: seconds for a time cursor, and values for a sequence."""

    def __init__(self, *, is_time: bool) -> None:
        self._is_time = is_time
        self._tick = 100_000
        self._tick_at_last_run = self._tick
        self._used_ticks = {self._tick}

    def record_run(self) -> None:
        self._tick_at_last_run = self._tick

    def advance(self, random: Random) -> CursorValue:
        """A time may repeat, and a sequence's value does not."""
        self._tick += random.choice([0 if self._is_time else 1, 1, 60, 600, LONG_INTERVAL])
        return self._allocate_value(self._tick)

    def choose_past_value(self, random: Random, limit: int | None) -> CursorValue:
        """An unused value at most `limit` ticks before the last run; a new value if `limit` is 0."""
        if limit == 0:
            return self.advance(random)
        lowest = 1 if limit is None else self._tick_at_last_run - limit + 1
        while (tick := random.randrange(lowest, self._tick_at_last_run)) in self._used_ticks:
            pass
        return self._allocate_value(tick)

    def is_within_limit(self, value: CursorValue | None, limit: int | None) -> bool:
        """Whether the next run must find a row that is written with `value`. Every run reads NULL cursors."""
        if value is None or limit is None:
            return True
        tick = value if isinstance(value, int) else (value - EPOCH).total_seconds()
        return tick > self._tick_at_last_run - limit

    def _allocate_value(self, tick: int) -> CursorValue:
        self._used_ticks.add(tick)
        return EPOCH + timedelta(seconds=tick) if self._is_time else tick
