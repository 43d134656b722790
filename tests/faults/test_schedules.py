"""The seeded fault suite: etcd, two coordinators, three workers, PostgreSQL and Greenplum.

For many schedules, or to replay a failed seed:

    FAULT_SCHEDULES=200 FAULT_FIRST_SEED=0 scripts/test -m slow tests/faults/test_schedules.py
"""

from collections.abc import Iterator

import pytest

from faults.injectors import FAULTS
from faults.schedule import Schedule
from faults.shared_environment import SharedEnvironment
from harness import Tailrace
from harness.seeds import get_fault_seeds


@pytest.fixture(scope="module")
def tailrace(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Tailrace]:
    with Tailrace(tmp_path_factory.mktemp("schedules")) as runner:
        yield runner


@pytest.fixture
def schedule(request: pytest.FixtureRequest) -> Schedule:
    selected_schedule: Schedule = request.param
    request.node.user_properties.append(("fault", selected_schedule.fault.name))
    return selected_schedule


@pytest.mark.parametrize("schedule", [Schedule.from_seed(seed) for seed in range(len(FAULTS))], ids=str, indirect=True)
def test_each_fault_once(shared_environment: SharedEnvironment, schedule: Schedule) -> None:
    with shared_environment() as environment:
        schedule.run(environment)


@pytest.mark.slow
@pytest.mark.parametrize("schedule", [Schedule.from_seed(seed) for seed in get_fault_seeds()], ids=str, indirect=True)
def test_many_schedules(shared_environment: SharedEnvironment, schedule: Schedule) -> None:
    with shared_environment() as environment:
        schedule.run(environment)
