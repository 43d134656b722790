"""Queries on the system catalogs and the ledger of PostgreSQL and Greenplum."""

from harness import Database, Schema


def get_column_types(database: Database, table: str) -> dict[str, str]:
    return dict(
        database.fetch_rows(
            "select attname::text, format_type(atttypid, atttypmod) from pg_attribute"
            " where attrelid = %s::regclass and attnum > 0 and not attisdropped order by attnum",
            [table],
        )
    )


def list_staging_tables(target: Schema) -> list[str]:
    """Returns the staging and external tables in the ledger's schema and in the target's."""
    return target.fetch_column(
        "select relname::text from pg_class c join pg_namespace n on n.oid = relnamespace"
        " where relname ~ '^_tailrace_' and nspname in ('tailrace', current_schema())"
    )


def count_loader_sessions(database: Database) -> int:
    return database.count_rows("pg_stat_activity where datname = current_database() and application_name ~ '^tailrace'")


def count_queued_locks(database: Database, table: str) -> int:
    return int(
        database.fetch_value("select count(*) from pg_locks where relation = %s::regclass and not granted", [table])
    )


def backdate_ledger(target: Schema, interval: str = "1 year") -> None:
    target.execute(f"update tailrace.ledger set recorded_at = recorded_at - interval '{interval}'")
