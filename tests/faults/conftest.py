from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import pytest

pytest.register_assert_rewrite(
    "faults.capture", "faults.kafka", "faults.scenario", "faults.schedule", "faults.injectors"
)

from faults.bank import BankWorkload, LoadConfiguration  # noqa: E402
from faults.environment import TestEnvironment  # noqa: E402
from faults.shared_environment import SharedEnvironment, share_environment  # noqa: E402
from harness import Greenplum, Postgres, Schema, Tailrace  # noqa: E402


@pytest.fixture
def start_environment(
    tailrace: Tailrace, postgres: Postgres, greenplum: Greenplum, source: Schema, greenplum_target: Schema
) -> Iterator[Callable[..., TestEnvironment]]:
    """Takes the options of `TestEnvironment`."""
    with ExitStack() as cleanup:

        def start(**options: Any) -> TestEnvironment:
            return cleanup.enter_context(
                TestEnvironment(tailrace, postgres, greenplum, source, greenplum_target, **options)
            )

        yield start


@pytest.fixture
def open_bank(source: Schema, greenplum_target: Schema) -> Iterator[Callable[[LoadConfiguration], BankWorkload]]:
    with ExitStack() as cleanup:
        yield lambda configuration: cleanup.enter_context(BankWorkload(source, greenplum_target, configuration))


@pytest.fixture(scope="module")
def shared_environment(tailrace: Tailrace, postgres: Postgres, greenplum: Greenplum) -> Iterator[SharedEnvironment]:
    """Requires a module-scoped `tailrace` fixture in the test module."""
    with share_environment(tailrace, postgres, greenplum) as acquire_environment:
        yield acquire_environment


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    """Counts the schedules by fault."""
    counts = Counter(
        (fault, outcome)
        for outcome in ("passed", "failed")
        for report in terminalreporter.stats.get(outcome, ())
        for name, fault in report.user_properties
        if name == "fault"
    )
    if not counts:
        return
    terminalreporter.section("fault schedules")
    for fault in sorted({fault for fault, _ in counts}):
        terminalreporter.line(f"{fault:<22} {counts[fault, 'passed']:>4} passed {counts[fault, 'failed']:>4} failed")
    passed = sum(count for (_, outcome), count in counts.items() if outcome == "passed")
    terminalreporter.line(f"{passed} of {counts.total()} schedules passed")
