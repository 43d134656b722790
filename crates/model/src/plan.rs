//! A load, and the plan that its source and its sink make for it.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{AuditColumn, Column, Consistency, Error, LoadMode, LoadPath, OffsetSpec, RereadMode, Result, TableSpec};

/// One table of one run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Load {
    pub run_id: String,
    pub job_name: Option<String>,
    /// The fingerprint of the request that the run id is bound to.
    pub fingerprint: String,
    pub adopt: bool,
    pub full_refresh: bool,
    pub reread: Option<RereadMode>,
    pub follow: bool,
    pub offsets: Option<OffsetSpec>,
    pub table: TableSpec,
}

impl Load {
    /// Returns an id that is the same for every attempt at this load, in any process.
    pub fn get_id(&self) -> String {
        crate::ids::hash_json(&(&self.run_id, &self.table.into, self.table.get_load_key()))
    }

    /// Adds the entry's `audit_columns`, and returns their values.
    pub fn add_audit_columns(&self, columns: &mut Vec<Column>, now: &str) -> Result<Vec<String>> {
        let mut values = Vec::new();
        for audit in self.table.config.audit_columns.iter().flatten().filter(|audit| **audit != AuditColumn::File) {
            let column = audit.to_column();
            let name = &column.name;
            if columns.iter().any(|other| other.name == *name) {
                let hint = "leave it out of `audit_columns`";
                return Err(Error::permanent(format!("the source has a column \"{name}\" of its own; {hint}")));
            }
            columns.push(column);
            values.push(if *audit == AuditColumn::RunId { &self.run_id } else { now }.to_owned());
        }
        Ok(values)
    }

    /// A captured table is repaired by a new snapshot instead, since its rows must match a position in the log.
    pub fn is_repair(&self) -> bool {
        self.reread == Some(RereadMode::Repair) && !self.table.is_captured()
    }

    /// Whether `--full-refresh` applies. A load that reads only a slice could not reload the whole table.
    pub fn applies_full_refresh(&self) -> bool {
        let config = &self.table.config;
        let reads_all = config.filter.is_none() && config.query.is_none();
        self.full_refresh && self.table.mode != LoadMode::Replace && (self.table.has_position() || reads_all)
    }
}

/// Options that the failures of earlier attempts have enabled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RetryOptions {
    /// The target rejected a value, so bisect the rows to find those that it rejects.
    pub bisect_rejects: bool,
    /// A value did not fit, so widen the columns that are narrower than the source's, and infer nothing from a sample.
    pub widen_columns: bool,
    /// The incremental read or the log does not cover every change, so read the whole source.
    pub read_all: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Attempt {
    /// An attempt may terminate the sessions of an attempt with a lower epoch that block it.
    pub epoch: u64,
    pub retry_options: RetryOptions,
}

/// The position from which an incremental load resumes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Position {
    /// What the source saved with the last load; opaque outside its connector.
    Checkpoint(Value),
    /// An inclusive starting cursor value, from the operator or the target.
    From(String),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SourcePlan {
    pub columns: Vec<Column>,
    /// By column name: the source's type name, for types that are read as another type, such as an enum or a domain.
    pub declared_types: BTreeMap<String, String>,
    /// The columns whose values may be invalid for their types, or exceed their precision.
    pub unvalidated_columns: Vec<String>,
    pub may_contain_nul: bool,
    /// The configured key, or else the primary key.
    pub key: Vec<String>,
    /// Whether the source guarantees one row per key.
    pub key_is_unique: bool,
    /// The source's primary key, if its columns are loaded unchanged.
    pub primary_key: Vec<String>,
    /// By key column: the collation that defines which strings the source treats as equal.
    pub collations: BTreeMap<String, Collation>,
    /// How the rows relate to those that earlier loads wrote.
    pub overlap: RowOverlap,
    /// The columns whose values in the target may differ from what the source now returns for the same rows.
    pub redefined_columns: Vec<String>,
    /// The change in the source's row count since the last load. If the target would grow by more, rows were removed
    /// from a key value that was not read.
    pub row_count_change: Option<i64>,
    /// For a repair that reads only some key ranges: the condition that selects those in the target.
    pub repair_scope: Option<String>,
    /// Opaque outside the source's connector.
    pub splits: Vec<String>,
    /// Whether the splits exist only so that several connections can read them into one transaction.
    pub is_parallel_read: bool,
    pub consistency: Consistency,
    pub expected_rows: u64,
    pub expected_bytes: u64,
    /// The position to save with the rows.
    pub checkpoint: Option<Value>,
    /// Whether the last column is [`CHANGED_COLUMN`]. Rows in which it is false contain only their key.
    pub lists_unchanged_keys: bool,
    pub snapshot_at: String,
    pub notes: Vec<String>,
    /// JSON that is opaque outside the source's connector. A string uses a tenth of the memory of a parsed value.
    pub detail: String,
}

