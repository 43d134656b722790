"""`--follow`, standalone and on a cluster."""

import signal
from contextlib import contextmanager

import pytest

from e2e.kafka.events import (
    Events,
    build_event,
    build_order_events,
    build_person_events,
    get_lags,
    get_table_report,
    interrupt_run,
    on_both_targets,
)
from harness import Cluster, wait_until
from harness.assertions import assert_contains


def test_follow_loads_new_messages_and_partitions_until_sigint(events: Events) -> None:
    events.send(build_person_events(range(2)))
    run = events.follow(group=events.topic.name)
    events.wait_for_ids(run, "people", range(2))
    events.send(build_person_events([2, 3]))
    events.wait_for_ids(run, "people", range(4))
    events.topic.set_partition_count(3)
    events.send([build_event("Person", 4, partition=2), build_event("Person", 5, partition=2)])
    events.wait_for_ids(run, "people", range(6))
    events.wait_until(run, lambda: events.topic.get_group_offsets(events.topic.name) == {0: 2, 1: 2, 2: 2}, "the group")

    report = interrupt_run(run)

    assert get_table_report(report, "people")["rows"] == 6
    assert get_lags(report) == dict.fromkeys(range(3), (2, 2, 0))
    events.assert_raw_table_complete()


@contextmanager
def record_ddl(target):
    """Counts the database's DDL statements in a sequence, which no rollback resets."""
    with target.connect() as connection:
        connection.execute("""
            create sequence public.ddl_count;
            create function public.count_ddl() returns event_trigger language plpgsql security definer
                as $$ begin perform nextval('public.ddl_count'); end $$;
            create event trigger count_ddl on ddl_command_start execute procedure public.count_ddl()""")
        try:
            yield connection
        finally:
            connection.execute("drop function public.count_ddl() cascade; drop sequence public.ddl_count")


def count_ddl(connection) -> int:
    return connection.execute("select last_value * is_called::int from public.ddl_count").fetchone()[0]


@on_both_targets
def test_follow_runs_no_ddl_in_steady_state(events: Events) -> None:
    events.tables["orders"] |= {"mode": "merge", "key": "id", "delete_when": {"op": "DELETE"}}
    events.send(build_person_events([0]), build_order_events([0]))
    run = events.follow()
    events.wait_for_ids(run, "orders", [0])

    def list_relation_files(connection) -> list[tuple[int]]:
        return connection.execute("select relfilenode from pg_class order by oid").fetchall()

    # The trigger fires for temporary tables and rolled-back DDL. TRUNCATE does not fire it, but changes a relfilenode.
    with record_ddl(events.target) as connection:
        relation_files = list_relation_files(connection)
        for id in range(1, 4):
            events.send(
                [build_event("Order", id - 1, op="DELETE"), build_event("Person", "bad")],
                build_order_events([id]),
                build_person_events([id]),
            )
            events.wait_for_ids(run, "people", range(id + 1))
            events.wait_until(run, lambda id=id: events.fetch_ids("orders") == [id], "the merge")
        assert count_ddl(connection) == 0
        assert list_relation_files(connection) == relation_files
        connection.execute("create temporary table probe (id int)")
        assert count_ddl(connection) == 1
    interrupt_run(run)


def test_a_failed_table_does_not_end_the_follow_but_sets_its_exit_status(events: Events) -> None:
    events.tables["people"]["max_rejects"] = 0
    events.send([build_event("Person", "bad")], build_order_events([0]))
    run = events.follow()
    events.wait_for_ids(run, "orders", [0])
    events.send(build_order_events([1]))
    events.wait_for_ids(run, "orders", [0, 1])
    assert_contains(run.log, "people", "bad")
    run.send_signal(signal.SIGTERM)
    assert get_table_report(run.wait_for_result().expect(1).report, "people")["state"] == "failed"


def test_a_replay_concurrent_with_a_follow_creates_no_duplicates(events: Events) -> None:
    events.send(build_person_events(range(4)))
    run = events.follow()
    events.wait_for_ids(run, "people", range(4))
    events.target.execute("update people set name = 'marked'")
    events.load("--table", "Person", "--offsets", "earliest")
    events.send(build_person_events([4, 5]))
    events.wait_for_ids(run, "people", range(6))
    interrupt_run(run)
    assert events.fetch_names() == [(id, "x") for id in range(6)]
    events.assert_raw_table_complete()


@pytest.mark.slow
def test_a_recreated_topic_ends_the_follow(events: Events) -> None:
    events.send(build_person_events(range(2)))
    run = events.follow()
    events.wait_for_ids(run, "people", range(2))
    run.pause()
    events.topic.delete()
    events.topic.create(2)
    events.send(build_person_events(range(10, 20)))
    run.resume()
    result = run.wait_for_result().expect(1)
    assert "created again" in result.stdout + result.stderr
    assert events.fetch_ids() == [0, 1]


