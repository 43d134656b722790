"""A small job file that expands to gigabytes is rejected in bounded memory."""

import json
import re
from pathlib import Path

import pytest

from harness import Result, Schema, Tailrace, wait_until
from harness.assertions import assert_contains

MIB = 1 << 20
MEMORY_LIMIT = 512 * MIB
JOB_HEADER = "source: source\ntarget: dwh\n"
LONG_CONDITION = f"note <> '{'x' * MIB}'"


def call_in_bounded_memory(tailrace: Tailrace, *arguments: str | Path) -> Result:
    """Fails, and kills the command, as soon as its peak resident memory exceeds MEMORY_LIMIT."""
    command = tailrace.start(*arguments)
    peaks: list[int] = []

    def has_exited() -> bool:
        status = Path(f"/proc/{command.pid}/status").read_text()
        peaks.extend(int(kilobytes) * 1024 for kilobytes in re.findall(r"VmHWM:\s*(\d+)", status))
        return not command.is_running or max(peaks, default=0) > MEMORY_LIMIT

    wait_until(has_exited, "the command to exit", timeout=120, interval=0.002)
    command.kill()
    assert 0 < max(peaks) <= MEMORY_LIMIT, f"the peak was {max(peaks) // MIB} MiB"
    return command.wait_for_result()


def format_entries(count: int, keys: str = "") -> str:
    return "tables:\n" + "".join(f"- {{from: s.t{number}{keys}}}\n" for number in range(count))


def format_defaults(condition: str) -> str:
    return f"defaults: {{mode: append, where: {json.dumps(condition)}}}\n"


@pytest.mark.parametrize("command", ["check", "run"])
def test_5000_entries_with_a_long_default_are_rejected(
    tailrace: Tailrace, source: Schema, postgres_target: Schema, command: str
) -> None:
    file = tailrace.write_job_file(JOB_HEADER + format_defaults(LONG_CONDITION) + format_entries(5000))

    assert_contains(call_in_bounded_memory(tailrace, command, file).expect(2).stderr, "128 MiB")


@pytest.mark.slow
@pytest.mark.usefixtures("source", "postgres_target")
def test_a_long_parameter_counts_for_each_entry(tailrace: Tailrace) -> None:
    parameters = f"params: {{note: {'x' * MIB}}}\n"
    file = tailrace.write_job_file(
        JOB_HEADER + parameters + format_defaults("note <> {{ note }}") + format_entries(5000)
    )

    assert_contains(call_in_bounded_memory(tailrace, "check", file).expect(2).stderr, "128 MiB")


@pytest.mark.usefixtures("source", "postgres_target")
def test_a_yaml_alias_counts_for_each_entry(tailrace: Tailrace) -> None:
    anchor = f"defaults: {{mode: append, where: &long {json.dumps(LONG_CONDITION)}}}\n"
    file = tailrace.write_job_file(JOB_HEADER + anchor + format_entries(5000, ", where: *long"))

    assert call_in_bounded_memory(tailrace, "check", file).code == 2


@pytest.mark.slow
@pytest.mark.usefixtures("source", "postgres_target")
def test_the_size_limit_applies_to_entries_from_a_query(tailrace: Tailrace) -> None:
    query = """select 's.t' || n as "from" from generate_series(1, 5000) n"""
    tables_from = f"tables_from: {{connection: source, query: {json.dumps(query)}}}\n"
    file = tailrace.write_job_file(JOB_HEADER + format_defaults(LONG_CONDITION) + tables_from)

    assert_contains(call_in_bounded_memory(tailrace, "resolve", file).expect(2).stderr, "128 MiB")


def test_the_size_limit_applies_to_wildcard_matches(
    tailrace: Tailrace, source: Schema, postgres_target: Schema
) -> None:
    source.execute(";".join(f"create table t{number} (id integer)" for number in range(600)))
    file = tailrace.write_job_file(
        f"{JOB_HEADER}{format_defaults(LONG_CONDITION)}tables: [{{from: '{source.qualify_table('*')}'}}]"
    )

    assert_contains(call_in_bounded_memory(tailrace, "resolve", file).expect(2).stderr, "128 MiB")


@pytest.mark.usefixtures("source", "postgres_target")
def test_5000_entries_with_an_ordinary_default_are_accepted(tailrace: Tailrace) -> None:
    file = tailrace.write_job_file(JOB_HEADER + format_defaults(f"note <> '{'x' * 200}'") + format_entries(5000))

    assert_contains(call_in_bounded_memory(tailrace, "check", file).expect().stdout.replace(",", ""), "5000")
