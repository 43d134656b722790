from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from bench.environment import BenchmarkEnvironment
from bench.goals import check_speed_without_extension, check_speedup
from bench.loads import PACKAGED_LOADERS, TAILRACE_VARIANTS, Load, build_first_load, compare_tools
from bench.options import FULL_ROWS
from bench.runner import Runner
from bench.sources import Source
from bench.table import get_or_create_table


@dataclass(frozen=True)
class Shape:
    """`values` and `key` are SQL expressions of the row number, `id`. At full size, `rows` make 100 to 120 MB."""

    table: str
    title: str
    rows: int
    values: list[str]
    key: str = "id"


_MIXED = ["id * {n}", "left(md5((id + {n})::text), 8)", "((id + {n}) / 7.0)::numeric(12,2)"]

_SHAPES = [
    Shape("wide", "300 columns", 50_000, [_MIXED[n % 3].format(n=n) for n in range(1, 300)]),
    Shape(
        "escapes",
        "Cyrillic text full of escapes",
        330_000,
        [r"""repeat(E'Счёт\t№' || id || E'\r\nC:\\Отчёты\\"итог"\n', 6)"""],
    ),
    Shape(
        "documents",
        "uuid, timestamptz and jsonb",
        650_000,
        [
            "md5(id::text)::uuid",
            "timestamptz '2024-01-01 00:00+00' + id * interval '1.000123 s'",
            "jsonb_build_object('order', id, 'total', id * 0.37, 'token', md5(id::text), 'tags', array['new', 'paid'])",
        ],
    ),
    Shape(
        "large_values",
        "1 MB values",
        120,
        ["(select string_agg(md5(id || '-' || part), '') from generate_series(1, 31250) part)"],
    ),
    Shape(
        "sparse",
        "50 columns, 95% NULL",
        700_000,
        [f"case when (id + {n}) % 20 = 0 then {_MIXED[n % 3].format(n=n)} end" for n in range(1, 50)],
    ),
    # Half the rows have one key, which overloads one segment. A few others are outliers, which skews equal-width
    # ranges.
    Shape(
        "skewed",
        "Skewed keys",
        2_000_000,
        ["md5(id::text)", "(id / 7.0)::numeric(12,2)", "date '2020-01-01' + (id % 2000)::int"],
        key="case when id % 2 = 0 then 1000000000 when id % 101 = 0 then id * 1000000000 else id end",
    ),
]


def benchmark_shapes(runner: Runner) -> None:
    """Tables unlike lineitem, versus the peers: wide, of escapes, of documents, of large values, of NULLs, skewed."""
    compare_shapes(runner, _SHAPES)


def compare_shapes(runner: Runner, shapes: Sequence[Shape]) -> None:
    for shape in shapes:
        if runner.is_selected(shape.title):
            tools = [*TAILRACE_VARIANTS, "psql", "gpfdist", *PACKAGED_LOADERS]
            results = compare_tools(runner, shape.title, partial(_build_load, runner.environment, shape), tools)
            check_speedup(runner, f"{shape.title}, aim", results, 2, PACKAGED_LOADERS)
            check_speedup(runner, f"{shape.title}, minimum", results, 1.3, PACKAGED_LOADERS)
            check_speed_without_extension(runner, shape.title, results)


def _build_load(environment: BenchmarkEnvironment, shape: Shape, size: int) -> Load:
    rows = max(2, round(shape.rows * size / FULL_ROWS))
    name, database = f"{shape.table}_{rows}", environment.persistent_source.database
    values = ", ".join(f"{value} as c{number}" for number, value in enumerate(shape.values, start=1))
    create_sql = f"create table {name} as select {shape.key} as id, {values} from generate_series(1::int8, {rows}) id"
    table = get_or_create_table(database, name, "id", create_sql, partial(database.execute, create_sql))
    return build_first_load(Source(environment.persistent_source, table.qualified_name, table), environment.warehouse)
