"""Runs the `tailrace` binary through its command line."""

import itertools
import json
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.process import Process

REPOSITORY = Path(__file__).resolve().parents[2]

# A job as a mapping, as YAML text, or as a file path.
Job = Mapping[str, Any] | str | Path
Env = Mapping[str, str] | None


def get_binary_path(profile: str = "debug") -> Path:
    default_path = Path(os.environ.get("CARGO_TARGET_DIR") or REPOSITORY / "target", profile, "tailrace")
    return Path(os.environ.get("TAILRACE_BIN") or default_path).absolute()


def build_release_binary() -> Path:
    """Builds the release binary, unless TAILRACE_BIN is set, and returns its path."""
    command = ["cargo", "build", "--locked", "--release"]
    if not os.environ.get("TAILRACE_BIN") and subprocess.run(command, cwd=REPOSITORY).returncode != 0:
        raise SystemExit("error: the build failed")
    return get_binary_path("release")


def add_default_options(arguments: Sequence[str | Path], defaults: Mapping[str, str | Path]) -> list[str | Path]:
    """Appends each default option that the caller has not given."""
    given = {str(argument).partition("=")[0] for argument in arguments}
    return [*arguments, *(part for option in defaults.items() if option[0] not in given for part in option)]


@dataclass(frozen=True)
class Result:
    code: int
    stdout: str
    stderr: str

    @property
    def report(self) -> Any:
        """The parsed output of --json."""
        try:
            return json.loads(self.stdout)
        except json.JSONDecodeError:
            raise AssertionError(f"stdout is not one JSON value; {self}") from None

    @property
    def table(self) -> Any:
        """The report's entry for a job's only table."""
        (table,) = self.report["tables"]
        return table

    def expect(self, code: int = 0) -> Result:
        if self.code != code:
            raise AssertionError(f"expected exit status {code}, got {self}")
        return self

    def __str__(self) -> str:
        return f"exit status {self.code}\n--- stdout\n{self.stdout[-4000:]}\n--- stderr\n{self.stderr[-4000:]}"


class BackgroundCommand(Process):
    """A command that is running; `log` is its stderr so far."""

    def interrupt(self) -> None:
        self.send_signal(signal.SIGINT)

    def wait_for_result(self, timeout: float = 120) -> Result:
        """Waits for the command to exit. Kills it after `timeout` seconds."""
        try:
            code = self.wait(timeout)
        finally:
            self.kill()
        return Result(code, self._stdout.read_text(errors="replace"), self.log)


class Tailrace:
    """Runs commands in `directory`, each with `env`, and with `connections` as its connections file.

    A connection is a URL, or a mapping such as {"url": URL, "max_connections": 4}.
    """

    def __init__(self, directory: Path, binary: Path | None = None) -> None:
        self.directory = directory
        self.binary = binary or get_binary_path()
        self.connections: dict[str, str | Mapping[str, Any]] = {}
        self.env: dict[str, str] = {}
        self.processes: list[Process] = []
        self._file_counter = itertools.count(1)

    def write_job_file(self, job: Job) -> Path:
        """A mapping defaults to name "test", source "source" and target "dwh". Text is written unchanged."""
        if isinstance(job, Path):
            return job
        text = (
            job if isinstance(job, str) else _format_yaml({"name": "test", "source": "source", "target": "dwh", **job})
        )
        return self._write("job", text)

    def write_connections_file(self, connections: Mapping[str, Any] | None = None) -> Path:
        return self._write("connections", _format_yaml(connections or self.connections))

    def build_command_line(self, *arguments: str | Path, connections: bool = True) -> list[str | Path]:
        if not self.binary.exists():
            raise RuntimeError(f"{self.binary} does not exist; build it, or set TAILRACE_BIN")
        defaults = {"--connections": self.write_connections_file()} if connections and self.connections else {}
        return [self.binary, *add_default_options(arguments, defaults)]

    def start(self, *arguments: str | Path, env: Env = None, connections: bool = True) -> BackgroundCommand:
        """Starts any command in the background."""
        stem = self.directory / f"command-{next(self._file_counter)}"
        process = BackgroundCommand(
            self.build_command_line(*arguments, connections=connections),
            stem.with_suffix(".stderr"),
            stdout=stem.with_suffix(".stdout"),
            env=self.env | dict(env or {}),
        )
        self.processes.append(process)
        process.start()
        return process

    def call(self, *arguments: str | Path, env: Env = None, timeout: float = 120, connections: bool = True) -> Result:
        """Runs a command to completion, without checking its exit status."""
        return self.start(*arguments, env=env, connections=connections).wait_for_result(timeout)

    def start_run(self, job: Job, *arguments: str, env: Env = None) -> BackgroundCommand:
        """Starts `run JOB --json` in the background."""
        return self.start("run", self.write_job_file(job), "--json", *arguments, env=env)

    def run(self, job: Job, *arguments: str, env: Env = None, timeout: float = 120) -> Result:
        """Runs `run JOB --json`. Call `expect` on the result to check the exit status."""
        return self.start_run(job, *arguments, env=env).wait_for_result(timeout)

    def kill_all(self) -> None:
        for process in self.processes:
            process.kill()

    def _write(self, kind: str, text: str) -> Path:
        file = self.directory / f"{kind}-{next(self._file_counter)}.yaml"
        file.write_text(text, encoding="utf-8")
        return file

    def __enter__(self) -> Tailrace:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill_all()


def _format_yaml(content: Mapping[str, Any]) -> str:
    """Formats `content` as JSON, which is valid YAML with unambiguous value types."""
    return json.dumps(content, ensure_ascii=False, indent=2, default=str) + "\n"
