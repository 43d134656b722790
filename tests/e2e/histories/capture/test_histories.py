"""After every run with `capture: log`, the target has the source's rows, and the past rows that its mode retains.

For many histories, or to rerun a failed seed:

    HISTORY_COUNT=200 HISTORY_FIRST_SEED=0 scripts/test -m slow tests/e2e/histories/capture
"""

from collections.abc import Iterable, Iterator

import pytest

from e2e.histories.capture.runner import CaptureRunner
from e2e.histories.runner import format_failures, format_seed_range, list_seed_batches
from e2e.histories.schedule import Schedule
from harness import MariaDb, MySqlDatabase, Postgres, Schema, Tailrace
from harness.mysql import BINLOG_SETTINGS
from harness.postgres import CAPTURE_SETTINGS

for_each_seed_batch = pytest.mark.parametrize("seeds", list_seed_batches(200, batch_size=40), ids=format_seed_range)


@pytest.fixture(scope="module")
def postgres() -> Iterator[Postgres]:
    """Replaces the shared server with one that allows logical replication."""
    with Postgres(settings=CAPTURE_SETTINGS) as server:
        server.create_database("source")
        server.create_database("dwh")
        yield server


@pytest.fixture(scope="module")
def mariadb() -> Iterator[MariaDb]:
    """Replaces the shared server with one that has a binary log."""
    with MariaDb(settings=BINLOG_SETTINGS) as server:
        yield server


def check_histories(runner: CaptureRunner, seeds: Iterable[int]) -> None:
    is_mariadb = isinstance(runner.source, MySqlDatabase)
    if failures := runner.run_schedules(Schedule.generate_capture(seed, is_mariadb=is_mariadb) for seed in seeds):
        pytest.fail(format_failures(failures), pytrace=False)


def test_histories_into_postgres(tailrace: Tailrace, source: Schema, postgres_target: Schema) -> None:
    check_histories(CaptureRunner(tailrace, source, postgres_target), range(8))


@pytest.mark.slow
def test_histories_into_greenplum(tailrace: Tailrace, source: Schema, greenplum_target: Schema) -> None:
    check_histories(CaptureRunner(tailrace, source, greenplum_target), range(12))


@pytest.mark.slow
@for_each_seed_batch
def test_many_postgres_histories(
    tailrace: Tailrace, source: Schema, postgres_target: Schema, seeds: tuple[int, ...]
) -> None:
    check_histories(CaptureRunner(tailrace, source, postgres_target), seeds)


@pytest.mark.slow
@for_each_seed_batch
def test_many_mariadb_histories(
    tailrace: Tailrace, mariadb: MariaDb, schema: str, postgres_target: Schema, seeds: tuple[int, ...]
) -> None:
    check_histories(CaptureRunner(tailrace, mariadb.create_database(schema), postgres_target), seeds)
