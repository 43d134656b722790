"""Checks that an error message is short, names its cause, and contains no password or panic."""

from harness import Result
from harness.assertions import assert_contains

SECRET = "hunter2"
PASSWORD = f"{SECRET}@/:?#%41 я"


def assert_error_message(result: Result, code: int, *fragments: str) -> None:
    output = result.expect(code).stdout + result.stderr
    assert_contains(result.stderr, *fragments)
    assert "panicked" not in output and SECRET not in output
    assert len(output) < 1200, output
