from bench.goals import check_peak_memory, check_speedup
from bench.loads import Load, build_first_load, compare_tools
from bench.runner import Runner
from bench.sinks import FileSink
from bench.sources import create_csv_source, create_parquet_source, create_postgres_source


def benchmark_csv(runner: Runner) -> None:
    """A CSV file of lineitem, versus Greenplum's own gpfdist on the same file."""
    environment, tools = runner.environment, ["run", "submit", "gpfdist"]
    results = compare_tools(
        runner,
        "lineitem, from CSV",
        lambda rows: build_first_load(create_csv_source(environment, rows), environment.warehouse),
        tools,
    )
    runner.check_at_most(1.2, "csv: wall time, as a multiple of gpfdist's", results.get_ratio("run", "gpfdist"))
    check_peak_memory(runner, "csv", results, 300)


def benchmark_parquet_in(runner: Runner) -> None:
    """A Parquet file of lineitem, versus Spark, and pyarrow with ADBC."""
    environment, title, tools = runner.environment, "lineitem, from Parquet", ["run", "submit", "pyarrow", "spark"]
    results = compare_tools(
        runner,
        title,
        lambda rows: build_first_load(create_parquet_source(environment, rows), environment.warehouse),
        tools,
    )
    check_speedup(runner, "parquet-in", results, 10, ["spark"])
    check_peak_memory(runner, "parquet-in", results, 300)


def benchmark_parquet_out(runner: Runner) -> None:
    """lineitem from PostgreSQL into Parquet with Snappy, versus Spark, and ConnectorX with pyarrow."""
    environment, title, peers = runner.environment, "lineitem, into Parquet", ["connectorx", "spark"]
    tools = ["run", "submit", *peers]
    results = compare_tools(
        runner, title, lambda rows: Load(create_postgres_source(environment, rows), FileSink(environment, rows)), tools
    )
    check_speedup(runner, "parquet-out", results, 2, peers)
    check_peak_memory(runner, "parquet-out", results, 300)
