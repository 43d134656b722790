"""Virtual environments with Airflow or dbt, created on demand and cached between test runs."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.cache import CACHE, lock_cache
from harness.interpreters import find_python
from harness.tailrace import REPOSITORY

REQUIREMENTS = Path(__file__).parent / "requirements"
OLD_PYTHONS = {"airflow-2.3.3": "3.10", "dbt-greenplum-1.2": "3.10"}


def create_virtual_environment(name: str) -> Path:
    """Returns a virtual environment with the packages of requirements/NAME.txt, where `name` is e.g. "dbt-1.12"."""
    directory, requirements = CACHE / name, REQUIREMENTS / f"{name}.txt"
    with _check_marker_file(directory / "requirements.txt", requirements.read_text()) as is_outdated:
        if is_outdated:
            python = find_python(OLD_PYTHONS[name]) if name in OLD_PYTHONS else sys.executable
            _run_command(python, "-m", "venv", "--clear", directory)
            _run_pip(directory / "bin/python", "install", "--no-deps", "--requirement", requirements)
    return directory


def create_airflow_environment(version: str) -> Path:
    """Returns an environment with Airflow "newest" or "2.3.3", and a provider wheel built from the working tree."""
    directory, wheel = create_virtual_environment(f"airflow-{version}"), build_provider_wheel()
    with _check_marker_file(directory / "provider.txt", hashlib.sha256(wheel.read_bytes()).hexdigest()) as is_outdated:
        if is_outdated:
            _run_pip(directory / "bin/python", "install", "--no-deps", "--force-reinstall", wheel)
            _run_pip(directory / "bin/python", "check")
    return directory


def build_provider_wheel() -> Path:
    provider, directory = REPOSITORY / "integrations/airflow", CACHE / "provider-wheel"
    sources = [*provider.rglob("*.py"), provider / "pyproject.toml", *REPOSITORY.glob("proto/*.proto")]
    digest = hashlib.sha256(b"".join(file.name.encode() + file.read_bytes() for file in sorted(sources))).hexdigest()
    with _check_marker_file(directory / "sources.txt", digest) as is_outdated:
        if is_outdated:
            shutil.rmtree(directory, ignore_errors=True)
            _run_pip(sys.executable, "wheel", "--no-deps", "--wheel-dir", directory, provider)
    (wheel,) = directory.glob("*.whl")
    return wheel


@contextmanager
def _check_marker_file(marker_file: Path, content: str) -> Iterator[bool]:
    """Yields whether `marker_file` differs from `content`, and writes `content` to it when the block exits."""
    with lock_cache(marker_file.parent.name):
        yield not (marker_file.exists() and marker_file.read_text() == content)
        marker_file.write_text(content)


def _run_pip(python: str | Path, *arguments: str | Path) -> None:
    _run_command(python, "-m", "pip", "--disable-pip-version-check", *arguments)


def _run_command(*command: str | Path) -> None:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    completed = subprocess.run(command, capture_output=True, text=True, cwd=tempfile.gettempdir(), env=environment)
    if completed.returncode != 0:
        raise RuntimeError(
            f"{' '.join(map(str, command))} failed:\n{completed.stdout[-3000:]}\n{completed.stderr[-3000:]}"
        )
