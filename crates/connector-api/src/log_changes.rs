//! One table's part of a log's batch, as a sink receives it.

use arrow_array::RecordBatch;
use async_trait::async_trait;
use tailrace_ledger::OffsetDelta;
use tailrace_model::{Column, Result};

use crate::RowStream;

pub type BatchHandler<'h> = dyn FnMut(RecordBatch) -> Result<()> + Send + 'h;

pub struct LogChanges<'a> {
    pub source: &'a dyn ChunkSource,
    /// A transaction may be larger than memory, so changes are applied in chunks, in order.
    pub chunk_count: usize,
    pub byte_count: usize,
    pub deltas: Vec<OffsetDelta>,
}

#[async_trait]
pub trait ChunkSource: Sync {
    /// `target` must have applied the earlier chunks. A sink may call this again after a rollback.
    async fn read_chunk(&self, index: usize, target: &dyn RowLookup) -> Result<ChangeChunk>;
}

/// The net effect of consecutive changes, to be applied in the order of the fields. Keys have the plan's key columns
/// and then, if the table has a [`tailrace_model::Retention`], the time of the change.
pub struct ChangeChunk {
    /// When all the table's rows were deleted.
    pub truncated_at: Option<String>,
    pub deleted_keys: RecordBatch,
    /// The keys of `rows` that the target may have a row for.
    pub superseded_keys: RecordBatch,
    /// The plan's columns, followed by the retention's.
    pub rows: RowStream,
}

/// Reads the values that a log omits because they have not changed.
#[async_trait]
pub trait RowLookup: Sync {
    /// For each of `keys` that has a current row, passes its index in `keys` and then its `columns` to `handler`.
    async fn look_up_rows(&self, keys: &RecordBatch, columns: &[Column], handler: &mut BatchHandler<'_>) -> Result<()>;
}
