//! Runs the conformance suite for every source and sink against a real server, whose URL is in an environment variable.

#[macro_use]
mod suite;
mod stream;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::LazyLock;

use TestServer::*;
use async_trait::async_trait;
use mysql_async::prelude::Queryable;
use suite::{SinkFixture, SourceFixture};
use tailrace_config::{Connection, Connections};
use tailrace_connector_api::{Connector, Sink, Source};
use tailrace_model::map_join;

conformance!(postgres_into_postgres, Postgres, Postgres);
conformance!(postgres_into_greenplum, Postgres, Greenplum);
conformance!(greenplum_into_postgres, Greenplum, Postgres);
conformance!(postgres_into_cloudberry, Postgres, Cloudberry);
conformance!(cloudberry_into_postgres, Cloudberry, Postgres);
conformance!(mysql_into_postgres, Mysql, Postgres);
conformance!(jdbc_into_postgres, Jdbc, Postgres);
conformance!(directory_into_directory, Directory, Directory);
conformance!(postgres_into_s3, Postgres, S3);
conformance!(postgres_into_clickhouse, Postgres, ClickHouse);

#[derive(Debug)]
enum TestServer {
    Postgres,
    Greenplum,
    Cloudberry,
    Mysql,
    Jdbc,
    Directory,
    S3,
    ClickHouse,
}

static TEST_DIRECTORY: LazyLock<String> = LazyLock::new(|| {
    let directory = format!("{}/conformance", env!("CARGO_TARGET_TMPDIR"));
    let _ = std::fs::remove_dir_all(&directory);
    std::fs::create_dir_all(&directory).map(|()| directory).unwrap()
});

fn get_test_variable(name: &str) -> String {
    let name = format!("TAILRACE_TEST_{}", name.to_uppercase());
    std::env::var(&name).expect(&name)
}

impl TestServer {
    fn get_url(&self) -> String {
        match self {
            Directory => format!("file://{}", *TEST_DIRECTORY),
            _ => get_test_variable(&format!("{self:?}")),
        }
    }

    fn build_connection(&self) -> Connection {
        let jars = matches!(self, Jdbc).then(|| get_test_variable("jdbc_jar"));
        let file = serde_json::json!({"server": {"url": self.get_url(), "jars": jars}}).to_string();
        Connections::new(Some(&file), BTreeMap::new()).unwrap().get("server").unwrap()
    }

    fn build_connector(&self) -> Box<dyn Connector> {
        match self {
            Postgres | Greenplum | Cloudberry => Box::new(tailrace_postgres::PostgresConnector::new(
                tailrace_gpfdist::GpfdistServer::start(Default::default()).unwrap(),
            )),
            Mysql => Box::new(tailrace_mysql::MysqlConnector::default()),
            Jdbc => Box::new(tailrace_jdbc::JdbcConnector),
            Directory | S3 => Box::new(tailrace_files::FilesConnector),
            ClickHouse => Box::new(tailrace_clickhouse::ClickHouseConnector),
        }
    }
}

#[async_trait]
impl SinkFixture for TestServer {
    async fn connect_sink(&self) -> Box<dyn Sink> {
        self.build_connector().connect_sink(&self.build_connection(), "test").await.unwrap()
    }
}

#[async_trait]
impl SourceFixture for TestServer {
    async fn connect_source(&self) -> Box<dyn Source> {
        self.build_connector().connect_source(&self.build_connection(), "test").await.unwrap()
    }

    async fn insert_rows(&self, table: &str, ids: Range<u32>) -> String {
        let rows = map_join(ids.clone(), ", ", |id| format!("({id})"));
        let sql =
            format!("CREATE TABLE IF NOT EXISTS {table} (id integer PRIMARY KEY); INSERT INTO {table} VALUES {rows}");
        match self {
            Postgres | Greenplum | Cloudberry => {
                let (client, connection) =
                    tokio_postgres::connect(&self.get_url(), tokio_postgres::NoTls).await.unwrap();
                tokio::spawn(connection);
                client.batch_execute(&sql).await.unwrap();
            }
            Mysql => mysql_async::Conn::from_url(self.get_url()).await.unwrap().query_drop(sql).await.unwrap(),
            Jdbc => {
                let url = self.get_url();
                let [url, "USER", user, "PASSWORD", password] = Vec::from_iter(url.split([';', '=']))[..] else {
                    panic!("{url}")
                };
                let mut shell = std::process::Command::new("java");
                shell.args(["-cp", &get_test_variable("jdbc_jar"), "org.h2.tools.Shell"]);
                shell.args(["-url", url, "-user", user, "-password", password]);
                assert!(shell.args(["-sql", &sql]).status().unwrap().success());
                return table.to_uppercase();
            }
            _ => {
                let path = format!("{}/{table}-{}.csv", *TEST_DIRECTORY, ids.start);
                std::fs::write(path, format!("id\n{}", map_join(ids, "\n", |id| id.to_string()))).unwrap();
                return format!("{table}-*.csv");
            }
        }
        table.to_owned()
    }
}
