//! Handles a task's progress, its completion, and the loss of its executor.

use std::time::Duration;

use tailrace_model::{
    ConnectionLimits, Error, ErrorKind, ExecutionState, LoadOutcome, TaskCompletion, TaskKind, TaskOutput,
    TaskProgress, normalize_name,
};

use super::retry_policy::{RetryDecision, TaskFailure};
use super::{ExecutionKey, ExecutionPhase, ExecutorKey, Scheduler, TableExecution, TaskAssignment};

/// After an executor fails to import a load's snapshot, the load uses only the existing holders for this long.
const SNAPSHOT_IMPORT_BACKOFF: Duration = Duration::from_secs(3);

impl Scheduler {
    pub(super) fn handle_progress(&mut self, executor: ExecutorKey, progress: TaskProgress) {
        let open_executor = self.pool.executors.get_mut(&executor).filter(|executor| !executor.is_closing);
        let Some(task) = open_executor.and_then(|executor| executor.task.as_mut()) else { return };
        let key = task.execution;
        let previous_rows = std::mem::replace(&mut task.rows_read, progress.rows);
        // A snapshot reports when its wait has ended. Other waits end with their tasks.
        let is_captured = self.executions[&key].is_captured();
        let report = &mut self.execution_mut(key).report;
        report.waiting.take_if(|_| is_captured);
        report.rows = (report.rows + progress.rows).saturating_sub(previous_rows);
        report.expected_rows = report.expected_rows.or(progress.expected_rows);
        report.waiting = progress.wait_reason.or(report.waiting.take());
        if progress.snapshot.is_some() {
            self.record_snapshot(key, executor, progress.snapshot);
        }
        self.requeue_execution(key);
    }

    pub(super) fn handle_task_done(&mut self, executor: ExecutorKey, done: TaskCompletion) {
        // A closing executor's result is ignored. Its task keeps the execution waiting until the executor has closed.
        if self.pool.executors.get(&executor).is_none_or(|executor| executor.is_closing) {
            return;
        }
        let Some(task) = self.take_assignment(executor) else { return };
        self.pool.mark_idle(executor, self.now);
        self.metrics += done.metrics;
        for session_id in done.broken_session_ids {
            self.routes_to_clean.insert(self.pool.executor_mut(executor).route.clone());
            self.pool.mark_lost(session_id, self.now);
        }
        let key = task.execution;
        let worker_name = self.pool.workers[&executor.worker].name.clone();
        let execution = self.execution_mut(key);
        execution.metrics += done.metrics;
        extend_unique(&mut execution.report.notes, done.notes);
        let has_loaded_rows = done.metrics.row_count > 0 && done.result.is_ok();
        extend_unique(&mut execution.report.workers, has_loaded_rows.then_some(worker_name));
        let failed_connection =
            done.result.as_ref().err().and_then(|error| error.connection.as_deref()).map(normalize_name);
        if failed_connection.is_none() {
            self.record_connect_success(key);
        }
        match done.result {
            Ok(output) => {
                self.handle_task_output(task, output);
                self.record_snapshot(key, executor, done.snapshot);
            }
            Err(error) => {
                self.requeue_task(task);
                self.record_snapshot(key, executor, done.snapshot);
                if failed_connection.is_some() && self.pool.executor_mut(executor).snapshot_owner.is_none() {
                    self.close_executor(executor);
                }
                self.handle_task_error(task, error, failed_connection);
            }
        }
        // Closing a reader between batches lets a run with `--follow` rebalance onto newly joined workers.
        if matches!(task.kind, TaskKind::Consume(_))
            && self.parent_run(key).request.follow
            && let Some(other) = self.pool.find_least_loaded_worker(&self.executions[&key].route, None)
            && self.pool.workers[&other].executor_count + 1 < self.pool.workers[&executor.worker].executor_count
        {
            self.close_executor(executor);
        }
        self.close_if_unneeded(executor);
        self.requeue_execution(key);
    }

    /// Handles an executor that has closed, or was lost with its worker.
    pub(super) fn handle_executor_closed(&mut self, executor: ExecutorKey) {
        let Some(was_closing) = self.pool.executors.get(&executor).map(|executor| executor.is_closing) else { return };
        self.release_snapshot(executor);
        let task = self.take_assignment(executor);
        self.pool.remove_executor(executor);
        let Some(task) = task else { return };
        let key = task.execution;
        if !was_closing {
            self.requeue_task(task);
            self.record_retry(key);
            let execution = self.execution_mut(key);
            execution.needs_abort = true;
            if !execution.retry_state.record_worker_loss() {
                let error = Error::permanent("every worker that took this table was lost; see the workers' logs");
                self.fail_execution(key, error);
            }
        }
        self.requeue_execution(key);
        self.finish_run_if_done(self.executions[&key].run);
    }

