"""Load paths, table layout and privileges in the warehouse."""

import pytest

from e2e.kafka.events import (
    Events,
    build_event,
    build_order_events,
    build_person_events,
    get_table_report,
    on_both_targets,
)
from harness import Message, Postgres
from harness.assertions import assert_contains
from harness.catalog import list_staging_tables
from harness.markers import on_greenplum


def build_large_person_events(count: int) -> list[Message]:
    """Builds `count` events of 10 kB each, all in partition 0."""
    return [build_event("Person", id, "я\t" * 2500, partition=0) for id in range(count)]


@on_greenplum
def test_large_outputs_go_to_the_segments_and_small_ones_through_copy(events: Events) -> None:
    events.tables["latest"] = events.tables["people"] | {"mode": "merge", "key": "id"}
    events.send(build_large_person_events(1200), build_order_events([0]))
    for arguments in [(), ("--offsets", "earliest")]:
        report = events.load(*arguments, commit_interval="1m")
        paths = {table: get_table_report(report, table)["load_path"] for table in ("everything", "people", "orders")}
        assert paths == {"everything": "native", "people": "native", "orders": "copy"}
        assert events.fetch_ids("people") == events.fetch_ids("latest") == list(range(1200))
    assert events.target.fetch_column("select distinct name from people") == ["я\t" * 2500]
    events.assert_raw_table_complete()
    assert list_staging_tables(events.target) == []


@on_greenplum
def test_new_tables_have_the_configured_layout(events: Events) -> None:
    partitions = "range (id) (start (0) end (4) every (2), default partition other)"
    events.tables["parted"] = events.tables["people"] | {"partition_by": partitions, "storage": "column"}
    events.tables["orders"] |= {"distributed_by": "name"}
    events.tables["shared"] = events.tables["people"] | {"distributed_by": "replicated", "mode": "merge", "key": "id"}
    events.send(build_person_events(range(6)))
    events.load()
    events.load("--offsets", "earliest")

    def fetch_table_property(table: str, expression: str) -> object:
        return events.target.fetch_value(f"select {expression} from pg_class where oid = '{table}'::regclass")

    assert events.target.get_storage("everything") in ("row", "column")
    assert_contains(fetch_table_property("everything", "reloptions::text"), "compresstype")
    assert (events.target.get_storage("people"), events.target.get_storage("parted")) == ("heap", "column")
    assert fetch_table_property("orders", "pg_get_table_distributedby(oid)") == "DISTRIBUTED BY (name)"
    assert fetch_table_property("people", "reltuples") == 6, "the table was not analysed"
    assert events.fetch_ids("parted") == events.fetch_ids("shared") == list(range(6))
    assert events.fetch_ids("parted_1_prt_other") == [4, 5]


@on_both_targets
def test_dml_privileges_and_an_owned_ledger_schema_are_sufficient(events: Events) -> None:
    target = events.target
    events.tables["orders"] |= {"mode": "merge", "key": "id"}
    events.load()
    role = target.create_role(f"{target.schema}_writer")
    target.execute(f"""
        drop schema tailrace cascade;
        create schema tailrace authorization {role.user};
        grant usage on schema {target.schema} to {role.user};
        grant select, insert, delete on people, everything to {role.user};
        grant select, insert on orders to {role.user}
    """)
    events.tailrace.connections["dwh"] = role.url
    events.send(build_person_events(range(4)), build_order_events([0, 1, 1]), [build_event("Person", "bad")])

    (grant,) = get_table_report(events.call("plan", "--json").expect(1).report, "orders")["detail"]["missing_grants"]
    assert grant in events.load_expecting_error("orders")
    assert events.fetch_ids("people") == [0, 1, 2, 3]

    target.execute(grant)
    events.load("--offsets", "earliest")
    assert (events.fetch_ids("people"), events.fetch_ids("orders"), len(events.fetch_rejects())) == (
        [0, 1, 2, 3],
        [0, 1],
        1,
    )
    events.assert_raw_table_complete()


def test_one_connection_to_each_side_is_enough(events: Events) -> None:
    role = events.target.create_role(f"{events.target.schema}_one", "connection limit 1")
    events.target.execute(f"grant all on schema {events.target.schema} to {role.user}")
    events.target.execute(f"create schema tailrace authorization {role.user}")
    connections = events.tailrace.connections
    connections["dwh"] = {"url": role.url, "max_connections": 1}
    connections["bus"] = {"url": connections["bus"], "max_connections": 1}
    events.send(build_person_events(range(4)))
    events.load()
    events.assert_raw_table_complete()


@pytest.mark.slow
@on_both_targets
def test_a_run_commits_bounded_batches_and_stops_at_the_initial_end_offsets(events: Events) -> None:
    events.keep_only_people_table(audit_columns=["_loaded_at"])
    events.send(build_large_person_events(12_000))
    run = events.tailrace.start_run(events.build_job(commit_interval="1m"))
    events.wait_until(run, events.fetch_ids, "the first commit")
    run.pause()
    assert len(events.fetch_ids()) < 12_000
    events.send(build_person_events([12_000, 12_001]))
    run.resume()
    run.wait_for_result().expect()
    assert events.fetch_ids() == list(range(12_000))
    assert max(events.target.fetch_column("select sum(octet_length(name)) from people group by _loaded_at")) <= 32 << 20


def test_merge_does_not_cascade_deletes_to_another_table(events: Events) -> None:
    events.keep_only_people_table(mode="merge", key="id")
    events.send(build_person_events([1]))
    events.load()
    events.target.execute("""
        alter table people add primary key (id);
        create table notes (id bigint references people on delete cascade);
        insert into notes values (1)
    """)
    events.send(build_person_events([1]))
    result = events.call("run")
    assert events.fetch_ids("notes") == [1], result


def test_a_deferred_constraint_violation_does_not_affect_other_tables(events: Events) -> None:
    events.load()
    events.target.execute("alter table people add unique (id) deferrable initially deferred")
    events.send(build_person_events([1, 1]), build_order_events([1]))
    result = events.call("run")
    assert events.fetch_ids("orders") == [1], result


def test_a_character_outside_the_database_encoding_rejects_only_its_message(events: Events, postgres: Postgres) -> None:
    postgres.admin.execute(f"create database {events.topic.name} encoding 'WIN1251' locale 'C' template template0")
    events.target = postgres.get_database(events.topic.name).create_schema(events.target.schema)
    events.tailrace.connections["dwh"] = events.target.url
    events.send([build_event("Person", 0, "Юля"), build_event("Person", 2, "😀")])
    events.load()
    assert (events.fetch_names(), events.fetch_rejected_offsets()) == ([(0, "Юля")], [(0, 1)])


def test_max_rows_per_second_bounds_each_batch(events: Events) -> None:
    events.keep_only_people_table(audit_columns=["_loaded_at"])
    events.tailrace.connections["bus"] = {"url": events.tailrace.connections["bus"], "max_rows_per_second": 100}
    events.send(build_person_events(range(0, 300, 2)))
    events.load()
    assert events.fetch_ids() == list(range(0, 300, 2))
    assert max(events.target.fetch_column("select count(*) from people group by _loaded_at")) <= 100
