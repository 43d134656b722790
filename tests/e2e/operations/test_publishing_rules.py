"""The visibility of a publish to readers, and conflicts between concurrent loads."""

from typing import Any

import pytest

from e2e.operations.orders import INCREMENTAL, ROWS, STAGED, Orders, direct_and_staged, list_qualified_staging_tables
from e2e.operations.synchronization import collect_samples, start_half_staged_run
from harness import Tailrace, wait_until
from harness.catalog import backdate_ledger
from harness.failpoints import build_failpoint_env, resume_and_wait, start_paused_run, start_sleeping_run
from harness.markers import on_postgres

TOTALS_QUERY = "select count(*), sum(amount) from orders"


@direct_and_staged
def test_a_replace_is_atomic_for_readers(tailrace: Tailrace, orders: Orders, split_keys: Any) -> None:
    target, job = orders.target, orders.build_job(**split_keys)
    tailrace.run(job).expect()
    table_oid = target.fetch_value("select 'orders'::regclass::oid")
    states = orders.source.fetch_rows(TOTALS_QUERY)

    with (
        target.connect() as old_snapshot,
        collect_samples(lambda: target.fetch_rows(TOTALS_QUERY)[0]) as observed_states,
    ):
        old_snapshot.execute("begin isolation level repeatable read; select count(*) from pg_class")
        for _ in range(2):
            orders.rewrite()
            states.extend(orders.source.fetch_rows(TOTALS_QUERY))
            tailrace.run(job, env=build_failpoint_env("publish.before_link=sleep(100)")).expect()
            wait_until(lambda: states[-1] in observed_states, "a reader to see the new rows")
        assert old_snapshot.execute(TOTALS_QUERY).fetchone() == states[0]

    assert set(observed_states) == set(states)
    assert target.fetch_value("select 'orders'::regclass::oid") == table_oid


def test_replace_reclaims_the_old_rows(tailrace: Tailrace, orders: Orders) -> None:
    sizes = []
    for _ in range(4):
        tailrace.run(orders.build_job()).expect()
        sizes.append(orders.target.fetch_value("select pg_relation_size('orders')"))
    assert sizes[-1] < 3 * sizes[0]


@direct_and_staged
def test_a_new_table_appears_only_at_the_commit(tailrace: Tailrace, orders: Orders, split_keys: Any) -> None:
    run = start_paused_run(tailrace, orders.build_job(**split_keys), "publish.before_commit")
    assert not orders.target.has_table("orders")
    resume_and_wait(run).expect()
    orders.assert_loaded()


@direct_and_staged
def test_a_failed_publish_rolls_back_its_schema_change(tailrace: Tailrace, orders: Orders, split_keys: Any) -> None:
    tailrace.run(orders.build_job()).expect()
    before = orders.target.compute_checksum("orders")
    orders.source.execute("alter table orders add extra integer default 7")

    # The hook divides by zero only once the new column is there and filled.
    hook = f"select 1 / (max(extra) - 7) from {orders.target.qualify_table('orders')}"
    assert "division by zero" in tailrace.run(orders.build_job(**split_keys, after=hook)).expect(1).table["error"]
    assert orders.target.compute_checksum("orders") == before


@pytest.mark.parametrize("split_keys", [{}, {"split_rows": 200}], ids=["direct", "staged"])
def test_a_run_replans_when_a_concurrent_run_advances_the_cursor(
    tailrace: Tailrace, orders: Orders, split_keys: Any
) -> None:
    tailrace.run(orders.build_job(**INCREMENTAL)).expect()
    orders.insert_rows(1000)
    paused_run = start_paused_run(tailrace, orders.build_job(**INCREMENTAL, **split_keys), "publish.before_link")
    assert tailrace.run(orders.build_job(**INCREMENTAL)).expect().table["rows"] == 1000
    orders.insert_rows(10)

    assert resume_and_wait(paused_run).expect().table["rows"] == 10
    orders.assert_loaded()


def test_a_paused_load_cannot_publish_with_a_pruned_sequence_number(tailrace: Tailrace, orders: Orders) -> None:
    job = orders.build_job(**INCREMENTAL)
    tailrace.run(job).expect()
    orders.insert_rows(100)
    stale = start_paused_run(tailrace, job, "publish.before_link")
    for _ in range(3):
        backdate_ledger(orders.target)
        orders.insert_rows(100)
        tailrace.run(job).expect()
    assert orders.list_ledger_entries() == [3, 4], "the number that the paused load is about to take must be free again"

    resume_and_wait(stale).expect()
    orders.assert_loaded()


