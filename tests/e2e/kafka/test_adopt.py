"""`--adopt` of tables that were previously loaded by Spark."""

from e2e.kafka.events import NEW_YEAR, Events, build_event, build_person_events, on_both_targets_if_slow
from harness.assertions import assert_contains
from harness.catalog import get_column_types

SPARK_NAMES = {"_topic": "topic", "_partition": "part", "_offset": "kafka_offset", "_timestamp": "ts"}


def create_table_with_positions(events: Events, ids: range) -> None:
    events.target.execute(f"""
        create table people (id bigint, name text, topic text, part int, kafka_offset bigint, ts timestamp);
        insert into people
        select n, 'spark', '{events.topic.name}', n % 2, n / 2, timestamp '2024-01-01' + n * interval '1s'
        from generate_series({ids.start}, {ids.stop - 1}) n
    """)


@on_both_targets_if_slow
def test_adopt_resumes_from_sparks_offsets(events: Events) -> None:
    events.keep_only_people_table()
    events.target.execute("create table people (name text, id bigint, own int default 7)")
    events.target.execute("insert into people select 'spark', generate_series(0, 4)")
    events.send(build_person_events(range(8)))

    assert "--adopt" in events.load_expecting_error("people")
    assert "--offsets" in events.load_expecting_error("people", "--adopt")
    events.load("--adopt", "--offsets", "0=3,1=2")

    assert events.target.fetch_rows("select id, name, own from people where id > 3 order by id") == [
        (4, "spark", 7),
        *((id, "x", 7) for id in (5, 6, 7)),
    ]
    assert list(get_column_types(events.target, "people"))[:3] == ["name", "id", "own"]
    assert_contains(events.load_expecting_error("people", "--offsets", "earliest"), "state set", "--full-refresh")
    events.call("state set", "--table", "Person", "0=3,1=2").expect()
    events.send(build_person_events([8]))
    events.load()
    assert events.fetch_ids() == list(range(9))


def test_adopt_uses_consumer_group_offsets(events: Events) -> None:
    events.keep_only_people_table()
    events.target.execute("create table people as select generate_series(0, 2)::bigint id, 'spark'::text as name")
    events.send(build_person_events(range(5)))
    events.topic.commit_group_offsets("spark", {0: 2, 1: 1})
    events.load("--adopt", "--offsets", "group:spark")
    assert events.fetch_ids() == [0, 1, 2, 3, 4]


def test_adopt_refuses_offsets_that_omit_a_partition(events: Events) -> None:
    events.keep_only_people_table()
    events.target.execute("create table people as select generate_series(0, 2)::bigint id, 'spark'::text as name")
    events.send(build_person_events(range(5)))
    assert "partition 1" in events.load_expecting_error("people", "--adopt", "--offsets", "0=2")


@on_both_targets_if_slow
def test_adopt_needs_no_offsets_where_the_rows_have_them(events: Events) -> None:
    events.keep_only_people_table(rename=SPARK_NAMES)
    create_table_with_positions(events, range(5))
    events.send(build_person_events(range(8)))
    events.topic.delete_records({0: 1, 1: 1})
    events.load("--adopt")
    assert events.fetch_names() == [(0, "spark"), (1, "spark"), *((id, "x") for id in range(2, 8))]


def test_merge_adopts_rows_that_have_no_position(events: Events) -> None:
    events.keep_only_people_table(mode="merge", key="id")
    events.target.execute("create table people as select generate_series(0, 2)::bigint id, 'spark'::text as name")
    events.send([build_event("Person", 1, "new", timestamp=NEW_YEAR), build_event("Person", 3, "new")])
    events.load("--adopt", "--offsets", "0=0,1=0")
    assert events.fetch_names() == [(0, "spark"), (1, "new"), (2, "spark"), (3, "new")]
