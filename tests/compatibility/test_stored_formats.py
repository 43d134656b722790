"""The current binary reads what a release stored, and still writes every field that the release wrote."""

from pathlib import Path

import pytest

from compatibility.environment import Environment
from compatibility.fields import list_fields
from compatibility.records import FIXTURE_DIRECTORY, read_records
from compatibility.scenarios import SCENARIOS
from compatibility.scenarios.base import Scenario
from compatibility.stores import dump_records, restore_records

pytestmark = pytest.mark.parametrize(
    ("scenario", "fixture_file"),
    [
        pytest.param(scenario, file, id=f"{file.parents[1].name}-{scenario.name}")
        for scenario in SCENARIOS
        for file in sorted(FIXTURE_DIRECTORY.glob(f"*/stored/{scenario.name}.jsonl"))
    ],
)


def test_current_binary_continues_from_fixture(
    environment: Environment, scenario: Scenario, fixture_file: Path
) -> None:
    scenario.set_up(environment)
    restore_records(environment, read_records(fixture_file))
    scenario.assert_continues(environment)


def test_current_binary_writes_every_released_field(
    environment: Environment, scenario: Scenario, fixture_file: Path
) -> None:
    scenario.set_up(environment)
    scenario.run_first_loads(environment)
    released_fields = list_fields(read_records(fixture_file))
    assert released_fields
    missing_fields = sorted(released_fields - list_fields(dump_records(environment)))
    assert not missing_fields, "the current binary does not write:\n" + "\n".join(missing_fields)
