//! Builds a worker with the connector for each URL scheme.

use std::sync::Arc;

use tailrace_config::Connections;
use tailrace_connector_api::Connector;
use tailrace_flight::FlightService;
use tailrace_model::{ProcessMetrics, Result};
use tailrace_worker::{Worker, WorkerConfig};
use tokio::sync::watch;

use crate::args::WorkArgs;
use crate::security::build_server_tls;

/// `flight` is the Flight service and its URL, which only a cluster's worker has.
pub fn build_worker(
    name: String,
    mut connections: Connections,
    args: &WorkArgs,
    flight: Option<(FlightService, String)>,
    activity: watch::Sender<ProcessMetrics>,
) -> Result<Worker> {
    let identity = args.gpfdist_cert.as_deref().zip(args.gpfdist_key.as_deref());
    let tls = identity.map(|identity| build_server_tls(identity, args.gpfdist_client_ca.as_deref())).transpose()?;
    let gpfdist = tailrace_gpfdist::GpfdistServer::start(tailrace_gpfdist::GpfdistConfig {
        listen: args.gpfdist_listen,
        advertise: args.gpfdist_advertise.clone(),
        tls: tls.map(Arc::new),
        allow_remote_plaintext: args.gpfdist_no_tls,
    })?;
    let mut registry: Vec<(&[_], Arc<dyn Connector>)> = vec![
        (&tailrace_postgres::SCHEMES, Arc::new(tailrace_postgres::PostgresConnector::new(gpfdist))),
        (&tailrace_mysql::SCHEMES, Arc::new(tailrace_mysql::MysqlConnector::default())),
        (&[tailrace_config::address::JDBC_SCHEME], Arc::new(tailrace_jdbc::JdbcConnector)),
        (&[tailrace_kafka::SCHEME], Arc::new(tailrace_kafka::KafkaConnector)),
        (&tailrace_files::SCHEMES, Arc::new(tailrace_files::FilesConnector)),
        (&[tailrace_clickhouse::SCHEME], Arc::new(tailrace_clickhouse::ClickHouseConnector)),
    ];
    let (flight_service, flight_url) = flight.unzip();
    if let Some(flight_service) = flight_service {
        registry.push((&[tailrace_flight::SCHEME], Arc::new(flight_service)));
        connections.add_flight_connection();
    }
    let by_scheme = registry.iter().flat_map(|(names, connector)| names.iter().map(|name| (*name, connector.clone())));
    let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
    let slots = args.slots.map_or(cores.max(8), u32::from);
    let flight_url = flight_url.unwrap_or_default();
    Ok(Worker::new(WorkerConfig { name, slots, flight_url, connections, connectors: by_scheme.collect() }, activity))
}
