"""A run keeps its progress when a leader or a worker fails, leaves or joins."""

import signal
from collections import Counter
from collections.abc import Callable

import pytest

from faults import injection_points
from faults.bank import BankWorkload, LoadConfiguration, list_staging_tables
from faults.environment import TestEnvironment
from faults.injection_points import InjectionPoint
from faults.scenario import RUN_TIMEOUT, Scenario
from harness import Node, allocate_port, wait_until
from harness.ports import HOST

StartEnvironment = Callable[..., TestEnvironment]
OpenBank = Callable[[LoadConfiguration], BankWorkload]

# Twenty splits, which is more than the environment's workers can run concurrently.
MANY_SPLITS = LoadConfiguration(split_rows=100)
FINISHED_SPLIT_COUNT = 4


class HalfLoadedScenario(Scenario):
    """Some splits are staged, every reader is held in the middle of another, and the rest have not begun."""

    def __init__(self, environment: TestEnvironment, bank: BankWorkload) -> None:
        super().__init__(environment, bank, injection_points.READING, skip=FINISHED_SPLIT_COUNT, holds_all=True)
        self.client.wait_for(
            lambda: environment.get_progress(self.run_id)["splits_done"] == FINISHED_SPLIT_COUNT, "the first splits"
        )
        self.finished_reads = [
            read.text for read in environment.source_proxy.find_statements(injection_points.READ)[:FINISHED_SPLIT_COUNT]
        ]
        self.planner = environment.get_worker(
            environment.source_proxy.find_statements(injection_points.NEW_SNAPSHOT)[0].worker
        )
        self.after_snapshot = bank.make_transfers(1)

    def count_reads(self) -> Counter[str]:
        return Counter(read.text for read in self.environment.source_proxy.find_statements(injection_points.READ))

    def get_reading_workers(self) -> set[str]:
        return {connection.worker for connection in self.breakpoint.held_connections}

    def check_resumed(self) -> None:
        self.release()
        table = self.wait_for_end()
        loaded = self.check_loaded()
        assert loaded is not None
        assert loaded < self.after_snapshot, "the load restarted on a later snapshot"
        assert [self.count_reads()[split] for split in self.finished_reads] == [1] * FINISHED_SPLIT_COUNT
        assert (table["consistency"], table["splits_done"]) == ("snapshot", len(self.count_reads()))


def check_unlocked(bank: BankWorkload) -> None:
    """Takes the lock that `ALTER TABLE` would."""
    for database in (bank.source, bank.target):
        database.execute(f"set lock_timeout = '20s'; begin; lock table {bank.table}; commit")


@pytest.mark.parametrize(
    "disrupt_node", [Node.kill, Node.pause, Node.terminate], ids=lambda disrupt_node: disrupt_node.__name__
)
def test_a_run_keeps_its_snapshot_and_splits_through_a_leader_change(
    start_environment: StartEnvironment, open_bank: OpenBank, disrupt_node: Callable[[Node], object]
) -> None:
    scenario = HalfLoadedScenario(start_environment(), open_bank(MANY_SPLITS))
    leader = scenario.cluster.wait_for_leader()
    disrupt_node(leader)
    scenario.environment.wait_for_new_leader(leader)
    scenario.check_resumed()


def test_splits_that_finish_without_a_leader_are_not_reloaded(
    start_environment: StartEnvironment, open_bank: OpenBank
) -> None:
    scenario = HalfLoadedScenario(start_environment(), open_bank(MANY_SPLITS))
    scenario.cluster.wait_for_leader().kill()
    scenario.check_resumed()
    assert set(scenario.count_reads().values()) == {1}


@pytest.mark.parametrize("failed_role", ["planner", "reader"])
def test_a_snapshot_survives_the_loss_of_any_one_worker(
    start_environment: StartEnvironment, open_bank: OpenBank, failed_role: str
) -> None:
    # One worker has slots for all the connections, so the snapshot is safe only if the scheduler spreads them.
    scenario = HalfLoadedScenario(start_environment(slots=8), open_bank(MANY_SPLITS))
    others = wait_until(
        lambda: scenario.get_reading_workers() - {scenario.planner.name}, "a second worker to share the snapshot"
    )
    (scenario.planner if failed_role == "planner" else scenario.environment.get_worker(min(others))).kill()
    scenario.check_resumed()


def test_a_load_restarts_when_every_holder_of_its_snapshot_is_lost(
    start_environment: StartEnvironment, open_bank: OpenBank
) -> None:
    scenario = HalfLoadedScenario(start_environment(), open_bank(MANY_SPLITS))
    assert len(list_staging_tables(scenario.bank.target)) == 1
    for worker in scenario.cluster.workers:
        worker.kill()
    scenario.environment.restore()
    scenario.wait_for_end()
    scenario.bank.verify_target(at_least=scenario.after_snapshot)
    assert list_staging_tables(scenario.bank.target) == []


