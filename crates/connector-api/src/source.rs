//! The interface that a source system implements.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::RecordBatch;
use async_trait::async_trait;
use futures::channel::mpsc;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, SinkExt, StreamExt, future};
use serde_json::Value;
use tailrace_ledger::OrphanSource;
use tailrace_model::action::{CatalogRequest, CatalogResponse};
use tailrace_model::{Column, Error, Position, Result, SourcePlan, SourceTable, TableSpec};

use crate::{Change, ChecksumReader, LogSource, Reject, Session, TaskMeter};

/// A batch of rows as canonical text, and the rows that were rejected from it.
pub struct RowBatch {
    pub batch: RecordBatch,
    pub rejects: Vec<Reject>,
    /// One for each row that comes from a stream. Empty for a table's rows.
    pub changes: Vec<Change>,
}

impl RowBatch {
    pub fn new(batch: RecordBatch, rejects: Vec<Reject>) -> Self {
        Self { batch, rejects, changes: Vec::new() }
    }

    /// The rows in `range`, without the rejects.
    pub fn slice(&self, range: std::ops::Range<usize>) -> Self {
        let changes = self.changes.get(range.clone()).unwrap_or_default().to_vec();
        Self { batch: self.batch.slice(range.start, range.len()), rejects: Vec::new(), changes }
    }
}

impl From<RecordBatch> for RowBatch {
    fn from(batch: RecordBatch) -> Self {
        Self::new(batch, Vec::new())
    }
}

pub type RowBatchStream = BoxStream<'static, Result<RowBatch>>;

/// The channel to which the task of [`produce_batches`] sends its rows.
pub struct BatchSender(mpsc::Sender<RowBatch>);

impl BatchSender {
    pub async fn send(&mut self, batch: impl Into<RowBatch>) {
        // The receiver lives as long as the task does.
        let _ = self.0.send(batch.into()).await;
    }
}

/// Streams the batches that `task` sends. The task runs only while the stream is polled; dropping it cancels the task.
pub fn produce_batches<F: Future<Output = Result<()>> + Send + 'static>(
    task: impl FnOnce(BatchSender) -> F,
) -> RowBatchStream {
    let (sender, receiver) = mpsc::channel(0);
    let failure = task(BatchSender(sender)).into_stream().filter_map(|result| future::ready(result.err().map(Err)));
    stream::select(receiver.map(Ok), failure).boxed()
}

/// The target state and retry options that a source needs for planning.
#[derive(Clone, Copy, Default)]
pub struct PlanContext<'a> {
    pub position: Option<&'a Position>,
    /// The existing target's columns, for a source whose values are untyped.
    pub target_columns: &'a [Column],
    /// The names of the columns that this source wrote in its previous load.
    pub loaded_columns: &'a [String],
    /// Whether an inference from a sample has proved wrong.
    pub disables_sampling: bool,
    /// See [`tailrace_ledger::TargetState::always_stages`].
    pub always_stages: bool,
    /// Whether the plan may have [`SourcePlan::is_parallel_read`].
    pub allows_parallel_read: bool,
    /// `--backfill`: read every row, even if the saved position is incompatible with the entry.
    pub is_backfill: bool,
    /// Why every row must be read again, if the target or an earlier attempt has shown that.
    pub reread_reason: Option<&'a str>,
    /// See [`tailrace_ledger::TargetState::newest_rows`].
    pub newest_rows: &'a [BTreeMap<String, String>],
}

#[async_trait]
pub trait Source: Session {
    /// Returns an id of this server and database that does not depend on the connection name.
    fn get_server_id(&self) -> String;

    async fn query_catalog(&mut self, _request: &CatalogRequest) -> Result<CatalogResponse> {
        let hint = "for files, end `from` in an extension or start it with ./";
        Err(Error::usage(format!("this source has no tables to list; {hint}")))
    }

    async fn describe_table(&mut self, table: &TableSpec) -> Result<SourceTable> {
        let SourcePlan { columns, key, expected_rows, .. } = self.plan_read(table, PlanContext::default()).await?;
        Ok(SourceTable { columns, key, row_count: expected_rows, ..SourceTable::default() })
    }

    /// Returns the source key of the item of `orphans` that read the same rows as `table`.
    async fn find_previous_source_key(
        &mut self,
        _table: &TableSpec,
        _orphans: &[OrphanSource],
    ) -> Result<Option<String>> {
        Ok(None)
    }

    /// The `GRANT` statements without which the table cannot be read.
    async fn list_missing_grants(&mut self, _table: &TableSpec) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Estimates how unevenly `key` would distribute the planned rows over `segment_count` segments: the largest
    /// segment's row count divided by the mean.
    async fn estimate_skew(&mut self, _plan: &SourcePlan, _key: &[String], _segment_count: u32) -> Result<Option<f64>> {
        Ok(None)
    }

    /// Divides the rows after the saved position into non-overlapping splits, any of which this connection can read.
    async fn plan_read(&mut self, table: &TableSpec, context: PlanContext<'_>) -> Result<SourcePlan>;

    /// Prepares to read splits that another connection planned, by sharing the snapshot held under any of
    /// `snapshot_ids`. Fails with [`tailrace_model::ErrorKind::SnapshotUnavailable`], without waiting, if it cannot.
    async fn import_snapshot(&mut self, _plan: &SourcePlan, _snapshot_ids: &[String]) -> Result<()> {
        Ok(())
    }

    /// The id under which others can share the snapshot that this connection holds, if it holds one.
    async fn get_snapshot_id(&mut self) -> Option<String> {
        None
    }

    /// The split's rows. The stream ends without an error only if the source confirmed that they are complete.
    async fn read_split(&mut self, plan: &SourcePlan, split: usize, meter: &Arc<TaskMeter>) -> Result<RowBatchStream>;

    /// Releases the snapshot and its locks.
    async fn release_snapshot(&mut self) -> Result<()> {
        Ok(())
    }

    /// Archives the files that were loaded up to a published `checkpoint`. It is idempotent.
    async fn archive_loaded_files(&mut self, _table: &TableSpec, _checkpoint: &Value) -> Result<()> {
        Ok(())
    }

    fn as_log_source(&mut self) -> Result<&mut dyn LogSource> {
        Err(build_no_log_error())
    }

    /// Returns a reader that computes checksums on the server, if the system supports that.
    fn get_checksum_reader(&mut self) -> Option<Box<dyn ChecksumReader + '_>> {
        None
    }
}

pub fn build_no_log_error() -> Error {
    Error::usage("`capture: log` needs a source that is PostgreSQL, MySQL or MariaDB, not read through JDBC")
}
