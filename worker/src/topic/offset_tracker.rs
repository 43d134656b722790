//! Tracks each table's offset in each partition of a batch, which determines the ranges that the batch reads.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use tailrace_connector_api::OffsetsByPartition;
use tailrace_formats::message::MessageDecoder;
use tailrace_ledger::OffsetDelta;
use tailrace_model::{
    Error, Partition, PartitionOffset, PartitionOffsets, PartitionProgress, Replay, Result, TopicMetadata,
};

use super::batch_builder::PartitionScanState;

const RECOVERY_HINT: &str = "go on from the oldest message with --offsets earliest, under a new run id";

pub type OffsetRanges = BTreeMap<Partition, Range<i64>>;

pub struct OffsetTracker {
    /// By table: its offset deltas in the order of `partitions`, or the error that excludes it from the batch.
    pub tables: Vec<Result<Vec<OffsetDelta>>>,
    /// By table: the offsets that it keeps if it is excluded from the batch.
    start_offsets: Vec<Vec<i64>>,
    /// Each partition, with the offset at which the run ends.
    partitions: Vec<(Partition, Option<i64>)>,
}

impl OffsetTracker {
    pub fn new(
        decoders: &[Arc<MessageDecoder>],
        partitions: &[(Partition, Option<i64>)],
        saved: &[PartitionOffsets],
        metadata: &TopicMetadata,
    ) -> Self {
        let build_table_deltas = |decoder: &Arc<MessageDecoder>| {
            let checkpoint = &decoder.checkpoint;
            let key: Arc<str> = checkpoint.checkpoint_id.as_str().into();
            let deltas = partitions.iter().zip(saved).map(|(&(partition, _), saved)| {
                let from = saved.get(&checkpoint.checkpoint_id).copied();
                let to = checkpoint.resolve_offset(from, partition, &metadata.offset_ranges[partition]);
                OffsetDelta { key: key.clone(), partition, from, to, is_idempotent: false }
            });
            let deltas: Vec<_> = deltas.collect();
            let start_offsets = deltas.iter().map(|delta| delta.to.next).collect();
            let validation = deltas.iter().try_for_each(|delta| check_offset_in_range(delta, metadata));
            (validation.map(|()| deltas), start_offsets)
        };
        let (tables, start_offsets) = decoders.iter().map(build_table_deltas).unzip();
        let clamp_end = |partition: Partition, end: i64| end.min(metadata.offset_ranges[partition].end);
        let ends = partitions.iter().map(|&(partition, end)| (partition, end.map(|end| clamp_end(partition, end))));
        Self { tables, start_offsets, partitions: ends.collect() }
    }

    /// Returns the offsets of the non-excluded tables in `partitions[partition_index]`.
    pub fn list_partition_offsets(&self, partition_index: usize) -> impl Iterator<Item = PartitionOffset> {
        self.tables.iter().flatten().map(move |deltas| deltas[partition_index].to)
    }

    pub fn get_partition_index(&self, partition: Partition) -> usize {
        let index = self.partitions.binary_search_by_key(&partition, |(candidate, _)| *candidate);
        index.expect("the partition belongs to the batch")
    }

    /// Calls `to_range` with each partition, the range of its tables' offsets, and the run's end offset.
    pub fn compute_ranges(&self, to_range: impl Fn(Partition, Range<i64>, Option<i64>) -> Range<i64>) -> OffsetRanges {
        let ranges = self.partitions.iter().enumerate().filter_map(|(partition_index, &(partition, end))| {
            let positions = || self.list_partition_offsets(partition_index).map(|offset| offset.next);
            Some((partition, to_range(partition, positions().min()?..positions().max()?, end)))
        });
        ranges.collect()
    }

    pub fn has_lagging_tables(&self) -> bool {
        self.compute_ranges(|_, table_offsets, _| table_offsets).values().any(|range| !range.is_empty())
    }

