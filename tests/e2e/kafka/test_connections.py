"""TLS, SASL and ACLs on the broker."""

from urllib.parse import quote

import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)

from e2e.kafka.events import Events, build_person_events
from harness import Certificates, Kafka, allocate_port
from harness.assertions import assert_contains

LOGIN = f"{Kafka.USER}:{quote(Kafka.PASSWORD, safe='')}@"
slow = pytest.mark.slow


def build_url(kafka: Kafka, listener: str, login: str = "", **parameters: object) -> str:
    query = "&".join(f"{name}={value}" for name, value in parameters.items())
    return f"kafka://{login}127.0.0.1:{kafka.ports[listener]}{'?' * bool(query)}{query}"


def run_expecting_error(events: Events, connection: object, **keys: object) -> str:
    """Asserts that a run with `connection` fails at startup with one short error. Returns its output."""
    events.tailrace.connections["bus"] = connection
    result = events.call("run", **keys)
    assert result.code in (1, 2), result
    errors = [line for line in result.stderr.splitlines() if line.startswith("error:")]
    assert len(errors) == 1 and len(errors[0]) < 500, result
    assert events.target.list_tables() == []
    return result.stdout + result.stderr


def test_each_authentication_method(events: Events, kafka: Kafka, certificates: Certificates) -> None:
    ca, client = {"sslrootcert": certificates.ca}, certificates.client
    events.keep_only_people_table()
    events.tailrace.env["BUS_PASSWORD"] = Kafka.PASSWORD
    connections = [
        build_url(kafka, "SASL_SSL", LOGIN, **ca),
        build_url(kafka, "SASL_SSL", f"{Kafka.USER}:${{BUS_PASSWORD}}@", sasl="plain", sslmode="require"),
        build_url(kafka, "SASL_PLAINTEXT", LOGIN, sasl="scram-sha-256", sslmode="disable"),
        {"url": build_url(kafka, "SSL"), "sslcert": client.certificate, "sslkey": client.key, **ca},
        f"kafka://127.0.0.1:{allocate_port()},{kafka.address}",
    ]
    for index, connection in enumerate(connections):
        events.tailrace.connections["bus"] = connection
        events.send(build_person_events([index]))
        assert "ERROR" not in events.call("run").expect().stderr
        assert events.fetch_ids() == list(range(index + 1)), connection


@pytest.mark.parametrize("sasl", ["scram-sha-512", pytest.param("plain", marks=slow)])
def test_a_wrong_password_is_reported_but_not_printed(events: Events, kafka: Kafka, sasl: str) -> None:
    message = run_expecting_error(
        events, build_url(kafka, "SASL_SSL", f"{Kafka.USER}:hunter2@", sasl=sasl, sslmode="require")
    )
    assert "hunter2" not in message
    assert_contains(message.lower(), "bus", "authentication")


def test_an_unknown_certificate_authority_is_refused(events: Events, kafka: Kafka) -> None:
    message = run_expecting_error(events, build_url(kafka, "SASL_SSL", LOGIN))
    assert_contains(message, "certificate", "sslrootcert")
    assert "s3cret" not in message


@slow
def test_only_verify_full_checks_the_host_name(events: Events, tmp_path) -> None:
    tls = Certificates(tmp_path)
    tls.server = tls.issue("elsewhere", hosts="DNS:elsewhere.invalid")
    with Kafka(tls=tls) as kafka:
        kafka.create_topic(events.topic.name, 2).produce(build_person_events([1]))
        assert "certificate" in run_expecting_error(events, build_url(kafka, "SASL_SSL", LOGIN, sslrootcert=tls.ca))
        events.tailrace.connections["bus"] = build_url(
            kafka, "SASL_SSL", LOGIN, sslrootcert=tls.ca, sslmode="verify-ca"
        )
        events.load()
    assert events.fetch_ids() == [1]


@slow
@pytest.mark.parametrize(
    ("listener", "login", "parameters", "fragment"),
    [
        ("SASL_SSL", "", {}, "sslmode"),
        ("SASL_PLAINTEXT", LOGIN, {}, "sslmode"),
        ("SASL_PLAINTEXT", "", {}, "login"),
        ("SSL", "", {"sslmode": "require"}, "certificate"),
    ],
    ids=["no TLS", "needless TLS", "no login", "no client certificate"],
)
def test_the_wrong_protocol_is_explained(events: Events, kafka: Kafka, listener, login, parameters, fragment) -> None:
    assert fragment in run_expecting_error(events, build_url(kafka, listener, login, **parameters))


def test_a_closed_port_is_named(events: Events) -> None:
    port = allocate_port()
    message = run_expecting_error(events, f"kafka://loader:hunter2@127.0.0.1:{port}")
    assert_contains(message, "bus", str(port), "refused")
    assert "hunter2" not in message


def test_a_missing_topic_is_named(events: Events, kafka: Kafka) -> None:
    assert "no_such_topic" in run_expecting_error(events, kafka.url, topic="no_such_topic")


@pytest.mark.parametrize(
    ("query", "fragment"),
    [
        ("sslmod=require", "sslmod"),
        ("sslmode=prefer", "verify-full"),
        ("sasl=gssapi", "scram-sha-512"),
        ("sslrootcert=/no/such.crt", "/no/such.crt"),
    ],
)
def test_a_bad_url_is_explained(events: Events, kafka: Kafka, query: str, fragment: str) -> None:
    message = run_expecting_error(events, f"kafka://loader:hunter2@{kafka.address}?{query}")
    assert fragment in message and "hunter2" not in message, message


@slow
def test_read_and_describe_acls_are_sufficient(events: Events, kafka: Kafka) -> None:
    def grant_read_access(resource_type: ResourceType) -> None:
        rule = (resource_type, name, ResourcePatternType.LITERAL, f"User:{name}", "*")
        acls = [
            AclBinding(*rule, operation, AclPermissionType.ALLOW)
            for operation in (AclOperation.READ, AclOperation.DESCRIBE)
        ]
        for future in kafka.admin.create_acls(acls).values():
            future.result()

    name = events.topic.name
    user = UserScramCredentialUpsertion(name, ScramCredentialInfo(ScramMechanism.SCRAM_SHA_512, 4096), b"secret")
    kafka.admin.alter_user_scram_credentials([user])[name].result()
    events.send(build_person_events(range(3)))
    assert_contains(
        run_expecting_error(events, build_url(kafka, "SASL_SSL", f"{name}:secret@", sslmode="require")), name, "Read"
    )

    grant_read_access(ResourceType.TOPIC)
    events.load()
    events.send(build_person_events([3]))
    result = events.call("run", group=name).expect()
    assert_contains(result.stderr, "not copied to the group", "Read")
    grant_read_access(ResourceType.GROUP)
    events.send(build_person_events([4, 5]))
    events.load(group=name)
    assert (events.fetch_ids(), events.topic.get_group_offsets(name)) == (list(range(6)), {0: 3, 1: 3})


@slow
def test_the_oldest_supported_broker(events: Events) -> None:
    with Kafka(version="2.8.2") as kafka:
        events.topic = kafka.create_topic(events.topic.name, 2)
        events.tailrace.connections["bus"] = kafka.url
        events.send(build_person_events(range(4)))
        events.load()
    assert events.fetch_ids() == [0, 1, 2, 3]
