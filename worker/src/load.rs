//! The steps of a load, each made of a few calls to the source and the sink.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use tailrace_codec::convert::Converter;
use tailrace_connector_api::{
    PlanContext, PublishInput, PublishRequest, RowBatch, RowBatchStream, RowStream, TaskMeter,
};
use tailrace_ledger::TargetState;
use tailrace_model::{
    Attempt, Consistency, Error, ErrorKind, FLIGHT_CONNECTION, Load, LoadOutcome, LoadPath, Plan, Position, RereadMode,
    Result, RetryOptions, RowOverlap, SourcePlan, SplitCommit, StreamCounters, Task, TaskOutput, TaskPayload, ids,
};

use crate::capture::CaptureTask;
use crate::executor::EventSender;
use crate::sessions::ExecutorSessions;
use crate::topic::TopicTask;
use crate::verify::compare::RepairScope;
use crate::verify::plan_repair;

/// A rate-limited read requests permits for about this many batches per second.
const RATE_LIMITED_BATCHES_PER_SECOND: u64 = 10;

/// A stream's table is published and then verified, and again if its types differ from the requested ones.
pub const MAX_SETUP_ATTEMPTS: usize = 3;

pub struct TaskContext<'a> {
    pub sessions: &'a mut ExecutorSessions,
    pub task: &'a Task,
    pub event_sender: &'a EventSender,
    pub meter: &'a Arc<TaskMeter>,
}

