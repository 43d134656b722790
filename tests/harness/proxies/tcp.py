"""A TCP proxy that counts forwarded bytes and can close its connections after a given number."""

import socket
import threading
from contextlib import suppress

from harness.ports import HOST
from harness.sockets import accept_connections, shutdown_socket, start_daemon_thread


class TcpProxy:
    def __init__(self, server_port: int) -> None:
        self.forwarded_bytes = 0
        self.has_disconnected = False
        self._server_port = server_port
        self._disconnect_offset: int | None = None
        self._sockets: set[socket.socket] = set()
        self._lock = threading.Lock()
        self._listener = socket.create_server((HOST, 0))
        self.port: int = self._listener.getsockname()[1]
        start_daemon_thread(lambda: accept_connections(self._listener, self._relay))

    def disconnect_after(self, byte_count: int) -> None:
        """Closes the open connections once, after `byte_count` more bytes are forwarded in either direction."""
        self._disconnect_offset = self.forwarded_bytes + byte_count

    def close(self) -> None:
        shutdown_socket(self._listener)
        self._listener.close()
        with self._lock:
            self._disconnect_all()

    def _relay(self, client: socket.socket) -> None:
        with suppress(OSError), client, socket.create_connection((HOST, self._server_port)) as server:
            for connection in (client, server):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._lock:
                self._sockets |= {client, server}
            requests = start_daemon_thread(lambda: self._copy_stream(client, server))
            self._copy_stream(server, client)
            shutdown_socket(client)
            requests.join()
            with self._lock:
                self._sockets -= {client, server}

    def _copy_stream(self, sender: socket.socket, receiver: socket.socket) -> None:
        with suppress(OSError):
            while data := sender.recv(1 << 16):
                allowed = self._consume_byte_budget(len(data))
                receiver.sendall(data[:allowed])
                if allowed < len(data):
                    with self._lock:
                        self.has_disconnected = True
                        self._disconnect_all()
                    return
        shutdown_socket(receiver, socket.SHUT_WR)

    def _consume_byte_budget(self, size: int) -> int:
        with self._lock:
            if self._disconnect_offset is not None and self.forwarded_bytes + size > self._disconnect_offset:
                size, self._disconnect_offset = self._disconnect_offset - self.forwarded_bytes, None
            self.forwarded_bytes += size
            return size

    def _disconnect_all(self) -> None:
        for connection in self._sockets:
            shutdown_socket(connection)
