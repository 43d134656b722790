"""Base classes for the life cycle of temporary servers."""

import shutil
import tempfile
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Self

from harness.account import chown_to_server_user
from harness.process import Process


class Server(ABC):
    """`with` initializes the server in a temporary directory and starts it. On exit, both are removed."""

    def __init__(self) -> None:
        self.directory = chown_to_server_user(Path(tempfile.mkdtemp(prefix=f"tailrace-{type(self).__name__.lower()}-")))

    @abstractmethod
    def _set_up(self) -> None:
        """Writes the server's files, and starts it for the first time."""

    @abstractmethod
    def start(self) -> None:
        """Starts the server on the same port and data, and waits until it is ready."""

    @abstractmethod
    def stop(self) -> None:
        """Shuts the server down gracefully."""

    @abstractmethod
    def kill(self) -> None:
        """Kills the server's processes, to simulate a crash."""

    def restart(self) -> None:
        self.stop()
        self.start()

    def __enter__(self) -> Self:
        try:
            self._set_up()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        shutil.rmtree(self.directory)


class ProcessServer(Server):
    """A server that is one process."""

    process: Process

    def stop(self) -> None:
        if self.process.is_running:
            self.process.terminate()

    def kill(self) -> None:
        self.process.kill()
