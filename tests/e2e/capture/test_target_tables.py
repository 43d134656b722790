"""Target tables that a user has created or extended."""

import pytest

from e2e.capture.scenario import Capture, on_both_targets
from harness.catalog import list_staging_tables
from harness.markers import on_greenplum

pytestmark = pytest.mark.slow


@on_both_targets
def test_target_only_columns_keep_their_values(capture: Capture) -> None:
    capture.create_toast_table()
    capture.load()
    capture.target.execute("alter table orders add review text default 'none'; update orders set review = 'kept'")

    capture.load_changes_and_compare(
        "update orders set status = 'paid' where id = 1",
        "delete from orders where id = 2",
        "insert into orders values (6)",
    )

    assert (capture.fetch_ids(where="review = 'kept'"), capture.fetch_ids(where="review = 'none'")) == (
        [1, 3, 4, 5],
        [6],
    )
    assert list_staging_tables(capture.target) == []


@on_both_targets
def test_audit_columns_change_only_in_changed_rows(capture: Capture) -> None:
    capture.create_table(audit_columns=["_loaded_at"])
    capture.load()

    capture.load_changes_and_compare("update orders set status = 'paid' where id = 1", "insert into orders values (6)")

    assert capture.fetch_ids(where="_loaded_at > (select min(_loaded_at) from orders)") == [1, 6]


@on_greenplum
@pytest.mark.parametrize(
    "layout",
    [
        "with (appendonly = true, orientation = column) distributed by (id)",
        "with (appendonly = true) distributed randomly",
        "distributed by (status)",
        "distributed replicated",
        "distributed by (id) partition by list (status) (partition paid values ('paid'), default partition other)",
    ],
    ids=["column", "random", "other_key", "replicated", "partitioned"],
)
def test_greenplum_layouts(capture: Capture, layout: str) -> None:
    capture.create_toast_table()
    capture.target.execute(f"create table orders (body text, status text, id bigint) {layout}")
    capture.load()

    capture.load_changes_and_compare(
        "update orders set status = 'paid' where id < 3",
        "update orders set id = 20 where id = 2",
        "delete from orders where id = 3",
    )
    capture.load_changes_and_compare("truncate orders; insert into orders values (1, 'paid')")


def test_unique_values_move_between_rows(capture: Capture) -> None:
    capture.create_table(rows="values (1, 'a'), (2, 'b')")
    capture.target.execute("create table orders (id int primary key, status text unique)")
    capture.load()

    capture.load_changes("update orders set status = case id when 1 then 'b' else 'a' end")

    assert capture.target.fetch_rows("select * from orders order by id") == [(1, "b"), (2, "a")]
