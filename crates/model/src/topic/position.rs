//! A table's position in a topic. These types are part of the ledger format.
//!
//! The table's ledger log has a [`TopicCheckpoint`], which changes only on request. Each partition's ledger log has the
//! table's [`PartitionOffset`], which every batch advances.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{ArchiveTable, Partition, StartOffset};

const MAX_SEEK_RUN_IDS: usize = 8;

/// One partition's offsets, by [`TopicCheckpoint::checkpoint_id`].
pub type PartitionOffsets = BTreeMap<String, PartitionOffset>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TopicCheckpoint {
    /// Random, and regenerated when the table is reloaded from the start, which invalidates its old offsets.
    #[serde(rename = "feed")]
    pub checkpoint_id: String,
    pub topic_id: String,
    /// The topic's partition count when the checkpoint was created. Later partitions are read from their first message.
    #[serde(rename = "partitions")]
    pub initial_partition_count: usize,
    /// Whether a run has initialized the table, as opposed to `state set` alone.
    pub is_started: bool,
    /// By partition: the offsets below which another loader may have written rows.
    pub adopted_to: Vec<i64>,
    /// Whether the table may have rows from a deleted topic of the same name, whose offsets are no longer valid.
    #[serde(rename = "has_outlived_topic")]
    pub is_topic_recreated: bool,
    /// The key that the table's rows were merged by; empty if they were appended.
    #[serde(rename = "merged_by")]
    pub merge_key: Vec<String>,
    /// The last seek, preceded by the earlier ones that some partition may not have applied.
    #[serde(rename = "moves")]
    pub seeks: Vec<SeekRequest>,
    /// The latest runs that requested a seek. They must not repeat it when they resume.
    #[serde(rename = "moved_by")]
    pub seek_run_ids: Vec<String>,
}

/// A request to resume from other offsets. Each partition's next batch applies it, so no batch can race with it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SeekRequest {
    pub number: u32,
    pub starts: BTreeMap<Partition, StartOffset>,
    pub may_skip: bool,
    pub archive: Option<ArchiveTable>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PartitionOffset {
    pub next: i64,
    /// The maximum value that `next` has had. A message below it may already have a row.
    #[serde(rename = "reached")]
    pub high_watermark: i64,
    /// A message below this may have a row that another loader wrote.
    pub adopted_to: i64,
    /// The number of the last seek that was applied.
    #[serde(rename = "moves")]
    pub last_seek_number: u32,
    #[serde(rename = "recall")]
    pub replay: Option<Replay>,
    /// The last message below `next`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_message: Option<LogEntry>,
    /// For a captured table that has changed since its snapshot: when it last did, in microseconds since 1970.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub change_time: Option<i64>,
}

/// Identifies a message. After a log truncation, another message can have its offset, but only in a later epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogEntry {
    pub offset: i64,
    pub leader_epoch: i32,
}

/// The range of offsets that remain to be loaded from an archive table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Replay {
    pub archive: ArchiveTable,
    pub next: i64,
    pub end: i64,
}

impl PartitionOffset {
    /// Whether `message` shows that the log was truncated below `next`, and that its offsets were reused.
    pub fn detects_log_truncation(&self, message: LogEntry) -> bool {
        message.offset < self.next && self.last_message.is_some_and(|last| message.leader_epoch > last.leader_epoch)
    }
}

impl TopicCheckpoint {
    /// Assigns `seek` the next number and appends it. `saved` has the offsets of every partition.
    pub fn add_seek(&mut self, run_id: &str, seek: SeekRequest, saved: &[PartitionOffsets]) {
        let number = self.seeks.last().map_or(1, |last| last.number + 1);
        let saved_offsets = saved.iter().map(|offsets| offsets.get(&self.checkpoint_id));
        let last_applied = saved_offsets.map(|offset| offset.map_or(0, |offset| offset.last_seek_number)).min();
        self.seeks.retain(|earlier| Some(earlier.number) > last_applied);
        self.seeks.push(SeekRequest { number, ..seek });
        self.seek_run_ids.insert(0, run_id.to_owned());
        self.seek_run_ids.truncate(MAX_SEEK_RUN_IDS);
    }

    /// Returns where the table resumes in `partition`, whose current range is `offset_range`, after pending seeks.
    pub fn resolve_offset(
        &self,
        saved: Option<PartitionOffset>,
        partition: Partition,
        offset_range: &Range<i64>,
    ) -> PartitionOffset {
        let oldest = offset_range.start;
        let mut resolved = saved.unwrap_or_else(|| {
            let adopted_to = self.adopted_to.get(partition).copied().unwrap_or(0);
            let next = if partition < self.initial_partition_count { oldest } else { 0 };
            PartitionOffset { next, high_watermark: adopted_to, adopted_to, ..PartitionOffset::default() }
        });
        let last_applied = resolved.last_seek_number;
        for seek in self.seeks.iter().filter(|seek| seek.number > last_applied) {
            resolved.last_seek_number = seek.number;
            resolved.last_message = resolved.last_message.filter(|_| !seek.starts.contains_key(&partition));
            match seek.starts.get(&partition) {
                None => {}
                Some(StartOffset::Oldest) => resolved.next = oldest,
                Some(&StartOffset::At(offset)) if saved.is_none() => {
                    resolved.next = offset;
                    resolved.adopted_to = resolved.adopted_to.min(offset);
                }
                Some(&StartOffset::At(offset)) if seek.may_skip || resolved.next < oldest => resolved.next = offset,
                Some(&StartOffset::At(offset)) => resolved.next = resolved.next.min(offset),
            }
            let get_end_offset = |archive| if archive == ArchiveTable::Raw { oldest } else { resolved.high_watermark };
            let replay = seek.archive.map(|archive| Replay { archive, next: 0, end: get_end_offset(archive) });
            resolved.replay = replay.filter(|replay| replay.end > 0).or(resolved.replay);
        }
        resolved
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_checkpoint_with_seek(offset: i64, may_skip: bool) -> TopicCheckpoint {
        let starts = [(0, StartOffset::At(offset))].into();
        let seeks = vec![SeekRequest { number: 1, starts, may_skip, archive: None }];
        TopicCheckpoint { initial_partition_count: 1, seeks, ..TopicCheckpoint::default() }
    }

    #[test]
    fn seek_applies_once_and_skips_forward_only_if_allowed() {
        let saved = PartitionOffset { next: 50, high_watermark: 50, ..PartitionOffset::default() };
        let offset_range = 10..100;
        let rewound = build_checkpoint_with_seek(20, false).resolve_offset(Some(saved), 0, &offset_range);
        assert_eq!((rewound.next, rewound.high_watermark), (20, 50));
        assert_eq!(
            build_checkpoint_with_seek(20, false)
                .resolve_offset(Some(PartitionOffset { next: 30, ..rewound }), 0, &offset_range)
                .next,
            30
        );
        assert_eq!(build_checkpoint_with_seek(70, false).resolve_offset(Some(saved), 0, &offset_range).next, 50);
        assert_eq!(build_checkpoint_with_seek(70, true).resolve_offset(Some(saved), 0, &offset_range).next, 70);
        assert_eq!(build_checkpoint_with_seek(70, false).resolve_offset(None, 0, &offset_range).next, 70);
    }

    #[test]
    fn only_new_partitions_start_at_offset_zero() {
        let checkpoint = TopicCheckpoint { initial_partition_count: 1, ..TopicCheckpoint::default() };
        assert_eq!([0, 1].map(|partition| checkpoint.resolve_offset(None, partition, &(10..100)).next), [10, 0]);
    }
}
