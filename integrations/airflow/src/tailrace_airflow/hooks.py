"""The Airflow connection type `tailrace`, and a blocking client for its cluster."""

import asyncio
import os
import threading
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, TypeVar

from tailrace_airflow.client import Client, Submission
from tailrace_airflow.compat import BaseHook
from tailrace_airflow.errors import InvalidRequestError, TailraceError
from tailrace_airflow.job import Job
from tailrace_airflow.progress import format_failure
from tailrace_airflow.reports import Report
from tailrace_airflow.settings import Settings

__all__ = ["Submission", "TailraceHook"]

T = TypeVar("T")

DEFAULT_CONNECTION = "tailrace_default"


class TailraceHook(BaseHook):
    """Calls a cluster's leader, and handles failover. Raises the exceptions in `tailrace_airflow.errors`."""

    conn_name_attr = "tailrace_conn_id"
    default_conn_name = DEFAULT_CONNECTION
    conn_type = "tailrace"
    hook_name = "Tailrace"

    def __init__(self, tailrace_conn_id: str = DEFAULT_CONNECTION) -> None:
        super().__init__()
        self.tailrace_conn_id = tailrace_conn_id

    @classmethod
    def get_ui_field_behaviour(cls) -> dict[str, Any]:
        return {
            "hidden_fields": ["login", "schema"],
            "relabeling": {"host": "Coordinators", "password": "Token"},
            "placeholders": {
                "host": "c1.example.com,c2.example.com",
                "port": "7420",
                "extra": '{"tls_ca": "/etc/tailrace/ca.crt"}',
            },
        }

    @cached_property
    def settings(self) -> Settings:
        return Settings.from_connection(self.get_connection(self.tailrace_conn_id))

    def test_connection(self) -> tuple[bool, str]:
        try:
            return True, f"the leader answers; workers: {self._call_blocking(Client.count_workers)}"
        except TailraceError as error:
            return False, str(error)

    def submit(self, submission: Submission) -> None:
        """Starts or resumes the run. Does nothing if the run is in progress."""
        _reject_connection_urls(submission)
        self._call_blocking(lambda client: client.submit_run(submission))

    def wait(self, run_id: str) -> Report:
        """Logs a run's progress until it ends, and returns its report, even if the run failed."""
        return self._call_blocking(lambda client: client.wait_for_run(run_id, self._log_line))

    def run(self, submission: Submission) -> Report:
        """Combines `submit` and `wait`, and resubmits the run if the cluster loses its record."""
        _reject_connection_urls(submission)
        return self._call_blocking(lambda client: client.submit_and_wait(submission, self._log_line))

    def cancel(self, run_id: str, timeout: float | None = None) -> Report:
        """Cancels a run and waits up to `timeout` seconds for it to stop. Published tables are not rolled back."""

        async def cancel_and_wait(client: Client) -> Report:
            await client.cancel_run(run_id)
            return await client.wait_for_run(run_id, lambda _: None)

        return self._call_blocking(cancel_and_wait, timeout)

    def resolve(self, job: str, params: Mapping[str, str], tables: Sequence[str] = ()) -> list[dict[str, Any]]:
        """Returns the job's active entries, as `tailrace resolve` prints them."""
        submission = Submission(f"resolve-{uuid.uuid4().hex}", job, params, tables, action="resolve")
        _reject_connection_urls(submission)
        report = self._call_blocking(lambda client: client.submit_and_wait(submission, lambda _: None))
        if error_message := format_failure(report):
            raise TailraceError(error_message)
        return [table["detail"] for table in report["tables"]]

    def _log_line(self, line: str) -> None:
        self.log.info("%s", line)

    def _call_blocking(self, call: Callable[[Client], Awaitable[T]], timeout: float | None = None) -> T:
        settings = self.settings

        async def call_with_client() -> T:
            async with Client(settings) as client:
                try:
                    return await asyncio.wait_for(call(client), timeout)
                except asyncio.TimeoutError:
                    raise TailraceError(f"the call to the cluster timed out after {timeout} seconds") from None

        future = asyncio.run_coroutine_threadsafe(call_with_client(), _get_event_loop(os.getpid()))
        try:
            return future.result()
        finally:
            future.cancel()


@cache
def _get_event_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """Returns a loop on a background thread, so that a signal handler can cancel a run while the main thread blocks.

    `process_id` is the cache key, because a forked process does not inherit the thread.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="tailrace", daemon=True).start()
    return loop


def _reject_connection_urls(submission: Submission) -> None:
    """Rejects a job with connection URLs locally, so that a password in a URL is never sent to the cluster."""
    if Job(submission.job).has_urls:
        raise InvalidRequestError(
            "a cluster accepts connection names only, not URLs; name the connection in the workers' --connections file"
        )
