"""Reading a table as Flight streams from the workers."""

import datetime as dt
import math
from collections.abc import Iterator
from decimal import Decimal

import pyarrow as pa
import pytest
from pyarrow import flight

from e2e.flight.client import FLIGHT_ERRORS, Scenario, find_worker, get_run_id, get_sorted_ids
from harness import Cluster, Etcd, Postgres, Tailrace, create_temporary_schema, wait_until
from harness.assertions import assert_contains
from harness.catalog import count_loader_sessions
from harness.flight import FlightClient
from harness.jobs import build_entry
from harness.orders import create_orders

ROW_COUNT = 4000
ALL_IDS = list(range(1, ROW_COUNT + 1))
UTC = dt.UTC


@pytest.fixture(scope="module")
def scenario(postgres: Postgres, etcd: Etcd, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Scenario]:
    """The connections "one" and "two" use roles with a server-side connection limit of 1 and 2."""
    with (
        Tailrace(tmp_path_factory.mktemp("flight")) as tailrace,
        create_temporary_schema(postgres.get_database("source"), "flight_reads", tailrace) as source,
    ):
        create_orders(source, ROW_COUNT, note_bytes=100)
        for name, limit in {"one": 1, "two": 2}.items():
            role = source.create_role(f"flight_{name}", f"in role pg_read_all_data connection limit {limit}")
            tailrace.connections[name] = {"url": role.url, "max_connections": limit}
        with Cluster(tailrace, etcd=etcd, workers=3) as cluster:
            yield Scenario(cluster, FlightClient(cluster.wait_for_leader()), source)


def build_read_request(scenario: Scenario, table: str = "orders", **keys: object) -> dict[str, object]:
    return {"source": "source", **build_entry(scenario.database, table, **keys)}


def test_streams_from_several_workers_share_one_snapshot_while_the_table_changes(scenario: Scenario) -> None:
    source = scenario.database
    create_orders(source, ROW_COUNT, "changing")
    before = source.fetch_rows("select * from changing order by id")

    info = scenario.client.get_flight_info(build_read_request(scenario, "changing", split_rows=400))
    source.execute("delete from changing where id % 3 = 0; update changing set total = 0, id = -id")
    first = scenario.client.fetch(info.endpoints[:2])
    source.execute("delete from changing; insert into changing (id) values (0)")
    source.execute("vacuum changing")
    table = pa.concat_tables([first, scenario.client.fetch(info.endpoints[2:])])

    assert len({find_worker(scenario.cluster, endpoint).name for endpoint in info.endpoints}) > 1
    assert table.schema == info.schema
    assert [tuple(row.values()) for row in table.sort_by("id").to_pylist()] == before


@pytest.mark.parametrize("connection", ["source", "one", "two"])
@pytest.mark.parametrize("threads", [1, 16], ids=["in turn", "at once"])
def test_endpoints_are_read_in_any_order_within_the_connection_limit(
    scenario: Scenario, connection: str, threads: int
) -> None:
    endpoints = scenario.client.get_flight_info(
        build_read_request(scenario, split_rows=300) | {"source": connection}
    ).endpoints

    table = scenario.client.fetch(endpoints[::-1], threads)

    assert len(endpoints) > 8
    assert get_sorted_ids(table) == ALL_IDS


def test_a_finished_read_releases_its_snapshot(scenario: Scenario) -> None:
    snapshot_holders = "pg_stat_activity where application_name ~ '^tailrace' and backend_xmin is not null"
    endpoints = scenario.client.get_flight_info(build_read_request(scenario, split_rows=1000)).endpoints
    assert scenario.database.count_rows(snapshot_holders)

    scenario.client.fetch(endpoints)

    wait_until(lambda: not scenario.database.count_rows(snapshot_holders), "the snapshot to be released")


def test_cancelling_the_run_ends_a_read(scenario: Scenario) -> None:
    endpoints = scenario.client.get_flight_info(build_read_request(scenario, split_rows=1000)).endpoints

    scenario.cluster.call("cancel", get_run_id(endpoints[0])).expect()

    with pytest.raises(FLIGHT_ERRORS):
        scenario.client.fetch(endpoints)


def test_an_entry_selects_rows_and_columns(scenario: Scenario) -> None:
    request = build_read_request(scenario, select=["id", "total"], where="id <= 2", columns={"total": "text"})
    query = {"source": "source", "query": f"select id from {scenario.database.qualify_table('orders')}"}

    assert scenario.client.read(request).to_pydict() == {"id": [1, 2], "total": ["1.25", "2.50"]}
    assert get_sorted_ids(scenario.client.read(query | {"split_by": "id", "split_rows": 1000})) == ALL_IDS


def test_no_rows_give_an_empty_table_with_its_columns(scenario: Scenario) -> None:
    table = scenario.client.read(build_read_request(scenario, where="false"))

    assert (table.num_rows, table.column_names) == (0, ["id", "day", "total", "note"])


