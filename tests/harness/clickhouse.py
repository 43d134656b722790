"""A temporary ClickHouse: the official embedded build, chdb, behind an HTTP server."""

import json
import subprocess
import sys
from pathlib import Path

from harness.cache import get_cached_directory
from harness.certificates import Certificates
from harness.chdb_server.engines import quote_literal
from harness.clickhouse_database import PASSWORD, USER, ClickHouseDatabase
from harness.interpreters import find_python
from harness.ports import HOST, allocate_port, is_listening
from harness.process import Process
from harness.server import ProcessServer
from harness.zookeeper import ZooKeeper

NEWEST_VERSION = "26.12"
# This version runs one statement at a time, and is the only one that can write to a replicated table.
OLDEST_VERSION = "22.12"
_PACKAGES = {NEWEST_VERSION: "chdb-core==26.12.0", OLDEST_VERSION: "chdb==0.2.2"}

_CONFIG = """<clickhouse>
  <path>{directory}/data/</path>
  <send_crash_reports><enabled>false</enabled></send_crash_reports>
  <remote_servers><shards>
    <shard><replica><host>{host}</host><port>{port}</port></replica></shard>
  </shards></remote_servers>
  <macros><shard>1</shard><replica>replica-{port}</replica></macros>
  {zookeeper}
</clickhouse>
"""


class ClickHouse(ProcessServer):
    """With `tls`, `https_port` serves HTTPS as well. With `zookeeper`, tables can be replicated."""

    def __init__(
        self,
        version: str = NEWEST_VERSION,
        *,
        tls: Certificates | None = None,
        client_certificates: bool = False,
        zookeeper: ZooKeeper | None = None,
    ) -> None:
        # The oldest version has no wheel for a later Python.
        python = find_python("3.11") if version == OLDEST_VERSION else sys.executable
        packages = _install_package(_PACKAGES[version], python)
        super().__init__()
        self.version = version
        self.port, self.https_port = allocate_port(), allocate_port()
        self.url = ClickHouseDatabase(self.port, "").url
        self._zookeeper_config = zookeeper.clickhouse_config if zookeeper else ""
        https = {"port": self.https_port, "requires_certificate": client_certificates}
        options = {"packages": packages, "host": HOST, "port": self.port, "replica_port": allocate_port()}
        options |= {"login": f"{USER}:{PASSWORD}"}
        options["tls"] = {**https, **vars(tls.server), "ca": tls.ca} if tls else None
        command = [python, "-m", "chdb_server.http_server", json.dumps(options, default=str)]
        # A time zone with an unusual offset exposes timestamps that are parsed as local time.
        env = {"TZ": "Asia/Kathmandu", "PYTHONPATH": str(Path(__file__).parent)}
        self.process = Process(command, self.directory / "clickhouse.log", env=env)

    def _set_up(self) -> None:
        config = _CONFIG.format(directory=self.directory, host=HOST, port=self.port, zookeeper=self._zookeeper_config)
        (self.directory / "config.xml").write_text(config)
        self.start()

    def start(self) -> None:
        self.process.start()
        self.process.wait_for(lambda: is_listening(self.port), "ClickHouse to listen")

    def stop(self) -> None:
        """Kills the process, since the HTTP server has no graceful shutdown."""
        self.kill()

    def create_database(self, name: str, engine: str = "Atomic") -> ClickHouseDatabase:
        database = ClickHouseDatabase(self.port, name)
        database.post(f"CREATE DATABASE {quote_literal(name, '`')} ENGINE = {engine}")
        return database


def _install_package(package: str, python: str) -> Path:
    """Installs `package` into the cache instead of the tests' virtual environment, since it takes about 500 MB."""

    def install(directory: Path) -> None:
        pip = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps"]
        subprocess.run([*pip, "--only-binary=:all:", f"--target={directory}", package], check=True, timeout=500)

    return get_cached_directory(package.replace("==", "-"), install)
