"""Reduces stored records to a set of `owner: path = value` lines that is equal for two runs of one scenario."""

import json
import re
from collections.abc import Iterator
from typing import Any

from compatibility.records import Record, decompress_text, format_json, parse_json_container

# Only the type of these is compared: they are measurements, server-assigned numbers, or text for people.
_VARIABLE_FIELDS = {
    *("seconds", "stamp", "bottleneck", "expected_rows", "bytes", "parts"),
    *("open", "old_uuid"),
    *("error", "reason", "example"),
}
# A `digest` only saves reading the rows at the position again, and is not kept where `lookback` reads them anyway.
_IGNORED_FIELDS = {"notes", "digest"}
_PROGRESS_FIELD = re.compile(r"/runs/\S*unfinished: \.summary\.(rows|topic)")
# The hashes by which a later binary finds or accepts a record. Any other hexadecimal id is random.
_HASH_FIELDS = {"fingerprint", "load_key", "load", "filter", "key"}
# Keys start with the hash of a target or of a run id; a run's key in a journal also ends with one.
_STABLE_KEY_PREFIX = re.compile(r"(_tailrace/|/parts/)?[0-9a-f]{16}/(runs/[0-9a-f]{16}$)?|")


def list_fields(records: list[Record]) -> set[str]:
    progress_hashes = _find_progress_hashes(records)
    stable_records = [record for record in records if progress_hashes.isdisjoint(record.name.split("/"))]
    fields = {field for record in stable_records for field in _list_record_fields(record)}
    return {field for field in fields if not _PROGRESS_FIELD.match(field)}


def _find_progress_hashes(records: list[Record]) -> set[str]:
    """The table reports of unfinished runs. etcd gets them at intervals, so their content depends on timing."""
    runs = [json.loads(record.value) for record in records if record.kind == "etcd" and "/runs/" in record.name]
    return {part[0] for run in runs if run["summary"]["state"] == "running" for part in run["parts"][1:]}


def _list_record_fields(record: Record) -> Iterator[str]:
    """Leaves out the rows and the definitions of the target tables, which are not a stored format."""
    match record:
        case Record("postgres_ddl", _, statement):
            if table := re.fullmatch(r"CREATE TABLE (tailrace\.[a-z]\w*) \( (.*) \)", statement):
                yield from (f"{table[1]}: column {column}" for column in table[2].split(", "))
            elif statement.startswith("ALTER TABLE ONLY tailrace."):
                yield statement
        case Record("clickhouse_row", "tailrace.`records`", row):
            yield from _flatten_value(_mask_key(row["key"]), "", row["text"])
        case Record("postgres_row" | "clickhouse_row", name, row) if re.match(r"tailrace\.`?[a-z]+(_keys)?`?$", name):
            owner = [row[column] for column in ("target", "chain", "run_id") if column in row]
            yield from _flatten_value(_mask_text(" ".join([name, *owner])), "", row)
        case Record("etcd", name, value):
            content = decompress_text(value) if isinstance(value, bytes) else value
            # A leader's value is its address, and its key is a lease.
            if not name.startswith("/leader/"):
                yield from _flatten_value(_mask_key(name), "", content)
        case Record("target_file", name, str(text)) if re.search(r"/(links|runs|receipts|rejects)/|manifest", name):
            yield from _flatten_value(_mask_key(name), "", text)


def _flatten_value(owner: str, path: str, value: Any) -> Iterator[str]:
    """An array's items all have the path "[]", so that their order does not matter."""
    name = path.replace("[]", "").rpartition(".")[2]
    if name in _IGNORED_FIELDS:
        return
    if isinstance(value, str) and (parsed := parse_json_container(value)) is not None:
        value = parsed
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten_value(owner, f"{path}.{key}", item)
    elif isinstance(value, list) and value:
        for item in value:
            yield from _flatten_value(owner, f"{path}[]", item)
    # A numeric `relation` is derived from a ClickHouse table's random UUID.
    elif name in _VARIABLE_FIELDS or (name == "relation" and isinstance(value, int)):
        yield f"{owner}: {path} is {type(value).__name__}"
    else:
        text = format_json(value)
        yield f"{owner}: {path} = {text if name in _HASH_FIELDS else _mask_text(text)}"


def _mask_key(key: str) -> str:
    prefix = _STABLE_KEY_PREFIX.match(key)
    assert prefix
    return prefix[0] + _mask_text(key[prefix.end() :])


def _mask_text(text: str) -> str:
    """Masks times of day and random ids. The separators and the time zone of a timestamp stay."""
    text = re.sub(r"(\$\{date\}[ T])[\d:.]+", r"\1TIME", text)
    # A file that is renamed into the archive keeps its version, which a copy did not.
    text = re.sub(r"\$\{version of done/[^}]*}", "ID", text)
    text = re.sub(r"\d{8}T\d{6}-[0-9a-f]{8}", "RUN_ID", text)
    # Ids have 5, 6 or 8 bytes. A file's modification time follows "@", and a record's number starts with zeros.
    return re.sub(r"(?<![0-9a-z@])(?!0{8})(?:[0-9a-f]{16}|[0-9a-f]{12}|[0-9a-f]{10})(?![0-9a-z])", "ID", text)
