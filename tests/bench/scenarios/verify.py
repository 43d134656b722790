import re

from bench.benchmark_case import BenchmarkCase, WrongResultError
from bench.loads import Load, build_case
from bench.runner import Runner
from bench.sinks import FullTable
from bench.sources import create_postgres_source
from harness import Result
from harness.resource_usage import Command


def benchmark_verify(runner: Runner) -> None:
    """Finding one changed value in lineitem, versus loading it again."""
    environment, target = runner.environment, runner.environment.warehouse
    source = create_postgres_source(environment, runner.rows)
    sink, rows = FullTable(environment, target, source), source.table.rows
    load = Load(source, sink)
    # Avoids the first, middle and last keys, which the output could contain as range bounds.
    order_key = environment.persistent_source.database.fetch_value(
        f"select l_orderkey from {source.name} order by 1 offset {rows * 7 // 19} limit 1"
    )

    def prepare() -> Command:
        sink.fill()
        target.database.execute(
            f"update {sink.name} set l_tax = l_tax + 0.01 where l_orderkey = {order_key} and l_linenumber = 1"
        )
        return environment.build_tailrace_command("verify", load.build_job())

    def check(result: Result) -> None:
        result.expect(1)
        if not re.search(rf"\b{order_key}\b", result.stdout + result.stderr):
            raise WrongResultError(f"verify did not name order {order_key}: {result}")

    cases = [build_case(environment, tool, load, "reload") for tool in ("psql", "run")]
    cases.append(BenchmarkCase("run", prepare, check, "verify", rows))
    results = runner.compare(f"One changed value among {rows:,} rows", source.location, target, cases)
    runner.check_below(
        1, "verify: wall time, as a share of a reload's", results.get_ratio("verify (run)", "reload (run)")
    )
