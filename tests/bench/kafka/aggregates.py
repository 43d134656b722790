"""Aggregate types, and an infinite event generator for each."""

import itertools
import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache

# A value as JSON, and as the database prints it.
Value = tuple[bytes, bytes]
# An id, the message, and the row's values joined by "|"; a delete has no row.
Event = tuple[int, bytes, bytes | None]

_POOL_SIZE = 50_000
_CHUNK_SIZE = 200
_MERGED_ID_COUNT = 10_000
_DELETE_RATIO = 0.02

_NAMES = ["Иванов", "Петрова", "Сидоренко", "Ёлкина", "Smith", "O'Neil", "Müller", "Ахметов", "Ким", "Garcia"]
_CITIES = ["Москва", "Казань", "Новосибирск", "Нижний Новгород", "Almaty", "Belgrade", "Tashkent"]
_WORDS = ["заявка", "принята", "договор", "оплата", "order", "delivery", "pending", "review", '"urgent"', "a\\b", "№7"]


def _encode_text(value: str) -> Value:
    return json.dumps(value, ensure_ascii=False).encode(), value.encode()


def _encode_number(digits: str) -> Value:
    return digits.encode(), digits.encode()


def _generate_datetime(rng: random.Random) -> datetime:
    return datetime.fromtimestamp(rng.randrange(10**9, 18 * 10**8), UTC)


def _generate_timestamp(rng: random.Random) -> Value:
    seconds, milliseconds = _generate_datetime(rng), f"{rng.randrange(1000):03}"
    database_text = f"{seconds:%F %T}.{milliseconds}".rstrip("0").rstrip(".")
    return f'"{seconds:%FT%T}.{milliseconds}Z"'.encode(), f"{database_text}+00".encode()


@dataclass(frozen=True)
class Field:
    path: str
    type: str
    generate: Callable[[random.Random], Value]
    null_ratio: float = 0


_FIELDS = [
    Field("uid", "text", lambda rng: _encode_text(f"{rng.getrandbits(128):032x}")),
    Field("owner_id", "bigint", lambda rng: _encode_number(str(rng.randrange(10**12)))),
    Field("last_name", "text", lambda rng: _encode_text(rng.choice(_NAMES))),
    Field("status", "text", lambda rng: _encode_text(rng.choice(["NEW", "ACTIVE", "SUSPENDED", "CLOSED"]))),
    Field("quantity", "integer", lambda rng: _encode_number(str(rng.randrange(1000)))),
    Field("amount", "numeric(14,2)", lambda rng: _encode_number(f"{rng.randrange(10**8) / 100:.2f}")),
    Field("rate", "numeric(7,4)", lambda rng: _encode_number(f"{rng.randrange(1, 10**6) / 10**4:.4f}"), null_ratio=0.2),
    Field("is_active", "boolean", lambda rng: rng.choice([(b"true", b"t"), (b"false", b"f")])),
    Field("valid_from", "date", lambda rng: _encode_text(f"{_generate_datetime(rng):%F}")),
    Field("created_at", "timestamptz", _generate_timestamp),
    Field("closed_at", "timestamptz", _generate_timestamp, null_ratio=0.5),
    Field("email", "text", lambda rng: _encode_text(f"user{rng.randrange(10**7)}@example.org"), null_ratio=0.1),
    Field(
        "note", "text", lambda rng: _encode_text(" ".join(rng.choices(_WORDS, k=rng.randrange(3, 14)))), null_ratio=0.1
    ),
]
_ADDRESS = [
    Field("address.city", "text", lambda rng: _encode_text(rng.choice(_CITIES))),
    Field("address.zip", "integer", lambda rng: _encode_number(str(rng.randrange(100_000, 700_000)))),
]
_EVENT_ID = Field("eventId", "text", lambda rng: _encode_text(f"{rng.getrandbits(96):024x}"))


@cache
def _generate_value_pool(field: Field) -> list[Value]:
    """Pregenerates values for speed. The pool is large enough that zstd finds no repeats."""
    rng = random.Random(field.path)
    return [(b"null", b"") if rng.random() < field.null_ratio else field.generate(rng) for _ in range(_POOL_SIZE)]


class Aggregate:
    """If `merged` is set, events update a fixed set of ids. Otherwise each event has a new id."""

    def __init__(self, number: int, *, merged: bool = False, deletes: bool = False) -> None:
        self.name = f"org.example.Entity{number}"
        self.table = f"entity{number}"
        self.merged = merged
        self._delete_ratio = _DELETE_RATIO if deletes else 0
        self._rng = random.Random(number)
        top_level_fields = self._rng.sample(_FIELDS, self._rng.randint(9, len(_FIELDS)))
        self._fields = top_level_fields + _ADDRESS
        self.columns = {"id": "bigint"} | {field.path: field.type for field in self._fields}
        payload = f'{{"id":%d,{_build_json_members(top_level_fields)},"address":{{{_build_json_members(_ADDRESS)}}}}}'
        envelope = f'"eventId":%s,"producer":"shop-backend","schemaVersion":3,"aggregateName":"{self.name}"'
        self._template = f'{{{envelope},"operation":"%s","value":{payload}}}'.encode()

    def generate_events(self) -> Iterator[Event]:
        rng, new_ids = self._rng, itertools.count(1)
        while True:
            # Takes a slice of each field's pool, from a random start index.
            starts = [(field, rng.randrange(_POOL_SIZE - _CHUNK_SIZE)) for field in (_EVENT_ID, *self._fields)]
            slices = [
                zip(*_generate_value_pool(field)[start : start + _CHUNK_SIZE], strict=True) for field, start in starts
            ]
            (event_ids, *json_values), (_, *database_text) = zip(*slices, strict=True)
            rows = zip(event_ids, zip(*json_values, strict=True), zip(*database_text, strict=True), strict=True)
            for event_id, values, row in rows:
                key = rng.randrange(_MERGED_ID_COUNT) if self.merged else next(new_ids)
                if rng.random() < self._delete_ratio:
                    yield key, self._template % (event_id, b"DELETE", key, *values), None
                else:
                    yield key, self._template % (event_id, b"UPSERT", key, *values), b"%d|%s" % (key, b"|".join(row))


def _build_json_members(fields: list[Field]) -> str:
    return ",".join(f'"{field.path.rpartition(".")[2]}":%s' for field in fields)
