"""Creates and builds a dbt project."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import Database
from harness.ports import HOST
from harness.process import build_environment
from harness.virtual_environments import create_virtual_environment

NO_TELEMETRY = {"DO_NOT_TRACK": "1", "DBT_SEND_ANONYMOUS_USAGE_STATS": "false"}
SCHEMA = "core"


def install_dbt(target: Database) -> Path:
    """Returns the dbt executable for `target`: dbt-greenplum 1.2 for Greenplum, or the newest dbt for PostgreSQL."""
    return create_virtual_environment("dbt-greenplum-1.2" if target.is_greenplum else "dbt-1.12") / "bin/dbt"


def write_profile(directory: Path, target: Database) -> dict[str, str]:
    """Writes the profile "warehouse", and returns the environment variables for dbt."""
    output = {
        "type": "greenplum" if target.is_greenplum else "postgres",
        "host": HOST,
        "port": target.port,
        "user": target.user,
        "password": target.password or "",
        "dbname": target.database,
        "schema": SCHEMA,
        "threads": 2,
    }
    (directory / "profiles.yml").write_text(json.dumps({"warehouse": {"target": "dwh", "outputs": {"dwh": output}}}))
    return {"DBT_PROFILES_DIR": str(directory), "DBT_USE_COLORS": "false", **NO_TELEMETRY}


@dataclass(frozen=True)
class DbtResult:
    code: int
    log: str
    # Both are keyed by the name of the model or test.
    statuses: dict[str, str]
    failures: dict[str, int | None]


class DbtProject:
    def __init__(self, directory: Path, target: Database) -> None:
        self.directory = directory
        self._dbt = install_dbt(target)
        self._env = build_environment(write_profile(directory, target))
        (directory / "dbt_project.yml").write_text(
            "{name: warehouse, version: '1.0', config-version: 2, profile: warehouse}"
        )

    def run_dbt(self, *arguments: str) -> DbtResult:
        report = self.directory / "target/run_results.json"
        report.unlink(missing_ok=True)
        completed = subprocess.run(
            [self._dbt, *arguments], cwd=self.directory, env=self._env, capture_output=True, text=True
        )
        log = completed.stdout + completed.stderr
        assert report.exists(), log
        results = {result["unique_id"].split(".")[2]: result for result in json.loads(report.read_text())["results"]}
        statuses, failures = (
            {name: node_result[key] for name, node_result in results.items()} for key in ("status", "failures")
        )
        return DbtResult(completed.returncode, log, statuses, failures)

    def start_dbt(self, *arguments: str) -> subprocess.Popen[str]:
        """Starts dbt without writing a report or manifest, so that several can run concurrently."""
        command: list[str | Path] = [self._dbt, "--no-write-json", *arguments]
        return subprocess.Popen(
            command, cwd=self.directory, env=self._env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    def read_manifest(self, section: str) -> dict[str, Any]:
        """Returns the manifest's `section`, "nodes" or "sources", keyed by name."""
        nodes = json.loads((self.directory / "target/manifest.json").read_text())[section]
        return {node["name"]: node for node in nodes.values()}
