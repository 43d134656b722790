"""Finds older Python interpreters, for old releases of Airflow, dbt and chdb."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest


def find_python(version: str) -> str:
    """Returns the interpreter's path. Skips the test if `version` is not installed."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv", "versions")
    for candidate in (*pyenv.glob(f"{version}.*/bin/python"), shutil.which(f"python{version}")):
        # A pyenv shim is on the path even when its version is not selected.
        if (
            candidate
            and subprocess.run([candidate, "-c", "import ensurepip, pip"], capture_output=True).returncode == 0
        ):
            return str(candidate)
    pytest.skip(f"Python {version} is not on the path or in pyenv")
