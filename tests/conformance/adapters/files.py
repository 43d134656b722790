"""Parquet, CSV and JSON Lines on a disk and in S3, each as a source and as a sink."""

import json
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from conformance import arrow
from conformance.protocols import RECORD_FAILPOINTS, Columns, Keys, LogicalType, Row
from harness.file_formats import encode_parquet, read_with_pyarrow
from harness.file_store import FileStore, LocalFileStore
from harness.s3 import S3FileStore


def _format_text(value: object) -> str:
    if isinstance(value, bytes):
        return f"\\x{value.hex()}"
    if isinstance(value, datetime):
        return value.isoformat()
    return f"{value:f}" if isinstance(value, Decimal) else str(value)


def _round_real(value: object, logical_type: LogicalType) -> object:
    """Rounds a `real` to its shortest float32 representation. Python would print it with double precision."""
    is_real = logical_type is LogicalType.REAL and value is not None
    return float(pa.scalar(value, pa.float32()).cast(pa.string()).as_py()) if is_real else value


def _format_csv_field(value: object) -> str:
    if isinstance(value, str):
        return '"' + value.replace('"', '""') + '"'
    return "" if value is None else _format_text(value)


def _format_json_field(name: str, value: object) -> str:
    return f'"{name}": {_format_text(value) if isinstance(value, Decimal) else json.dumps(value, default=_format_text)}'


@dataclass(frozen=True)
class Files:
    """Each source table is one file, which is rewritten on every change."""

    file_store: FileStore
    format: str
    _tables: dict[str, dict[int, Row]] = field(default_factory=dict)

    logical_types = frozenset(LogicalType)
    has_cursors = False
    modes = ("replace", "append")
    failpoints = RECORD_FAILPOINTS

    @property
    def port(self) -> int | None:
        return self.file_store.server.port if isinstance(self.file_store, S3FileStore) else None

    def build_connection(self, port: int | None) -> Keys:
        return {
            "url": self.file_store.build_url(port=port)
            if isinstance(self.file_store, S3FileStore)
            else self.file_store.url
        }

    def create(self, table: str, columns: Columns) -> None:
        self._tables[table] = {}

    def insert(self, table: str, columns: Columns, rows: Sequence[Row]) -> None:
        self._tables[table] |= {row[0]: row for row in rows}
        self.file_store.put(f"{table}.{self.format}", self._encode(columns, list(self._tables[table].values())))

    def update(self, table: str, columns: Columns, rows: Sequence[Row]) -> None:
        self.insert(table, columns, rows)

    def build_read_options(self, table: str, columns: Columns) -> Keys:
        column_keys = (
            {}
            if self.format == "parquet"
            else {"columns": {name: logical_type.value for name, logical_type in columns.items()}}
        )
        return {"from": f"{table}.{self.format}", **column_keys}

    def build_write_options(self, table: str) -> Keys:
        return {"into": f"export/{table}", "format": self.format}

    def fetch_rows(self, table: str, columns: Columns) -> list[Row]:
        """Returns the rows of all files under the table's prefix, and asserts that the manifest lists exactly those
        files.
        """
        files = self.file_store.read_all(f"export/{table}/")
        manifest = json.loads(files.pop(f"export/{table}/_manifest.json", b'{"files": []}'))
        assert list(files) == sorted(f"export/{table}/{file['path']}" for file in manifest["files"])
        types = {
            name: pa.string() if logical_type in arrow.PARSERS else arrow.TYPES[logical_type]
            for name, logical_type in columns.items()
        }
        tables = (read_with_pyarrow(name, content, types) for name, content in files.items())
        return [row for table in tables for row in arrow.extract_rows(table, columns)]

    def _encode(self, columns: Columns, rows: Sequence[Row]) -> bytes | str:
        if self.format != "parquet":
            rows = [tuple(map(_round_real, row, columns.values(), strict=True)) for row in rows]
        if self.format == "csv":
            return "".join(",".join(map(_format_csv_field, row)) + "\n" for row in [tuple(columns), *rows])
        if self.format == "jsonl":
            return "".join("{" + ", ".join(map(_format_json_field, columns, row, strict=True)) + "}\n" for row in rows)
        return encode_parquet(arrow.build_arrow_table(columns, rows), row_group_size=50)


def make_local_adapter(file_format: str) -> Callable[[pytest.FixtureRequest], Iterator[Files]]:
    def open_files(request: pytest.FixtureRequest) -> Iterator[Files]:
        yield Files(LocalFileStore(request.getfixturevalue("tmp_path_factory").mktemp("files")), file_format)

    return open_files


def make_s3_adapter(file_format: str) -> Callable[[pytest.FixtureRequest], Iterator[Files]]:
    def open_files(request: pytest.FixtureRequest) -> Iterator[Files]:
        yield Files(request.getfixturevalue("s3").get_file_store(f"conformance_{uuid.uuid4().hex[:10]}"), file_format)

    return open_files
