"""Writes the stored-format fixtures of a release, and pins their hashes.

PYTHONPATH=tests python -m compatibility.generate BINARY RELEASE [SCENARIO...]
"""

import argparse
import functools
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

from compatibility.checksums import write_checksums
from compatibility.environment import Environment, create_idle_postgres
from compatibility.records import FIXTURE_DIRECTORY, write_records
from compatibility.scenarios import SCENARIOS
from compatibility.stores import dump_records
from harness import Etcd, Kafka, MariaDb, Postgres, Tailrace
from harness.clickhouse import ClickHouse
from harness.server import Server

SERVERS: dict[str, Callable[[], Server]] = {
    "postgres": Postgres,
    "idle_postgres": create_idle_postgres,
    "mariadb": MariaDb,
    "kafka": Kafka,
    "clickhouse": ClickHouse,
    "etcd": Etcd,
}


def main() -> None:
    scenarios = {scenario.name: scenario for scenario in SCENARIOS}
    parser = argparse.ArgumentParser(description="Writes the stored-format fixtures of a release.")
    parser.add_argument("binary", type=Path, help="the release's binary, built with --features failpoints")
    parser.add_argument("release", help="the name of the release's directory under fixtures/")
    parser.add_argument("scenarios", nargs="*", choices=scenarios, help="default: all")
    arguments = parser.parse_args()
    output_directory = FIXTURE_DIRECTORY / arguments.release / "stored"
    output_directory.mkdir(parents=True, exist_ok=True)

    with ExitStack() as cleanup:
        get_server = functools.cache(lambda name: cleanup.enter_context(SERVERS[name]()))
        for name in arguments.scenarios or scenarios:
            start_date = datetime.now(UTC).date()
            directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            with Environment(Tailrace(directory, arguments.binary.absolute()), get_server) as environment:
                scenarios[name].set_up(environment)
                scenarios[name].run_first_loads(environment)
                records = dump_records(environment)
            if datetime.now(UTC).date() != start_date:
                raise SystemExit(f"error: {name} crossed midnight UTC, and a fixture has one date; generate it again")
            write_records(output_directory / f"{name}.jsonl", records)
            write_checksums(output_directory.parent)
            print(f"{name}: {len(records)} records")


if __name__ == "__main__":
    main()