    fn take_assignment(&mut self, executor: ExecutorKey) -> Option<TaskAssignment> {
        self.pool.set_reader_count(executor, 0);
        let task = self.pool.executor_mut(executor).task.take()?;
        self.parent_run_mut(task.execution).busy_executor_count -= 1;
        let execution = self.execution_mut(task.execution);
        execution.busy_executors.remove(&executor);
        execution.report.rows = execution.report.rows.saturating_sub(task.rows_read);
        // Only a task that outlasts a progress interval reports an estimate, and a final report must not depend on that.
        execution.report.expected_rows.take_if(|_| task.kind == TaskKind::Open);
        Some(task)
    }

    fn requeue_task(&mut self, task: TaskAssignment) {
        match (task.kind, &mut self.execution_mut(task.execution).phase) {
            (TaskKind::Write(split), ExecutionPhase::Write(staging)) => _ = staging.pending_splits.insert(split, true),
            (TaskKind::Consume(batch), ExecutionPhase::Consume(assigner)) => _ = assigner.release_batch(batch, &[]),
            _ => {}
        }
    }

    pub(super) fn record_connect_success(&mut self, key: ExecutionKey) {
        for connection in self.executions[&key].route.list_connections() {
            self.pool.budgets.get_or_insert(connection).outage.record_success();
        }
    }

    pub(super) fn record_snapshot(&mut self, key: ExecutionKey, executor: ExecutorKey, snapshot: Option<String>) {
        let is_idle = self.pool.executor_mut(executor).task.is_none();
        match (snapshot, self.execution_mut(key).staging_mut()) {
            (Some(id), Some(staging)) => {
                staging.snapshot_holders.insert(executor, id);
                staging.idle_holders.extend(is_idle.then_some(executor));
                self.pool.executor_mut(executor).snapshot_owner = Some(key);
            }
            _ => self.release_snapshot(executor),
        }
    }

    fn handle_task_output(&mut self, task: TaskAssignment, output: TaskOutput) {
        let key = task.execution;
        let execution = self.execution_mut(key);
        // Repeating a table's setup does not show that the cause of its batch failures is resolved.
        if !matches!(output, TaskOutput::Ready(..)) {
            execution.report.waiting = None;
            execution.retry_state.record_progress();
        }
        match output {
            TaskOutput::Ready(plan, metadata) => self.subscribe_table(key, plan, &metadata),
            TaskOutput::SnapshotPublished(outcome) => self.handle_snapshot_published(key, outcome),
            TaskOutput::Consumed(batch) => self.handle_batch_result(key, task.kind, batch),
            TaskOutput::CatalogResponse(response) => self.handle_catalog_response(key, response),
            TaskOutput::Inspected(detail, error) => {
                execution.report.detail = detail;
                let state = if error.is_some() { ExecutionState::Failed } else { ExecutionState::Succeeded };
                self.finish_execution(key, state, error);
            }
            TaskOutput::Staged(plan) => self.stage_or_defer(key, plan),
            TaskOutput::Written(commit) => {
                execution.report.rows += commit.rows;
                execution.report.rejected += commit.rejected;
                execution.report.splits_done += 1;
                let is_complete = execution.report.splits_done == execution.report.splits;
                let Some(staging) = self.executions[&key].staging().filter(|_| is_complete) else { return };
                match staging.split_requests {
                    Some(_) => self.finish_execution(key, ExecutionState::Succeeded, None),
                    None => self.enter_phase(key, ExecutionPhase::Publish(staging.plan.clone())),
                }
            }
            TaskOutput::Published(LoadOutcome { commit, deleted, splits, consistency, notes }) => {
                let report = &mut execution.report;
                report.rows = commit.rows;
                report.rejected = commit.rejected;
                report.deleted = deleted;
                report.splits = splits;
                report.splits_done = splits;
                report.load_path = Some(commit.load_path);
                report.consistency = Some(consistency);
                extend_unique(&mut report.notes, notes);
                self.finish_execution(key, ExecutionState::Succeeded, None);
            }
            TaskOutput::Superseded(run) => {
                execution.report.notes.push(format!("the newer run {run} has already replaced these rows"));
                self.finish_execution(key, ExecutionState::Superseded, None);
            }
            TaskOutput::NotPublished => {
                let error = if let ExecutionPhase::Abort(error) = &mut execution.phase { error.take() } else { None };
                self.finish_unpublished(key, error);
            }
        }
    }

