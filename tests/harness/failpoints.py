"""Starts `tailrace run` and suspends it at a failpoint."""

from pathlib import Path

from harness import BackgroundCommand, Job, Process, Result, Tailrace

ONE_SLOT = ("--slots", "1")


def build_failpoint_env(*settings: str) -> dict[str, str]:
    return {"TAILRACE_FAILPOINTS": ",".join(settings)}


def build_parallel_read_env(threshold_bytes: int) -> dict[str, str]:
    """Replaces the 64 MiB from which a table is read in parallel. A range is an eighth of `threshold_bytes`."""
    return {"TAILRACE_PARALLEL_READ_BYTES": str(threshold_bytes)}


def wait_for_stop(process: Process) -> None:
    status = Path(f"/proc/{process.pid}/status")
    process.wait_for(lambda: "T (stopped)" in status.read_text(), "a failpoint to stop the process")


def start_paused_run(
    tailrace: Tailrace, job: Job, failpoint: str, *arguments: str, hit_number: int = 1
) -> BackgroundCommand:
    """Starts a `run`, and waits until it stops itself at `failpoint`. Its connections and locks stay open."""
    run = tailrace.start_run(job, *arguments, env=build_failpoint_env(f"{failpoint}=stop@{hit_number}"))
    wait_for_stop(run)
    return run


def start_sleeping_run(tailrace: Tailrace, job: Job, failpoint: str, *arguments: str) -> BackgroundCommand:
    """Starts a `run`, and waits until its load sleeps at `failpoint`. The process still handles signals."""
    run = tailrace.start_run(job, *arguments, env=build_failpoint_env(f"{failpoint}=sleep(300000)"))
    run.wait_for(lambda: f"failpoint {failpoint}" in run.log, f"the failpoint {failpoint}")
    return run


def resume_and_wait(run: BackgroundCommand) -> Result:
    run.resume()
    return run.wait_for_result()
