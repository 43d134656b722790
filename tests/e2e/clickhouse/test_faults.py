"""Each row is loaded exactly once when processes are killed or paused, or connections are dropped."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from e2e.clickhouse.scenario import LOAD_VARIANTS, Scenario, mark_slow
from harness import BackgroundCommand, Cluster, Etcd, wait_until
from harness.clickhouse import ClickHouse
from harness.jobs import build_job
from harness.proxies.clickhouse import ClickHouseProxy

RUN_ID_ARGUMENTS = ("--run-id", "struck")
BEFORE_COMMIT = ["transfer.chunk", "write.before_commit", "write.after_commit", "publish.before_commit"]
FAILPOINTS = [*BEFORE_COMMIT, "publish.after_commit", "apply.step", "apply.step@2"]


INSERT_ROWS_PATTERN = r"^INSERT INTO \S+ \(\W?id\W?, "
INSERT_RECORD_PATTERN = r"^INSERT INTO \S*records"
APPLY_STEP_PATTERN = r"^(EXCHANGE|ALTER TABLE \S+ REPLACE PARTITION|ALTER TABLE .* TO TABLE \S+orders)"


def build_cases(*quick_cases: tuple[str, str]) -> list[object]:
    pairs = [(failpoint, variant) for failpoint in FAILPOINTS for variant in LOAD_VARIANTS]
    return [pair if pair in quick_cases else mark_slow(*pair) for pair in pairs]


def prepare_second_load(scenario: Scenario, variant: str) -> tuple[dict[str, object], list[object], list[object]]:
    """Loads the table and changes the source. Returns the keys, and the rows before and after one more load."""
    keys = LOAD_VARIANTS[variant] | {"split_rows": 500}
    scenario.load(**keys)
    before = scenario.fetch_target_rows()
    scenario.update_source_rows()
    return keys, before, scenario.compute_expected_rows(keys, before)


def start_run_until_failpoint(
    scenario: Scenario, failpoint: str, action: str, keys: dict[str, object]
) -> BackgroundCommand:
    name, _, hit_count = failpoint.partition("@")
    run = scenario.start(*RUN_ID_ARGUMENTS, failpoints=f"{name}={action}@{hit_count or 1}", **keys)
    wait_until(lambda: f"failpoint {name}" in run.log or not run.is_running, f"the run to reach {name}", 60)
    assert f"failpoint {name}" in run.log, run.wait_for_result()
    return run


@pytest.mark.parametrize(
    ("failpoint", "variant"),
    build_cases(("apply.step@2", "append")),
)
def test_a_killed_run_is_finished_by_its_run_id(scenario: Scenario, failpoint: str, variant: str) -> None:
    keys, before, after = prepare_second_load(scenario, variant)

    start_run_until_failpoint(scenario, failpoint, "kill", keys).wait_for_result().expect(-signal.SIGKILL)
    if failpoint in BEFORE_COMMIT:
        assert scenario.fetch_target_rows() == before
    scenario.load(*RUN_ID_ARGUMENTS, **keys)

    assert scenario.fetch_target_rows() == after
    assert scenario.list_staging_tables() == []


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["append", "delete_insert"])
def test_another_run_finishes_what_a_killed_one_committed(scenario: Scenario, variant: str) -> None:
    keys, _, after = prepare_second_load(scenario, variant)
    start_run_until_failpoint(scenario, "apply.step@2", "kill", keys).wait_for_result()

    scenario.load(where="false", **keys)

    assert scenario.fetch_target_rows() == after


@pytest.mark.parametrize(("failpoint", "variant"), build_cases(("apply.step@2", "replace partitioned")))
def test_a_paused_run_resumed_after_later_runs_changes_nothing(
    scenario: Scenario, failpoint: str, variant: str
) -> None:
    keys, _, after = prepare_second_load(scenario, variant)
    paused_run = start_run_until_failpoint(scenario, failpoint, "stop", keys)
    scenario.load(*RUN_ID_ARGUMENTS, **keys)
    assert scenario.fetch_target_rows() == after
    scenario.update_source_rows()
    scenario.load(**keys)

    paused_run.resume()
    paused_run.wait_for_result().expect()

    assert scenario.fetch_target_rows() == scenario.compute_expected_rows(keys, after)
    assert scenario.list_staging_tables() == []


@pytest.mark.parametrize(
    "variant", [variant if variant == "replace" else mark_slow(variant) for variant in LOAD_VARIANTS]
)
@pytest.mark.parametrize("later_run", [mark_slow(False), True], ids=["same run", "later run"])
def test_a_step_that_reaches_the_server_late_changes_nothing(
    scenario: Scenario, proxy: ClickHouseProxy, variant: str, later_run: bool
) -> None:
    keys, _, after = prepare_second_load(scenario, variant)
    breakpoint = proxy.add_breakpoint(APPLY_STEP_PATTERN, disconnects_client=True)
    scenario.load(**keys)
    breakpoint.wait()
    if later_run:
        scenario.update_source_rows()
        scenario.load(**keys)
        after = scenario.compute_expected_rows(keys, after)

    breakpoint.deliver()

    assert scenario.fetch_target_rows() == after


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["replace partitioned", "append", "delete_insert"])
def test_two_runs_that_apply_the_same_step_concurrently_do_not_undo_it(
    scenario: Scenario, proxy: ClickHouseProxy, variant: str
) -> None:
    keys, _, after = prepare_second_load(scenario, variant)
    first_step, second_step = (
        proxy.add_breakpoint(APPLY_STEP_PATTERN),
        proxy.add_breakpoint(APPLY_STEP_PATTERN, holds_response=True),
    )
    first = scenario.start(*RUN_ID_ARGUMENTS, **keys)
    first_step.wait()
    second = scenario.start(*RUN_ID_ARGUMENTS, **keys)
    second_step.wait()

    first_step.deliver()
    second_step.deliver()

    assert [run.wait_for_result().code for run in (first, second)] == [0, 0]
    assert scenario.fetch_target_rows() == after


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "variant"),
    [
        (INSERT_ROWS_PATTERN, "append"),
        *((APPLY_STEP_PATTERN, variant) for variant in LOAD_VARIANTS),
        ("^CREATE TABLE .*shape` AS", "append"),
        ("^RENAME TABLE", "replace"),
        ("^DROP TABLE", "replace partitioned"),
    ],
)
def test_a_lost_response_creates_no_duplicates(
    scenario: Scenario, proxy: ClickHouseProxy, statement: str, variant: str
) -> None:
    keys, _, after = prepare_second_load(scenario, variant)
    breakpoint = proxy.add_breakpoint(statement, holds_response=True, disconnects_client=True)

    scenario.load(**keys)

    assert breakpoint.is_hit
    assert scenario.fetch_target_rows() == after


@pytest.mark.slow
@pytest.mark.parametrize("holds_response", [True, False], ids=["answer lost", "arrives late"])
def test_a_lost_response_or_delayed_insert_of_any_ledger_record_creates_no_duplicates(
    scenario: Scenario, proxy: ClickHouseProxy, holds_response: bool
) -> None:
    keys = LOAD_VARIANTS["append"]
    scenario.load(**keys)
    proxy.statements.clear()
    scenario.load(**keys)
    record_count = sum(bool(re.search(INSERT_RECORD_PATTERN, statement)) for statement in proxy.statements)
    assert record_count

    for skip in range(record_count):
        breakpoint = proxy.add_breakpoint(
            INSERT_RECORD_PATTERN, skip=skip, holds_response=holds_response, disconnects_client=True
        )
        scenario.load(**keys)
        breakpoint.deliver()
    scenario.load(where="false", **keys)

    assert scenario.fetch_target_rows() == sorted(scenario.fetch_source_rows() * (record_count + 2))


@pytest.mark.parametrize("holds_response", [True, mark_slow(False)], ids=["taken", "taken later"])
def test_an_insert_that_times_out_is_never_counted(
    scenario: Scenario, proxy: ClickHouseProxy, holds_response: bool
) -> None:
    scenario.connect(proxy.port, stall_timeout="2s")
    breakpoint = proxy.add_breakpoint(INSERT_ROWS_PATTERN, holds_response=holds_response)

    result = scenario.run(*RUN_ID_ARGUMENTS, mode="append")
    assert result.code or result.table["retries"]
    breakpoint.deliver()
    scenario.connect(proxy.port)
    scenario.load(*RUN_ID_ARGUMENTS, mode="append")

    assert scenario.fetch_target_rows() == scenario.fetch_source_rows()


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"mode": "append"}, {"mode": "append", "cursor": "id"}], ids=["all", "cursor"])
def test_concurrent_runs_into_a_new_table_are_equivalent_to_sequential_runs(
    scenario: Scenario, keys: dict[str, object]
) -> None:
    concurrent_runs = [scenario.start(failpoints="publish.before_commit=sleep(300)", **keys) for _ in range(3)]

    for run in concurrent_runs:
        run.wait_for_result().expect()

    assert scenario.fetch_target_rows() == sorted(scenario.fetch_source_rows() * (1 if "cursor" in keys else 3))


@pytest.mark.slow
def test_an_older_run_does_not_replace_a_newer_ones_rows(scenario: Scenario) -> None:
    older_run = start_run_until_failpoint(scenario, "publish.before_commit", "stop", {})
    scenario.update_source_rows()
    scenario.load()

    older_run.resume()

    assert older_run.wait_for_result().expect().table["state"] == "superseded"
    assert scenario.fetch_target_rows() == scenario.fetch_source_rows()


@pytest.mark.slow
def test_a_cancelled_run_leaves_the_table_unchanged(scenario: Scenario) -> None:
    keys, before, _ = prepare_second_load(scenario, "append")
    run = start_run_until_failpoint(scenario, "write.after_commit", "sleep(60000)", keys)

    run.interrupt()

    assert run.wait_for_result().expect(1).table["state"] == "cancelled"
    assert (scenario.fetch_target_rows(), scenario.list_staging_tables()) == (before, [])


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["replace", "replace partitioned"])
def test_replace_is_atomic_for_readers(scenario: Scenario, variant: str) -> None:
    keys, done, observed_results = prepare_second_load(scenario, variant)[0], Event(), set()

    def poll_target() -> None:
        while not done.wait(0.005):
            observed_results.update(
                scenario.database.fetch_rows("SELECT count(), uniqExact(total * 4 - id * 5) FROM orders")
            )

    with ThreadPoolExecutor() as pool:
        reader = pool.submit(poll_target)
        try:
            for _ in range(3):
                scenario.load(**keys)
                scenario.update_source_rows()
        finally:
            done.set()
        reader.result()

    assert observed_results == {(1000, 1)}


@pytest.mark.slow
@pytest.mark.parametrize("variant", LOAD_VARIANTS)
@pytest.mark.parametrize("failpoint", ["publish.before_commit", "apply.step", None])
def test_a_server_crash_between_statements_loses_and_duplicates_no_rows(
    scenario: Scenario, clickhouse: ClickHouse, variant: str, failpoint: str | None
) -> None:
    keys, _, after = prepare_second_load(scenario, variant)
    run = start_run_until_failpoint(scenario, failpoint, "stop", keys) if failpoint else scenario.start(**keys)
    if not failpoint:
        run.wait()

    clickhouse.restart()
    run.resume()

    run.wait_for_result().expect()
    assert scenario.fetch_target_rows() == after


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["replace partitioned", "append"])
@pytest.mark.parametrize("failpoint", ["write.before_commit", "publish.before_commit", "apply.step"])
def test_a_paused_worker_is_replaced_and_changes_nothing_when_resumed(
    scenario: Scenario, etcd: Etcd, variant: str, failpoint: str
) -> None:
    keys, _, after = prepare_second_load(scenario, variant)
    with Cluster(scenario.tailrace, etcd=etcd, workers=0, coordinator_args=["--lease", "2s"]) as cluster:
        paused_worker = cluster.add_worker(env={"TAILRACE_FAILPOINTS": f"{failpoint}=stop"})
        submitted = cluster.start_submit(build_job(scenario.source, **keys))
        paused_worker.wait_for(lambda: f"failpoint {failpoint}" in paused_worker.log, "the worker to pause")
        cluster.add_worker()
        submitted.wait_for_result().expect()

        paused_worker.resume()
        cluster.wait_ready()
        paused_worker.terminate()

    assert scenario.fetch_target_rows() == after
