"""Server settings: the table drop size limit, insert quorum, and certificate authentication."""

from collections.abc import Iterator

import pytest

from e2e.clickhouse.scenario import COLUMNS, LOAD_VARIANTS, Scenario, mark_slow
from harness import Certificates, KeyPair
from harness.assertions import assert_contains, assert_table_failed
from harness.chdb_server.policy import Policy
from harness.clickhouse import NEWEST_VERSION, OLDEST_VERSION, ClickHouse
from harness.clickhouse_database import PASSWORD, USER, ClickHouseError
from harness.ports import HOST
from harness.zookeeper import ZooKeeper

# Smaller than the on-disk size of the 1,000 orders.
DROP_LIMIT = Policy(max_table_size_to_drop=2000)
CERTIFICATE_USER = Policy(certificate_users={"etl": "client"})


@pytest.fixture(scope="module")
def clickhouse(request: pytest.FixtureRequest, certificates: Certificates) -> Iterator[ClickHouse]:
    """Defaults to the oldest version, which has no per-statement drop limit and can write replicated tables."""
    version = getattr(request, "param", OLDEST_VERSION)
    with (
        ZooKeeper() as zookeeper,
        ClickHouse(version, tls=certificates, client_certificates=True, zookeeper=zookeeper) as server,
    ):
        yield server


@pytest.fixture(autouse=True)
def reset_policy(clickhouse: ClickHouse) -> None:
    Policy(max_table_size_to_drop=0).write(clickhouse.directory)


def test_later_runs_work_and_name_the_table_to_drop(scenario: Scenario, clickhouse: ClickHouse) -> None:
    DROP_LIMIT.write(clickhouse.directory)
    scenario.load()
    for _ in range(2):
        oversized_tables = scenario.list_staging_tables()
        scenario.update_source_rows()
        notes = "\n".join(scenario.load()["notes"])
        assert scenario.fetch_target_rows() == scenario.fetch_source_rows()

    (oversized,) = oversized_tables
    assert oversized.startswith("_tailrace_oversized_")
    assert_contains(notes, oversized, "max_table_size_to_drop")
    with pytest.raises(ClickHouseError, match="max_"):
        scenario.ledger.execute(f"DROP TABLE {oversized}")

    Policy(max_table_size_to_drop=0).write(clickhouse.directory)
    scenario.ledger.execute(*(f"DROP TABLE {name}" for name in scenario.list_staging_tables()))
    assert [note for note in scenario.load()["notes"] if "oversized" in note] == []
    assert scenario.list_staging_tables() == []


@pytest.mark.parametrize(
    "keys", [LOAD_VARIANTS["delete_insert"], mark_slow({"mode": "append", "cursor": "id"})], ids=str
)
def test_a_staging_table_too_large_to_drop_does_not_fail_the_run(
    scenario: Scenario, clickhouse: ClickHouse, keys: dict[str, object]
) -> None:
    """REPLACE PARTITION and deduplication against the target also leave rows in the staging tables."""
    DROP_LIMIT.write(clickhouse.directory)
    for first_id in (2000, 3000, 4000):
        scenario.source.execute(f"""
            insert into orders
            select n, '2024-01-01', n, md5(n::text) from generate_series({first_id}, {first_id + 500}) n
        """)
        scenario.load(**keys)
        assert scenario.fetch_target_rows() == scenario.fetch_source_rows()

    assert {name.split("_")[2] for name in scenario.list_staging_tables()} == {"oversized"}


@pytest.mark.parametrize("variant", ["append", mark_slow("replace"), mark_slow("delete_insert")])
def test_a_profile_with_insert_quorum_loads(scenario: Scenario, clickhouse: ClickHouse, variant: str) -> None:
    """Staging has one replica, so an insert into it can never reach a quorum of 2."""
    engine = f"ReplicatedMergeTree('/tables/{scenario.database.name}/orders', 'first') PARTITION BY day ORDER BY id"
    scenario.database.create_table(f"orders ({COLUMNS})", engine)
    Policy(profile={"insert_quorum": "2"}).write(clickhouse.directory)
    with pytest.raises(ClickHouseError, match="quorum"):
        scenario.database.execute("INSERT INTO orders (id) SELECT 1")

    scenario.load(**{key: value for key, value in LOAD_VARIANTS[variant].items() if key in ("mode", "key")})

    assert scenario.fetch_target_rows() == scenario.fetch_source_rows()


def connect_with_certificate(
    scenario: Scenario, clickhouse: ClickHouse, certificates: Certificates, key_pair: KeyPair, **login: str
) -> None:
    CERTIFICATE_USER.write(clickhouse.directory)
    url = f"clickhouse://{HOST}:{clickhouse.https_port}/{scenario.database.name}"
    tls = {"sslrootcert": certificates.ca, "sslcert": key_pair.certificate, "sslkey": key_pair.key}
    scenario.connect(clickhouse.https_port, url=url, **tls, **login)


def test_a_certificate_without_a_password_authenticates(
    scenario: Scenario, clickhouse: ClickHouse, certificates: Certificates
) -> None:
    connect_with_certificate(scenario, clickhouse, certificates, certificates.client, user="etl")

    scenario.load()

    assert scenario.fetch_target_rows() == scenario.fetch_source_rows()


def test_a_password_takes_precedence_over_a_certificate(
    scenario: Scenario, clickhouse: ClickHouse, certificates: Certificates
) -> None:
    connect_with_certificate(scenario, clickhouse, certificates, certificates.client, user=USER, password=PASSWORD)

    scenario.load()

    assert scenario.fetch_target_rows() == scenario.fetch_source_rows()


def test_a_certificate_of_another_name_is_refused(
    scenario: Scenario, clickhouse: ClickHouse, certificates: Certificates
) -> None:
    connect_with_certificate(scenario, clickhouse, certificates, certificates.issue("another"), user="etl")

    assert_table_failed(scenario.run(), "Authentication failed")

    assert scenario.database.list_tables() == []


@pytest.mark.slow
@pytest.mark.parametrize("clickhouse", [NEWEST_VERSION], indirect=True)
def test_a_newer_server_drops_the_old_table(scenario: Scenario, clickhouse: ClickHouse) -> None:
    DROP_LIMIT.write(clickhouse.directory)
    scenario.load()
    with pytest.raises(ClickHouseError, match="max_"):
        scenario.database.execute("DROP TABLE orders")
    scenario.update_source_rows()

    scenario.load()

    assert (scenario.fetch_target_rows(), scenario.list_staging_tables()) == (scenario.fetch_source_rows(), [])