TYPES = [
    ("(-32768)::smallint", pa.int16(), -32768),
    ("2147483647", pa.int32(), 2**31 - 1),
    ("'-9223372036854775808'::bigint", pa.int64(), -(2**63)),
    ("'-Infinity'::real", pa.float32(), -math.inf),
    ("0.1::float8 + 0.2", pa.float64(), 0.1 + 0.2),
    ("true", pa.bool_(), True),
    (f"{'9' * 28}.0000000001::numeric(38,10)", pa.decimal128(38, 10), Decimal("9" * 28 + ".0000000001")),
    (f"{'9' * 60}.50", pa.string(), "9" * 60 + ".50"),
    ("date '0001-01-01'", pa.date32(), dt.date.min),
    ("time '23:59:59.999999'", pa.time64("us"), dt.time.max),
    ("timestamp '9999-12-31 23:59:59.999999'", pa.timestamp("us"), dt.datetime.max),
    ("timestamptz '2024-03-10 05:30+03'", pa.timestamp("us", "UTC"), dt.datetime(2024, 3, 10, 2, 30, tzinfo=UTC)),
    (r"'\x00ff5c'::bytea", pa.binary(), b"\0\xff\\"),
    (r"E'Ёж\t\\N\n😀'::text", pa.string(), "Ёж\t\\N\n😀"),
    ("''::text", pa.string(), ""),
    ("""'{"n": 12345678901234567890123}'::jsonb""", pa.string(), '{"n": 12345678901234567890123}'),
    ("array[1, null]", pa.list_(pa.int32()), [1, None]),
    ("""array['NULL', null, 'a"b,', '']""", pa.list_(pa.string()), ["NULL", None, 'a"b,', ""]),
    ("interval '1 month -2 days'", pa.string(), "1 mon -2 days"),
]


def test_each_type_is_loaded_exactly(scenario: Scenario) -> None:
    values = ", ".join(f"{sql} as c{n}" for n, (sql, _, _) in enumerate(TYPES))
    scenario.database.execute(f"create table types as select {values}; insert into types default values")

    table = scenario.client.read(build_read_request(scenario, "types"))

    assert [(column.type, column.to_pylist()) for column in table.columns] == [
        (arrow_type, [value, None]) for _, arrow_type, value in TYPES
    ]


def test_a_value_larger_than_a_grpc_message_arrives(scenario: Scenario) -> None:
    table = scenario.client.read({"source": "source", "query": "select repeat('я', 3000000) as v"})

    assert table["v"].to_pylist() == ["я" * 3_000_000]


def test_a_value_that_arrow_cannot_hold_is_an_error_until_its_column_is_text(scenario: Scenario) -> None:
    scenario.database.execute("create table far (id int primary key, at date); insert into far values (7, 'infinity')")

    with pytest.raises(FLIGHT_ERRORS) as error_info:
        scenario.client.read(build_read_request(scenario, "far"))

    assert_contains(str(error_info.value), '"at"', "id=7")
    assert scenario.client.read(build_read_request(scenario, "far", columns={"at": "text"}))["at"].to_pylist() == [
        "infinity"
    ]


def test_a_source_that_fails_midway_gives_an_error(scenario: Scenario) -> None:
    query = "select 1 / (200000 - n) as id from generate_series(1, 200000) n"

    with pytest.raises(FLIGHT_ERRORS, match="division by zero"):
        scenario.client.read({"source": "source", "query": query})


def test_an_endpoint_is_read_once(scenario: Scenario) -> None:
    endpoints = scenario.client.get_flight_info(build_read_request(scenario, split_rows=1000)).endpoints
    first = scenario.client.fetch(endpoints[:1])

    with pytest.raises(FLIGHT_ERRORS):
        scenario.client.fetch(endpoints[:1])

    assert get_sorted_ids(pa.concat_tables([first, scenario.client.fetch(endpoints[1:])])) == ALL_IDS


def test_an_unknown_ticket_is_refused(scenario: Scenario) -> None:
    location = f"grpc://127.0.0.1:{scenario.cluster.workers[0].port}"

    with pytest.raises(FLIGHT_ERRORS, match="ticket"):
        scenario.client.fetch([flight.FlightEndpoint(b"nonsense", [location])])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"from": "public.missing"}, "missing"),
        ({"source": "nowhere"}, "nowhere"),
        ({"source": None}, "source"),
        ({"wher": "id = 1"}, "where"),
        ({"where": "colour = 1"}, "colour"),
        ({"cursor": "id"}, "cursor"),
        ({"target": "source"}, "target"),
        ({"from": "flight_reads.*"}, "one table"),
    ],
    ids=str,
)
def test_a_bad_entry_is_refused_with_its_cause(scenario: Scenario, keys: dict[str, object], cause: str) -> None:
    with pytest.raises(FLIGHT_ERRORS, match=cause):
        scenario.client.get_flight_info(
            {key: value for key, value in (build_read_request(scenario) | keys).items() if value}
        )


@pytest.mark.parametrize("command", [b"select 1", b"[]", b"\xff", b""])
def test_a_command_that_is_not_a_table_entry_is_refused(scenario: Scenario, command: bytes) -> None:
    with pytest.raises(pa.ArrowInvalid):
        scenario.client.coordinator.get_flight_info(
            flight.FlightDescriptor.for_command(command), scenario.client.options
        )


def test_a_url_is_refused(scenario: Scenario, postgres: Postgres) -> None:
    other = postgres.get_database("dwh")

    with pytest.raises(FLIGHT_ERRORS, match="name"):
        scenario.client.get_flight_info({"source": other.url, "query": "select 1"})

    assert count_loader_sessions(other) == 0
