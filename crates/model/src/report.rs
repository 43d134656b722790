//! Run reports, as printed by `--json`.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Consistency, LoadPath};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExecutionState {
    #[default]
    Pending,
    Running,
    Succeeded,
    /// A newer run had already replaced all the rows that this table's load would replace.
    Superseded,
    Failed,
    Cancelled,
}

impl ExecutionState {
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Pending | Self::Running)
    }

    pub fn is_success(self) -> bool {
        matches!(self, Self::Succeeded | Self::Superseded)
    }
}

impl fmt::Display for ExecutionState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Bottleneck {
    Source,
    Worker,
    Target,
}

impl fmt::Display for Bottleneck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A run without its tables.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RunSummary {
    pub run_id: String,
    pub job: Option<String>,
    pub state: ExecutionState,
    /// RFC 3339, in UTC.
    pub started_at: String,
    pub seconds: f64,
    pub rows: u64,
    /// Why the run as a whole failed, or what it is waiting for.
    pub error: Option<String>,
    /// Whether the error was caused by an invalid job or invocation.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub refused: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub topic: Option<TopicReport>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capture: Option<CaptureReport>,
}

/// The state of a capture at its last batch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CaptureReport {
    pub name: String,
    pub follow: bool,
    /// An LSN, or a binlog file and offset. `None` before the first batch.
    pub position: Option<String>,
    pub lag_bytes: u64,
    /// The age of the oldest transaction that has been read and not applied.
    pub lag_seconds: f64,
    /// The size of the log that the source must keep for this capture.
    pub retained_bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TopicReport {
    pub name: String,
    pub follow: bool,
    pub partitions: Vec<PartitionReport>,
    /// By aggregate: the number of messages that only the raw table receives.
    pub unrouted: BTreeMap<String, u64>,
    /// The number of messages that could not be parsed for routing.
    pub rejected: u64,
}

/// The offset and lag, in one partition, of the table that is furthest behind.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PartitionReport {
    pub partition: usize,
    pub offset: i64,
    pub end: i64,
    pub lag: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RunReport {
    #[serde(flatten)]
    pub summary: RunSummary,
    pub tables: Vec<TableReport>,
}

impl RunSummary {
    pub fn is_following(&self) -> bool {
        self.topic.as_ref().is_some_and(|topic| topic.follow) || self.capture.as_ref().is_some_and(|log| log.follow)
    }

    pub fn is_final(&self) -> bool {
        self.state.is_final()
    }
}

impl RunReport {
    pub fn apply_update(&mut self, update: RunUpdate) {
        self.summary = update.summary;
        self.tables.resize_with(update.table_count, TableReport::default);
        update.tables.into_iter().for_each(|(index, table)| self.tables[index] = table);
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TableReport {
    pub from: String,
    pub into: String,
    pub state: ExecutionState,
    /// Rows written to the target; while the load runs, rows read so far.
    pub rows: u64,
    pub rejected: u64,
    pub deleted: u64,
    pub expected_rows: Option<u64>,
    pub splits: usize,
    pub splits_done: usize,
    pub retries: u32,
    pub load_path: Option<LoadPath>,
    pub consistency: Option<Consistency>,
    pub bottleneck: Option<Bottleneck>,
    /// The names of the workers that transferred the table's rows.
    pub workers: Vec<String>,
    pub seconds: f64,
    pub notes: Vec<String>,
    /// Why the load is about to be retried, such as the holder of a lock that it is waiting for.
    pub waiting: Option<String>,
    pub error: Option<String>,
    /// The result of `plan`, `verify`, `discover`, `resolve` or `state`.
    #[serde(default, skip_serializing_if = "serde_json::Value::is_null")]
    pub detail: serde_json::Value,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkerReport {
    pub name: String,
    pub id: String,
    pub slots: u32,
    pub busy: u32,
    pub draining: bool,
    /// Descriptions of the tasks in the worker's busy slots.
    pub tasks: Vec<String>,
}

/// A run's summary, and the table reports that have changed since the last update, each with its index.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RunUpdate {
    pub summary: RunSummary,
    pub version: u64,
    pub table_count: usize,
    pub tables: Vec<(usize, TableReport)>,
}

impl From<RunReport> for RunUpdate {
    fn from(RunReport { summary, tables }: RunReport) -> Self {
        Self { summary, version: 0, table_count: tables.len(), tables: tables.into_iter().enumerate().collect() }
    }
}

/// The counters and gauges of a coordinator or worker process.
#[derive(Clone, Debug, Default)]
pub struct ProcessMetrics {
    pub task_metrics: crate::plan::TaskMetrics,
    pub retries: u64,
    pub etcd_writes: u64,
    pub is_leader: bool,
    pub workers: usize,
    pub active_runs: usize,
    pub queued_tables: usize,
    pub busy_slots: usize,
    /// By run id.
    pub topics: Vec<(String, TopicReport)>,
    /// By run id.
    pub captures: Vec<(String, CaptureReport)>,
}

/// The data for the status page.
#[derive(Clone, Debug, Serialize)]
pub struct ClusterOverview {
    /// The newest first.
    pub runs: Vec<RunSummary>,
    /// The requested run, if it exists.
    pub run: Option<RunReport>,
    pub workers: Vec<WorkerReport>,
    /// Samples of the cluster's read rate: Unix time in seconds, and rows per second.
    pub throughput: Vec<(u64, u64)>,
}
