"""Temporary databases that are reached through JDBC: H2, Derby, and an Avatica server."""

import hashlib
import http.client
import subprocess
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote_plus

from harness import jdbc_jars
from harness.cache import get_cached_directory
from harness.database import Database
from harness.ports import HOST, allocate_port, is_listening
from harness.process import Process
from harness.server import ProcessServer

_FAST_STARTUP_OPTIONS = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"]


def build_jdbc_connection(database: Database, port: int | None = None) -> dict[str, Any]:
    """Returns connection settings that read the PostgreSQL `database` through its JDBC driver."""
    url = f"jdbc:postgresql://{HOST}:{port or database.port}/{database.database}"
    password = {"password": database.password} if database.password else {}
    return {"url": url, "jars": [str(jdbc_jars.fetch_postgresql_driver())], "user": database.user, **password}


def compile_java_class(name: str, class_path: str = ".", java: str = "java") -> Path:
    """Compiles java/NAME.java, and returns the directory of its class files."""
    source = Path(__file__).with_name("java") / f"{name}.java"
    javac = [
        java,
        *_FAST_STARTUP_OPTIONS,
        "-m",
        "jdk.compiler/com.sun.tools.javac.Main",
        "-proc:none",
        "-cp",
        class_path,
    ]

    def compile_into(classes: Path) -> None:
        subprocess.run([*javac, "-d", str(classes), str(source)], check=True, timeout=120)

    return get_cached_directory(
        f"classes-{name}-{hashlib.sha256(java.encode() + source.read_bytes()).hexdigest()[:12]}", compile_into
    )


class JdbcServer(ProcessServer):
    """A JVM that runs the server, and an HTTP console for `execute` and `fetch_rows`.

    Its time zone has daylight saving time, and differs from that of every worker.
    """

    ZONE = "Europe/Berlin"
    USER = "reader"
    PASSWORD = "s3cret-Pa55"
    _PROBE_QUERY = "values 1"

    def __init__(self, driver: Path, java: str = "java") -> None:
        super().__init__()
        self._java = java
        self.driver = driver
        self.port = allocate_port()
        self._console_port = allocate_port()

    def _launch(self, class_path: Sequence[str | Path], options: Sequence[str], url: str, main: Sequence[str]) -> None:
        java = [
            self._java,
            *_FAST_STARTUP_OPTIONS,
            "-Xmx1g",
            f"-Duser.timezone={self.ZONE}",
            "-Djava.net.preferIPv4Stack=true",
        ]
        java += [f"-Djava.io.tmpdir={self.directory}", *options]
        java += ["-cp", ":".join(map(str, [compile_java_class("SqlConsole", java=self._java), *class_path]))]
        self.process = Process(
            [*java, "SqlConsole", str(self._console_port), url, *main], self.directory / "server.log"
        )

    @abstractmethod
    def build_url(self, port: int) -> str:
        """Returns the JDBC URL with `port` as the server's port."""

    @property
    def url(self) -> str:
        return self.build_url(self.port)

    def build_connection(self, port: int | None = None, **settings: Any) -> dict[str, Any]:
        """Returns an entry for the connections file."""
        credentials = {"user": self.USER, "password": self.PASSWORD}
        return {"url": self.build_url(port or self.port), "jars": [str(self.driver)], **credentials, **settings}

    def fetch_rows(self, *statements: str) -> list[tuple[str | None, ...]]:
        """Runs `statements` in autocommit mode. Returns values as the driver formats them."""
        console = http.client.HTTPConnection(HOST, self._console_port, timeout=300)
        try:
            console.request("POST", "/", "\0".join(statements).encode())
            response = console.getresponse()
            response_body = response.read().decode()
        finally:
            console.close()
        if response.status != 200:
            raise RuntimeError(response_body[:2000])
        lines = (line.split("\t") for line in response_body.splitlines())
        return [tuple(None if text == "!" else unquote_plus(text) for text in line) for line in lines]

    def execute(self, *statements: str) -> None:
        self.fetch_rows(*statements)

    def _set_up(self) -> None:
        self.start()

    def start(self) -> None:
        self.process.start()
        self.process.wait_for(lambda: is_listening(self.port), f"{type(self).__name__} to listen", timeout=300)
        # The first connection creates the database.
        self.execute(self._PROBE_QUERY)


class H2(JdbcServer):
    """H2's TCP server."""

    def __init__(self) -> None:
        super().__init__(jdbc_jars.fetch_h2())
        server = ["org.h2.tools.Server", "-tcp", "-tcpPort", str(self.port), "-baseDir", str(self.directory)]
        self._launch([self.driver / "*"], [f"-Dh2.bindAddress={HOST}"], _build_embedded_h2_url(self), server)

    def build_url(self, port: int) -> str:
        return f"jdbc:h2:tcp://{HOST}:{port}/./shop"


def _build_embedded_h2_url(server: JdbcServer) -> str:
    return f"jdbc:h2:{server.directory}/shop;USER={server.USER};PASSWORD={server.PASSWORD}"


class Derby(JdbcServer):
    """Derby's network server."""

    def __init__(self) -> None:
        jars = jdbc_jars.fetch_derby_server()
        super().__init__(jdbc_jars.fetch_derby_driver())
        options = [f"-Dderby.system.home={self.directory}", "-Dderby.system.durability=test"]
        options += ["-Dderby.connection.requireAuthentication=true", f"-Dderby.user.{self.USER}={self.PASSWORD}"]
        server = ["org.apache.derby.drda.NetworkServerControl", "start", "-h", HOST, "-p", str(self.port)]
        url = f"jdbc:derby:shop;create=true;user={self.USER};password={self.PASSWORD}"
        self._launch([jars / "*"], options, url, [*server, "-noSecurityManager"])

    def build_url(self, port: int) -> str:
        return f"jdbc:derby://{HOST}:{port}/shop"


class Avatica(JdbcServer):
    """Avatica's server, as in Phoenix's query server, backed by H2. `execute` connects directly to H2."""

    def __init__(self) -> None:
        jars = [jdbc_jars.fetch_avatica_server() / "*", jdbc_jars.fetch_h2() / "*"]
        launcher = compile_java_class("LoopbackAvatica", ":".join(map(str, jars[0].parent.iterdir())))
        super().__init__(jdbc_jars.fetch_avatica_driver())
        server = ["LoopbackAvatica", str(self.port), f"jdbc:h2:{self.directory}/shop"]
        self._launch([launcher, *jars], [], _build_embedded_h2_url(self), server)

    def build_url(self, port: int) -> str:
        return f"jdbc:avatica:remote:url=http://{HOST}:{port};serialization=PROTOBUF"
