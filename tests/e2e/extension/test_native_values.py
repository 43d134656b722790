"""The native path stores the same bytes as the type's input function, and refuses the same values."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from random import Random

import pytest

from e2e.extension.edge_values import INVALID_VALUES, VALID_VALUES
from harness import Schema, Tailrace, quote
from harness.assertions import assert_contains
from harness.jobs import build_entry
from harness.markers import mark_slow
from harness.random_values import COMMON_TYPES

LOAD_PATHS = ("native", "segments")
RANDOM_VALUE_COUNT = 50

_SEND_FUNCTIONS = """
    select attname::text, typsend::text, format_type(proargtypes[0], -1)
    from pg_attribute join pg_type t on t.oid = atttypid join pg_proc p on p.oid = typsend
    where attrelid = %s::regclass and attnum > 0 order by attnum
"""


def create_samples(source: Schema, values_by_type: Mapping[str, Sequence[str]], *, as_text: bool) -> None:
    """Creates a column named after each type. Row `id` has each type's value at that index, or NULL."""
    columns = ", ".join(f"{quote(name)} {'text' if as_text else name}" for name in values_by_type)
    source.execute(f"create table samples (id integer primary key, {columns})")
    with source.connect() as connection, connection.cursor().copy("copy samples from stdin") as copy:
        for row_id, values in enumerate([*zip_longest(*values_by_type.values()), [None] * len(values_by_type)]):
            copy.write_row([row_id, *values])


def load_by_each_path(tailrace: Tailrace, source: Schema, target: Schema, **keys: object) -> None:
    """Loads `samples` into one table for each load path, which is named after the path."""
    entries = [
        build_entry(source, "samples", into=target.qualify_table(load_path), load_path=load_path, **keys)
        for load_path in LOAD_PATHS
    ]
    tables = tailrace.run({"tables": entries}).expect().report["tables"]
    # After an error on the segments, a retry would load the rows through COPY.
    assert [(table["load_path"], table["retries"], table["rows"]) for table in tables] == [
        (load_path, 0, source.count_rows("samples")) for load_path in LOAD_PATHS
    ]


def fetch_stored_values(target: Schema, table: str) -> dict[tuple[str, int], tuple[object, ...]]:
    """Returns each value's stored size, binary output and text output, keyed by its column name and row id."""
    columns = target.fetch_rows(_SEND_FUNCTIONS, [table])
    expressions = ", ".join(
        f"pg_column_size({quote(name)}), {send_function}({quote(name)}::{argument_type}), {quote(name)}::text"
        for name, send_function, argument_type in columns
    )
    return {
        (name, row_id): tuple(outputs[3 * index : 3 * index + 3])
        for row_id, *outputs in target.fetch_rows(f"select id, {expressions} from {table}")
        for index, (name, *_) in enumerate(columns)
    }


def assert_same_stored_values(target: Schema) -> None:
    actual = fetch_stored_values(target, "native")
    expected = fetch_stored_values(target, "segments")
    assert actual.keys() == expected.keys()
    differences = [
        f"{key}: native stored {actual[key]!r:.200}, and text stored {expected[key]!r:.200}"
        for key in expected
        if actual[key] != expected[key]
    ]
    assert not differences, "\n".join(differences[:20])


@pytest.mark.parametrize("storage", ["heap", *mark_slow("row", "column")])
def test_every_type_and_modifier_is_stored_as_by_the_text_path(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema, storage: str
) -> None:
    random = Random(storage)
    values_by_type = {name: list(values) for name, values in VALID_VALUES.items()}
    for name, generate in COMMON_TYPES.items():
        values_by_type.setdefault(name, []).extend(generate(random) for _ in range(RANDOM_VALUE_COUNT))
    create_samples(source, values_by_type, as_text=False)

    load_by_each_path(tailrace, source, greenplum_target, storage=storage)

    assert greenplum_target.get_storage("native") == storage
    assert_same_stored_values(greenplum_target)


def test_noncanonical_text_is_stored_as_by_the_text_path(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema
) -> None:
    """The source's columns are text, so the worker gets each value as written, such as `+1` or an unpadded `char`."""
    create_samples(source, VALID_VALUES, as_text=True)

    load_by_each_path(tailrace, source, greenplum_target, columns={name: name for name in VALID_VALUES})

    assert_same_stored_values(greenplum_target)


@pytest.mark.slow
@pytest.mark.parametrize("load_path", LOAD_PATHS)
def test_an_invalid_value_fails_its_table(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema, load_path: str
) -> None:
    """Each value has its own table, since the first error would send the other values through COPY."""
    cases = [(name, value) for name, values in INVALID_VALUES.items() for value in values]
    source.execute(
        "create table samples as select id::integer, v from unnest(%s::text[]) with ordinality as u(v, id)",
        [[value for _, value in cases]],
    )
    source.execute("alter table samples add primary key (id)")
    entries = [
        {"into": greenplum_target.qualify_table(f"case_{row_id}"), "where": f"id = {row_id}", "columns": {"v": name}}
        for row_id, (name, _) in enumerate(cases, start=1)
    ]
    job = {"tables": [build_entry(source, "samples", mode="replace", load_path=load_path, **keys) for keys in entries]}

    tables = tailrace.run(job).expect(1).report["tables"]

    assert [case for case, table in zip(cases, tables, strict=True) if table["state"] != "failed"] == []
    for row_id, table in enumerate(tables, start=1):
        assert_contains(table["error"], quote("v"), f"id={row_id}")
    assert greenplum_target.list_tables() == []


@pytest.mark.slow
def test_a_domain_constraint_applies_to_values_and_nulls(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema
) -> None:
    source.execute("create table samples as select * from (values (1, 5), (2, -5), (3, null)) as rows(id, v)")
    greenplum_target.execute("""
        create domain positive as integer not null check (value > 0);
        create table negative (id integer, v positive);
        create table missing (id integer, v positive)
    """)
    entries = [
        build_entry(source, "samples", into=greenplum_target.qualify_table(table), where=where)
        for table, where in {"negative": "id <> 3", "missing": "id <> 2"}.items()
    ]

    job = {"defaults": {"mode": "replace", "load_path": "native", "max_rejects": 1}, "tables": entries}
    tables = tailrace.run(job).expect().report["tables"]

    assert [table["rejected"] for table in tables] == [1, 1]
    assert greenplum_target.fetch_rows("table negative union all table missing") == [(1, 5), (1, 5)]
