"""`discover` offers capture where the source allows it."""

from e2e.capture.scenario import Capture
from harness import Schema, Tailrace
from harness.assertions import assert_contains


def test_discover_writes_a_job_for_the_tables_that_can_be_captured(capture: Capture) -> None:
    capture.create_table()
    capture.source.execute("create table keyless (id int)")
    command = ("discover", "source", "--schema", capture.source.schema)
    assert_contains(capture.tailrace.call(*command).expect().stdout, "--capture")

    job = capture.tailrace.call(*command, "--capture").expect().stdout

    assert_contains(job, "capture: log", "keyless", "active: false")
    assert (capture.list_slots(), capture.list_publications()) == ([], [])
    capture.tailrace.run(job).expect()
    capture.commit("delete from orders where id = 1")
    capture.tailrace.run(job).expect()
    capture.assert_equal()
    assert capture.list_published_tables() == ["orders"]


def test_a_source_without_logical_decoding_gets_no_offer(postgres_target: Schema, tailrace: Tailrace) -> None:
    postgres_target.execute("create table orders (id int primary key)")

    job = tailrace.call("discover", "dwh", "--schema", postgres_target.schema).expect().stdout

    assert "orders" in job and "capture" not in job
