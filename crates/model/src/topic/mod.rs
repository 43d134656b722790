//! Topic consumption: the offsets of a topic's tables, and the batch messages between the scheduler and a reader.

mod offsets;
mod position;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{CaptureReport, DataType, Load, LoadPath, Plan, Result, map_join, quote_literal};

pub use offsets::{ArchiveTable, OffsetSpec, StartOffset};
pub use position::{LogEntry, PartitionOffset, PartitionOffsets, Replay, SeekRequest, TopicCheckpoint};

pub type Partition = usize;

/// The name under which a report counts the messages that have no `route_by` value.
pub const NO_AGGREGATE: &str = "(no aggregate)";

/// A snapshot of a topic's id and partition offsets.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TopicMetadata {
    pub name: String,
    /// Differs once the topic has been deleted and created again.
    pub id: String,
    /// By partition: from the oldest offset up to the first uncommitted offset.
    pub offset_ranges: Vec<std::ops::Range<i64>>,
}

/// The tables that a run's batches are written to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SubscriptionSet {
    /// Changes whenever a table is added or removed.
    pub generation: String,
    pub plans: Vec<Arc<Plan>>,
    /// Every aggregate that the job lists, whether or not this run loads it.
    pub listed_aggregates: Vec<String>,
    /// Whether these are all the job's tables, so that their offsets are the job's.
    pub is_whole_job: bool,
    /// For a capture: the job's tables that have failed, finished or been left out by `--table`. The source must keep its
    /// log for them.
    pub idle_loads: Vec<Arc<Load>>,
    /// For a capture: whether a snapshot is in progress, whose position is not known yet.
    pub has_pending_snapshots: bool,
}

/// The request to load one batch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BatchAssignment {
    /// Omitted if the executor already has it.
    pub subscriptions: Option<Arc<SubscriptionSet>>,
    /// Each partition with the offset at which the run ends, or `None` if the run follows the topic.
    pub partitions: Vec<(Partition, Option<i64>)>,
    /// The run's totals so far, for each table.
    pub table_counters: Vec<StreamCounters>,
    /// The run's totals of routed and unparseable messages.
    pub routing_counters: StreamCounters,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StreamCounters {
    pub messages: u64,
    pub rows: u64,
    pub rejected: u64,
    pub deleted: u64,
    /// The dead rows that merges and replays have left for the target to vacuum.
    pub dead_rows: u64,
    /// The part of `rows` that snapshots have written, and that the target has therefore analysed.
    pub snapshot_rows: u64,
    pub load_path: LoadPath,
}

impl std::ops::AddAssign for StreamCounters {
    fn add_assign(&mut self, other: Self) {
        self.messages += other.messages;
        self.rows += other.rows;
        self.rejected += other.rejected;
        self.deleted += other.deleted;
        self.dead_rows += other.dead_rows;
        self.snapshot_rows += other.snapshot_rows;
        self.load_path = self.load_path.max(other.load_path);
    }
}

/// The result of a batch for one table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TableBatchResult {
    pub counters: StreamCounters,
    /// Describes one of the rejected messages.
    pub first_reject: Option<String>,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BatchResult {
    /// In the order of [`SubscriptionSet::plans`]. A table with an error was excluded from the commit.
    pub tables: Vec<Result<TableBatchResult>>,
    pub partition_progress: Vec<PartitionProgress>,
    pub routing_counters: StreamCounters,
    pub unrouted: BTreeMap<String, u64>,
    pub metadata: TopicMetadata,
    pub capture: Option<CaptureReport>,
}

/// The offset, in one partition, of the table that is furthest behind.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PartitionProgress {
    pub partition: Partition,
    pub offset: i64,
    /// Whether the run has nothing more to read in the partition.
    pub is_done: bool,
}

pub fn count_unrouted(counts: &mut BTreeMap<String, u64>, aggregate: String, message_count: u64) {
    let has_capacity = counts.len() < crate::limits::MAX_UNROUTED_NAMES || counts.contains_key(&aggregate);
    *counts.entry(if has_capacity { aggregate } else { "(others)".to_owned() }).or_default() += message_count;
}

/// Builds the SQL for the hash that identifies a deleted row. `key` has each column with its value, or a tombstone's
/// key with no column. Part of the ledger format: ledgers store these hashes, and dbt models compute them.
pub fn build_deleted_key_sql(target: &str, key: &[(Option<(&str, &DataType)>, String)]) -> String {
    let key = map_join(key, ", ", |(column, value)| match column {
        // Normalizes the scale, so that 2 and 2.00 are the same key.
        Some((name, data_type)) if data_type.name == "numeric" && !data_type.is_array => {
            format!("{}::text, rtrim(({value} + 0.0)::text, '0')", quote_literal(name))
        }
        Some((name, _)) => format!("{}::text, {value}", quote_literal(name)),
        None => format!("null::text, {value}"),
    });
    format!("md5(row({}::text, {key})::text)", quote_literal(target))
}
