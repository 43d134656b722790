from bench.loads import Load, build_case
from bench.results import divide
from bench.runner import Runner
from bench.sinks import EmptyTable
from bench.sources import create_postgres_source

_SCALE_FACTOR = 10


def benchmark_scale(runner: Runner) -> None:
    """Ten times the rows of lineitem: time and memory. Both sizes are staged, as the larger would be unasked."""
    environment = runner.environment
    sources = {
        "once": create_postgres_source(environment, runner.rows),
        "ten times": create_postgres_source(environment, _SCALE_FACTOR * runner.rows),
    }
    # At full size, this makes splits as large as the default does.
    keys = {"split_rows": runner.rows * 5 // 9}
    loads = {
        workload: Load(source, EmptyTable(environment.warehouse, source.table), keys)
        for workload, source in sources.items()
    }
    cases = [build_case(environment, "run", load, workload) for workload, load in loads.items()]
    results = runner.compare("lineitem, staged", environment.persistent_source, environment.warehouse, cases)
    # Truncates the large table to free disk space.
    loads["ten times"].sink.prepare()

    small, large = (case.name for case in cases)
    growth = divide(results.get_median(large), results.get_median(small))
    runner.check_at_most(_SCALE_FACTOR + 1, "scale: wall time of ten times the rows, as a multiple", growth)
    runner.check_below(200, "scale: peak memory in MB, of ten times the rows", results.get_median(large, "peak_mb"))
