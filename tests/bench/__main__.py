"""Starts the servers, runs the selected scenarios, and evaluates the goals."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path

from bench.environment import BenchmarkEnvironment
from bench.options import TAILRACE, parse_options
from bench.runner import Runner
from bench.scenarios import PER_SIZE_SCENARIOS, SCENARIOS
from harness.greenplum import CLOUDBERRY_NOT_INSTALLED, NOT_INSTALLED, find_cloudberry_home
from harness.tailrace import build_release_binary

_LEGEND = """\
Figures are medians; every load is checked against the source. The servers' CPU includes backends that have exited.
A slow peer loads fewer rows, so ratios are row for row. "Started" leaves out imports, Spark's first twentieth of
the rows, and Debezium's time until its first change; goals give a peer that benefit. Loader: the CPU of all its
processes and the memory of the largest. To that, a cluster's clients add the coordinator and the workers, without
etcd, and the JDBC bridge adds its JVMs' memory. In the capture scenarios, a row is one change.
`run` and `submit` have the Greenplum extension, and `plain` is `run` without it. `text` is `run` with
`load_path: segments`, and `copy` with `load_path: copy`. "Load path" is what Tailrace reported.
`connectorx` and `pyarrow` write tables with ADBC; `gpfdist` is fed by psql unless the source is a file."""


def print_environment(environment: BenchmarkEnvironment) -> None:
    model = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0].strip("\t: ")
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    print(f"Machine: {len(os.sched_getaffinity(0))} cores ({model or 'unknown model'}), {memory:.0f} GiB")
    for role, database in (("Source", environment.source.database), ("Target", environment.warehouse.database)):
        print(f"{role}: {database.fetch_value('select version()').partition(' on ')[0]}")
    if environment.warehouse.segments:
        print(f"ORCA: {environment.warehouse.database.fetch_value('show optimizer')}")
    else:
        print(f"{NOT_INSTALLED}. PostgreSQL stands in for it.")
    print(_LEGEND, flush=True)


def select_cloudberry() -> None:
    home = find_cloudberry_home()
    if not home:
        sys.exit(f"error: {CLOUDBERRY_NOT_INSTALLED}")
    # GPHOME selects both the server and the `gpfdist` peer.
    os.environ["GPHOME"] = str(home)


def main() -> None:
    options = parse_options({name: scenario.__doc__ or "" for name, scenario in SCENARIOS.items()})
    if options.cloudberry:
        select_cloudberry()
    binary = build_release_binary() if set(TAILRACE) & set(options.contenders) else None
    with ExitStack() as cleanup:
        environment = BenchmarkEnvironment(cleanup, binary, options.baseline)
        print_environment(environment)
        runner = Runner(environment, options)
        for name in options.scenarios:
            print(f"\n# {name}", flush=True)
            for rows in options.rows if SCENARIOS[name] in PER_SIZE_SCENARIOS else options.rows[-1:]:
                runner.rows = rows
                with runner.record_failure(name):
                    SCENARIOS[name](runner)
        if runner.goals:
            print("\n## Goals\n", *runner.goals, sep="\n", flush=True)
            if not environment.warehouse.segments or not options.full_size:
                print("\nThe goals are set for Greenplum and the default sizes.")
    if runner.failures:
        print("\n## Failures\n", *runner.failures, sep="\n", flush=True)
        sys.exit(1)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
