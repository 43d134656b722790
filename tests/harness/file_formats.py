"""Writes and reads data files with pyarrow."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq


def encode_parquet(columns: Mapping[str, Any] | pa.Table, **options: Any) -> bytes:
    file = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), file, **options)
    return bytes(file.getvalue())


def compress(content: str | bytes, codec: str) -> bytes:
    return bytes(pa.compress(content.encode() if isinstance(content, str) else content, codec))


def read_with_pyarrow(name: str, content: bytes, types: Mapping[str, pa.DataType] | None = None) -> pa.Table:
    """Parses `content` in the format that `name` implies. `types` gives the column types for CSV and JSON Lines."""
    if name.endswith(".parquet"):
        return pq.read_table(pa.BufferReader(content))
    codec = {".gz": "gzip", ".zst": "zstd"}.get(Path(name).suffix)
    stream = pa.input_stream(pa.py_buffer(content), compression=codec)
    if ".jsonl" in name:
        schema = pa.schema(types) if types else None
        return pyarrow.json.read_json(stream, parse_options=pyarrow.json.ParseOptions(explicit_schema=schema))
    conversion = pyarrow.csv.ConvertOptions(
        column_types=types,
        null_values=[""],
        strings_can_be_null=True,
        quoted_strings_can_be_null=False,
        true_values=["t", "true"],
        false_values=["f", "false"],
    )
    parsing = pyarrow.csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False)
    return pyarrow.csv.read_csv(stream, parse_options=parsing, convert_options=conversion)
