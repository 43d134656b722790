"""Random values of every type are loaded unchanged, in columns of the same type wherever the target has it."""

from random import Random

import pytest

from e2e.loads.support import Route, on_every_route
from harness import Schema, quote
from harness.assertions import assert_same_values
from harness.catalog import get_column_types
from harness.random_values import (
    BUILT_IN_TYPES,
    CATALOG_TYPES,
    NEWER_TYPES,
    Generator,
    make_array_generator,
    make_choice_generator,
    make_text_generator,
)

ROW_COUNT = 150

each_seed = pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 7))])


def run_round_trip(route: Route, seed: int, generators: dict[str, Generator]) -> dict[str, str]:
    """Loads a table with a column of each type, named after it, and returns the target's type for each."""
    random = Random(seed)
    columns = ", ".join(f"{quote(name)} {name}" for name in generators)
    route.source.execute(f"create table samples (id integer primary key, {columns})")
    with route.source.connect() as connection, connection.cursor().copy("copy samples from stdin") as copy:
        for row_id in range(ROW_COUNT):
            copy.write_row(
                [row_id, *(None if random.random() < 0.1 else generator(random) for generator in generators.values())]
            )

    assert route.load("samples")["rows"] == ROW_COUNT

    assert_same_values(route.source, route.target, "samples")
    types = get_column_types(route.target, "samples")
    return {name: types[name] for name in generators}


def get_expected_type(target: Schema, built_in_type: str) -> str:
    is_unsupported = built_in_type in CATALOG_TYPES or (target.is_greenplum_6 and built_in_type in NEWER_TYPES)
    # Before PostgreSQL 15, the text of a "char" loses a byte above 127.
    is_unsupported |= target.is_cloudberry and built_in_type == '"char"'
    return "text" if is_unsupported else built_in_type


def test_every_built_in_type_has_a_generator(source: Schema) -> None:
    # The types left out have no input function that takes a value.
    missing_types = source.fetch_column(
        """
        select typname::text from pg_type
        where typnamespace = 'pg_catalog'::regnamespace and typtype in ('b', 'r', 'm')
          and typname !~ '^(_|pg_(node_tree|ndistinct|dependencies|mcv_list|brin_)|gtsvector$)'
          and oid <> all (%s::text[]::regtype[])
        """,
        [list(BUILT_IN_TYPES)],
    )
    assert missing_types == []


@on_every_route
@each_seed
def test_built_in_types(route: Route, seed: int) -> None:
    types = run_round_trip(route, seed, BUILT_IN_TYPES)

    assert types == {name: get_expected_type(route.target, name) for name in BUILT_IN_TYPES}


@each_seed
def test_arrays_of_built_in_types(route: Route, seed: int) -> None:
    arrays = {
        f"{name}[]": make_array_generator(generator, ";" if name == "box" else ",")
        for name, generator in BUILT_IN_TYPES.items()
    }

    types = run_round_trip(route, seed, arrays)

    assert types == {f"{name}[]": f"{get_expected_type(route.target, name)}[]" for name in BUILT_IN_TYPES}


@each_seed
def test_domains_become_their_base_types(route: Route, seed: int) -> None:
    bases = {f"domain_{number}": name for number, name in enumerate(BUILT_IN_TYPES)}
    route.source.execute(";".join(f"create domain {domain} as {base}" for domain, base in bases.items()))

    types = run_round_trip(route, seed, {domain: BUILT_IN_TYPES[base] for domain, base in bases.items()})

    assert types == {domain: get_expected_type(route.target, base) for domain, base in bases.items()}


@each_seed
def test_enums_composites_and_nested_domains(route: Route, seed: int) -> None:
    route.source.execute(r"""
        create type mood as enum ('', 'NULL', '\N', 'так себе', 'a,"b"', E'tab\t');
        create type pair as (n integer, m mood);
        create type span as range (subtype = text, collation = "C");
        create domain code as varchar(4);
        create domain short_code as code check (value <> 'never');
        create domain codes as short_code[];
        create domain known_mood as mood;
        create domain frame as box
    """)
    mood = make_choice_generator("", "NULL", "\\N", "так себе", 'a,"b"', "tab\t")
    pair = make_choice_generator("(,)", '(1,"")', "(2,NULL)", '(3,"так себе")', '(4,"a,""b""")')
    cases = {
        "mood": (mood, "text"),
        "mood[]": (make_array_generator(mood), "text[]"),
        "known_mood": (mood, "text"),
        "pair": (pair, "text"),
        "pair[]": (make_array_generator(pair), "text[]"),
        "span": (make_choice_generator("empty", '["a b",я)', '("",)'), "text"),
        "short_code": (make_text_generator(4), "character varying(4)"),
        "short_code[]": (make_array_generator(make_text_generator(4)), "character varying(4)[]"),
        "codes": (make_array_generator(make_text_generator(4)), "character varying(4)[]"),
        "codes[]": (make_array_generator(make_array_generator(make_text_generator(4))), "text[]"),
        "frame[]": (make_array_generator(BUILT_IN_TYPES["box"], ";"), "text"),
    }

    types = run_round_trip(route, seed, {name: generator for name, (generator, _) in cases.items()})

    assert types == {name: expected for name, (_, expected) in cases.items()}
