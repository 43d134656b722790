"""The SHA-256 hashes that pin a release's fixtures, in the format of `sha256sum`."""

import hashlib
from pathlib import Path

CHECKSUM_FILE = "SHA256SUMS"


def compute_checksums(release_directory: Path) -> list[str]:
    files = sorted(file for file in release_directory.rglob("*") if file.is_file() and file.name != CHECKSUM_FILE)
    return [f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.relative_to(release_directory)}" for file in files]


def write_checksums(release_directory: Path) -> None:
    (release_directory / CHECKSUM_FILE).write_text(
        "".join(f"{line}\n" for line in compute_checksums(release_directory))
    )
