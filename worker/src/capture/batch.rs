//! One batch of a log: read whole transactions, write every table, commit once, and acknowledge.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tailrace_connector_api::{
    LogChanges, LogEventHandler, LogReader, LogTable, PublishInput, PublishRequest, PublishResult, StreamCommit,
    TaskMeter, failpoint,
};
use tailrace_ledger::OffsetDelta;
use tailrace_model::{
    Attempt, BatchAssignment, BatchResult, CaptureCheckpoint, CaptureReport, Error, ErrorKind, Load, LogPosition,
    PartitionOffsets, PartitionProgress, Result, RetryOptions, StreamCounters, SubscriptionSet, TableBatchResult,
    TaskOutput,
};
use tailrace_sql_source::capture::get_table_name;

use super::batch_builder::{BatchBuilder, LogBatch, TableProgress};
use super::chunks::{TableChunks, TableDecoder};
use super::find_log_gap;
use crate::load::TaskContext;
use crate::sessions::ExecutorSessions;

/// Another run may load an idle table, after which the source need not keep as much.
const IDLE_OFFSET_TTL: Duration = Duration::from_mins(1);

type TableResults = Vec<Result<TableBatchResult>>;

/// The state that an executor keeps between batches. After any failure it is rebuilt from the ledger.
pub struct LogConsumer {
    name: String,
    subscriptions: Arc<SubscriptionSet>,
    decoders: Vec<TableDecoder>,
    tables: Vec<LogTable>,
    saved_offsets: PartitionOffsets,
    feed: LogFeed,
    batch_started_at: Instant,
    /// The lowest offset that an idle table needs, and when that was read.
    idle_offset: Option<(i64, Instant)>,
}

struct LogFeed {
    reader: Box<dyn LogReader>,
    builder: BatchBuilder,
    /// The error that ended reading ahead.
    read_result: Result<()>,
}

impl LogFeed {
    /// Reads until the batch is complete. Cancelling the call loses nothing.
    async fn fill_batch(&mut self, deadline: Instant, meter: &TaskMeter) -> Result<()> {
        self.read_result.clone()?;
        loop {
            let is_due = Instant::now() >= deadline;
            if self.builder.is_complete(is_due)? {
                return Ok(());
            }
            let handler: &mut LogEventHandler = &mut |event| self.builder.handle_event(event, is_due);
            tokio::select! {
                biased;
                result = self.reader.read_events(handler) => result?,
                () = tokio::time::sleep_until(deadline.into()), if !is_due => {}
            }
            meter.record_rows(std::mem::take(&mut self.builder.read_count), 0);
            // The previous batch is published on this thread, and must not wait for a reader that never blocks.
            tokio::task::yield_now().await;
        }
    }

    async fn read_ahead(&mut self, deadline: Instant, meter: &TaskMeter) -> Infallible {
        self.read_result = self.fill_batch(deadline, meter).await;
        std::future::pending().await
    }
}

impl LogConsumer {
    fn list_positions(&self) -> impl Iterator<Item = LogPosition> {
        self.decoders.iter().map(|decoder| decoder.checkpoint.resolve_position(&self.saved_offsets))
    }

    fn get_deadline(&self) -> Instant {
        let capture = self.subscriptions.plans[0].load.table.capture.as_ref();
        self.batch_started_at + capture.map(|capture| capture.commit_interval).unwrap_or_default()
    }

    /// Returns each table's delta, unless it is already at or past `end`.
    fn list_deltas(&self, end: LogPosition) -> Vec<Option<OffsetDelta>> {
        let tables = self.decoders.iter().zip(self.list_positions()).zip(&self.feed.builder.progress);
        let deltas = tables.map(|((decoder, position), progress)| {
            let key = &decoder.checkpoint.offset_key;
            let has_changes = progress.change_time > decoder.checkpoint.snapshot_time;
            let to = end.to_partition_offset(has_changes.then_some(progress.change_time));
            let from = self.saved_offsets.get(key).copied();
            (position.offset < end.offset).then(|| OffsetDelta {
                key: key.as_str().into(),
                partition: 0,
                from,
                to,
                is_idempotent: false,
            })
        });
        deltas.collect()
    }
}

fn build_replan_error(reason: &str) -> Error {
    Error::new(ErrorKind::Conflict, reason)
}

/// Returns the position from which the log must be read for all of `positions`.
fn find_earliest(positions: impl Iterator<Item = LogPosition>) -> LogPosition {
    let earliest = positions.reduce(|left, right| {
        let restart_offset = left.restart_offset.min(right.restart_offset);
        LogPosition { restart_offset, ..std::cmp::min_by_key(left, right, |position| position.offset) }
    });
    earliest.expect("a subscription set has a table")
}

