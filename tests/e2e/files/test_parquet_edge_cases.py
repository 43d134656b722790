"""Parquet with a higher time precision than the target's, and with a corrupt footer."""

import pyarrow as pa
import pytest

from e2e.files.file_source import FileSource
from harness.file_formats import encode_parquet

HOUR_NANOSECONDS = 3600 * 10**9


def test_where_compares_times_with_nanoseconds(file_source: FileSource) -> None:
    times = pa.array([10 * HOUR_NANOSECONDS + 1, 12 * HOUR_NANOSECONDS + 1], pa.time64("ns"))
    file_source.put("a.parquet", encode_parquet({"id": [1, 2], "t": times}))
    file_source.load("a.parquet", where="t < '12:00'", mode="append", trim_times=True)
    assert file_source.fetch_ids() == [1]


@pytest.mark.parametrize("offset", [b"\x07", b"\xfe\x7f"], ids=["negative", "past_the_end"])
def test_an_invalid_offset_in_the_footer_fails(file_source: FileSource, offset: bytes) -> None:
    content = encode_parquet({"id": [1, 2]}, use_dictionary=False)
    footer_start = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    # In Thrift's compact encoding, the first data page's offset of 4.
    footer = content[footer_start:-8].replace(b"\x26\x08", b"\x26" + offset)
    file_source.put("a.parquet", content[:footer_start] + footer + len(footer).to_bytes(4, "little") + b"PAR1")
    file_source.load_expecting_error("a.parquet", "a.parquet", "cannot be read as Parquet", "offset")
