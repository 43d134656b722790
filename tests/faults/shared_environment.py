"""One test environment that all schedules of a seeded suite share."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from faults.bank import PARALLEL_READ_ENV
from faults.environment import TestEnvironment
from harness import Greenplum, Postgres, Tailrace, create_temporary_schema

# Provides the environment to one schedule.
SharedEnvironment = Callable[[], AbstractContextManager[TestEnvironment]]


@contextmanager
def share_environment(tailrace: Tailrace, postgres: Postgres, greenplum: Greenplum) -> Iterator[SharedEnvironment]:
    """Reuses the environment, and recreates it after a failed schedule so that the next one is unaffected."""
    with (
        create_temporary_schema(postgres.get_database("source"), "schedules", tailrace) as source,
        create_temporary_schema(greenplum.get_database("dwh"), "schedules", tailrace) as target,
        ExitStack() as cleanup,
    ):
        healthy: list[TestEnvironment] = []

        @contextmanager
        def acquire_environment() -> Iterator[TestEnvironment]:
            environment = (
                healthy.pop()
                if healthy
                else cleanup.enter_context(
                    TestEnvironment(tailrace, postgres, greenplum, source, target, env=PARALLEL_READ_ENV)
                )
            )
            try:
                yield environment
            except BaseException:
                cleanup.close()
                tailrace.kill_all()
                raise
            healthy.append(environment)

        yield acquire_environment
