"""The seeded fault suite for a capture of PostgreSQL: etcd, two coordinators, three workers and Greenplum.

To run more schedules, or to reproduce a failed seed:

    FAULT_SCHEDULES=200 FAULT_FIRST_SEED=0 scripts/test -m slow tests/faults/capture/test_schedules.py
"""

from collections.abc import Iterator

import pytest

from faults.capture import injection_points
from faults.capture.bank import CaptureConfiguration, CaptureSource
from faults.capture.injectors import FAULTS
from faults.capture.schedule import PHASES, Schedule
from faults.shared_environment import SharedEnvironment
from harness import Tailrace
from harness.seeds import get_fault_seeds

QUICK_SCHEDULES = [
    Schedule(FAULTS["kill_worker"], CaptureConfiguration(load_path="native"), injection_points.SNAPSHOT_COMMITTED),
    Schedule(FAULTS["pause_worker"], CaptureConfiguration(), injection_points.BETWEEN_TABLES, skip=2, seed=1),
    Schedule(FAULTS["cut_commit"], CaptureConfiguration(), injection_points.COMMITTED, skip=2),
]
SLOW_SCHEDULES = [
    pytest.param(Schedule.from_seed(seed), marks=pytest.mark.slow)
    for seed in get_fault_seeds(len(PHASES) * len(FAULTS))
]


@pytest.fixture(scope="module")
def tailrace(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Tailrace]:
    with Tailrace(tmp_path_factory.mktemp("capture_schedules")) as runner:
        yield runner


@pytest.mark.parametrize("schedule", [*QUICK_SCHEDULES, *SLOW_SCHEDULES], ids=str, indirect=True)
def test_postgres_schedule(shared_environment: SharedEnvironment, schedule: Schedule) -> None:
    with shared_environment() as environment:
        schedule.run(environment, CaptureSource("source", environment.postgres, environment.source))
