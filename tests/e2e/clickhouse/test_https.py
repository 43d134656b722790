"""HTTPS connections and certificate verification."""

from pathlib import Path

import pytest

from e2e.clickhouse.scenario import Scenario
from harness import Certificates
from harness.assertions import assert_table_failed
from harness.clickhouse import ClickHouse


def test_the_certificate_is_checked_under_verify_full_only(
    scenario: Scenario, clickhouse: ClickHouse, certificates: Certificates, tmp_path: Path
) -> None:
    scenario.connect(clickhouse.https_port, sslmode="verify-full", sslrootcert=Certificates(tmp_path).ca)
    assert_table_failed(scenario.run(), "certificate")
    assert scenario.database.list_tables() == []

    scenario.connect(clickhouse.https_port, sslmode="verify-full", sslrootcert=certificates.ca)
    scenario.load(mode="append")
    scenario.connect(clickhouse.https_port, sslmode="require")
    scenario.load(mode="append")

    assert scenario.fetch_target_rows() == sorted(scenario.fetch_source_rows() * 2)


@pytest.mark.slow
def test_require_does_not_fall_back_to_plain_text(scenario: Scenario) -> None:
    scenario.connect(scenario.database.port, sslmode="require")

    scenario.run().expect(1)

    assert scenario.database.list_tables() == []


@pytest.mark.slow
def test_a_client_certificate_and_a_name_that_does_not_match(scenario: Scenario, tmp_path: Path) -> None:
    authority = Certificates(tmp_path)
    authority.server = authority.issue("server", "DNS:localhost")
    verify_parameters = f"sslmode=verify-full&sslrootcert={authority.ca}"
    client_certificate_parameters = (
        f"{verify_parameters}&sslcert={authority.client.certificate}&sslkey={authority.client.key}"
    )

    with ClickHouse(tls=authority, client_certificates=True) as server:
        database = server.create_database(scenario.database.name)

        def run_with_host(host: str, parameters: str) -> int:
            url = database.url.replace(f"127.0.0.1:{server.port}", f"{host}:{server.https_port}")
            scenario.tailrace.connections["dwh"] = f"{url}?{parameters}"
            return scenario.run().code

        assert [
            run_with_host("localhost", verify_parameters),
            run_with_host("127.0.0.1", client_certificate_parameters),
            run_with_host("localhost", client_certificate_parameters),
        ] == [1, 1, 0]
        assert scenario.fetch_target_rows(database) == scenario.fetch_source_rows()
