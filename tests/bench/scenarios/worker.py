import shlex
import statistics
import subprocess

from bench.peers.pipes import build_psql_command
from bench.runner import Runner
from bench.sources import create_postgres_source
from harness.tailrace import REPOSITORY


def benchmark_worker(runner: Runner) -> None:
    """The worker alone: lineitem is read, converted and written in memory, on one core."""
    if "run" not in runner.options.contenders or not runner.options.rounds:
        return
    environment, source = runner.environment, create_postgres_source(runner.environment, runner.rows)
    file = environment.directory / "lineitem.copy"
    environment.run_untimed(
        environment.build_script_command(
            [f"{build_psql_command(source.location, f'copy {source.name} to stdout')} > {shlex.quote(str(file))}"]
        )
    )
    columns = [f"{name}={column_type}" for name, column_type in source.table.types.items()]
    command = ["cargo", "run", "--quiet", "--locked", "--release", "--example", "data_path", "--", str(file), *columns]
    rates = [float(subprocess.check_output(command, cwd=REPOSITORY)) / 1e6 for _ in range(runner.options.rounds)]
    file.unlink()
    median = statistics.median(rates)
    print(f"\n{median:.1f} million rows a second ({min(rates):.1f} to {max(rates):.1f})", flush=True)
    runner.check_at_least(3, "worker: million rows a second on one core", median)
