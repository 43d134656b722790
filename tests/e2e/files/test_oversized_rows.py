"""A header or row that exceeds the size limits is refused with bounded memory use."""

from pathlib import Path

import pytest

from e2e.files.file_source import FileSource
from harness.assertions import assert_table_failed
from harness.file_formats import compress
from harness.resource_usage import run_measured

MIB = 1 << 20
# Less than the 192 MiB of one row, so holding that row fails the test.
PEAK_LIMIT_MB = 150
# Enough rows to fill the sample used for layout detection.
VALID_ROWS = b"id,note\n" + (b"1," + b"." * 1000 + b"\n") * 2000


@pytest.mark.parametrize(
    ("prefix", "pattern", "size_mib", "keys", "limit"),
    [
        pytest.param(b"", b",", 192, {}, "", id="only_commas"),
        pytest.param(b"id,note\n", b",", 192, {}, "16,384", id="commas_under_a_header"),
        pytest.param(VALID_ROWS, b",", 192, {"max_rejects": 1}, "16,384", id="commas_after_the_sample"),
        pytest.param(b"", b"a;", 192, {"header": False}, "16,384", id="headerless"),
        pytest.param(b"", b"abc,", 32, {}, "", id="header_of_many_names"),
        pytest.param(b"id,", b"a", 32, {}, "1 MiB", id="header_of_one_long_name"),
    ],
)
def test_an_oversized_row_is_refused_in_bounded_memory(
    file_source: FileSource, tmp_path: Path, prefix: bytes, pattern: bytes, size_mib: int, keys: dict, limit: str
) -> None:
    # Gzip members concatenate, so 1 MiB is compressed only once.
    member = compress(pattern * (MIB // len(pattern)), "gzip")
    file_source.put("a.csv.gz", compress(prefix, "gzip") + member * size_mib + compress("\n1,x\n", "gzip"))
    tailrace = file_source.tailrace
    command = tailrace.build_command_line(
        "run", tailrace.write_job_file(file_source.build_job("a.csv.gz", **keys)), "--json"
    )

    measurement = run_measured(command, tmp_path)

    assert_table_failed(measurement.result, "a.csv.gz", limit)
    assert len(measurement.result.table["error"]) < 1000
    assert measurement.peak_mb < PEAK_LIMIT_MB


def test_a_row_at_the_value_limit_is_loaded(file_source: FileSource) -> None:
    names = ",".join(f"c{index}" for index in range(16_384))
    file_source.put("a.csv", f"{names}\n{','.join(map(str, range(16_384)))}\n")
    file_source.load("a.csv", select=["c0", "c16383"])
    assert file_source.fetch_rows() == [(0, 16_383)]
