"""Allocates loopback ports that stay reserved while their server is stopped."""

import fcntl
import functools
import os
import random
import socket
import tempfile
from pathlib import Path

HOST = "127.0.0.1"

# Below Linux's ephemeral range, so that no outgoing connection takes the port of a server that is restarting.
_CANDIDATES = iter(random.SystemRandom().sample(range(10_000, 32_000), 22_000))


@functools.cache
def _open_reservation_file() -> int:
    """Opens a file in which a test run locks byte N to reserve port N until it exits."""
    return os.open(Path(tempfile.gettempdir(), f"tailrace-ports-{os.getuid()}.lock"), os.O_CREAT | os.O_RDWR, 0o600)


def allocate_port() -> int:
    """Returns an unused port, and reserves it against concurrent test runs."""
    for port in _CANDIDATES:
        try:
            fcntl.lockf(_open_reservation_file(), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
            with socket.socket() as probe:
                probe.bind((HOST, port))
        except OSError:
            continue
        return port
    raise RuntimeError("no free loopback port is left")


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((HOST, port)) == 0
