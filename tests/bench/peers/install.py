"""The peers' programs and libraries, installed into the cache on first use."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness.cache import CACHE, get_cached_directory
from harness.maven import DEPENDENCY_PLUGIN

_SPARK = "4.3.0"
# The Kafka connector with those of its dependencies that Spark lacks.
_JARS = [
    f"org.apache.spark:spark-sql-kafka-0-10_2.13:{_SPARK}",
    f"org.apache.spark:spark-token-provider-kafka-0-10_2.13:{_SPARK}",
    "org.apache.kafka:kafka-clients:4.4.0",
    "org.apache.commons:commons-pool2:2.13.1",
]
_COPY_JAR = f"{DEPENDENCY_PLUGIN}:copy"

# pyarrow comes from the test environment.
CONNECTORX = ["connectorx==0.4.6"]
ADBC = ["adbc-driver-postgresql==1.13.0", "adbc-driver-manager==1.13.0"]
DLT = ["dlt==1.34.0", "sqlalchemy==2.1.11", "psycopg2-binary==2.9.13", "numpy==2.6.0"]
ORJSON = ["orjson==3.13.0"]
_SLING = ["sling-linux-amd64==1.4.11"]


def install_packages(requirements: list[str]) -> Path:
    """Installs `requirements`, and returns the directory to add to PYTHONPATH."""
    name = f"{requirements[0].replace('==', '-')}-{sys.implementation.cache_tag}"
    return _install_cached(name, partial(_run_pip_install, requirements))


def install_sling() -> Path:
    (program,) = install_packages(_SLING).glob("sling_linux_amd64/bin/sling*")
    program.chmod(0o755)
    return program


def install_spark() -> Path:
    return _install_cached(f"spark-{_SPARK}", _install_spark) / "pyspark"


def _install_cached(name: str, install: Callable[[Path], None]) -> Path:
    (CACHE / "peers").mkdir(parents=True, exist_ok=True)
    return get_cached_directory(f"peers/{name}", install)


def _install_spark(directory: Path) -> None:
    _run_pip_install([f"pyspark=={_SPARK}"], directory)
    for jar in _JARS:
        copy = [_COPY_JAR, f"-Dartifact={jar}", f"-DoutputDirectory={directory / 'pyspark/jars'}"]
        subprocess.run(["mvn", "--batch-mode", "--quiet", *copy], cwd=directory, stdout=sys.stderr, check=True)


def _run_pip_install(requirements: list[str], directory: Path) -> None:
    install = ["install", "--quiet", "--disable-pip-version-check", f"--target={directory}", *requirements]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