impl TaskContext<'_> {
    pub async fn run_task(&mut self) -> Result<TaskOutput> {
        let task = self.task;
        let sessions = &mut *self.sessions;
        let plan = match &task.payload {
            TaskPayload::Write { plan, .. } => plan.clone().or(sessions.plan.clone()),
            _ => None,
        };
        sessions.holds_snapshot &=
            plan.as_ref().map(|plan| &plan.plan_id) == sessions.plan.as_ref().map(|plan| &plan.plan_id);
        sessions.plan = plan.clone();
        sessions.log_consumer.take_if(|_| !matches!(task.payload, TaskPayload::Consume(_)));
        sessions.prepare_for_task(&task.sessions_to_evict).await;
        match &task.payload {
            TaskPayload::QueryCatalog(catalog_request) => {
                sessions.source.get().await?.query_catalog(catalog_request).await.map(TaskOutput::CatalogResponse)
            }
            TaskPayload::Inspect(load, action) => self.inspect_table(load, action).await,
            TaskPayload::Open(load, retry_options) => self.open_load(load, *retry_options).await,
            TaskPayload::Consume(assignment) => {
                sessions.subscriptions = assignment.subscriptions.clone().or(sessions.subscriptions.take());
                match sessions.subscriptions.clone().filter(|set| set.plans[0].load.table.is_captured()) {
                    Some(subscriptions) => self.consume_log_batch(subscriptions, assignment).await,
                    None => self.consume_batch(assignment).await,
                }
            }
            TaskPayload::Finalize(plan, counters) => {
                let StreamCounters { rows, rejected, deleted, load_path, .. } = *counters;
                let commit = SplitCommit { rows, rejected, load_path: load_path.max(LoadPath::Copy) };
                let consistency = plan.source.consistency;
                let outcome = LoadOutcome { commit, deleted, consistency, ..LoadOutcome::default() };
                sessions.get_stream_sink().await?.finish_run(plan, outcome, *counters).await.map(TaskOutput::Published)
            }
            TaskPayload::Write { split, snapshot_ids, is_retry, retry_options, .. } => {
                let plan = plan.ok_or_else(|| Error::transient("the executor has not received the plan"))?;
                self.write_split(&plan, *split, snapshot_ids, *is_retry, *retry_options).await
            }
            TaskPayload::Publish(plan) => {
                sessions.retain_or_release_snapshot().await;
                self.publish_load(plan, PublishInput::Staged, RetryOptions::default()).await
            }
            TaskPayload::Evict => {
                let (source, sink) = futures::join!(sessions.source.get(), sessions.sink.get());
                // A source that supports only topics has no sessions to terminate.
                let source = source.err().filter(|error| error.kind != ErrorKind::Usage);
                source.map_or(sink.map(|_| TaskOutput::NotPublished), Err)
            }
            TaskPayload::Abort(load) => {
                let attempt = self.build_attempt(RetryOptions::default());
                self.check_writable()?;
                let sink = self.sessions.sink.get().await?;
                let Ok(sink) = sink.as_table_sink() else { return Ok(TaskOutput::NotPublished) };
                let outcome = sink.abort_load(load, attempt).await?;
                Ok(outcome.map_or(TaskOutput::NotPublished, TaskOutput::Published))
            }
        }
    }

    pub fn build_attempt(&self, retry_options: RetryOptions) -> Attempt {
        Attempt { epoch: self.task.attempt_epoch, retry_options }
    }

    pub fn check_writable(&self) -> Result<()> {
        let name = self.task.route.target.as_deref().unwrap_or_default();
        let error = Error::permanent(format!("the connection {name} is `read_only`, so it cannot be a target"));
        if self.task.read_only { Err(error.with_connection(name)) } else { Ok(()) }
    }

    /// Plans the load without writing anything. `tailrace plan` also calls it.
    pub async fn plan_load(
        &mut self,
        load: &Load,
        state: &TargetState,
        retry_options: RetryOptions,
        scope: Option<RepairScope>,
    ) -> Result<Plan> {
        let source = self.plan_source(load, state, retry_options, scope).await?;
        self.plan_target(load, state, source, retry_options).await
    }

    pub async fn plan_source(
        &mut self,
        load: &Load,
        state: &TargetState,
        retry_options: RetryOptions,
        scope: Option<RepairScope>,
    ) -> Result<SourcePlan> {
        let source = self.sessions.source.get().await?;
        let config = &load.table.config;
        // A `before` or `after` hook may move the rows elsewhere and delete them intentionally.
        let was_emptied = state.was_emptied && config.before.is_none() && config.after.is_none();
        let plan_context = PlanContext {
            is_backfill: load.reread == Some(RereadMode::Backfill),
            reread_reason: (was_emptied.then_some("the target has been emptied"))
                .or(retry_options.read_all.then_some("rows were removed from a `key` value that has no changed row")),
            newest_rows: &state.newest_rows,
            position: state.position.as_ref(),
            target_columns: &state.columns,
            loaded_columns: &state.loaded_columns,
            disables_sampling: retry_options.widen_columns,
            always_stages: state.always_stages,
            allows_parallel_read: !self.task.is_rate_limited && load.table.target != FLIGHT_CONNECTION,
        };
        let mut source = match load.is_repair() {
            true => plan_repair(source, &load.table, plan_context, scope).await?,
            false => source.plan_read(&load.table, plan_context).await?,
        };
        if plan_context.is_backfill && config.cursor.is_none() && !load.table.tracks_files() {
            source.overlap = RowOverlap::Complete;
        }
        self.meter.add_notes(source.notes.clone());
        Ok(source)
    }

    pub async fn plan_target(
        &mut self,
        load: &Load,
        state: &TargetState,
        source: SourcePlan,
        retry_options: RetryOptions,
    ) -> Result<Plan> {
        let target = self.sessions.sink.get().await?.plan_write(load, state, &source, retry_options).await?;
        self.meter.add_notes(target.notes.clone());
        Ok(Plan { load: load.clone(), plan_id: ids::generate_random_hex(8), source, target })
    }

    /// Returns `load`, updated with the table's former source key if it has one, and the target's state.
    pub async fn read_target_state(&mut self, load: &Load, retry_options: RetryOptions) -> Result<(Load, TargetState)> {
        let attempt = self.build_attempt(retry_options);
        let mut load = load.clone();
        let (source, sink) = self.sessions.get_source_and_sink().await?;
        let Ok(sink) = sink.as_table_sink() else { return Ok((load, TargetState::default())) };
        let mut state = sink.read_target_state(&load, &source.get_server_id(), attempt).await?;
        if let orphans @ [_, ..] = &state.orphan_sources[..] {
            load.table.previous_source_key = source.find_previous_source_key(&load.table, orphans).await?;
        }
        if load.table.previous_source_key.is_some() {
            state = sink.read_target_state(&load, &source.get_server_id(), attempt).await?;
        }
        self.report_waiting(&state);
        Ok((load, state))
    }

    pub fn report_waiting(&self, state: &TargetState) {
        if let Some(wait_reason) = &state.wait_reason {
            self.meter.add_notes([wait_reason.clone()]);
            self.event_sender.report_progress(|progress| progress.wait_reason = Some(wait_reason.clone()));
        }
    }

    pub fn report_already_loaded(&self, outcome: LoadOutcome) -> TaskOutput {
        self.meter.add_notes(["this run had already loaded the table".to_owned()]);
        TaskOutput::Published(outcome)
    }

    async fn open_load(&mut self, load: &Load, retry_options: RetryOptions) -> Result<TaskOutput> {
        self.check_writable()?;
        if let Some(subscription) = load.table.get_subscription() {
            return TopicTask::new(self, load, &subscription.topic).await?.set_up_table().await;
        }
        if load.table.is_captured() {
            return CaptureTask::new(self, load).await?.open_table(retry_options).await;
        }
        if let Ok(sink) = self.sessions.get_source_and_sink().await?.1.as_table_sink() {
            sink.register_run(load).await?;
        }
        let (ref load, mut state) = self.read_target_state(load, retry_options).await?;
        if let Some(outcome) = state.published.take() {
            if let Some(Position::Checkpoint(checkpoint)) = &state.position {
                self.archive_files(load, checkpoint).await;
            }
            return Ok(self.report_already_loaded(outcome));
        }
        if let Some(run) = state.superseded_by.take() {
            return Ok(TaskOutput::Superseded(run));
        }
        check_preconditions(&state)?;
        let mut scope = None;
        if load.is_repair() {
            let comparison = self.compare_table(load).await?;
            let Some(mismatch) = comparison.describe_mismatch() else { return Ok(self.skip_repair()) };
            self.meter.add_notes([format!("before the repair, {mismatch}")]);
            scope = comparison.scope;
        }
        let plan = self.plan_load(load, &state, retry_options, scope).await?;
        self.start_load(Arc::new(plan), retry_options).await
    }

    /// Prepares a staged plan for its splits, and loads any other plan whole.
    pub async fn start_load(&mut self, plan: Arc<Plan>, retry_options: RetryOptions) -> Result<TaskOutput> {
        if plan.target.is_staged {
            if let Ok(sink) = self.sessions.sink.get().await?.as_table_sink() {
                sink.prepare(&plan).await?;
            }
            self.sessions.holds_snapshot = plan.source.consistency == Consistency::Snapshot;
            self.sessions.plan = Some(plan.clone());
            return Ok(TaskOutput::Staged(plan));
        }
        self.event_sender.update_progress(|progress| progress.expected_rows = Some(plan.source.expected_rows));
        let published = if plan.source.is_parallel_read {
            self.publish_parallel_read(&plan, retry_options)
                .await
                .map(|result| build_publish_output(&plan, result.outcome))
        } else {
            let rows = self.read_split(&plan, 0).await?;
            self.publish_load(&plan, PublishInput::Stream(rows), retry_options).await
        };
        if published.is_err() {
            // Otherwise the source would send the rest of the table before it accepted another query.
            self.sessions.source.close().await;
        }
        published
    }

    async fn write_split(
        &mut self,
        plan: &Plan,
        split: usize,
        snapshot_ids: &[String],
        is_retry: bool,
        retry_options: RetryOptions,
    ) -> Result<TaskOutput> {
        let attempt = self.build_attempt(retry_options);
        let holds_snapshot = self.sessions.holds_snapshot;
        let (source, sink) = self.sessions.get_source_and_sink().await?;
        if is_retry
            && let Ok(sink) = sink.as_table_sink()
            && let Some(commit) = sink.find_split_commit(plan, split).await?
        {
            return Ok(TaskOutput::Written(commit));
        }
        if plan.source.consistency == Consistency::Snapshot && !holds_snapshot {
            source.import_snapshot(&plan.source, snapshot_ids).await?;
            let snapshot = source.get_snapshot_id().await;
            self.event_sender.report_progress(|progress| progress.snapshot = snapshot);
            self.sessions.holds_snapshot = true;
        }
        let rows = self.read_split(plan, split).await?;
        let result = self.sessions.sink.get().await?.write_split(plan, split, rows, attempt).await;
        // Other errors are retried, so the session stays open: its snapshot is worth reading the rest of the split.
        if result.as_ref().is_err_and(|error| error.kind == ErrorKind::Permanent) {
            self.sessions.source.close().await;
        }
        result.map(TaskOutput::Written)
    }

    pub async fn publish_load(
        &mut self,
        plan: &Plan,
        input: PublishInput<'_>,
        retry: RetryOptions,
    ) -> Result<TaskOutput> {
        let attempt = self.build_attempt(retry);
        let sink = self.sessions.get_table_sink().await?;
        let published = sink.publish(vec![PublishRequest { plan, input }], None, attempt).await?.remove(0)?;
        if let Some(checkpoint) = &plan.source.checkpoint {
            self.archive_files(&plan.load, checkpoint).await;
        }
        Ok(build_publish_output(plan, published.outcome))
    }

    /// Creates or alters a stream's table, and saves its checkpoint.
    pub async fn publish_no_rows(&mut self, plan: &Plan) -> Result<()> {
        let no_rows = RowStream { batches: stream::empty().boxed(), meter: self.meter.clone() };
        self.publish_load(plan, PublishInput::Stream(no_rows), RetryOptions::default()).await.map(drop)
    }

    /// The rows are already committed, so a failure is reported only as a note.
    async fn archive_files(&mut self, load: &Load, checkpoint: &serde_json::Value) {
        let archive = async { self.sessions.source.get().await?.archive_loaded_files(&load.table, checkpoint).await };
        if load.table.config.archive.is_some()
            && let Err(error) = archive.await
        {
            self.meter.add_notes([format!("some files were not archived, which the next run tries again: {error}")]);
        }
    }

    async fn read_split(&mut self, plan: &Plan, split: usize) -> Result<RowStream> {
        let source = self.sessions.source.get().await?;
        let batches = self.meter.measure_source_time(source.read_split(&plan.source, split, self.meter)).await?;
        Ok(self.convert_batches(plan, batches))
    }

    /// Converts the source's `batches`, recording metrics and applying the rate limit.
    pub fn convert_batches(&self, plan: &Plan, batches: RowBatchStream) -> RowStream {
        let batches = self.meter.instrument_stream(batches);
        let batches = if self.task.is_rate_limited { self.apply_rate_limit(batches) } else { batches };
        let converter = Converter::new(plan);
        let meter = self.meter.clone();
        let row_batches = batches.map(move |row_batch| {
            let row_batch = row_batch?;
            meter.record_rows(row_batch.batch.num_rows(), 0);
            meter.measure_worker_time(|| converter.convert(row_batch))
        });
        RowStream { batches: row_batches.boxed(), meter: self.meter.clone() }
    }

    fn apply_rate_limit(&self, row_batches: RowBatchStream) -> RowBatchStream {
        let (rate, is_source_limit) = self.sessions.get_rate_limit().unwrap_or((u64::MAX, false));
        let slice_rows = rate.div_ceil(RATE_LIMITED_BATCHES_PER_SECOND) as usize;
        let slices = row_batches.map_ok(move |RowBatch { batch, mut rejects, .. }| {
            let offsets = (0..batch.num_rows().max(1)).step_by(slice_rows);
            stream::iter(offsets.map(move |offset| {
                let slice = batch.slice(offset, slice_rows.min(batch.num_rows() - offset));
                Ok(RowBatch::new(slice, std::mem::take(&mut rejects)))
            }))
        });
        let event_sender = self.event_sender.clone();
        let meter = self.meter.clone();
        let limited = slices.try_flatten().and_then(move |row_batch| {
            let event_sender = event_sender.clone();
            let meter = meter.clone();
            async move {
                let permits = event_sender.acquire_permits(row_batch.batch.num_rows());
                match is_source_limit {
                    true => meter.measure_source_time(permits).await,
                    false => permits.await,
                }
                Ok(row_batch)
            }
        });
        limited.boxed()
    }
}

fn build_publish_output(plan: &Plan, outcome: LoadOutcome) -> TaskOutput {
    if plan.load.table.is_captured() { TaskOutput::SnapshotPublished(outcome) } else { TaskOutput::Published(outcome) }
}

pub fn build_setup_conflict_error() -> Error {
    Error::new(ErrorKind::Conflict, "a concurrent job repeatedly sets the table up with a different definition")
}

pub fn check_preconditions(state: &TargetState) -> Result<()> {
    get_blocking_reason(state).map_or(Ok(()), |reason| Err(Error::permanent(reason)))
}

/// Returns why the load cannot start, or `None` if it can.
pub fn get_blocking_reason(state: &TargetState) -> Option<String> {
    match &state.missing_grants[..] {
        [] => state.blocking_reason.clone(),
        grants => Some(format!("the role lacks privileges; have an administrator run: {}", grants.join(" "))),
    }
}
