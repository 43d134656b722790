"""A statement waits for a slot in its role's resource queue, and the report names the queue."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Event
from typing import Any

import pytest

from e2e.production.roles import create_role
from harness import Database, Schema, Tailrace, wait_until
from harness.assertions import assert_contains, assert_copied, assert_table_failed
from harness.barrier import hold_barrier
from harness.catalog import count_queued_locks
from harness.failpoints import resume_and_wait, start_paused_run
from harness.jobs import Json, build_job
from harness.orders import ORDERS_COLUMNS, create_orders

# Longer than the 2 seconds for which a request for a table's lock waits.
QUERY_SECONDS = 3


@dataclass(frozen=True)
class ResourceQueue:
    """Has one slot, which the roles `loader` and `analyst` share."""

    name: str
    admin: Schema
    loader: Database
    analyst: Database

    def run_long_query(self) -> None:
        self.analyst.execute(f"select pg_sleep({QUERY_SECONDS})")

    @contextmanager
    def hold_slot(self) -> Iterator[None]:
        with self.analyst.connect(autocommit=False) as connection:
            connection.execute("declare report cursor for select * from gp_dist_random('gp_id')")
            yield

    def wait_for_waiter(self) -> None:
        query = "select rsqwaiters from pg_resqueue_status where rsqname = %s"
        wait_until(lambda: self.admin.fetch_value(query, [self.name]), f"a statement to wait in {self.name}")

    def assert_named_in_notes(self, report: Any) -> None:
        assert_contains("\n".join(report["notes"]), "resource queue", self.name)


def create_queue(database: Schema) -> ResourceQueue:
    name = f"{database.schema}_queue"
    loader = create_role(database, "loader")
    analyst = create_role(database, "analyst")
    database.execute(f"create resource queue {name} with (active_statements = 1)")
    for role in (loader, analyst):
        database.execute(f"alter role {role.user} resource queue {name}")
    return ResourceQueue(name, database, loader, analyst)


@pytest.fixture
def queue(tailrace: Tailrace, source: Schema, greenplum_target: Schema) -> ResourceQueue:
    """The target's queue. The source has `orders`."""
    create_orders(source)
    created = create_queue(greenplum_target)
    tailrace.connections["dwh"] = created.loader.url
    return created


@pytest.mark.parametrize(
    "keys",
    [{}, pytest.param({"load_path": "segments", "split_rows": 500, "mode": "merge"}, marks=pytest.mark.slow)],
    ids=["direct", "staged"],
)
def test_a_queue_wait_after_the_transfer_does_not_retry_the_load(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema, queue: ResourceQueue, keys: Json
) -> None:
    with ThreadPoolExecutor(1) as pool:
        with hold_barrier(greenplum_target) as barrier:
            run = tailrace.start_run(build_job(source, after=f"select {barrier.sql_expression}", **keys))
            barrier.wait_for_arrival()
            # The hook has the slot, so this query runs before the load's next statement.
            query = pool.submit(queue.run_long_query)
            queue.wait_for_waiter()
        report = run.wait_for_result().expect().table
        query.result()

    assert report["retries"] == 0
    assert "waiting for a lock" not in run.log
    queue.assert_named_in_notes(report)
    assert_copied(source, greenplum_target)


@pytest.mark.slow
def test_the_probe_of_the_segments_does_not_time_out_in_the_queue(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema, queue: ResourceQueue
) -> None:
    """A staged load probes the segments after its staging table is committed, with a timeout of 4 seconds."""
    run = start_paused_run(tailrace, build_job(source, load_path="segments", split_rows=500), "prepare.after_commit")

    with keep_queue_busy(queue, seconds=4.5, client_count=1):
        run.resume()
        run.wait_for(lambda: greenplum_target.count_rows("tailrace.receipts"), "a split to be staged", timeout=300)

    assert run.wait_for_result().expect().table["load_path"] == "segments"
    assert_copied(source, greenplum_target)


@contextmanager
def keep_queue_busy(queue: ResourceQueue, seconds: float, client_count: int) -> Iterator[None]:
    """Runs queries of `seconds` each, one after another, on each of `client_count` connections."""
    stop = Event()

    def run_queries() -> None:
        with queue.analyst.connect() as connection:
            while not stop.is_set():
                connection.execute(f"select pg_sleep({seconds})")

    with ThreadPoolExecutor(client_count) as pool:
        clients = [pool.submit(run_queries) for _ in range(client_count)]
        try:
            yield
        finally:
            stop.set()
        for client in clients:
            client.result()


@pytest.mark.slow
def test_a_load_shares_one_slot_with_two_busy_clients(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema, queue: ResourceQueue
) -> None:
    tailrace.run(build_job(source)).expect()
    source.execute("update orders set total = total + 1")

    with keep_queue_busy(queue, QUERY_SECONDS, client_count=2):
        result = tailrace.run(build_job(source), timeout=400)

    report = result.expect().table
    assert report["retries"] == 0
    assert "waiting for a lock" not in result.stderr
    queue.assert_named_in_notes(report)
    assert_copied(source, greenplum_target)


def test_the_wait_ends_at_lock_wait_and_names_the_queue(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema, queue: ResourceQueue
) -> None:
    tailrace.connections["dwh"] = {"url": queue.loader.url, "lock_wait": "1s"}
    run = start_paused_run(tailrace, build_job(source), "publish.before_link")

    with queue.hold_slot():
        run.resume()
        result = run.wait_for_result(timeout=60)

    assert_table_failed(result, "resource queue", queue.name, "lock_wait")
    assert "held by" not in result.table["error"]
    assert greenplum_target.list_tables() == []


def test_a_source_waits_in_its_queue(tailrace: Tailrace, greenplum_source: Schema, postgres_target: Schema) -> None:
    create_orders(greenplum_source)
    queue = create_queue(greenplum_source)
    tailrace.connections["source"] = queue.loader.url
    run = start_paused_run(
        tailrace, build_job(greenplum_source, split_rows=500), "prepare.after_commit", "--slots", "1"
    )

    with ThreadPoolExecutor(1) as pool:
        with queue.hold_slot():
            query = pool.submit(queue.run_long_query)
            queue.wait_for_waiter()
        result = resume_and_wait(run)
        query.result()

    assert result.expect().table["retries"] == 0
    assert "will try again" not in result.stderr
    queue.assert_named_in_notes(result.table)
    assert_copied(greenplum_source, postgres_target)


def test_a_lock_request_of_a_role_in_a_queue_does_not_block_readers(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema, queue: ResourceQueue
) -> None:
    """The server has one `lock_timeout` for both waits, and only the wait in the queue may be long."""
    target = greenplum_target
    target.execute(f"create table orders ({ORDERS_COLUMNS}); alter table orders owner to {queue.loader.user}")

    with target.connect(autocommit=False) as lock_holder, target.connect() as reader:
        lock_holder.execute("lock table orders in access share mode")
        run = tailrace.start_run(build_job(source, replace_by="truncate"))
        wait_until(lambda: count_queued_locks(target, "orders"), "the load to request its lock")
        reader.execute("set statement_timeout = '15s'")
        assert reader.execute("select count(*) from orders").fetchone() == (0,)
        run.wait_for(lambda: f"pid {lock_holder.info.backend_pid}" in run.log, "the load to name the lock's holder")

    assert queue.name not in run.wait_for_result().expect().stderr
    assert_copied(source, target)
