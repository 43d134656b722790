"""The table keys that these targets refuse, and the keys that are specific to each."""

import pytest

from e2e.streams.pipeline import Pipeline, on_clickhouse, on_files
from harness.assertions import assert_contains


def test_merge_and_like_are_refused(pipeline: Pipeline) -> None:
    pipeline.produce_people([0])
    pipeline.tables["people"] |= {"mode": "merge", "key": "id"}
    assert_contains(pipeline.get_error_output("run"), "`mode: merge`", "Greenplum or PostgreSQL", "`mode: append`")
    pipeline.tables["people"] = {"from": "Person", "like": "public.people"}
    assert_contains(pipeline.get_error_output("run"), "`like`", "Greenplum or PostgreSQL")
    assert pipeline.read_ids() == []


@on_files
@pytest.mark.parametrize(
    ("directory", "keys", "extension"),
    [
        ("people.csv", {}, ".csv"),
        ("people.jsonl", {}, ".jsonl"),
        ("people", {"format": "csv", "compression": "gzip"}, ".csv.gz"),
        ("people", {"format": "jsonl"}, ".jsonl"),
    ],
    ids=["csv_by_extension", "jsonl_by_extension", "csv_by_format", "jsonl_by_format"],
)
def test_each_batch_adds_a_file_in_the_configured_format(
    pipeline: Pipeline, directory: str, keys: dict[str, str], extension: str
) -> None:
    pipeline.tables = {directory: pipeline.tables["people"] | keys}
    pipeline.produce_people([0, 1])
    pipeline.load_topic()
    initial_file_count = len(pipeline.target.list_data_files(directory))
    pipeline.produce_people([2, 3])
    pipeline.load_topic()

    files = pipeline.target.list_data_files(directory)
    assert len(files) == initial_file_count + 1
    assert all(name.endswith(extension) for name in files), files
    assert sorted(pipeline.target.read_rows(directory, ["id", "name"])) == [(id, f"имя {id}") for id in range(4)]


@on_clickhouse
def test_order_by_engine_and_partition_by_define_the_table(pipeline: Pipeline) -> None:
    pipeline.tables["people"] |= {"order_by": "id", "engine": "ReplacingMergeTree", "partition_by": "_partition"}
    pipeline.produce_people(range(4))
    pipeline.load_topic()

    properties = pipeline.target.database.get_table_property("people", "[engine, sorting_key, partition_key]")
    assert [each.strip("()") for each in properties] == ["ReplacingMergeTree", "id", "_partition"]
    assert pipeline.read_ids() == [0, 1, 2, 3]
