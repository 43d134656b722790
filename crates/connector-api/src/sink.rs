//! The interface that a target system implements.

use std::sync::Arc;

use async_trait::async_trait;
use tailrace_ledger::TargetState;
use tailrace_model::plan::{Attempt, Load, LoadOutcome, Plan, Position, RetryOptions, SourcePlan, SplitCommit};
use tailrace_model::{Column, Error, Result, TableName, TableSpec, TargetPlan, TargetTable};

use crate::{Changes, ChecksumReader, LogChanges, RowBatchStream, Session, StreamCommit, StreamSink, TaskMeter};

pub struct RowStream {
    pub batches: RowBatchStream,
    pub meter: Arc<TaskMeter>,
}

/// The rows that one table receives in a publish.
pub enum PublishInput<'a> {
    /// The splits that [`Sink::write_split`] has staged.
    Staged,
    Stream(RowStream),
    /// The table's part of a topic's batch.
    Changes(Changes),
    /// The table's part of a log's batch.
    Log(LogChanges<'a>),
}

pub struct PublishRequest<'a> {
    pub plan: &'a Plan,
    pub input: PublishInput<'a>,
}

/// What a publish has done to one table.
#[derive(Clone, Default)]
pub struct PublishResult {
    pub outcome: LoadOutcome,
    /// The deleted and overwritten rows, which the target has yet to vacuum.
    pub dead_rows: u64,
    /// Describes one of the rejected rows.
    pub first_reject: Option<String>,
}

/// What every target implements. A worker asks the `as_` methods for its other capabilities before writing anything.
#[async_trait]
pub trait Sink: Session {
    /// Writes nothing.
    async fn plan_write(
        &mut self,
        load: &Load,
        state: &TargetState,
        source: &SourcePlan,
        retry_options: RetryOptions,
    ) -> Result<TargetPlan>;

    /// Stages one split, and returns the [`SplitCommit`] of the attempt that committed.
    async fn write_split(
        &mut self,
        plan: &Plan,
        split: usize,
        rows: RowStream,
        attempt: Attempt,
    ) -> Result<SplitCommit>;

    fn as_table_sink(&mut self) -> Result<&mut dyn TableSink> {
        Err(Error::usage("the target stores no tables"))
    }

    fn as_stream_sink(&mut self) -> Result<&mut dyn StreamSink> {
        Err(Error::usage("the target cannot be loaded from a topic"))
    }

    fn as_verifier(&mut self) -> Result<&mut dyn Verifier> {
        Err(Error::usage("the target cannot be read back"))
    }

    fn as_catalog(&mut self) -> Option<&mut dyn Catalog> {
        None
    }
}

/// A target with a ledger. The contract holds whether or not the target has transactions:
///
/// - A plan is made from one ledger entry. Of all the plans made from an entry, at most one publishes; the others fail
///   with [`tailrace_model::ErrorKind::Conflict`].
/// - Of all the attempts at a split, one commits. Readers see none of its rows before the publish.
/// - Any call may be interrupted or repeated.
#[async_trait]
pub trait TableSink: Send {
    /// Binds the run id to its job, creates the ledger if necessary, and removes the staging of dead runs.
    async fn register_run(&mut self, load: &Load) -> Result<()>;

    /// Writes nothing. `server` is [`crate::Source::get_server_id`].
    async fn read_target_state(&mut self, load: &Load, server: &str, attempt: Attempt) -> Result<TargetState>;

    /// For `plan`: runs the checks that a load leaves to the server, and returns the number of rows that `replace` or
    /// `--full-refresh` would delete. Writes nothing.
    async fn preview_load(&mut self, plan: &Plan) -> Result<Option<u64>>;

    /// Creates the staging area of a staged plan.
    async fn prepare(&mut self, plan: &Plan) -> Result<()>;

    async fn find_split_commit(&mut self, plan: &Plan, split: usize) -> Result<Option<SplitCommit>>;

    /// Commits each request's rows together with its position, and returns one result for each.
    ///
    /// A table load has one request. A stream's batch has one for each table, and `stream` is set; a table that fails
    /// is left out with its offsets, while the others commit unless the stream [`StreamCommit::is_atomic`].
    async fn publish(
        &mut self,
        requests: Vec<PublishRequest<'_>>,
        stream: Option<&StreamCommit>,
        attempt: Attempt,
    ) -> Result<Vec<Result<PublishResult>>>;

    /// Prevents every plan for `load`, and this attempt's later plans, from publishing. Removes the load's staging, and
    /// returns its outcome if it has published.
    async fn abort_load(&mut self, load: &Load, attempt: Attempt) -> Result<Option<LoadOutcome>>;

    /// Saves a position without loading; `None` deletes it.
    async fn set_position(&mut self, load: &Load, server: &str, position: Option<Position>) -> Result<()>;
}

/// A target that `verify` can read.
#[async_trait]
pub trait Verifier: Send {
    /// Returns the columns and the published rows that `table` has loaded.
    async fn scan(&mut self, table: &TableSpec) -> Result<(Vec<Column>, RowBatchStream)>;

    /// Compares tables inside the server, instead of reading their rows.
    fn get_checksum_reader(&mut self) -> Option<Box<dyn ChecksumReader + '_>> {
        None
    }
}

/// An SQL warehouse, for `dbt`, `like` and `probe`.
#[async_trait]
pub trait Catalog: Send {
    /// Fails if there is no such table or view.
    async fn describe(&mut self, table: &TableName) -> Result<TargetTable>;

    /// Makes the segments fetch from this process, as a large load would. Returns the reason if they cannot.
    async fn probe(&mut self) -> Result<Option<String>>;
}
