"""A full disk under a `file://` target is reported and retried, and the published files stay unchanged."""

import contextlib
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from e2e.files.file_sink import FileSink
from harness.assertions import assert_table_failed
from harness.file_store import LocalFileStore

FILLER_FILE_NAME = "filler"


@pytest.fixture
def file_store(tmp_path: Path) -> Iterator[LocalFileStore]:
    """A store on a 1 MiB tmpfs."""
    mount_result = subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path], capture_output=True, text=True, timeout=30
    )
    if mount_result.returncode != 0:
        pytest.skip(f"cannot mount a tmpfs: {mount_result.stderr.strip()}")
    yield LocalFileStore(tmp_path)
    subprocess.run(["umount", "--lazy", tmp_path], check=True, timeout=30)


def fill_disk(directory: Path, free_bytes: int) -> None:
    with (directory / FILLER_FILE_NAME).open("wb", buffering=0) as filler:
        with contextlib.suppress(OSError):
            while True:
                filler.write(bytes(4096))
        filler.truncate(filler.tell() - free_bytes)


@pytest.fixture
def file_sink(file_sink: FileSink) -> FileSink:
    """The target has 10 rows, and the source has about 200 kB of different rows."""
    file_sink.keys["format"] = "csv"
    file_sink.replace_rows(range(10))
    file_sink.load_table()
    file_sink.replace_rows(range(10, 10_000))
    return file_sink


# With 0 bytes free, writing the first journal record fails; with 64 KiB free, writing the data file fails.
@pytest.mark.parametrize("free_bytes", [0, 64 << 10], ids=["journal", "data_file"])
def test_the_load_continues_once_space_is_freed(file_sink: FileSink, root_directory: Path, free_bytes: int) -> None:
    fill_disk(root_directory, free_bytes)
    run = file_sink.tailrace.start_run(file_sink.build_job())
    run.wait_for(lambda: "disk" in run.log, "a retry that names the disk")
    file_sink.assert_rows(list(range(10)))

    file_sink.file_store.delete(FILLER_FILE_NAME)

    assert run.wait_for_result().expect().table["retries"] > 0
    file_sink.assert_rows(list(range(10, 10_000)))


@pytest.mark.slow
def test_the_table_fails_if_no_space_is_freed(file_sink: FileSink, root_directory: Path) -> None:
    fill_disk(root_directory, 64 << 10)
    result = file_sink.run_job()
    assert_table_failed(result, "disk", str(root_directory))
    file_sink.assert_rows(list(range(10)))
