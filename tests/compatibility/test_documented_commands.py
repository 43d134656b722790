"""The commands, options and variables that a release's docs show are still accepted."""

import shlex

import pytest

from compatibility.records import FIXTURE_DIRECTORY
from harness import Tailrace

COMMAND_LINES = sorted(
    {
        line
        for file in FIXTURE_DIRECTORY.glob("*/commands.txt")
        for line in file.read_text(encoding="utf-8").splitlines()
        if line.startswith("tailrace ")
    }
)


@pytest.mark.parametrize("command_line", COMMAND_LINES)
def test_command_line_parses(tailrace: Tailrace, command_line: str) -> None:
    """A final --help ends the command once the arguments before it are parsed, so nothing connects or listens."""
    result = tailrace.call(*shlex.split(command_line)[1:], "--help")
    assert result.code == 0, result.stderr


@pytest.mark.parametrize("command_line", ["unknown", "run shop.yaml --unknown", "run shop.yaml --slots many"])
def test_final_help_does_not_hide_an_invalid_argument(tailrace: Tailrace, command_line: str) -> None:
    assert tailrace.call(*command_line.split(), "--help").code == 2


@pytest.mark.parametrize("variable", ["TAILRACE_COORDINATOR", "TAILRACE_TOKEN_FILE", "TAILRACE_TLS_CA"])
def test_variable_still_sets_an_option(tailrace: Tailrace, variable: str) -> None:
    help_text = " ".join(tailrace.call("submit", "--help").expect().stdout.split())
    assert f"[env: {variable}]" in help_text


@pytest.mark.parametrize(
    "offsets", ["earliest", "latest", "2027-01-01T00:00:00Z", "0=1200,3=earliest", "group:spark", "raw", "rejects"]
)
def test_offsets_value_parses(tailrace: Tailrace, offsets: str) -> None:
    """The value is parsed after the command line, and before this job is refused for having no topic."""
    result = tailrace.run({"tables": [{"from": "shop.orders"}]}, "--offsets", offsets).expect(2)
    assert "`topic`" in result.stderr
