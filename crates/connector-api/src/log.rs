//! The interface of a source whose log of changes can be read: PostgreSQL's WAL or MySQL's binlog.

use std::ops::ControlFlow;

use arrow_array::RecordBatch;
use async_trait::async_trait;
use serde_json::Value;
use tailrace_model::{Column, LogPosition, Result, TableName, TableSpec};

use crate::{BatchHandler, RowImage};

/// A captured table, as a reader needs it.
#[derive(Clone)]
pub struct LogTable {
    pub name: TableName,
    /// The columns of each [`RowImage`]: the key, the other selected columns, and then any that only `filter` uses.
    pub columns: Vec<Column>,
    pub key_column_count: usize,
    pub filter: Option<String>,
    pub propagates_deletes: bool,
    /// From [`LogSource::read_definition`].
    pub definition: Value,
}

/// What a table's capture needs from its source.
#[derive(Default)]
pub struct CaptureRequirements {
    /// The statements that [`LogSource::begin_snapshot`] would run.
    pub setup_sql: Vec<String>,
    /// The statements that an administrator must run first: settings and grants.
    pub missing_sql: Vec<String>,
    /// Whether `missing_sql` has a server setting.
    pub lacks_settings: bool,
    /// Whether the log is kept for the capture, but has been recording none of this table's changes.
    pub is_unpublished: bool,
}

/// The part of its log that a source has now.
pub struct LogStatus {
    /// The lowest offset from which the log can be read, or the reason why it cannot be read at all.
    pub start_offset: Result<i64, String>,
    /// Every transaction that has committed is below this.
    pub end: LogPosition,
    pub lag_bytes: u64,
    pub retained_bytes: u64,
    /// The server's clock, in microseconds since 1970.
    pub time: i64,
}

/// Tables are identified by their index in [`LogSource::open_reader`].
pub enum LogEvent<'a> {
    /// Starts a committed transaction. Transactions come in commit order, and `offset` is where this one commits.
    /// `time` is in microseconds since 1970.
    Begin {
        offset: i64,
        time: i64,
    },
    /// `old` is `None` for an insert, and `new` for a delete. Only the key of `old` is used.
    Row {
        table: usize,
        old: Option<&'a RowImage>,
        new: Option<&'a RowImage>,
    },
    Truncate {
        table: usize,
    },
    /// The table's rows have changed in a way that the log does not describe.
    Invalidate {
        table: usize,
        reason: &'a str,
    },
    /// Every transaction below the position has been delivered. It is also sent when there has been none.
    Commit(LogPosition),
}

pub type LogEventHandler<'h> = dyn FnMut(LogEvent<'_>) -> ControlFlow<()> + Send + 'h;

#[async_trait]
pub trait LogReader: Send {
    /// Waits for events, and passes some to `handler`. Returns at once if that breaks at a [`LogEvent::Commit`].
    /// Cancelling the call loses no event.
    async fn read_events(&mut self, handler: &mut LogEventHandler<'_>) -> Result<()>;

    /// Lets the source discard its log below `offset`.
    async fn acknowledge(&mut self, _offset: i64) -> Result<()> {
        Ok(())
    }

    /// Returns once the source has received the last acknowledgement.
    async fn close(self: Box<Self>) {}
}

/// `capture` is the name of the job's capture.
#[async_trait]
pub trait LogSource: Send + Sync {
    /// Distinguishes the databases of one server, and does not change on failover.
    fn get_database_name(&self) -> String;

    /// Whether the source keeps its log until it is acknowledged, so that two jobs cannot share a capture.
    fn has_slots(&self) -> bool;

    fn format_offset(&self, offset: i64) -> String;

    /// Writes nothing. Fails, with the remedy, if the table cannot be captured.
    async fn inspect_table(&mut self, capture: &str, table: &TableSpec) -> Result<CaptureRequirements>;

    /// Returns what determines how the table's changes are decoded, and the columns that `where` may use.
    async fn read_definition(&mut self, capture: &str, table: &TableSpec) -> Result<(Value, Vec<Column>)>;

    /// Returns why the table needs a snapshot, if the change from `saved` may have changed rows without logging them.
    /// Otherwise `current` gets what must be remembered about the change.
    async fn compare_definitions(
        &self,
        table: &TableSpec,
        saved: &Value,
        current: &mut Value,
    ) -> Result<Option<String>>;

    /// Returns the indexes of the tables whose definitions have changed without a [`LogEvent::Invalidate`].
    async fn list_redefined_tables(&self, capture: &str, tables: &[LogTable]) -> Result<Vec<usize>>;

    /// Sets the capture up, and takes the snapshot that the next [`crate::Source::plan_read`] uses.
    async fn begin_snapshot(&mut self, capture: &str, table: &TableSpec) -> Result<LogPosition>;

    /// [`LogStatus::lag_bytes`] is measured from `position`.
    async fn read_status(&self, capture: &str, position: LogPosition) -> Result<LogStatus>;

    /// Returns the offset up to which the log of the past `epoch` is also that of the current one, if any of it is.
    async fn find_epoch_end(&self, epoch: i32) -> Result<Option<i64>>;

    /// Terminates any reader of the capture whose attempt epoch is at most `attempt_epoch`.
    async fn open_reader(
        &self,
        capture: &str,
        tables: &[LogTable],
        start: LogPosition,
        attempt_epoch: u64,
    ) -> Result<Box<dyn LogReader>>;

    /// Returns the indexes of the `rows` that meet the table's filter. `rows` has the columns that the filter uses.
    async fn filter_rows(&self, table: &LogTable, rows: &RecordBatch) -> Result<Vec<usize>>;

    /// Like [`crate::RowLookup::look_up_rows`], in the source's table as it is now.
    async fn look_up_rows(
        &self,
        table: &LogTable,
        keys: &RecordBatch,
        columns: &[Column],
        handler: &mut BatchHandler<'_>,
    ) -> Result<()>;

    /// Removes from the capture every table that is not among `tables`.
    async fn retain_tables(&self, _capture: &str, _tables: &[&TableName]) -> Result<()> {
        Ok(())
    }

    /// Removes all that [`Self::begin_snapshot`] has created.
    async fn drop_capture(&mut self, _capture: &str) -> Result<()> {
        Ok(())
    }
}
