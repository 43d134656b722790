"""The ServiceAccount and the pod labels that a cloud's workload identity needs."""

from integrations.deploy.control_plane import ControlPlane
from integrations.deploy.release import Release, Values

ROLE_ANNOTATIONS = {"eks.amazonaws.com/role-arn": "arn:aws:iam::111122223333:role/loader"}
IDENTITY_LABEL = "azure.workload.identity/use"
WORKER_POD = "etl-tailrace-worker-0"
ONE_REPLICA_EACH: Values = {"coordinator": {"replicas": 1}, "worker": {"replicas": 1}, "etcd": {"replicas": 1}}


def get_pod_accounts(release: Release) -> dict[str, str]:
    pods = release.list_resources("pods")
    return {name.removeprefix("etl-tailrace-"): pod["spec"]["serviceAccountName"] for name, pod in pods.items()}


def assert_no_token_is_mounted(release: Release) -> None:
    """The API server adds a projected volume to each pod that gets an API token."""
    for pod in release.list_resources("pods").values():
        assert [volume for volume in pod["spec"]["volumes"] if "projected" in volume] == []


def test_only_workers_get_the_account_and_an_annotation_restarts_them(release: Release) -> None:
    release.apply(ONE_REPLICA_EACH)
    expected_accounts = {"coordinator-0": "default", "etcd-0": "default", "worker-0": "etl-tailrace-worker"}
    assert get_pod_accounts(release) == expected_accounts
    assert_no_token_is_mounted(release)
    old_uids = {name: pod["metadata"]["uid"] for name, pod in release.list_resources("pods").items()}

    release.apply({**ONE_REPLICA_EACH, "serviceAccount": {"annotations": ROLE_ANNOTATIONS}})

    account = release.list_resources("serviceaccounts")["etl-tailrace-worker"]
    assert ROLE_ANNOTATIONS.items() <= account["metadata"]["annotations"].items()
    assert account["automountServiceAccountToken"] is False
    pods = release.list_resources("pods")
    assert [name for name, pod in pods.items() if pod["metadata"]["uid"] != old_uids[name]] == [WORKER_POD]


def test_a_named_account_is_created_and_workers_get_their_labels(release: Release) -> None:
    worker = {"replicas": 1, "podLabels": {IDENTITY_LABEL: "true"}}

    release.apply({**ONE_REPLICA_EACH, "serviceAccount": {"name": "loader"}, "worker": worker})

    assert get_pod_accounts(release)["worker-0"] == "loader"
    labels = {name: pod["metadata"]["labels"] for name, pod in release.list_resources("pods").items()}
    assert {name: each[IDENTITY_LABEL] for name, each in labels.items() if IDENTITY_LABEL in each} == {
        WORKER_POD: "true"
    }


def test_without_create_workers_use_an_existing_account(release: Release, control_plane: ControlPlane) -> None:
    release.apply({**ONE_REPLICA_EACH, "serviceAccount": {"create": False}})
    assert get_pod_accounts(release)["worker-0"] == "default"
    existing_account = {"metadata": {"name": "loader"}, "automountServiceAccountToken": True}
    control_plane.call("POST", "serviceaccounts", release.namespace, existing_account)

    release.apply({**ONE_REPLICA_EACH, "serviceAccount": {"create": False, "name": "loader"}})

    assert get_pod_accounts(release)["worker-0"] == "loader"
    assert sorted(release.list_resources("serviceaccounts")) == ["default", "loader"]
    assert_no_token_is_mounted(release)
