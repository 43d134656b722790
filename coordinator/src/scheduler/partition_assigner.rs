//! Assigns a topic's partitions to executors. Each task is one batch, so the executors can change between batches.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use tailrace_model::{BatchAssignment, Partition, PartitionProgress, StreamCounters, SubscriptionSet};

use super::{ExecutionKey, ExecutorKey};

/// A subscription set, and the executions of its tables.
pub struct Subscriptions {
    pub set: Arc<SubscriptionSet>,
    pub tables: Vec<ExecutionKey>,
}

#[derive(Default)]
pub struct PartitionAssigner {
    /// `None` while no table is ready.
    pub subscriptions: Option<Arc<Subscriptions>>,
    /// The number of executors over which the partitions are distributed.
    pub reader_count: usize,
    pub table_counters: HashMap<ExecutionKey, StreamCounters>,
    pub routing_counters: StreamCounters,
    /// By table: a description of one of its rejects.
    pub reject_examples: HashMap<ExecutionKey, String>,
    /// Whether a table has resumed without a snapshot, or a batch has been read.
    pub is_live: bool,
    /// The number of offsets that the topic retains.
    pub topic_size: u64,
    /// By partition: the offset at which the run ends.
    pub end_offsets: Vec<Option<i64>>,
    /// The unassigned partitions that have more messages to read, in FIFO order.
    pub pending_partitions: VecDeque<Partition>,
    /// The batches in progress, by batch id. A batch's id is its first partition.
    active_batches: HashMap<Partition, (Vec<Partition>, Arc<Subscriptions>)>,
    /// By partition: the executor that last read it, and has prefetched its next messages.
    pub last_executors: HashMap<Partition, ExecutorKey>,
}

impl PartitionAssigner {
    /// Requeues the finished partitions, since a newly added table has not read them.
    pub fn set_subscriptions(&mut self, subscriptions: Option<Subscriptions>) {
        self.subscriptions = subscriptions.map(Arc::new);
        let mut is_tracked = vec![false; self.end_offsets.len()];
        let active_partitions = self.active_batches.values().flat_map(|(partitions, _)| partitions);
        active_partitions.chain(&self.pending_partitions).for_each(|partition| is_tracked[*partition] = true);
        self.pending_partitions.extend((0..self.end_offsets.len()).filter(|partition| !is_tracked[*partition]));
    }

    pub fn has_work(&self) -> bool {
        let can_add_reader = self.active_batches.len() < self.reader_count;
        can_add_reader && self.subscriptions.is_some() && !self.pending_partitions.is_empty()
    }

    pub fn is_done(&self) -> bool {
        self.subscriptions.is_some() && self.pending_partitions.is_empty() && self.active_batches.is_empty()
    }

    /// `cached_plan_id` identifies the subscription set that `executor` already has.
    pub fn assign_batch(&mut self, executor: ExecutorKey, cached_plan_id: Option<&String>) -> BatchAssignment {
        let subscriptions = self.subscriptions.clone().expect("has_work implies that there are subscriptions");
        let bucket = self.pending_partitions[0] % self.reader_count;
        let (mut partitions, others): (Vec<_>, Vec<_>) =
            self.pending_partitions.iter().partition(|candidate| *candidate % self.reader_count == bucket);
        self.pending_partitions = others.into();
        partitions.sort_unstable();
        self.last_executors.extend(partitions.iter().map(|partition| (*partition, executor)));
        let get_counters = |table| self.table_counters.get(table).copied().unwrap_or_default();
        let assignment = BatchAssignment {
            subscriptions: (cached_plan_id != Some(&subscriptions.set.generation)).then(|| subscriptions.set.clone()),
            partitions: partitions.iter().map(|partition| (*partition, self.end_offsets[*partition])).collect(),
            table_counters: subscriptions.tables.iter().map(get_counters).collect(),
            routing_counters: self.routing_counters,
        };
        self.active_batches.insert(partitions[0], (partitions, subscriptions));
        assignment
    }

    /// Requeues the unfinished partitions of a batch that has succeeded or failed. Returns the batch's subscriptions.
    pub fn release_batch(&mut self, batch_id: Partition, progress: &[PartitionProgress]) -> Option<Arc<Subscriptions>> {
        let (mut partitions, subscriptions) = self.active_batches.remove(&batch_id)?;
        if self.subscriptions.as_ref().is_some_and(|current| Arc::ptr_eq(current, &subscriptions)) {
            partitions.retain(|partition| !progress.iter().any(|entry| entry.partition == *partition && entry.is_done));
        }
        self.pending_partitions.extend(partitions);
        Some(subscriptions)
    }
}
