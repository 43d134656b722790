import itertools
import sys
import time

from bench.benchmark_case import BenchmarkCase, expect_equal
from bench.capture import workload
from bench.capture.replica import Replica, expect_no_snapshot
from bench.results import divide
from bench.runner import Runner
from harness import Result
from harness.resource_usage import Command

_UPDATE_COUNT = 800
_DELETE_COUNT = 100
_INSERT_COUNT = 100
_CHANGE_COUNT = _UPDATE_COUNT + _DELETE_COUNT + _INSERT_COUNT
# CPU time is counted in ticks of 10 ms, so a stable median needs more rounds.
_REPEAT = 3
_MAX_COST_RATIO = 1.5


def benchmark_capture_apply(runner: Runner) -> None:
    """The cost of applying 1,000 changes from the WAL, by the size of the table."""
    environment, options = runner.environment, runner.options
    title = f"Applying {_CHANGE_COUNT:,} changes"
    if "run" not in options.contenders or not options.rounds or not runner.is_selected(title):
        return
    started = time.monotonic()
    with environment.start_capture_source() as source:
        # All tables are filled before any slot exists, so that no slot has to read the WAL of a fill.
        tables = {
            row_count: workload.create_accounts(source.database, row_count, f"accounts_{row_count}", filler="null")
            for row_count in options.table_rows
        }
        cases, replicas = [], []
        for row_count, table in tables.items():
            replica = Replica(environment, source, [table])
            replica.load_snapshot()
            replicas.append(replica)
            changes = _ScatteredChanges(replica, row_count)
            cases.append(BenchmarkCase("run", changes.prepare, changes.check, f"{row_count:,} rows", _CHANGE_COUNT))
        print(f"set-up: {time.monotonic() - started:.0f} s", file=sys.stderr)
        results = runner.compare(title, source, environment.warehouse, cases, repeat=_REPEAT)
        for replica in replicas:
            replica.check_tables(replica.compute_source_digests())
            replica.drop_tables()

    def get_target_cpu(case: BenchmarkCase) -> float | None:
        source_cpu = results.get_median(case.name, "source_cpu")
        return None if source_cpu is None else results.get_database_cpu(case.name) - source_cpu

    smallest, largest = cases[0], cases[-1]
    ratios = {
        "wall time": results.get_ratio(largest.name, smallest.name),
        "source CPU": results.get_ratio(largest.name, smallest.name, "source_cpu"),
        "target CPU": divide(get_target_cpu(largest), get_target_cpu(smallest)),
    }
    for metric, ratio in ratios.items():
        name = f"capture-apply: {metric} at {largest.workload}, as a multiple of that at {smallest.workload}"
        runner.check_at_most(_MAX_COST_RATIO, name, ratio)


class _ScatteredChanges:
    """Updates and deletes rows that are spread evenly over the table, and inserts new ones. No key changes twice."""

    def __init__(self, replica: Replica, row_count: int) -> None:
        self._replica = replica
        self._row_count = row_count
        self._table = replica.tables[0].name
        self._round_indexes = itertools.count()

    def prepare(self) -> Command:
        round_index = next(self._round_indexes)
        existing_count = _UPDATE_COUNT + _DELETE_COUNT
        existing_keys = [
            1 + round_index + index * (self._row_count // existing_count) for index in range(existing_count)
        ]
        deleted_keys = existing_keys[:: existing_count // _DELETE_COUNT]
        updated_keys = sorted(set(existing_keys) - set(deleted_keys))
        inserted_keys = [self._row_count + 1 + round_index * _INSERT_COUNT + index for index in range(_INSERT_COUNT)]
        statements = {
            f"update {self._table} set abalance = abalance + 1 where aid = any(%s::integer[])": updated_keys,
            f"delete from {self._table} where aid = any(%s::integer[])": deleted_keys,
            f"insert into {self._table} select unnest(%s::integer[]), 1, 0": inserted_keys,
        }
        with self._replica.source.database.connect() as connection:
            for statement, keys in statements.items():
                expect_equal(f"row count of {statement}", connection.execute(statement, [keys]).rowcount, len(keys))
        self._changed_keys = existing_keys + inserted_keys
        return self._replica.build_run_command()

    def check(self, result: Result) -> None:
        """Compares only the changed keys, to save time. The scenario compares all rows after the last round."""
        expect_no_snapshot(result.expect())
        condition = f"aid in ({', '.join(map(str, self._changed_keys))})"
        expected = self._replica.source.database.compute_checksum(self._table, where=condition)
        expect_equal(self._table, self._replica.schema.compute_checksum(self._table, where=condition), expected)
