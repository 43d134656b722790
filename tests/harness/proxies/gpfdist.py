"""A proxy between Greenplum's segments and a worker that records each block and can drop a request or response."""

import http.client
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness import allocate_port
from harness.ports import HOST
from harness.sockets import start_daemon_thread


@dataclass(frozen=True)
class Block:
    """The first and the last block of each segment are empty."""

    path: str
    segment: int
    sequence_number: int
    size: int
    is_last: bool


class GpfdistProxy(ThreadingHTTPServer):
    """`should_drop_response` and `should_drop_request` are called only for the first transmission of a block."""

    def __init__(self) -> None:
        super().__init__((HOST, 0), _Handler)
        self.worker_port = allocate_port()
        self.blocks: list[Block] = []
        self.should_drop_response: Callable[[Block], bool] = lambda _: False
        # The proxy acknowledges such a block to the segment without forwarding it to the worker.
        self.should_drop_request: Callable[[Block], bool] = lambda _: False
        start_daemon_thread(lambda: self.serve_forever(poll_interval=0.02))

    @property
    def env(self) -> dict[str, str]:
        return {
            "TAILRACE_GPFDIST_LISTEN": f"{HOST}:{self.worker_port}",
            "TAILRACE_GPFDIST_ADVERTISE": f"{HOST}:{self.server_port}",
        }

    def get_sending_segments(self) -> set[int]:
        return {block.segment for block in self.blocks if block.size}

    def get_repeated_blocks(self) -> set[Block]:
        return {block for block in self.blocks if self.blocks.count(block) > 1}

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: GpfdistProxy

    def do_GET(self) -> None:
        self._send_response(*self._forward(b""))

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        segment, number = (int(self.headers[name]) for name in ("X-GP-SEGMENT-ID", "X-GP-SEQ"))
        block = Block(self.path, segment, number, len(body), "X-GP-DONE" in self.headers)
        is_new = block not in self.server.blocks
        self.server.blocks.append(block)
        if is_new and self.server.should_drop_request(block):
            self._send_response(200, "OK", [], b"")
        elif is_new and self.server.should_drop_response(block):
            self._forward(body)
            self.close_connection = True
        else:
            self._send_response(*self._forward(body))

    def _forward(self, body: bytes) -> tuple[int, str, list[tuple[str, str]], bytes]:
        worker = http.client.HTTPConnection(HOST, self.server.worker_port, timeout=120)
        try:
            headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
            worker.request(self.command, self.path, body or None, headers)
            response = worker.getresponse()
            gpfdist_headers = [
                (name, value) for name, value in response.getheaders() if name.upper().startswith("X-GP")
            ]
            return response.status, response.reason, gpfdist_headers, response.read()
        finally:
            worker.close()

    def _send_response(self, status: int, reason: str, headers: list[tuple[str, str]], body: bytes) -> None:
        self.send_response_only(status, reason)
        for name, value in [*headers, ("Content-Length", str(len(body)))]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
