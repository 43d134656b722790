//! The steps of a run that reads a topic: table setup, followed by a sequence of batches.

mod batch;
mod batch_builder;
mod changes;
mod inspect;
mod offset_tracker;
mod time_units;

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tailrace_connector_api::{MessageHandler, OffsetsByPartition};
use tailrace_formats::message::build_source_plan;
use tailrace_ledger::TargetState;
use tailrace_model::{
    ArchiveTable, Column, Error, Load, LoadMode, MetadataColumn, OffsetSpec, PartitionOffsets, Plan, Position, Result,
    RetryOptions, SeekRequest, StartOffset, TablePattern, TaskOutput, TopicCheckpoint, TopicMetadata, TopicSpec, ids,
};

use crate::load::{MAX_SETUP_ATTEMPTS, TaskContext, build_setup_conflict_error, check_preconditions};
use offset_tracker::OffsetRanges;

pub use batch::ConsumerState;

const TRUNCATION_CHECK_TIMEOUT: Duration = Duration::from_secs(30);

/// A task for one of a topic's tables.
pub struct TopicTask<'a, 'context> {
    context: &'a mut TaskContext<'context>,
    load: &'a Load,
    topic: &'a TopicSpec,
    metadata: TopicMetadata,
}

impl<'a, 'context> TopicTask<'a, 'context> {
    pub async fn new(context: &'a mut TaskContext<'context>, load: &'a Load, topic: &'a TopicSpec) -> Result<Self> {
        let metadata = context.sessions.topics.get().await?.fetch_metadata(&topic.name).await?;
        Ok(Self { context, load, topic, metadata })
    }

    /// Creates or alters the table, and saves its checkpoint, by publishing zero rows.
    pub async fn set_up_table(mut self) -> Result<TaskOutput> {
        self.context.sessions.get_table_sink().await?.register_run(self.load).await?;
        for _ in 0..MAX_SETUP_ATTEMPTS {
            let mut state = self.read_target_state().await?;
            if let Some(outcome) = state.published.take() {
                return Ok(self.context.report_already_loaded(outcome));
            }
            check_preconditions(&state)?;
            let plan = self.plan_load(&state).await?;
            if plan.target.is_initialized {
                return Ok(TaskOutput::Ready(Arc::new(plan), self.metadata));
            }
            self.context.publish_no_rows(&plan).await?;
        }
        Err(build_setup_conflict_error())
    }

    async fn read_saved_offsets(&mut self) -> Result<Vec<PartitionOffsets>> {
        let partitions: Vec<_> = (0..self.metadata.offset_ranges.len()).collect();
        let sink = self.context.sessions.get_stream_sink().await?;
        sink.read_offsets(&self.metadata.id, &[&self.load.table], &partitions).await
    }

    async fn read_target_state(&mut self) -> Result<TargetState> {
        let attempt = self.context.build_attempt(RetryOptions::default());
        let sink = self.context.sessions.get_table_sink().await?;
        let state = sink.read_target_state(self.load, &self.metadata.id, attempt).await?;
        self.context.report_waiting(&state);
        Ok(state)
    }

    /// Plans the load without writing anything. `tailrace plan` also calls it.
    async fn plan_load(&mut self, state: &TargetState) -> Result<Plan> {
        let load = self.load;
        let mut checkpoint = self.build_checkpoint(state, None).await?;
        let was_started = std::mem::replace(&mut checkpoint.is_started, true);
        let merged_by = std::mem::replace(&mut checkpoint.merge_key, load.table.get_merge_key());
        if state.keeps_rows && !was_started {
            // Another loader, or another job entry, may have loaded any of the existing messages.
            checkpoint.adopted_to = self.metadata.offset_ranges.iter().map(|offset_range| offset_range.end).collect();
        } else if state.keeps_rows && load.table.mode == LoadMode::Merge && merged_by != checkpoint.merge_key {
            return Err(Error::permanent(
                "the table's rows were not merged by this `key`, so it may have a key several times; start it over with --full-refresh",
            ));
        }
        self.check_replay_supported(&mut checkpoint, was_started).await?;
        let sink = self.context.sessions.sink.get().await?;
        let like_columns = match &load.table.config.like {
            Some(name) => {
                let unsupported = || Error::usage("`like` needs a target that is Greenplum or PostgreSQL");
                let catalog = sink.as_catalog().ok_or_else(unsupported)?;
                let like_table = catalog.describe(&TablePattern::parse(name)?.to_table_name()).await;
                like_table.map_err(|error| error.with_key_context("like", &load.table.config.like))?.columns
            }
            None => Vec::new(),
        };
        let source = build_source_plan(&load.table, like_columns, &checkpoint)?;
        let plan = self.context.plan_target(load, state, source, RetryOptions::default()).await?;
        if state.keeps_rows && !plan.target.is_initialized {
            self.check_position_columns(&state.columns, (!was_started).then_some(&checkpoint))?;
        }
        Ok(plan)
    }

