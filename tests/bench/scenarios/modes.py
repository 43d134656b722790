from bench.loads import Load, build_case
from bench.runner import Runner
from bench.sinks import EmptyTable, FullTable
from bench.sources import LINEITEM_KEY, create_postgres_source


def benchmark_modes(runner: Runner) -> None:
    """Each mode with all of lineitem, over as many old rows but for `append`, in the storage that it would choose."""
    environment, target = runner.environment, runner.environment.warehouse
    source = create_postgres_source(environment, runner.rows)
    empty, full = EmptyTable(target, source.table), FullTable(environment, target, source)
    heap = FullTable(environment, target, source, column_store=False)
    loads = {
        "replace": Load(source, full),
        "replace by truncate": Load(source, full, {"replace_by": "truncate"}),
        "merge": Load(source, heap, {"mode": "merge", "key": LINEITEM_KEY}),
        "delete_insert": Load(source, heap, {"mode": "delete_insert", "key": "l_orderkey"}),
        "append": Load(source, empty, {"mode": "append"}),
    }
    cases = [
        build_case(environment, tool, load, workload) for workload, load in loads.items() for tool in ("run", "submit")
    ]
    runner.compare(f"The modes: {source.table.rows:,} rows", source.location, target, cases)
