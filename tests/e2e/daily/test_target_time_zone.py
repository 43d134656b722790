"""Adopting a table whose `timestamp` column holds local time."""

import pytest

from e2e.daily.orders import Orders, slow_on_greenplum
from harness.assertions import assert_contains

LOCAL_TIMES_QUERY = "select id, at::text from orders order by id"


def build_hourly_query(last_id: int) -> str:
    return f"select n, timestamptz '2024-01-01 00:00+00' + n * interval '1h' as at from generate_series(1, {last_id}) n"


def create_hourly_rows(orders: Orders, zone: str, mode: str = "append", constraint: str = "primary key") -> None:
    """The source has 20 hourly rows, so a shifted time equals another row's. The target has 10, in `zone`."""
    orders.create(
        f"id int {constraint}, at timestamptz", build_hourly_query(20), mode=mode, cursor="at", initial="target"
    )
    orders.create_target(
        "id int, at timestamp", f"select n, at at time zone '{zone}' from ({build_hourly_query(10)}) hours"
    )


def assert_local_times(orders: Orders, zone: str) -> None:
    expected = orders.source.fetch_rows(f"select id, (at at time zone '{zone}')::text from orders order by id")
    assert orders.target.fetch_rows(LOCAL_TIMES_QUERY) == expected


@pytest.mark.parametrize("mode", ["append", pytest.param("merge", marks=pytest.mark.slow)])
def test_a_moscow_time_target_needs_target_time_zone(orders: Orders, mode: str) -> None:
    create_hourly_rows(orders, "Europe/Moscow", mode)

    assert_contains(orders.load_expecting_error("--adopt"), "+03:00", "target_time_zone")

    orders.keys["target_time_zone"] = "Europe/Moscow"
    orders.load("--adopt")
    assert_local_times(orders, "Europe/Moscow")
    orders.source.execute("insert into orders values (21, '2024-01-01 21:00+00')")
    assert orders.load()["rows"] == 1
    assert_local_times(orders, "Europe/Moscow")
    orders.call("verify").expect()
    orders.call("verify", target_time_zone=None).expect(1)


@slow_on_greenplum
@pytest.mark.parametrize(
    ("zone", "offset", "constraint"),
    [
        ("America/New_York", "-05:00", "primary key"),
        ("Asia/Kolkata", "+05:30", "primary key"),
        ("Europe/Moscow", "+03:00", ""),
    ],
    ids=["west", "half_hour", "no_key"],
)
def test_the_error_reports_the_utc_offset(orders: Orders, zone: str, offset: str, constraint: str) -> None:
    create_hourly_rows(orders, zone, constraint=constraint)

    assert_contains(orders.load_expecting_error("--adopt"), offset, "target_time_zone")

    assert orders.load("--adopt", target_time_zone=zone)["rows"] == 10
    assert_local_times(orders, zone)


@slow_on_greenplum
def test_a_wrong_zone_is_rejected_by_plan_and_run(orders: Orders) -> None:
    create_hourly_rows(orders, "UTC")
    planned = orders.call("plan", "--json", "--adopt", target_time_zone="Europe/Moscow").expect(1).table

    assert_contains(planned["error"], "target_time_zone")
    assert_contains(orders.load_expecting_error("--adopt", target_time_zone="Europe/Moscow"), "target_time_zone")

    assert orders.load("--adopt")["rows"] == 10
    assert_local_times(orders, "UTC")


@slow_on_greenplum
def test_an_unknown_zone_is_named(orders: Orders) -> None:
    create_hourly_rows(orders, "UTC")

    result = orders.call("run", "--adopt", target_time_zone="Europe/Moskva")

    assert result.code in (1, 2), result
    assert_contains(result.stderr, "Europe/Moskva")
    assert orders.target.count_rows("orders") == 10


def test_only_zoned_values_in_timestamp_columns_are_converted(orders: Orders) -> None:
    """The first two rows are the same wall-clock time in Berlin, on either side of the end of summer time."""
    times = ["2024-10-27 00:30+00", "2024-10-27 01:30+00", "2024-01-01 00:00+00", "infinity"]
    rows = ", ".join(f"({id}, '{time}', '{time}', '2024-01-01 12:00')" for id, time in enumerate(times))
    orders.create("id int primary key, at timestamptz, instant timestamptz, plain timestamp", f"values {rows}")
    orders.create_target("id int, at timestamp, instant timestamptz, plain timestamp")

    orders.load(target_time_zone="Europe/Berlin")

    expected = ["2024-10-27 02:30:00", "2024-10-27 02:30:00", "2024-01-01 01:00:00", "infinity"]
    assert orders.target.fetch_rows(LOCAL_TIMES_QUERY) == list(enumerate(expected))
    unchanged_columns = ["id", "instant", "plain"]
    assert orders.target.compute_checksum("orders", unchanged_columns) == orders.source.compute_checksum(
        "orders", unchanged_columns
    )
    orders.call("verify", target_time_zone="Europe/Berlin").expect()


@slow_on_greenplum
def test_a_rounded_cursor_stops_append(orders: Orders) -> None:
    orders.create(
        "id int primary key, at timestamptz", build_hourly_query(20), mode="append", cursor="at", initial="target"
    )
    orders.source.execute("update orders set at = at + interval '123456 microseconds'")
    orders.create_target(
        "id int, at timestamptz", f"select n, at + interval '123 ms' from ({build_hourly_query(10)}) hours"
    )

    assert_contains(orders.load_expecting_error("--adopt"), "state set")

    orders.set_position("2024-01-01 10:00:01+00")
    orders.load("--adopt")
    assert orders.fetch_ids() == list(range(1, 21))