    /// Fails if `checkpoint` would load messages a second time, into a target that cannot replace their rows.
    async fn check_replay_supported(&mut self, checkpoint: &mut TopicCheckpoint, is_started: bool) -> Result<()> {
        let sink = self.context.sessions.get_stream_sink().await?;
        let Err(error) = sink.as_replay_target().map(drop) else { return Ok(()) };
        let saved = self.read_saved_offsets().await?;
        for (partition, offset_range) in self.metadata.offset_ranges.iter().enumerate() {
            let saved = saved[partition].get(&checkpoint.checkpoint_id).copied();
            // Offsets that are given when a table is adopted state that it has no rows past them.
            let adopted_to = checkpoint.resolve_offset(saved, partition, offset_range).adopted_to;
            if !is_started && let Some(offset) = checkpoint.adopted_to.get_mut(partition) {
                *offset = adopted_to;
            }
            let partition_offset = checkpoint.resolve_offset(saved, partition, offset_range);
            if partition_offset.next < partition_offset.high_watermark || partition_offset.replay.is_some() {
                return Err(error);
            }
        }
        Ok(())
    }

    /// Returns the saved checkpoint or a new one, with a seek request for `offsets`, or else the load's offsets, unless
    /// this run already added it.
    async fn build_checkpoint(&mut self, state: &TargetState, offsets: Option<&OffsetSpec>) -> Result<TopicCheckpoint> {
        let may_skip = offsets.is_some();
        let new_checkpoint = TopicCheckpoint {
            checkpoint_id: ids::generate_random_hex(5),
            topic_id: self.metadata.id.clone(),
            initial_partition_count: self.metadata.offset_ranges.len(),
            ..TopicCheckpoint::default()
        };
        let mut checkpoint = parse_saved_checkpoint(state)?.unwrap_or_else(|| new_checkpoint.clone());
        let load = self.load;
        let offsets = offsets.or(load.offsets.as_ref()).filter(|_| !checkpoint.seek_run_ids.contains(&load.run_id));
        if checkpoint.topic_id != self.metadata.id {
            if matches!(offsets, None | Some(OffsetSpec::Archive(_))) {
                return Err(Error::permanent(format!(
                    "the topic {} was deleted and created again, or is on another cluster, so the saved offsets mean \
                     nothing in it; load it from its start with --offsets earliest, under a new run id",
                    self.topic.name
                )));
            }
            let TopicCheckpoint { is_started, merge_key, .. } = checkpoint;
            checkpoint = TopicCheckpoint { is_started, merge_key, is_topic_recreated: true, ..new_checkpoint };
        }
        if let Some(offsets) = offsets {
            let archive = match offsets {
                OffsetSpec::Archive(ArchiveTable::Raw) if self.load.table.is_raw() => None,
                OffsetSpec::Archive(archive) => Some(*archive),
                _ => None,
            };
            let starts = self.resolve_start_offsets(offsets).await?.into_iter().collect();
            // Before the first seek request, the ledger may not exist.
            let has_ledger = checkpoint.is_started || !checkpoint.seeks.is_empty();
            let saved = if has_ledger { self.read_saved_offsets().await? } else { Vec::new() };
            checkpoint.is_topic_recreated |= self.is_log_truncated(&checkpoint.checkpoint_id, &saved).await?;
            checkpoint.add_seek(&self.load.run_id, SeekRequest { number: 0, starts, may_skip, archive }, &saved);
        }
        Ok(checkpoint)
    }

