"""Writing an Arrow table into Greenplum with one Flight call."""

import datetime as dt
import json
import signal
import subprocess
import sys
from collections.abc import Iterator
from decimal import Decimal

import pyarrow as pa
import pytest

from e2e.flight.client import FLIGHT_ERRORS, Scenario, assert_rows, build_numbered_table
from harness import Cluster, Etcd, Greenplum, Tailrace, create_temporary_schema, wait_until
from harness.assertions import assert_contains
from harness.catalog import get_column_types, list_staging_tables
from harness.flight import FlightClient

# Sends some rows, and waits for a signal.
UNFINISHED_WRITE = """
import sys
import pyarrow as pa
from pyarrow import flight

table = pa.table({"id": range(50_000), "note": ["unfinished"] * 50_000})
writer, _ = flight.connect(sys.argv[1]).do_put(flight.FlightDescriptor.for_command(sys.argv[2]), table.schema)
writer.write_table(table, 1000)
print("sent", flush=True)
input()
"""


@pytest.fixture(scope="module")
def scenario(greenplum: Greenplum, etcd: Etcd, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Scenario]:
    with (
        Tailrace(tmp_path_factory.mktemp("flight")) as tailrace,
        create_temporary_schema(greenplum.get_database("dwh"), "flight_writes", tailrace) as target,
    ):
        tailrace.connections["one"] = {"url": target.url, "max_connections": 1}
        tailrace.connections["guarded"] = {"url": target.url, "read_only": True}
        with Cluster(tailrace, etcd=etcd) as cluster:
            yield Scenario(cluster, FlightClient(cluster.wait_for_leader()), target)


def build_write_request(scenario: Scenario, table: str, **keys: object) -> dict[str, object]:
    return {"target": "dwh", "into": scenario.database.qualify_table(table), **keys}


def test_a_large_table_in_one_batch_goes_through_the_segments(scenario: Scenario) -> None:
    table = build_numbered_table(12_000, "я" * 500)

    report = scenario.client.write(build_write_request(scenario, "large"), table)

    assert (report["state"], report["rows"], report["tables"][0]["load_path"]) == ("succeeded", 12_000, "native")
    assert_rows(scenario.database, "large", table)
    assert scenario.cluster.get_status(report["run_id"])["state"] == "succeeded"


def test_each_mode_on_one_connection(scenario: Scenario) -> None:
    def write_and_fetch(rows: dict[int, str], **keys: object) -> dict[int, str]:
        table = pa.table({"id": list(rows), "note": list(rows.values())}, build_numbered_table(1).schema)
        scenario.client.write(build_write_request(scenario, "modes", target="one", **keys), table, 1)
        return dict(scenario.database.fetch_rows("select id, string_agg(note, '') from modes group by 1"))

    assert write_and_fetch({1: "a", 2: "a"}) == {1: "a", 2: "a"}
    assert write_and_fetch({3: "b"}, mode="append") == {1: "a", 2: "a", 3: "b"}
    assert write_and_fetch({2: "c", 4: "c"}, mode="merge", key="id") == {1: "a", 2: "c", 3: "b", 4: "c"}
    assert write_and_fetch({5: "c"}, mode="delete_insert", key="note") == {1: "a", 3: "b", 5: "c"}
    assert write_and_fetch({}, mode="replace") == {}


TYPES = [
    (pa.int8(), -128, "smallint"),
    (pa.uint32(), 2**32 - 1, "bigint"),
    (pa.int64(), -(2**63), "bigint"),
    (pa.uint64(), 2**64 - 1, "numeric(20,0)"),
    (pa.float64(), 0.1 + 0.2, "double precision"),
    (pa.bool_(), False, "boolean"),
    (pa.decimal128(38, 10), Decimal("9" * 28 + ".0000000001"), "numeric(38,10)"),
    (pa.date32(), dt.date.min, "date"),
    (pa.time64("us"), dt.time.max, "time without time zone"),
    (pa.timestamp("ns"), dt.datetime(1969, 12, 31, 23, 59, 59, 999_999), "timestamp without time zone"),
    (pa.timestamp("s", "Europe/Moscow"), dt.datetime(2024, 1, 1, tzinfo=dt.UTC), "timestamp with time zone"),
    (pa.binary(), b"\0\xff\\", "bytea"),
    (pa.string(), "Ёж\t\\N\r\n😀", "text"),
    (pa.large_string(), "", "text"),
    (pa.string_view(), "longer than twelve bytes", "text"),
    (pa.dictionary(pa.int8(), pa.string()), "category", "text"),
    (pa.list_(pa.string()), ["NULL", None, 'a"b,'], "text[]"),
    (pa.struct({"n": pa.int64()}), {"n": 2**63 - 1}, "jsonb"),
]


