"""Command-line options and report hooks. The shared fixtures are in `harness.fixtures`."""

from collections.abc import Generator

import pytest

from harness import Node
from harness.warehouse_selection import select_cloudberry_tests

pytest_plugins = ["harness.fixtures"]
pytest.register_assert_rewrite("harness.error_output")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--cloudberry", action="store_true", help="run only the tests that use Greenplum, on Apache Cloudberry"
    )


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.getoption("cloudberry"):
        select_cloudberry_tests(config, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Attaches the log tail of the most recent `tailrace` processes to a failed test's report."""
    report = yield
    runner = getattr(item, "funcargs", {}).get("tailrace")
    if report.failed and runner:
        # Servers have a separate limit, since they start first and later commands would otherwise displace them.
        servers = [process for process in runner.processes if isinstance(process, Node)]
        commands = [process for process in runner.processes if not isinstance(process, Node) and process.log]
        report.sections.extend((str(process), process.get_log_tail()) for process in servers[-6:] + commands[-6:])
    return report
