"""A temporary Greenplum 6 or Apache Cloudberry 2 cluster, made without the management tools, which need SSH."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import psycopg

from harness.account import chown_to_server_user, copy_private_file
from harness.certificates import Certificates
from harness.database import Database
from harness.extension import install_extension
from harness.ports import HOST
from harness.postmaster import DatabaseServer, Postmaster, Settings
from harness.waiting import wait_until

_DEFAULT_HOME = Path("/usr/local/greenplum-db")
_DEFAULT_CLOUDBERRY_HOME = Path("/usr/local/cloudberry-db")
NOT_INSTALLED = f"Greenplum is not installed: set GPHOME, or install it in {_DEFAULT_HOME}"
CLOUDBERRY_NOT_INSTALLED = (
    f"Apache Cloudberry is not installed: set CLOUDBERRY_HOME, or install it in {_DEFAULT_CLOUDBERRY_HOME}"
)


def find_greenplum_home() -> Path | None:
    """Returns None if Greenplum is not installed. GPHOME may also name a Cloudberry installation."""
    return _find_home("GPHOME", _DEFAULT_HOME)


def find_cloudberry_home() -> Path | None:
    """Returns None if Cloudberry is not installed."""
    home = _find_home("CLOUDBERRY_HOME", _DEFAULT_CLOUDBERRY_HOME)
    if home and not is_cloudberry(home):
        raise RuntimeError(f"{home} is not Apache Cloudberry; set CLOUDBERRY_HOME to an installation of it")
    return home


def is_cloudberry(home: Path) -> bool:
    command = [str(home / "bin/postgres"), "--version"]
    return "Cloudberry" in subprocess.check_output(command, env=_build_environment(home), text=True)


def _find_home(variable: str, default: Path) -> Path | None:
    """Raises if `variable` is set to an invalid path, so that a typo cannot cause tests to be skipped."""
    configured = os.environ.get(variable)
    home = Path(configured or default).absolute()
    if (home / "bin/postgres").exists():
        return home
    if configured:
        raise RuntimeError(f"{variable} is {configured}, which has no bin/postgres")
    return None


def _build_environment(home: Path) -> dict[str, str]:
    return {"GPHOME": str(home), "LD_LIBRARY_PATH": str(home / "lib")}


class Greenplum(DatabaseServer):
    """`settings` go to every node; `hba` lines and `tls` to the coordinator. `home` overrides GPHOME.

    Each of `segments` has its own `stop`, `kill`, `start` and `restart`.
    """

    def __init__(
        self,
        *,
        home: Path | None = None,
        settings: Settings | None = None,
        hba: Sequence[str] = (),
        tls: Certificates | None = None,
        fsync: bool = False,
        segment_count: int = 2,
    ) -> None:
        home = home or find_greenplum_home()
        if home is None:
            raise RuntimeError(NOT_INSTALLED)
        self.is_cloudberry = is_cloudberry(home)
        install_extension(home)
        super().__init__()
        env = _build_environment(home)
        coordinator_arguments = ["-c", "gp_role=dispatch"] if self.is_cloudberry else ["-E"]
        segment_arguments = ["-c", "gp_role=execute"] if self.is_cloudberry else []
        self.coordinator = Postmaster(home, self.directory / "coordinator", coordinator_arguments, env)
        self.segments = [
            Postmaster(home, self.directory / f"segment{content}", segment_arguments, env)
            for content in range(segment_count)
        ]
        self.admin = Database(port=self.coordinator.port, is_greenplum=True, is_cloudberry=self.is_cloudberry)
        self._nodes = [self.coordinator, *self.segments]
        self._hba = hba
        self._tls = tls
        self._settings: Settings = {
            "fsync": "on" if fsync else "off",
            "max_prepared_transactions": 150,
            "shared_buffers": "256MB",
            **({"max_wal_size": "4GB"} if self.is_cloudberry else {"checkpoint_segments": 64}),
            **(settings or {}),
        }

    def _set_up(self) -> None:
        self.coordinator.initdb()
        for segment in self.segments:
            chown_to_server_user(shutil.copytree(self.coordinator.data, segment.data))
        for dbid, node in enumerate(self._nodes, start=1):
            # Each session uses several connections on each segment.
            connections = 150 if node is self.coordinator else 450
            node.configure({"gp_contentid": dbid - 2, "max_connections": connections, **self._settings})
            (node.data / "internal.auto.conf").write_text(f"gp_dbid = {dbid}\n")
            chown_to_server_user(node.data / "internal.auto.conf")
        self._register_nodes()
        self.coordinator.prepend_hba_lines(self._hba)
        if self._tls:
            self.coordinator.enable_tls(self._tls)
        self.start()

    def _register_nodes(self) -> None:
        """Populates gp_segment_configuration, which can be changed only in coordinator-only mode."""
        standalone = Postmaster(
            self.coordinator.home, self.coordinator.data, ["-c", "gp_role=utility", "-m"], self.coordinator.env
        )
        standalone.port = self.coordinator.port
        try:
            standalone.start()
            with psycopg.connect(self.url, options=self.admin.utility_mode_options, autocommit=True) as connection:
                for dbid, node in enumerate(self._nodes, start=1):
                    connection.execute(
                        "select gp_add_segment(%s::int2, %s::int2, 'p', 'p', 'n', 'u', %s::int, 'localhost', %s, %s)",
                        [dbid, dbid - 2, node.port, HOST, str(node.data)],
                    )
                # Releases that have this setting can keep the interconnect's UDP ports on loopback as well.
                if connection.execute("select 1 from pg_settings where name = 'gp_interconnect_address_type'").rowcount:
                    for node in self._nodes:
                        node.configure({"gp_interconnect_address_type": "unicast"})
        finally:
            standalone.stop()

    def start(self) -> None:
        """Starts the nodes that are not running."""
        for node in reversed(self._nodes):
            if not node.is_running:
                node.start()
        wait_until(self._are_segments_ready, "Greenplum's segments to be ready", 60, interval=0.2)

    def stop(self) -> None:
        for node in self._nodes:
            node.stop()

    def kill(self) -> None:
        for node in self._nodes:
            node.kill()

    def create_database(self, name: str, options: str = "", *, with_extension: bool = True) -> Database:
        """Also runs `CREATE EXTENSION tailrace` in the new database, unless `with_extension` is false."""
        database = super().create_database(name, options)
        if with_extension:
            database.execute("create extension tailrace")
        return database

    def restart_segment(self, content: int = 0, *, crash: bool = False) -> None:
        if crash:
            self.segments[content].kill()
        else:
            self.segments[content].stop()
        self.start()

    def enable_gpfdists(self, certificates: Certificates) -> None:
        """Gives the segments the client certificate and the CA that they use for gpfdists:// locations."""
        for node in self._nodes:
            directory = node.data / "gpfdists"
            directory.mkdir(exist_ok=True)
            copy_private_file(certificates.client.certificate, directory / "client.crt")
            copy_private_file(certificates.client.key, directory / "client.key")
            copy_private_file(certificates.ca, directory / "root.crt")
            chown_to_server_user(directory)

    def _are_segments_ready(self) -> bool:
        try:
            return self.admin.count_rows("gp_dist_random('gp_id')") == len(self.segments)
        except psycopg.Error:
            return False
