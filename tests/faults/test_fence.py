"""Verifies that the fault suite detects duplicate rows when fencing is disabled."""

from collections.abc import Callable

import pytest

from faults import injection_points
from faults.bank import InconsistentTargetError, LoadConfiguration
from faults.environment import TestEnvironment
from faults.injectors import FAULTS
from faults.schedule import Schedule

# An append takes no exclusive lock, so the concurrent run adds the same rows before the first run commits.
RACE = Schedule(FAULTS["second_run"], LoadConfiguration("append", staged=False), injection_points.APPLIED)


def test_the_fence_stops_a_run_that_conflicts_with_a_concurrent_run(
    start_environment: Callable[..., TestEnvironment],
) -> None:
    RACE.run(start_environment())


def test_the_same_schedule_fails_without_the_fence(start_environment: Callable[..., TestEnvironment]) -> None:
    environment = start_environment(env={"TAILRACE_FAILPOINTS": "ledger.fence=skip@*"})
    with pytest.raises(InconsistentTargetError, match=r"the target has \d+ rows"):
        RACE.run(environment)
