"""The benchmark's command line."""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

TAILRACE = ("run", "submit", "plain", "text", "copy", "flight", "airflow")
PEERS = ("psql", "gpfdist", "connectorx", "pyarrow", "dlt", "sling", "spark", "python", "pg_recvlogical", "debezium")
CONTENDERS = (*TAILRACE, *PEERS)
_DEFAULT_SHARES = {"connectorx": 1.0, "pyarrow": 1.0, "dlt": 1.0, "sling": 0.2, "spark": 0.1}
SLOW_PEERS = (*_DEFAULT_SHARES, "debezium")

# The sizes for which the goals are set.
FULL_ROWS = 3_000_000
FULL_TABLE_COUNT = 1000
FULL_EVENTS = 2_000_000
FULL_RATE = 5000
FULL_SECONDS = 600
FULL_CHANGES = 2_000_000
FULL_TRANSACTION_ROWS = 5_000_000
FULL_TABLE_ROWS = [1_000_000, 10_000_000]


@dataclass(frozen=True)
class Options:
    scenarios: list[str]
    contenders: list[str]
    only: list[str]
    rounds: int
    peer_rounds: int | None
    rows: list[int]
    shares: dict[str, float]
    tables: list[int]
    events: int
    aggregates: list[int]
    rate: int
    seconds: int
    changes: int
    transaction_rows: int
    table_rows: list[int]
    commit_interval: int
    link: float
    samples: Path | None
    baseline: Path | None
    cloudberry: bool

    @property
    def full_size(self) -> bool:
        sizes = (max(self.rows), self.events, self.rate, self.seconds)
        capture_sizes = (self.changes, self.transaction_rows, self.table_rows)
        return (
            sizes == (FULL_ROWS, FULL_EVENTS, FULL_RATE, FULL_SECONDS)
            and capture_sizes == (FULL_CHANGES, FULL_TRANSACTION_ROWS, FULL_TABLE_ROWS)
            and FULL_TABLE_COUNT in self.tables
        )


def parse_options(scenarios: Mapping[str, str]) -> Options:
    """`scenarios` maps each name to its description."""
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description="Measures the release build, or $TAILRACE_BIN. A wrong result is an error; a missed goal is not.",
        epilog="scenarios:\n" + "\n".join(f"  {name:<21}{text}" for name, text in scenarios.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("scenarios", nargs="*", default=["lineitem"], metavar="SCENARIO", help="or `all` (default: lineitem)")
    add("--contenders", type=_split_list, default=",".join(CONTENDERS), metavar="LIST", help="(default: %(default)s)")
    add("--without", type=_split_list, default=[], metavar="LIST", help="contenders to leave out")
    add("--baseline", type=_parse_binary, metavar="PATH", help="adds the contender `baseline`: `run` with this binary")
    add("--cloudberry", action="store_true", help="use Apache Cloudberry, with its default optimizer, as Greenplum")
    add("--only", type=_split_list, default=[], metavar="LIST", help="the comparisons whose headings have one of these")
    add("--rounds", type=int, default=3, metavar="N", help="interleaved; 0 only caches data and peers (default: 3)")
    add("--peer-rounds", type=_parse_count, metavar="N", help=f"fewer rounds for {', '.join(SLOW_PEERS)}")
    add(
        "--rows",
        type=_parse_counts,
        metavar="N[,N]",
        help="of lineitem, which sizes `shapes` and `untuned` too; goals apply to the largest"
        " (default: 3000000; `all` adds 1000)",
    )
    add(
        "--shares",
        type=_parse_shares,
        default=_DEFAULT_SHARES,
        metavar="PEER=SHARE[,...]",
        help=f"of the rows, when loading a database"
        f" (default: {','.join(f'{k}={v:g}' for k, v in _DEFAULT_SHARES.items())})",
    )
    add(
        "--tables",
        type=_parse_counts,
        default=[FULL_TABLE_COUNT],
        metavar="N[,N]",
        help="for many-tables (default: 1000)",
    )
    add("--events", type=_parse_count, default=FULL_EVENTS, metavar="N", help="for kafka (default: %(default)s)")
    add(
        "--aggregates",
        type=_parse_counts,
        default="20,500",
        metavar="N[,N]",
        help="for kafka; Spark and Python load only the fewest (default: %(default)s)",
    )
    add(
        "--rate",
        type=_parse_count,
        default=FULL_RATE,
        metavar="N",
        help="events or changes a second, for kafka-follow and capture-follow (default: 5000)",
    )
    add(
        "--seconds",
        type=_parse_count,
        default=FULL_SECONDS,
        metavar="N",
        help="the duration of kafka-follow and capture-follow (default: 600)",
    )
    add("--changes", type=_parse_count, default=FULL_CHANGES, metavar="N", help="for capture (default: %(default)s)")
    add(
        "--transaction-rows",
        type=_parse_count,
        default=FULL_TRANSACTION_ROWS,
        metavar="N",
        help="for capture-transaction (default: %(default)s)",
    )
    add(
        "--table-rows",
        type=_parse_counts,
        default=FULL_TABLE_ROWS,
        metavar="N,N",
        help="for capture-apply (default: 1000000,10000000)",
    )
    add("--commit-interval", type=_parse_count, default=5, metavar="SECONDS", help="for capture-follow (default: 5)")
    add("--link", type=float, default=16, metavar="MBIT", help="what a worker may send, for network (default: 16)")
    add("--samples", type=Path, metavar="FILE", help="appends each measurement to it, as a line of JSON")
    arguments = vars(parser.parse_intermixed_args())
    is_all, excluded = arguments["scenarios"] == ["all"], arguments.pop("without")
    arguments["scenarios"] = list(scenarios if is_all else dict.fromkeys(arguments["scenarios"]))
    arguments["rows"] = arguments["rows"] or ([1000, FULL_ROWS] if is_all else [FULL_ROWS])
    selections = [
        (arguments["scenarios"], scenarios),
        (arguments["contenders"] + excluded, CONTENDERS),
        (arguments["shares"], _DEFAULT_SHARES),
    ]
    for names, known in selections:
        if unknown := [name for name in names if name not in known]:
            parser.error(f"{unknown[0]!r} is not one of: {', '.join(known)}")
    arguments["contenders"] = [name for name in arguments["contenders"] if name not in excluded]
    if arguments["baseline"]:
        arguments["contenders"].append("baseline")
    options = Options(**arguments)
    if options.rounds < 0 or options.link <= 0 or min(options.rows) < 1000:
        parser.error("--rounds must be at least 0, --link above 0, and --rows at least 1000")
    if options.changes < 1000 or min(options.table_rows) < 100_000:
        parser.error("--changes must be at least 1000, and --table-rows at least 100000")
    if not all(0 < share <= 1 for share in options.shares.values()):
        parser.error("a share must be above 0, and at most 1")
    return options


def _parse_binary(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a file")
    return Path(text).absolute()


def _parse_count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def _parse_counts(text: str) -> list[int]:
    return sorted({_parse_count(item) for item in _split_list(text)})


def _parse_shares(text: str) -> dict[str, float]:
    return _DEFAULT_SHARES | {peer: float(share) for peer, share in (item.split("=") for item in _split_list(text))}


def _split_list(text: str) -> list[str]:
    return text.split(",")
