"""The fixtures are unchanged, and the migration list covers them."""

import json
import tomllib
from collections import defaultdict
from pathlib import Path

import pytest

from compatibility.checksums import CHECKSUM_FILE, compute_checksums
from compatibility.records import FIXTURE_DIRECTORY, Record, read_records
from compatibility.scenarios import SCENARIOS

MIGRATION_LIST = tomllib.loads(Path(__file__).with_name("formats.toml").read_text())
STORED_FIXTURES = sorted(FIXTURE_DIRECTORY.glob("*/stored/*.jsonl"))


def get_format_version(record: Record) -> tuple[str, int] | None:
    """The format's name and version, if the record states a version."""
    match record:
        case Record("postgres_row", "tailrace.format", row):
            return "ledger", int(row["version"])
        case Record("clickhouse_row", "tailrace.`records`", row):
            return "journal", json.loads(row["text"])["format_version"]
        case Record("target_file", name, text) if "/links/" in name:
            return "journal", json.loads(text)["format_version"]
        case Record("target_file", name, text) if name.endswith("/_manifest.json") and not name.startswith("_"):
            return "manifest", json.loads(text)["format_version"]
        case Record("etcd", name, text) if name.startswith("/runs/"):
            return "etcd", json.loads(text)["format"]
    return None


@pytest.mark.parametrize("release_directory", sorted(FIXTURE_DIRECTORY.iterdir()), ids=lambda path: path.name)
def test_fixtures_match_their_pinned_hashes(release_directory: Path) -> None:
    assert compute_checksums(release_directory) == (release_directory / CHECKSUM_FILE).read_text().splitlines()


def test_every_scenario_has_a_fixture() -> None:
    assert {file.stem for file in STORED_FIXTURES} == {scenario.name for scenario in SCENARIOS}


def test_migration_list_names_the_fixtures_of_each_version() -> None:
    found = defaultdict(set)
    for file in STORED_FIXTURES:
        for format_version in filter(None, map(get_format_version, read_records(file))):
            found[format_version].add(str(file.relative_to(FIXTURE_DIRECTORY)))
    listed = {
        (name, int(version)): set(entry["fixtures"])
        for name, versions in MIGRATION_LIST.items()
        for version, entry in versions.items()
    }
    assert listed == found


@pytest.mark.parametrize("name", MIGRATION_LIST)
def test_only_the_newest_version_has_no_migration(name: str) -> None:
    versions = MIGRATION_LIST[name]
    assert [version for version in versions if versions[version]["migration"] == "none"] == [max(versions, key=int)]
