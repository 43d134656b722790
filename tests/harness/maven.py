"""Jars from Maven, resolved into the cache on first use."""

import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from harness.cache import get_cached_directory

_POM = """<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>tailrace</groupId><artifactId>harness</artifactId><version>0</version><packaging>pom</packaging>
  <dependencies>{dependencies}</dependencies>
</project>
"""
_DEPENDENCY = "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version>{more}</dependency>"
_EXCLUDE_ALL = "<exclusions><exclusion><groupId>*</groupId><artifactId>*</artifactId></exclusion></exclusions>"
DEPENDENCY_PLUGIN = "org.apache.maven.plugins:maven-dependency-plugin:3.11.0"
_COPY_GOAL = f"{DEPENDENCY_PLUGIN}:copy-dependencies"


def fetch_maven_jars(name: str, artifacts: Sequence[str], *, exclude_dependencies: bool = False) -> Path:
    """Returns a directory with each GROUP:ARTIFACT:VERSION and, unless `exclude_dependencies`, its dependencies."""

    def resolve(jars: Path) -> None:
        if not shutil.which("mvn"):
            raise RuntimeError("Maven is not installed; scripts/test installs it")
        dependencies = "".join(
            _DEPENDENCY.format(*artifact.split(":"), more=_EXCLUDE_ALL * exclude_dependencies) for artifact in artifacts
        )
        (jars.parent / "pom.xml").write_text(_POM.format(dependencies=dependencies))
        command = ["mvn", "--batch-mode", "--quiet", _COPY_GOAL, "-DincludeScope=runtime", f"-DoutputDirectory={jars}"]
        completed = subprocess.run(command, cwd=jars.parent, capture_output=True, text=True, timeout=500)
        if completed.returncode != 0:
            raise RuntimeError(f"Maven could not fetch {name}:\n{completed.stdout[-2000:]}{completed.stderr[-2000:]}")

    return get_cached_directory(name, resolve)
