"""Entities that are valid in the first round, and that must fail a generated test in the second."""

from integrations.dbt_models.case import Case, Event, Round

_FIRST_ROUND = Round("insert into THIS values (1, 'а')")
_NARROW_TABLE = "id int primary key, name varchar(3), price numeric(6, 2)"
_WIDE_EVENTS = {"columns": {"id": "bigint", "name": "text", "price": "numeric"}}
_VALID_EVENT = Event({"id": 1, "name": "ёжи", "price": 1.5})
_DUPLICATING_ROUND = Round(target_sql="insert into THIS select * from THIS")


def _build_invalid_event_case(name: str, *events: Event) -> Case:
    first = Round(_FIRST_ROUND.sql, after=[_VALID_EVENT])
    return Case(name, first, Round(after=events), _NARROW_TABLE, aggregates=[_WIDE_EVENTS])


INVALID_CASES = [
    _build_invalid_event_case("rejected", Event({"id": "не число"})),
    _build_invalid_event_case("cut", Event({"id": 2, "name": "ёжик"}), Event({"id": 3, "price": 1.005})),
    _build_invalid_event_case("overflowing", Event({"id": 2**40})),
    Case("doubled", _FIRST_ROUND, _DUPLICATING_ROUND),
    Case("doubled_pair", _FIRST_ROUND, _DUPLICATING_ROUND, "id int, name text, primary key (id, name)"),
    Case("null_key", _FIRST_ROUND, Round(target_sql="insert into THIS values (null, 'б')")),
]