    /// Returns each pending replay with its table index and partition.
    pub fn list_replays(&self) -> Vec<(usize, Partition, Replay)> {
        let replays = self.tables.iter().enumerate().flat_map(|(table, deltas)| {
            deltas.iter().flatten().filter_map(move |delta| Some((table, delta.partition, delta.to.replay?)))
        });
        replays.collect()
    }

    pub fn set_replay(&mut self, table: usize, partition: Partition, replay: Option<Replay>) {
        let partition_index = self.get_partition_index(partition);
        if let Ok(deltas) = &mut self.tables[table] {
            let offset = &mut deltas[partition_index].to;
            offset.replay = replay;
            offset.high_watermark = offset.high_watermark.max(replay.map_or(0, |replay| replay.next));
        }
    }

    /// Returns, by partition, the offset of the last message that was loaded below the start of its range in `ranges`.
    pub fn list_rewinds(&self, ranges: &OffsetRanges) -> OffsetsByPartition {
        let rewinds = ranges.iter().filter_map(|(partition, range)| {
            let offsets = self.list_partition_offsets(self.get_partition_index(*partition));
            let entries = offsets.filter(|offset| offset.next == range.start).filter_map(|offset| offset.last_message);
            Some((*partition, entries.max()?.offset))
        });
        rewinds.collect()
    }

    /// Advances the tables after the batch has read from the starts of the `initial` ranges to the starts of the
    /// `remaining` ranges. A table whose offset is outside that interval is unchanged.
    pub fn advance_offsets(&mut self, initial: &OffsetRanges, remaining: &OffsetRanges, states: &[PartitionScanState]) {
        for table in &mut self.tables {
            let mut deltas = table.iter_mut().flatten().zip(states);
            let result = deltas.try_for_each(|(OffsetDelta { partition, to, .. }, scan_state)| {
                if scan_state.truncated_offsets.contains(to) {
                    return Err(Error::permanent(format!(
                        "the log of partition {partition} was truncated, as by an unclean leader election, and now has \
                         other messages below offset {}, which the table has reached; {RECOVERY_HINT}",
                        to.next
                    )));
                }
                if (initial[partition].start..remaining[partition].start).contains(&to.next) {
                    to.next = remaining[partition].start;
                    to.high_watermark = to.high_watermark.max(to.next);
                    to.last_message = scan_state.last_message.or(to.last_message);
                }
                Ok(())
            });
            if let Err(error) = result {
                *table = Err(error);
            }
        }
    }

    pub fn list_progress(&self) -> Vec<PartitionProgress> {
        let progress = self.partitions.iter().enumerate().filter_map(|(index, &(partition, end))| {
            let table_offsets = self.tables.iter().zip(&self.start_offsets).map(|(table, start_offsets)| {
                table.as_ref().map_or(start_offsets[index], |deltas| deltas[index].to.next)
            });
            let is_done = end.is_some_and(|end| {
                self.list_partition_offsets(index).all(|offset| offset.next >= end && offset.replay.is_none())
            });
            Some(PartitionProgress { partition, offset: table_offsets.min()?, is_done })
        });
        progress.collect()
    }
}

fn check_offset_in_range(delta: &OffsetDelta, metadata: &TopicMetadata) -> Result<()> {
    let OffsetDelta { partition, to: PartitionOffset { next: next_offset, .. }, .. } = *delta;
    let offset_range = &metadata.offset_ranges[partition];
    if next_offset < offset_range.start {
        return Err(Error::permanent(format!(
            "retention has removed offsets {next_offset} to {} of partition {partition}, which the table has not loaded; {RECOVERY_HINT}",
            offset_range.start - 1
        )));
    }
    if next_offset > offset_range.end {
        return Err(Error::permanent(format!(
            "the table has reached offset {next_offset} of partition {partition}, which now ends at {}, so its log was \
             truncated and has lost messages, or the topic was created again; {RECOVERY_HINT}",
            offset_range.end
        )));
    }
    Ok(())
}