impl SourcePlan {
    /// Whether the plan is that of a stream's batches, as opposed to one that reads rows itself.
    pub fn is_for_batches(&self, table: &TableSpec) -> bool {
        table.get_subscription().is_some() || (table.is_captured() && self.overlap != RowOverlap::Complete)
    }

    /// Whether the target's rows whose keys are not among the plan's rows have been deleted in the source.
    pub fn implies_deletes(&self, table: &TableSpec) -> bool {
        table.propagates_deletes() && !self.is_for_batches(table)
    }

    /// Whether each split must commit separately, so that the load can resume split by split.
    pub fn needs_staging(&self) -> bool {
        self.splits.len() > 1 && !self.is_parallel_read
    }
}

/// Which of a plan's rows the target may have already.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum RowOverlap {
    /// At most those at the saved position.
    #[default]
    Boundary,
    /// Those within `lookback`, most of them unchanged.
    Window,
    /// Any of them, possibly with stale values that must be overwritten.
    Partial,
    /// Like `Partial`, and the plan reads every row of the source.
    Complete,
}

impl RowOverlap {
    pub fn may_be_stale(self) -> bool {
        self >= Self::Partial
    }
}

/// Two strings are equal if they match after each character in `from` is replaced by its counterpart in `to`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Collation {
    pub from: String,
    pub to: String,
    pub ignores_trailing_spaces: bool,
}

/// See [`SourcePlan::lists_unchanged_keys`].
pub const CHANGED_COLUMN: &str = "_tailrace_changed";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TargetColumn {
    #[serde(flatten)]
    pub column: Column,
    /// Whether replanning with [`RetryOptions::widen_columns`] would give the column a wider type.
    pub may_widen: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TargetPlan {
    /// The target column for each source column, in source order.
    pub columns: Vec<TargetColumn>,
    pub rejects_nul: bool,
    /// Whether several readers of a stream can commit concurrently, each to all its tables atomically.
    pub is_transactional: bool,
    /// Whether splits are written one by one and published afterwards.
    pub is_staged: bool,
    /// The load path for a load of the expected size.
    pub load_path: LoadPath,
    /// The statements that create or change the target.
    pub ddl: Vec<String>,
    /// Whether publishing zero rows would change neither the table nor its ledger state.
    pub is_initialized: bool,
    pub distributed_by: Vec<String>,
    /// The number of segments across which the target distributes its rows.
    pub segment_count: u32,
    pub notes: Vec<String>,
    /// JSON that is opaque outside the sink's connector.
    pub detail: String,
}

impl TargetPlan {
    pub fn list_columns(&self) -> Vec<Column> {
        self.columns.iter().map(|target| target.column.clone()).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub load: Load,
    /// Random, so that data written under an earlier plan is never attributed to this one.
    pub plan_id: String,
    pub source: SourcePlan,
    pub target: TargetPlan,
}

/// A record, stored in the target, that a split's rows are durable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SplitCommit {
    pub rows: u64,
    pub rejected: u64,
    pub load_path: LoadPath,
}

/// The result of a published load. Part of the ledger format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LoadOutcome {
    #[serde(flatten)]
    pub commit: SplitCommit,
    pub deleted: u64,
    pub splits: usize,
    pub consistency: Consistency,
    pub notes: Vec<String>,
}

/// The rows and bytes that a task transferred, and the time spent in the source, the worker and the target.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TaskMetrics {
    pub row_count: u64,
    pub byte_count: u64,
    pub source_time: Duration,
    pub worker_time: Duration,
    pub target_time: Duration,
}

impl std::ops::AddAssign for TaskMetrics {
    fn add_assign(&mut self, other: Self) {
        self.row_count += other.row_count;
        self.byte_count += other.byte_count;
        self.source_time += other.source_time;
        self.worker_time += other.worker_time;
        self.target_time += other.target_time;
    }
}
