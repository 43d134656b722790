//! One batch: read from the tables' saved offsets, write each table, and commit once.

use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use tailrace_connector_api::{
    MessageBuffer, MessageHandler, PublishInput, PublishRequest, PublishResult, StreamCommit, reject_limit_error,
};
use tailrace_formats::message::MessageDecoder;
use tailrace_ledger::OffsetDelta;
use tailrace_model::{
    ArchiveTable, BatchAssignment, BatchResult, Error, ErrorKind, PartitionOffsets, RejectLimit, Replay, Result,
    RetryOptions, SplitCommit, StreamCounters, SubscriptionSet, TableBatchResult, TaskOutput, TopicMetadata, TopicSpec,
};

use super::batch_builder::{BatchBuilder, MAX_BATCH_BYTES, PartitionScanState, RoutingTable};
use super::offset_tracker::OffsetTracker;
use super::time_units::{SAMPLED_MESSAGES, resolve_time_units};
use crate::load::TaskContext;
use crate::topic::changes::{SelectedMessage, TableMessages};

/// A failing commit to the consumer group takes seconds, so after a failure it is skipped for this long.
const GROUP_COMMIT_BACKOFF: Duration = Duration::from_mins(5);

/// The state that an executor keeps between batches.
#[derive(Default)]
pub struct ConsumerState {
    pipeline: Option<Arc<TopicPipeline>>,
    /// Whether the last batch was read for the lagging tables.
    is_catching_up: bool,
    buffer: MessageBuffer,
    /// When committing offsets to the job's consumer group last failed.
    group_commit_failed_at: Option<Instant>,
}

/// A subscription set with its decoders and routing table.
struct TopicPipeline {
    subscriptions: Arc<SubscriptionSet>,
    topic: Arc<TopicSpec>,
    decoders: Vec<Arc<MessageDecoder>>,
    routing_table: RoutingTable,
}

/// A batch that has been read and routed.
struct RoutedBatch {
    messages: Arc<MessageBuffer>,
    /// By table.
    selected: Vec<Arc<[SelectedMessage]>>,
    commit: StreamCommit,
    /// The stored offsets of partition 0, which include the time units.
    saved_units: PartitionOffsets,
    /// Whether the messages come from the rejects table.
    retries_rejects: bool,
}

impl TopicPipeline {
    /// A worker's executors share one pipeline per subscription set, since it is large when there are many tables.
    fn get_or_create_shared(subscriptions: &Arc<SubscriptionSet>) -> Result<Arc<Self>> {
        static IN_USE: Mutex<Vec<Weak<TopicPipeline>>> = Mutex::new(Vec::new());
        let mut in_use = IN_USE.lock().unwrap_or_else(PoisonError::into_inner);
        in_use.retain(|pipeline| pipeline.strong_count() > 0);
        let mut pipelines = in_use.iter().filter_map(Weak::upgrade);
        if let Some(pipeline) = pipelines.find(|pipeline| pipeline.subscriptions == *subscriptions) {
            return Ok(pipeline);
        }
        let decoders = subscriptions.plans.iter().map(|plan| MessageDecoder::new(plan).map(Arc::new));
        let decoders: Vec<_> = decoders.collect::<Result<_>>()?;
        let topic = decoders[0].topic.clone();
        let routing_table = RoutingTable::new(&topic, subscriptions);
        let pipeline = Arc::new(Self { subscriptions: subscriptions.clone(), topic, decoders, routing_table });
        in_use.push(Arc::downgrade(&pipeline));
        Ok(pipeline)
    }

    fn is_following(&self) -> bool {
        self.subscriptions.plans[0].load.follow
    }
}

