"""`discover`: a job for a source, and new tables for an existing job."""

import re
from pathlib import Path

import pytest

from e2e.daily.orders import Orders, build_insert, build_update
from harness import Database, Result, Schema, Tailrace, quote
from harness.assertions import assert_contains
from harness.markers import on_postgres

JOB_HEADER = "name: shop\nsource: source\ntarget: dwh\n"
# Each has the table `known`; SCHEMA stands for the test's schema.
JOB_FILES = {
    "plain": JOB_HEADER + "tables:\n  - from: SCHEMA.known\n",
    "comments": "# Ночная загрузка\n"
    + JOB_HEADER
    + "tables:  # by hand\n\n  # first\n  - from: SCHEMA.known  # ours\n# end\n",
    "keys_after_tables": "tables:\n  - from: SCHEMA.known\n\n# Connections\n" + JOB_HEADER,
    "crlf": (JOB_HEADER + "tables:\n  - from: SCHEMA.known\n").replace("\n", "\r\n"),
    "no_final_newline": JOB_HEADER + "tables:\n  - from: SCHEMA.known",
    "unindented": "tables:\n- from: SCHEMA.known\n  mode: replace\n" + JOB_HEADER,
    "deeply_indented": JOB_HEADER + "tables:\n    -   from: SCHEMA.known\n        mode: replace\n",
    "flow_entries": JOB_HEADER + "tables:\n  - {from: SCHEMA.known,\n     mode: replace}\n",
    "block_text": JOB_HEADER
    + "tables:\n  - from: SCHEMA.known\n    after: |\n      select '\n      tables:\n      # x'\n",
    "document_markers": "---\n" + JOB_HEADER + "tables:\n  - from: SCHEMA.known\n...\n",
    "byte_order_mark": "\ufefftables:\n  - from: SCHEMA.known\n" + JOB_HEADER,
    "list_in_defaults": JOB_HEADER
    + "defaults:\n    tags:\n        - a\ntables:\n  - from: SCHEMA.known\n    tags:\n    - b\n",
    "rejects_in_defaults": JOB_HEADER + "defaults: {max_rejects: 1%}\ntables:\n  - from: SCHEMA.known\n",
    "incremental_defaults": JOB_HEADER + "defaults: {mode: merge, cursor: id}\ntables:\n  - from: SCHEMA.known\n",
}


def run_discover(tailrace: Tailrace, source: Schema, *arguments: str | Path) -> Result:
    return tailrace.call("discover", "source", "--schema", source.schema, *arguments)


def find_entry(job: str, table: str) -> str:
    (entry,) = [entry for entry in re.split(r"(?m)^\s*- ", job) if re.match(rf"from: \S*\.{table}\b", entry)]
    return entry


def list_active_tables(tailrace: Tailrace, job: Path | str) -> list[str]:
    planned = tailrace.call("plan", tailrace.write_job_file(job), "--json").expect().report["tables"]
    return sorted(table["from"].partition(".")[2] for table in planned)


@pytest.fixture
def job_file(source: Schema, postgres_target: Schema, tailrace: Tailrace) -> Path:
    """Creates the source tables `known` and `fresh`. Returns the path for a job file."""
    source.execute("create table known (id int primary key)")
    source.execute("create table fresh (id int primary key, updated_at timestamptz)")
    return tailrace.directory / "shop.yaml"


def test_the_printed_job_loads_the_schema_on_repeated_runs(orders: Orders) -> None:
    orders.create()
    special_names = ["Order Items", "Заказы", "a.b", "x: #y", "what?", "null", 'say "hi"', "line\nbreak"]
    for name in special_names:
        orders.source.execute(f'create table {quote(name)} as select 1 as "no"')
    orders.source.execute('alter table "Заказы" add "a, b" int default 1, add primary key ("no", "a, b")')
    job = run_discover(orders.tailrace, orders.source, "--target", "dwh").expect().stdout
    orders.tailrace.run(job).expect()
    orders.source.execute(f"{build_insert(11)}; {build_update(3, on_day=12)}")
    orders.tailrace.run(job).expect()
    orders.assert_equal()
    assert [orders.target.count_rows(quote(name)) for name in special_names] == [1] * len(special_names)


def test_entries_have_keys_cursors_and_estimates(source: Schema, tailrace: Tailrace) -> None:
    source.execute("""
        create table lines (born date, created_at timestamptz, updated_at timestamptz, shop int, number int,
                            primary key (shop, number));
        insert into lines (shop, number) select 1, generate_series(1, 700); analyze lines;
        create table notes (body text, born date)
    """)
    job = run_discover(tailrace, source).expect().stdout
    assert_contains(find_entry(job, "lines"), "shop, number", "cursor: updated_at", "700")
    assert not re.search("cursor:|key:", find_entry(job, "notes"))


