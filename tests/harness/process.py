"""A child process that can be signalled and restarted, and that never outlives the test run."""

import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.account import DROP_PRIVILEGES
from harness.waiting import wait_until

# The parent-death signal is sent when the forking thread exits, so one long-lived thread spawns all children.
_SPAWNER = ThreadPoolExecutor(max_workers=1, thread_name_prefix="spawner")

# Not inherited, so that a developer's environment cannot point a test at another server.
_EXCLUDED_VARIABLE_PREFIXES = ("PG", "ETCD", "TAILRACE_")


def build_environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_EXCLUDED_VARIABLE_PREFIXES)}
    return inherited | dict(extra or {})


class Process:
    """Runs `command` and appends its output to `log`. `stdout` redirects that stream to a separate file.

    `kill_signal` is sent by `kill`, and by the kernel if the test process dies.
    """

    def __init__(
        self,
        command: Sequence[str | Path],
        log: Path,
        *,
        env: Mapping[str, str] | None = None,
        stdout: Path | None = None,
        unprivileged: bool = False,
        kill_signal: signal.Signals = signal.SIGKILL,
    ) -> None:
        self.command = [str(part) for part in command]
        self.env = dict(env or {})
        self.log_file = log
        self._stdout = stdout or log
        self._unprivileged = unprivileged
        self._kill_signal = kill_signal
        self._child: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        if self.is_running:
            raise RuntimeError(f"{self} is already running")
        setpriv_arguments = DROP_PRIVILEGES if self._unprivileged else []
        with self.log_file.open("ab") as stderr, self._stdout.open("ab") as stdout:
            self._child = _SPAWNER.submit(
                lambda: subprocess.Popen(
                    ["setpriv", *setpriv_arguments, f"--pdeathsig={self._kill_signal.name}", "--", *self.command],
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    env=build_environment(self.env),
                    cwd=self.log_file.parent,
                    # Ctrl-C then reaches only the test run, which stops its children in order.
                    start_new_session=True,
                )
            ).result()

    def run_to_success(self, timeout: float = 120) -> None:
        self.start()
        try:
            if self.wait(timeout) != 0:
                raise RuntimeError(f"{self} failed:\n{self.get_log_tail()}")
        finally:
            self.kill()

    def wait_for(self, condition: Callable[[], object], description: str, timeout: float = 60) -> None:
        """Like `wait_until`, but fails at once if the process exits, and shows its log."""
        try:
            wait_until(lambda: not self.is_running or condition(), description, timeout)
        except TimeoutError as error:
            raise TimeoutError(f"{error}\n{self.get_log_tail()}") from None
        if not self.is_running:
            raise RuntimeError(
                f"{self} exited with {self.wait()} during the wait for {description}:\n{self.get_log_tail()}"
            )

    @property
    def pid(self) -> int:
        return self._get_child().pid

    @property
    def is_running(self) -> bool:
        return self._child is not None and self._child.poll() is None

    @property
    def log(self) -> str:
        return self.log_file.read_text(errors="replace") if self.log_file.exists() else ""

    def get_log_tail(self, line_count: int = 40) -> str:
        return "\n".join(self.log.splitlines()[-line_count:])

    def wait(self, timeout: float = 60) -> int:
        """Returns the exit status, which is negative if a signal terminated the process."""
        try:
            return self._get_child().wait(timeout)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"{self} is still running after {timeout} s:\n{self.get_log_tail()}") from None

    def send_signal(self, number: signal.Signals) -> None:
        self._get_child().send_signal(number)

    def pause(self) -> None:
        self.send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        self.send_signal(signal.SIGCONT)

    def terminate(self, timeout: float = 60, *, stop_signal: signal.Signals = signal.SIGTERM) -> int:
        """Sends `stop_signal`, and returns the exit status."""
        self.send_signal(stop_signal)
        self.resume()
        return self.wait(timeout)

    def kill(self) -> None:
        """Sends `kill_signal` if the process is running, and SIGKILL after 15 s."""
        if not self.is_running:
            return
        try:
            self.terminate(15, stop_signal=self._kill_signal)
        except TimeoutError:
            self.terminate(stop_signal=signal.SIGKILL)

    def _get_child(self) -> subprocess.Popen[bytes]:
        if self._child is None:
            raise RuntimeError(f"{self} was never started")
        return self._child

    def __str__(self) -> str:
        return f"`{' '.join([Path(self.command[0]).name, *self.command[1:]])}`"
