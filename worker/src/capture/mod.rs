//! The steps of a run with `capture: log`: each table's snapshot and setup, followed by a sequence of batches.

mod batch;
mod batch_builder;
mod chunks;
mod compaction;
mod inspect;
mod spill;

use std::sync::Arc;
use std::time::Duration;

use tailrace_codec::value::TimestampValue;
use tailrace_connector_api::{CaptureRequirements, LogSource, LogStatus};
use tailrace_ledger::TargetState;
use tailrace_model::{
    CaptureCheckpoint, Column, Error, ErrorKind, Load, LogPosition, PartitionOffsets, Plan, Position, Result,
    RetryOptions, RowOverlap, TaskOutput, TopicMetadata, ids,
};
use tailrace_sql_source::capture::is_used_by_filter;

pub use batch::LogConsumer;

use crate::load::{MAX_SETUP_ATTEMPTS, TaskContext, build_setup_conflict_error, check_preconditions};

const WAIT_REPORT_DELAY: Duration = Duration::from_secs(2);
const MAX_REQUESTING_RUN_IDS: usize = 8;
const SNAPSHOT_HINT: &str =
    "Run the job once with --backfill, which takes a new snapshot and writes only the rows that differ";

/// A task for one of a capture's tables.
pub struct CaptureTask<'a, 'context> {
    context: &'a mut TaskContext<'context>,
    load: &'a Load,
    /// The capture's name.
    name: String,
}

enum NextStep {
    /// Has the reason, unless this is the table's first load.
    Snapshot(Option<String>),
    Resume(Box<ResumeState>),
}

struct ResumeState {
    /// With the table's current definition.
    checkpoint: CaptureCheckpoint,
    source_columns: Vec<Column>,
    log_end: i64,
}

impl<'a, 'context> CaptureTask<'a, 'context> {
    pub async fn new(context: &'a mut TaskContext<'context>, load: &'a Load) -> Result<Self> {
        let target = context.sessions.sink.get_connection()?.address;
        let database = context.sessions.get_log_source().await?.get_database_name();
        // Slots are shared by a server's databases, and one job file may load several targets.
        let derive_name =
            || format!("tailrace_{}", ids::hash_json(&(&load.job_name, database, target.hosts, target.path)));
        let name = load.table.capture.as_ref().and_then(|capture| capture.slot.clone()).unwrap_or_else(derive_name);
        Ok(Self { context, load, name })
    }

    /// Takes the table's snapshot if it needs one, and otherwise prepares it for batches.
    pub async fn open_table(mut self, retry_options: RetryOptions) -> Result<TaskOutput> {
        let load = self.load;
        let requirements = self.context.sessions.get_log_source().await?.inspect_table(&self.name, &load.table).await?;
        if !requirements.missing_sql.is_empty() {
            let statements = requirements.missing_sql.join(" ");
            return Err(Error::permanent(format!(
                "the source cannot be captured yet; have an administrator run: {statements}"
            )));
        }
        self.context.sessions.get_table_sink().await?.register_run(load).await?;
        for _ in 0..MAX_SETUP_ATTEMPTS {
            let (_, mut state) = self.context.read_target_state(load, retry_options).await?;
            if let Some(outcome) = state.published.take() {
                return Ok(self.context.report_already_loaded(outcome));
            }
            check_preconditions(&state)?;
            let saved = CaptureCheckpoint::from_position(state.position.as_ref())?;
            match (self.choose_next_step(&state, &requirements).await?, saved) {
                (NextStep::Resume(resume_state), _) => {
                    let log_range = 0..resume_state.log_end;
                    let plan = self.plan_batches(&state, *resume_state, retry_options).await?;
                    if plan.target.is_initialized {
                        let metadata =
                            TopicMetadata { name: self.name.clone(), id: self.name, offset_ranges: vec![log_range] };
                        return Ok(TaskOutput::Ready(Arc::new(plan), metadata));
                    }
                    self.context.publish_no_rows(&plan).await?;
                }
                // The scheduler holds the other tables' batches until it knows that this table will take long.
                (NextStep::Snapshot(_), _) if !retry_options.read_all => {
                    return Err(Error::new(ErrorKind::IncompleteRead, "the table needs a snapshot"));
                }
                // Another run may be applying batches, and must stop acknowledging the log for this table first.
                (NextStep::Snapshot(reason), Some(saved)) if saved.invalidation.is_none() => {
                    self.context.invalidate_table(load, saved, reason.unwrap_or_default()).await?;
                }
                (NextStep::Snapshot(reason), saved) => {
                    self.context.meter.add_notes(reason.as_deref().map(format_snapshot_note));
                    let has_slots = self.context.sessions.get_log_source().await?.has_slots();
                    return self.load_snapshot(state, saved, retry_options).await.map_err(|mut error| {
                        if has_slots && error.kind == ErrorKind::Permanent {
                            error.message +=
                                ". The source keeps its WAL for this job until `tailrace state drop-capture`";
                        }
                        error
                    });
                }
            }
        }
        Err(build_setup_conflict_error())
    }

