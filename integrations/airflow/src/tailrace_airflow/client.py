"""An asynchronous gRPC client that discovers a cluster's leader, and reconnects when the leader changes."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import grpc

from tailrace_airflow import contract
from tailrace_airflow.errors import InvalidRequestError, RunIdTaken, TailraceError, UnknownRun, UnsupportedCluster
from tailrace_airflow.progress import ProgressTracker
from tailrace_airflow.reports import Report
from tailrace_airflow.settings import Address, Settings

T = TypeVar("T")

PING_TIMEOUT_SECONDS = 3
CALL_TIMEOUT_SECONDS = 30
# The leader sends several updates a second, so a stream that is idle this long has a paused or unreachable leader.
STREAM_IDLE_TIMEOUT_SECONDS = 5
# Replaces `connect_timeout` once a run is in progress. It is long enough for all coordinators to restart.
RECONNECT_TIMEOUT_SECONDS = 600
RETRY_DELAY_SECONDS = 0.2
MAX_CALL_ATTEMPTS = 5
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", 128 << 20),
    # A shared subchannel would keep its reconnect backoff, and stay connected to one coordinator of a load balancer.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
]


@dataclass(frozen=True)
class Submission:
    """The fields of `SubmitRequest` in proto/coordinator.proto.

    :param job: the text of a job file.
    :param action: an `Action` in lower case and without its prefix, such as "plan". Empty means "load".
    """

    run_id: str
    job: str
    params: Mapping[str, str] = field(default_factory=dict)
    tables: Sequence[str] = ()
    adopt: bool = False
    full_refresh: bool = False
    action: str = ""
    offsets: str = ""
    backfill: bool = False


class _LeaderUnavailableError(Exception):
    """A transient failure: the caller must rediscover the leader and retry."""


class Client:
    """An async context manager. Every call is idempotent, so an interrupted call is retried on the next leader."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._metadata = [("authorization", f"Bearer {settings.token}")] if settings.token else []
        self._connect_timeout = settings.connect_timeout
        self._leader_channel: Any = None

    async def submit_run(self, submission: Submission) -> None:
        fields = {name: value for name, value in vars(submission).items() if value}
        fields["action"] = _parse_action(submission.action)
        await self._call_leader(lambda channel: self._call_unary(channel, "Submit", CALL_TIMEOUT_SECONDS, **fields))

    async def cancel_run(self, run_id: str) -> None:
        await self._call_leader(
            lambda channel: self._call_unary(channel, "Cancel", CALL_TIMEOUT_SECONDS, run_id=run_id)
        )

    async def count_workers(self) -> int:
        response = await self._call_leader(
            lambda channel: self._call_unary(channel, "ListWorkers", CALL_TIMEOUT_SECONDS)
        )
        return len(response.workers)

    async def wait_for_run(self, run_id: str, log: Callable[[str], None]) -> Report:
        """Passes progress messages to `log` until the run ends, and returns its report."""

        async def open_stream(channel: Any) -> tuple[Any, Any]:
            method = contract.get_method("Watch")
            stub = channel.unary_stream(
                method.path, method.request_class.SerializeToString, method.response_class.FromString
            )
            stream = stub(method.request_class(run_id=run_id), metadata=self._metadata)
            return stream, await _read_update(stream, CALL_TIMEOUT_SECONDS)

        tracker = ProgressTracker(log)
        while True:
            stream, first_update = await self._call_leader(open_stream)
            self._connect_timeout = max(self._connect_timeout, RECONNECT_TIMEOUT_SECONDS)
            tracker.apply_update(first_update)
            try:
                while not tracker.is_finished:
                    tracker.apply_update(await _read_update(stream, STREAM_IDLE_TIMEOUT_SECONDS))
                return tracker.report
            except _LeaderUnavailableError as error:
                log(f"lost the connection to the leader ({error}); reconnecting")
                await self._close_channel()

    async def submit_and_wait(self, submission: Submission, log: Callable[[str], None]) -> Report:
        """Submits a run and waits for it. Resubmits it if the cluster loses its record, as when etcd is wiped."""
        while True:
            await self.submit_run(submission)
            try:
                return await self.wait_for_run(submission.run_id, log)
            except UnknownRun:
                log(f"the cluster has no record of the run {submission.run_id}; resubmitting it")
                await asyncio.sleep(RETRY_DELAY_SECONDS)

    async def _call_leader(self, call: Callable[[Any], Awaitable[T]]) -> T:
        for _ in range(MAX_CALL_ATTEMPTS):
            self._leader_channel = self._leader_channel or await self._find_leader()
            try:
                return await call(self._leader_channel)
            except _LeaderUnavailableError as error:
                last_error = str(error)
                await self._close_channel()
        raise TailraceError(f"the call to the leader failed after {MAX_CALL_ATTEMPTS} attempts: {last_error}")

    async def _find_leader(self) -> Any:
        """Returns a channel to the leader. Pings all addresses concurrently, since any may be down or a follower.

        UNIMPLEMENTED from one address stops the retries, but not the pings in flight: during a rolling upgrade,
        another address may be an upgraded leader.
        """
        deadline = time.monotonic() + self._connect_timeout
        errors: list[str] = []
        version_error: UnsupportedCluster | None = None

        def should_retry() -> bool:
            return version_error is None and time.monotonic() <= deadline

        tasks = [asyncio.create_task(self._connect(address, should_retry)) for address in self._settings.addresses]
        try:
            for completed_task in asyncio.as_completed(tasks):
                try:
                    return await completed_task
                except UnsupportedCluster as error:
                    version_error = error
                except _LeaderUnavailableError as error:
                    errors.append(str(error))
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        if version_error:
            raise version_error
        hint = "check that the Airflow connection lists every coordinator, and its TLS extras"
        raise TailraceError(f"cannot reach a leading coordinator ({'; '.join(errors)}); {hint}")

    async def _connect(self, address: Address, should_retry: Callable[[], bool]) -> Any:
        """Returns a channel to `address` once a Ping succeeds, which it does only on the leader."""
        while True:
            channel = self._open_channel(address)
            try:
                await self._call_unary(channel, "Ping", PING_TIMEOUT_SECONDS)
                return channel
            except BaseException as error:
                await channel.close()
                if isinstance(error, UnsupportedCluster):
                    raise UnsupportedCluster(f"{address.authority}: {error}") from None
                if not isinstance(error, _LeaderUnavailableError):
                    raise
                if not should_retry():
                    raise _LeaderUnavailableError(f"{address.authority}: {error}") from None
            await asyncio.sleep(RETRY_DELAY_SECONDS)

    def _open_channel(self, address: Address) -> Any:
        # The explicit scheme keeps gRPC from parsing a host name such as "unix" as a scheme.
        target = f"dns:///{address.authority}"
        if not address.is_tls:
            return grpc.aio.insecure_channel(target, CHANNEL_OPTIONS)
        settings = self._settings
        credentials = grpc.ssl_channel_credentials(settings.tls_ca, settings.tls_key, settings.tls_cert)
        return grpc.aio.secure_channel(target, credentials, CHANNEL_OPTIONS)

    async def _call_unary(self, channel: Any, method_name: str, timeout: float, **fields: object) -> Any:
        method = contract.get_method(method_name)
        stub = channel.unary_unary(
            method.path, method.request_class.SerializeToString, method.response_class.FromString
        )
        try:
            return await stub(method.request_class(**fields), timeout=timeout, metadata=self._metadata)
        except grpc.aio.AioRpcError as error:
            raise _convert_rpc_error(error) from None

    async def _close_channel(self) -> None:
        channel = self._leader_channel
        self._leader_channel = None
        if channel:
            await channel.close()

    async def __aenter__(self) -> "Client":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._close_channel()


