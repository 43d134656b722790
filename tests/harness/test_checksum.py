"""The checksum must be equal across engines, and must detect changed or duplicated rows."""

import pytest

from harness import LINEITEM_COLUMNS, Schema, load_lineitem

_VALUES = r"""
    0.1::float8 + 0.2 as sum, 0.1::float4 as single, array[0.1::float8] as floats, point(0.1, 1e-7) as place,
    E'Ёж\t"\\'::text as "Имя", '{"b": 1, "a": 1.10}'::jsonb as document, 'infinity'::timestamptz as never,
    '2024-03-31 02:30+03'::timestamptz as moment, '1 mon -2 days'::interval as span, '\x00ff'::bytea as bytes
"""


def test_engines_agree(source: Schema, target: Schema) -> None:
    source.execute(f"create table t as select n, {_VALUES} from generate_series(1, 9) n")
    target.execute(f"create table t as select {_VALUES}, n from generate_series(9, 1, -1) n")
    assert source.compute_checksum("t") == target.compute_checksum("t")


@pytest.mark.parametrize(
    "other",
    [
        "(null, 0::float8), ('a', 0.3)",
        "('', '-0'::float8), ('a', 0.3)",
        "('', 0::float8), ('a', 0.1::float8 + 0.2)",
        "('a', 0::float8), ('', 0.3)",
        "('', 0::float8), ('a', 0.3), ('a', 0.3), ('a', 0.3)",
    ],
)
def test_different_rows_have_different_digests(source: Schema, other: str) -> None:
    source.execute(f"create table one as values ('', 0::float8), ('a', 0.3); create table other as values {other}")
    assert source.compute_checksum("one").digest != source.compute_checksum("other").digest


def test_lineitem_agrees_after_a_plain_copy(source: Schema, target: Schema) -> None:
    assert load_lineitem(source, 0.001) == 6005
    target.execute(f"create table lineitem ({LINEITEM_COLUMNS})")
    with (
        source.connect() as reader,
        target.connect() as writer,
        reader.cursor().copy("copy lineitem to stdout") as rows,
        writer.cursor().copy("copy lineitem from stdin") as copy,
    ):
        for block in rows:
            copy.write(block)
    assert source.compute_checksum("lineitem") == target.compute_checksum("lineitem")
