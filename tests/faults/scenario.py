"""One cluster run, suspended at an injection point."""

import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from faults.bank import BankWorkload
from faults.environment import TestEnvironment
from faults.injection_points import NEW_STAGING, RANGE_READ, InjectionPoint
from harness import BackgroundCommand, Job

RUN_TIMEOUT = 60


class SuspendedRun(ABC):
    """Submits `job` with `options`, and returns when it is suspended.

    The first `skip` hits of `injection_point` are ignored.
    """

    def __init__(
        self,
        environment: TestEnvironment,
        job: Job,
        run_id: str,
        injection_point: InjectionPoint,
        options: Sequence[str] = (),
        *,
        skip: int = 0,
        holds_all: bool = False,
        seed: int = 0,
    ) -> None:
        self.environment = environment
        self.cluster = environment.cluster
        self.run_id = run_id
        self.injection_point = injection_point
        self.random = random.Random(seed)
        self._job = job
        self._options = options
        environment.reset_proxies()
        self.breakpoint = environment.add_breakpoint(injection_point, skip, holds_all=holds_all)
        self.client = self.start_client()
        self.connection = environment.wait_for_breakpoint(self.breakpoint, self.client)
        self.worker = environment.get_worker(self.connection.worker)

    def start_client(self) -> BackgroundCommand:
        return self.cluster.start_submit(self._job, "--run-id", self.run_id, *self._options)

    def choose_boolean(self) -> bool:
        return self.random.random() < 0.5

    def release(self) -> None:
        self.breakpoint.release()

    @abstractmethod
    def check_succeeds(self) -> None:
        """Waits for the run to succeed without intervention, and verifies the target."""


class Scenario(SuspendedRun):
    """A load of the bank."""

    def __init__(
        self,
        environment: TestEnvironment,
        bank: BankWorkload,
        injection_point: InjectionPoint,
        *,
        skip: int = 0,
        holds_all: bool = False,
        seed: int = 0,
    ) -> None:
        self.bank = bank
        self.target_before = bank.verify_target()
        self.source_before = bank.make_transfers()
        run_id = f"{bank.name}-{self.source_before}"
        super().__init__(environment, bank.job, run_id, injection_point, skip=skip, holds_all=holds_all, seed=seed)
        assert bool(environment.target_proxy.find_statements(NEW_STAGING)) == bank.configuration.staged
        if bank.configuration.parallel:
            assert environment.source_proxy.find_statements(RANGE_READ)

    def check_succeeds(self) -> None:
        assert self.wait_for_end()["state"] == "succeeded"
        self.check_loaded()

    def wait_for_end(self, code: int = 0) -> Any:
        """The table's report from `submit --wait`."""
        return self.client.wait_for_result(RUN_TIMEOUT).expect(code).table

    def submit_again(self) -> Any:
        return self.start_client().wait_for_result(RUN_TIMEOUT).expect().table

    def resume(self) -> None:
        """Completes a failed or cancelled run, choosing randomly between `retry` and a new `submit`."""
        if self.choose_boolean():
            self.cluster.call("retry", self.run_id, "--wait", timeout=RUN_TIMEOUT).expect()
        else:
            self.submit_again()

    def check_unchanged(self) -> None:
        assert self.bank.verify_target() == self.target_before
        assert self.bank.count_publishes(self.run_id) == 0

    def check_loaded(self) -> int | None:
        """Returns the last transfer that the target has."""
        last = self.bank.verify_target(at_least=self.source_before)
        assert self.bank.count_publishes(self.run_id) == 1
        return last
