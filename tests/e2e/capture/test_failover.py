"""The source's standby is promoted."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pytest

from e2e.capture.scenario import Capture, on_postgres_18
from harness import Postgres, Schema, Tailrace, wait_until
from harness.assertions import assert_contains
from harness.postgres import CAPTURE_SETTINGS, Standby

pytestmark = pytest.mark.slow


@pytest.fixture
def primary(source_home: Path) -> Iterator[Postgres]:
    with Postgres(home=source_home, settings=CAPTURE_SETTINGS) as server:
        yield server


@pytest.fixture
def standby(primary: Postgres) -> Iterator[Standby]:
    primary.admin.execute("select pg_create_physical_replication_slot('standby', true)")
    with primary.create_standby({"primary_slot_name": "standby", "hot_standby_feedback": "on"}) as server:
        yield server


@pytest.fixture
def capture(primary: Postgres, standby: Standby, target: Schema, tailrace: Tailrace) -> Capture:
    tailrace.connections["source"] = primary.url
    capture = Capture(primary.admin.create_schema(target.schema), target, tailrace)
    capture.create_table()
    return capture


def synchronize_slot(capture: Capture, standby: Standby) -> None:
    """Waits until the standby has a persistent copy of the capture's slot."""
    standby.admin.execute("alter system set sync_replication_slots = on")
    standby.admin.execute("select pg_reload_conf()")

    def has_persistent_slot() -> object:
        # The copy stays temporary until the primary's slot has passed the position at which it was created.
        capture.commit("select pg_log_standby_snapshot()")
        capture.load_changes()
        return standby.admin.count_rows("pg_replication_slots where synced and not temporary")

    wait_until(has_persistent_slot, "the standby to synchronize the slot", 120)


def promote_standby(capture: Capture, primary: Postgres, standby: Standby) -> None:
    primary.kill()
    assert standby.admin.fetch_value("select pg_promote()")
    capture.source = replace(capture.source, port=standby.port)
    capture.tailrace.connections["source"] = standby.url


@on_postgres_18
def test_the_capture_continues_from_a_failover_slot(capture: Capture, primary: Postgres, standby: Standby) -> None:
    capture.load()
    synchronize_slot(capture, standby)
    capture.load_changes("insert into orders values (6)")
    capture.commit("insert into orders values (7)")
    standby.wait_for_replay()

    promote_standby(capture, primary, standby)

    capture.load_changes_and_compare("delete from orders where id = 1")
    capture.load_changes_and_compare("insert into orders values (8)")
    assert capture.fetch_ids() == [2, 3, 4, 5, 6, 7, 8]


@on_postgres_18
def test_a_promoted_standby_that_lacks_loaded_changes_stops_the_job(
    capture: Capture, primary: Postgres, standby: Standby
) -> None:
    capture.load()
    synchronize_slot(capture, standby)
    standby.stop()
    capture.load_changes("insert into orders values (6, 'lost')")
    primary.kill()
    standby.start()
    promote_standby(capture, primary, standby)
    # The new timeline passes the table's position, so comparing the two LSNs would not reveal the fork.
    capture.commit("insert into orders select n, 'new' from generate_series(7, 5000) n", "select pg_switch_wal()")

    assert_contains(capture.load_expecting_error(), "failed over", "--backfill")

    capture.load_and_compare("--backfill")
    capture.load_changes_and_compare("delete from orders where id = 1")


def test_a_standby_is_refused_and_has_no_slot_after_its_promotion(
    capture: Capture, primary: Postgres, standby: Standby
) -> None:
    capture.load()
    capture.commit("delete from orders where id = 1")
    standby.wait_for_replay()
    capture.tailrace.connections["source"] = standby.url
    assert_contains(capture.load_expecting_error(), "is a standby")

    promote_standby(capture, primary, standby)

    assert_contains(capture.load_expecting_error(), "does not exist", "--backfill")
    capture.load_and_compare("--backfill")
    capture.load_changes_and_compare("delete from orders where id = 2")
