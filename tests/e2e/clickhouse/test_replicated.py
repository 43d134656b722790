"""Replicated tables, on a real ZooKeeper. The embedded engine cannot serve parts to another server."""

from collections.abc import Iterator

import pytest

from e2e.clickhouse.scenario import COLUMNS, LOAD_VARIANTS, Scenario, mark_slow
from harness import wait_until
from harness.assertions import assert_table_failed
from harness.clickhouse import OLDEST_VERSION, ClickHouse
from harness.clickhouse_database import ClickHouseDatabase
from harness.clickhouse_debian import DebianClickHouse
from harness.proxies.clickhouse import ClickHouseProxy
from harness.zookeeper import ZooKeeper

INDEX_DEFINITION = "INDEX notes note TYPE bloom_filter GRANULARITY 1"
ENGINES = {
    "replace": "ReplicatedMergeTree({}) ORDER BY id",
    "merge": "ReplicatedReplacingMergeTree({}) ORDER BY id",
}
PARTITIONED = (
    "ReplicatedMergeTree({}) PARTITION BY day PRIMARY KEY id ORDER BY (id, day) SETTINGS index_granularity = 64"
)


@pytest.fixture(scope="module")
def zookeeper() -> Iterator[ZooKeeper]:
    with ZooKeeper() as server:
        yield server


@pytest.fixture(scope="module")
def clickhouse(zookeeper: ZooKeeper) -> Iterator[ClickHouse]:
    with ClickHouse(OLDEST_VERSION, zookeeper=zookeeper) as server:
        yield server


def create_replica(scenario: Scenario, variant: str, database: ClickHouseDatabase | None = None) -> dict[str, object]:
    """Creates a replicated table `orders`, and returns the table keys to load it with."""
    engine_arguments = f"'/tables/{{shard}}/{scenario.database.name}/orders', '{'other' if database else '{replica}'}'"
    engine = ENGINES.get(variant, PARTITIONED).format(engine_arguments)
    (database or scenario.database).create_table(f"orders ({COLUMNS}, {INDEX_DEFINITION})", engine)
    return {key: value for key, value in LOAD_VARIANTS[variant].items() if key in ("mode", "key")} | {"split_rows": 500}


def list_staging_paths(scenario: Scenario) -> set[str]:
    return set(scenario.database.fetch_column("SELECT name FROM system.zookeeper WHERE path = '/tailrace'"))


@pytest.mark.parametrize(
    "variant", [variant if variant == "append" else mark_slow(variant) for variant in LOAD_VARIANTS]
)
def test_each_mode_keeps_the_table_and_cleans_zookeeper(scenario: Scenario, variant: str) -> None:
    keys = create_replica(scenario, variant)
    identity = scenario.database.get_table_property("orders", "(uuid, create_table_query)")
    scenario.load(**keys)
    paths, first = list_staging_paths(scenario), scenario.fetch_target_rows()
    assert first == scenario.fetch_source_rows()

    # Load the same rows again, which a replicated table would deduplicate as a retried insert.
    scenario.load(**keys)
    second = scenario.fetch_target_rows()
    assert second == scenario.compute_expected_rows(keys, first)
    scenario.update_source_rows()
    if variant.startswith("replace"):
        scenario.source.execute("delete from orders where day = '2024-01-02'")
    scenario.load(**keys)

    assert scenario.fetch_target_rows() == scenario.compute_expected_rows(keys, second)
    assert scenario.database.get_table_property("orders", "(uuid, create_table_query)") == identity
    assert (scenario.list_staging_tables(), list_staging_paths(scenario) - paths) == ([], set())