@pytest.mark.parametrize("load_path", ["native", "segments"])
def test_each_type_is_loaded_exactly(scenario: Scenario, load_path: str) -> None:
    table = f"types_{load_path}"
    columns = {f"c{n}": pa.array([value, None], arrow_type) for n, (arrow_type, value, _) in enumerate(TYPES)}

    scenario.client.write(
        build_write_request(scenario, table, load_path=load_path), pa.table({"id": [1, 2], **columns}), 1
    )

    assert list(get_column_types(scenario.database, table).values())[1:] == [name for _, _, name in TYPES]
    # Fetch in binary format, because Greenplum rounds floats in text format.
    with scenario.database.connect() as connection:
        actual = connection.execute(f"select * from {table} order by id", binary=True).fetchall()
    assert actual == [(1, *(value for _, value, _ in TYPES)), (2, *[None] * len(TYPES))]


def test_a_bad_value_in_the_last_batch_leaves_the_table_unchanged(scenario: Scenario) -> None:
    entry = build_write_request(scenario, "checked", columns={"id": "smallint"}, load_path="segments")
    scenario.client.write(entry, build_numbered_table(3))

    with pytest.raises(FLIGHT_ERRORS) as error_info:
        scenario.client.write(entry, build_numbered_table(2**15, "new"), 1000)

    assert_contains(str(error_info.value), '"id"', "32768")
    assert_rows(scenario.database, "checked", build_numbered_table(3))
    assert list_staging_tables(scenario.database) == []


@pytest.mark.parametrize("termination", ["killed", "interrupted"])
def test_a_client_that_exits_during_a_write_loads_nothing(scenario: Scenario, termination: str) -> None:
    entry = build_write_request(scenario, termination, mode="append")
    scenario.client.write(entry, build_numbered_table(3))
    leader = f"grpc://127.0.0.1:{scenario.cluster.wait_for_leader().port}"
    command = [sys.executable, "-c", UNFINISHED_WRITE, leader, json.dumps(entry)]

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as client:
        assert client.stdout.readline() == b"sent\n"
        client.send_signal(signal.SIGKILL if termination == "killed" else signal.SIGINT)

    scenario.client.write(entry, build_numbered_table(3).slice(0, 0))
    wait_until(lambda: all(run["state"] != "running" for run in scenario.cluster.list_runs()), "every run to end")
    assert_rows(scenario.database, termination, build_numbered_table(3))


def test_rows_that_do_not_end_with_done_are_refused(scenario: Scenario) -> None:
    writer, _ = scenario.client.begin_write(build_write_request(scenario, "unfinished"), build_numbered_table(1).schema)
    writer.write_table(build_numbered_table(3))

    with pytest.raises(FLIGHT_ERRORS, match="done"):
        writer.close()

    assert not scenario.database.has_table("unfinished")


def test_the_same_run_id_changes_nothing_and_is_refused_for_another_table(scenario: Scenario) -> None:
    entry = build_write_request(scenario, "once", mode="append", run_id="flight-once")

    reports = [scenario.client.write(entry, build_numbered_table(10)) for _ in range(2)]

    assert [(report["run_id"], report["rows"]) for report in reports] == [("flight-once", 10)] * 2
    assert_rows(scenario.database, "once", build_numbered_table(10))
    with pytest.raises(FLIGHT_ERRORS, match="flight-once"):
        scenario.client.write(entry | build_write_request(scenario, "other"), build_numbered_table(10))


def test_the_run_id_of_a_failed_write_takes_corrected_rows(scenario: Scenario) -> None:
    entry = build_write_request(scenario, "corrected", run_id="flight-corrected")
    with pytest.raises(FLIGHT_ERRORS, match="replace_nul"):
        scenario.client.write(entry, build_numbered_table(5, "\0"))

    scenario.client.write(entry, build_numbered_table(4))

    assert_rows(scenario.database, "corrected", build_numbered_table(4))


def test_rows_of_another_loader_are_replaced_only_with_adopt(scenario: Scenario) -> None:
    scenario.database.execute(
        "create table theirs as select 9::bigint as id, 'theirs'::text as note distributed by (id)"
    )

    with pytest.raises(FLIGHT_ERRORS, match="adopt"):
        scenario.client.write(build_write_request(scenario, "theirs"), build_numbered_table(2))
    scenario.client.write(build_write_request(scenario, "theirs", adopt=True), build_numbered_table(2))

    assert_rows(scenario.database, "theirs", build_numbered_table(2))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"target": "nowhere"}, "nowhere"),
        ({"target": "guarded"}, "read.only"),
        ({"target": "URL"}, "name"),
        ({"into": None}, "into"),
        ({"mode": "merge"}, "key"),
        ({"mdoe": "append"}, "mode"),
        ({"source": "dwh", "from": "pg_catalog.pg_class"}, "source|from"),
    ],
    ids=str,
)
def test_a_bad_entry_is_refused_with_its_cause(scenario: Scenario, keys: dict[str, object], cause: str) -> None:
    entry = build_write_request(scenario, "refused") | keys
    entry = {key: scenario.database.url if value == "URL" else value for key, value in entry.items() if value}

    with pytest.raises(FLIGHT_ERRORS, match=cause):
        scenario.client.write(entry, build_numbered_table(2))

    assert not scenario.database.has_table("refused")