impl TaskContext<'_> {
    pub async fn consume_batch(&mut self, assignment: &BatchAssignment) -> Result<TaskOutput> {
        if let Some(subscriptions) = &assignment.subscriptions {
            self.sessions.consumer_state.pipeline = Some(TopicPipeline::get_or_create_shared(subscriptions)?);
        }
        let cached = self.sessions.consumer_state.pipeline.clone();
        let pipeline = cached.ok_or_else(|| Error::transient("the executor has not received the subscription set"))?;
        let topic = &pipeline.topic;
        let topic_id = pipeline.decoders[0].checkpoint.topic_id.clone();
        let partitions: Vec<_> = assignment.partitions.iter().map(|(partition, _)| *partition).collect();
        // Saved offsets are read before the topic metadata, so that an offset which a concurrent load has just advanced
        // cannot exceed the topic's end.
        let has_time_columns = pipeline.decoders.iter().any(|item| item.list_columns_without_unit().next().is_some());
        let ledger_partitions = [&partitions[..], if has_time_columns { &[0] } else { &[] }].concat();
        let tables: Vec<_> = pipeline.subscriptions.plans.iter().map(|plan| &plan.load.table).collect();
        let mut saved_offsets =
            self.sessions.get_stream_sink().await?.read_offsets(&topic_id, &tables, &ledger_partitions).await?;
        let saved_units = saved_offsets.split_off(partitions.len()).pop().unwrap_or_default();
        let metadata = self.fetch_topic_metadata(topic).await?;
        if pipeline.decoders.iter().any(|decoder| decoder.checkpoint.topic_id != metadata.id) {
            let tables = vec![Err(Error::new(ErrorKind::Conflict, "the topic has changed")); pipeline.decoders.len()];
            return Ok(TaskOutput::Consumed(BatchResult { tables, ..BatchResult::default() }));
        }
        if partitions.iter().any(|partition| *partition >= metadata.offset_ranges.len()) {
            return Err(Error::transient("a broker does not know all the topic's partitions yet"));
        }

        let mut tracker = OffsetTracker::new(&pipeline.decoders, &assignment.partitions, &saved_offsets, &metadata);
        let max_messages = self.sessions.get_rate_limit().map_or(usize::MAX, |(rate, _)| rate as usize);
        let buffer = std::mem::take(&mut self.sessions.consumer_state.buffer);
        let mut builder = BatchBuilder::new(&pipeline.routing_table, max_messages, buffer);
        let retries_rejects = self.read_batch(&pipeline, &metadata, &mut tracker, &mut builder).await?;
        self.meter.record_rows(builder.scanned_count, 0);
        if self.task.is_rate_limited {
            self.event_sender.acquire_permits(builder.scanned_count).await;
        }
        let metadata = self.fetch_topic_metadata(topic).await?;
        if metadata.id != topic_id {
            return Err(Error::new(ErrorKind::Conflict, "the topic changed while it was being read"));
        }
        check_unreadable(topic, assignment.routing_counters, &builder)?;

        let avoids_ddl = pipeline.is_following() && builder.remaining_bytes() > 0;
        let topic = topic.name.clone();
        let mut commit =
            StreamCommit { topic, topic_id, rejects: Vec::new(), deltas: Vec::new(), avoids_ddl, is_atomic: false };
        builder.drain_unreadable(&tracker, &saved_offsets, &mut commit);
        let BatchBuilder { routing_counters, unrouted, messages, table_messages, .. } = builder;
        let selected = table_messages.into_iter().map(Arc::from).collect();
        let batch = RoutedBatch { messages: Arc::new(messages), selected, commit, saved_units, retries_rejects };
        let tables = self.publish_batch(&pipeline, assignment, &batch, &mut tracker).await?;
        self.sessions.consumer_state.buffer = Arc::into_inner(batch.messages).unwrap_or_default();
        let partition_progress = tracker.list_progress();
        let consumed = BatchResult { tables, partition_progress, routing_counters, unrouted, metadata, capture: None };
        self.commit_group_offsets(&pipeline, &consumed).await;
        Ok(TaskOutput::Consumed(consumed))
    }

    /// Returns a result for each table, and excludes those that fail from `tracker`.
    async fn publish_batch(
        &mut self,
        pipeline: &TopicPipeline,
        assignment: &BatchAssignment,
        batch: &RoutedBatch,
        tracker: &mut OffsetTracker,
    ) -> Result<Vec<Result<TableBatchResult>>> {
        let RoutedBatch { messages, selected, saved_units, .. } = batch;
        let plans = &pipeline.subscriptions.plans;
        let mut results: Vec<_> =
            tracker.tables.iter().map(|table| table.clone().map(|_| TableBatchResult::default())).collect();
        let is_changed = |delta: &&OffsetDelta| delta.from != Some(delta.to);
        if !tracker.tables.iter().flatten().flatten().any(|delta| is_changed(&delta)) {
            return Ok(results);
        }
        let indexes: Vec<_> = (0..results.len()).filter(|index| results[*index].is_ok()).collect();
        // Only a transaction can be rolled back if a sample proves too small.
        let mut sample_size = if plans[0].target.is_transactional { SAMPLED_MESSAGES } else { usize::MAX };
        let published = loop {
            let mut decoders = Vec::new();
            let requests = indexes.iter().map(|&index| {
                let plan = &*plans[index];
                let (decoder, mut deltas) =
                    resolve_time_units(&pipeline.decoders[index], saved_units, messages, &selected[index], sample_size);
                deltas.extend(tracker.tables[index].iter().flatten().filter(is_changed).cloned());
                decoders.push(decoder.clone());
                let source = TableMessages {
                    messages: messages.clone(),
                    selected: selected[index].clone(),
                    decoder,
                    meter: self.meter.clone(),
                    max_rejects: (!batch.retries_rejects).then(|| plan.load.table.get_max_rejects()),
                    prior_counters: assignment.table_counters[index],
                };
                PublishRequest { plan, input: PublishInput::Changes(source.into_changes(deltas)) }
            });
            let requests = requests.collect();
            let attempt = self.build_attempt(RetryOptions::default());
            let published = self.sessions.get_table_sink().await?.publish(requests, Some(&batch.commit), attempt).await;
            let has_guessed_unit = || decoders.iter().any(|decoder| decoder.has_guessed_unit());
            if published.is_ok() || sample_size == usize::MAX || !has_guessed_unit() {
                break published?;
            }
            sample_size = usize::MAX;
        };
        for (index, result) in indexes.into_iter().zip(published) {
            if let Err(error) = &result {
                tracker.tables[index] = Err(error.clone());
            }
            results[index] = result.map(|PublishResult { outcome, dead_rows, first_reject }| {
                let SplitCommit { rows, rejected, load_path } = outcome.commit;
                let messages = selected[index].len() as u64;
                let deleted = outcome.deleted;
                let counters =
                    StreamCounters { messages, rows, rejected, deleted, dead_rows, snapshot_rows: 0, load_path };
                TableBatchResult { counters, first_reject, notes: outcome.notes }
            });
        }
        Ok(results)
    }

    async fn fetch_topic_metadata(&mut self, topic: &TopicSpec) -> Result<TopicMetadata> {
        self.meter.measure_source_time(self.sessions.topics.get().await?.fetch_metadata(&topic.name)).await
    }

    /// With `--follow`, batches for lagging tables alternate with batches for the others. Returns whether the batch
    /// replays rejected messages.
    async fn read_batch(
        &mut self,
        pipeline: &TopicPipeline,
        metadata: &TopicMetadata,
        tracker: &mut OffsetTracker,
        builder: &mut BatchBuilder<'_>,
    ) -> Result<bool> {
        let replays = tracker.list_replays();
        let has_lagging_tables = !replays.is_empty() || tracker.has_lagging_tables();
        let state = &mut self.sessions.consumer_state;
        let catches_up = has_lagging_tables && !(pipeline.is_following() && state.is_catching_up);
        state.is_catching_up = catches_up;
        if let Some(&(.., Replay { archive, .. })) = replays.first().filter(|_| catches_up) {
            self.replay_archive(pipeline, archive, tracker, builder).await?;
            return Ok(archive == ArchiveTable::Rejects);
        }
        let initial_ranges = tracker.compute_ranges(|partition, table_offset_range, end| match end {
            Some(end) => table_offset_range.start..end,
            None if catches_up => table_offset_range,
            None if has_lagging_tables => table_offset_range.end..metadata.offset_ranges[partition].end,
            None => table_offset_range.end..i64::MAX,
        });
        let mut remaining_ranges = initial_ranges.clone();
        let mut scan_states = PartitionScanState::from_ranges(tracker, &initial_ranges);
        let topic = &pipeline.topic;
        let source = self.sessions.topics.get().await?;
        let deadline = Instant::now() + topic.commit_interval;
        let rewinds = tracker.list_rewinds(&initial_ranges);
        let on_message: &mut MessageHandler =
            &mut |message, headers| builder.route_message(message, headers, tracker, &mut scan_states);
        let read = source.read_messages(metadata, &mut remaining_ranges, &rewinds, deadline, on_message);
        self.meter.measure_source_time(read).await?;
        tracker.advance_offsets(&initial_ranges, &remaining_ranges, &scan_states);
        Ok(false)
    }

    async fn replay_archive(
        &mut self,
        pipeline: &TopicPipeline,
        archive: ArchiveTable,
        tracker: &mut OffsetTracker,
        builder: &mut BatchBuilder<'_>,
    ) -> Result<()> {
        let sink = self.sessions.get_stream_sink().await?.as_replay_target()?;
        let replays = tracker.list_replays().into_iter().filter(|(.., replay)| replay.archive == archive);
        for (table, partition, replay) in replays {
            // The result is in memory twice while it is copied into the batch.
            if builder.remaining_bytes() < MAX_BATCH_BYTES / 2 {
                break;
            }
            let plan = &pipeline.subscriptions.plans[table];
            match sink.read_archive(plan, partition, replay, MAX_BATCH_BYTES / 2).await {
                Ok(messages) => {
                    let delta = tracker.tables[table].iter().flatten().find(|delta| delta.partition == partition);
                    let high_watermark = delta.map_or(0, |delta| delta.to.high_watermark);
                    for message in messages.iter() {
                        builder.add_replayed_message(table, message, message.offset < high_watermark);
                    }
                    let remaining = messages.iter().next_back().map(|last| Replay { next: last.offset + 1, ..replay });
                    tracker.set_replay(table, partition, remaining);
                }
                Err(error) if error.kind == ErrorKind::Permanent => tracker.tables[table] = Err(error),
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// The offsets in the target are authoritative, so a failure is reported only as a note.
    async fn commit_group_offsets(&mut self, pipeline: &TopicPipeline, consumed: &BatchResult) {
        let has_all_tables = pipeline.subscriptions.is_whole_job && consumed.tables.iter().all(Result::is_ok);
        let failed_at = self.sessions.consumer_state.group_commit_failed_at;
        let is_paused = failed_at.is_some_and(|failed_at| failed_at.elapsed() < GROUP_COMMIT_BACKOFF);
        let Some(group) = pipeline.topic.group.as_ref().filter(|_| has_all_tables && !is_paused) else { return };
        let offsets = consumed.partition_progress.iter().map(|entry| (entry.partition, entry.offset)).collect();
        let copy = async { self.sessions.topics.get().await?.acknowledge(&pipeline.topic.name, group, &offsets).await };
        if let Err(error) = copy.await {
            self.sessions.consumer_state.group_commit_failed_at = Some(Instant::now());
            self.meter.add_notes([format!("the offsets were not copied to the group {group}: {error}")]);
        }
    }
}

fn check_unreadable(topic: &TopicSpec, mut total: StreamCounters, builder: &BatchBuilder<'_>) -> Result<()> {
    total += builder.routing_counters;
    let reject_limit = topic.max_rejects.unwrap_or(RejectLimit::OnePercentOrHundred);
    let is_exceeded = !reject_limit.permits(total.rejected, total.messages);
    let Some((message, reason)) = builder.unreadable.first().filter(|_| is_exceeded) else { return Ok(()) };
    let example = format!("`route_by` cannot read {}: {reason}", builder.messages.get(*message).format_label());
    let error = reject_limit_error(reject_limit, total.rejected, &example);
    Err(Error::permanent(format!("{error} under `defaults`")))
}
