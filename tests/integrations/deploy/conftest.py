from collections.abc import Iterator
from pathlib import Path

import pytest

from harness import Certificates
from harness.network import Network, can_create_namespaces
from integrations.deploy.control_plane import ControlPlane, start_control_plane
from integrations.deploy.nodes import Nodes
from integrations.deploy.release import Release


@pytest.fixture(scope="package")
def control_plane(tmp_path_factory: pytest.TempPathFactory, certificates: Certificates) -> Iterator[ControlPlane]:
    with start_control_plane(tmp_path_factory.mktemp("kubernetes"), certificates) as started_control_plane:
        yield started_control_plane


@pytest.fixture
def release(request: pytest.FixtureRequest, control_plane: ControlPlane, tmp_path: Path) -> Release:
    """An indirect parameter names a Pod Security Standard other than "restricted"."""
    return Release(control_plane, tmp_path, getattr(request, "param", "restricted"))


@pytest.fixture
def network(tmp_path: Path) -> Iterator[Network]:
    if not can_create_namespaces():
        pytest.skip("network and mount namespaces need root")
    with Network(tmp_path) as private_network:
        yield private_network


@pytest.fixture
def nodes(network: Network, release: Release, tmp_path: Path) -> Iterator[Nodes]:
    started_nodes = Nodes(release, network, tmp_path)
    yield started_nodes
    started_nodes.kill()
    # pytest shows these under a failure.
    for name, pod in started_nodes.pods.items():
        print(f"--- {name}\n{pod.process.get_log_tail(12)}")
