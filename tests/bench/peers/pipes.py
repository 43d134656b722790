"""Shell scripts that load with psql and gpfdist, with no delivery guarantees."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from bench.locations import Location
from bench.table import Table
from harness import allocate_port, find_greenplum_home
from harness.ports import HOST
from harness.postgres import find_postgres_home

_GPFDIST_DEFAULT_ROW_BYTES = 32_768


def build_pipe_script(
    source: Location, relation: str, target: Location, into: str, *, first: Sequence[str] = (), last: str = "analyze"
) -> str:
    """Copies `relation` (a table or a query) in the same transaction as the `first` statements, then runs `last`."""
    reader = build_psql_command(source, f"copy {relation} to stdout (format binary)")
    load = ["; ".join(["begin", *first]), f"copy {into} from stdin (format binary)", "commit", f"{last} {into}"]
    return f"{reader} | {build_psql_command(target, *load)}"


def build_gpfdist_pipe_script(
    source: Location, relation: str, table: Table, target: Location, into: str, directory: Path
) -> list[str]:
    fifo = shlex.quote(str(directory / "rows.fifo"))
    producer = [
        f"rm -f {fifo}",
        f"mkfifo {fifo}",
        f"{build_psql_command(source, f'copy {relation} to stdout')} > {fifo} &",
    ]
    return [*producer, *build_gpfdist_script(directory / "rows.fifo", "'text'", table, target, into)]


def build_gpfdist_script(file: Path, file_format: str, table: Table, target: Location, into: str) -> list[str]:
    """The script waits for its gpfdist child process, so gpfdist's resource usage counts as the loader's."""
    home, port = find_greenplum_home() or Path(), allocate_port()
    options = [
        "-b",
        HOST,
        "-p",
        port,
        "-d",
        file.parent,
        "-s",
        "-m",
        max(_GPFDIST_DEFAULT_ROW_BYTES, 2 * table.row_bytes),
    ]
    server = shlex.join(map(str, ["env", f"LD_LIBRARY_PATH={home / 'lib'}", home / "bin/gpfdist", *options]))
    location = f"location ('gpfdist://{HOST}:{port}/{file.name}')"
    load = f"""
        create external temporary table arriving (like {into}) {location} format {file_format};
        insert into {into} select * from arriving
    """
    return [
        f"{server} > /dev/null & server=$!",
        f"until (: < /dev/tcp/{HOST}/{port}) 2> /dev/null; do kill -0 $server; sleep 0.002; done",
        build_psql_command(target, load, f"analyze {into}"),
        "kill $server",
        "wait",
    ]


def build_psql_command(location: Location, *statements: str) -> str:
    # Debian's /usr/bin/psql is a Perl wrapper that would slow every start.
    program = str(find_postgres_home() / "bin/psql")
    commands = [f"--command={statement}" for statement in statements]
    return shlex.join([program, "-Xq", "--set=ON_ERROR_STOP=1", location.url, *commands])