    async fn choose_next_step(&mut self, state: &TargetState, requirements: &CaptureRequirements) -> Result<NextStep> {
        let Load { table, run_id, reread, .. } = self.load;
        let snapshot = |reason: &str| Ok(NextStep::Snapshot(Some(reason.to_owned())));
        let Some(saved) = CaptureCheckpoint::from_position(state.position.as_ref())? else {
            if state.keeps_rows && state.position.is_some() && table.config.deletes.is_none() {
                return Err(Error::permanent(
                    "the table was loaded by cursor, so it may have rows that the source no longer has; set `deletes` to \
                     `true` to delete them and apply later deletes, to `mark` to mark them, or to `false` to keep them",
                ));
            }
            return Ok(NextStep::Snapshot(state.keeps_rows.then(|| "the table has no position in the log".to_owned())));
        };
        if saved.capture != self.name {
            self.check_left_capture(&saved).await?;
            return snapshot(&format!("the table belonged to the capture {}", saved.capture));
        }
        if state.deletes_all_rows || (reread.is_some() && !saved.requesting_run_ids.contains(run_id)) {
            return snapshot("this run requests one");
        }
        if let Some(reason) = &saved.invalidation {
            return snapshot(reason);
        }
        if requirements.is_unpublished {
            return snapshot("the table is not in the publication");
        }
        let offsets = self.context.read_capture_offsets(&self.name, &[self.load]).await?;
        let position = saved.resolve_position(&offsets);
        let log = self.context.sessions.get_log_source().await?;
        let status = log.read_status(&self.name, position).await?;
        if let Some(reason) = find_log_gap(log, &status, position).await? {
            return Err(Error::permanent(format!("{reason}. {SNAPSHOT_HINT}")));
        }
        // The log may have emptied the table too, in which case a snapshot costs no more than the log since then.
        let has_changes = offsets.get(&saved.offset_key).is_some_and(|offset| offset.change_time.is_some());
        if state.was_emptied || (has_changes && !state.keeps_rows) {
            return snapshot("the target is empty");
        }
        if saved.selection_hash != table.hash_selection() {
            return snapshot(
                "the entry's `select`, `where`, `key`, `mode`, `deletes` or `target_time_zone` has changed",
            );
        }
        let (mut definition, source_columns) = log.read_definition(&self.name, table).await?;
        if let Some(reason) = log.compare_definitions(table, &saved.definition, &mut definition).await? {
            return snapshot(&reason);
        }
        let checkpoint = CaptureCheckpoint { definition, ..saved };
        Ok(NextStep::Resume(Box::new(ResumeState { checkpoint, source_columns, log_end: status.end.offset })))
    }

    /// Fails if the table still depends on the slot of `saved`, which might otherwise be left to retain the log forever.
    async fn check_left_capture(&mut self, saved: &CaptureCheckpoint) -> Result<()> {
        let offsets = self.context.read_capture_offsets(&saved.capture, &[self.load]).await?;
        let is_foreign = !offsets.is_empty() && !offsets.contains_key(&saved.offset_key);
        let log = self.context.sessions.get_log_source().await?;
        let has_slot =
            log.has_slots() && log.read_status(&saved.capture, saved.snapshot_position).await?.start_offset.is_ok();
        if is_foreign || !has_slot || log.inspect_table(&saved.capture, &self.load.table).await?.is_unpublished {
            return Ok(());
        }
        Err(Error::permanent(format!(
            "the table belongs to the capture {0}, and this job's is {1}. If the job's `name` or the target's address has \
             changed, add `slot: {0}` to the job. To move the table from another job, first run that job without it, \
             or run `tailrace state drop-capture` on that job",
            saved.capture, self.name
        )))
    }

