"""A schedule is one fault, one injection point and one run configuration, all derived from a seed."""

import itertools
import random
from dataclasses import dataclass

from faults.environment import TestEnvironment
from faults.injection_points import InjectionPoint
from faults.kafka.injection_points import Failpoint
from faults.kafka.injectors import FAULTS, StreamFault, kill_broker, stop_broker
from faults.kafka.scenario import StreamScenario, configure_workers
from faults.kafka.stream import StreamConfiguration, StreamWorkload
from faults.scenario import RUN_TIMEOUT
from harness import Kafka
from harness.stream_targets import StreamTarget

NONTRANSACTIONAL_FAULTS = [fault for fault in FAULTS.values() if fault.failpoints]

_CONFIGURATIONS = [
    StreamConfiguration(follow, load_path, has_merge_table)
    for has_merge_table, load_path, follow in itertools.product(
        (True, False), ("copy", "segments", "native"), (True, False)
    )
]


@dataclass(frozen=True)
class Schedule:
    fault: StreamFault
    configuration: StreamConfiguration
    injection_point: InjectionPoint | Failpoint
    # How many times the run passes `injection_point` before the fault.
    skip: int = 0
    # Whether the faulted run is the one that creates the tables.
    is_first_run: bool = False
    seed: int = 0

    @classmethod
    def from_seed(cls, seed: int) -> Schedule:
        """For Greenplum. Any 168 consecutive seeds combine each fault with every configuration."""
        cycle, index = divmod(seed, len(FAULTS))
        fault = list(FAULTS.values())[index]
        configuration = _CONFIGURATIONS[(cycle + index) % len(_CONFIGURATIONS)]
        generator = random.Random(f"kafka schedule {seed}")
        skip = generator.randrange(8) if configuration.follow else 0
        return cls(
            fault, configuration, generator.choice(fault.injection_points), skip, generator.random() < 0.25, seed
        )

    @classmethod
    def from_nontransactional_seed(cls, seed: int) -> Schedule:
        """For ClickHouse and file targets. Consecutive seeds cycle through the faults, with and without `--follow`."""
        cycle, index = divmod(seed, len(NONTRANSACTIONAL_FAULTS))
        fault = NONTRANSACTIONAL_FAULTS[index]
        # Every failpoint comes after the fetch, when a bounded run no longer needs the broker.
        follow = (cycle + index) % 2 == 0 or fault.inject in (kill_broker, stop_broker)
        configuration = StreamConfiguration(follow, has_merge_table=False)
        generator = random.Random(f"kafka nontransactional schedule {seed}")
        # A batch reaches each failpoint at least once for each of its two tables.
        skip = generator.randrange(8 if follow else 2)
        return cls(fault, configuration, generator.choice(fault.failpoints), skip, generator.random() < 0.25, seed)

    def __str__(self) -> str:
        return f"seed{self.seed}-{self.fault.name}-{self.injection_point.name}-{self.configuration}"

    def run(self, environment: TestEnvironment, kafka: Kafka, target: StreamTarget) -> None:
        with StreamWorkload(kafka, target, self.configuration) as stream:
            initial_staging_objects = set(target.list_staging_objects())
            if target.is_transactional or not self.is_first_run:
                configure_workers(environment, target)
            if not self.is_first_run:
                _load_without_faults(environment, stream)

            scenario = StreamScenario(environment, stream, self.injection_point, skip=self.skip, seed=self.seed)
            self.fault.inject(scenario)
            environment.restore()
            if not self.configuration.follow:
                # Resubmitting a finished run id must not load newer messages.
                expected_hash = stream.verify_target()
                stream.send_messages(100)
                scenario.resubmit_run()
                assert stream.verify_target() == expected_hash

            # The offsets that the faulted run saved must be correct, even after paused processes have resumed.
            _load_without_faults(environment, stream)
            assert set(target.list_staging_objects()) <= initial_staging_objects


def _load_without_faults(environment: TestEnvironment, stream: StreamWorkload) -> None:
    end_offsets = stream.send_messages(100)
    tables = environment.cluster.submit(stream.job, timeout=RUN_TIMEOUT).expect().report["tables"]
    assert {table["load_path"] for table in tables} == {stream.configuration.load_path}
    stream.verify_target(end_offsets)
