"""Loads a generated TPC-H table between temporary local databases, and shows the result."""

import argparse
import subprocess
import sys
from contextlib import ExitStack

from harness import Database, Greenplum, Postgres, find_cloudberry_home, find_greenplum_home, load_lineitem
from harness.greenplum import CLOUDBERRY_NOT_INSTALLED, NOT_INSTALLED, is_cloudberry
from harness.postgres import find_postgres_home
from harness.process import build_environment
from harness.tailrace import REPOSITORY, build_release_binary

JOB = "examples/lineitem.yaml"
SOURCE_TABLE = "public.lineitem"
TARGET_TABLE = "tpch.lineitem"


def print_step(message: str) -> None:
    print(f"\n==> {message}", flush=True)


def print_query(database: Database, query: str) -> None:
    psql = find_postgres_home() / "bin/psql"
    subprocess.run([psql, "-X", "--pset=pager=off", database.url, "-c", query], env=build_environment(), check=True)


def start_databases(servers: ExitStack) -> tuple[Database, Database]:
    print_step("Starting the source: PostgreSQL")
    postgres = servers.enter_context(Postgres())
    if home := find_greenplum_home() or find_cloudberry_home():
        product = "Cloudberry" if is_cloudberry(home) else "Greenplum"
        print_step(f"Starting the target: {product} from {home}, with two segments")
        return postgres.create_database("shop"), servers.enter_context(Greenplum(home=home)).create_database("dwh")
    print_step(f"The target is PostgreSQL too.\n{NOT_INSTALLED}\n{CLOUDBERRY_NOT_INSTALLED}")
    return postgres.create_database("shop"), postgres.create_database("dwh")


def print_result(source: Database, target: Database) -> None:
    product = "Cloudberry" if target.is_cloudberry else "Greenplum" if target.is_greenplum else "PostgreSQL"
    print_step(f"{TARGET_TABLE} in {product}")
    columns = "l_orderkey, l_linenumber, l_extendedprice, l_shipdate, l_comment"
    print_query(target, f"select {columns} from {TARGET_TABLE} order by 1, 2 limit 5")
    if target.is_greenplum:
        print_query(
            target, f"select gp_segment_id as segment, count(*) as rows from {TARGET_TABLE} group by 1 order by 1"
        )
    print_step("Comparing every row")
    expected, actual = source.compute_checksum(SOURCE_TABLE), target.compute_checksum(TARGET_TABLE)
    if actual != expected:
        sys.exit(f"error: the source has {expected}, but the target has {actual}")
    print(f"Source and target both have {actual.row_count:,} rows, with checksum {actual.digest:x}.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument("--scale", type=float, default=0.2, help="TPC-H scale; 1 is 6 M rows (default: %(default)s)")
    parser.add_argument("--keep", action="store_true", help="keep the databases running until Enter is pressed")
    options = parser.parse_args()
    binary = build_release_binary()
    with ExitStack() as servers:
        source, target = start_databases(servers)
        print_step(f"Generating {SOURCE_TABLE} in the source")
        print(f"{load_lineitem(source, options.scale, SOURCE_TABLE):,} rows")

        connections = {"TAILRACE_CONN_SOURCE": source.url, "TAILRACE_CONN_DWH": target.url}
        print_step("Loading")
        for name, url in connections.items():
            print(f"$ export {name}={url}")
        print(f"$ tailrace run {JOB}", flush=True)
        if status := subprocess.run(
            [binary, "run", JOB], cwd=REPOSITORY, env=build_environment(connections)
        ).returncode:
            sys.exit(status)

        print_result(source, target)
        if options.keep:
            input(f"\nThe binary is {binary}. Press Enter to stop the databases. ")
        print_step("Stopping and removing the databases")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
