"""Long-running engines for two chdb releases. Both store their data in the working directory."""

import ctypes
import importlib
import itertools
import os
import re
import sys
import threading
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol


class Engine(Protocol):
    def run(self, database: str, settings: Mapping[str, str], query: str) -> bytes:
        """Returns the output, as TabSeparated unless `query` names a format. Raises RuntimeError on failure."""

    def limit_drop_size(self, max_bytes: int) -> dict[str, str]:
        """Sets `max_table_size_to_drop`. Returns the settings that each query then needs by default."""


def start_engine(packages: Path, replica_address: tuple[str, int]) -> Engine:
    library = next(packages.glob("chdb/_chdb.cpython-*.so"), None)
    return NamedPipeEngine(library, replica_address) if library else ConnectionEngine(packages)


def quote_literal(text: str, quote: str = "'") -> str:
    return quote + text.replace("\\", "\\\\").replace(quote, f"\\{quote}") + quote


def _build_session_statements(database: str, settings: Mapping[str, str]) -> list[str]:
    assignments = ", ".join(f"{name} = {quote_literal(value)}" for name, value in settings.items())
    return [f"USE {quote_literal(database, '`')}", *([f"SET {assignments}"] if settings else [])]


class ConnectionEngine:
    def __init__(self, packages: Path) -> None:
        sys.path.insert(0, str(packages))
        self._connect = importlib.import_module("chdb._chdb").connect
        self._address = f"{Path.cwd()}/data?config-file={Path.cwd()}/config.xml"
        # The engine shuts down when its last connection closes.
        self._keepalive_connection = self._connect(self._address)
        # Idle connections with their session statements, which take longer to run than most queries.
        self._idle: deque[tuple[list[str], Any]] = deque(maxlen=16)
        self._lock = threading.Lock()

    def run(self, database: str, settings: Mapping[str, str], query: str) -> bytes:
        session = _build_session_statements(database, settings)
        with self._lock:
            cached = next((idle for idle in self._idle if idle[0] == session), None)
            if cached:
                self._idle.remove(cached)
        connection = cached[1] if cached else self._connect(self._address)
        for statement in () if cached else session:
            connection.query(statement, "TabSeparated")
        output = bytes(connection.query(query, "TabSeparated").bytes())
        with self._lock:
            self._idle.append((session, connection))
        return output

    def limit_drop_size(self, max_bytes: int) -> dict[str, str]:
        return {"max_table_size_to_drop": str(max_bytes)}


