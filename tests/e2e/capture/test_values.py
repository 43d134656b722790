"""Values that arrive through the log equal the source's."""

from random import Random

import pytest

from e2e.capture.scenario import Capture, on_both_targets
from harness import quote
from harness.assertions import assert_contains, assert_same_values
from harness.random_values import BUILT_IN_TYPES, Generator, make_array_generator, make_choice_generator

ROW_COUNT = 60
ARRAY_TYPES = {
    f"{name}[]": make_array_generator(generator, ";" if name == "box" else ",")
    for name, generator in BUILT_IN_TYPES.items()
}


def insert_random_rows(capture: Capture, generators: dict[str, Generator], ids: range) -> None:
    random = Random(ids.start)
    with capture.source.connect() as connection, connection.cursor().copy("copy samples from stdin") as copy:
        for id in ids:
            values = (None if random.random() < 0.1 else generate(random) for generate in generators.values())
            copy.write_row([id, *values])


def assert_round_trip(capture: Capture, generators: dict[str, Generator]) -> None:
    columns = ", ".join(f"{quote(name)} {name}" for name in generators)
    capture.source.execute(f"create table samples (id integer primary key, {columns})")
    capture.entries["samples"] = {}
    insert_random_rows(capture, generators, range(ROW_COUNT))
    capture.load()
    insert_random_rows(capture, generators, range(ROW_COUNT, 2 * ROW_COUNT))

    # The rows are wide enough for TOAST, so the update also reads values back from the target.
    capture.load_changes(f"update samples set id = -1 - id where id < {ROW_COUNT}")

    assert_same_values(capture.source, capture.target, "samples")
    capture.call("verify").expect()


@on_both_targets
def test_built_in_types(capture: Capture) -> None:
    assert_round_trip(capture, BUILT_IN_TYPES)


@pytest.mark.slow
@on_both_targets
def test_arrays_of_built_in_types(capture: Capture) -> None:
    assert_round_trip(capture, ARRAY_TYPES)


@pytest.mark.slow
@on_both_targets
def test_user_defined_types(capture: Capture) -> None:
    capture.source.execute(r"""
        create type mood as enum ('', 'NULL', '\N', 'так себе');
        create type pair as (n integer, m mood);
        create domain code as varchar(4)
    """)
    mood = make_choice_generator("", "NULL", "\\N", "так себе")
    pair = make_choice_generator("(,)", '(1,"")', '(3,"так себе")')
    code = make_choice_generator("", "a\tb", "Ёж")
    assert_round_trip(capture, {"mood": mood, "mood[]": make_array_generator(mood), "pair": pair, "code": code})


@pytest.mark.slow
def test_the_roles_output_settings_do_not_change_values(capture: Capture) -> None:
    role = capture.source.create_role(f"{capture.source.schema}_reader", "superuser")
    settings = {
        "datestyle": "SQL, DMY",
        "intervalstyle": "sql_standard",
        "timezone": "Asia/Kathmandu",
        "extra_float_digits": "-5",
        "bytea_output": "escape",
        "client_encoding": "WIN1251",
        "standard_conforming_strings": "off",
    }
    capture.commit(*(f"alter role {role.user} set {name} = '{value}'" for name, value in settings.items()))
    capture.tailrace.connections["source"] = role.url
    assert_round_trip(capture, BUILT_IN_TYPES)


@pytest.mark.slow
@on_both_targets
def test_configured_column_types_apply_to_changes(capture: Capture) -> None:
    capture.create_table("orders", "id int primary key, total numeric", "values (1, 1.50), (2, 2.50)")
    capture.entries["orders"] = {"columns": {"id": "text", "total": "numeric(10,2)"}}
    capture.load()
    capture.load_changes_and_compare("update orders set total = 3.25 where id = 1", "delete from orders where id = 2")

    capture.commit("update orders set total = 3.255")

    assert_contains(capture.load_expecting_error(), "total", "3.255", "rounded")
    assert capture.target.fetch_rows("select id, total::text from orders") == [("1", "3.25")]
