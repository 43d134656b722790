//! The PostgreSQL and Greenplum source and sink. Greenplum is detected by querying the server.

mod checksums;
mod client;
mod greenplum;
mod key_list;
mod load_method;
mod replication;
mod sink;
mod source;
mod types;

use std::sync::Arc;

use async_trait::async_trait;
use client::{Client, SessionRole};
use greenplum::segments::SegmentLoader;
use tailrace_config::Connection;
use tailrace_connector_api::{Connector, Sink, Source};
use tailrace_model::Result;

/// The URL schemes that this connector opens.
pub const SCHEMES: [&str; 4] = ["postgres", "postgresql", "greenplum", "jdbc:postgresql"];

pub struct PostgresConnector {
    segment_loader: Arc<SegmentLoader>,
}

impl PostgresConnector {
    pub fn new(gpfdist: tailrace_gpfdist::GpfdistServer) -> Self {
        Self { segment_loader: Arc::new(SegmentLoader::new(gpfdist)) }
    }
}

#[async_trait]
impl Connector for PostgresConnector {
    async fn connect_source(&self, connection: &Connection, id: &str) -> Result<Box<dyn Source>> {
        let client = Client::connect(connection, id, SessionRole::Read).await?;
        Ok(Box::new(source::PostgresSource::new(client, self.segment_loader.clone()).await?))
    }

    async fn connect_sink(&self, connection: &Connection, id: &str) -> Result<Box<dyn Sink>> {
        let client = Client::connect(connection, id, SessionRole::Write).await?;
        Ok(Box::new(sink::PostgresSink::new(client, self.segment_loader.clone())?))
    }
}
