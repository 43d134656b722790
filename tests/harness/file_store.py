"""A common interface to files in a local directory or an object store."""

from abc import ABC, abstractmethod
from pathlib import Path


class FileStore(ABC):
    """File names are relative paths, separated by `/`."""

    @property
    @abstractmethod
    def url(self) -> str:
        """The connection URL for the root of this store."""

    @abstractmethod
    def _put(self, name: str, content: bytes) -> None: ...

    @abstractmethod
    def _list_all_names(self) -> list[str]: ...

    @abstractmethod
    def get(self, name: str) -> bytes: ...

    @abstractmethod
    def delete(self, name: str) -> None: ...

    def put(self, name: str, content: bytes | str) -> None:
        self._put(name, content.encode() if isinstance(content, str) else content)

    def list_names(self, prefix: str = "") -> list[str]:
        """Returns the names that start with `prefix`, recursively and including hidden files."""
        return sorted(name for name in self._list_all_names() if name.startswith(prefix))

    def read_all(self, prefix: str = "") -> dict[str, bytes]:
        return {name: self.get(name) for name in self.list_names(prefix)}


class LocalFileStore(FileStore):
    def __init__(self, path: Path) -> None:
        self.path = path
        path.mkdir(parents=True, exist_ok=True)

    @property
    def url(self) -> str:
        return self.path.as_uri()

    def _put(self, name: str, content: bytes) -> None:
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)

    def _list_all_names(self) -> list[str]:
        return [str(file.relative_to(self.path)) for file in self.path.rglob("*") if file.is_file()]

    def get(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def delete(self, name: str) -> None:
        (self.path / name).unlink()
