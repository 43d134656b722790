"""The reader's checks reject the states that a capture must never publish. Needs no server."""

import pytest

from faults.bank import InconsistentTargetError
from faults.capture.bank import ConsistencyChecker
from faults.capture.model import BankModel


def check_states(*states: tuple[int, int], invalidated_after: int = -1) -> int:
    """Each state has the last transfer of both tables. Returns the number of consistent states."""
    model = BankModel("bank", seed=0)
    model.build_transaction_sql(10)
    checker = ConsistencyChecker(model)
    checker.invalidated_after = invalidated_after
    for state in states:
        tables = zip(model.tables.values(), state, strict=True)
        checker.check_summaries([table.summaries[transfer] for table, transfer in tables])
    return checker.consistent_read_count


def test_tables_may_differ_until_a_batch_advances_both() -> None:
    assert check_states((1, 4), (3, 4), (5, 5), (9, 9)) == 2


def test_tables_may_differ_until_a_batch_includes_the_invalidated_table() -> None:
    states = [(1, 1), (3, 1), (3, 3), (5, 3), (6, 6)]
    assert check_states(*states, invalidated_after=1) == 3
    with pytest.raises(InconsistentTargetError, match="the total is"):
        check_states(*states, (7, 6), invalidated_after=1)


@pytest.mark.parametrize(
    ("states", "message"),
    [([(1, 4), (5, 6)], "the total is"), ([(4, 4), (5, 5), (6, 5)], "the total is"), ([(5, 5), (4, 4)], "decreased")],
)
def test_inconsistent_state_is_rejected(states: list[tuple[int, int]], message: str) -> None:
    with pytest.raises(InconsistentTargetError, match=message):
        check_states(*states)
