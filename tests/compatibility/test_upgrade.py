"""The released binary loads, and the current binary continues on the same servers, with no fixture in between."""

import os
from pathlib import Path

import pytest

from compatibility.environment import Environment
from compatibility.scenarios import SCENARIOS
from compatibility.scenarios.base import Scenario

RELEASED_BINARY = os.environ.get("TAILRACE_RELEASED_BIN", "")
CASES = [
    pytest.param(server, scenario, id=f"{server}-{scenario.name}")
    for server in ("postgres", "greenplum")
    for scenario in SCENARIOS
    if server == "postgres" or "warehouse" in scenario.resources
]


@pytest.mark.slow
@pytest.mark.skipif(not RELEASED_BINARY, reason="TAILRACE_RELEASED_BIN does not name a released binary with failpoints")
@pytest.mark.parametrize(("environment", "scenario"), CASES, indirect=["environment"])
def test_current_binary_continues_released_loads(environment: Environment, scenario: Scenario) -> None:
    tailrace = environment.tailrace
    current_binary = tailrace.binary
    scenario.set_up(environment)

    tailrace.binary = Path(RELEASED_BINARY).absolute()
    scenario.run_first_loads(environment)

    tailrace.binary = current_binary
    scenario.assert_continues(environment)
