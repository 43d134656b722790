import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial

from bench.benchmark_case import BenchmarkCase, expect_equal
from bench.capture import peers, workload
from bench.capture.replica import Digests, Replica, expect_no_snapshot
from bench.capture.workload import Backlog, SourceTable
from bench.locations import DatabaseLocation
from bench.results import Results, format_number
from bench.runner import Runner
from harness import Database, Result
from harness.resource_usage import Command


def benchmark_capture(runner: Runner) -> None:
    """A backlog of pgbench transactions and bulk updates from the WAL, versus Debezium and pg_recvlogical."""
    change_count = runner.options.changes
    results = _compare_consumers(
        runner,
        f"A backlog of {change_count:,} changes, half in pgbench transactions and half in bulk updates",
        ["run", "pg_recvlogical", "debezium"],
        change_count,
        lambda source: workload.create_pgbench_tables(source, workload.count_backlog_accounts(change_count)),
        workload.generate_mixed_backlog,
    )
    for peer, factor in (("debezium", 3), ("pg_recvlogical", 0.6)):
        runner.check_at_least(
            factor, f"capture: changes a second, as a multiple of those of {peer}", results.get_speedup("run", peer)
        )
    runner.check_below(300, "capture: peak memory in MB", results.get_median("run", "peak_mb"))


def benchmark_capture_transaction(runner: Runner) -> None:
    """One large transaction from the WAL: time and peak memory, versus pg_recvlogical."""
    row_count = runner.options.transaction_rows
    results = _compare_consumers(
        runner,
        f"One transaction that inserts {row_count:,} rows",
        ["run", "pg_recvlogical"],
        row_count,
        lambda source: [workload.create_accounts(source, 0)],
        workload.generate_large_transaction,
    )
    runner.check_below(300, "capture-transaction: peak memory in MB", results.get_median("run", "peak_mb"))


def _compare_consumers(
    runner: Runner,
    title: str,
    offered_tools: Sequence[str],
    change_count: int,
    create_tables: Callable[[Database], list[SourceTable]],
    generate_backlog: Callable[[Database, int], Backlog],
) -> Results:
    tools = [tool for tool in offered_tools if tool in runner.options.contenders]
    if "debezium" in tools:
        peers.install_debezium()
    if not tools or not runner.options.rounds or not runner.is_selected(title):
        return Results({})
    started = time.monotonic()
    with runner.environment.start_capture_source() as source:
        load = _BacklogLoad(runner, source, create_tables(source.database), tools, change_count, generate_backlog)
        print(f"set-up: {time.monotonic() - started:.0f} s", file=sys.stderr)
        cases = [
            BenchmarkCase(tool, partial(load.prepare, tool), partial(load.check, tool), rows=change_count)
            for tool in tools
        ]
        results = runner.compare(title, source, runner.environment.warehouse, cases)
    if load.jvm_startup_seconds:
        seconds = format_number(statistics.median(load.jvm_startup_seconds))
        print(f"\nDebezium {peers.DEBEZIUM_VERSION}: {seconds} s from the JVM's start to the first change.", flush=True)
    return results


class _BacklogLoad:
    """Creates a replica for each round of each of `tools`, and then generates one backlog for all of them."""

    def __init__(
        self,
        runner: Runner,
        source: DatabaseLocation,
        tables: Sequence[SourceTable],
        tools: Sequence[str],
        change_count: int,
        generate_backlog: Callable[[Database, int], Backlog],
    ) -> None:
        self.jvm_startup_seconds: list[float] = []
        self._environment = runner.environment
        self._change_count = change_count
        self._unused_replicas = {
            tool: [self._create_replica(tool, source, tables) for _ in range(runner.get_round_count(tool))]
            for tool in tools
        }
        self._backlog = generate_backlog(source.database, change_count)

    def prepare(self, tool: str) -> Command:
        self._replica = self._unused_replicas[tool].pop()
        if tool == "pg_recvlogical":
            return peers.build_recvlogical_command(self._replica, self._backlog.end_lsn)
        if tool == "debezium":
            return peers.build_debezium_command(self._replica, self._change_count, self._environment.directory)
        return self._replica.build_run_command()

    def check(self, tool: str, result: Result) -> None:
        result.expect()
        replica = self._replica
        if tool == "pg_recvlogical":
            is_drained = replica.source.database.fetch_value(
                "select confirmed_flush_lsn > %s::pg_lsn from pg_replication_slots where slot_name = %s",
                [self._backlog.last_change_lsn, replica.name],
            )
            expect_equal(f"slot {replica.name} is past {self._backlog.last_change_lsn}", is_drained, True)
        else:
            replica.check_tables(self._source_digests)
        if tool == "run":
            expect_no_snapshot(result)
        if tool == "debezium":
            self.jvm_startup_seconds.append(float(result.stdout.partition(peers.STARTUP_SECONDS)[2].split()[0]))
        replica.drop_tables()

    @cached_property
    def _source_digests(self) -> Digests:
        return self._replica.compute_source_digests()

    def _create_replica(self, tool: str, source: DatabaseLocation, tables: Sequence[SourceTable]) -> Replica:
        replica = Replica(self._environment, source, tables)
        if tool == "run":
            replica.load_snapshot()
        else:
            replica.create_slot()
        if tool == "debezium":
            replica.copy_tables()
        return replica
