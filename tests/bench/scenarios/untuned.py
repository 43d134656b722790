"""Holdout shapes. They show whether tuning generalizes, so do not profile or tune Tailrace on them."""

from bench.runner import Runner
from bench.scenarios.shapes import Shape, compare_shapes


def _build_random_integer(seed: int, limit: int) -> str:
    """Returns a SQL expression for a repeatable pseudorandom integer from 0 to `limit` - 1."""
    return f"((hashint8(id * 64 + {seed}) & 2147483647) % {limit})"


def _build_random_choice(seed: int, *values: str) -> str:
    literals = ", ".join(f"'{value}'" for value in values)
    return f"(array[{literals}])[1 + {_build_random_integer(seed, len(values))}]"


_USER_AGENTS = [
    "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/126.0.0.0 Safari/537.36",
    "Mozilla/5.0 (iPhone; CPU iPhone OS 17_5 like Mac OS X) AppleWebKit/605.1.15 (KHTML, like Gecko) Mobile/15E148",
    "Mozilla/5.0 (X11; Linux x86_64; rv:127.0) Gecko/20100101 Firefox/127.0",
    "okhttp/4.12.0",
]

_SHAPES = [
    Shape(
        "clickstream",
        "Clickstream",
        350_000,
        [
            f"timestamp '2024-06-01' + (id * 250 + {_build_random_integer(1, 250)}) * interval '1 ms'",
            "md5((id / 12)::text)::varchar(32)",
            f"case when {_build_random_integer(2, 3)} > 0 then {_build_random_integer(3, 5_000_000)}::bigint end",
            f"{_build_random_choice(4, 'page_view', 'page_view', 'click', 'search', 'add_to_cart')}::varchar(20)",
            f"'https://shop.example.org/' || {_build_random_choice(5, 'catalog/shoes', 'catalog/garden', 'offers')}"
            f" || '/item-' || {_build_random_integer(6, 200_000)}"
            f" || '?ref=' || left(md5(id::text) || md5((-id)::text), 1 + {_build_random_integer(7, 64)})",
            f"case when {_build_random_integer(8, 5)} < 2"
            f" then 'https://search.example.com/?q=' || left(md5((id + 1)::text), 12) end",
            f"{_build_random_choice(9, *_USER_AGENTS)}::varchar(512)",
            f"('198.51.100.' || {_build_random_integer(10, 256)})::varchar(45)",
            f"{_build_random_choice(11, 'US', 'DE', 'FR', 'BR', 'JP')}::char(2)",
            f"{_build_random_choice(12, 'Austin', 'München', 'Orléans', 'São Paulo', '東京')}::varchar(80)",
            f"{_build_random_choice(13, '200', '200', '200', '304', '404')}::smallint",
            _build_random_integer(14, 30_000),
            f"{_build_random_integer(15, 20)} = 0",
        ],
    ),
    Shape(
        "telemetry",
        "Vehicle telemetry",
        850_000,
        [
            "(id % 4000)::integer",
            f"timestamp '2024-06-01' + (id / 4000 * 10000 + {_build_random_integer(1, 1000)}) * interval '1 ms'",
            # Binary fractions, because Greenplum 6 rounds other values twice when it parses them, and the peers that
            # send text would then fail the check.
            f"45 + {_build_random_integer(2, 40_000)}::float8 / 4096",
            f"-5 + {_build_random_integer(3, 120_000)}::float8 / 4096",
            f"{_build_random_integer(4, 7_000_000)}::float8 / 8",
            *(f"({_build_random_integer(seed, 15_000)} / 1e2 - 20)::real" for seed in range(5, 10)),
            f"case when {_build_random_integer(10, 4)} = 0 then ({_build_random_integer(11, 1000)} / 1e1)::real end",
            f"{_build_random_integer(12, 360)}::smallint",
            f"{_build_random_integer(13, 6000)}::smallint",
            f"{_build_random_integer(14, 10)} > 0",
            f"{_build_random_integer(15, 50)} = 0",
        ],
    ),
]


def benchmark_untuned(runner: Runner) -> None:
    """Two shapes that Tailrace has not been tuned to, versus the peers: a clickstream and vehicle telemetry."""
    compare_shapes(runner, _SHAPES)
