"""Runs a documentation page's shell commands, and waits for the DAG runs that they trigger."""

import re
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

from harness.airflow.dag_run import DagRun
from harness.airflow.deployment import TIMEOUT, Airflow
from harness.process import build_environment
from harness.tailrace import REPOSITORY

_STEP = re.compile(r"^```sh\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.MULTILINE | re.DOTALL)


def parse_steps(page: Path) -> Iterator[tuple[str, str | None]]:
    """Yields each command block with its documented output, or with None if the page shows no output."""
    return ((step[1], step[2]) for step in _STEP.finditer(page.read_text()))


class Shell:
    def __init__(self, airflow: Airflow, env: Mapping[str, str]) -> None:
        self._airflow = airflow
        self._env = build_environment(env)
        self._directory = REPOSITORY

    def run_commands(self, commands: str) -> str:
        """Runs `commands` and returns their stdout. The working directory persists between calls."""
        for dag in re.findall(r"airflow dags trigger (\S+)", commands):
            self._wait_for_dag(dag)
        cwd_file = self._airflow.home / "place"
        shell = ["bash", "-euo", "pipefail", "-c", f'{commands}pwd -P > "$0"', str(cwd_file)]
        completed = subprocess.run(
            shell, cwd=self._directory, env=self._env, capture_output=True, text=True, timeout=TIMEOUT
        )
        assert completed.returncode == 0, f"{commands}\n{completed.stdout}\n{completed.stderr}"
        self._directory = Path(cwd_file.read_text().strip())
        self._wait_for_runs()
        return completed.stdout

    def _wait_for_dag(self, dag: str) -> None:
        self._airflow.start()
        dag_query = "select dag_id from dag join serialized_dag using (dag_id)"
        self._airflow.wait_for(lambda: dag in self._airflow.database.fetch_column(dag_query), f"Airflow to list {dag}")

    def _wait_for_runs(self) -> None:
        dag_run_query = "select dag_id from dag_run where state = any(%s)"
        database = self._airflow.database
        self._airflow.wait_for(
            lambda: not database.fetch_column(dag_run_query, [["queued", "running"]]), "the DAG run to end"
        )
        for failed in database.fetch_column(dag_run_query, [["failed"]]):
            raise AssertionError(DagRun(self._airflow, failed).read_log()[-8000:])
