"""The disk usage of catalog and ledger tables on each node."""

from collections import Counter
from dataclasses import replace

import psycopg

from bench.locations import DatabaseLocation
from bench.results import format_markdown

Sizes = dict[str, list[dict[str, int]]]

_SCHEMAS = {"pg_catalog": "catalogue", "pg_aoseg": "append-optimised bookkeeping", "tailrace": "ledger"}
_SIZES_QUERY = """
    select relname::text, pg_total_relation_size(c.oid)
    from pg_class c join pg_namespace n on n.oid = relnamespace
    where nspname = %s and relkind in ('r', 'o', 'b', 'M')
"""


def get_relation_sizes(target: DatabaseLocation, schema: str) -> list[dict[str, int]]:
    """Returns each table's size in bytes, including indexes and TOAST: for the coordinator, then for each segment."""
    database = target.database
    ports, options = [database.port], ""
    if database.is_greenplum:
        ports += database.fetch_column("select port from gp_segment_configuration where content >= 0 order by content")
        options = database.utility_mode_options
    sizes: list[dict[str, int]] = []
    for port in ports:
        with psycopg.connect(replace(database, port=port).url, options=options, autocommit=True) as connection:
            sizes.append(dict(connection.execute(_SIZES_QUERY, [schema]).fetchall()))
    return sizes


def get_metadata_sizes(target: DatabaseLocation) -> Sizes:
    return {schema: get_relation_sizes(target, schema) for schema in _SCHEMAS}


def format_size_table(before: Sizes, after: Sizes) -> str:
    rows = [["KiB", "Once the tables exist", "Before the run is stopped", "Tables that grew"]]
    for schema, name in _SCHEMAS.items():
        for nodes, part in (("coordinator", slice(1)), ("segments", slice(1, None))):
            old, new = before[schema][part], after[schema][part]
            growth = sum(map(Counter, new), Counter[str]()) - sum(map(Counter, old), Counter[str]())
            if any(new):
                grown = ", ".join(f"{table} +{size // 1024}" for table, size in growth.most_common(5))
                rows.append([f"{name}, {nodes}", f"{sum_kibibytes(old):,}", f"{sum_kibibytes(new):,}", grown])
    return format_markdown(rows)


def sum_kibibytes(nodes: list[dict[str, int]]) -> int:
    return sum(sum(node.values()) for node in nodes) // 1024
