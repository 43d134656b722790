"""A TCP proxy that limits the throughput of each connection."""

import socket
import time
from contextlib import suppress

from harness.proxies.tcp import TcpProxy
from harness.sockets import shutdown_socket

# Each read takes this many seconds' worth of bytes, because the proxy shares the CPU with the measured processes.
_BURST_SECONDS = 0.025


class ThrottlingProxy(TcpProxy):
    """Forwards at most `bytes_per_second` in each direction of each connection."""

    def __init__(self, server_port: int, bytes_per_second: int) -> None:
        self._bytes_per_second = bytes_per_second
        super().__init__(server_port)

    def _copy_stream(self, sender: socket.socket, receiver: socket.socket) -> None:
        buffer = memoryview(bytearray(round(self._bytes_per_second * _BURST_SECONDS)))
        next_read_time = 0.0
        with suppress(OSError):
            while size := sender.recv_into(buffer):
                receiver.sendall(buffer[:size])
                now = time.monotonic()
                # An idle connection accumulates one burst of credit, so that short replies are not delayed.
                next_read_time = max(next_read_time, now - _BURST_SECONDS) + size / self._bytes_per_second
                if next_read_time > now:
                    time.sleep(max(next_read_time - now, _BURST_SECONDS / 2))
        shutdown_socket(receiver, socket.SHUT_WR)
