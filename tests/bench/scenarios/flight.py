from bench.loads import Load, build_first_load, compare_tools
from bench.runner import Runner
from bench.sinks import FileSink
from bench.sources import create_parquet_source, create_postgres_source


def benchmark_flight(runner: Runner) -> None:
    """A Python user's reading and writing of lineitem through Arrow Flight, versus ConnectorX and ADBC."""
    environment = runner.environment
    title, tools = "lineitem, read as Arrow", ["flight", "connectorx"]
    compare_tools(
        runner,
        title,
        lambda rows: Load(create_postgres_source(environment, rows), FileSink(environment, rows, "arrow")),
        tools,
    )
    title, tools = "lineitem, written from Arrow", ["flight", "pyarrow"]
    compare_tools(
        runner,
        title,
        lambda rows: build_first_load(create_parquet_source(environment, rows), environment.warehouse),
        tools,
    )
