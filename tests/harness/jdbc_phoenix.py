"""A temporary Phoenix: ZooKeeper, a standalone HBase and the query server, all in one JVM."""

import socket
from typing import Any

from harness import jdbc_jars
from harness.conda import install_program
from harness.jdbc import JdbcServer, compile_java_class
from harness.ports import HOST, allocate_port

_OPENED_PACKAGES = ("java.lang", "java.lang.reflect", "java.nio", "java.util", "java.util.concurrent", "sun.nio.ch")


class Phoenix(JdbcServer):
    """`build_connection` uses the thin driver, and `execute` the thick driver."""

    _PROBE_QUERY = "select 1"

    def __init__(self) -> None:
        jars = [*jdbc_jars.fetch_phoenix_and_hbase().iterdir(), *jdbc_jars.fetch_phoenix_query_server().iterdir()]
        # The Hadoop version in this HBase calls APIs that Java 24 removed.
        java = str(install_program("openjdk=17", "java"))
        launcher = compile_java_class("LoopbackPhoenix", ":".join(map(str, jars)), java)
        super().__init__(jdbc_jars.fetch_phoenix_thin_driver(), java)
        self._zookeeper_port = allocate_port()
        options = [f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in _OPENED_PACKAGES]
        options += [f"-Djdk.net.hosts.file={self.directory}/hosts", "-Dzookeeper.forceSync=no"]
        options += ["-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
        url = f"jdbc:phoenix:localhost:{self._zookeeper_port}"
        self._launch([self.directory, launcher, *jars], options, url, ["LoopbackPhoenix"])

    def build_url(self, port: int) -> str:
        return f"jdbc:phoenix:thin:url=http://{HOST}:{port};serialization=PROTOBUF"

    def build_connection(self, port: int | None = None, **settings: Any) -> dict[str, Any]:
        return {"url": self.build_url(port or self.port), "jars": [str(self.driver)], **settings}

    def _set_up(self) -> None:
        settings = {
            "hbase.tmp.dir": self.directory,
            "hbase.rootdir": f"file://{self.directory}/hbase",
            "hbase.zookeeper.quorum": "localhost",
            "hbase.zookeeper.property.clientPort": self._zookeeper_port,
            "hbase.unsafe.stream.capability.enforce": "false",
            "hbase.wal.provider": "filesystem",
            "hbase.localcluster.assign.random.ports": "false",
            "hbase.master.wait.on.regionservers.mintostart": 1,
            "phoenix.queryserver.http.port": self.port,
        }
        for role in ("master", "regionserver"):
            settings |= {
                f"hbase.{role}.hostname": "localhost",
                f"hbase.{role}.ipc.address": HOST,
                f"hbase.{role}.port": allocate_port(),
                f"hbase.{role}.info.port": -1,
            }
        properties = "".join(f"<property><name>{k}</name><value>{v}</value></property>" for k, v in settings.items())
        (self.directory / "hbase-site.xml").write_text(f"<configuration>{properties}</configuration>")
        # On Java 14 and newer, this ZooKeeper client resolves "localhost" as "localhost/<unresolved>".
        (self.directory / "hosts").write_text(f"{HOST} localhost {socket.gethostname()} localhost/<unresolved>\n")
        self.start()
