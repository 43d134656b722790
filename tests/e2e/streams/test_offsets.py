"""`--offsets`, `state set`, `--full-refresh` and `--adopt`, for targets that cannot replay messages."""

from e2e.streams.pipeline import REPLAY_ERROR, Pipeline, slow_on_clickhouse
from harness.assertions import assert_contains
from harness.file_formats import encode_parquet
from harness.stream_targets import ClickHouseTarget, FileTarget, StreamTarget


def create_unmanaged_table(target: StreamTarget) -> None:
    """Creates `people` with the ids 0 and 1, as another loader would."""
    if isinstance(target, ClickHouseTarget):
        target.database.create_table("people (id Int64, name String)")
        target.database.execute("INSERT INTO people SELECT number, 'spark' FROM numbers(2)")
    else:
        assert isinstance(target, FileTarget)
        target.store.put("export/people/spark.parquet", encode_parquet({"id": [0, 1], "name": ["spark"] * 2}))


def test_replay_is_refused_without_changing_rows_or_offsets(pipeline: Pipeline) -> None:
    pipeline.add_raw_table()
    pipeline.produce_people([0, 1, 2, 3, "invalid"])
    pipeline.load_topic()
    expected_state = pipeline.get_state()
    pipeline.produce_people([5])

    for offsets in ("earliest", "0=1", "2023-01-01T00:00:00Z", "raw", "rejects"):
        assert_contains(pipeline.get_error_output("run", "--table", "Person", "--offsets", offsets), REPLAY_ERROR)
    for offsets in ("earliest", "0=1"):
        assert_contains(pipeline.get_error_output("state set", "--table", "Person", offsets), REPLAY_ERROR)

    assert pipeline.get_state() == expected_state
    assert pipeline.read_ids() == [0, 1, 2, 3]
    pipeline.load_topic()
    assert pipeline.read_ids() == [0, 1, 2, 3, 5]
    pipeline.assert_raw_table_complete()


def test_offsets_move_forward_and_full_refresh_restarts(pipeline: Pipeline) -> None:
    pipeline.produce_people(range(4))
    pipeline.load_topic("--offsets", "0=1,1=2")
    assert pipeline.read_ids() == [2]

    pipeline.produce_people(range(4, 8))
    pipeline.call_command("state set", "--table", "Person", "0=3,1=4").expect()
    pipeline.load_topic()
    assert pipeline.read_ids() == [2, 6]

    pipeline.load_topic("--full-refresh")
    assert pipeline.read_ids() == list(range(8))
    assert pipeline.target.list_staging_objects() == []


@slow_on_clickhouse
def test_offsets_earliest_recovers_from_retention(pipeline: Pipeline) -> None:
    pipeline.produce_people([0, 1])
    pipeline.load_topic()
    pipeline.produce_people(range(2, 6))
    pipeline.topic.delete_records({0: 2, 1: 2})
    assert_contains(pipeline.get_error_output("run"), "--offsets earliest")
    pipeline.load_topic("--offsets", "earliest")
    assert pipeline.read_ids() == [0, 1, 4, 5]


def test_adopting_a_nonempty_target_requires_offsets(pipeline: Pipeline) -> None:
    target = pipeline.target
    create_unmanaged_table(target)
    pipeline.produce_people(range(4))

    assert_contains(pipeline.get_error_output("run", "--adopt"), REPLAY_ERROR)

    if isinstance(target, ClickHouseTarget):
        assert list(target.database.get_column_types("people")) == ["id", "name"]
    else:
        assert target.store.list_names("export/") == ["export/people/spark.parquet"]

    pipeline.load_topic("--adopt", "--offsets", "0=1,1=1")
    pipeline.produce_people([4])
    pipeline.load_topic()

    if isinstance(target, ClickHouseTarget):
        assert pipeline.read_ids() == [0, 1, 2, 3, 4]
    else:
        # The manifest lists only the files that Tailrace wrote.
        assert pipeline.read_ids() == [2, 3, 4]
        assert "export/people/spark.parquet" in target.store.list_names()
