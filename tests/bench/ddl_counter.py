"""Counts the DDL statements that a database runs, even those that roll back or touch only temporary tables."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from harness import Database


@contextmanager
def count_ddl(database: Database) -> Iterator[Callable[[], int]]:
    """Yields a function that returns the count since it was last called."""
    # Cloudberry caches 20 sequence values for each session by default, which would be counted.
    database.execute("""
        create schema ddl_counter;
        create sequence ddl_counter.statements cache 1;
        create function ddl_counter.count() returns event_trigger language plpgsql
            as $$ begin perform nextval('ddl_counter.statements'); end $$;
        create event trigger count_ddl on ddl_command_start execute procedure ddl_counter.count()
    """)
    last = 0

    def count_since_last_call() -> int:
        nonlocal last
        previous, last = last, int(database.fetch_value("select nextval('ddl_counter.statements')"))
        return last - previous - 1

    yield count_since_last_call
    database.execute("drop event trigger count_ddl; drop schema ddl_counter cascade")
