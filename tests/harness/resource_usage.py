"""Measures the wall time, CPU time and peak memory of processes."""

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness import Result
from harness.process import build_environment

Command = Sequence[str | Path]

_TIMEOUT_SECONDS = 900
_SAMPLE_INTERVAL = 0.1
_PR_SET_CHILD_SUBREAPER = 36


@dataclass
class JvmUsage:
    """The CPU time and peak memory of a command's JVMs, and the peak memory of its other child processes."""

    peak_mb: float = 0
    others_peak_mb: float = 0
    _ticks: dict[int, int] = field(default_factory=dict)

    @property
    def cpu(self) -> float:
        return sum(self._ticks.values()) / os.sysconf("SC_CLK_TCK")

    def sample(self, session: int) -> None:
        jvms_mb = others_mb = 0.0
        for pid in _list_session_members(session):
            # A process may exit at any point.
            with contextlib.suppress(OSError, IndexError):
                if stat := _read_stat(pid):
                    if stat.name == b"java":
                        self._ticks[pid] = stat.ticks
                        jvms_mb += get_peak_memory_mb(pid)
                    else:
                        others_mb += get_peak_memory_mb(pid)
        self.peak_mb, self.others_peak_mb = max(self.peak_mb, jvms_mb), max(self.others_peak_mb, others_mb)


@dataclass(frozen=True)
class Measurement:
    result: Result
    wall: float
    cpu: float
    peak_mb: float
    jvms: JvmUsage | None


def run_measured(command: Command, directory: Path, *, watch_jvms: bool = False) -> Measurement:
    """Runs `command`. CPU time is summed over it and its children, and peak memory is that of the largest process."""
    stdout, stderr, peak = (directory / f"measured.{name}" for name in ("stdout", "stderr", "peak"))
    # A child's peak memory starts at its parent's size, so a small process, `time`, forks the command.
    timed = ["/usr/bin/time", "--quiet", "--format=%M", f"--output={peak}", *command]
    jvms = JvmUsage() if watch_jvms else None
    with stdout.open("wb") as out, stderr.open("wb") as err, _become_subreaper():
        cpu_before, started = _get_children_cpu_seconds(), time.perf_counter()
        child = subprocess.Popen(
            timed, stdin=subprocess.DEVNULL, stdout=out, stderr=err, env=build_environment(), start_new_session=True
        )
        try:
            _wait_for_exit(child, jvms)
            wall = time.perf_counter() - started
        finally:
            child.kill()
            child.wait()
            _kill_session(child.pid)
    result = Result(child.returncode, stdout.read_text(errors="replace"), stderr.read_text(errors="replace"))
    return Measurement(
        result, wall, _get_children_cpu_seconds() - cpu_before, _convert_to_megabytes(peak.read_text()), jvms
    )


def get_server_cpu_seconds(pid: int) -> float:
    """Returns the CPU seconds of the process `pid` and its direct children, including those that have exited."""
    while True:
        server_stat = _read_stat(pid)
        if server_stat is None:
            raise RuntimeError(f"server process {pid} has gone")
        all_stats = map(_read_stat, _list_pids())
        children = sum(stat.ticks + stat.reaped_ticks for stat in all_stats if stat and stat.parent == pid)
        # A child reaped during the scan may be missing from both totals, so the scan is then repeated.
        if (after := _read_stat(pid)) and after.reaped_ticks == server_stat.reaped_ticks:
            return (server_stat.ticks + server_stat.reaped_ticks + children) / os.sysconf("SC_CLK_TCK")


def reset_peak_memory(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def get_peak_memory_mb(pid: int) -> float:
    return _convert_to_megabytes(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])


@dataclass(frozen=True)
class _Stat:
    name: bytes
    parent: int
    ticks: int
    reaped_ticks: int


def _list_pids() -> list[int]:
    return [int(entry) for entry in os.listdir("/proc") if entry.isdigit()]


def _list_session_members(session: int) -> list[int]:
    """Returns the pids in `session` other than its leader, in any process group."""
    member_pids = []
    for pid in _list_pids():
        with contextlib.suppress(ProcessLookupError):
            if pid != session and os.getsid(pid) == session:
                member_pids.append(pid)
    return member_pids


def _kill_session(session: int) -> None:
    while remaining_pids := _list_session_members(session):
        for pid in remaining_pids:
            # A process whose parent is still running is reaped in the next iteration.
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _read_stat(pid: int) -> _Stat | None:
    try:
        head, _, tail = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")
    except FileNotFoundError, ProcessLookupError:
        return None
    fields = tail.split()
    user, system, reaped_user, reaped_system = map(int, fields[11:15])
    return _Stat(head.partition(b"(")[2], int(fields[1]), user + system, reaped_user + reaped_system)


def _wait_for_exit(child: subprocess.Popen[bytes], jvms: JvmUsage | None) -> None:
    """Waits in a thread, since `Popen.wait` with a timeout polls and would add up to 50 ms to the wall time."""
    deadline, waiter = time.monotonic() + _TIMEOUT_SECONDS, threading.Thread(target=child.wait)
    waiter.start()
    while waiter.is_alive():
        if time.monotonic() > deadline:
            raise TimeoutError(f"the measured command is still running after {_TIMEOUT_SECONDS} s")
        waiter.join(_SAMPLE_INTERVAL)
        if jvms and waiter.is_alive():
            jvms.sample(child.pid)


@contextlib.contextmanager
def _become_subreaper() -> Iterator[None]:
    """Reaps orphaned descendants, whose CPU time would otherwise not be counted."""
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0)


def _get_children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _convert_to_megabytes(kibibytes: str) -> float:
    return int(kibibytes) * 1024 / 1e6
