"""Debian's ClickHouse 18.16. Tailrace does not support it, but unlike chdb it can send parts to another replica."""

import subprocess
from pathlib import Path

import pytest

from harness.cache import get_cached_directory
from harness.clickhouse_database import PASSWORD, USER, ClickHouseDatabase
from harness.ports import HOST, allocate_port, is_listening
from harness.process import Process
from harness.server import ProcessServer
from harness.zookeeper import ZooKeeper

_CONFIG = """<yandex>
  <logger><console>true</console><level>warning</level></logger>
  <listen_host>{host}</listen_host><http_port>{port}</http_port><tcp_port>{native_port}</tcp_port>
  <interserver_http_host>{host}</interserver_http_host><interserver_http_port>{parts_port}</interserver_http_port>
  {zookeeper}
  <path>{directory}/data/</path><mark_cache_size>5368709120</mark_cache_size>
  <profiles><default/></profiles><quotas><default/></quotas>
  <users><{user}>
    <password>{password}</password><networks><ip>{host}</ip></networks><profile>default</profile><quota>default</quota>
  </{user}></users>
</yandex>
"""


class DebianClickHouse(ProcessServer):
    def __init__(self, zookeeper: ZooKeeper | None = None) -> None:
        root = get_cached_directory("clickhouse-18.16", _unpack)
        super().__init__()
        self.port = allocate_port()
        self.url = ClickHouseDatabase(self.port, "default").url
        self._zookeeper_config = zookeeper.clickhouse_config if zookeeper else ""
        self._config = self.directory / "config.xml"
        libraries = ":".join({str(library.parent) for library in root.rglob("*.so*")})
        command: list[str | Path] = [root / "usr/sbin/clickhouse-server", f"--config-file={self._config}"]
        env = {"LD_LIBRARY_PATH": libraries}
        self.process = Process(command, self.directory / "clickhouse.log", env=env)

    def _set_up(self) -> None:
        settings = {
            "port": self.port,
            "native_port": allocate_port(),
            "parts_port": allocate_port(),
            "zookeeper": self._zookeeper_config,
        }
        (self.directory / "data").mkdir()
        self._config.write_text(
            _CONFIG.format(host=HOST, directory=self.directory, user=USER, password=PASSWORD, **settings)
        )
        self.start()

    def start(self) -> None:
        self.process.start()
        self.process.wait_for(lambda: is_listening(self.port), "ClickHouse to listen")


def _unpack(root: Path) -> None:
    """Extracts the package and its missing dependencies into `root`, since installing it would start a service."""
    simulation = ["apt-get", "install", "-s", "--reinstall", "--no-install-recommends", "clickhouse-server=18.16*"]
    plan = subprocess.run(simulation, capture_output=True, text=True).stdout
    if not (packages := [line.split()[1] for line in plan.splitlines() if line.startswith("Inst ")]):
        pytest.skip("apt does not offer clickhouse-server 18.16, which Debian 12 has")
    subprocess.run(["apt-get", "download", "-qq", *packages], cwd=root.parent, check=True, timeout=500)
    for package in root.parent.glob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, root], check=True)
