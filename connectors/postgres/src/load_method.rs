//! The ways in which rows reach a table.

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use tailrace_model::{Result, quote_identifiers};

use crate::client::{Client, ServerResult};
use crate::sink::Columns;

/// Whole rows, in the load method's format.
pub type Chunks<'a> = BoxStream<'a, Result<Bytes>>;

/// The number of rows inserted, or the server's error.
pub type InsertResult = ServerResult<u64>;

#[async_trait]
pub trait LoadMethod: Sync {
    /// Runs one statement in the client's transaction.
    async fn insert(&self, client: &Client, table: &str, columns: &Columns, rows: Chunks<'_>) -> Result<InsertResult>;
}

/// `COPY ... FROM STDIN`, which on Greenplum passes through the coordinator.
pub struct CopyMethod;

#[async_trait]
impl LoadMethod for CopyMethod {
    async fn insert(&self, client: &Client, table: &str, columns: &Columns, rows: Chunks<'_>) -> Result<InsertResult> {
        let names = quote_identifiers(columns.iter().map(|(name, _)| name));
        client.copy_in(&format!("COPY {table} ({names}) FROM STDIN"), rows).await
    }
}
