from functools import cache

from bench.environment import BenchmarkEnvironment
from bench.goals import check_speedup
from bench.loads import TAILRACE_VARIANTS, Load, build_first_load, compare_tools
from bench.runner import Runner
from bench.sinks import FileSink, FullTable
from bench.sources import Source, create_jdbc_source, create_mariadb_source, create_postgres_source


def benchmark_mysql(runner: Runner) -> None:
    """lineitem from MariaDB, versus ConnectorX with ADBC, and Sling."""
    environment = runner.environment
    tools = [*TAILRACE_VARIANTS, "connectorx", "sling"]
    results = compare_tools(
        runner,
        "lineitem",
        lambda rows: build_first_load(create_mariadb_source(environment, rows), environment.warehouse),
        tools,
    )
    check_speedup(runner, "mysql", results, 2, ["connectorx"])


def benchmark_jdbc(runner: Runner) -> None:
    """lineitem through the JDBC bridge with PostgreSQL's driver, versus Spark with the same."""
    environment, title = runner.environment, "lineitem, through JDBC"
    _compile_bridge(runner)
    results = compare_tools(
        runner,
        title,
        lambda rows: build_first_load(create_jdbc_source(environment, rows), environment.warehouse),
        ["run", "spark"],
    )
    check_speedup(runner, "jdbc", results, 10, ["spark"])
    runner.check_below(512, "jdbc: peak memory of all the JVMs in MB", results.get_median("run", "jvm_mb"))


def benchmark_greenplum_out(runner: Runner) -> None:
    """lineitem out of Greenplum, into PostgreSQL and into Parquet; `copy` reads through the coordinator."""
    environment = runner.environment
    if not environment.warehouse.segments:
        return
    tools = ["run", "submit", "copy"]
    title = "lineitem, into a table"
    compare_tools(
        runner,
        title,
        lambda rows: build_first_load(_create_greenplum_source(environment, rows), environment.postgres),
        [*tools, "psql"],
    )
    title = "lineitem, into Parquet"
    compare_tools(
        runner,
        title,
        lambda rows: Load(_create_greenplum_source(environment, rows), FileSink(environment, rows)),
        [*tools, "connectorx"],
    )


def _compile_bridge(runner: Runner) -> None:
    """Compiles the JDBC bridge. This happens once per machine, so it is not timed."""
    environment = runner.environment
    if "run" in runner.options.contenders:
        environment.run_untimed(
            environment.build_tailrace_command(
                "plan", build_first_load(create_jdbc_source(environment, 1000), environment.warehouse).build_job()
            )
        )


@cache
def _create_greenplum_source(environment: BenchmarkEnvironment, rows: int) -> Source:
    original = create_postgres_source(environment, rows)
    greenplum_table = FullTable(environment, environment.warehouse, original)
    greenplum_table.fill()
    return Source(environment.warehouse, greenplum_table.name, original.table)
