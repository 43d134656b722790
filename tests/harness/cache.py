"""A cache of downloads and build outputs that persists between test runs."""

import fcntl
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tailrace")


@contextmanager
def lock_cache(name: str) -> Iterator[None]:
    """Holds an exclusive inter-process lock on the cache entry `name`."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def get_cached_directory(name: str, populate: Callable[[Path], None]) -> Path:
    """Returns the cache directory `name`. If it is missing, `populate` creates it under a temporary name."""
    directory = CACHE / name
    with lock_cache(name):
        if not directory.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as temporary_directory:
                populate(Path(temporary_directory, "content"))
                Path(temporary_directory, "content").rename(directory)
    return directory
