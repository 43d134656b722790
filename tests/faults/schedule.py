"""A schedule is a fault, an injection point and a load configuration.

A seed determines these and every random choice.
"""

import random
from dataclasses import dataclass

from faults.bank import LOAD_CONFIGURATIONS, BankWorkload, LoadConfiguration, list_staging_tables
from faults.environment import TestEnvironment
from faults.injection_points import READING, InjectionPoint
from faults.injectors import FAULTS, Fault, fail_write, set_write_error
from faults.scenario import RUN_TIMEOUT, Scenario


@dataclass(frozen=True)
class Schedule:
    fault: Fault[Scenario]
    configuration: LoadConfiguration
    injection_point: InjectionPoint
    # The number of splits or ranges that pass the injection point before the fault.
    skip: int = 0
    # Whether the faulted load creates the target table.
    is_first_load: bool = False
    seed: int = 0

    @classmethod
    def from_seed(cls, seed: int) -> Schedule:
        """Cycles through faults and load configurations, so any 432 consecutive seeds cover every combination."""
        cycle, index = divmod(seed, len(FAULTS))
        fault, configuration = (
            list(FAULTS.values())[index],
            LOAD_CONFIGURATIONS[(cycle + index) % len(LOAD_CONFIGURATIONS)],
        )
        rng = random.Random(f"schedule {seed}")
        injection_point = rng.choice(
            [
                injection_point
                for injection_point in fault.injection_points
                if configuration.staged or not injection_point.staged_only
            ]
        )
        is_per_range = configuration.parallel and injection_point is READING and fault.inject is not fail_write
        skip = rng.randrange(3) if is_per_range or (configuration.staged and injection_point.per_split) else 0
        return cls(fault, configuration, injection_point, skip, rng.random() < 0.25 and not fault.needs_target, seed)

    def __str__(self) -> str:
        return f"seed{self.seed}-{self.fault.name}-{self.injection_point.name}-{self.configuration}"

    def run(self, environment: TestEnvironment) -> None:
        with BankWorkload(environment.source, environment.target, self.configuration) as bank:
            existing_staging_tables = set(list_staging_tables(bank.target))
            if not self.is_first_load:
                _load_without_faults(environment, bank)
            if self.fault.inject is fail_write:
                set_write_error(bank.target, None)
                bank.target.execute(f"alter table {bank.table} add check (may_write(id))")

            # Otherwise the other connections could deliver every row before the write error is set.
            holds_all = self.configuration.parallel and self.fault.inject is fail_write
            scenario = Scenario(
                environment, bank, self.injection_point, skip=self.skip, holds_all=holds_all, seed=self.seed
            )
            self.fault.inject(scenario)
            loaded = bank.verify_target()

            # Neither resumed nodes nor a resubmission of the run id may change the target.
            environment.restore()
            bank.make_transfers(10)
            scenario.submit_again()
            assert bank.verify_target() == loaded

            # The next load verifies the position that the faulted run saved.
            _load_without_faults(environment, bank)
            assert set(list_staging_tables(bank.target)) <= existing_staging_tables


def _load_without_faults(environment: TestEnvironment, bank: BankWorkload) -> None:
    source_before = bank.make_transfers(10)
    table = environment.cluster.submit(bank.job, timeout=RUN_TIMEOUT).expect().table
    assert table["load_path"] == bank.configuration.load_path
    bank.verify_target(at_least=source_before)
