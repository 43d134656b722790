import itertools
from collections.abc import Callable
from functools import partial

from bench.benchmark_case import BenchmarkCase, expect_equal
from bench.ddl_counter import count_ddl
from bench.environment import BenchmarkEnvironment
from bench.loads import select_tools
from bench.peers.pipes import build_pipe_script
from bench.results import divide
from bench.runner import Runner
from bench.table import connect_for_check
from harness import Checksum, Database, Result
from harness.resource_usage import Command

_COLUMNS = "id integer not null, name text, amount numeric(12,2), updated_at timestamptz not null"
_ROWS = """
    select n, md5(random()::text), n * 1.25, timestamptz '2024-01-01 00:00+00' + n * interval '1 minute'
    from generate_series(1, 100) n
"""
# Untimed statements handle this many tables per transaction. All at once would exhaust the lock table.
_TABLE_BATCH_SIZE = 50


def benchmark_many_tables(runner: Runner) -> None:
    """Many tables of 100 rows: first load, reload, and an incremental run with nothing new."""
    wall_times = {table_count: _compare_loaders(runner, table_count) for table_count in runner.options.tables}
    min_count, *larger_counts = wall_times
    for table_count in larger_counts:
        for workload, seconds in wall_times[table_count].items():
            growth = divide(divide(seconds, table_count), divide(wall_times[min_count][workload], min_count))
            runner.check_at_most(
                1.2, f"{table_count:,} tables, {workload}: time a table, as a multiple of that at {min_count:,}", growth
            )


def _compare_loaders(runner: Runner, table_count: int) -> dict[str, float | None]:
    """Returns the wall time of `run` for each kind of load."""
    tables, target, title = (
        _Tables(runner.environment, table_count),
        runner.environment.warehouse,
        f"{table_count:,} tables",
    )
    source, wall_times = runner.environment.source, {}
    for workload, prepare in (("first load", tables.prepare_first_load), ("reload", tables.prepare_reload)):
        tools = select_tools(runner, ["psql", "run", "submit"], target)
        cases = [BenchmarkCase(tool, partial(prepare, tool), tables.check) for tool in tools]
        results = runner.compare(f"{title} of 100 rows, {workload}", source, target, cases)
        runner.check_at_least(
            4,
            f"{title}, {workload}: tables a second, as a multiple of the psql loop's",
            results.get_ratio("psql", "run"),
        )
        wall_times[workload] = results.get_median("run")

    with count_ddl(target.database) as count_new_ddl:
        empty_load = _EmptyIncrementalLoad(tables, count_new_ddl)
        cases = [BenchmarkCase(tool, partial(empty_load.prepare, tool), empty_load.check) for tool in ("run", "submit")]
        results = runner.compare(f"{title} of 100 rows, incremental run with nothing new", source, target, cases)
    runner.check_below(
        10, f"{title}, nothing new: milliseconds a table", divide(results.get_median("run"), table_count / 1000)
    )
    runner.check_at_most(0, f"{title}, nothing new: DDL statements", max(empty_load.ddl_counts, default=None))
    return wall_times