impl TaskContext<'_> {
    pub async fn consume_log_batch(
        &mut self,
        set: Arc<SubscriptionSet>,
        assignment: &BatchAssignment,
    ) -> Result<TaskOutput> {
        let end_offset = assignment.partitions[0].1;
        let mut consumer =
            match self.sessions.log_consumer.take().filter(|consumer| Arc::ptr_eq(&consumer.subscriptions, &set)) {
                Some(consumer) => consumer,
                None => match self.open_consumer(set, end_offset).await? {
                    Ok(consumer) => consumer,
                    Err(tables) => return Ok(TaskOutput::Consumed(BatchResult { tables, ..BatchResult::default() })),
                },
            };
        let deadline = consumer.get_deadline();
        self.meter.measure_source_time(consumer.feed.fill_batch(deadline, self.meter)).await?;
        let deltas = consumer.list_deltas(consumer.feed.builder.batch.end);
        let batch = consumer.feed.builder.take_batch();
        consumer.batch_started_at = Instant::now();
        if self.task.is_rate_limited {
            self.event_sender.acquire_permits(batch.tables.iter().map(|table| table.change_count as usize).sum()).await;
        }
        let tables = self.apply_batch(&mut consumer, &batch, deltas).await?;
        let is_committed = tables.iter().all(Result::is_ok);
        let unapplied = if is_committed { &consumer.feed.builder.batch } else { &batch };
        let first_commit_time = unapplied.first_commit_time;
        let position = find_earliest(consumer.list_positions());
        if is_committed {
            self.acknowledge_log(&mut consumer, position).await?;
        }
        let log = self.sessions.get_log_source().await?;
        let status = log.read_status(&consumer.name, position).await?;
        let capture = CaptureReport {
            name: consumer.name.clone(),
            follow: end_offset.is_none(),
            position: Some(log.format_offset(position.offset)),
            lag_bytes: status.lag_bytes,
            lag_seconds: first_commit_time.map_or(0, |time| (status.time - time).max(0) / 1000) as f64 / 1000.0,
            retained_bytes: status.retained_bytes,
        };
        let is_done = is_committed && position.offset >= consumer.feed.builder.end_offset;
        match is_committed && !is_done {
            true => self.sessions.log_consumer = Some(consumer),
            false => consumer.feed.reader.close().await,
        }
        let partition_progress = vec![PartitionProgress { partition: 0, offset: position.offset, is_done }];
        Ok(TaskOutput::Consumed(BatchResult {
            tables,
            partition_progress,
            capture: Some(capture),
            ..BatchResult::default()
        }))
    }

    /// The inner error has a result for each table, if the log no longer has the position of some.
    async fn open_consumer(
        &mut self,
        subscriptions: Arc<SubscriptionSet>,
        end_offset: Option<i64>,
    ) -> Result<Result<Box<LogConsumer>, TableResults>> {
        let decoders: Vec<_> = subscriptions.plans.iter().map(TableDecoder::new).collect::<Result<_>>()?;
        let name = decoders[0].checkpoint.capture.clone();
        let loads: Vec<_> = subscriptions.plans.iter().map(|plan| &plan.load).collect();
        let saved_offsets = self.read_capture_offsets(&name, &loads).await?;
        let positions: Vec<_> =
            decoders.iter().map(|decoder| decoder.checkpoint.resolve_position(&saved_offsets)).collect();
        let start = find_earliest(positions.iter().copied());
        let tables: Vec<_> = decoders.iter().map(|decoder| decoder.table.clone()).collect();
        let log = self.sessions.get_log_source().await?;
        let job_tables: Vec<_> =
            loads.iter().copied().chain(subscriptions.idle_loads.iter().map(Arc::as_ref)).collect();
        if log.has_slots() && !subscriptions.has_pending_snapshots {
            let start_offset = log.read_status(&name, start).await?.start_offset.unwrap_or(i64::MAX);
            check_not_shared(&name, &saved_offsets, start_offset, &job_tables)?;
            let names: Vec<_> = job_tables.iter().map(|load| get_table_name(&load.table)).collect::<Result<_>>()?;
            log.retain_tables(&name, &names).await?;
        }
        let reader = log.open_reader(&name, &tables, start, self.task.attempt_epoch).await;
        // Until the reader has the slot, another run can advance it.
        let status = log.read_status(&name, start).await?;
        let mut results = Vec::new();
        for position in &positions {
            let gap = find_log_gap(log, &status, *position).await?;
            results.push(gap.map_or(Ok(TableBatchResult::default()), |reason| Err(build_replan_error(&reason))));
        }
        if results.iter().any(Result::is_err) {
            return Ok(Err(results));
        }
        let progress = decoders.iter().zip(&positions).map(|(TableDecoder { checkpoint, rules, .. }, position)| {
            let saved_time = saved_offsets.get(&checkpoint.offset_key).and_then(|offset| offset.change_time);
            TableProgress {
                start_offset: position.offset,
                change_time: saved_time.unwrap_or(checkpoint.snapshot_time),
                key_column_count: rules.key_column_count,
                applies_deletes: rules.applies_deletes,
                retains_rows: rules.retention.is_some(),
                transaction_number: 0,
            }
        });
        // The run ends with every table at the same position.
        let end_offset =
            positions.iter().map(|position| position.offset).fold(end_offset.unwrap_or(i64::MAX), i64::max);
        let builder = BatchBuilder::new(progress.collect(), start, end_offset);
        let feed = LogFeed { reader: reader?, builder, read_result: Ok(()) };
        let batch_started_at = Instant::now();
        let consumer = LogConsumer {
            name,
            subscriptions,
            decoders,
            tables,
            saved_offsets,
            feed,
            batch_started_at,
            idle_offset: None,
        };
        Ok(Ok(Box::new(consumer)))
    }

    /// If any table's result is an error, a target with transactions has committed nothing.
    async fn apply_batch(
        &mut self,
        consumer: &mut LogConsumer,
        batch: &LogBatch,
        deltas: Vec<Option<OffsetDelta>>,
    ) -> Result<TableResults> {
        let check_validity = |invalidation: &Option<String>| match invalidation {
            Some(reason) => Err(Error::new(ErrorKind::IncompleteRead, reason)),
            None => Ok(TableBatchResult::default()),
        };
        let mut results: TableResults = batch.tables.iter().map(|table| check_validity(&table.invalidation)).collect();
        let log = self.sessions.get_log_source().await?;
        for index in log.list_redefined_tables(&consumer.name, &consumer.tables).await? {
            // An invalidation recurs with the new definition, unless the old one caused it.
            results[index] = Err(build_replan_error("the table's definition has changed in the source"));
        }
        if results.iter().all(Result::is_ok) && deltas.iter().any(Option::is_some) {
            let published = self.publish_log_batch(consumer, batch, &deltas).await?;
            let is_rolled_back =
                consumer.decoders[0].plan.target.is_transactional && published.iter().any(Result::is_err);
            for (index, (result, delta)) in published.into_iter().zip(deltas).enumerate() {
                match result {
                    Err(error) => results[index] = Err(error),
                    Ok(_) if is_rolled_back => {}
                    Ok(PublishResult { outcome, dead_rows, .. }) => {
                        let counters = StreamCounters {
                            messages: batch.tables[index].change_count,
                            rows: outcome.commit.rows,
                            deleted: outcome.deleted,
                            dead_rows,
                            load_path: outcome.commit.load_path,
                            ..StreamCounters::default()
                        };
                        results[index] = Ok(TableBatchResult { counters, first_reject: None, notes: outcome.notes });
                        consumer.saved_offsets.extend(delta.map(|delta| (delta.key.to_string(), delta.to)));
                    }
                }
            }
        }
        for (result, decoder) in results.iter_mut().zip(&consumer.decoders) {
            if let Err(error @ Error { kind: ErrorKind::IncompleteRead, .. }) = result {
                let TableDecoder { plan, checkpoint, .. } = decoder;
                // The target also lacks the batch's old rows if another attempt has applied the batch.
                let offsets = self.read_capture_offsets(&consumer.name, &[&plan.load]).await?;
                match offsets.get(&checkpoint.offset_key) == consumer.saved_offsets.get(&checkpoint.offset_key) {
                    true => self.invalidate_table(&plan.load, checkpoint.clone(), error.message.clone()).await?,
                    false => *error = build_replan_error("another run has advanced the table's position"),
                }
            }
        }
        Ok(results)
    }

    /// Reads the next batch meanwhile.
    async fn publish_log_batch(
        &mut self,
        consumer: &mut LogConsumer,
        batch: &LogBatch,
        deltas: &[Option<OffsetDelta>],
    ) -> Result<Vec<Result<PublishResult>>> {
        let attempt = self.build_attempt(RetryOptions::default());
        let deadline = consumer.get_deadline();
        let meter = self.meter;
        let ExecutorSessions { source, sink, .. } = &mut *self.sessions;
        let log = &*source.get().await?.as_log_source()?;
        let spill_file = &batch.spill_file;
        let tables = consumer.decoders.iter().zip(&batch.tables);
        let sources: Vec<_> = tables
            .map(|(decoder, table)| TableChunks { decoder, chunks: &table.chunks, spill_file, log, meter })
            .collect();
        let requests = sources.iter().zip(&batch.tables).zip(deltas).map(|((source, table), delta)| {
            let deltas = Vec::from_iter(delta.clone());
            let changes = LogChanges { source, chunk_count: table.chunks.len(), byte_count: table.byte_count, deltas };
            PublishRequest { plan: &source.decoder.plan, input: PublishInput::Log(changes) }
        });
        let commit = StreamCommit {
            topic: consumer.name.clone(),
            topic_id: consumer.name.clone(),
            rejects: Vec::new(),
            deltas: Vec::new(),
            avoids_ddl: consumer.subscriptions.plans[0].load.follow && !batch.is_full(),
            is_atomic: true,
        };
        tokio::select! {
            biased;
            results = sink.get().await?.as_table_sink()?.publish(requests.collect(), Some(&commit), attempt) => results,
            never = consumer.feed.read_ahead(deadline, meter) => match never {},
        }
    }

    /// Acknowledges up to what every table of the job has committed, including those that are not in the batches.
    async fn acknowledge_log(&mut self, consumer: &mut LogConsumer, position: LogPosition) -> Result<()> {
        if consumer.subscriptions.has_pending_snapshots || !self.sessions.get_log_source().await?.has_slots() {
            return Ok(());
        }
        if consumer.idle_offset.is_none_or(|(_, read_at)| read_at.elapsed() > IDLE_OFFSET_TTL) {
            match self.find_idle_offset(&consumer.name, &consumer.subscriptions.idle_loads).await {
                Ok(offset) => consumer.idle_offset = Some((offset, Instant::now())),
                Err(error) => self
                    .meter
                    .add_notes([format!("the source keeps its log, since a table's position is unknown: {error}")]),
            }
        }
        let Some((idle_offset, _)) = consumer.idle_offset else { return Ok(()) };
        failpoint::reach("capture.before_acknowledge").await?;
        consumer.feed.reader.acknowledge(idle_offset.min(position.restart_offset)).await
    }

    async fn find_idle_offset(&mut self, name: &str, loads: &[Arc<Load>]) -> Result<i64> {
        let mut lowest_offset = i64::MAX;
        for load in loads {
            let (source, sink) = self.sessions.get_source_and_sink().await?;
            // The default attempt is never fenced, as that of a table whose snapshot has failed is.
            let state =
                sink.as_table_sink()?.read_target_state(load, &source.get_server_id(), Attempt::default()).await?;
            let checkpoint = CaptureCheckpoint::from_position(state.position.as_ref())?;
            let Some(checkpoint) = checkpoint.filter(|checkpoint| checkpoint.capture == name) else { continue };
            let position = checkpoint.resolve_position(&self.read_capture_offsets(name, &[load]).await?);
            let status = self.sessions.get_log_source().await?.read_status(name, position).await?;
            let start_offset = status.start_offset.unwrap_or(i64::MAX);
            // A table that the log has lost needs none of it, unless another run may be taking its snapshot.
            if position.restart_offset >= start_offset || checkpoint.invalidation.is_some() {
                lowest_offset = lowest_offset.min(position.restart_offset.max(start_offset));
            }
        }
        Ok(lowest_offset)
    }
}

/// Fails if the slot, which is at `start_offset`, has been loading tables, but none of `loads`.
fn check_not_shared(name: &str, saved_offsets: &PartitionOffsets, start_offset: i64, loads: &[&Load]) -> Result<()> {
    let has_offset = |load: &&Load| {
        let prefix = load.table.get_capture_key();
        saved_offsets.range(prefix.clone()..).next().is_some_and(|(key, _)| key.starts_with(&prefix))
    };
    if saved_offsets.values().all(|offset| offset.next < start_offset) || loads.iter().any(has_offset) {
        return Ok(());
    }
    Err(Error::permanent(format!(
        "the capture {name} belongs to a job with other tables; give this job a `name` or a `slot` of its own or, if that job is gone, run `tailrace state drop-capture` first"
    )))
}