def test_a_cancel_before_the_commit_writes_a_fencing_ledger_entry(tailrace: Tailrace, orders: Orders) -> None:
    tailrace.run(orders.build_job()).expect()
    before = orders.compute_target_checksum()
    orders.rewrite()
    run = start_sleeping_run(tailrace, orders.build_job(), "publish.before_commit")
    run.interrupt()

    assert run.wait_for_result().expect(1).table["state"] == "cancelled"
    assert orders.compute_target_checksum() == before
    assert orders.list_ledger_entries() == [1, 2]
    assert orders.target.count_rows("tailrace.loads") == 1


def test_a_cancel_after_the_commit_reports_success(tailrace: Tailrace, orders: Orders) -> None:
    run = start_sleeping_run(tailrace, orders.build_job(), "publish.after_commit")
    run.interrupt()

    table = run.wait_for_result().table
    assert (table["state"], table["rows"]) == ("succeeded", ROWS)
    orders.assert_loaded()


@direct_and_staged
def test_a_commit_whose_response_was_lost_is_not_repeated(tailrace: Tailrace, orders: Orders, split_keys: Any) -> None:
    result = tailrace.run(
        orders.build_job(mode="append", **split_keys), env=build_failpoint_env("publish.after_commit=error")
    ).expect()
    assert "failpoint publish.after_commit" in result.stderr
    assert result.table["rows"] == ROWS
    orders.assert_loaded()


def test_a_run_id_is_tied_to_its_job_and_parameters(tailrace: Tailrace, orders: Orders) -> None:
    job = {"params": {"low": None}, **orders.build_job(mode="append", where="id > {{ low }}")}
    for _ in range(2):
        tailrace.run(job, "--run-id", "nightly", "--param", "low=0").expect()

    other_job = {**job, **orders.build_job(mode="append", where="id >= {{ low }}")}
    for changed, low in [(job, "low=5"), (other_job, "low=0")]:
        result = tailrace.run(changed, "--run-id", "nightly", "--param", low).expect(2)
        assert "choose a new --run-id" in result.stderr
    orders.assert_loaded()


@pytest.mark.parametrize("failpoint", ["enrol.after_commit", "prepare.after_commit"])
def test_an_older_run_never_publishes_over_a_newer_one(tailrace: Tailrace, orders: Orders, failpoint: str) -> None:
    older = start_paused_run(tailrace, orders.build_job(**STAGED), failpoint)
    orders.rewrite()
    tailrace.run(orders.build_job()).expect()
    newer = orders.compute_target_checksum()
    orders.rewrite()

    assert resume_and_wait(older).expect().table["state"] == "superseded"
    assert orders.compute_target_checksum() == newer
    assert list_qualified_staging_tables(orders.target) == []


def test_the_splits_of_an_old_plan_do_not_count_for_a_new_one(tailrace: Tailrace, orders: Orders) -> None:
    job = orders.build_job(**STAGED)
    start_half_staged_run(tailrace, job, "--run-id", "nightly").kill()
    old_staging = list_qualified_staging_tables(orders.target)
    orders.rewrite()
    orders.source.execute("vacuum full orders")

    second_attempt = start_half_staged_run(tailrace, job, "--run-id", "nightly")
    assert len(old_staging) == 1
    assert set(list_qualified_staging_tables(orders.target)) - set(old_staging)
    resume_and_wait(second_attempt).expect()
    orders.assert_loaded()


def test_staging_is_logged(tailrace: Tailrace, orders: Orders) -> None:
    tailrace.run(orders.build_job()).expect()
    start_half_staged_run(tailrace, orders.build_job(**STAGED))
    (staging,) = list_qualified_staging_tables(orders.target)
    assert (
        orders.target.fetch_value("select relpersistence::text from pg_class where oid = %s::regclass", [staging])
        == "p"
    )


@pytest.mark.parametrize(
    "corruption_sql",
    [
        "delete from {staging} where id = 1",
        "insert into {staging} select * from {staging} where id = 1",
        "truncate {staging}; delete from tailrace.receipts",
        "drop table {staging}",
    ],
    ids=["lost row", "doubled row", "lost splits", "lost staging"],
)
@on_postgres
def test_corrupted_staging_is_never_published(tailrace: Tailrace, orders: Orders, corruption_sql: str) -> None:
    job = orders.build_job(**STAGED)
    run = start_half_staged_run(tailrace, job, "--run-id", "nightly")
    (staging,) = list_qualified_staging_tables(orders.target)
    orders.target.execute(corruption_sql.format(staging=staging))

    # Both a restart and a failure are correct, because neither publishes the corrupted rows.
    if resume_and_wait(run).code != 0:
        assert not orders.target.has_table("orders")
        tailrace.run(job, "--run-id", "nightly").expect()
    orders.assert_loaded()
