"""An update omits its unchanged TOAST values from the log."""

import pytest

from e2e.capture.scenario import (
    TOAST_TRANSACTIONS,
    Capture,
    build_large_value,
    list_snapshot_notes,
    on_both_targets,
    on_both_versions,
)
from harness.assertions import assert_contains


@on_both_targets
@on_both_versions
def test_unchanged_values_survive_updates_key_changes_and_compaction(capture: Capture) -> None:
    capture.create_toast_table()
    capture.load()

    capture.load_changes_and_compare(*TOAST_TRANSACTIONS)

    assert capture.fetch_ids(where="length(body) = 6400") == [1, 3, 4, 5, 20, 60]
    assert capture.source.fetch_value("select relreplident from pg_class where oid = 'orders'::regclass") == "d"


@pytest.mark.slow
@on_both_targets
@pytest.mark.parametrize("identity", ["full", "using index identity_index"])
def test_other_replica_identities(capture: Capture, identity: str) -> None:
    capture.create_toast_table()
    capture.source.execute(f"""
        alter table orders alter status set not null;
        create unique index identity_index on orders (status, id);
        alter table orders replica identity {identity}
    """)
    capture.load()

    capture.load_changes_and_compare(*TOAST_TRANSACTIONS, "delete from orders where id = 1")

    assert capture.fetch_ids() == [3, 4, 5, 20, 60]


@pytest.mark.slow
@on_both_targets
def test_each_of_several_values_is_kept_or_replaced_separately(capture: Capture) -> None:
    capture.create_toast_table()
    capture.source.execute("""
        alter table orders add image bytea, add document jsonb, add tags text[];
        alter table orders alter image set storage external, alter document set storage external,
            alter tags set storage external;
        update orders set image = decode(repeat('005c0aff' || id || id, 2000), 'hex'),
            document = jsonb_build_object('я', body || E'\\\\\\t"'), tags = array[body, null, E'\\\\N', '']
    """)
    capture.load()

    capture.load_changes_and_compare(
        "update orders set body = null where id = 1",
        "update orders set image = '' where id in (1, 2)",
        f"update orders set document = to_jsonb({build_large_value(0)}) where id = 3",
        "update orders set id = id + 10",
    )


@pytest.mark.slow
@on_both_targets
def test_a_key_that_is_stored_out_of_line(capture: Capture) -> None:
    capture.source.execute("""
        create table orders (id text primary key, status text);
        alter table orders alter id set storage external;
        insert into orders select repeat(md5(n::text), 75), n from generate_series(1, 4) n
    """)
    toast_table = capture.source.fetch_value(
        "select reltoastrelid::regclass from pg_class where oid = 'orders'::regclass"
    )
    assert capture.source.count_rows(toast_table) > 0
    capture.entries["orders"] = {}
    capture.load()

    capture.load_changes_and_compare(
        "update orders set status = 'paid' where status = '1'",
        "update orders set id = id || 'x' where status = '2'",
        "update orders set status = 'paid' where status = '2'",
        "delete from orders where status = '3'",
    )


@pytest.mark.slow
def test_an_update_of_a_row_that_the_target_lacks_causes_a_snapshot(capture: Capture) -> None:
    capture.create_toast_table()
    capture.load()
    capture.target.execute("delete from orders where id = 2")
    capture.commit("update orders set status = 'paid' where id = 2")

    (note,) = list_snapshot_notes(capture.load_and_compare())

    assert_contains(note, "the target lacks a row")
