"""Loads from files into the warehouse."""

from collections.abc import Sequence

from compatibility.environment import Environment
from compatibility.scenarios.base import Job, Scenario, Target

FIRST_ROWS = [(1, "новый"), (2, "paid")]
ADDED_ROW = (3, "added")


def write_rows(environment: Environment, name: str, *rows: tuple[int, str]) -> None:
    environment.write_source_file(name, "id,status\n" + "".join(f"{id},{status}\n" for id, status in rows))


def list_files(environment: Environment, directory: str) -> list[str]:
    return sorted(file.name for file in (environment.landing / directory).glob("*"))


def define_new_files(directory: str, **keys: str) -> Target:
    entry = {"from": f"{directory}/*.csv", "mode": "append", **keys}
    return Target(f"raw.{directory}", entry, f"{directory}/2.csv", FIRST_ROWS, [*FIRST_ROWS, ADDED_ROW], 1, [1, 2])


class LoadedFiles(Scenario):
    name = "loaded_files"
    resources = ("landing", "warehouse")
    directories: Sequence[str] = ("kept", "archived", "merged", "replaced")
    jobs = (
        Job(
            "files",
            [
                define_new_files("kept"),
                define_new_files("archived", archive="done/archived"),
                define_new_files("merged", archive="done/merged", mode="merge", key="id"),
                Target("raw.replaced", {"from": "replaced/*.csv"}, None, FIRST_ROWS, [*FIRST_ROWS, ADDED_ROW], 3, []),
            ],
            keys={"source": "landing"},
        ),
    )

    def fill_source(self, environment: Environment) -> None:
        for directory in self.directories:
            for row in FIRST_ROWS:
                write_rows(environment, f"{directory}/{row[0]}.csv", row)

    def run_first_loads(self, environment: Environment) -> None:
        super().run_first_loads(environment)
        # The checkpoints of a second run list the archived files under `gone`.
        environment.tailrace.run(
            self.jobs[0].definition, "--run-id", "no-new-files", "--table", "raw.archived"
        ).expect()

    def change_source(self, environment: Environment) -> None:
        for directory in self.directories:
            write_rows(environment, f"{directory}/3.csv", ADDED_ROW)

    def assert_continues(self, environment: Environment) -> None:
        super().assert_continues(environment)
        assert list_files(environment, "archived") == []
        assert list_files(environment, "done/archived") == ["1.csv", "2.csv", "3.csv"]


class InterruptedArchive(LoadedFiles):
    """The first run is killed when it has published both files, and has moved one."""

    name = "interrupted_archive"
    directories = ("archived",)
    jobs = (
        Job(
            "files",
            [define_new_files("archived", archive="done/archived")],
            keys={"source": "landing"},
            failpoint="archive.before_move=kill@2",
        ),
    )

    def run_first_loads(self, environment: Environment) -> None:
        Scenario.run_first_loads(self, environment)
