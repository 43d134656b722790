"""Builds the `tailrace` server extension, and installs it in a Greenplum or Cloudberry installation."""

import filecmp
import hashlib
import shutil
import subprocess
from pathlib import Path

from harness.cache import get_cached_directory, lock_cache
from harness.process import build_environment
from harness.tailrace import REPOSITORY

_SOURCE_DIRECTORY = REPOSITORY / "extension"
_SOURCE_PATTERNS = ("Makefile", "*.c", "*.h", "*.control", "*.sql")


def install_extension(home: Path) -> None:
    """Installs the checkout's extension in `home`. Writes only the files that differ from the installed ones."""
    try:
        destination_root = get_cached_directory(
            f"extension-{_compute_build_key(home)}", lambda directory: _build_extension(home, directory)
        )
        with lock_cache("extension-install"):
            for file in filter(Path.is_file, destination_root.rglob("*")):
                _install_file(file, "/" / file.relative_to(destination_root))
    except (OSError, subprocess.CalledProcessError) as error:
        make_output = error.output if isinstance(error, subprocess.CalledProcessError) else ""
        raise RuntimeError(
            f"cannot install the tailrace extension in {home}: {error}\n{make_output}"
            f"The tests need make, the compiler that `{home}/bin/pg_config --cc` names, and write access to the"
            " directories that its options --pkglibdir and --sharedir name."
        ) from None


def _list_source_files() -> list[Path]:
    return sorted(file for pattern in _SOURCE_PATTERNS for file in _SOURCE_DIRECTORY.glob(pattern))


def _compute_build_key(home: Path) -> str:
    """Returns a hash that changes with the extension's source files and with the server's binary."""
    server_version = (home, (home / "bin/postgres").stat().st_mtime_ns)
    sources = [(file.name, file.read_bytes()) for file in _list_source_files()]
    return hashlib.sha256(repr((server_version, sources)).encode()).hexdigest()[:16]


def _build_extension(home: Path, destination_root: Path) -> None:
    """Runs `make install` with `destination_root` as DESTDIR, on a copy of the source files next to it."""
    build_directory = destination_root.with_name("build")
    build_directory.mkdir()
    for file in _list_source_files():
        shutil.copy(file, build_directory)
    subprocess.check_output(
        ["make", "-C", build_directory, f"PG_CONFIG={home}/bin/pg_config", f"DESTDIR={destination_root}", "install"],
        env=build_environment(),
        stderr=subprocess.STDOUT,
        text=True,
    )


def _install_file(source: Path, destination: Path) -> None:
    if destination.exists() and filecmp.cmp(source, destination, shallow=False):
        return
    # A running server may have mapped the old library, so the file is replaced by a rename, not overwritten.
    temporary_file = destination.with_name(f".{destination.name}.new")
    shutil.copy(source, temporary_file)
    temporary_file.replace(destination)
