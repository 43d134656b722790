"""A table checksum that is independent of row order, and equal on PostgreSQL and Greenplum 6."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import psycopg
from psycopg import sql

_SETTINGS = """
    set timezone = 'UTC'; set datestyle = 'ISO, YMD'; set intervalstyle = 'postgres';
    set bytea_output = 'hex'; set extra_float_digits = 3
"""

# PostgreSQL 12+ and Greenplum 6 format floats differently, so types that contain floats are hashed in binary form.
_COLUMNS = """
    select a.attname::text,
           case when coalesce(element.typsend, t.typsend)::text
                     ~ '^(float[48]|point|line|lseg|box|path|poly|circle)_?send$'
                then t.typsend::text end
    from pg_attribute a
    join pg_type t on t.oid = a.atttypid
    left join pg_type element on element.oid = t.typelem and t.typcategory = 'A'
    where a.attrelid = %s::regclass and a.attnum > 0 and not a.attisdropped
"""


class Checksum(NamedTuple):
    row_count: int
    digest: int


def compute_checksum(
    connection: psycopg.Connection[Any], table: str, columns: Sequence[str] | None = None, where: str = "true"
) -> Checksum:
    """Hashes columns in name order. Row digests are summed, not XORed, so that duplicate rows do not cancel out."""
    connection.execute(_SETTINGS)
    send_functions: dict[str, str | None] = dict(connection.execute(_COLUMNS, [table]).fetchall())
    quoted = {name: sql.Identifier(name).as_string() for name in columns or send_functions}
    values = ", ".join(f"{send_functions[name] or ''}({quoted[name]})" for name in sorted(quoted))
    digest = f"('x' || left(md5(convert_to(row({values})::text, 'UTF8')), 15))::bit(60)::bigint"
    [(row_count, total)] = connection.execute(f"select count(*), sum({digest}) from {table} where {where}").fetchall()
    return Checksum(row_count, int(total or 0))
