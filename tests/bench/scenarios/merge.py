import itertools
from functools import partial

from bench.benchmark_case import BenchmarkCase, expect_equal
from bench.environment import BenchmarkEnvironment
from bench.loads import build_case, build_first_load
from bench.runner import Runner
from bench.sources import create_postgres_source, get_tpch_scale
from bench.table import compute_digest
from harness import Job, Result, load_lineitem
from harness.resource_usage import Command

_SOURCE = "public.changing_lineitem"


def benchmark_merge(runner: Runner) -> None:
    """Merging 1% changed rows of lineitem, found by an indexed cursor, versus a full load."""
    environment = runner.environment
    full_load, changes = (
        build_first_load(create_postgres_source(environment, runner.rows), environment.warehouse),
        _MergeWorkload(environment, runner.rows),
    )
    cases = [build_case(environment, tool, full_load, "full load") for tool in ("psql", "run")]
    cases += [BenchmarkCase(tool, partial(changes.prepare, tool), changes.check, "merge") for tool in ("run", "submit")]
    results = runner.compare(
        f"Merging 1% of {full_load.table.rows:,} rows", environment.source, environment.warehouse, cases
    )
    runner.check_below(
        0.2, "merge of 1%: wall time, as a share of a full load's", results.get_ratio("merge (run)", "full load (run)")
    )


class _MergeWorkload:
    """A lineitem table with an `updated_at` column, and the merge target that Tailrace creates for it."""

    def __init__(self, environment: BenchmarkEnvironment, rows: int) -> None:
        self._environment = environment
        self._remainders = itertools.cycle(range(100))
        self._loaded = False
        entry = {"from": _SOURCE, "mode": "merge", "cursor": "updated_at"}
        self._job: Job = {"target": environment.warehouse.name, "tables": [entry]}
        load_lineitem(environment.source.database, get_tpch_scale(rows), "unchanged_lineitem", primary_key=False)
        environment.source.database.execute(f"""
            create table {_SOURCE} as
                select *, timestamptz '2020-01-01 00:00+00' + l_orderkey * interval '1 s' as updated_at
                from unchanged_lineitem;
            drop table unchanged_lineitem;
            alter table {_SOURCE} add primary key (l_orderkey, l_linenumber);
            create index on {_SOURCE} (updated_at);
            analyze {_SOURCE}
        """)

    def prepare(self, tool: str) -> Command:
        command = self._environment.build_tailrace_command(tool, self._job, "--json")
        if not self._loaded:
            self._environment.run_untimed(command)
            self._loaded = True
        # Selects by `l_partkey`, so that the changed rows are spread over the whole table.
        self._environment.source.database.execute(f"""
            update {_SOURCE} set l_quantity = l_quantity + 1, updated_at = clock_timestamp()
            where l_partkey % 100 = {next(self._remainders)}
        """)
        self._environment.source.database.execute(f"vacuum analyze {_SOURCE}")
        return command

    def check(self, result: Result) -> None:
        result.expect()
        expect_equal(
            _SOURCE,
            compute_digest(self._environment.warehouse.database, _SOURCE),
            compute_digest(self._environment.source.database, _SOURCE),
        )
