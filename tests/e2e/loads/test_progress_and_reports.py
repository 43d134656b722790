"""The output of a run: progress bars on a terminal, plain lines elsewhere, and one object with --json."""

import json
import os
import pty
import re
import select
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from e2e.loads.support import limit_source_rate
from harness import Schema, Tailrace
from harness.assertions import assert_contains
from harness.jobs import build_entry, build_job
from harness.orders import create_orders
from harness.process import build_environment

ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def run_in_terminal(tailrace: Tailrace, *arguments: str | Path) -> tuple[str, str]:
    """Runs a command that must succeed, and returns its stdout and its stderr, which is a pseudoterminal."""
    master_fd, slave_fd = pty.openpty()
    subprocess.run(["stty", "rows", "40", "cols", "140"], stdin=slave_fd, check=True)
    command, env = tailrace.build_command_line(*arguments), build_environment({"TERM": "xterm"})
    terminal_output = b""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=slave_fd, env=env) as child:
        os.close(slave_fd)
        try:
            # Reading fails once the command has closed its end.
            with suppress(OSError):
                while select.select([master_fd], [], [], 60)[0]:
                    terminal_output += os.read(master_fd, 1 << 16)
            stdout, _ = child.communicate(timeout=10)
        finally:
            child.kill()
            os.close(master_fd)
    assert child.returncode == 0, terminal_output
    return stdout.decode(), terminal_output.decode()


@pytest.fixture
def slow_job(tailrace: Tailrace, source: Schema, postgres_target: Schema) -> Path:
    create_orders(source, 30_000, note_bytes=200)
    source.execute("analyze orders")
    limit_source_rate(tailrace, source, 10_000)
    return tailrace.write_job_file(build_job(source))


def test_a_terminal_gets_a_bar_with_rows_rate_and_time_left(tailrace: Tailrace, slow_job: Path, source: Schema) -> None:
    stdout, terminal_output = run_in_terminal(tailrace, "run", slow_job, "--json")

    frames = [
        frame
        for frame in re.split(r"[\r\n]+", ANSI_ESCAPE.sub("", terminal_output))
        if source.qualify_table("orders") in frame
    ]
    progress_frames = {frame for frame in frames if re.search(r"\d.*rows/s.*\d.*left", frame)}
    assert ANSI_ESCAPE.search(terminal_output)
    assert len(progress_frames) >= 2, frames
    assert json.loads(stdout)["rows"] == 30_000


def test_a_pipe_gets_plain_lines(tailrace: Tailrace, source: Schema, target: Schema) -> None:
    create_orders(source, 987)

    result = tailrace.call("run", tailrace.write_job_file(build_job(source))).expect()

    assert not re.search(r"[\x1b\r]", result.stdout + result.stderr)
    assert any(target.qualify_table("orders") in line and "987 rows" in line for line in result.stderr.splitlines()), (
        result
    )


def test_json_is_one_object_with_every_table(tailrace: Tailrace, source: Schema, target: Schema) -> None:
    create_orders(source)
    tables = [build_entry(source, into=target.qualify_table("sales"), split_rows=500), build_entry(source, "absent")]

    report = tailrace.run({"name": "shop", "tables": tables}).expect(1).report

    loaded, failed = report["tables"]
    expected = {
        "from": source.qualify_table("orders"),
        "into": target.qualify_table("sales"),
        "state": "succeeded",
        "rows": 1000,
        "rejected": 0,
        "splits": 2,
        "retries": 0,
        "load_path": "copy",
        "consistency": "snapshot",
        "error": None,
    }
    assert {key: loaded[key] for key in expected} == expected
    assert 0 < loaded["seconds"] <= report["seconds"]
    assert failed.keys() == loaded.keys()
    assert (failed["state"], failed["rows"]) == ("failed", 0)
    assert_contains(failed["error"], source.qualify_table("absent"))
    assert (report["job"], report["state"], report["rows"]) == ("shop", "failed", 1000)
    assert target.fetch_column("select run_id from tailrace.loads") == [report["run_id"]]


def test_json_logs_leave_no_other_line_on_stderr(tailrace: Tailrace, source: Schema, postgres_target: Schema) -> None:
    create_orders(source)

    result = tailrace.run(
        {"tables": [build_entry(source), build_entry(source, "absent")]}, "--log-format", "json"
    ).expect(1)

    events = [json.dumps(json.loads(line)) for line in result.stderr.splitlines()]
    assert_contains("".join(events), postgres_target.qualify_table("orders"), "does not exist")


@pytest.mark.parametrize("closed_stream", ["stdout", "stderr"])
def test_a_closed_pipe_causes_no_panic(
    tailrace: Tailrace, source: Schema, postgres_target: Schema, closed_stream: str
) -> None:
    create_orders(source)
    read_fd, write_fd = os.pipe()
    os.close(read_fd)

    with os.fdopen(write_fd) as pipe:
        completed_process = subprocess.run(
            tailrace.build_command_line("run", tailrace.write_job_file(build_job(source)), "--json"),
            stdout=pipe if closed_stream == "stdout" else subprocess.PIPE,
            stderr=pipe if closed_stream == "stderr" else subprocess.PIPE,
            env=build_environment(),
            timeout=60,
        )

    assert completed_process.returncode == 0, completed_process
    assert postgres_target.count_rows("orders") == 1000
