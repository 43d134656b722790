"""Temporary MariaDB and MySQL servers."""

import getpass
import shutil
from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

import pymysql

from harness.certificates import Certificates
from harness.conda import install_program
from harness.mysql_database import MySqlDatabase, backquote
from harness.ports import HOST, allocate_port
from harness.process import Process
from harness.server import ProcessServer
from harness.tpch import LINEITEM_COLUMNS, generate_lineitem_csv

MYSQL_PACKAGE = "mysql-server=9.6.0"

Settings = Mapping[str, str | int | Path]

# Without `log-bin`, the binlog is off.
BINLOG_SETTINGS: Settings = {"log-bin": "binlog", "binlog-format": "ROW", "server-id": 1, "sync-binlog": 0}


class MySqlServer(ProcessServer):
    """The base class for MariaDB and MySQL. `root` has no password. TLS is available only if `tls` is set."""

    is_mariadb: bool
    _engine_settings: ClassVar[Settings]

    def __init__(self, *, settings: Settings | None = None, tls: Certificates | None = None) -> None:
        server = self._find_program()
        super().__init__()
        self.port = allocate_port()
        self.socket = self.directory / "socket"
        self.admin = MySqlDatabase(port=self.port, database="mysql", is_mariadb=self.is_mariadb)
        self._data_options = ["--no-defaults", f"--datadir={self.directory / 'data'}"]
        merged_settings: Settings = {
            "user": getpass.getuser(),
            "port": self.port,
            "bind-address": HOST,
            "socket": self.socket,
            "tmpdir": self.directory,
            "skip-name-resolve": "on",
            "character-set-server": "utf8mb4",
            "local-infile": "on",
            "max-allowed-packet": "64M",
            "innodb-buffer-pool-size": "256M",
            "innodb-flush-log-at-trx-commit": 2,
            "innodb-doublewrite": "off",
            **self._engine_settings,
            **({} if "log-bin" in (settings or {}) else {"skip-log-bin": "on"}),
            **(_build_tls_settings(tls) if tls else {}),
            **(settings or {}),
        }
        options = [f"--{name}={value}" for name, value in merged_settings.items()]
        self.process = Process([server, *self._data_options, *options], self.directory / "server.log")

    @staticmethod
    @abstractmethod
    def _find_program() -> str | Path: ...

    @abstractmethod
    def _create_data(self) -> None: ...

    def _set_up(self) -> None:
        self._create_data()
        self.start()

    def start(self) -> None:
        self.process.start()
        self.process.wait_for(self._is_ready, f"{type(self).__name__} to accept connections")

    def create_database(self, name: str) -> MySqlDatabase:
        self.admin.execute(f"create database {backquote(name)}")
        return MySqlDatabase(port=self.port, database=name, is_mariadb=self.is_mariadb)

    def _is_ready(self) -> bool:
        try:
            return bool(self.admin.fetch_value("select 1"))
        except pymysql.OperationalError:
            return False


class MariaDb(MySqlServer):
    """MariaDB from Debian's packages."""

    is_mariadb = True
    _engine_settings: ClassVar[Settings] = {"innodb-log-file-size": "96M"}

    @staticmethod
    def _find_program() -> str:
        program = shutil.which("mariadbd") or shutil.which("/usr/sbin/mariadbd")
        if not program:
            raise RuntimeError("MariaDB is not installed; scripts/test installs it")
        return program

    def _create_data(self) -> None:
        options = ["--auth-root-authentication-method=normal", "--skip-test-db", "--skip-name-resolve", "--force"]
        Process(["mariadb-install-db", *self._data_options, *options], self.process.log_file).run_to_success()


class MySql(MySqlServer):
    """MySQL from conda-forge. It initializes several times more slowly than MariaDB, so only slow tests use it."""

    is_mariadb = False
    _engine_settings: ClassVar[Settings] = {"mysqlx": "off", "auto-generate-certs": "off"}

    @staticmethod
    def _find_program() -> Path:
        return install_program(MYSQL_PACKAGE, "mysqld")

    def _create_data(self) -> None:
        # Without name resolution, a client on loopback is not `localhost`.
        script = self.directory / "accounts.sql"
        script.write_text(f"create user root@'{HOST}';\ngrant all on *.* to root@'{HOST}' with grant option;\n")
        options = ["--initialize-insecure", "--auto-generate-certs=off", f"--init-file={script}"]
        Process([self._find_program(), *self._data_options, *options], self.process.log_file).run_to_success(300)


def _build_tls_settings(tls: Certificates) -> Settings:
    return {"ssl-ca": tls.ca, "ssl-cert": tls.server.certificate, "ssl-key": tls.server.key}


def load_lineitem(database: MySqlDatabase, scale: float, table: str = "lineitem", *, primary_key: bool = True) -> int:
    """Creates, fills and analyses `table`, and returns its row count: 3 M at scale 0.5."""
    key = ", primary key (l_orderkey, l_linenumber)" if primary_key else ""
    with database.connect() as connection, connection.cursor() as cursor:
        cursor.execute(f"create table {table} ({LINEITEM_COLUMNS}{key})")
        layout = "fields terminated by ',' optionally enclosed by '\"' ignore 1 lines"
        row_count = cursor.execute(
            f"load data local infile %s into table {table} {layout}", [str(generate_lineitem_csv(scale))]
        )
        cursor.execute(f"analyze table {table}")
    return row_count
