"""The seeded fault suite for a capture of MariaDB. The source has no proxy, so every injection point is in Greenplum.

To run more schedules, or to reproduce a failed seed:

    FAULT_SCHEDULES=50 FAULT_FIRST_SEED=0 scripts/test -m slow tests/faults/capture/test_mariadb_schedules.py
"""

from collections.abc import Iterator

import pytest

from faults.capture.bank import CaptureSource
from faults.capture.injectors import FAULTS
from faults.capture.schedule import PHASES, Schedule
from faults.shared_environment import SharedEnvironment
from harness import MariaDb, Tailrace
from harness.mysql import BINLOG_SETTINGS
from harness.seeds import get_fault_seeds

SCHEDULES = [Schedule.from_seed(seed, has_source_proxy=False) for seed in get_fault_seeds(len(PHASES) * len(FAULTS))]


@pytest.fixture(scope="module")
def mariadb_source() -> Iterator[CaptureSource]:
    with MariaDb(settings=BINLOG_SETTINGS) as server:
        yield CaptureSource("bank", server, server.create_database("bank"))


@pytest.fixture(scope="module")
def tailrace(tmp_path_factory: pytest.TempPathFactory, mariadb_source: CaptureSource) -> Iterator[Tailrace]:
    with Tailrace(tmp_path_factory.mktemp("mariadb_capture_schedules")) as runner:
        runner.connections[mariadb_source.connection_name] = mariadb_source.database.url
        yield runner


@pytest.mark.slow
@pytest.mark.parametrize("schedule", SCHEDULES, ids=str, indirect=True)
def test_mariadb_schedule(
    shared_environment: SharedEnvironment, mariadb_source: CaptureSource, schedule: Schedule
) -> None:
    with shared_environment() as environment:
        schedule.run(environment, mariadb_source)
