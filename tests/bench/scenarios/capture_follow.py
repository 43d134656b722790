import math
import statistics
import threading
import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import batched
from typing import Any

from bench.capture import workload
from bench.capture.replica import Replica, expect_no_snapshot
from bench.capture.workload import CHANGES_PER_TRANSACTION
from bench.ddl_counter import count_ddl
from bench.relation_sizes import Sizes, format_size_table, get_metadata_sizes, sum_kibibytes
from bench.results import divide, format_markdown, format_number
from bench.runner import Runner
from bench.table import connect_for_check
from harness import BackgroundCommand, Process, resource_usage

# The table has as many accounts as the workload makes changes in this time: 1 M at the default rate.
_ACCOUNT_COUNT_SECONDS = 200
_PERIOD_COUNT = 10
# With the 50 ms of `Process.wait_for`, the target is polled ten times a second.
_EXTRA_POLL_DELAY = 0.05
_WAL_SAMPLES_PER_PERIOD = 20
_CATCH_UP_TIMEOUT = 600
_RETAINED_WAL_QUERY = "select pg_current_wal_lsn() - restart_lsn from pg_replication_slots where slot_name = %s"


@dataclass(frozen=True)
class _Period:
    """A tenth of the run. `sizes` and `peak_mb` are sampled at `end_time`."""

    end_time: float
    retained_megabytes: Sequence[float]
    sizes: Sizes
    peak_mb: float
    latencies: list[float] = field(default_factory=list)


