"""Real servers and real `tailrace` processes on loopback, for tests, benchmarks and the demo."""

from harness.certificates import Certificates, KeyPair
from harness.checksum import Checksum
from harness.cluster import Cluster, Node
from harness.database import Database, Schema, quote
from harness.etcd import Etcd
from harness.greenplum import Greenplum, find_cloudberry_home, find_greenplum_home
from harness.kafka import Kafka
from harness.kafka_topic import Message, Topic
from harness.mysql import MariaDb, MySql, MySqlServer
from harness.mysql_database import MySqlDatabase, backquote
from harness.pgbouncer import PgBouncer
from harness.ports import allocate_port
from harness.postgres import Postgres
from harness.process import Process
from harness.tailrace import BackgroundCommand, Job, Result, Tailrace
from harness.temporary_schema import create_temporary_schema
from harness.tpch import LINEITEM_COLUMNS, load_lineitem
from harness.waiting import wait_until

__all__ = [
    "LINEITEM_COLUMNS",
    "BackgroundCommand",
    "Certificates",
    "Checksum",
    "Cluster",
    "Database",
    "Etcd",
    "Greenplum",
    "Job",
    "Kafka",
    "KeyPair",
    "MariaDb",
    "Message",
    "MySql",
    "MySqlDatabase",
    "MySqlServer",
    "Node",
    "PgBouncer",
    "Postgres",
    "Process",
    "Result",
    "Schema",
    "Tailrace",
    "Topic",
    "allocate_port",
    "backquote",
    "create_temporary_schema",
    "find_cloudberry_home",
    "find_greenplum_home",
    "load_lineitem",
    "quote",
    "wait_until",
]
