//! Collects a log's transactions into a batch, by table. What exceeds a fixed amount of memory is spilled to disk.

use std::mem::take;
use std::ops::ControlFlow;

use tailrace_connector_api::{Cells, LogEvent, RowImage};
use tailrace_model::{LogPosition, Result};

use super::compaction::Record;
use super::spill::{SpillFile, SpillRange};

/// A batch ends with the transaction that takes it past this size.
const MAX_BATCH_BYTES: usize = 32 << 20;
const MAX_BUFFERED_BYTES: usize = 40 << 20;
/// The memory that compacting a change takes, besides its record.
const COMPACTION_BYTES_PER_CHANGE: usize = 96;

/// What the builder keeps about a table from batch to batch.
pub struct TableProgress {
    /// The table has every transaction that commits below this.
    pub start_offset: i64,
    /// The time of the table's last change. Each transaction gets a later one, even if the source's clock is coarse.
    pub change_time: i64,
    pub key_column_count: usize,
    pub applies_deletes: bool,
    pub retains_rows: bool,
    /// The number of the last transaction that changed the table.
    pub transaction_number: u64,
}

/// Consecutive changes to one table.
#[derive(Default)]
pub struct RawChunk {
    pub truncated_at: Option<i64>,
    /// Encoded [`Record`]s, unless they are `spilled`.
    pub records: Vec<u8>,
    pub spilled: Option<SpillRange>,
    buffered_bytes: usize,
}

#[derive(Default)]
pub struct TableChanges {
    pub chunks: Vec<RawChunk>,
    pub change_count: u64,
    pub byte_count: usize,
    pub invalidation: Option<String>,
}

#[derive(Default)]
pub struct LogBatch {
    pub tables: Vec<TableChanges>,
    pub spill_file: SpillFile,
    /// Where the last whole transaction ends.
    pub end: LogPosition,
    /// When the first transaction that changes one of the tables committed.
    pub first_commit_time: Option<i64>,
    total_bytes: usize,
    buffered_bytes: usize,
}

pub struct BatchBuilder {
    pub progress: Vec<TableProgress>,
    pub batch: LogBatch,
    /// The offset at which the run ends.
    pub end_offset: i64,
    /// The number of changes read since this was last reset.
    pub read_count: usize,
    /// The commit offset and time of the transaction that is being read.
    transaction: Option<(i64, i64)>,
    transaction_number: u64,
    spill_result: Result<()>,
}

impl LogBatch {
    fn new(table_count: usize, end: LogPosition) -> Self {
        Self { tables: (0..table_count).map(|_| TableChanges::default()).collect(), end, ..Self::default() }
    }

    pub fn is_full(&self) -> bool {
        self.total_bytes >= MAX_BATCH_BYTES
    }

    fn spill_largest_chunk(&mut self) -> Result<()> {
        let chunks = self.tables.iter_mut().flat_map(|table| &mut table.chunks);
        let chunk = chunks.max_by_key(|chunk| chunk.buffered_bytes).expect("some chunk has the buffered bytes");
        self.buffered_bytes -= take(&mut chunk.buffered_bytes);
        chunk.spilled = Some(self.spill_file.append(&take(&mut chunk.records))?);
        Ok(())
    }
}

impl BatchBuilder {
    pub fn new(progress: Vec<TableProgress>, start: LogPosition, end_offset: i64) -> Self {
        let batch = LogBatch::new(progress.len(), start);
        Self {
            progress,
            batch,
            end_offset,
            read_count: 0,
            transaction: None,
            transaction_number: 0,
            spill_result: Ok(()),
        }
    }

    /// Whether the batch has only whole transactions, and must end. `is_due` if its commit interval has passed.
    pub fn is_complete(&self, is_due: bool) -> Result<bool> {
        self.spill_result.clone()?;
        Ok(self.transaction.is_none() && (is_due || self.batch.is_full() || self.batch.end.offset >= self.end_offset))
    }

    pub fn take_batch(&mut self) -> LogBatch {
        let next = LogBatch::new(self.progress.len(), self.batch.end);
        std::mem::replace(&mut self.batch, next)
    }

    pub fn handle_event(&mut self, event: LogEvent<'_>, is_due: bool) -> ControlFlow<()> {
        match event {
            LogEvent::Begin { offset, time } => {
                self.transaction = Some((offset, time));
                self.transaction_number += 1;
            }
            LogEvent::Row { table, old, new } => self.add_row(table, old, new),
            LogEvent::Truncate { table } => self.add_truncation(table),
            LogEvent::Invalidate { table, reason } if self.record_change(table).is_some() => {
                self.batch.tables[table].invalidation.get_or_insert_with(|| reason.to_owned());
            }
            LogEvent::Invalidate { .. } => {}
            LogEvent::Commit(position) => {
                self.transaction = None;
                if position.offset >= self.batch.end.offset {
                    self.batch.end = position;
                }
                if self.is_complete(is_due) != Ok(false) {
                    return ControlFlow::Break(());
                }
            }
        }
        ControlFlow::Continue(())
    }

    /// Returns the time of the current transaction, or `None` if the table already has it.
    fn record_change(&mut self, table: usize) -> Option<i64> {
        let progress = &mut self.progress[table];
        let (_, time) = self.transaction.filter(|(offset, _)| *offset >= progress.start_offset)?;
        if std::mem::replace(&mut progress.transaction_number, self.transaction_number) != self.transaction_number {
            progress.change_time = time.max(progress.change_time + 1);
        }
        self.batch.first_commit_time.get_or_insert(time);
        self.batch.tables[table].change_count += 1;
        self.read_count += 1;
        Some(progress.change_time)
    }

    fn add_row(&mut self, table: usize, old: Option<&RowImage>, new: Option<&RowImage>) {
        let Some(time) = self.record_change(table) else { return };
        let changes = &mut self.batch.tables[table];
        if changes.chunks.last().is_none_or(|chunk| chunk.spilled.is_some()) {
            changes.chunks.push(RawChunk::default());
        }
        let chunk = changes.chunks.last_mut().expect("the table has a chunk");
        let old_key = old.map(|old| Cells(old.as_bytes()).get_prefix(self.progress[table].key_column_count));
        let is_partial = new.is_some_and(RowImage::has_unchanged_cells);
        let record_bytes =
            Record { time, old_key, new_row: new.map(RowImage::as_bytes), is_partial }.encode(&mut chunk.records);
        let size = record_bytes + COMPACTION_BYTES_PER_CHANGE;
        changes.byte_count += record_bytes;
        chunk.buffered_bytes += size;
        self.batch.total_bytes += size;
        self.batch.buffered_bytes += size;
        if self.batch.buffered_bytes > MAX_BUFFERED_BYTES
            && let Err(error) = self.batch.spill_largest_chunk()
        {
            self.spill_result = Err(error);
        }
    }

    fn add_truncation(&mut self, table: usize) {
        let Some(time) = self.record_change(table).filter(|_| self.progress[table].applies_deletes) else { return };
        let chunks = &mut self.batch.tables[table].chunks;
        if !self.progress[table].retains_rows {
            self.batch.buffered_bytes -= chunks.drain(..).map(|chunk| chunk.buffered_bytes).sum::<usize>();
        }
        chunks.push(RawChunk { truncated_at: Some(time), ..RawChunk::default() });
    }
}