def benchmark_capture_follow(runner: Runner) -> None:
    """`run --follow` under steady pgbench transactions: time until visible, the catalogue, and the retained WAL."""
    environment, options, target = runner.environment, runner.options, runner.environment.warehouse
    title = f"--follow at {options.rate:,} changes a second for {options.seconds} s"
    if "run" not in options.contenders or not options.rounds or not runner.is_selected(title):
        return
    print(f"\n## {title} (PostgreSQL to {target}; commit_interval: {options.commit_interval}s)\n", flush=True)
    with environment.start_capture_source() as source, count_ddl(target.database) as count_new_ddl:
        account_count = options.rate * _ACCOUNT_COUNT_SECONDS
        replica = Replica(environment, source, workload.create_pgbench_tables(source.database, account_count))
        replica.job["commit_interval"] = f"{options.commit_interval}s"
        replica.load_snapshot()
        run = environment.start_run(replica.job, "--follow")
        monitor = _FollowMonitor(replica, run)
        # The first batch may create staging tables, so it precedes the baseline.
        monitor.warm_up(options.rate)
        source.flush()
        target.flush()
        count_new_ddl()
        sizes_before = get_metadata_sizes(target)
        processes: dict[str, list[Process | None]] = {
            "loader": [run],
            "source": [source.server],
            "target": [target.server, *target.segments],
        }

        def get_cpu_seconds() -> list[float]:
            return [
                sum(resource_usage.get_server_cpu_seconds(process.pid) for process in group if process)
                for group in processes.values()
            ]

        started, cpu_before = time.time(), get_cpu_seconds()
        rate, periods = monitor.run_workload(options.rate, options.seconds)
        cores = [
            (end - start) / (time.time() - started) for start, end in zip(cpu_before, get_cpu_seconds(), strict=True)
        ]
        ddl_count, sizes_after = count_new_ddl(), get_metadata_sizes(target)
        peak_mb = resource_usage.get_peak_memory_mb(run.pid)
        run.interrupt()
        expect_no_snapshot(run.wait_for_result(_CATCH_UP_TIMEOUT).expect())
        replica.check_tables(replica.compute_source_digests())
        monitor.add_latencies(started, periods)
        replica.drop_tables()

    latencies = [latency for period in periods for latency in period.latencies]
    rows = [
        ["Figure", "Value"],
        ["Changes", f"{len(latencies) * CHANGES_PER_TRANSACTION:,}, at {rate:,.0f} a second"],
        ["Seconds from commit until visible: median", format_number(_get_quantile(latencies, 0.5))],
        ["The same: 99th percentile", format_number(_get_quantile(latencies, 0.99))],
        ["The same: maximum", format_number(max(latencies))],
        ["DDL statements after the first batch", str(ddl_count)],
        [f"Cores used, with the workload and the polls: {', '.join(processes)}", ", ".join(map(format_number, cores))],
        ["Loader: peak MB", format_number(peak_mb)],
    ]
    tables = format_markdown(rows), _format_period_table(started, periods), format_size_table(sizes_before, sizes_after)
    print(*tables, sep="\n\n", flush=True)
    runner.check_at_least(0.99, "capture-follow: the workload's rate, as a share of --rate", rate / options.rate)
    runner.check_at_most(
        2,
        "capture-follow: commit intervals until 99% of changes are visible",
        divide(_get_quantile(latencies, 0.99), options.commit_interval),
    )
    growth = sum_kibibytes(sizes_after["pg_catalog"]) - sum_kibibytes(sizes_before["pg_catalog"])
    runner.check_at_most(0, "capture-follow: growth of the catalogue in KiB", growth)
    # A slot's restart_lsn advances about every 15 s, so single samples vary widely.
    first_half, second_half = (
        statistics.median(sample for period in half for sample in period.retained_megabytes)
        for half in (periods[: _PERIOD_COUNT // 2], periods[_PERIOD_COUNT // 2 :])
    )
    runner.check_at_most(
        1.25,
        "capture-follow: median retained WAL in the second half, as a multiple of the first half's",
        divide(second_half, first_half),
    )
    runner.check_below(300, "capture-follow: peak memory in MB", peak_mb)


class _FollowMonitor:
    """Polls the newest transaction in the target's `branches`, which is small and commits with the other tables."""

    def __init__(self, replica: Replica, run: BackgroundCommand) -> None:
        self._replica = replica
        self._run = run
        self._transaction_count = 0
        # The highest `hid` at each poll, and the time at which that poll ended.
        self._observations: list[tuple[int, float]] = []

    def warm_up(self, rate: int) -> None:
        """Writes for one second, and waits until the changes are visible."""
        self._write_transactions(rate, 1, threading.Event())
        self._poll_until_visible([])

    def run_workload(self, rate: int, seconds: int) -> tuple[float, list[_Period]]:
        """Returns the actual rate of changes and the samples, once the last transaction is visible."""
        stop_event, started = threading.Event(), time.time()
        with ThreadPoolExecutor() as executor:
            writer = executor.submit(self._write_transactions, rate, seconds, stop_event)
            # Reading the sizes is slow, and must not delay the WAL samples until the workload has ended.
            wal_sampler = executor.submit(self._sample_retained_megabytes, seconds, stop_event)
            size_sampler = executor.submit(self._sample_sizes, seconds, stop_event)
            try:
                self._poll_until_visible([writer, wal_sampler, size_sampler], 2 * seconds)
            finally:
                stop_event.set()
        samples = zip(
            batched(wal_sampler.result(), _WAL_SAMPLES_PER_PERIOD, strict=True), size_sampler.result(), strict=True
        )
        return writer.result(), [
            _Period(started + seconds * number / _PERIOD_COUNT, retained_megabytes, sizes, peak_mb)
            for number, (retained_megabytes, (sizes, peak_mb)) in enumerate(samples, start=1)
        ]

    def add_latencies(self, since: float, periods: Sequence[_Period]) -> None:
        """Adds the latency of each transaction that committed at or after `since` to the period of its commit."""
        end_times = [period.end_time for period in periods[:-1]]
        query = "select hid, extract(epoch from mtime)::float8 from history"
        for history_id, commit_time in self._replica.source.database.fetch_rows(query):
            if commit_time >= since:
                _, visible_time = self._observations[bisect_left(self._observations, (history_id, 0))]
                periods[bisect_left(end_times, commit_time)].latencies.append(visible_time - commit_time)

    def _poll_until_visible(self, tasks: Sequence[Future[Any]], task_timeout: float = 0) -> None:
        """Polls the target until `tasks` are done and the last transaction is visible."""
        with connect_for_check(self._replica.schema) as connection:

            def poll() -> bool:
                time.sleep(_EXTRA_POLL_DELAY)
                are_tasks_done = all(task.done() for task in tasks)
                [(history_id,)] = connection.execute("select max(last_hid) from branches")
                self._observations.append((history_id, time.time()))
                return are_tasks_done and history_id >= self._transaction_count

            self._run.wait_for(poll, "the last transaction to be visible", task_timeout + _CATCH_UP_TIMEOUT)

    def _write_transactions(self, rate: int, seconds: int, stop_event: threading.Event) -> float:
        transaction_rate = rate / CHANGES_PER_TRANSACTION
        with workload.connect_writer(self._replica.source.database) as connection:
            written_count, started = 0, time.monotonic()
            while written_count < math.ceil(transaction_rate * seconds) and not stop_event.wait(0.01):
                due_count = math.ceil(transaction_rate * min(seconds, time.monotonic() - started)) - written_count
                workload.run_transactions(connection, due_count)
                written_count += due_count
                self._transaction_count += due_count
            return written_count * CHANGES_PER_TRANSACTION / (time.monotonic() - started)

    def _sample_retained_megabytes(self, seconds: int, stop_event: threading.Event) -> list[float]:
        with self._replica.source.database.connect() as connection:
            return [
                float(retained_bytes) / 1e6
                for _ in _wait_for_sample_times(_PERIOD_COUNT * _WAL_SAMPLES_PER_PERIOD, seconds, stop_event)
                for (retained_bytes,) in connection.execute(_RETAINED_WAL_QUERY, [self._replica.name])
            ]

    def _sample_sizes(self, seconds: int, stop_event: threading.Event) -> list[tuple[Sizes, float]]:
        """Returns the metadata sizes and the loader's peak memory in MB, for each period."""
        return [
            (get_metadata_sizes(self._replica.target), resource_usage.get_peak_memory_mb(self._run.pid))
            for _ in _wait_for_sample_times(_PERIOD_COUNT, seconds, stop_event)
        ]


def _wait_for_sample_times(sample_count: int, seconds: int, stop_event: threading.Event) -> Iterator[None]:
    """Yields `sample_count` times, evenly spaced over `seconds`, unless `stop_event` is set."""
    started = time.monotonic()
    for number in range(1, sample_count + 1):
        if stop_event.wait(started + seconds * number / sample_count - time.monotonic()):
            return
        yield


def _get_quantile(values: Sequence[float], quantile: float) -> float | None:
    return sorted(values)[math.ceil(quantile * len(values)) - 1] if values else None


def _format_period_table(started: float, periods: Sequence[_Period]) -> str:
    header = ["Until s", "Latency s: median", "99th percentile", "Retained WAL MB: median", "Maximum"]
    rows = [[*header, "Catalogue KiB", "Ledger KiB", "Loader peak MB"]]
    for period in periods:
        figures = [
            period.end_time - started,
            _get_quantile(period.latencies, 0.5),
            _get_quantile(period.latencies, 0.99),
            statistics.median(period.retained_megabytes),
            max(period.retained_megabytes),
            sum_kibibytes(period.sizes["pg_catalog"]),
            sum_kibibytes(period.sizes["tailrace"]),
            period.peak_mb,
        ]
        rows.append(list(map(format_number, figures)))
    return format_markdown(rows)
