"""The seeded fault suite for Kafka runs: a broker, etcd, two coordinators, three workers and the target.

To run more schedules, or to reproduce a failed seed:

    FAULT_SCHEDULES=200 FAULT_FIRST_SEED=0 scripts/test -m slow tests/faults/kafka/test_schedules.py

Add `-k warehouse`, `-k clickhouse` or `-k parquet` to select one target.
"""

from collections.abc import Iterator
from typing import Any

import pytest

from faults.injection_points import SENT
from faults.kafka import injection_points
from faults.kafka.injectors import FAULTS, restart_target
from faults.kafka.schedule import NONTRANSACTIONAL_FAULTS, Schedule
from faults.kafka.stream import StreamConfiguration
from faults.kafka.targets import WarehouseTarget
from faults.shared_environment import SharedEnvironment
from harness import Kafka, Tailrace
from harness.seeds import get_fault_seeds
from harness.stream_targets import StreamTarget

FOLLOW = StreamConfiguration(follow=True)
FOLLOW_APPEND = StreamConfiguration(follow=True, has_merge_table=False)
BOUNDED_APPEND = StreamConfiguration(has_merge_table=False)

QUICK_WAREHOUSE_SCHEDULES = [
    Schedule(
        FAULTS["kill_worker"], StreamConfiguration(load_path="native"), injection_points.COMMITTING, is_first_run=True
    ),
    Schedule(FAULTS["kill_leader"], FOLLOW, injection_points.LEDGER_INSERTED, skip=2, is_first_run=True),
    Schedule(FAULTS["pause_worker"], FOLLOW, injection_points.LEDGER_INSERTING, skip=2, is_first_run=True, seed=1),
    Schedule(FAULTS["kill_broker"], FOLLOW, SENT, skip=2, is_first_run=True, seed=1),
    Schedule(FAULTS["cut_commit"], FOLLOW, injection_points.COMMITTED, skip=2, is_first_run=True),
    Schedule(
        FAULTS["cancel_run"],
        StreamConfiguration(load_path="segments"),
        injection_points.LEDGER_INSERTED,
        is_first_run=True,
    ),
    Schedule(FAULTS["start_concurrent_run"], StreamConfiguration(), injection_points.LEDGER_INSERTING),
]
QUICK_NONTRANSACTIONAL_SCHEDULES = [
    (Schedule(FAULTS["kill_worker"], BOUNDED_APPEND, injection_points.AFTER_COMMIT, is_first_run=True), "clickhouse"),
    (Schedule(FAULTS["kill_leader"], FOLLOW_APPEND, injection_points.AFTER_COMMIT, 2, is_first_run=True), "parquet"),
    (Schedule(FAULTS["pause_worker"], FOLLOW_APPEND, injection_points.BEFORE_COMMIT, 1, is_first_run=True), "parquet"),
]


def list_warehouse_cases() -> Iterator[Any]:
    yield from QUICK_WAREHOUSE_SCHEDULES
    for seed in get_fault_seeds():
        yield pytest.param(Schedule.from_seed(seed), marks=pytest.mark.slow)


def list_nontransactional_cases() -> Iterator[Any]:
    yield from QUICK_NONTRANSACTIONAL_SCHEDULES
    for seed in get_fault_seeds(2 * len(NONTRANSACTIONAL_FAULTS)):
        schedule = Schedule.from_nontransactional_seed(seed)
        # A local directory has no server to restart.
        file_target = "parquet_s3" if schedule.fault.inject is restart_target else "parquet"
        for target in ("clickhouse", file_target):
            yield pytest.param(schedule, target, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def tailrace(tmp_path_factory: pytest.TempPathFactory, kafka: Kafka) -> Iterator[Tailrace]:
    with Tailrace(tmp_path_factory.mktemp("kafka_schedules")) as runner:
        runner.connections["bus"] = kafka.url
        yield runner


@pytest.fixture
def schedule(request: pytest.FixtureRequest) -> Schedule:
    selected: Schedule = request.param
    request.node.user_properties.append(("fault", f"kafka {selected.fault.name}"))
    return selected


@pytest.mark.parametrize("schedule", list(list_warehouse_cases()), ids=str, indirect=True)
def test_warehouse_schedule(shared_environment: SharedEnvironment, kafka: Kafka, schedule: Schedule) -> None:
    with shared_environment() as environment:
        schedule.run(environment, kafka, WarehouseTarget(environment.target))


@pytest.mark.parametrize(("schedule", "stream_target"), list(list_nontransactional_cases()), ids=str, indirect=True)
def test_nontransactional_schedule(
    shared_environment: SharedEnvironment, kafka: Kafka, schedule: Schedule, stream_target: StreamTarget
) -> None:
    with shared_environment() as environment:
        schedule.run(environment, kafka, stream_target)
