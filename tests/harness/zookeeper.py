"""A temporary single-member ZooKeeper, from Debian's libzookeeper-java."""

import socket

from harness.ports import HOST, allocate_port
from harness.process import Process
from harness.server import ProcessServer

_CLASS_PATH = "/usr/share/java/zookeeper.jar:/usr/share/java/slf4j-simple.jar"
_OPTIONS = ["-Xmx128m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"]
_OPTIONS += ["-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-Dzookeeper.jmx.log4j.disable=true"]


class ZooKeeper(ProcessServer):
    def __init__(self) -> None:
        super().__init__()
        self.port = allocate_port()
        self.clickhouse_config = f"<zookeeper><node><host>{HOST}</host><port>{self.port}</port></node></zookeeper>"
        self._config = self.directory / "zoo.cfg"
        main = "org.apache.zookeeper.server.ZooKeeperServerMain"
        command = ["java", *_OPTIONS, "-cp", _CLASS_PATH, main, str(self._config)]
        self.process = Process(command, self.directory / "zookeeper.log")

    def _set_up(self) -> None:
        settings = {"clientPortAddress": HOST, "clientPort": self.port, "dataDir": self.directory / "data"}
        settings |= {"admin.enableServer": "false", "forceSync": "no", "preAllocSize": 1024}
        self._config.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        self.start()

    def start(self) -> None:
        self.process.start()
        self.process.wait_for(self._is_serving, "ZooKeeper to serve")

    def _is_serving(self) -> bool:
        """ZooKeeper listens on its port before it accepts sessions, so this sends the `srvr` command."""
        try:
            with socket.create_connection((HOST, self.port), timeout=1) as probe, probe.makefile("rb") as response:
                probe.sendall(b"srvr")
                return b"Mode: standalone" in response.read()
        except OSError:
            return False
