//! The interfaces for reading a topic, and for loading tables from one.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use tailrace_ledger::OffsetDelta;
use tailrace_model::{
    Error, LoadOutcome, Partition, PartitionOffsets, Plan, Replay, Result, StreamCounters, TableSpec, TopicMetadata,
};

use crate::{HeaderLookup, Message, MessageBuffer, Reject, RowStream, Session};

/// Handles a message, and returns `Break` when it cannot accept more.
pub type MessageHandler<'t> = dyn FnMut(Message<'_>, &HeaderLookup<'_, '_>) -> ControlFlow<()> + Send + 't;

pub type OffsetsByPartition = BTreeMap<Partition, i64>;

#[async_trait]
pub trait TopicSource: Session {
    async fn fetch_metadata(&mut self, topic: &str) -> Result<TopicMetadata>;

    /// In each partition that has one, the offset of the first message at or after `time`, in Unix milliseconds.
    async fn fetch_offsets_for_time(&mut self, metadata: &TopicMetadata, time: i64) -> Result<OffsetsByPartition>;

    async fn fetch_group_offsets(&mut self, metadata: &TopicMetadata, group: &str) -> Result<OffsetsByPartition>;

    /// Tells the source that the target has committed everything below `offsets`.
    async fn acknowledge(&mut self, topic: &str, group: &str, offsets: &OffsetsByPartition) -> Result<()>;

    /// Passes the committed messages of `offset_ranges` to `handler`, in order, until the handler breaks, the ranges
    /// end or `deadline` passes. Advances each range's start past the delivered messages, and past the offsets that
    /// have no message. For a range that ends beyond `metadata`, it waits for new messages.
    ///
    /// Unless this source has itself read a partition up to its range's start, it first delivers the message at the
    /// partition's offset in `last_offsets`, so that the caller can detect log truncation.
    async fn read_messages(
        &mut self,
        metadata: &TopicMetadata,
        offset_ranges: &mut BTreeMap<Partition, Range<i64>>,
        last_offsets: &OffsetsByPartition,
        deadline: Instant,
        handler: &mut MessageHandler<'_>,
    ) -> Result<()>;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RowOperation {
    Insert,
    /// The row has only the key and the metadata columns.
    Delete,
    /// The row has only the metadata columns.
    Tombstone,
}

/// The operation of one decoded row, and the position of its message.
#[derive(Clone, Copy, Debug)]
pub struct Change {
    pub operation: RowOperation,
    pub partition: Partition,
    pub offset: i64,
    /// Whether the table may already have a row, or a reject, for this message.
    pub is_replayed: bool,
    /// The message's index in its batch.
    pub message_index: u32,
}

/// One table's part of a batch.
pub struct Changes {
    pub source: Arc<dyn ChangeSource>,
    pub message_count: usize,
    pub byte_count: usize,
    /// The sorted positions of the messages with [`Change::is_replayed`].
    pub replayed: Vec<(Partition, i64)>,
    pub deltas: Vec<OffsetDelta>,
}

/// The worker's decoder of [`Changes`], which keeps message formats out of sinks.
pub trait ChangeSource: Send + Sync {
    /// Decodes the messages lazily. A sink may call this again after a rollback.
    fn decode(self: Arc<Self>) -> RowStream;

    /// Builds the reject for a row that the target has refused.
    fn build_reject(&self, change: &Change, column: Option<String>, reason: &str) -> Reject;

    /// Fails if `reject_count` rejects in this batch take the table past `max_rejects`.
    fn check_rejects(&self, reject_count: u64, example: Option<&str>) -> Result<()>;
}

/// The part of a stream's batch that belongs to no table.
pub struct StreamCommit {
    pub topic: String,
    pub topic_id: String,
    /// The messages that could not be routed. They have offsets of their own, so that each is stored once.
    pub rejects: Vec<Reject>,
    pub deltas: Vec<OffsetDelta>,
    /// Set by a reader that has caught up, whose DDL would otherwise bloat the catalog indefinitely.
    pub avoids_ddl: bool,
    /// Whether a target with transactions must commit no table if one fails.
    pub is_atomic: bool,
}

/// A [`crate::TableSink`] whose `publish` accepts [`Changes`]. Tables are created by publishing no rows.
///
/// A table's rows and offsets commit together, and only if the offsets and the table are still as the batch found them.
/// Otherwise the error is a [`tailrace_model::ErrorKind::Conflict`].
#[async_trait]
pub trait StreamSink: Send {
    /// The stored offsets of `tables`, for each of `partitions`.
    async fn read_offsets(
        &mut self,
        topic_id: &str,
        tables: &[&TableSpec],
        partitions: &[Partition],
    ) -> Result<Vec<PartitionOffsets>>;

    /// Records that the run has loaded the table. `counters` are the run's totals.
    async fn finish_run(&mut self, plan: &Plan, outcome: LoadOutcome, counters: StreamCounters) -> Result<LoadOutcome>;

    /// Only a target that can delete rows can load a message a second time.
    fn as_replay_target(&mut self) -> Result<&mut dyn ReplayTarget> {
        Err(Error::permanent(
            "this target cannot replace the rows of messages that it may have loaded; start the table over with --full-refresh, or give --offsets past them",
        ))
    }
}

#[async_trait]
pub trait ReplayTarget: Send {
    /// The first archived messages for `plan`'s table, in order: about `byte_count` bytes, and at least one, if any.
    async fn read_archive(
        &mut self,
        plan: &Plan,
        partition: Partition,
        replay: Replay,
        byte_count: usize,
    ) -> Result<MessageBuffer>;
}
