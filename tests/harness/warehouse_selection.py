"""Selects the tests that use Greenplum, and runs them on Apache Cloudberry for `pytest --cloudberry`."""

import os

import pytest

from harness.greenplum import CLOUDBERRY_NOT_INSTALLED, find_cloudberry_home


def uses_greenplum(item: pytest.Item) -> bool:
    """Also reads the parameters, since a fixture that calls `getfixturevalue` does not declare its server."""
    if not isinstance(item, pytest.Function):
        return False
    if "greenplum" in item.fixturenames:
        return True
    if not hasattr(item, "callspec"):
        return False
    parameters = item.callspec.params
    if parameters.get("route") in ("native", "segments", "copy"):
        return True
    if "pair" in parameters and "greenplum" in item.callspec.id:
        return True
    return any(isinstance(value, str) and value == "greenplum" for value in parameters.values())


def select_cloudberry_tests(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Keeps the `items` that use Greenplum, and points GPHOME at Cloudberry, or skips them if it is not installed."""
    config.hook.pytest_deselected(items=[item for item in items if not uses_greenplum(item)])
    items[:] = filter(uses_greenplum, items)
    if home := find_cloudberry_home():
        # Through the environment, so that it also applies to tests that start a cluster of their own.
        os.environ["GPHOME"] = str(home)
    else:
        for item in items:
            item.add_marker(pytest.mark.skip(CLOUDBERRY_NOT_INSTALLED))