    /// Whether an offset that was loaded under `checkpoint_id` no longer has the same message.
    async fn is_log_truncated(&mut self, checkpoint_id: &str, saved: &[PartitionOffsets]) -> Result<bool> {
        let mut is_truncated = false;
        let mut ranges = OffsetRanges::new();
        let mut rewinds = OffsetsByPartition::new();
        for (partition, offsets) in saved.iter().enumerate() {
            let Some(offset) = offsets.get(checkpoint_id) else { continue };
            is_truncated = is_truncated || offset.next > self.metadata.offset_ranges[partition].end;
            ranges.insert(partition, offset.next..offset.next);
            rewinds.extend(offset.last_message.map(|entry| (partition, entry.offset)));
        }
        let on_message: &mut MessageHandler = &mut |message, _| {
            let partition_offset = saved[message.partition][checkpoint_id];
            is_truncated |= message.to_log_entry().is_some_and(|entry| partition_offset.detects_log_truncation(entry));
            ControlFlow::Continue(())
        };
        let source = self.context.sessions.topics.get().await?;
        let deadline = Instant::now() + TRUNCATION_CHECK_TIMEOUT;
        source.read_messages(&self.metadata, &mut ranges, &rewinds, deadline, on_message).await?;
        Ok(is_truncated)
    }

    async fn resolve_start_offsets(&mut self, offsets: &OffsetSpec) -> Result<Vec<(usize, StartOffset)>> {
        let Self { context, topic: TopicSpec { name, .. }, metadata, .. } = self;
        let source = context.sessions.topics.get().await?;
        let ends = metadata.offset_ranges.iter().map(|range| range.end).enumerate();
        let start_at = |(partition, offset): (usize, i64)| (partition, StartOffset::At(offset));
        let starts: Vec<_> = match offsets {
            OffsetSpec::Archive(ArchiveTable::Rejects) => Vec::new(),
            OffsetSpec::Earliest | OffsetSpec::Archive(ArchiveTable::Raw) => {
                ends.map(|(partition, _)| (partition, StartOffset::Oldest)).collect()
            }
            OffsetSpec::Latest => ends.map(start_at).collect(),
            OffsetSpec::PerPartition(starts) => starts.clone().into_iter().collect(),
            OffsetSpec::Time(time) => {
                let offsets = source.fetch_offsets_for_time(metadata, *time).await?;
                let clamp = |(partition, end)| (partition, *offsets.get(&partition).unwrap_or(&end).min(&end));
                ends.map(clamp).map(start_at).collect()
            }
            OffsetSpec::Group(group) => {
                let offsets = source.fetch_group_offsets(metadata, group).await?;
                if offsets.is_empty() {
                    return Err(Error::usage(format!("the group {group} has no offsets in {name}; check its name")));
                }
                offsets.into_iter().map(start_at).collect()
            }
        };
        for (partition, start) in &starts {
            let missing_partition_error = || Error::usage(format!("the topic {name} has no partition {partition}"));
            let end = metadata.offset_ranges.get(*partition).ok_or_else(missing_partition_error)?.end;
            if let StartOffset::At(offset) = *start
                && offset > end
            {
                return Err(Error::usage(format!("partition {partition} ends at offset {end}, before {offset}")));
            }
        }
        Ok(starts)
    }

    /// Rows without topic, partition and offset columns cannot be matched to their messages, which must not be re-read.
    fn check_position_columns(&self, columns: &[Column], adoption: Option<&TopicCheckpoint>) -> Result<()> {
        let table = &self.load.table;
        let required = [MetadataColumn::Offset, MetadataColumn::Partition, MetadataColumn::Topic];
        let mut names = required.into_iter().map(|column| table.get_metadata_column_name(column));
        let Some(missing) = names.find(|name| columns.iter().all(|column| column.name != *name)) else { return Ok(()) };
        let Some(checkpoint) = adoption else {
            let problem = format!("the table no longer has its rows' positions in \"{missing}\"");
            return Err(Error::permanent(format!("{problem}; rename the column in the target as in the job")));
        };
        let ranges = self.metadata.offset_ranges.iter().enumerate();
        let mut offsets = ranges.map(|(partition, range)| checkpoint.resolve_offset(None, partition, range));
        match offsets.position(|offset| offset.next < offset.adopted_to).filter(|_| table.mode == LoadMode::Append) {
            None => Ok(()),
            Some(partition) => Err(Error::permanent(format!(
                "the table has rows and no column \"{missing}\", so loading partition {partition} from its start would duplicate \
                 them; give every partition's offset with --offsets, or name the column that has it under `rename`"
            ))),
        }
    }
}

pub fn parse_saved_checkpoint(state: &TargetState) -> Result<Option<TopicCheckpoint>> {
    match &state.position {
        Some(Position::Checkpoint(saved)) => Ok(Some(serde_json::from_value(saved.clone())?)),
        _ => Ok(None),
    }
}