def _parse_action(action: str) -> int:
    """Returns the number of an `Action`."""
    numbers = {name: number for number, name in contract.get_enum_names("Action").items()}
    name = action or "load"
    if name not in numbers:
        raise InvalidRequestError(f"unknown action {action!r}; use one of: {', '.join(numbers)}")
    return numbers[name]


async def _read_update(stream: Any, timeout: float) -> Any:
    try:
        update = await asyncio.wait_for(stream.read(), timeout)
    except asyncio.TimeoutError:
        raise _LeaderUnavailableError(f"the Watch stream sent no update for {timeout} seconds") from None
    except grpc.aio.AioRpcError as error:
        raise _convert_rpc_error(error) from None
    if update is grpc.aio.EOF:
        raise _LeaderUnavailableError("the Watch stream closed before the run ended")
    return update


def _convert_rpc_error(error: Any) -> Exception:
    match error.code().name:
        case "INVALID_ARGUMENT":
            return InvalidRequestError(error.details())
        case "ALREADY_EXISTS":
            return RunIdTaken(error.details())
        case "NOT_FOUND":
            return UnknownRun(error.details())
        case "UNAUTHENTICATED":
            return TailraceError("the coordinator refused the token; set it as the Airflow connection's password")
        case "UNIMPLEMENTED":
            return UnsupportedCluster(
                f"the server does not implement {contract.SERVICE}, which this provider requires; "
                "upgrade the cluster to the provider's version of Tailrace"
            )
        case "FAILED_PRECONDITION" | "OUT_OF_RANGE":
            return TailraceError(error.details())
        case _:
            return _LeaderUnavailableError(error.details())
