"""How `tailrace dbt` changes a project's files, and which calls it rejects. These tests do not run dbt."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from harness import Cluster, Result, Schema, Tailrace, Topic

MODEL = "models/tailrace/core/person.sql"
SOURCES = "models/tailrace/sources.yml"


@dataclass(frozen=True)
class ProjectFixture:
    """A dbt project directory, with the tables `person` and `city` already loaded."""

    tailrace: Tailrace
    source: Schema
    directory: Path

    def build_entry(self, table: str, **keys: object) -> dict[str, Any]:
        return {"from": self.source.qualify_table(table), "entity": table, **keys}

    def write_job(self, *entries: dict[str, Any], **keys: object) -> Path:
        return self.tailrace.write_job_file(
            {"tables": entries or [self.build_entry("person"), self.build_entry("city")], **keys}
        )

    def generate(self, *arguments: str | Path) -> Result:
        return self.tailrace.call("dbt", *(arguments or [self.write_job()]), "--project", self.directory)

    def read_files(self) -> dict[str, bytes]:
        files = (file for file in self.directory.rglob("*") if file.is_file() and file.name != "dbt_project.yml")
        return {str(file.relative_to(self.directory)): file.read_bytes() for file in files}

    def edit_file(self, path: str) -> bytes:
        with (self.directory / path).open("a") as file:
            file.write("-- моё\n")
        return self.read_files()[path]

    def add_column(self, name: str) -> None:
        self.source.execute(f"alter table person add {name} text")
        self.tailrace.run(self.write_job()).expect()

    def assert_rejected(self, cause: str, *arguments: str | Path, code: int = 2) -> None:
        before = self.read_files()
        assert cause in self.generate(*arguments).expect(code).stderr
        assert self.read_files() == before


@pytest.fixture
def project(tailrace: Tailrace, source: Schema, postgres_target: Schema, tmp_path: Path) -> ProjectFixture:
    (tmp_path / "dbt_project.yml").write_text("name: warehouse\n")
    source.execute("create table person (id int primary key, name text); create table city (name text)")
    project = ProjectFixture(tailrace, source, tmp_path)
    tailrace.run(project.write_job()).expect()
    return project


def test_files_are_written_to_the_first_configured_directory(project: ProjectFixture) -> None:
    (project.directory / "dbt_project.yml").write_text(
        "{model-paths: [модели, x], test-paths: [t], macro-paths: [m/n]}"
    )
    project.generate(project.write_job(project.build_entry("person", key=["id", "name"]))).expect()
    view = f"stg_{project.source.schema}__person"
    assert set(project.read_files()) == {
        "модели/tailrace/sources.yml",
        f"модели/tailrace/staging/{view}.sql",
        "модели/tailrace/core/person.sql",
        f"t/tailrace/{view}_key.sql",
        "m/n/tailrace.sql",
    }


def test_a_second_call_writes_nothing_and_line_ending_changes_are_ignored(project: ProjectFixture) -> None:
    project.generate().expect()
    first = project.read_files()
    assert "6 files: 0 written, 0 edited and kept; 0 removed" in project.generate().expect().stdout
    assert project.read_files() == first
    (project.directory / MODEL).write_bytes(first[MODEL].replace(b"\n", b"\r\n"))
    project.add_column("born")
    project.generate().expect()
    assert project.read_files().keys() == first.keys()
    assert b"born" in project.read_files()[MODEL]


def test_an_edited_file_is_kept_and_its_new_version_gets_a_suffix(project: ProjectFixture) -> None:
    project.generate().expect()
    edited = {path: project.edit_file(path) for path in (MODEL, "macros/tailrace.sql")}
    project.generate().expect()
    assert not list(project.directory.rglob("*.new"))
    for column in ("born", "died"):
        project.add_column(column)
        assert f"{MODEL}.new" in project.generate().expect().stderr
        assert column.encode() in project.read_files()[f"{MODEL}.new"]
        assert column.encode() in project.read_files()[SOURCES]
    edited[f"{MODEL}.new"] = project.edit_file(f"{MODEL}.new")
    project.add_column("moved")
    project.generate().expect()
    assert edited.items() <= project.read_files().items()


def test_a_user_file_is_kept_even_at_a_generated_path(project: ProjectFixture) -> None:
    (project.directory / MODEL).parent.mkdir(parents=True)
    user_files = {path: project.edit_file(path) for path in (MODEL, "models/tailrace/core/mine.sql")}
    project.generate().expect()
    assert user_files.items() <= project.read_files().items()
    assert f"{MODEL}.new" in project.read_files()


def test_the_files_of_a_removed_table_are_deleted_unless_edited(project: ProjectFixture) -> None:
    project.generate().expect()
    edited = project.edit_file(MODEL)
    assert MODEL in project.generate(project.write_job(project.build_entry("city"))).expect().stderr
    assert {path: text for path, text in project.read_files().items() if "person" in path} == {MODEL: edited}
    assert b"person" not in project.read_files()[SOURCES]


def test_a_previously_generated_job_cannot_be_omitted(project: ProjectFixture) -> None:
    people, cities = (project.write_job(project.build_entry(table), name=table) for table in ("person", "city"))
    project.generate(people).expect()
    project.generate(cities, people).expect()
    project.assert_rejected("also has the job city", people)
    (project.directory / SOURCES).unlink()
    project.generate(people).expect()
    assert not [path for path in project.read_files() if "city" in path]


def test_parameters_and_a_cluster_give_the_same_files(project: ProjectFixture, cluster: Cluster) -> None:
    project.generate().expect()
    local = project.read_files()
    for path in local:
        (project.directory / path).unlink()
    job = project.write_job(
        project.build_entry("{{ table }}", entity="person"), project.build_entry("city"), params={"table": None}
    )
    cluster.call("dbt", job, "--param", "table=person", "--project", project.directory).expect()
    assert project.read_files() == local


def test_invalid_calls_are_rejected_and_write_nothing(project: ProjectFixture) -> None:
    person, city = project.build_entry("person"), project.build_entry("city")
    project.assert_rejected("--param day", project.write_job(), "--param", "day=1")
    project.assert_rejected("day", project.write_job(params={"day": None}))
    project.assert_rejected("absent.yaml", project.directory / "absent.yaml")
    project.assert_rejected("two SQL tables", project.write_job(person, city | {"entity": "person"}))
    project.assert_rejected('"code"', project.write_job(person | {"business_key": "code"}))
    project.assert_rejected(
        "not_loaded", project.write_job(person, city | {"into": project.source.qualify_table("not_loaded")}), code=1
    )
    project.tailrace.connections["other"] = project.tailrace.connections["dwh"]
    project.assert_rejected(
        "one target", project.write_job(person), project.write_job(city, name="second", target="other")
    )
    project.add_column("_row_key")
    project.assert_rejected('"_row_key"')
    (project.directory / "dbt_project.yml").unlink()
    project.assert_rejected("dbt_project.yml")


def test_events_must_have_the_key_of_their_entity(project: ProjectFixture, topic: Topic) -> None:
    def write_events_job(entity: str) -> Path:
        entry = {"into": project.source.qualify_table("events"), "columns": {"name": "text"}, "entity": entity}
        return project.write_job(entry, name="events", source="bus", topic=topic.name)

    topic.produce([{"name": "Тверь"}])
    project.tailrace.run(write_events_job("person")).expect()
    project.assert_rejected('lacks the key column "id"', project.write_job(), write_events_job("person"))
    project.assert_rejected("has no key to match events by", project.write_job(), write_events_job("city"))