def test_a_table_dropped_during_a_follow_does_not_affect_the_others(events: Events) -> None:
    events.send(build_person_events([0]))
    run = events.follow()
    events.wait_for_ids(run, "people", [0])
    events.target.execute("alter table people rename to old; create table people (like old); drop table old")
    events.send(build_person_events([2]), build_order_events([2]))
    events.wait_for_ids(run, "orders", [2])
    # The table fails when it is planned again, which can be after the other tables have committed.
    events.wait_until(run, lambda: "was dropped" in run.log, "the table's error")
    run.interrupt()
    assert "dropped" in get_table_report(run.wait_for_result().expect(1).report, "people")["error"]


@pytest.mark.slow
def test_existing_tables_keep_loading_while_a_new_table_catches_up(events: Events) -> None:
    added = events.tables.pop("orders") | {"audit_columns": ["_loaded_at"]}
    events.tables["people"]["audit_columns"] = ["_loaded_at"]
    events.send(build_event("Order", id, "x" * 10_000, partition=0) for id in range(15_000))
    events.load(raw=None)
    events.tables["orders"] = added
    events.send(build_person_events([0]))
    run = events.follow(raw=None)
    events.wait_for_ids(run, "orders", range(15_000))
    interrupt_run(run)
    assert events.target.fetch_value("select _loaded_at < (select max(_loaded_at) from orders) from people")


def test_a_cluster_loads_follows_and_reports_lag(events: Events, cluster: Cluster) -> None:
    events.send(build_person_events(range(4)), build_order_events(range(2)))
    assert get_lags(cluster.submit(events.build_job()).expect().report) == {0: (3, 3, 0), 1: (3, 3, 0)}
    assert (
        "0=3,1=3" in cluster.call("state", "show", events.tailrace.write_job_file(events.build_job())).expect().stdout
    )
    assert "id: bigint" in cluster.call("discover", "bus", "--topic", events.topic.name).expect().stdout

    run = cluster.start_submit(events.build_job(), "--follow", "--run-id", "live")
    events.send(build_person_events([4]))
    events.wait_for_ids(run, "people", range(5))
    metric = f'tailrace_kafka_lag{{run="live",topic="{events.topic.name}",partition="0"}}'
    with events.target.connect(autocommit=False) as lock_holder:
        lock_holder.execute("lock table orders in exclusive mode")
        events.send(build_order_events([2, 4]))
        events.wait_until(
            run, lambda: get_lags(cluster.get_status("live")) == {0: (4, 6, 2), 1: (3, 3, 0)}, "the lag in `status`"
        )
        assert cluster.wait_for_leader().get_metrics()[metric] == 2
        assert "lag" in cluster.call("status", "live").expect().stdout.lower()
    events.wait_until(run, lambda: cluster.wait_for_leader().get_metrics()[metric] == 0, "the lag to reach 0")

    cluster.call("cancel", "live").expect()
    run.wait_for_result().expect()
    assert (events.fetch_ids("people"), events.fetch_ids("orders")) == ([0, 1, 2, 3, 4], [0, 1, 2, 4])
    events.assert_raw_table_complete()
    assert metric not in cluster.wait_for_leader().get_metrics()


def test_a_follow_uses_a_new_worker_and_releases_a_drained_one(events: Events, etcd) -> None:
    events.keep_only_people_table()
    with Cluster(events.tailrace, etcd=etcd, workers=1, worker_args=["--slots", "2"]) as cluster:
        run = cluster.start_submit(events.build_job(), "--follow", "--run-id", "live")
        sent_count = 0

        def load_two_messages() -> None:
            nonlocal sent_count
            sent_count += 2
            events.send(build_person_events([sent_count - 2, sent_count - 1]))
            events.wait_for_ids(run, "people", range(sent_count))

        def new_worker_has_rows() -> object:
            load_two_messages()
            return new_worker.get_metrics().get("tailrace_rows_total")

        load_two_messages()
        new_worker = cluster.add_worker()
        wait_until(new_worker_has_rows, "the new worker to load")
        assert cluster.workers[0].terminate() == 0
        load_two_messages()
        interrupt_run(run)


@pytest.mark.slow
@on_both_targets
def test_a_long_follow_keeps_the_offsets_table_small(events: Events) -> None:
    events.keep_only_people_table()
    run, producer = events.follow(commit_interval="10ms"), events.topic.create_producer()
    events.wait_until(run, lambda: events.target.has_table("people"), "the table")
    with events.target.connect() as connection:
        for id in range(300):
            events.topic.produce([build_event("Person", id, partition=0)], producer=producer)
            events.wait_until(
                run, lambda id=id: connection.execute(f"select from people where id = {id}").rowcount, "a row"
            )
    interrupt_run(run)
    assert events.target.count_rows("tailrace.offsets") < 100
    assert (events.load()["rows"], events.fetch_ids()) == (0, list(range(300)))