@on_postgres
def test_a_whole_database_without_views_partitions_or_the_ledger(orders: Orders, other_database: Database) -> None:
    other_database.execute("""
        create schema a; create schema b; create schema c;
        create table a.one (id int) partition by list (id); create table a.leaf partition of a.one default;
        create table b.two (id int); create table c.three (id int); create view c.a_view as select 1
    """)
    orders.create(target="other", into="c.loaded")
    orders.tailrace.connections["other"] = other_database.url
    orders.load()
    for schemas, tables in [([], ["loaded", "one", "three", "two"]), (["--schema=a", "--schema=b"], ["one", "two"])]:
        job = orders.tailrace.call("discover", "other", "--target", "dwh", *schemas).expect().stdout
        assert list_active_tables(orders.tailrace, job) == tables


def test_a_table_that_the_role_cannot_read_does_not_hide_the_rest(source: Schema, tailrace: Tailrace) -> None:
    role = f"{source.schema}_reader"
    tailrace.connections["source"] = source.create_role(role).url
    source.execute(f"""
        create table open (id int); create table closed (id int);
        grant usage on schema {source.schema} to {role}; grant select on open to {role}
    """)
    result = run_discover(tailrace, source)
    assert find_entry(result.stdout, "open")
    assert_contains(result.stdout + result.stderr, "closed")


def test_a_url_is_printed_without_its_password(source: Schema, tailrace: Tailrace) -> None:
    source.execute("create table orders (id int)")
    result = tailrace.call("discover", source.url.replace("@", ":hunter2@"), "--schema", source.schema).expect()
    assert find_entry(result.stdout, "orders")
    assert "hunter2" not in result.stdout + result.stderr


def test_a_mistyped_schema_is_an_error(source: Schema, tailrace: Tailrace) -> None:
    result = tailrace.call("discover", "source", "--schema", "no_such_schema")
    assert result.code in (1, 2), result
    assert_contains(result.stderr, "no_such_schema")


@pytest.mark.parametrize("text", JOB_FILES.values(), ids=JOB_FILES)
def test_new_tables_are_appended_and_the_rest_is_unchanged(
    source: Schema, tailrace: Tailrace, job_file: Path, text: str
) -> None:
    before = text.replace("SCHEMA", source.schema).encode()
    job_file.write_bytes(before)
    run_discover(tailrace, source, "--job", job_file).expect()
    after = job_file.read_bytes()

    common_prefix_length = max(length for length in range(len(before) + 1) if after.startswith(before[:length]))
    assert after.endswith(before[common_prefix_length:]), "the file was changed by more than one insertion"
    assert after.count(b"\r\n") == (after.count(b"\n") if b"\r\n" in before else 0)
    assert list_active_tables(tailrace, job_file) == ["known"]
    assert list_active_tables(tailrace, after.decode().replace("active: false", "active: true")) == ["fresh", "known"]

    run_discover(tailrace, source, "--job", job_file).expect()
    assert job_file.read_bytes() == after


@pytest.mark.parametrize(
    "entries",
    [
        "  - from: SCHEMA.*\n",
        "  - from: '{{ schema }}.*'\nparams: {schema: SCHEMA}\n",
        "  - from: SCHEMA.*\n    except: fresh\n",
        '  - from: SCHEMA.known\n  - from: \'"SCHEMA"."fresh"\'\n    active: false\n',
    ],
    ids=["wildcard", "parameter", "excepted", "inactive"],
)
def test_tables_that_the_job_matches_or_excludes_are_not_appended(
    source: Schema, tailrace: Tailrace, job_file: Path, entries: str
) -> None:
    text = f"{JOB_HEADER}tables:\n{entries}".replace("SCHEMA", source.schema)
    job_file.write_text(text)
    run_discover(tailrace, source, "--job", job_file).expect()
    assert job_file.read_text() == text


@pytest.mark.parametrize(
    "text",
    [
        JOB_HEADER + "tables: [{from: SCHEMA.known}]\n",
        '{"source": "source", "target": "dwh", "tables": [{"from": "SCHEMA.known"}]}',
    ],
    ids=["flow_list", "json"],
)
def test_a_flow_style_list_is_extended_or_unchanged(
    source: Schema, tailrace: Tailrace, job_file: Path, text: str
) -> None:
    text = text.replace("SCHEMA", source.schema)
    job_file.write_text(text)
    result = run_discover(tailrace, source, "--job", job_file)
    if result.code == 0:
        assert "fresh" in job_file.read_text()
    else:
        assert_contains(result.expect(2).stderr, "tables")
        assert job_file.read_text() == text
    assert list_active_tables(tailrace, job_file) == ["known"]


def test_the_file_keeps_its_permissions_and_its_symlink(source: Schema, tailrace: Tailrace, job_file: Path) -> None:
    job_file.write_text(JOB_FILES["plain"].replace("SCHEMA", source.schema))
    job_file.chmod(0o640)
    link = job_file.with_name("link.yaml")
    link.symlink_to(job_file)
    run_discover(tailrace, source, "--job", link).expect()
    assert "fresh" in job_file.read_text()
    assert (link.is_symlink(), job_file.stat().st_mode & 0o777) == (True, 0o640)