class NamedPipeEngine:
    """Runs clickhouse-local on named pipes, since the Python API of chdb 0.2 restarts the engine for each query.

    clickhouse-local opens its query files one at a time, in order. It reports errors only in its log.
    """

    _MAX_QUERY_FILES = 30_000
    _GLOBAL_CONTEXT = "_ZN2DB7Context23global_context_instanceE"
    _INSERT = re.compile(r"INSERT INTO (\S+) \((.*)\) FROM INFILE ('.*') FORMAT (\w+)", re.DOTALL)
    _ERROR = re.compile(r"(?:^|> executeQuery: )(Code: \d+.*?|Syntax error.*?)(?: \(version |\n\n)", re.M | re.DOTALL)

    def __init__(self, library: Path, replica_address: tuple[str, int]) -> None:
        self._library = ctypes.CDLL(str(library))
        self._lock = threading.Lock()
        self._session: list[str] = []
        self._changed_settings: Mapping[str, str] = {}
        for name in "ab":
            Path(name).unlink(missing_ok=True)
            os.mkfifo(name)
        self._pipes = itertools.cycle("ab")
        os.dup2(os.open("errors.log", os.O_CREAT | os.O_WRONLY | os.O_TRUNC), 2)
        self._errors = Path("errors.log").open(errors="replace")  # noqa: SIM115
        options = ["--multiquery", "--ignore-error", "--logger.console", "--log-level=error", "--queries-file"]
        # Without a pager, the second result would be written to memory that was freed after the first.
        options.insert(0, "--pager=cat > output")
        arguments = [argument.encode() for argument in ["clickhouse", *options, *"ab" * (self._MAX_QUERY_FILES // 2)]]
        threading.Thread(target=self._main, args=[arguments], daemon=True).start()
        self._next_pipe = open(next(self._pipes), "w")  # noqa: SIM115
        self._start_as_a_server(*replica_address)
        self._send(["CREATE DATABASE IF NOT EXISTS default"])

    def run(self, database: str, settings: Mapping[str, str], query: str) -> bytes:
        with self._lock:
            if (session := _build_session_statements(database, settings)) != self._session:
                resets, self._changed_settings, self._session = (
                    [f"SET {name} = DEFAULT" for name in self._changed_settings],
                    {},
                    [],
                )
                self._send([*resets, *session])
                self._changed_settings, self._session = settings, session
            if not (insert := self._INSERT.fullmatch(query)):
                return self._send([query])
            # In this release, FROM INFILE ignores the column list and does not log errors in the rows.
            table, columns, file, data_format = insert.groups()
            described = self._send([f"DESCRIBE (SELECT {columns} FROM {table})"]).decode().splitlines()
            structure = ", ".join(f"c{n} " + line.split("\t")[1] for n, line in enumerate(described))
            rows = f"file({file}, '{data_format}', '{structure}')"
            return self._send([f"INSERT INTO {table} ({columns}) SELECT * FROM {rows}"])

    def limit_drop_size(self, max_bytes: int) -> dict[str, str]:
        """Calls `Context::setMaxTableSizeToDrop`, since clickhouse-local ignores this configuration entry."""
        context = ctypes.c_void_p.in_dll(self._library, self._GLOBAL_CONTEXT)
        self._library._ZN2DB7Context21setMaxTableSizeToDropEm(context, ctypes.c_size_t(max_bytes))
        return {}

    def _main(self, arguments: list[bytes]) -> None:
        self._library._Z24mainEntryClickHouseLocaliPPc(len(arguments), (ctypes.c_char_p * len(arguments))(*arguments))
        os._exit(1)

    def _send(self, statements: list[str]) -> bytes:
        (output := Path("output")).write_bytes(b"")
        self._errors.read()
        with self._next_pipe:
            self._next_pipe.write(";\n".join(statements))
        self._next_pipe = open(next(self._pipes), "w")  # noqa: SIM115
        if error := self._ERROR.search(self._errors.read()):
            raise RuntimeError(error[1] if error[1].startswith("Code") else f"Code: 62. {error[1]}")
        return output.read_bytes()

    def _start_as_a_server(self, host: str, port: int) -> None:
        """Calls two server start-up functions that clickhouse-local omits, by their mangled C++ names.

        The first sets the interserver address, without which replicated tables stay read-only. Nothing listens on it,
        so no part can be fetched. The second attaches system tables such as system.parts.
        """
        library, address = self._library, ctypes.c_void_p
        context = address.in_dll(library, self._GLOBAL_CONTEXT)
        # A short std::string, as ClickHouse's libc++ lays it out: the characters, and the length in the last byte.
        name = host.encode().ljust(23, b"\0") + bytes([len(host)])
        string = "NSt3__112basic_stringIcNS1_11char_traitsIcEENS1_9allocatorIcEEEE"
        library[f"_ZN2DB7Context23setInterserverIOAddressERK{string}t"](context, name, port)

        # `attachSystemTablesServer` fails if any system table is already attached.
        attached = self._send(["SHOW TABLES FROM system"]).decode().split()
        self._send([f"DETACH TABLE system.{table}" for table in attached])
        catalog = library["_ZN2DB15DatabaseCatalog8instanceEv"]
        system = library["_ZNK2DB15DatabaseCatalog17getSystemDatabaseEv"]
        catalog.restype = system.restype = address
        attach = library["_ZN2DB24attachSystemTablesServerENSt3__110shared_ptrIKNS_7ContextEEERNS_9IDatabaseEb"]
        # A shared_ptr is passed as two words: the object pointer and the control block pointer.
        attach(context, None, address(system(address(catalog()))), True)
