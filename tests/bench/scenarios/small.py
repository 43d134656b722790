from functools import partial

from bench.loads import PACKAGED_LOADERS, Load, compare_tools
from bench.results import divide
from bench.runner import Runner
from bench.sinks import EmptyTable
from bench.sources import Source
from bench.table import get_or_create_table

_CREATE_SQL = """
    create table small (id integer primary key, name text, amount numeric(12,2), day date);
    insert into small select n, md5(n::text), n * 1.25, date '2024-01-01' + n from generate_series(1, 1000) n
"""


def benchmark_small(runner: Runner) -> None:
    """One table of 1,000 rows: the fixed cost of a load."""
    environment = runner.environment
    table = get_or_create_table(
        environment.persistent_source.database,
        "small",
        "id",
        _CREATE_SQL,
        partial(environment.persistent_source.database.execute, _CREATE_SQL),
    )
    load = Load(
        Source(environment.persistent_source, table.qualified_name, table),
        EmptyTable(environment.warehouse, table, column_store=False),
    )
    tools = ["run", "submit", "airflow", "psql", "gpfdist", *PACKAGED_LOADERS]
    results = compare_tools(runner, "One small table", lambda _: load, tools)
    for tool, limit in (("run", 150), ("submit", 250)):
        runner.check_below(limit, f"small: milliseconds by {tool}", divide(results.get_median(tool), 0.001))