def test_a_worker_that_joins_takes_splits_and_one_that_drains_hands_them_over(
    start_environment: StartEnvironment, open_bank: OpenBank
) -> None:
    scenario = HalfLoadedScenario(start_environment(workers=1), open_bank(MANY_SPLITS))
    new_worker = scenario.environment.add_worker()
    wait_until(lambda: new_worker.name in scenario.get_reading_workers(), "the new worker to read a split")
    scenario.planner.send_signal(signal.SIGTERM)
    scenario.planner.wait_for(
        lambda: scenario.environment.find_worker_status(scenario.planner)["draining"], "the worker to start draining"
    )
    started_read_count = len(scenario.environment.source_proxy.find_statements(injection_points.READ))

    scenario.check_resumed()
    assert scenario.planner.wait() == 0
    assert {
        read.worker
        for read in scenario.environment.source_proxy.find_statements(injection_points.READ)[started_read_count:]
    } == {new_worker.name}
    assert set(scenario.count_reads().values()) == {1}
    assert scenario.environment.get_progress(scenario.run_id)["retries"] == 0


def test_a_draining_worker_finishes_its_table_before_it_exits(
    start_environment: StartEnvironment, open_bank: OpenBank
) -> None:
    scenario = Scenario(
        start_environment(workers=1), open_bank(LoadConfiguration(staged=False)), injection_points.READING
    )
    scenario.worker.send_signal(signal.SIGTERM)
    scenario.worker.wait_for(
        lambda: scenario.environment.find_worker_status(scenario.worker)["draining"], "the worker to start draining"
    )
    scenario.release()
    assert scenario.wait_for_end()["retries"] == 0
    scenario.check_loaded()
    assert scenario.worker.wait() == 0
    wait_until(lambda: scenario.cluster.list_workers() == [], "the worker to leave the list")


@pytest.mark.parametrize(
    ("injection_point", "staged"),
    [
        (injection_points.SENT, True),
        (injection_points.LEDGER_INSERTED, True),
        (injection_points.LEDGER_INSERTED, False),
    ],
    ids=["holding_staging", "holding_staging_and_target", "holding_target_and_source"],
)
def test_a_paused_worker_holds_no_locks_after_its_lease_expires(
    start_environment: StartEnvironment, open_bank: OpenBank, injection_point: InjectionPoint, staged: bool
) -> None:
    environment, bank = start_environment(), open_bank(LoadConfiguration(staged=staged))
    environment.cluster.submit(bank.job).expect()
    scenario = Scenario(environment, bank, injection_point)
    scenario.worker.pause()
    scenario.release()

    scenario.wait_for_end()
    loaded = scenario.check_loaded()
    check_unlocked(bank)

    environment.restore()
    assert scenario.check_loaded() == loaded


def test_a_paused_worker_loses_its_snapshot_even_if_the_run_ends_first(
    start_environment: StartEnvironment, open_bank: OpenBank
) -> None:
    scenario = Scenario(start_environment(), open_bank(MANY_SPLITS), injection_points.SPLIT_COMMITTED)
    # With one split remaining, the other workers are idle but still hold the snapshot.
    splits = scenario.environment.get_progress(scenario.run_id)["splits"]
    scenario.client.wait_for(
        lambda: scenario.environment.get_progress(scenario.run_id)["splits_done"] == splits - 1, "the other splits"
    )
    others = {read.worker for read in scenario.environment.source_proxy.find_statements(injection_points.READ)} - {
        scenario.worker.name
    }
    scenario.environment.get_worker(min(others)).pause()
    scenario.release()

    scenario.wait_for_end()
    scenario.check_loaded()
    check_unlocked(scenario.bank)


@pytest.mark.parametrize(
    "injection_point",
    [injection_points.SPLIT_COMMITTING, injection_points.COMMITTING],
    ids=lambda injection_point: injection_point.name,
)
def test_a_retry_terminates_the_session_of_a_half_open_connection(
    start_environment: StartEnvironment, open_bank: OpenBank, injection_point: InjectionPoint
) -> None:
    """The worker sees the connection break and the server does not, so the transaction keeps its locks."""
    scenario = Scenario(start_environment(), open_bank(LoadConfiguration()), injection_point)
    scenario.connection.disconnect_worker()
    scenario.wait_for_end()
    scenario.release()
    scenario.check_loaded()


def test_submit_wait_survives_a_restart_of_the_only_coordinator(
    start_environment: StartEnvironment, open_bank: OpenBank
) -> None:
    scenario = HalfLoadedScenario(start_environment(coordinators=1), open_bank(MANY_SPLITS))
    scenario.cluster.wait_for_leader().restart()
    scenario.check_resumed()


def test_a_client_skips_an_unreachable_address_and_a_standby_to_find_the_leader(
    start_environment: StartEnvironment, open_bank: OpenBank
) -> None:
    cluster, bank = start_environment().cluster, open_bank(LoadConfiguration(staged=False))
    leader = cluster.wait_for_leader()
    (standby,) = (node for node in cluster.coordinators if node is not leader)
    addresses = f"http://{HOST}:{allocate_port()},{standby.url},{leader.url}"
    cluster.submit(bank.job, "--coordinator", addresses, timeout=RUN_TIMEOUT).expect()
    bank.verify_target(at_least=1)
