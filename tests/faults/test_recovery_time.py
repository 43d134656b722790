"""Measures how soon work resumes after a worker or the leader is lost, with the default lease.

    scripts/test -m slow tests/faults/test_recovery_time.py

The time is measured from the signal until the source receives the next read, which requires a running leader.
"""

import statistics
import time
from collections.abc import Callable

import pytest

from faults import injection_points
from faults.bank import BankWorkload, LoadConfiguration
from faults.environment import TestEnvironment
from faults.scenario import Scenario
from harness import Node, wait_until

ROUNDS = 7


@pytest.mark.slow
@pytest.mark.parametrize("disrupt_node", [Node.kill, Node.pause], ids=lambda disrupt_node: disrupt_node.__name__)
@pytest.mark.parametrize("failed_role", ["worker", "leader"])
def test_how_soon_work_resumes(
    start_environment: Callable[..., TestEnvironment],
    open_bank: Callable[[LoadConfiguration], BankWorkload],
    capsys: pytest.CaptureFixture[str],
    failed_role: str,
    disrupt_node: Callable[[Node], None],
) -> None:
    # A single-split table is reread only after its worker's lease expires. A multi-split table always has splits to
    # assign.
    environment, bank = (
        start_environment(lease=None),
        open_bank(LoadConfiguration(staged=failed_role == "leader", split_rows=100)),
    )
    seconds = [
        measure_recovery_seconds(environment, bank, failed_role, disrupt_node, index / ROUNDS)
        for index in range(ROUNDS)
    ]
    with capsys.disabled():
        print(
            f"\n{disrupt_node.__name__} the {failed_role}: work resumed after"
            f" {', '.join(f'{duration:.1f}' for duration in seconds)} s;"
            f" median {statistics.median(seconds):.1f} s, longest {max(seconds):.1f} s"
        )


def measure_recovery_seconds(
    environment: TestEnvironment,
    bank: BankWorkload,
    failed_role: str,
    disrupt_node: Callable[[Node], None],
    phase: float,
) -> float:
    scenario = Scenario(environment, bank, injection_points.READING, holds_all=True)
    # Lets every executor start its split, and puts each round at a different phase of the lease renewal interval.
    time.sleep(1 + 2 * phase)
    node = scenario.worker if failed_role == "worker" else environment.cluster.wait_for_leader()
    started_read_count = len(environment.source_proxy.find_statements(injection_points.READ))
    lost_at = time.monotonic()
    disrupt_node(node)
    scenario.release()
    resumed = wait_until(
        lambda: environment.source_proxy.find_statements(injection_points.READ)[started_read_count:],
        "work to resume",
        60,
    )[0]
    scenario.wait_for_end()
    scenario.check_loaded()
    environment.restore()
    return resumed.received_at - lost_at
