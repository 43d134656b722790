"""One run of the workload's job on the cluster, with a snapshot or a batch suspended at an injection point."""

from faults.capture.bank import CaptureWorkload
from faults.environment import TestEnvironment
from faults.injection_points import InjectionPoint
from faults.scenario import RUN_TIMEOUT, SuspendedRun
from harness import BackgroundCommand


class CaptureScenario(SuspendedRun):
    """The run passes `injection_point` `skip` times before it is suspended."""

    def __init__(
        self,
        environment: TestEnvironment,
        bank: CaptureWorkload,
        injection_point: InjectionPoint,
        *,
        skip: int = 0,
        seed: int = 0,
    ) -> None:
        self.bank = bank
        self.is_following = bank.configuration.follow
        self.source_before = bank.make_transfers()
        self._table_to_rewrite = bank.configuration.rewritten_table
        options = ["--follow"] if self.is_following else []
        super().__init__(environment, bank.job, f"{bank.name}-faulted", injection_point, options, skip=skip, seed=seed)

    def start_client(self) -> BackgroundCommand:
        client = super().start_client()
        if table := self._table_to_rewrite:
            self._table_to_rewrite = None
            self._wait_for_new_transfer(client)
            self.bank.rewrite_table(table)
        return client

    def check_succeeds(self) -> None:
        if not self.is_following:
            assert self.client.wait_for_result(RUN_TIMEOUT).expect().report["state"] == "succeeded"
            self.bank.verify_target(at_least=self.source_before)
            return
        # The run must recover without intervention, and load transfers that were made after the fault.
        transfer = self._wait_for_new_transfer(self.client)
        self.cluster.call("cancel", self.run_id, timeout=RUN_TIMEOUT).expect()
        self.client.wait_for_result(RUN_TIMEOUT).expect()
        self.bank.verify_target(at_least=transfer)

    def resubmit_run(self) -> None:
        """Submits the same run id again, and checks that it succeeds."""
        self.client = self.start_client()
        self.check_succeeds()

    def _wait_for_new_transfer(self, client: BackgroundCommand) -> int:
        transfer = self.bank.make_transfers()
        client.wait_for(lambda: self.bank.has_reached(transfer), f"the run to reach transfer {transfer}", RUN_TIMEOUT)
        return transfer