@pytest.mark.slow
@pytest.mark.parametrize("variant", LOAD_VARIANTS)
@pytest.mark.parametrize("failpoint", ["write.before_commit", "publish.after_commit", "apply.step"])
def test_a_killed_run_is_finished(scenario: Scenario, variant: str, failpoint: str) -> None:
    keys = create_replica(scenario, variant)
    scenario.load(**keys)
    scenario.update_source_rows()
    after = scenario.compute_expected_rows(keys, scenario.fetch_target_rows())

    assert scenario.start("--run-id", "struck", failpoints=f"{failpoint}=kill", **keys).wait_for_result().code < 0
    scenario.load("--run-id", "struck", **keys)

    assert (scenario.fetch_target_rows(), scenario.list_staging_tables()) == (after, [])


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["replace", "replace partitioned", "delete_insert"])
def test_a_second_replica_gets_the_rows_and_a_new_column(
    scenario: Scenario, proxy: ClickHouseProxy, clickhouse: ClickHouse, variant: str
) -> None:
    keys, other = create_replica(scenario, variant), clickhouse.create_database(f"{scenario.database.name}_other")
    create_replica(scenario, variant, other)
    # Forces the replica to copy parts from the staging table, which must exist until the copy is complete.
    other.execute("SYSTEM STOP FETCHES orders", "SYSTEM STOP MERGES orders")

    for change in ("select", "alter table orders add paid boolean default true"):
        scenario.source.execute(change)
        scenario.update_source_rows()
        step = proxy.add_breakpoint("REPLACE PARTITION", holds_response=True)
        run = scenario.start(**keys)
        step.wait()
        drop = proxy.add_breakpoint("^DROP TABLE")
        step.deliver()
        drop.wait()
        wait_until(
            lambda: scenario.fetch_target_rows(other) == scenario.fetch_source_rows(),
            "the other replica to have the rows",
        )
        drop.deliver()
        run.wait_for_result().expect()

    assert other.count_rows("orders WHERE paid") == 1000


@pytest.mark.slow
def test_a_load_waits_for_zookeeper_to_restart(scenario: Scenario, zookeeper: ZooKeeper) -> None:
    keys = create_replica(scenario, "append")
    run = scenario.start(failpoints="publish.after_commit=stop", **keys)
    run.wait_for(lambda: "failpoint" in run.log, "the load to commit")

    zookeeper.kill()
    run.resume()
    zookeeper.start()

    run.wait_for_result().expect()
    assert scenario.fetch_target_rows() == scenario.fetch_source_rows()


@pytest.mark.slow
def test_a_replicated_database_is_refused(scenario: Scenario, clickhouse: ClickHouse) -> None:
    name = f"{scenario.database.name}_replicated"
    statement = f"CREATE DATABASE {name} ENGINE = Replicated('/databases/{name}', '1', 'a')"
    scenario.database.post(statement, allow_experimental_database_replicated="1")

    assert_table_failed(scenario.run(into=f"{name}.orders"), "Replicated database")


@pytest.mark.slow
def test_a_server_that_never_had_the_staging_table_fetches_the_parts(zookeeper: ZooKeeper) -> None:
    """Tailrace relies on this. It refuses the only full server version available, so the test sends the SQL."""
    with DebianClickHouse(zookeeper) as first, DebianClickHouse(zookeeper) as second:
        local_replica, remote_replica = (ClickHouseDatabase(server.port, "default") for server in (first, second))
        for database in (local_replica, remote_replica):
            database.create_table("orders (id Int8)", f"ReplicatedMergeTree('/orders', '{database.port}') ORDER BY id")
        local_replica.execute("INSERT INTO orders VALUES (1)")
        remote_replica.execute("SYSTEM SYNC REPLICA orders", "SYSTEM STOP REPLICATION QUEUES orders")

        local_replica.create_table("staging AS orders", "ReplicatedMergeTree('/staging', 'only') ORDER BY id")
        local_replica.execute(
            "INSERT INTO staging VALUES (2)", "ALTER TABLE orders REPLACE PARTITION ID 'all' FROM staging"
        )
        local_replica.execute("DROP TABLE staging")

        assert remote_replica.post("SELECT id FROM orders") == b"1\n"
        remote_replica.execute("SYSTEM START REPLICATION QUEUES orders", "SYSTEM SYNC REPLICA orders")
        assert remote_replica.post("SELECT id FROM orders") == b"2\n"
