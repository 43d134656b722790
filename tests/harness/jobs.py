"""Builders for job files and connection settings."""

from typing import Any

from harness import Schema, Tailrace

Json = dict[str, Any]


def build_entry(source: Schema, table: str = "orders", **keys: Any) -> Json:
    return {"from": source.qualify_table(table), **keys}


def build_job(source: Schema, table: str = "orders", **keys: Any) -> Json:
    return {"tables": [build_entry(source, table, **keys)]}


def configure_connection(tailrace: Tailrace, connection: str, **settings: Any) -> None:
    current = tailrace.connections[connection]
    tailrace.connections[connection] = {**({"url": current} if isinstance(current, str) else current), **settings}
