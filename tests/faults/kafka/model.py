"""The valid states of a table: for each partition, the result of loading a prefix of its messages."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from faults.bank import InconsistentTargetError

# A table's row without its partition: the offset, and the message's id and amount.
Row = tuple[int, int, int | None]


@dataclass(frozen=True)
class Event:
    """A message consumed from the topic. `amount` is None if the message has an invalid amount."""

    offset: int
    aggregate: str
    id: int
    amount: int | None
    is_delete: bool

    @property
    def row(self) -> Row:
        return self.offset, self.id, self.amount


def check_appended_rows(label: str, rows: Sequence[Row], events: Sequence[Event], min_offset: int) -> None:
    """Checks that `rows` are a prefix of `events`, without duplicates, that includes all events below `min_offset`."""
    actual = sorted(rows, key=lambda row: row[0])
    if duplicate_count := len(actual) - len({row[0] for row in actual}):
        raise InconsistentTargetError(f"{label} has {duplicate_count} rows with duplicate offsets")
    expected = [event.row for event in events[: len(actual)]]
    if differences := set(actual) ^ set(expected):
        raise InconsistentTargetError(
            f"{label} differs from its first {len(actual)} messages in the rows {sorted(differences, key=str)[:6]}"
        )
    if missing := [event.offset for event in events[len(actual) :] if event.offset < min_offset]:
        raise InconsistentTargetError(f"{label} is missing the offsets {missing[0]} to {missing[-1]}")


def check_merged_rows(label: str, rows: Sequence[Row], events: Sequence[Event], min_offset: int) -> None:
    """Checks that `rows` are the newest event of each id, as of some offset that is at least `min_offset`."""
    actual = {row[1]: row for row in rows}
    if duplicate_count := len(rows) - len(actual):
        raise InconsistentTargetError(f"{label} has {duplicate_count} rows with duplicate ids")
    if actual not in _iterate_merged_states(events, min_offset):
        raise InconsistentTargetError(
            f"{label} does not match its merged messages at any offset >= {min_offset}: {sorted(rows)}"
        )


def _iterate_merged_states(events: Sequence[Event], min_offset: int) -> Iterator[dict[int, Row]]:
    state: dict[int, Row] = {}
    for event in events:
        if event.offset >= min_offset:
            yield state
        if event.is_delete:
            state.pop(event.id, None)
        else:
            state[event.id] = event.row
    yield state
