"""One run of the workload's job on the cluster, with a batch suspended at an injection point."""

import json
import random
from pathlib import Path

from faults.environment import TestEnvironment
from faults.injection_points import InjectionPoint
from faults.kafka.injection_points import Failpoint
from faults.kafka.stream import StreamWorkload
from faults.scenario import RUN_TIMEOUT, SuspendedRun
from harness import Node, wait_until
from harness.stream_targets import StreamTarget

_FAILPOINTS_VARIABLE = "TAILRACE_FAILPOINTS"


class StreamScenario(SuspendedRun):
    """The run passes `injection_point` `skip` times before it is suspended."""

    def __init__(
        self,
        environment: TestEnvironment,
        stream: StreamWorkload,
        injection_point: InjectionPoint | Failpoint,
        *,
        skip: int = 0,
        seed: int = 0,
    ) -> None:
        self.stream = stream
        self.is_following = stream.configuration.follow
        self.initial_end_offsets = stream.send_messages()
        self._uses_proxy = isinstance(injection_point, InjectionPoint)
        run_id = f"{stream.name}-faulted"
        options = ["--follow"] if self.is_following else []
        if isinstance(injection_point, InjectionPoint):
            super().__init__(environment, stream.job, run_id, injection_point, options, skip=skip, seed=seed)
            return
        # The base constructor waits for a proxy breakpoint, which a failpoint does not have.
        self.environment = environment
        self.cluster = environment.cluster
        self.run_id = run_id
        self.random = random.Random(seed)
        self._job = stream.job
        self._options = options
        self.worker = self._run_to_failpoint(injection_point, skip + 1)

    def release(self) -> None:
        """Has no effect on a failpoint, whose sleep expires by itself."""
        if self._uses_proxy:
            super().release()

    def check_succeeds(self) -> None:
        if not self.is_following:
            assert self.client.wait_for_result(RUN_TIMEOUT).expect().report["state"] == "succeeded"
            self.stream.verify_target(self.initial_end_offsets)
            return
        # The run must recover without intervention, and load messages that were produced after the fault.
        end_offsets = self.stream.send_messages(100)
        self.client.wait_for(
            lambda: self.stream.has_reached(end_offsets), f"the run to reach the offsets {end_offsets}", RUN_TIMEOUT
        )
        self.cluster.call("cancel", self.run_id, timeout=RUN_TIMEOUT).expect()
        self.client.wait_for_result(RUN_TIMEOUT).expect()
        self.stream.verify_target(end_offsets)

    def resubmit_run(self) -> None:
        """Submits the same run id again, and checks that it succeeds."""
        self.client = self.start_client()
        self.check_succeeds()

    def _run_to_failpoint(self, failpoint: Failpoint, hit_number: int) -> Node:
        """Submits the job, and returns the first worker that triggers `failpoint`."""
        configure_workers(self.environment, self.stream.target, f"{failpoint.name}={failpoint.action}@{hit_number}")
        # A worker's log includes the output of its earlier processes.
        log_lengths = {worker: len(worker.log) for worker in self.cluster.workers}

        def list_triggered_workers() -> list[Node]:
            message = f"failpoint {failpoint.name}: "
            return [worker for worker, length in log_lengths.items() if message in worker.log[length:]]

        self.client = self.start_client()
        wait_until(
            lambda: list_triggered_workers() or not self.client.is_running,
            f"a worker to reach {failpoint}",
            RUN_TIMEOUT,
        )
        workers = list_triggered_workers()
        assert workers, f"the run exited before hit {hit_number} of {failpoint}: {self.client.wait_for_result()}"
        return workers[0]


def configure_workers(environment: TestEnvironment, target: StreamTarget, failpoints: str = "") -> None:
    """Restarts the workers with the connection of `target` and with `failpoints`, if either requires a restart."""
    # Each worker already has its own connection to the warehouse, through the proxy.
    added_connections = {} if target.is_transactional else {target.connection_name: target.connection}
    for worker in environment.cluster.workers:
        path_index = worker.command.index("--connections") + 1
        old_connections = json.loads(Path(worker.command[path_index]).read_text())
        new_connections = old_connections | added_connections
        if failpoints or worker.env.get(_FAILPOINTS_VARIABLE) or new_connections != old_connections:
            worker.terminate()
            worker.command[path_index] = str(environment.tailrace.write_connections_file(new_connections))
            worker.env[_FAILPOINTS_VARIABLE] = failpoints
            worker.start()
    environment.cluster.wait_ready()
