"""Derives a run id that is stable across a task's retries, and changes when the task is cleared."""

import hashlib
import json
import uuid
from typing import Any

# The prefix and the digest together must fit the cluster's run id limit of 250 bytes.
MAX_PREFIX_BYTES = 220
NONCE_STATE_KEY = "tailrace_nonce"


def derive_run_id(context: Any) -> str:
    task_instance = context["ti"]
    map_index = task_instance.map_index
    map_suffix = f"/{map_index}" if map_index is not None and map_index >= 0 else ""
    prefix = f"{task_instance.dag_id}/{task_instance.task_id}{map_suffix}/{task_instance.run_id}"
    # Clearing a task increases its `max_tries`; a retry does not.
    digest = hashlib.sha256(json.dumps([prefix, task_instance.max_tries, _get_nonce(context)]).encode()).hexdigest()
    return f"{prefix.encode()[:MAX_PREFIX_BYTES].decode(errors='ignore')}/{digest[:12]}"


def correct_max_tries(context: Any) -> None:
    """Corrects `max_tries`, which Airflow 2.3 sets one too low when it clears a deferred task.

    The wrong value can reproduce the id of an earlier run, whose tables would be skipped as already loaded.
    """
    from airflow.utils.session import create_session

    task_instance = context["ti"]
    task_instance.max_tries = task_instance.try_number - 1 + context["task"].retries
    with create_session() as session:
        query = session.query(type(task_instance)).filter_by(**get_task_instance_key(task_instance))
        query.update({"max_tries": task_instance.max_tries})


def get_task_instance_key(task_instance: Any) -> dict[str, Any]:
    return {name: getattr(task_instance, name) for name in ("dag_id", "run_id", "task_id", "map_index")}


def _get_nonce(context: Any) -> str:
    """Returns a value that distinguishes a DAG run from a deleted one with the same id, so that its tables reload."""
    if (store := context.get("task_state_store")) is None:
        dag_run = context["dag_run"]
        return str(getattr(dag_run, "id", None) or dag_run.run_after.timestamp())
    if (nonce := store.get(NONCE_STATE_KEY)) is None:
        store.set(NONCE_STATE_KEY, nonce := uuid.uuid4().hex)
    return str(nonce)