    async fn load_snapshot(
        self,
        mut state: TargetState,
        saved: Option<CaptureCheckpoint>,
        retry_options: RetryOptions,
    ) -> Result<TaskOutput> {
        let Self { context, load, name } = self;
        let table = &load.table;
        state.position = None;
        let event_sender = context.event_sender;
        let report_wait = async {
            tokio::time::sleep(WAIT_REPORT_DELAY).await;
            let reason = "waiting for the source's open transactions to end, so that the snapshot can start";
            event_sender.report_progress(|progress| progress.wait_reason = Some(reason.to_owned()));
            std::future::pending().await
        };
        let snapshot_position = tokio::select! {
            position = context.sessions.get_log_source().await?.begin_snapshot(&name, table) => position?,
            never = report_wait => never,
        };
        event_sender.report_progress(|progress| progress.wait_reason = None);
        let mut source = context.plan_source(load, &state, retry_options, None).await?;
        let (definition, _) = context.sessions.get_log_source().await?.read_definition(&name, table).await?;
        let mut requesting_run_ids = saved.map(|saved| saved.requesting_run_ids).unwrap_or_default();
        record_request(&mut requesting_run_ids, load);
        let checkpoint = CaptureCheckpoint {
            capture: name,
            offset_key: format!("{}{}", table.get_capture_key(), ids::generate_random_hex(4)),
            snapshot_position,
            snapshot_time: TimestampValue::parse(&source.snapshot_at).and_then(|time| time.to_ticks(6)).unwrap_or(0),
            selection_hash: table.hash_selection(),
            definition,
            invalidation: None,
            requesting_run_ids,
        };
        source.checkpoint = Some(serde_json::to_value(checkpoint)?);
        source.overlap = RowOverlap::Complete;
        let plan = context.plan_target(load, &state, source, retry_options).await?;
        context.start_load(Arc::new(plan), retry_options).await
    }

    /// Plans the table's columns. [`tailrace_model::SourcePlan::detail`] lists the others that `where` uses.
    async fn plan_batches(
        &mut self,
        state: &TargetState,
        resume_state: ResumeState,
        retry: RetryOptions,
    ) -> Result<Plan> {
        let ResumeState { checkpoint, mut source_columns, .. } = resume_state;
        let mut empty_load = self.load.clone();
        let config = &mut empty_load.table.config;
        let filter = config.filter.replace("1 = 0".to_owned());
        config.split_by = None;
        config.split_rows = None;
        empty_load.reread = None;
        let mut source = self.context.plan_source(&empty_load, state, retry, None).await?;
        self.context.sessions.source.get().await?.release_snapshot().await?;
        let is_selected = |name: &str| source.columns.iter().any(|column| column.name == name);
        source_columns.retain(|column| is_used_by_filter(filter.as_ref(), &column.name) && !is_selected(&column.name));
        source.detail = serde_json::to_string(&source_columns)?;
        source.checkpoint = Some(serde_json::to_value(checkpoint)?);
        self.context.plan_target(self.load, state, source, retry).await
    }
}

impl TaskContext<'_> {
    async fn read_capture_offsets(&mut self, name: &str, loads: &[&Load]) -> Result<PartitionOffsets> {
        let tables: Vec<_> = loads.iter().map(|load| &load.table).collect();
        Ok(self.sessions.get_stream_sink().await?.read_offsets(name, &tables, &[0]).await?.remove(0))
    }

    async fn save_checkpoint(&mut self, load: &Load, checkpoint: Option<CaptureCheckpoint>) -> Result<()> {
        let position = checkpoint.map(serde_json::to_value).transpose()?.map(Position::Checkpoint);
        let (source, sink) = self.sessions.get_source_and_sink().await?;
        sink.as_table_sink()?.set_position(load, &source.get_server_id(), position).await
    }

    /// Records that the table needs a snapshot, which stops every run's batches for it.
    async fn invalidate_table(&mut self, load: &Load, mut checkpoint: CaptureCheckpoint, reason: String) -> Result<()> {
        checkpoint.invalidation = Some(reason);
        record_request(&mut checkpoint.requesting_run_ids, load);
        self.save_checkpoint(load, Some(checkpoint)).await
    }
}

fn record_request(run_ids: &mut Vec<String>, load: &Load) {
    if load.reread.is_some() && !run_ids.contains(&load.run_id) {
        run_ids.insert(0, load.run_id.clone());
        run_ids.truncate(MAX_REQUESTING_RUN_IDS);
    }
}

fn format_snapshot_note(reason: &str) -> String {
    format!("a snapshot is taken, since {reason}")
}

/// Returns why the log cannot be read from `position`, if that is so.
async fn find_log_gap(log: &dyn LogSource, status: &LogStatus, position: LogPosition) -> Result<Option<String>> {
    let start_offset = match &status.start_offset {
        Ok(start_offset) => *start_offset,
        Err(reason) => return Ok(Some(reason.clone())),
    };
    let is_current_epoch = position.epoch == status.end.epoch;
    let end_offset =
        if is_current_epoch { Some(status.end.offset) } else { log.find_epoch_end(position.epoch).await? };
    let [offset, start] = [position.offset, start_offset].map(|offset| log.format_offset(offset));
    Ok(if end_offset.is_none_or(|end_offset| end_offset < position.offset) {
        Some(format!(
            "the source's log does not have the table's position, {offset}: the server has failed over or been restored"
        ))
    } else if position.restart_offset >= start_offset {
        None
    } else if log.has_slots() {
        Some(format!(
            "the replication slot is at {start}, ahead of the table's position, {offset}: the target has been restored, \
             or another job with the same `name` uses the slot"
        ))
    } else {
        Some(format!("the source has purged its log up to {start}, and the table's position is {offset}"))
    })
}
