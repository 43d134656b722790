//! Source and sink for files in local directories and object stores.

mod sink;
mod source;
mod store;

use async_trait::async_trait;
use store::FileStore;
use tailrace_config::Connection;
use tailrace_connector_api::{Connector, Sink, Source};
use tailrace_journal::JournalSink;
use tailrace_model::Result;

/// The URL schemes that this connector opens.
pub const SCHEMES: [&str; 5] = ["file", "s3", "s3a", "gs", "az"];

pub struct FilesConnector;

#[async_trait]
impl Connector for FilesConnector {
    async fn connect_source(&self, connection: &Connection, _id: &str) -> Result<Box<dyn Source>> {
        let is_read_only = connection.settings.get_limits().read_only;
        Ok(Box::new(source::FileSource { store: FileStore::open(connection, false)?, is_read_only }))
    }

    async fn connect_sink(&self, connection: &Connection, _id: &str) -> Result<Box<dyn Sink>> {
        Ok(Box::new(JournalSink::new(FileStore::open(connection, true)?)))
    }
}
