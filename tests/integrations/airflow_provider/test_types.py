"""The provider's source, against real Airflow's types."""

import subprocess
import sys
from pathlib import Path

import pytest

from harness.tailrace import REPOSITORY
from harness.virtual_environments import create_airflow_environment

pytestmark = pytest.mark.slow


def test_mypy_passes_against_the_newest_airflow(tmp_path: Path) -> None:
    python = create_airflow_environment("newest") / "bin/python"
    options = [f"--python-executable={python}", f"--cache-dir={tmp_path}", "--package=tailrace_airflow"]
    completed = subprocess.run([sys.executable, "-m", "mypy", *options], cwd=REPOSITORY, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stdout + completed.stderr
