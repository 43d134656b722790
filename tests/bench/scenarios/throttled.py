from contextlib import closing
from dataclasses import replace

from bench.goals import check_speedup
from bench.loads import Load, build_first_load, compare_tools
from bench.runner import Runner
from bench.sources import create_postgres_source
from bench.throttling_proxy import ThrottlingProxy

_BYTES_PER_SECOND = 10_000_000
_PARTITION_COUNT = 8


def benchmark_throttled(runner: Runner) -> None:
    """lineitem with each source connection limited to 10 MB/s, versus ConnectorX with 8 partitions."""
    environment = runner.environment
    database = environment.persistent_source.database
    with closing(ThrottlingProxy(database.port, _BYTES_PER_SECOND)) as proxy:
        location = replace(environment.persistent_source, name="throttled", url=replace(database, port=proxy.port).url)
        environment.connect(location.name, location.url)

        def create_load(rows: int) -> Load:
            source = replace(create_postgres_source(environment, rows), location=location)
            return replace(build_first_load(source, environment.warehouse), partition_count=_PARTITION_COUNT)

        title = f"lineitem, at {_BYTES_PER_SECOND / 1e6:g} MB/s per source connection"
        results = compare_tools(runner, title, create_load, ["run", "submit", "connectorx"])
    check_speedup(runner, "throttled", results, 1.2, ["connectorx"])
