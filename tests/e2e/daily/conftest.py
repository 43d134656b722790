from collections.abc import Callable, Iterator

import pytest

from e2e.daily.orders import Orders
from harness import Database, Postgres, Schema, Tailrace


@pytest.fixture
def orders(source: Schema, target: Schema, tailrace: Tailrace) -> Orders:
    return Orders(source, target, tailrace)


@pytest.fixture
def other_database(postgres: Postgres, schema: str) -> Iterator[Database]:
    yield postgres.create_database(schema)
    postgres.admin.execute(f"drop database {schema} with (force)")


@pytest.fixture
def read_ddl_log(target: Schema) -> Iterator[Callable[[], list[str]]]:
    """Returns the DDL that the target has committed since the last call, that of temporary tables included."""
    target.execute("""
        create schema ddl_log;
        create table ddl_log.statements (ran_at timestamptz, statement text);
        create function ddl_log.record() returns event_trigger language plpgsql as $$
            declare ran_at timestamptz := clock_timestamp(); statement text := current_query();
            begin insert into ddl_log.statements values (ran_at, statement); end $$;
        create event trigger record_ddl on ddl_command_start execute procedure ddl_log.record()
    """)

    def read_new_statements() -> list[str]:
        statements = target.fetch_column("select statement from ddl_log.statements order by ran_at")
        target.execute("delete from ddl_log.statements")
        return statements

    yield read_new_statements
    target.execute("drop event trigger record_ddl; drop schema ddl_log cascade")
