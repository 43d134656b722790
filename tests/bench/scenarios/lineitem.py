from functools import partial

from bench.environment import BenchmarkEnvironment
from bench.goals import check_faster_than_pipe, check_loader_cpu, check_speed_without_extension, check_speedup
from bench.loads import PACKAGED_LOADERS, TAILRACE_VARIANTS, Load, build_first_load, compare_tools
from bench.locations import DatabaseLocation
from bench.runner import Runner
from bench.sinks import FullTable
from bench.sources import create_postgres_source


def benchmark_lineitem(runner: Runner) -> None:
    """TPC-H lineitem from PostgreSQL into an empty table, versus all the peers."""
    create_load = partial(_build_lineitem_load, runner.environment, runner.environment.warehouse)
    results = compare_tools(runner, "lineitem", create_load, [*TAILRACE_VARIANTS, "psql", "gpfdist", *PACKAGED_LOADERS])
    check_speedup(runner, "lineitem", results, 2, PACKAGED_LOADERS)
    check_loader_cpu(runner, "lineitem", results, 1 / 8)
    check_faster_than_pipe(runner, "lineitem", results)
    check_speed_without_extension(runner, "lineitem", results)


def benchmark_reload(runner: Runner) -> None:
    """The same over as many old rows, versus a pipe with the same DELETE and VACUUM."""
    environment = runner.environment

    def create_load(rows: int) -> Load:
        source = create_postgres_source(environment, rows)
        return Load(source, FullTable(environment, environment.warehouse, source))

    results = compare_tools(runner, "lineitem, replacing as many", create_load, [*TAILRACE_VARIANTS, "psql"])
    check_faster_than_pipe(runner, "reload", results)


def benchmark_postgres(runner: Runner) -> None:
    """lineitem into plain PostgreSQL, versus the peers."""
    create_load = partial(_build_lineitem_load, runner.environment, runner.environment.postgres)
    check_speedup(
        runner,
        "postgres",
        compare_tools(runner, "lineitem", create_load, ["run", "submit", "psql", *PACKAGED_LOADERS]),
        2,
        PACKAGED_LOADERS,
    )


def benchmark_airflow(runner: Runner) -> None:
    """lineitem through the Airflow operator, versus `submit`."""
    create_load = partial(_build_lineitem_load, runner.environment, runner.environment.warehouse)
    compare_tools(runner, "lineitem, through the operator", create_load, ["submit", "airflow"])


def _build_lineitem_load(environment: BenchmarkEnvironment, target: DatabaseLocation, rows: int) -> Load:
    return build_first_load(create_postgres_source(environment, rows), target)
