"""A temporary PostgreSQL server."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import pytest

from harness.cache import lock_cache
from harness.certificates import Certificates
from harness.conda import install_program
from harness.database import Database
from harness.postmaster import DatabaseServer, Postmaster, Settings
from harness.waiting import wait_until

NEWEST_PACKAGE = "postgresql=18.6"
_SYSTEM_CACHE = Path("/var/cache/tailrace")
CAPTURE_SETTINGS: Settings = {"wal_level": "logical", "max_replication_slots": 50, "max_wal_senders": 50}


def find_postgres_home() -> Path:
    """Returns the installation directory of the newest PostgreSQL from Debian's packages."""
    homes = [server.parents[1] for server in Path("/usr/lib/postgresql").glob("*/bin/postgres")]
    if not homes:
        raise RuntimeError("no PostgreSQL server under /usr/lib/postgresql; scripts/test installs one")
    return max(homes, key=lambda home: float(home.name))


def install_newest_postgres() -> Path:
    """Returns the installation directory of PostgreSQL 18, from conda-forge."""
    if os.geteuid() != 0:
        return install_program(NEWEST_PACKAGE, "postgres").parents[1]
    # The server account cannot read root's cache, and a copy would fail, since the binaries contain their prefix.
    home = _SYSTEM_CACHE / NEWEST_PACKAGE.replace("=", "-")
    with lock_cache("conda"):
        if not (home / "complete").exists():
            if not shutil.which("micromamba"):
                pytest.skip(f"micromamba is not installed, and {NEWEST_PACKAGE} comes from conda-forge")
            shutil.rmtree(home, ignore_errors=True)
            command = ["micromamba", "create", "--quiet", "--yes", "--override-channels", "--channel=conda-forge"]
            subprocess.run([*command, f"--prefix={home}", NEWEST_PACKAGE], check=True, timeout=500)
            (home / "complete").touch()
    return home


class Postgres(DatabaseServer):
    """`hba` lines precede the default lines, which trust all loopback connections."""

    def __init__(
        self,
        *,
        settings: Settings | None = None,
        hba: Sequence[str] = (),
        tls: Certificates | None = None,
        fsync: bool = False,
        home: Path | None = None,
    ) -> None:
        self.home = home or find_postgres_home()
        super().__init__()
        self.process = Postmaster(self.home, self.directory / "postgres")
        self.admin = Database(port=self.process.port)
        self._hba = hba
        self._tls = tls
        self._settings: Settings = {
            "unix_socket_directories": "",
            "fsync": "on" if fsync else "off",
            "max_connections": 200,
            "max_prepared_transactions": 10,
            "shared_buffers": "256MB",
            "max_wal_size": "4GB",
            **(settings or {}),
        }

    def _set_up(self) -> None:
        self._create_data()
        self.process.configure(self._settings)
        self.process.prepend_hba_lines(self._hba)
        if self._tls:
            self.process.enable_tls(self._tls)
        self.start()

    def _create_data(self) -> None:
        self.process.initdb()

    def start(self) -> None:
        self.process.start()

    def stop(self) -> None:
        self.process.stop()

    def kill(self) -> None:
        self.process.kill()

    def create_standby(self, settings: Settings | None = None) -> Standby:
        """Returns a streaming replica, to be started by a `with` statement."""
        return Standby(self, {**self._settings, **(settings or {})})


class Standby(Postgres):
    def __init__(self, primary: Postgres, settings: Settings) -> None:
        super().__init__(settings=settings, home=primary.home)
        self._primary = primary

    def _create_data(self) -> None:
        options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        self.process.run_tool("pg_basebackup", "-d", self._primary.url, "-D", self.process.data, *options)

    def wait_for_replay(self) -> None:
        """Waits until this standby has replayed the primary's current WAL position."""
        position = self._primary.admin.fetch_value("select pg_current_wal_lsn()::text")
        replayed = "select pg_last_wal_replay_lsn() >= %s::pg_lsn"
        wait_until(lambda: self.admin.fetch_value(replayed, [position]), "the standby to catch up", 60)
