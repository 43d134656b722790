"""Programs from conda-forge, installed into the cache on first use."""

import shutil
import subprocess
from pathlib import Path

import pytest

from harness.cache import CACHE, lock_cache


def install_program(package: str, name: str) -> Path:
    """Returns the path of the program `name`. Skips the test if `package` is not cached and micromamba is missing."""
    prefix = CACHE / package.replace("=", "-")
    with lock_cache("conda"):
        if not (prefix / "complete").exists():
            if not shutil.which("micromamba"):
                pytest.skip(f"micromamba is not installed, and {package} comes from conda-forge")
            shutil.rmtree(prefix, ignore_errors=True)
            command = ["micromamba", "create", "--quiet", "--yes", "--override-channels", "--channel=conda-forge"]
            subprocess.run([*command, f"--prefix={prefix}", package], check=True, timeout=500)
            (prefix / "complete").touch()
    return prefix / "bin" / name
