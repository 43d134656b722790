"""The directory of a Delta, Iceberg or Hudi table also holds removed files, so it is not read as plain Parquet."""

import json

import pytest

from e2e.files.batch import Batch, build_file_set
from e2e.files.file_source import FileSource, build_parquet, build_rows
from e2e.files.stores import buckets_only

DELTA_LOG = "_delta_log/00000000000000000000.json"
DELTA_ACTIONS = json.dumps({"remove": {"path": "old.parquet"}}) + "\n" + json.dumps({"add": {"path": "new.parquet"}})
DELTA = {"t/old.parquet": build_parquet([1]), "t/new.parquet": build_parquet([2]), f"t/{DELTA_LOG}": DELTA_ACTIONS}
PARTITIONED_DELTA = {"t/day=1/old.parquet": build_parquet([1]), f"t/{DELTA_LOG}": DELTA_ACTIONS}
ICEBERG = {"t/data/old.parquet": build_parquet([1]), "t/metadata/v1.metadata.json": '{"format-version": 2}'}
HUDI = {"t/2024/old.parquet": build_parquet([1]), "t/.hoodie/hoodie.properties": "hoodie.table.name=t\n"}

REFUSED = {
    "directory": (build_file_set(DELTA, glob="t/"), "Delta"),
    "shallow_glob": (build_file_set(DELTA, glob="t/*.parquet"), "Delta"),
    "parent_directory": (build_file_set(DELTA, glob="**/*.parquet"), "Delta"),
    "one_partition": (build_file_set(PARTITIONED_DELTA, glob="t/day=1/*.parquet"), "Delta"),
    "iceberg_root": (build_file_set(ICEBERG, glob="t/**/*.parquet"), "Iceberg"),
    "iceberg_data": (build_file_set(ICEBERG, glob="t/data/"), "Iceberg"),
    "hudi_root": (build_file_set(HUDI, glob="t/"), "Hudi"),
}
LOADED = {
    "sibling_table": build_file_set(DELTA | {"plain/a.parquet": build_parquet([3])}, glob="plain/"),
    "unmatched_table": build_file_set(DELTA | {"plain/a.parquet": build_parquet([3])}, glob="p*/*.parquet"),
    "other_metadata": build_file_set({"data/a.parquet": build_parquet([3]), "metadata/readme.txt": "x"}, glob="data/"),
}
FILES = LOADED | {case: file for case, (file, _) in REFUSED.items()}


@pytest.mark.parametrize("case", REFUSED)
def test_a_table_directory_is_refused(batch: Batch, case: str) -> None:
    batch.assert_failed(case, REFUSED[case][1])


@pytest.mark.parametrize("case", LOADED)
def test_plain_files_next_to_a_table_directory_are_loaded(batch: Batch, case: str) -> None:
    assert batch.read_rows(case) == build_rows([3])


@buckets_only
def test_a_delta_table_in_a_bucket_is_refused(file_source: FileSource) -> None:
    for name, content in DELTA.items():
        file_source.put(name, content)
    file_source.load_expecting_error("t/*.parquet", "Delta")


def test_a_delta_table_at_the_connections_root_is_refused(file_source: FileSource) -> None:
    for name, content in DELTA.items():
        file_source.put(name.removeprefix("t/"), content)
    file_source.load_expecting_error("./*.parquet", "Delta")
