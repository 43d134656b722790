"""A background thread that runs a function periodically on a database, and reconnects after server restarts."""

import threading
from collections.abc import Callable
from contextlib import suppress

import psycopg

from harness import Schema
from harness.queries import Row


def create_periodic_thread(
    database: Schema, step: Callable[[psycopg.Connection[Row]], None], interval: float, until: threading.Event
) -> threading.Thread:
    def run_steps() -> None:
        while not until.wait(interval):
            # Greenplum reports a lost segment as an internal error.
            with suppress(psycopg.OperationalError, psycopg.InternalError), database.connect() as connection:
                while not until.wait(interval):
                    step(connection)

    return threading.Thread(target=run_steps, daemon=True)
