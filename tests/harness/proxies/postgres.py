"""A proxy between workers and PostgreSQL that can block a statement or its response until the test releases it.

A fault injected during that time occurs at a known step of the load, regardless of the machine's speed.
"""

import re
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from harness import Database, wait_until
from harness.ports import HOST
from harness.sockets import accept_connections, read_exactly, shutdown_socket, start_daemon_thread

END_OF_COPY = "end of COPY data"


@dataclass(frozen=True)
class StatementMatcher:
    """Matches a statement against `pattern`, and the preceding statement against `previous_pattern`.

    With `holds_response`, the server receives the statement, and the proxy blocks midway through the response.
    """

    pattern: str
    previous_pattern: str = ""
    holds_response: bool = False


@dataclass(frozen=True)
class Statement:
    worker: str
    text: str
    received_at: float


class Breakpoint:
    """Forwards `skip` statements that match `matcher`, then blocks the next or, with `holds_all`, all later ones."""

    def __init__(self, matcher: StatementMatcher, skip: int, holds_all: bool) -> None:
        self.matcher = matcher
        self.held_connections: list[ProxiedConnection] = []
        self._skip = skip
        self._holds_all = holds_all
        self._match_count = 0
        self._released = threading.Event()

    def should_hold(self, previous: str, text: str) -> bool:
        if self._released.is_set() or not (
            re.search(self.matcher.pattern, text) and re.search(self.matcher.previous_pattern, previous)
        ):
            return False
        self._match_count += 1
        return self._match_count > self._skip if self._holds_all else self._match_count == self._skip + 1

    def hold(self, connection: ProxiedConnection) -> None:
        self.held_connections.append(connection)
        self._released.wait()

    def release(self) -> None:
        self._released.set()


class ProxiedConnection:
    """One worker's connection. While a statement is blocked, the server does not see the worker disconnect."""

    def __init__(
        self,
        worker: str,
        client: socket.socket,
        server: socket.socket,
        observe: Callable[[str, str, str], Breakpoint | None],
    ) -> None:
        self.worker = worker
        self._client = client
        self._server = server
        self._observe = observe
        self._response_breakpoint: Breakpoint | None = None

    def relay(self) -> None:
        with self._client, self._server:
            for peer in (self._client, self._server):
                peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            requests = start_daemon_thread(self._relay_requests)
            with suppress(OSError):
                self._relay_responses()
            self.disconnect()
            requests.join()

    def disconnect_worker(self) -> None:
        shutdown_socket(self._client)

    def disconnect(self) -> None:
        shutdown_socket(self._client)
        shutdown_socket(self._server)

    def has_worker_disconnected(self) -> bool:
        if (descriptor := self._client.fileno()) < 0:
            return True
        poll = select.poll()
        poll.register(descriptor, select.POLLRDHUP)
        return bool(poll.poll(0))

    def wait_for_worker_disconnect(self) -> None:
        wait_until(self.has_worker_disconnected, f"{self.worker} to close its connection")

    def _relay_requests(self) -> None:
        with suppress(OSError, EOFError):
            self._server.sendall(self._read_message())
            previous = parsed = ""
            while True:
                kind, message = read_exactly(self._client, 1), self._read_message()
                text = message[4:].decode(errors="replace") if kind in b"QP" else ""
                if kind == b"P":
                    parsed = text.split("\0")[1]
                if statement := {b"Q": text.rstrip("\0"), b"E": parsed, b"c": END_OF_COPY}.get(kind):
                    breakpoint, previous = self._observe(self.worker, previous, statement), statement
                    if breakpoint and breakpoint.matcher.holds_response:
                        self._response_breakpoint = breakpoint
                    elif breakpoint:
                        breakpoint.hold(self)
                self._server.sendall(kind + message)
        shutdown_socket(self._server, socket.SHUT_WR)

    def _relay_responses(self) -> None:
        while data := self._server.recv(1 << 16):
            if breakpoint := self._response_breakpoint:
                self._response_breakpoint, middle = None, len(data) // 2
                self._client.sendall(data[:middle])
                breakpoint.hold(self)
                data = data[middle:]
            self._client.sendall(data)

    def _read_message(self) -> bytes:
        length = read_exactly(self._client, 4)
        return length + read_exactly(self._client, int.from_bytes(length, "big") - 4)


class PostgresProxy:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._statements: list[Statement] = []
        self._breakpoints: list[Breakpoint] = []
        self._listeners: list[socket.socket] = []
        self._lock = threading.Lock()

    def add_listener(self, worker: str) -> str:
        """Returns a URL with a dedicated port for `worker`, so that each statement can be attributed to a worker."""
        listener = socket.create_server((HOST, 0))
        self._listeners.append(listener)
        start_daemon_thread(lambda: accept_connections(listener, lambda client: self._forward(worker, client)))
        return replace(self._database, port=listener.getsockname()[1]).url + "?sslmode=disable"

    def add_breakpoint(self, matcher: StatementMatcher, skip: int = 0, *, holds_all: bool = False) -> Breakpoint:
        self._breakpoints.append(breakpoint := Breakpoint(matcher, skip, holds_all))
        return breakpoint

    def find_statements(self, pattern: str) -> list[Statement]:
        """Returns the statements since the last `reset` that match `pattern`, in order."""
        return [statement for statement in self._statements if re.search(pattern, statement.text)]

    def reset(self) -> None:
        with self._lock:
            for breakpoint in self._breakpoints:
                breakpoint.release()
            self._breakpoints, self._statements = [], []

    def close(self) -> None:
        self.reset()
        for listener in self._listeners:
            shutdown_socket(listener)
            listener.close()

    def _forward(self, worker: str, client: socket.socket) -> None:
        try:
            server = socket.create_connection((HOST, self._database.port))
        except OSError:
            client.close()
        else:
            ProxiedConnection(worker, client, server, self._observe).relay()

    def _observe(self, worker: str, previous: str, text: str) -> Breakpoint | None:
        with self._lock:
            self._statements.append(Statement(worker, text, time.monotonic()))
            return next(
                (breakpoint for breakpoint in self._breakpoints if breakpoint.should_hold(previous, text)), None
            )
