"""After every successful run the target equals the model, and every failed run names a remedy that works.

For many histories, or to rerun a failed seed:

    HISTORY_COUNT=500 HISTORY_FIRST_SEED=0 scripts/test -m slow tests/e2e/histories
"""

from collections.abc import Iterable

import pytest

from e2e.histories.runner import HistoryRunner, format_failures, format_seed_range, list_seed_batches
from e2e.histories.schedule import Schedule
from harness import Schema, Tailrace

# A history with a late transaction holds a connection, and the source allows 200.
SEEDS_PER_TEST = 100


def check_histories(runner: HistoryRunner, seeds: Iterable[int]) -> None:
    if failures := runner.run_schedules(map(Schedule.generate, seeds)):
        pytest.fail(format_failures(failures), pytrace=False)


def test_histories_into_postgres(tailrace: Tailrace, source: Schema, postgres_target: Schema) -> None:
    check_histories(HistoryRunner(tailrace, source, postgres_target), range(15))


def test_histories_into_greenplum(tailrace: Tailrace, source: Schema, greenplum_target: Schema) -> None:
    check_histories(HistoryRunner(tailrace, source, greenplum_target), range(2))


@pytest.mark.slow
@pytest.mark.parametrize("seeds", list_seed_batches(500, SEEDS_PER_TEST), ids=format_seed_range)
def test_many_histories(tailrace: Tailrace, source: Schema, postgres_target: Schema, seeds: tuple[int, ...]) -> None:
    check_histories(HistoryRunner(tailrace, source, postgres_target), seeds)
