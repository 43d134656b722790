"""Shared fixtures. Servers start once per session. Each test gets a new schema in the source and in the target."""

import uuid
from collections.abc import Iterator

import pytest

from harness import (
    Certificates,
    Cluster,
    Database,
    Etcd,
    Greenplum,
    Kafka,
    MariaDb,
    MySql,
    Postgres,
    Schema,
    Tailrace,
    Topic,
    create_temporary_schema,
    find_greenplum_home,
)
from harness.azure import Azure
from harness.greenplum import NOT_INSTALLED
from harness.s3 import S3

NON_UTC_SETTINGS = {"default-time-zone": "+05:45"}


@pytest.fixture(scope="session")
def postgres() -> Iterator[Postgres]:
    """Has the databases "source" and "dwh". Shared: a test that stops it must start it again."""
    with Postgres() as server:
        server.create_database("source")
        server.create_database("dwh")
        yield server


@pytest.fixture(scope="session")
def greenplum() -> Iterator[Greenplum]:
    """Has the database "dwh". Shared: a test that stops it must start it again. May be Cloudberry."""
    if find_greenplum_home() is None:
        pytest.skip(NOT_INSTALLED)
    with Greenplum() as server:
        server.create_database("dwh")
        yield server


@pytest.fixture(scope="session")
def mariadb() -> Iterator[MariaDb]:
    with MariaDb(settings=NON_UTC_SETTINGS) as server:
        yield server


@pytest.fixture(scope="session")
def mysql() -> Iterator[MySql]:
    with MySql(settings=NON_UTC_SETTINGS) as server:
        yield server


@pytest.fixture(scope="session")
def s3() -> Iterator[S3]:
    with S3() as server:
        yield server


@pytest.fixture(scope="session")
def azure() -> Iterator[Azure]:
    with Azure() as server:
        yield server


@pytest.fixture(scope="session")
def etcd() -> Iterator[Etcd]:
    with Etcd() as server:
        yield server


@pytest.fixture(scope="session")
def certificates(tmp_path_factory: pytest.TempPathFactory) -> Certificates:
    return Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="session")
def kafka(certificates: Certificates) -> Iterator[Kafka]:
    """Shared: a test that stops it must start it again."""
    with Kafka(tls=certificates) as server:
        yield server


@pytest.fixture
def schema() -> str:
    """The name of this test's schemas. Also usable as a unique prefix for roles and run ids."""
    return f"t_{uuid.uuid4().hex[:10]}"


@pytest.fixture
def tailrace(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Tailrace]:
    """The fixtures `source` and `target` add themselves to its connections, as "source" and "dwh"."""
    with Tailrace(tmp_path_factory.mktemp("tailrace")) as runner:
        yield runner


@pytest.fixture
def source(postgres: Postgres, schema: str, tailrace: Tailrace) -> Iterator[Schema]:
    with create_temporary_schema(postgres.get_database("source"), schema, tailrace) as temporary_schema:
        yield temporary_schema


@pytest.fixture
def topic(kafka: Kafka, schema: str, tailrace: Tailrace) -> Iterator[Topic]:
    """A topic with two partitions, named after `schema`. Its broker is the connection "bus"."""
    tailrace.connections["bus"] = kafka.url
    created = kafka.create_topic(schema, partitions=2)
    yield created
    if created.list_partitions():
        created.delete()


@pytest.fixture(params=["greenplum", "postgres"])
def target(request: pytest.FixtureRequest, schema: str, tailrace: Tailrace) -> Iterator[Schema]:
    with create_temporary_schema(
        request.getfixturevalue(request.param).get_database("dwh"), schema, tailrace
    ) as temporary_schema:
        yield temporary_schema


@pytest.fixture
def greenplum_target(greenplum: Greenplum, schema: str, tailrace: Tailrace) -> Iterator[Schema]:
    with create_temporary_schema(greenplum.get_database("dwh"), schema, tailrace) as temporary_schema:
        yield temporary_schema


@pytest.fixture
def postgres_target(postgres: Postgres, schema: str, tailrace: Tailrace) -> Iterator[Schema]:
    with create_temporary_schema(postgres.get_database("dwh"), schema, tailrace) as temporary_schema:
        yield temporary_schema


@pytest.fixture
def cluster(request: pytest.FixtureRequest, tailrace: Tailrace, etcd: Etcd) -> Iterator[Cluster]:
    """One coordinator and two workers, with connections for the source and target fixtures that the test requests."""
    for name in ("source", "topic", "target", "greenplum_target", "postgres_target"):
        if name in request.fixturenames:
            request.getfixturevalue(name)
    with Cluster(tailrace, etcd=etcd) as started_cluster:
        yield started_cluster


@pytest.fixture(scope="module")
def authority(tmp_path_factory: pytest.TempPathFactory) -> Certificates:
    """Its server certificate names localhost, and not 127.0.0.1."""
    authority = Certificates(tmp_path_factory.mktemp("authority"))
    authority.server = authority.issue("localhost", hosts="DNS:localhost")
    return authority


@pytest.fixture(scope="session")
def greenplum_source_database(greenplum: Greenplum) -> Database:
    return greenplum.create_database("source")


@pytest.fixture
def greenplum_source(greenplum_source_database: Database, schema: str, tailrace: Tailrace) -> Iterator[Schema]:
    """A schema in Greenplum that is the connection "source"."""
    with create_temporary_schema(greenplum_source_database, schema, tailrace) as temporary_schema:
        yield temporary_schema
