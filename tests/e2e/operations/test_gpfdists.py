"""Rows are sent to the segments over TLS, and only to segments with a trusted certificate."""

from pathlib import Path

import pytest

from e2e.operations.orders import STAGED, Orders
from harness import Certificates, Cluster, Etcd, Greenplum, Tailrace
from harness.markers import on_greenplum

pytestmark = on_greenplum


@pytest.fixture(autouse=True)
def segment_certificates(greenplum: Greenplum, certificates: Certificates) -> None:
    greenplum.enable_gpfdists(certificates)


def build_gpfdists_options(server: Certificates, clients: Certificates) -> list[str]:
    return [
        f"--gpfdist-cert={server.server.certificate}",
        f"--gpfdist-key={server.server.key}",
        f"--gpfdist-client-ca={clients.ca}",
    ]


@pytest.mark.parametrize("load_path", ["native", pytest.param("segments", marks=pytest.mark.slow)])
def test_segments_load_over_gpfdists(
    tailrace: Tailrace, orders: Orders, etcd: Etcd, certificates: Certificates, load_path: str
) -> None:
    orders.source.execute("update orders set note = repeat(note, 30)")
    with Cluster(tailrace, etcd=etcd, worker_args=build_gpfdists_options(certificates, certificates)) as cluster:
        table = cluster.submit(orders.build_job(load_path=load_path, **STAGED)).expect().table
    assert (table["load_path"], table["retries"]) == (load_path, 0)
    orders.assert_loaded()


@pytest.mark.parametrize("distrusted", ["segments", "worker"])
def test_no_rows_are_loaded_when_either_certificate_is_untrusted(
    tailrace: Tailrace, orders: Orders, certificates: Certificates, tmp_path: Path, distrusted: str
) -> None:
    untrusted_certificates = Certificates(tmp_path)
    options = (
        build_gpfdists_options(certificates, untrusted_certificates)
        if distrusted == "segments"
        else build_gpfdists_options(untrusted_certificates, certificates)
    )

    error = tailrace.run(orders.build_job(load_path="segments"), *options).expect(1).table["error"]
    assert "gpfdists://" in error
    assert not orders.target.has_table("orders")
