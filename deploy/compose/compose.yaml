# A demo environment for trying Tailrace on one machine. docs/kubernetes.md explains how to start it.
# Its passwords are public and nothing is encrypted, so its ports are published on loopback only.
name: tailrace

x-tailrace: &tailrace
  build: {context: ../.., dockerfile: deploy/Dockerfile}
  read_only: true
  tmpfs: [/tmp]
  restart: on-failure

x-cluster: &cluster
  TAILRACE_COORDINATOR: http://coordinator:7420
  TAILRACE_TOKEN: stand-token
  TAILRACE_NO_TLS: "true"

services:
  source:
    image: postgres:17
    command: [postgres, -c, wal_level=logical]
    environment: {POSTGRES_DB: shop, POSTGRES_PASSWORD: shop}
    volumes: ["./shop.sql:/docker-entrypoint-initdb.d/shop.sql:ro"]
    ports: ["127.0.0.1:15432:5432"]

  kafka:
    image: apache/kafka:4.4.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_LISTENERS: INSIDE://:9092,OUTSIDE://:19092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:9092,OUTSIDE://127.0.0.1:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    ports: ["127.0.0.1:19092:19092"]

  greenplum:
    image: ${GREENPLUM_IMAGE:?Greenplum has no official image; name one that starts a cluster on port 5432}
    env_file: [{path: greenplum.env, required: false}]
    shm_size: 1gb
    ports: ["127.0.0.1:25432:5432"]

  clickhouse:
    image: clickhouse/clickhouse-server:${CLICKHOUSE_VERSION:-22.3}
    environment: {CLICKHOUSE_DB: marts, CLICKHOUSE_USER: marts, CLICKHOUSE_PASSWORD: marts}
    ulimits: {nofile: 262144}
    ports: ["127.0.0.1:18123:8123"]

  etcd:
    image: registry.k8s.io/etcd:3.5.21-0
    entrypoint: [etcd]
    command:
      - --data-dir=/var/lib/etcd/data
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
      - --auto-compaction-mode=periodic
      - --auto-compaction-retention=1h
    volumes: ["etcd:/var/lib/etcd"]

  coordinator:
    <<: *tailrace
    command: [coordinator, --listen=0.0.0.0:7420, "--etcd=http://etcd:2379"]
    environment: *cluster
    ports: ["127.0.0.1:7420:7420"]
    depends_on: [etcd]

  worker:
    <<: *tailrace
    command: [worker, --gpfdist-listen=0.0.0.0:8081, --gpfdist-no-tls, --drain-timeout=50s]
    environment:
      <<: *cluster
      TAILRACE_CONN_SHOP: postgres://postgres:shop@source/shop
      TAILRACE_CONN_BUS: kafka://kafka:9092
      TAILRACE_CONN_DWH: ${GREENPLUM_URL:-postgres://gpadmin@greenplum/postgres}
      TAILRACE_CONN_MARTS: clickhouse://marts:marts@clickhouse/marts?sslmode=disable
      # A capture spills large transactions to TMPDIR. /tmp is in memory, so each replica gets an anonymous volume.
      TMPDIR: /var/tmp
    volumes: [/var/tmp]
    stop_grace_period: 1m
    deploy: {replicas: 2}
    depends_on: [coordinator]

  airflow:
    build: {context: ../.., dockerfile: deploy/compose/airflow.Dockerfile}
    command: [standalone]
    environment:
      AIRFLOW__CORE__LOAD_EXAMPLES: "false"
      AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS: "true"
      AIRFLOW_CONN_TAILRACE_DEFAULT: tailrace://:stand-token@coordinator:7420?no_tls=true
    volumes: ["./dags:/opt/airflow/dags:ro"]
    ports: ["127.0.0.1:8080:8080"]

volumes:
  etcd:
