//! A run that reads a topic or a log. Each table's execution sets up its table, and a consumer execution schedules the batches.
//! The limits on rejects are checked here for the whole run, since each reader sees only its own partitions.

use std::mem::take;
use std::sync::Arc;

use tailrace_model::{
    ArchiveTable, BatchResult, CaptureReport, Error, ErrorKind, ExecutionState, Load, LoadPath, NO_AGGREGATE,
    OffsetSpec, PartitionProgress, PartitionReport, Plan, RejectLimit, Result, RetryOptions, Route, StreamCounters,
    SubscriptionSet, TableBatchResult, TableReport, TaskKind, TopicMetadata, TopicReport, count_unrouted,
};

use super::partition_assigner::{PartitionAssigner, Subscriptions};
use super::retry_policy::RetryState;
use super::task_events::extend_unique;
use super::{ExecutionKey, ExecutionPhase, RunKey, Scheduler, TableExecution, TaskAssignment};

/// With fewer messages than this, all of them may be invalid by chance.
const MIN_SIGNIFICANT_MESSAGES: u64 = 3;
const RECOVERY_HINT: &str = "They are in the rejects table; fix the cause, and load them with --offsets rejects";

impl Scheduler {
    /// `topic` is `None` for a log, which is scheduled like a topic with one partition.
    pub(super) fn add_consumer(&mut self, run_key: RunKey, route: Route, topic: Option<String>) {
        let key = self.add_execution(TableExecution::new(run_key, route, None, TableReport::default()));
        let run = self.parent_run_mut(key);
        run.auxiliary_executions.push(key);
        run.consumer = Some(key);
        let follow = run.request.follow;
        match topic {
            Some(name) => _ = run.summary.topic.get_or_insert(TopicReport { name, follow, ..TopicReport::default() }),
            None => _ = run.summary.capture.get_or_insert(CaptureReport { follow, ..CaptureReport::default() }),
        }
        self.enter_phase(key, ExecutionPhase::Consume(Box::default()));
    }

    pub(super) fn partition_assigner_mut(&mut self, key: ExecutionKey) -> Option<&mut PartitionAssigner> {
        if let ExecutionPhase::Consume(assigner) = &mut self.execution_mut(key).phase { Some(assigner) } else { None }
    }

    /// Marks `table` as ready for batches. Without `--follow`, the run's first `metadata` fixes its end offsets.
    pub(super) fn subscribe_table(&mut self, table: ExecutionKey, plan: Arc<Plan>, metadata: &TopicMetadata) {
        let key = self.parent_run(table).consumer.expect("a subscribed table's run has a consumer");
        // Restores the counters that the previous leader saved.
        let TableReport { rows, rejected, deleted, .. } = self.executions[&table].report;
        let counters = StreamCounters { messages: rows + rejected, rows, rejected, deleted, ..Default::default() };
        if let Some(assigner) = self.partition_assigner_mut(key) {
            assigner.is_live |= !assigner.table_counters.contains_key(&table);
            assigner.table_counters.entry(table).or_insert(counters);
        }
        if let Some(report) = &mut self.parent_run_mut(table).summary.capture {
            report.name.clone_from(&metadata.name);
        }
        self.execution_mut(table).retry_state.options.read_all = false;
        self.apply_topic_metadata(key, metadata);
        self.enter_phase(table, ExecutionPhase::Subscribed(plan));
        self.release_target(table);
    }

    fn apply_topic_metadata(&mut self, key: ExecutionKey, metadata: &TopicMetadata) {
        let follow = self.parent_run(key).request.follow;
        let ranges = &metadata.offset_ranges;
        if let Some(assigner) = self.partition_assigner_mut(key)
            && (follow || assigner.end_offsets.is_empty())
        {
            assigner.topic_size = ranges.iter().map(|range| (range.end - range.start) as u64).sum();
            let new_ranges = ranges.iter().skip(assigner.end_offsets.len());
            assigner.pending_partitions.extend(assigner.end_offsets.len()..ranges.len());
            assigner.end_offsets.extend(new_ranges.map(|range| (!follow).then_some(range.end)));
        }
        for report in self.parent_run_mut(key).summary.topic.iter_mut().flat_map(|topic| &mut topic.partitions) {
            report.end = ranges.get(report.partition).map_or(report.end, |range| range.end.max(report.offset));
            report.lag = report.end - report.offset;
        }
    }

    pub(super) fn handle_batch_result(&mut self, key: ExecutionKey, kind: TaskKind, batch: BatchResult) {
        let TaskKind::Consume(first_partition) = kind else { return };
        let Some(assigner) = self.partition_assigner_mut(key) else { return };
        let progress = batch.partition_progress;
        let Some(subscriptions) = assigner.release_batch(first_partition, &progress) else { return };
        assigner.routing_counters += batch.routing_counters;
        assigner.is_live = true;
        let routing_counters = assigner.routing_counters;
        let reported_at = batch.capture.as_ref().map(|_| self.now);
        let run = self.parent_run_mut(key);
        run.capture_reported_at = reported_at.or(run.capture_reported_at);
        // A capture's table may have no change for months, while its definition changes every day.
        let resets_retries = batch.capture.is_some() && batch.tables.iter().all(Result::is_ok);
        run.summary.capture = batch.capture.or(run.summary.capture.take());
        let excludes_tables = subscriptions.tables.len() < run.tables.len();
        if let Some(report) = &mut run.summary.topic {
            report.rejected += batch.routing_counters.rejected;
            batch.unrouted.into_iter().for_each(|(name, count)| count_unrouted(&mut report.unrouted, name, count));
            for PartitionProgress { partition, offset, .. } in progress {
                let updated = PartitionReport { partition, offset, end: offset, lag: 0 };
                match report.partitions.binary_search_by_key(&partition, |existing| existing.partition) {
                    // A table that is excluded from the batch is still at the lower offset.
                    Ok(index) if excludes_tables && report.partitions[index].offset < offset => {}
                    Ok(index) => report.partitions[index] = updated,
                    Err(index) => report.partitions.insert(index, updated),
                }
            }
        }
        self.apply_topic_metadata(key, &batch.metadata);
        let notes = take(&mut self.execution_mut(key).report.notes);
        extend_unique(&mut self.execution_mut(subscriptions.tables[0]).report.notes, notes);
        for (table, result) in subscriptions.tables.iter().zip(batch.tables) {
            if resets_retries && self.executions[table].subscribed_plan().is_some() {
                self.execution_mut(*table).retry_state = RetryState::default();
            }
            self.handle_table_result(key, *table, result);
            if let Some(plan) = self.executions[table].subscribed_plan()
                && batch.routing_counters.rejected > 0
                && let Err(error) = check_unreadable(&plan.load, routing_counters)
            {
                self.fail_execution(*table, error);
            }
        }
    }

    fn handle_table_result(&mut self, key: ExecutionKey, table: ExecutionKey, result: Result<TableBatchResult>) {
        match result {
            Ok(TableBatchResult { counters, first_reject, notes }) if counters.messages > 0 => {
                let Some(assigner) = self.partition_assigner_mut(key) else { return };
                assigner.reject_examples.extend(first_reject.clone().map(|example| (table, example)));
                let total = assigner.table_counters.entry(table).or_default();
                *total += counters;
                let total = *total;
                let execution = self.execution_mut(table);
                let report = &mut execution.report;
                report.rows = total.rows;
                report.rejected = total.rejected;
                report.deleted = total.deleted;
                report.load_path = Some(total.load_path.max(LoadPath::Copy));
                report.waiting = None;
                extend_unique(&mut report.notes, notes);
                execution.retry_state = RetryState::default();
                if let Some((plan, example)) = execution.subscribed_plan().zip(first_reject)
                    && let Err(error) = check_max_rejects(&plan.load, total, &example)
                {
                    return self.fail_execution(table, error);
                }
                self.requeue_execution(table);
            }
            Err(error) if self.executions[&table].subscribed_plan().is_some() => {
                // A run with `--follow` waits for a lock indefinitely.
                if error.kind == ErrorKind::Busy && self.parent_run_mut(table).request.follow {
                    self.execution_mut(table).retry_state = RetryState::default();
                }
                self.enter_phase(table, ExecutionPhase::Open);
                let retry_options = RetryOptions::default();
                let task = TaskAssignment { execution: table, kind: TaskKind::Open, retry_options, rows_read: 0 };
                self.handle_task_error(task, error, None);
                self.requeue_execution(table);
            }
            _ => {}
        }
    }

    /// Reconciles the consumer execution `key` with the executions of its tables.
    pub(super) fn reconcile_topic(&mut self, key: ExecutionKey) {
        let mut tables = self.parent_run(key).tables.clone();
        tables.retain(|table| self.executions[table].is_in_stream());
        if let Some(message) = self.execution_mut(key).report.error.clone() {
            self.parent_run_mut(key).summary.error = None;
            return tables.into_iter().rev().for_each(|table| self.fail_execution(table, Error::permanent(&message)));
        }
        let get_plan = |table: &ExecutionKey| self.executions[table].subscribed_plan().cloned();
        let is_capture = self.parent_run(key).request.job.capture.is_some();
        let unsubscribed: Vec<_> = tables.iter().copied().filter(|table| get_plan(table).is_none()).collect();
        let is_paused = is_capture && self.must_wait_for_tables(key, &unsubscribed);
        let has_pending_snapshots = is_capture && !unsubscribed.is_empty();
        let ready_tables = tables.iter().filter(|_| !is_paused).filter_map(|id| Some((*id, get_plan(id)?)));
        let (subscribed, plans): (Vec<_>, Vec<_>) = ready_tables.unzip();
        // The first batch waits for the tables that are being set up, so that the topic is read only once.
        let is_initializing = |table| self.executions[table].report.waiting.is_none();
        let has_initializing_tables = !is_capture && unsubscribed.iter().any(is_initializing);
        let capacity = self.pool.get_route_capacity(&self.executions[&key].route) as usize;
        let Some(assigner) = self.partition_assigner_mut(key) else { return };
        // Without transactions, concurrent readers would invalidate each other's staged rows.
        let max_readers = if plans.iter().all(|plan| plan.target.is_transactional) { capacity / 2 } else { 1 };
        assigner.reader_count = max_readers.min(assigner.end_offsets.len()).max(1);
        let is_same = |Subscriptions { set, .. }: &Subscriptions| {
            set.has_pending_snapshots == has_pending_snapshots
                && set.plans.iter().map(Arc::as_ptr).eq(plans.iter().map(Arc::as_ptr))
        };
        let is_current = assigner.subscriptions.as_deref().map_or(plans.is_empty() || has_initializing_tables, is_same);
        if tables.is_empty() || (is_current && assigner.is_done() && subscribed.len() == tables.len()) {
            return self.finalize_topic(key, subscribed.into_iter().zip(plans));
        }
        if !is_current {
            let run = self.parent_run(key);
            let is_whole_job = run.request.tables.is_empty() && subscribed.len() == run.tables.len();
            // The aggregates of the run's tables, and of the tables that `--table` excludes.
            let active_tables = run.request.job.tables.iter().filter(|table| table.active != Some(false));
            let loads = run.tables.iter().filter_map(|table| self.executions[table].load.as_ref());
            let aggregates = loads.filter_map(|load| load.table.get_aggregate());
            let job_aggregates = active_tables.filter_map(|table| table.from.as_deref());
            let listed_aggregates = aggregates.chain(job_aggregates).map(str::to_owned).collect();
            let generation = format!("intake {}", self.next_sequence_number());
            let idle_loads = self.list_idle_loads(key);
            let set = SubscriptionSet {
                generation,
                plans,
                listed_aggregates,
                is_whole_job,
                idle_loads,
                has_pending_snapshots,
            };
            let set = Arc::new(set);
            let subscriptions = (!subscribed.is_empty()).then_some(Subscriptions { set, tables: subscribed });
            self.partition_assigner_mut(key).expect("the phase is still Consume").set_subscriptions(subscriptions);
        }
        self.requeue_execution(key);
    }

    fn finalize_topic(&mut self, key: ExecutionKey, tables: impl Iterator<Item = (ExecutionKey, Arc<Plan>)>) {
        let Some(assigner) = self.partition_assigner_mut(key) else { return };
        let table_counters = take(&mut assigner.table_counters);
        let examples = take(&mut assigner.reject_examples);
        let PartitionAssigner { routing_counters, topic_size, .. } = *assigner;
        let unrouted = self.parent_run(key).summary.topic.as_ref().and_then(|topic| topic.unrouted.get(NO_AGGREGATE));
        let routing_check = check_some_routed(routing_counters, unrouted.copied().unwrap_or(0), topic_size);
        let mut failures = Vec::new();
        let metrics = self.executions[&key].metrics;
        let TableReport { workers, retries, .. } = self.executions[&key].report.clone();
        for (table, plan) in tables {
            let execution = self.execution_mut(table);
            execution.metrics = metrics;
            execution.report.workers = workers.clone();
            execution.report.retries += retries;
            let counters = table_counters[&table];
            let check = examples.get(&table).map_or(Ok(()), |example| check_some_loaded(&plan.load, counters, example));
            match check.and(routing_check.clone()) {
                Ok(()) => self.enter_phase(table, ExecutionPhase::Finalize(plan, counters)),
                Err(error) => failures.push((table, error)),
            }
        }
        self.cancel_tasks_and_enter_phase(key, ExecutionPhase::Waiting);
        failures.into_iter().for_each(|(table, error)| self.fail_execution(table, error));
        self.finish_execution(key, ExecutionState::Succeeded, None);
    }
}

fn is_retrying_rejects(load: &Load) -> bool {
    load.offsets == Some(OffsetSpec::Archive(ArchiveTable::Rejects))
}

fn check_max_rejects(load: &Load, total: StreamCounters, example: &str) -> Result<()> {
    let reject_limit = load.table.get_max_rejects();
    if is_retrying_rejects(load) || reject_limit.permits(total.rejected, total.messages) {
        return Ok(());
    }
    Err(Error::permanent(format!(
        "{} rows were rejected, more than `max_rejects: {reject_limit}` allows. One of them: {example}. {RECOVERY_HINT}",
        total.rejected
    )))
}

fn check_some_loaded(load: &Load, total: StreamCounters, example: &str) -> Result<()> {
    let is_exempt = is_retrying_rejects(load) || matches!(load.table.get_max_rejects(), RejectLimit::Fraction(_));
    if is_exempt || total.rejected < total.messages.max(MIN_SIGNIFICANT_MESSAGES) {
        return Ok(());
    }
    let count = total.rejected;
    Err(Error::permanent(format!("all {count} messages were rejected. One of them: {example}. {RECOVERY_HINT}")))
}

fn check_unreadable(load: &Load, routing_counters: StreamCounters) -> Result<()> {
    let configured = load.table.get_subscription().and_then(|subscription| subscription.topic.max_rejects);
    let reject_limit = configured.unwrap_or(RejectLimit::OnePercentOrHundred);
    if reject_limit.permits(routing_counters.rejected, routing_counters.messages) {
        return Ok(());
    }
    Err(Error::permanent(format!(
        "`route_by` cannot read {} messages, more than `max_rejects: {reject_limit}` allows. They are in the rejects \
         table; fix their producer, or raise `max_rejects` under `defaults`",
        routing_counters.rejected
    )))
}

/// A few messages without an aggregate, such as heartbeats, are normal. Fails only if no message has one and they cover
/// at least half of `topic_size`.
fn check_some_routed(routing_counters: StreamCounters, unrouted_count: u64, topic_size: u64) -> Result<()> {
    if unrouted_count < routing_counters.messages.max(MIN_SIGNIFICANT_MESSAGES).max(topic_size / 2) {
        return Ok(());
    }
    Err(Error::permanent(format!(
        "`route_by` finds an aggregate in none of {unrouted_count} messages; correct it, and load them with --offsets earliest"
    )))
}
