"""A schedule is one fault, one injection point and one run configuration, all derived from a seed."""

import random
from dataclasses import dataclass, replace

from faults.bank import list_staging_tables
from faults.capture import injection_points
from faults.capture.bank import CaptureConfiguration, CaptureSource, CaptureWorkload
from faults.capture.injectors import FAULTS
from faults.capture.model import TABLES
from faults.capture.scenario import CaptureScenario
from faults.environment import TestEnvironment
from faults.injection_points import InjectionPoint
from faults.injectors import Fault
from faults.scenario import RUN_TIMEOUT
from harness import Schema, Tailrace, wait_until

PHASES = (injection_points.BATCH, injection_points.SNAPSHOT, injection_points.LATER_SNAPSHOT)


@dataclass(frozen=True)
class Schedule:
    fault: Fault[CaptureScenario]
    configuration: CaptureConfiguration
    injection_point: InjectionPoint
    # How many times the run passes `injection_point` before the fault.
    skip: int = 0
    # Whether the faulted run is the one that takes the snapshots.
    is_first_run: bool = True
    seed: int = 0

    @classmethod
    def from_seed(cls, seed: int, *, has_source_proxy: bool = True) -> Schedule:
        """Consecutive seeds cycle through the faults, and consecutive cycles through `PHASES`."""
        cycle, index = divmod(seed, len(FAULTS))
        fault = list(FAULTS.values())[index]
        phase = PHASES[cycle % len(PHASES)]
        generator = random.Random(f"capture schedule {seed}")
        configuration = CaptureConfiguration(
            follow=generator.random() < 0.8,
            load_path=generator.choice(["copy", "segments", "native"]),
            staged=has_source_proxy and generator.random() < 0.3,
        )
        points = [point for point in phase if point in fault.injection_points]
        point = generator.choice([point for point in points if has_source_proxy or not point.on_source])
        if phase is injection_points.LATER_SNAPSHOT:
            configuration = replace(configuration, follow=True, rewritten_table=generator.choice(TABLES))
            return cls(fault, configuration, point, is_first_run=False, seed=seed)
        is_in_snapshot = phase is injection_points.SNAPSHOT
        if point in (injection_points.SLOT_CREATED, injection_points.REPLICATION_STARTED):
            hit_count = 1
        else:
            hit_count = len(TABLES) if is_in_snapshot else 6 if configuration.follow else 1
        # A bounded first run may have no batch that changes a table.
        is_first_run = is_in_snapshot or (configuration.follow and generator.random() < 0.5)
        return cls(fault, configuration, point, generator.randrange(hit_count), is_first_run, seed)

    def __str__(self) -> str:
        return f"seed{self.seed}-{self.fault.name}-{self.injection_point.name}-{self.configuration}"

    def run(self, environment: TestEnvironment, source: CaptureSource) -> None:
        with CaptureWorkload(source, environment.target, self.configuration, self.seed) as bank:
            initial_staging_tables = set(list_staging_tables(bank.target))
            if not self.is_first_run:
                _load_without_faults(environment, bank, bank.make_transfers())

            scenario = CaptureScenario(environment, bank, self.injection_point, skip=self.skip, seed=self.seed)
            self.fault.inject(scenario)
            environment.restore()

            # The position that the faulted run saved must be correct, even after paused processes have resumed.
            _load_without_faults(environment, bank, bank.stop_writer())
            bank.verify_equals_source()
            assert set(list_staging_tables(bank.target)) <= initial_staging_tables
            drop_capture(environment.tailrace, bank)


def drop_capture(tailrace: Tailrace, bank: CaptureWorkload) -> None:
    """Also checks that the faults have left no temporary slot, which would retain WAL."""
    tailrace.call("state", "drop-capture", tailrace.write_job_file(bank.job)).expect()
    if isinstance(database := bank.source.database, Schema):
        slots = f"pg_replication_slots where temporary or slot_name = '{bank.name}'"
        wait_until(lambda: database.count_rows(slots) == 0, "the source to have no slot of the capture")


def _load_without_faults(environment: TestEnvironment, bank: CaptureWorkload, transfer: int) -> None:
    environment.cluster.submit(bank.job, timeout=RUN_TIMEOUT).expect()
    bank.verify_target(at_least=transfer)
