"""The commands that start packaged loaders, each with its telemetry off."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from bench.peers import install
from bench.peers.task import CORES, Task
from harness.jdbc_jars import fetch_postgresql_driver
from harness.ports import HOST, allocate_port
from harness.resource_usage import Command

_TESTS_DIRECTORY = Path(__file__).parents[2]


def build_python_command(
    module: str,
    file: Path,
    *requirements: list[str],
    env: Mapping[str, object] | None = None,
    program: str | Path = sys.executable,
) -> Command:
    """Runs `module` on the task in `file`."""
    path = [*map(install.install_packages, requirements), _TESTS_DIRECTORY]
    return [*_build_env_prefix(file.parent, path, env or {}), program, "-m", module, file]


def build_spark_command(script: str, file: Path) -> Command:
    home = install.install_spark()
    settings = {
        "spark.master": f"local[{CORES}]",
        "spark.driver.memory": "4g",
        "spark.driver.extraJavaOptions": "-XX:+UseParallelGC -Duser.timezone=UTC",
        "spark.driver.extraClassPath": fetch_postgresql_driver() / "*",
        "spark.driver.host": HOST,
        "spark.local.dir": file.parent,
        "spark.log.level": "WARN",
        "spark.ui.enabled": "false",
        # Each cached row is read a few times and soon, so compressing it would only cost.
        "spark.sql.inMemoryColumnarStorage.compressed": "false",
    }
    env = {"SPARK_HOME": home, "SPARK_LOCAL_IP": HOST, "PYSPARK_PYTHON": sys.executable}
    options = [part for name, value in settings.items() for part in ("--conf", f"{name}={value}")]
    # spark-submit becomes the JVM, so that its CPU and memory are the ones measured.
    program = home / "bin/spark-submit"
    return [
        *_build_env_prefix(file.parent, [_TESTS_DIRECTORY], env),
        program,
        *options,
        _TESTS_DIRECTORY / "bench" / script,
        file,
    ]


def build_dlt_command(file: Path) -> Command:
    env = {
        "RUNTIME__DLTHUB_TELEMETRY": "false",
        "DLT_DATA_DIR": file.parent / "dlt",
        # dlt requires a password, although the server does not check it.
        "DESTINATION__POSTGRES__CREDENTIALS__PASSWORD": "none",
        "RESTORE_FROM_DESTINATION": "false",
        # Several files, so that each core has one to convert and to load.
        "DATA_WRITER__FILE_MAX_ITEMS": 100_000,
        "DATA_WRITER__DISABLE_COMPRESSION": "true",
        "LOAD__WORKERS": CORES,
    }
    return build_python_command("bench.peers.dlt_copy", file, install.DLT, install.CONNECTORX, env=env)


def build_sling_command(task: Task, directory: Path) -> Command:
    """Inserts directly into the target table, bypassing Sling's temporary table."""
    env = {
        "SLING_DISABLE_TELEMETRY": "true",
        "SLING_HOME_DIR": directory / "sling",
        "SLING_DIRECT_INSERT": "true",
        "SLING_LOADED_AT_COLUMN": "false",
        "SOURCE": _build_sling_url(task.source.url),
        "TARGET": _build_sling_url(task.target.url),
    }
    source = ["--src-conn", "SOURCE", "--src-stream", task.source.name]
    target = ["--tgt-conn", "TARGET", "--tgt-object", task.target.name, "--mode", "truncate"]
    options = ["--tgt-options", json.dumps({"post_sql": f"analyze {task.target.name}"})]
    return [*_build_env_prefix(directory, [], env), install.install_sling(), "run", *source, *target, *options]


def _build_sling_url(url: str) -> str:
    return f"{url}?sslmode=disable" if url.startswith("postgres") else url


def _build_env_prefix(directory: Path, python_path: Sequence[Path], extra_env: Mapping[str, object]) -> Command:
    # Sling's update check cannot be disabled, so HTTP requests are sent to a proxy address with no listener.
    proxies = {name: _get_closed_proxy_url() for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")}
    proxies |= {"no_proxy": HOST, "NO_PROXY": HOST}
    env = {"PYTHONPATH": os.pathsep.join(map(str, python_path)), "DO_NOT_TRACK": 1, **proxies, **extra_env}
    return ["env", "-C", directory, *(f"{name}={value}" for name, value in env.items())]


@cache
def _get_closed_proxy_url() -> str:
    return f"http://{HOST}:{allocate_port()}"