class _Tables:
    """A source schema and its copy in the target. Only one copy exists at a time."""

    def __init__(self, environment: BenchmarkEnvironment, table_count: int) -> None:
        self.environment = environment
        self._target = environment.warehouse
        self._schema = f"many_{table_count}"
        self._names = [f"t{number}" for number in range(table_count)]
        self._name_batches = list(itertools.batched(self._names, _TABLE_BATCH_SIZE, strict=False))
        layout = "distributed by (id)" if self._target.segments else ""
        self._create_copy_sql = f"create table {{0}} ({_COLUMNS}) {layout}"
        # Each copy has a new name, because the ledger keeps the state of a dropped table.
        self._copy_names = (f"{self._schema}_copy_{number}" for number in itertools.count())
        self._copy: str | None = None
        environment.source.database.execute(f"create schema {self._schema}")
        self._execute_for_each_source_table(
            f"create table {{0}} ({_COLUMNS}, primary key (id)); insert into {{0}} {_ROWS}; analyze {{0}}"
        )

    def prepare_first_load(self, tool: str) -> Command:
        self.start_new_copy()
        if tool != "psql":
            return self.build_tailrace_command(tool)
        return self._build_psql_loop(self._create_copy_sql, last="analyze")

    def prepare_reload(self, tool: str) -> Command:
        if tool == "psql":
            self.start_new_copy()
            self._copy_tables()
        else:
            self.environment.run_untimed(self.prepare_first_load(tool))
        # Changes one row per table, so that a reload that writes nothing fails its check.
        self._execute_for_each_source_table("update {0} set amount = amount + 1 where id = 1")
        return (
            self._build_psql_loop("delete from {0}", last="vacuum analyze")
            if tool == "psql"
            else self.build_tailrace_command(tool)
        )

    def build_tailrace_command(self, tool: str, **keys: str) -> Command:
        entry = {"from": f"{self._schema}.*", "into": f"{self._copy}.{{table}}", **keys}
        job = {"target": self._target.name, "tables": [entry]}
        if tool == "baseline":
            return self.environment.build_baseline_command(job, "--json")
        return self.environment.build_tailrace_command(tool, job, "--json")

    def start_new_copy(self) -> None:
        with self._target.database.connect() as connection:
            if self._copy:
                for names in self._name_batches:
                    connection.execute(f"drop table {', '.join(f'{self._copy}.{name}' for name in names)}")
                # Dead catalog rows would make each case slower than the previous one.
                for catalog_table in ("pg_class", "pg_attribute", "pg_type", "pg_depend", "pg_statistic"):
                    connection.execute(f"vacuum {catalog_table}")
            self._copy = next(self._copy_names)
            connection.execute(f"create schema {self._copy}")

    def check(self, result: Result) -> None:
        result.expect()
        expected = self._compute_checksums(self.environment.source.database, self._schema)
        actual = self._compute_checksums(self._target.database, str(self._copy))
        for name in self._names:
            expect_equal(f"{self._copy}.{name}", actual.get(name), expected[name])

    def _compute_checksums(self, database: Database, schema: str) -> dict[str, Checksum]:
        """Returns the checksum of each table that has rows."""
        checksums: dict[str, Checksum] = {}
        with connect_for_check(database) as connection:
            for names in self._name_batches:
                rows = " union all ".join(
                    f"select '{name}'::text, md5(t::text) from {schema}.{name} t" for name in names
                )
                query = f"""
                    select table_name, count(*), sum(('x' || left(row_hash, 15))::bit(60)::bigint)
                    from ({rows}) hashes (table_name, row_hash) group by 1
                """
                checksums |= {name: Checksum(count, int(digest)) for name, count, digest in connection.execute(query)}
        return checksums

    def _copy_tables(self) -> None:
        """Does the psql loop's first load, without starting two sessions for each table."""
        with self.environment.source.database.connect() as source, self._target.database.connect() as target:
            for names in self._name_batches:
                with target.transaction():
                    for name in names:
                        copy = f"{self._copy}.{name}"
                        target.execute(self._create_copy_sql.format(copy))
                        with (
                            source.cursor().copy(f"copy {self._schema}.{name} to stdout") as reader,
                            target.cursor().copy(f"copy {copy} from stdin") as writer,
                        ):
                            writer.write(b"".join(reader))
                        target.execute(f"analyze {copy}")

    def _build_psql_loop(self, first: str, last: str) -> Command:
        pairs = [(f"{self._schema}.{name}", f"{self._copy}.{name}") for name in self._names]
        source, target = self.environment.source, self._target
        return self.environment.build_script_command(
            [
                build_pipe_script(source, table, target, copy, first=[first.format(copy)], last=last)
                for table, copy in pairs
            ]
        )

    def _execute_for_each_source_table(self, statements: str) -> None:
        with self.environment.source.database.connect() as connection:
            for names in self._name_batches:
                connection.execute("; ".join(statements.format(f"{self._schema}.{name}") for name in names))


class _EmptyIncrementalLoad:
    """Repeats an incremental job that has already loaded everything."""

    def __init__(self, tables: _Tables, count_new_ddl: Callable[[], int]) -> None:
        self.ddl_counts: list[int] = []
        self._tables = tables
        self._count_new_ddl = count_new_ddl
        self._loaded = False

    def prepare(self, tool: str) -> Command:
        if not self._loaded:
            self._tables.start_new_copy()
            self._tables.environment.run_untimed(self._build_command(tool))
            expect_equal("the first load's DDL was counted", self._count_new_ddl() > 1, True)
            self._loaded = True
        return self._build_command(tool)

    def check(self, result: Result) -> None:
        self.ddl_counts.append(self._count_new_ddl())
        self._tables.check(result)

    def _build_command(self, tool: str) -> Command:
        return self._tables.build_tailrace_command(tool, mode="merge", cursor="updated_at")