    /// `failed_connection` is set if `error` affects the whole connection rather than one table.
    pub(super) fn handle_task_error(&mut self, task: TaskAssignment, error: Error, failed_connection: Option<String>) {
        let kind = error.kind;
        // A concurrent load has committed this batch, so the next batch starts at later offsets.
        if kind == ErrorKind::Conflict && matches!(task.kind, TaskKind::Consume(_)) {
            return;
        }
        let key = task.execution;
        let now = self.now;
        let limits = self.executions[&key].route.list_connections().flat_map(|name| self.pool.budgets.get_limits(name));
        let lock_wait = limits.map(|limits| limits.lock_wait).min().unwrap_or(ConnectionLimits::default().lock_wait);
        // A run with `--follow` waits indefinitely for a lock, or for another run to stop reading its log.
        if kind == ErrorKind::Busy && self.parent_run(key).request.follow && self.executions[&key].load.is_none() {
            self.execution_mut(key).retry_state.record_progress();
        }
        let execution = self.execution_mut(key);
        execution.needs_abort |= kind == ErrorKind::InDoubt;
        let can_read = !execution.busy_executors.is_empty() || execution.find_idle_holder().is_some();
        if let Some(staging) = execution.staging_mut().filter(|_| kind == ErrorKind::SnapshotUnavailable && can_read) {
            staging.import_blocked_until = now + SNAPSHOT_IMPORT_BACKOFF;
            self.timers.insert((now + SNAPSHOT_IMPORT_BACKOFF, key));
            return;
        }
        let message = error.message.clone();
        let is_retryable = !matches!(kind, ErrorKind::Usage | ErrorKind::Permanent);
        let decision = match &failed_connection {
            Some(connection) if is_retryable => {
                let outage = &mut self.pool.budgets.get_or_insert(connection).outage;
                outage.record_failure(kind, now).map_or(RetryDecision::Fail(error), RetryDecision::Retry)
            }
            _ => {
                let is_duplicate = now < execution.paused_until;
                execution.retry_state.handle_failure(TaskFailure { error, task, is_duplicate, lock_wait }, now)
            }
        };
        let is_aborting = matches!(self.executions[&key].phase, ExecutionPhase::Abort(_));
        let can_replan = !is_aborting && !matches!(task.kind, TaskKind::Inspect | TaskKind::Consume(_));
        match (decision, failed_connection) {
            (RetryDecision::Fail(error), None) => return self.fail_execution(key, error),
            (RetryDecision::Fail(error), Some(connection)) => {
                // A server that refuses new connections may still serve the executors that are already connected.
                let keeps_running = is_retryable && !self.executions[&key].busy_executors.is_empty();
                self.fail_connection_users(&connection, key, keeps_running, &error);
                if !keeps_running {
                    return;
                }
                let until = self.pool.budgets.get_or_insert(&connection).outage.retry_at;
                self.pause_execution(key, until);
            }
            (RetryDecision::Retry(delay), _) => self.pause_execution(key, now + delay),
            (RetryDecision::Replan, _) if !can_replan => {}
            (RetryDecision::Replan, _) => {
                self.execution_mut(key).report.notes.clear();
                self.cancel_tasks_and_enter_phase(key, ExecutionPhase::Open);
            }
        }
        // Bisecting rejects, widening types and reading all rows are expected steps, and not reported as retries.
        if !matches!(kind, ErrorKind::ValueRejected | ErrorKind::ColumnTooNarrow | ErrorKind::IncompleteRead) {
            self.execution_mut(key).report.waiting = Some(message);
            if kind != ErrorKind::Busy {
                self.record_retry(key);
            }
        }
    }

    /// Fails `reporter` (unless `skip_reporter`), and the idle executions of its run that use `connection`.
    fn fail_connection_users(&mut self, connection: &str, reporter: ExecutionKey, skip_reporter: bool, error: &Error) {
        let run = self.executions[&reporter].run;
        let uses_connection = |execution: &TableExecution| match execution.phase {
            ExecutionPhase::Abort(_) | ExecutionPhase::Publish(_) | ExecutionPhase::Finalize(..) => {
                execution.route.target.as_deref() == Some(connection)
            }
            _ => execution.route.list_connections().any(|other| other == connection),
        };
        let should_fail = |key: ExecutionKey, execution: &TableExecution| match key == reporter {
            true => !skip_reporter,
            false => execution.run == run && execution.busy_executors.is_empty() && uses_connection(execution),
        };
        self.fail_executions_if(should_fail, error);
    }

    fn pause_execution(&mut self, key: ExecutionKey, until: Duration) {
        self.execution_mut(key).paused_until = until;
        self.timers.insert((until, key));
    }

    fn record_retry(&mut self, key: ExecutionKey) {
        self.execution_mut(key).report.retries += 1;
        self.retry_count += 1;
    }
}

pub(super) fn extend_unique(list: &mut Vec<String>, items: impl IntoIterator<Item = String>) {
    for item in items {
        if !list.contains(&item) {
            list.push(item);
        }
    }
}
