"""An HTTP proxy for ClickHouse that can block one request or its response until the test releases it."""

import http.client
import re
import socket
import threading
from contextlib import closing, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from harness import wait_until
from harness.chdb_server.http_server import read_body
from harness.ports import HOST
from harness.sockets import start_daemon_thread

FRAMING_HEADERS = {"content-length", "transfer-encoding", "connection"}


@dataclass
class Breakpoint:
    """Forwards `skip` statements that match `pattern`, and blocks the next.

    With `holds_response`, the server receives the statement and its response is blocked instead. With
    `disconnects_client`, the proxy also closes the client's connection.
    """

    pattern: str
    skip: int
    holds_response: bool
    disconnects_client: bool
    is_hit: bool = False
    holding: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)
    delivered: threading.Event = field(default_factory=threading.Event)

    def wait(self) -> None:
        wait_until(self.holding.is_set, f"a statement that matches {self.pattern}", 60)

    def deliver(self) -> None:
        """Releases the statement, and returns when the server has responded."""
        self.released.set()
        wait_until(self.delivered.is_set, "the server to respond to the released statement", 60)


class ClickHouseProxy(ThreadingHTTPServer):
    def __init__(self, server_port: int) -> None:
        super().__init__((HOST, 0), _Handler)
        self.port = self.server_address[1]
        self.upstream_port = server_port
        self.statements: list[str] = []
        self._breakpoints: list[Breakpoint] = []
        self._lock = threading.Lock()

    def add_breakpoint(
        self, pattern: str, *, skip: int = 0, holds_response: bool = False, disconnects_client: bool = False
    ) -> Breakpoint:
        self._breakpoints.append(breakpoint := Breakpoint(pattern, skip, holds_response, disconnects_client))
        return breakpoint

    def observe(self, statement: str) -> Breakpoint | None:
        with self._lock:
            self.statements.append(statement)
            for breakpoint in self._breakpoints:
                if not breakpoint.is_hit and re.search(breakpoint.pattern, statement, re.DOTALL):
                    breakpoint.is_hit, breakpoint.skip = breakpoint.skip == 0, breakpoint.skip - 1
                    return breakpoint if breakpoint.is_hit else None
        return None

    def __enter__(self) -> ClickHouseProxy:
        start_daemon_thread(lambda: self.serve_forever(poll_interval=0.02))
        return self

    def __exit__(self, *_: object) -> None:
        for breakpoint in self._breakpoints:
            breakpoint.released.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: ClickHouseProxy

    def handle(self) -> None:
        with suppress(OSError, EOFError):
            super().handle()

    def do_POST(self) -> None:
        body = read_body(self)
        (statement,) = parse_qs(urlsplit(self.path).query).get("query") or [body.decode(errors="replace")]
        breakpoint = self.server.observe(statement)
        if breakpoint and not breakpoint.holds_response:
            self._hold(breakpoint)
        headers = {name: value for name, value in self.headers.items() if name.lower() not in FRAMING_HEADERS}
        with closing(http.client.HTTPConnection(HOST, self.server.upstream_port, timeout=120)) as upstream:
            upstream.request("POST", self.path, body, headers)
            response = upstream.getresponse()
            response_body = response.read()
        if breakpoint:
            breakpoint.delivered.set()
        if breakpoint and breakpoint.holds_response:
            self._hold(breakpoint)
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(response_body)

    def _hold(self, breakpoint: Breakpoint) -> None:
        if breakpoint.disconnects_client:
            self.connection.shutdown(socket.SHUT_RDWR)
        breakpoint.holding.set()
        breakpoint.released.wait()
