"""The stored values that must differ between environments, which a fixture holds as `${name}`."""

import hashlib
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from compatibility.environment import Environment
from compatibility.records import Record, format_json

_DATE = "${date}"
_HORIZON = '"horizon":"${horizon}"'


def insert_placeholders(environment: Environment, records: list[Record]) -> list[Record]:
    replacements = {value: placeholder for placeholder, value in _get_identifiers(environment).items()}
    # Yesterday is the date of restored records, and of a run that crossed midnight.
    replacements |= {_format_date(days_ago): _DATE for days_ago in (0, 1)}

    def convert_text(text: str) -> str:
        return re.sub(r'"horizon":\d+', _HORIZON, _replace_all(text, replacements))

    return [_convert_record(record, convert_text) for record in records]


def resolve_placeholders(environment: Environment, records: list[Record]) -> list[Record]:
    """The source's rows and files and the target's tables must exist already."""
    # The records become yesterday's: older than any new run, and within `keep_history`.
    replacements = _get_identifiers(environment) | {_DATE: _format_date(days_ago=1)}
    if environment.has_resource("postgres_source"):
        horizon = environment.postgres_source.fetch_value("select txid_snapshot_xmax(txid_current_snapshot())")
        replacements[_HORIZON] = f'"horizon":{horizon}'
    return [_convert_record(record, lambda text: _replace_all(text, replacements)) for record in records]


def _get_identifiers(environment: Environment) -> dict[str, str]:
    """Maps each placeholder to its value. A number comes with the text around it, so that no other number matches."""
    identifiers = {}
    if environment.has_resource("postgres_source"):
        source = environment.postgres_source
        identifiers["${system_identifier}"] = source.fetch_value(
            "select system_identifier::text from pg_control_system()"
        )
        identifiers["${postgres_address}"] = source.fetch_value(
            "select inet_server_addr() || ':' || inet_server_port()"
        )
        identifiers["${jdbc_address}"] = f"127.0.0.1:{source.port}"
    if environment.has_resource("mysql_source"):
        identifiers["${mysql_address}"] = environment.mysql_source.fetch_value("select concat(@@hostname, ':', @@port)")
    if environment.has_resource("topic"):
        identifiers["${topic_id}"] = environment.get_topic_id()
    if environment.has_resource("landing"):
        identifiers["${landing}"] = str(environment.landing)
        for file in environment.landing.rglob("*.csv"):
            identifiers[f"${{version of {file.relative_to(environment.landing)}}}"] = _compute_file_version(file)
    if environment.has_resource("warehouse"):
        query = "select relname::text, oid::bigint from pg_class where relnamespace::regnamespace::text = 'raw'"
        for name, oid in environment.warehouse.fetch_rows(query):
            identifiers[f'"relation":"${{oid of {name}}}",'] = f'"relation":{oid},'
    return identifiers


def _compute_file_version(file: Path) -> str:
    """The hash in format 1 of a file's ETag and size. A local file's ETag includes its inode number."""
    status = file.stat()
    etag = f'"{status.st_ino:x}-{status.st_mtime_ns // 1000:x}-{status.st_size:x}"'
    return hashlib.sha256(format_json([etag, status.st_size]).encode()).hexdigest()[:16]


def _format_date(days_ago: int) -> str:
    return (datetime.now(UTC).date() - timedelta(days=days_ago)).isoformat()


def _replace_all(text: str, replacements: dict[str, str]) -> str:
    for old, new in replacements.items():
        text = text.replace(old, new)
    return text


def _convert_record(record: Record, convert_text: Callable[[str], str]) -> Record:
    value = record.value
    if isinstance(value, dict):
        value = {column: text and convert_text(text) for column, text in value.items()}
    elif isinstance(value, str):
        value = convert_text(value)
    return Record(record.kind, record.name, value)
