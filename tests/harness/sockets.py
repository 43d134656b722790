"""Thread and socket helpers for the proxies."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial


def start_daemon_thread(function: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread


def accept_connections(listener: socket.socket, handle: Callable[[socket.socket], None]) -> None:
    """Calls `handle` in a new thread for each connection. Returns when `listener` is shut down."""
    with suppress(OSError):
        while True:
            client, _ = listener.accept()
            start_daemon_thread(partial(handle, client))


def read_exactly(connection: socket.socket, size: int) -> bytes:
    """Raises EOFError if the peer closes `connection` before it has sent `size` bytes."""
    data = b""
    while len(data) < size:
        if not (chunk := connection.recv(size - len(data))):
            raise EOFError
        data += chunk
    return data


def shutdown_socket(connection: socket.socket, how: int = socket.SHUT_RDWR) -> None:
    """Ignores the error if `connection` is already closed."""
    with suppress(OSError):
        connection.shutdown(how)
