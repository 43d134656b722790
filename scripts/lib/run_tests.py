"""Builds, runs the Rust tests and pytest, and ends with one line of totals. Arguments go to pytest."""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import pytest
from rust_servers import SERVERS

from harness import find_cloudberry_home, find_greenplum_home
from harness.greenplum import CLOUDBERRY_NOT_INSTALLED, NOT_INSTALLED
from harness.process import build_environment

CARGO_OPTIONS = ["--locked", "--features", "failpoints"]
# These take half the total time, mostly waiting for leases, locks and restarts, so they run in a second process.
WAIT_BOUND_DIRECTORIES = [
    *(f"tests/{directory}" for directory in ("faults", "integrations/deploy", "conformance", "compatibility")),
    *(f"tests/e2e/{directory}" for directory in ("operations", "production", "kafka", "jdbc")),
]
# pytest reads one test from each line of this file, and fails if one no longer exists.
CLOUDBERRY_ARGUMENTS = ["--cloudberry", "@tests/cloudberry_tests.txt"]
CARGO_SUMMARY = re.compile(r"test result: .*?(\d+) passed; (\d+) failed; (\d+) ignored; \d+ measured; (\d+) filtered")


@dataclass
class Totals:
    passed: int = 0
    failed: int = 0
    skipped: int = 0

    def __add__(self, other: Totals) -> Totals:
        return Totals(self.passed + other.passed, self.failed + other.failed, self.skipped + other.skipped)

    def with_exit_status(self, status: int) -> Totals:
        """Counts a nonzero `status` as a failure, since a runner that crashes or fails to compile reports none."""
        return Totals(self.passed, max(self.failed, int(status != 0)), self.skipped)


def run_rust_tests() -> Totals:
    command = ["cargo", "test", *CARGO_OPTIONS, "--no-fail-fast", "--", "--include-ignored"]
    totals = Totals()
    with ExitStack() as servers:
        env = build_environment()
        for name, start in SERVERS.items():
            try:
                env |= start(servers)
            except pytest.skip.Exception as reason:
                print(f"Skipping the Rust tests of {name}: {reason}", flush=True)
                command += ["--skip", name]
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True, errors="replace") as cargo:
            for line in cargo.stdout or ():
                print(line, end="", flush=True)
                if summary := CARGO_SUMMARY.match(line):
                    passed, failed, ignored, filtered = map(int, summary.groups())
                    totals += Totals(passed, failed, ignored + filtered)
    return totals.with_exit_status(cargo.returncode)


def run_pytest(argument_lists: list[list[str]]) -> Totals:
    """Runs one pytest process per argument list, concurrently. Only the first streams its output."""
    totals = Totals()
    with tempfile.TemporaryDirectory() as temporary_directory, ExitStack() as stack:
        runs = []
        for index, arguments in enumerate(argument_lists):
            report, log = Path(temporary_directory, f"{index}.xml"), Path(temporary_directory, f"{index}.log")
            command = [sys.executable, "-m", "pytest", *arguments, f"--junit-xml={report}"]
            output = stack.enter_context(log.open("w"))
            runs.append((stack.enter_context(subprocess.Popen(command, stdout=output if index else None)), report, log))
        for process, report, log in runs:
            status = process.wait()
            print(log.read_text(errors="replace"), end="", flush=True)
            totals += count_outcomes(report).with_exit_status(status)
    return totals


def run_default_suites() -> Totals:
    ignore_options = [f"--ignore={directory}" for directory in WAIT_BOUND_DIRECTORIES]
    # Cloudberry runs afterwards, since a third cluster would slow the tests that measure timeouts.
    return run_pytest([ignore_options, WAIT_BOUND_DIRECTORIES]) + run_pytest([CLOUDBERRY_ARGUMENTS])


def count_outcomes(report: Path) -> Totals:
    totals = Totals()
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        outcomes = {child.tag for child in case}
        if outcomes & {"failure", "error"}:
            totals.failed += 1
        elif "skipped" in outcomes:
            totals.skipped += 1
        else:
            totals.passed += 1
    return totals


def main() -> int:
    # The tests must run the binary that is built here, which has failpoints.
    os.environ.pop("TAILRACE_BIN", None)
    totals = Totals().with_exit_status(subprocess.run(["cargo", "build", *CARGO_OPTIONS]).returncode)
    if not totals.failed:
        totals = run_rust_tests() + (run_pytest([sys.argv[1:]]) if sys.argv[1:] else run_default_suites())
    print()
    if find_greenplum_home() is None:
        print(f"{NOT_INSTALLED}. Its tests are counted as skipped.")
    if find_cloudberry_home() is None:
        print(f"{CLOUDBERRY_NOT_INSTALLED}. Its tests are counted as skipped.")
    print(f"{totals.passed} passed, {totals.failed} failed, {totals.skipped} skipped")
    return int(totals.failed > 0)


if __name__ == "__main__":
    sys.exit(main())
