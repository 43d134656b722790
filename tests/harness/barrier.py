"""A SQL function that blocks a load at a known statement."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from harness import Schema, wait_until


@dataclass(frozen=True)
class Barrier:
    database: Schema

    @property
    def sql_expression(self) -> str:
        """An SQL expression that blocks while the barrier is held, and then returns true."""
        return f"{self.database.schema}.pass_gate()"

    def wait_for_arrival(self) -> None:
        arrival_locks = "pg_locks where locktype = 'advisory' and objid = 7002"
        wait_until(lambda: self.database.count_rows(arrival_locks), "the load to reach the barrier", 60)


@contextmanager
def hold_barrier(database: Schema) -> Iterator[Barrier]:
    """Blocks every statement that evaluates `Barrier.sql_expression` until the `with` block exits."""
    # The function polls, since the loader retries a statement after a lock timeout.
    database.execute("""
        create or replace function pass_gate() returns boolean language plpgsql as $$
        begin
            perform pg_advisory_xact_lock_shared(7002);
            while not pg_try_advisory_xact_lock_shared(7001) loop
                perform pg_sleep(0.02);
            end loop;
            return true;
        end $$
    """)
    with database.connect() as lock_holder:
        lock_holder.execute("select pg_advisory_lock(7001)")
        yield Barrier(database)
