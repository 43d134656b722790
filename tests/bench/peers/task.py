"""The input and the output of a Python loader script. This module runs in each peer's own environment."""

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

WARM_RATE = "Rows a second, once started:"
CORES = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Endpoint:
    """`kind`, `url` and `connection` describe a `Location`. `name` is a table, file or directory in it."""

    kind: str
    url: str
    connection: str
    name: str

    @property
    def path(self) -> Path:
        return Path(self.url, self.name)


@dataclass(frozen=True)
class Task:
    """Most fields are copied from `Table`. `format` applies to a file target, and `cluster` is the coordinator URL."""

    source: Endpoint
    target: Endpoint
    types: dict[str, str]
    key: str
    bounds: tuple[int, int]
    rows: int
    warmup_range: tuple[int, int]
    row_bytes: int
    partition_count: int
    format: str | None
    cluster: str | None

    @staticmethod
    def read() -> Task:
        fields = json.loads(Path(sys.argv[1]).read_text())
        return Task(**fields | {side: Endpoint(**fields[side]) for side in ("source", "target")})


@contextmanager
def measure_rate(row_count: int) -> Iterator[None]:
    started = time.perf_counter()
    yield
    print(WARM_RATE, row_count / (time.perf_counter() - started), flush=True)
