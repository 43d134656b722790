"""The trigger that waits for a deferred task's run."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from airflow.triggers.base import BaseTrigger, TriggerEvent

from tailrace_airflow.client import Client
from tailrace_airflow.compat import IS_AIRFLOW_2, BaseHook
from tailrace_airflow.errors import TailraceError, UnknownRun
from tailrace_airflow.settings import Settings

T = TypeVar("T")

CANCEL_TIMEOUT_SECONDS = 20


class TailraceTrigger(BaseTrigger):
    """Fires when the run ends, the run is unknown, or the cluster is unreachable.

    :param waiter: the key of the deferred task instance. Airflow stores this argument under this name.
    """

    def __init__(self, tailrace_conn_id: str, run_id: str, waiter: dict[str, Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self.tailrace_conn_id = tailrace_conn_id
        self.run_id = run_id
        self.task_instance_key = waiter

    def serialize(self) -> tuple[str, dict[str, Any]]:
        arguments = {"tailrace_conn_id": self.tailrace_conn_id, "run_id": self.run_id, "waiter": self.task_instance_key}
        return "tailrace_airflow.triggers.TailraceTrigger", arguments

    async def run(self) -> AsyncIterator[TriggerEvent]:
        try:
            async with await self._create_client() as client:
                report = await client.wait_for_run(self.run_id, lambda line: self.log.info("%s", line))
            # Airflow logs and stores the entire event, so it holds only the state, and the task fetches the report.
            event = {"state": report["state"]}
        except UnknownRun:
            event = {"state": "unknown"}
        except TailraceError as error:
            event = {"error": str(error)}
        except asyncio.CancelledError:
            # Without `BaseTrigger.on_kill`, only the task's state distinguishes a kill from a triggerer shutdown.
            if not hasattr(BaseTrigger, "on_kill") and await _run_in_thread(self._get_task_state) != "deferred":
                await self.on_kill()
            raise
        yield TriggerEvent(event)

    async def on_kill(self) -> None:
        self.log.info("cancelling the Tailrace run %s", self.run_id)
        try:
            async with await self._create_client() as client:
                await asyncio.wait_for(client.cancel_run(self.run_id), CANCEL_TIMEOUT_SECONDS)
        except (TailraceError, asyncio.TimeoutError) as error:
            self.log.warning("could not cancel the Tailrace run %s: %r", self.run_id, error)

    async def _create_client(self) -> Client:
        if hasattr(BaseHook, "aget_connection"):
            connection = await BaseHook.aget_connection(self.tailrace_conn_id)
        else:
            connection = await _run_in_thread(lambda: BaseHook.get_connection(self.tailrace_conn_id))
        return Client(await asyncio.to_thread(Settings.from_connection, connection))

    def _get_task_state(self) -> object:
        if IS_AIRFLOW_2:
            from airflow.models.taskinstance import TaskInstance
            from airflow.utils.session import create_session

            with create_session() as session:
                return session.query(TaskInstance.state).filter_by(**self.task_instance_key).scalar()

        from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

        key = self.task_instance_key
        states = RuntimeTaskInstance.get_task_states(
            key["dag_id"], map_index=key["map_index"], task_ids=[key["task_id"]], run_ids=[key["run_id"]]
        )
        return next(iter(states.get(key["run_id"], {}).values()), None)


async def _run_in_thread(call: Callable[[], T]) -> T:
    if IS_AIRFLOW_2:
        return await asyncio.to_thread(call)
    # Airflow 3 calls back into the event loop, which it finds only from asgiref's threads.
    from asgiref.sync import sync_to_async

    result: T = await sync_to_async(call)()
    return result
