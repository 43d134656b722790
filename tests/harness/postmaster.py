"""One data directory and its `postgres` process: a PostgreSQL server, or a node of Greenplum."""

import signal
from collections.abc import Mapping, Sequence
from pathlib import Path

from psycopg import pq

from harness.account import copy_private_file
from harness.certificates import Certificates
from harness.database import Database, quote
from harness.ports import HOST, allocate_port
from harness.process import Process
from harness.server import Server

Settings = Mapping[str, str | int]


class Postmaster(Process):
    def __init__(self, home: Path, data: Path, arguments: Sequence[str] = (), env: Mapping[str, str] | None = None):
        super().__init__(
            [home / "bin/postgres", "-D", data, *arguments],
            data.with_suffix(".log"),
            env=env,
            unprivileged=True,
            # Unlike SIGKILL, an immediate shutdown also terminates the backends and releases shared memory.
            kill_signal=signal.SIGQUIT,
        )
        self.home = home
        self.data = data
        self.port = allocate_port()

    def run_tool(self, name: str, *arguments: str | Path) -> None:
        Process([self.home / "bin" / name, *arguments], self.log_file, env=self.env, unprivileged=True).run_to_success()

    def initdb(self) -> None:
        self.run_tool(
            "initdb", "-D", self.data, "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C.UTF-8", "-N"
        )

    def configure(self, settings: Settings) -> None:
        """Appends `settings` to postgresql.conf. They take effect at the next start."""
        with (self.data / "postgresql.conf").open("a") as file:
            for name, value in {"port": self.port, "listen_addresses": HOST, **settings}.items():
                escaped = str(value).replace("'", "''")
                file.write(f"{name} = '{escaped}'\n")

    def prepend_hba_lines(self, lines: Sequence[str]) -> None:
        hba = self.data / "pg_hba.conf"
        hba.write_text("\n".join([*lines, hba.read_text()]))

    def enable_tls(self, certificates: Certificates) -> None:
        copy_private_file(certificates.server.certificate, self.data / "server.crt")
        copy_private_file(certificates.server.key, self.data / "server.key")
        copy_private_file(certificates.ca, self.data / "root.crt")
        self.configure({"ssl": "on", "ssl_ca_file": "root.crt"})

    def start(self) -> None:
        super().start()
        address = f"host={HOST} port={self.port} user=postgres connect_timeout=5".encode()
        self.wait_for(lambda: pq.PGconn.ping(address) == pq.Ping.OK, f"{self.data.name} to accept connections")

    def stop(self) -> None:
        """Performs a fast shutdown."""
        if self.is_running:
            self.terminate(stop_signal=signal.SIGINT)

    def restart(self) -> None:
        self.stop()
        self.start()


class DatabaseServer(Server):
    """The base class for PostgreSQL and Greenplum. Authentication is `trust` unless an `hba` line overrides it."""

    admin: Database

    @property
    def port(self) -> int:
        return self.admin.port

    @property
    def url(self) -> str:
        """The superuser's connection URL."""
        return self.admin.url

    def get_database(self, name: str) -> Database:
        return Database(
            port=self.port, database=name, is_greenplum=self.admin.is_greenplum, is_cloudberry=self.admin.is_cloudberry
        )

    def create_database(self, name: str, options: str = "") -> Database:
        self.admin.execute(f"create database {quote(name)} template template0 {options}")
        return self.get_database(name)
