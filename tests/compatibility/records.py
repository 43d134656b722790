"""The fixture file format: JSON Lines, with one stored record on each line."""

import base64
import gzip
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FIXTURE_DIRECTORY = Path(__file__).with_name("fixtures")


@dataclass(frozen=True)
class Record:
    """`value` is a row (column name to text) if `kind` ends in "_row", and otherwise text or bytes."""

    kind: str
    name: str
    value: Any


def format_json(value: Any) -> str:
    """Gives the same text as serde_json."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def parse_json_container(text: str) -> Any:
    """Returns None unless `text` is a JSON object or array."""
    try:
        return json.loads(text) if text.startswith(("{", "[")) else None
    except json.JSONDecodeError:
        return None


def decompress_text(content: bytes) -> str | None:
    """Returns None unless `content` is gzip."""
    return gzip.decompress(content).decode() if content.startswith(b"\x1f\x8b") else None


def write_records(file: Path, records: list[Record]) -> None:
    lines = [format_json([record.kind, record.name, _encode_value(record.value)]) + "\n" for record in records]
    file.write_text("".join(lines), encoding="utf-8")


def read_records(file: Path) -> list[Record]:
    lines = map(json.loads, file.read_text(encoding="utf-8").splitlines())
    return [Record(kind, name, _decode_value(value)) for kind, name, value in lines]


def _encode_value(value: Any) -> Any:
    """JSON text is embedded unescaped, for readability, where `_decode_value` gives the same bytes back."""
    if isinstance(value, dict):
        return {column: _encode_value(text) for column, text in value.items()}
    if isinstance(value, bytes):
        # "$gunzip" is only for the reader.
        return {"$base64": base64.b64encode(value).decode(), "$gunzip": _encode_value(decompress_text(value))}
    if isinstance(value, str) and format_json(parsed := parse_json_container(value)) == value:
        return {"$json": parsed}
    return value


def _decode_value(value: Any) -> Any:
    match value:
        case {"$json": parsed}:
            return format_json(parsed)
        case {"$base64": encoded}:
            return base64.b64decode(encoded)
        case dict():
            return {column: _decode_value(text) for column, text in value.items()}
    return value
