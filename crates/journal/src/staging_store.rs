//! The traits that a target implements to be used by a [`crate::JournalSink`].

use arrow_array::RecordBatch;
use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tailrace_connector_api::{BatchHandler, Reject, RowBatchStream};
use tailrace_model::{Column, Error, Plan, Result, SourcePlan, SplitCommit, TableName, TableSpec};

use crate::SplitInput;

/// A store for small text records, keyed by path. A record is visible to all readers once `create_record` returns.
#[async_trait]
pub trait RecordStore: Send + Sync {
    /// Creates the storage for the records if it does not exist.
    async fn initialize_storage(&self) -> Result<()> {
        Ok(())
    }

    /// Stores `text` unless `key` exists. Returns the stored text, which is the earlier record's if `key` existed.
    async fn create_record(&self, key: &str, text: &str) -> Result<String>;

    async fn read_record(&self, key: &str) -> Result<Option<String>>;

    /// Returns the keys under the directory `prefix`, in any order.
    async fn list_record_keys(&self, prefix: &str) -> Result<Vec<String>>;

    async fn delete_records(&self, keys: Vec<String>) -> Result<()>;
}

/// The current state of the target.
#[derive(Default, Serialize, Deserialize)]
pub struct TargetSnapshot {
    /// See [`tailrace_ledger::TargetLedgerState::relation_id`]. `None` if the target does not exist.
    pub relation_id: Option<u32>,
    pub is_empty: bool,
    pub row_count: u64,
    /// Whether the target contains data that Tailrace did not write.
    pub has_unmanaged_files: bool,
    pub columns: Vec<Column>,
    /// The maximum of the `cursor` column passed to [`StagingStore::inspect_target`].
    pub max_cursor_value: Option<String>,
    /// Opaque outside the [`StagingStore`] implementation.
    pub detail: Value,
}

/// A load's requirements for its target.
pub struct LayoutRequest<'a> {
    pub table: &'a TableSpec,
    pub source: &'a SourcePlan,
    /// The source columns with the configured types applied, followed by the audit columns.
    pub columns: Vec<Column>,
    /// Whether the load removes all the table's rows.
    pub truncates: bool,
    /// Whether other sources also load into the table.
    pub is_shared: bool,
}

/// How a store will satisfy a [`LayoutRequest`].
pub struct TargetLayout {
    /// The requested columns, with their types in the target.
    pub columns: Vec<Column>,
    pub ddl: Vec<String>,
    pub notes: Vec<String>,
    /// Opaque outside the [`StagingStore`] implementation.
    pub detail: Value,
}

/// The staging area of one plan.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stage {
    /// An alphanumeric hash of the target's name.
    pub target_id: String,
    /// `SEQUENCE_PLANID`: the sequence number of the ledger entry that the plan is based on, and the plan id.
    pub name: String,
    /// [`TargetLayout::detail`].
    pub layout: Value,
}

/// The committed attempt at a split. Stored in the ledger, so part of the ledger format.
#[derive(Serialize, Deserialize)]
pub struct StagedSplit {
    #[serde(flatten)]
    pub commit: SplitCommit,
    /// The description of one rejected row, for error messages.
    #[serde(rename = "example")]
    pub sample_reject: Option<String>,
    /// Where the store staged the rows.
    #[serde(rename = "parts")]
    pub locations: Value,
}

/// The steps that publish a load, and the resulting row counts.
pub struct CommitPlan {
    /// Input of [`StagingStore::apply_steps`]. Must not refer to anything that a delayed attempt could recreate after
    /// its deletion.
    pub steps: Value,
    /// The value of [`TargetSnapshot::relation_id`] after publishing.
    pub relation_id: u32,
    pub rows_before: u64,
    pub rows_written: u64,
    pub rows_deleted: u64,
}

#[async_trait]
pub trait StagingStore: RecordStore {
    /// Returns the canonical name of `into`, which is the same for every spelling of one target.
    fn resolve_target_name(&self, into: &TableName) -> Result<String>;

    /// Fails if `table` has a mode or key that this store does not support.
    fn validate_table(&self, table: &TableSpec) -> Result<()>;

    async fn inspect_target(&self, table: &TableSpec, cursor: Option<&String>) -> Result<TargetSnapshot>;

    /// Plans the target's columns and DDL. Writes nothing.
    async fn plan_layout(&self, request: LayoutRequest<'_>, snapshot: &TargetSnapshot) -> Result<TargetLayout>;

    /// Called once for each stage.
    async fn prepare_stage(&self, _stage: &Stage) -> Result<()> {
        Ok(())
    }

    /// Writes `input` where no reader or other attempt can see it. Returns [`StagedSplit::locations`].
    async fn write_split(&self, stage: &Stage, split_index: usize, input: &mut SplitInput<'_>) -> Result<Value>;

    async fn save_rejects(&self, stage: &Stage, plan: &Plan, rejects: Vec<Reject>) -> Result<()>;

    /// Prepares `splits` for publishing, and verifies that all their rows are staged. Idempotent. `deleted_keys` is
    /// set for a log's changes, which only a store that supports `merge` receives.
    async fn prepare_commit(
        &self,
        stage: &Stage,
        plan: &Plan,
        splits: &[StagedSplit],
        deleted_keys: Option<&RecordBatch>,
    ) -> Result<CommitPlan>;

    /// See [`tailrace_connector_api::RowLookup`].
    async fn look_up_rows(
        &self,
        _stage: &Stage,
        _plan: &Plan,
        _keys: &RecordBatch,
        _columns: &[Column],
        _handler: &mut BatchHandler<'_>,
    ) -> Result<()> {
        Err(Error::usage("the target cannot be loaded from a log"))
    }

    /// Moves the staged rows into the target. May be interrupted, run concurrently, or continue after
    /// [`Self::discard_stage`], in which case it must change nothing.
    async fn apply_steps(&self, steps: &Value) -> Result<()>;

    /// Returns the names of the non-empty stages of `target`.
    async fn list_stages(&self, target: &str) -> Result<Vec<String>>;

    async fn discard_stage(&self, target: &str, stage: &str) -> Result<()>;

    /// Returns the columns and rows of the target, which must exist.
    async fn scan_target(&self, table: &TableSpec, snapshot: &TargetSnapshot) -> Result<(Vec<Column>, RowBatchStream)>;
}
