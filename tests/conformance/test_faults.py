"""Seeded faults: each row is loaded exactly once, and the target is unchanged until the load commits.

For more schedules, or to replay a failed seed:

    FAULT_SCHEDULES=70 FAULT_FIRST_SEED=0 scripts/test -m slow tests/conformance -k from_mariadb
"""

from collections.abc import Iterator
from contextlib import closing
from random import Random

import pytest

from conformance.injectors import FAULTS
from conformance.pair import ConnectorPair
from conformance.scenario import Scenario
from harness import Etcd, Tailrace
from harness.proxies.tcp import TcpProxy
from harness.seeds import get_fault_seeds


@pytest.fixture
def proxy(pair: ConnectorPair) -> Iterator[TcpProxy | None]:
    if pair.tested.port is None:
        yield None
        return
    with closing(TcpProxy(pair.tested.port)) as started:
        yield started


@pytest.fixture
def scenario(
    pair: ConnectorPair, tailrace: Tailrace, etcd: Etcd, proxy: TcpProxy | None, schema: str, seed: int
) -> Scenario:
    return Scenario(pair, tailrace, etcd, proxy, schema, Random(seed))


def run_schedule(scenario: Scenario, seed: int) -> None:
    scenario.set_up()
    print(scenario.job)
    FAULTS[seed % len(FAULTS)](scenario)
    scenario.assert_recovered()


def format_seed_id(seed: int) -> str:
    return f"{seed}-{FAULTS[seed % len(FAULTS)].__name__}"


@pytest.mark.parametrize("seed", range(3), ids=format_seed_id)
def test_a_few_schedules(scenario: Scenario, seed: int) -> None:
    run_schedule(scenario, seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", get_fault_seeds(default_count=4 * len(FAULTS)), ids=format_seed_id)
def test_many_schedules(scenario: Scenario, seed: int) -> None:
    run_schedule(scenario, seed)
