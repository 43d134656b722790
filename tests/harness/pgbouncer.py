"""A temporary PgBouncer in transaction mode."""

import shutil
from dataclasses import replace

from harness.account import chown_to_server_user
from harness.database import Database
from harness.ports import HOST, allocate_port, is_listening
from harness.postmaster import Settings
from harness.process import Process
from harness.server import ProcessServer


class PgBouncer(ProcessServer):
    """A connection pool for `database`. `url` connects through the pool, with the same role."""

    def __init__(self, database: Database, *, settings: Settings | None = None) -> None:
        super().__init__()
        self.port = allocate_port()
        self.url = replace(database, port=self.port).url
        self._database = database
        self._config = self.directory / "pgbouncer.ini"
        self._users = self.directory / "users.txt"
        self._settings: Settings = {
            "listen_addr": HOST,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "pool_mode": "transaction",
            # Successive transactions then use different backends, which exposes any reliance on session state.
            "server_round_robin": 1,
            "auth_type": "trust",
            "auth_file": str(self._users),
            **(settings or {}),
        }
        # Debian puts it in /usr/sbin, which is not on an ordinary user's PATH.
        program = shutil.which("pgbouncer") or "/usr/sbin/pgbouncer"
        self.process = Process([program, self._config], self.directory / "pgbouncer.log", unprivileged=True)

    def _set_up(self) -> None:
        self._users.write_text(f'"{self._database.user}" "{self._database.password or ""}"\n')
        lines = ["[databases]", f"* = host={HOST} port={self._database.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in self._settings.items()]
        self._config.write_text("\n".join(lines) + "\n")
        chown_to_server_user(self.directory)
        self.start()

    def start(self) -> None:
        self.process.start()
        self.process.wait_for(lambda: is_listening(self.port), "PgBouncer to listen")

    def stop(self) -> None:
        """Kills the process, since in recent versions every graceful shutdown waits for clients to disconnect."""
        self.kill()
