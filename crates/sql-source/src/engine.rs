//! The interface that a connector implements for [`crate::SqlSource`].

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use futures::TryStreamExt;
use tailrace_codec::text;
use tailrace_codec::value::TimestampValue;
use tailrace_connector_api::{LogSource, RowBatchStream, Session, TaskMeter, build_no_log_error};
use tailrace_model::{Collation, Column, Error, ListedTable, Result, TableName};

use crate::{Attribute, Dialect};

/// The catalog metadata of a table or a view.
#[derive(Default)]
pub struct RelationMetadata {
    pub attributes: Vec<Attribute>,
    pub primary_key: Vec<String>,
    /// The maximum number of primary key columns in a split bound, or `None` for no limit.
    pub max_split_key_columns: Option<usize>,
    /// The error that `SELECT *` would raise, if the user may read only the columns in `attributes`.
    pub select_all_error: Option<Error>,
    pub is_view: bool,
    /// See [`crate::version::SourceVersion::definition`].
    pub definition: String,
    /// The row count and byte size, if the server keeps an estimate.
    pub estimated_size: Option<(u64, u64)>,
    pub comment: Option<String>,
    /// Keyed by column name.
    pub column_comments: BTreeMap<String, String>,
}

/// The transactions that may still commit a change.
#[derive(Default)]
pub struct OpenTransactions {
    pub ids: Vec<String>,
    /// Whether `ids` is complete: no transaction can be hidden from the user or running on another server.
    pub is_complete: bool,
}

/// A read-only connection that cannot share a snapshot. Each statement sees all that committed before it began.
#[async_trait]
pub trait SqlEngine: Session {
    fn dialect(&self) -> Arc<dyn Dialect>;

    /// See [`tailrace_connector_api::Source::get_server_id`].
    fn server_id(&self) -> String;

    /// Returns the database or schema that unqualified table names resolve to. It does not change on failover.
    fn database_name(&self) -> String;

    async fn list_tables(&mut self) -> Result<Vec<ListedTable>>;

    async fn read_table_metadata(&mut self, name: &TableName) -> Result<Option<RelationMetadata>>;

    /// Returns the columns of `query` without running it. A time type may have a precision above six digits.
    async fn describe_query(&mut self, query: &str) -> Result<Vec<Attribute>>;

    /// Streams the rows of `sql` as the canonical text of `columns`.
    async fn stream_query(&mut self, sql: &str, columns: &[Column], meter: &Arc<TaskMeter>) -> Result<RowBatchStream>;

    async fn list_open_transactions(&mut self) -> Result<OpenTransactions> {
        Ok(OpenTransactions::default())
    }

    /// Returns the server's current time, or the worker's by default.
    async fn read_current_time(&mut self) -> Result<TimestampValue> {
        Ok(TimestampValue::now())
    }

    /// Returns what listing all open transactions requires, such as a privilege, or `None` if it is unsupported.
    fn get_open_transactions_requirement(&self) -> Option<&'static str> {
        None
    }

    /// Returns once any further change to the table would change [`RelationMetadata::definition`].
    async fn wait_for_stable_definition(&mut self, _metadata: &RelationMetadata) -> Result<()> {
        Ok(())
    }

    /// Returns the collation of a text column, or `None` if only identical strings compare equal.
    async fn read_collation(&mut self, _table: &TableName, _column: &str) -> Result<Option<Collation>> {
        Ok(None)
    }

    async fn list_missing_grants(&mut self, _table: &TableName) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    fn as_log_source(&mut self) -> Result<&mut dyn LogSource> {
        Err(build_no_log_error())
    }

    /// Whether the snapshot of [`LogSource::begin_snapshot`] is still held.
    fn holds_snapshot(&self) -> bool {
        false
    }

    async fn release_snapshot(&mut self) -> Result<()> {
        Ok(())
    }

    /// Collects all rows of `query` in memory, so the result must be small.
    async fn query_rows(&mut self, query: &str, columns: &[Column]) -> Result<Vec<Vec<Option<String>>>> {
        let batches: Vec<_> = self.stream_query(query, columns, &Arc::default()).await?.try_collect().await?;
        Ok(batches.iter().flat_map(|row_batch| text::collect_rows(&row_batch.batch)).collect())
    }
}
