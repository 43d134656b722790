//! An execution's phase transitions, from staging to completion, failure or cancellation, and the end of its run.

use std::sync::Arc;
use std::time::Duration;

use tailrace_model::{Bottleneck, Consistency, Error, ErrorKind, ExecutionState, Plan, RunAction};

use super::flight_reads::SplitRequests;
use super::runs::{RunKey, RunState, to_seconds};
use super::{ExecutionKey, ExecutionPhase, Scheduler, StagingState, TableExecution};

const EXECUTORS_PER_SNAPSHOT: u32 = 3;

impl Scheduler {
    /// Sets the execution's phase, and releases its snapshot.
    pub(super) fn enter_phase(&mut self, key: ExecutionKey, phase: ExecutionPhase) {
        if let ExecutionPhase::Write(staging) = std::mem::replace(&mut self.execution_mut(key).phase, phase) {
            for executor in staging.snapshot_holders.into_keys() {
                self.pool.executor_mut(executor).snapshot_owner = None;
            }
            self.parent_run_mut(key).staging_count -= 1;
            self.resume_deferred_load(key);
        }
        self.requeue_execution(key);
    }

    /// Moves the run's next deferred load to the `Open` phase, in which it is planned again.
    pub(super) fn resume_deferred_load(&mut self, key: ExecutionKey) {
        while let Some(next) = self.parent_run_mut(key).deferred_loads.pop_front() {
            if matches!(self.execution_mut(next).phase, ExecutionPhase::Waiting) {
                return self.enter_phase(next, ExecutionPhase::Open);
            }
        }
    }

    /// A load cannot release the executor that holds its snapshot, so a run stages few loads at a time. The other
    /// executors remain available as backup holders and for other runs.
    pub(super) fn stage_or_defer(&mut self, key: ExecutionKey, plan: Arc<Plan>) {
        let capacity = self.pool.get_route_capacity(&self.executions[&key].route);
        let is_below_limit = self.parent_run(key).staging_count < (capacity / EXECUTORS_PER_SNAPSHOT).max(1);
        if is_below_limit || plan.source.consistency == Consistency::PerSplit {
            return self.start_staging(key, plan, false);
        }
        self.parent_run_mut(key).deferred_loads.push_back(key);
        let execution = self.execution_mut(key);
        execution.needs_abort = true;
        execution.report.state = ExecutionState::Pending;
        self.enter_phase(key, ExecutionPhase::Waiting);
    }

    /// Closes the execution's busy executors and snapshot holders, and then sets its phase.
    pub(super) fn cancel_tasks_and_enter_phase(&mut self, key: ExecutionKey, phase: ExecutionPhase) {
        let execution = self.execution_mut(key);
        execution.needs_abort |= !execution.busy_executors.is_empty();
        if !execution.commits_by_batch() {
            execution.report.rows = 0;
            execution.report.rejected = 0;
            execution.report.splits_done = 0;
        }
        let holders = execution.staging().into_iter().flat_map(|staging| staging.snapshot_holders.keys());
        let executors: Vec<_> = execution.busy_executors.iter().chain(holders).copied().collect();
        executors.into_iter().for_each(|executor| self.close_executor(executor));
        self.enter_phase(key, phase);
    }

    pub(super) fn start_staging(&mut self, key: ExecutionKey, plan: Arc<Plan>, is_retry: bool) {
        let is_flight_read = self.parent_run(key).request.action == RunAction::Stream;
        if is_flight_read && self.executions[&key].report.splits > 0 {
            let error = Error::permanent("the read has lost its snapshot; start again from get_flight_info");
            return self.fail_execution(key, error);
        }
        self.parent_run_mut(key).staging_count += 1;
        let execution = self.execution_mut(key);
        execution.needs_abort = true;
        execution.report.splits = plan.source.splits.len();
        execution.report.splits_done = 0;
        execution.report.expected_rows = Some(plan.source.expected_rows);
        execution.report.consistency = Some(plan.source.consistency);
        execution.report.load_path = Some(plan.target.load_path);
        let pending_count = if is_flight_read { 0 } else { plan.source.splits.len() };
        let staging = StagingState {
            plan,
            pending_splits: (0..pending_count).map(|split| (split, is_retry)).collect(),
            snapshot_holders: Default::default(),
            idle_holders: Default::default(),
            import_blocked_until: Duration::ZERO,
            split_requests: is_flight_read.then(|| SplitRequests { last_active_at: self.now, ..Default::default() }),
        };
        self.enter_phase(key, ExecutionPhase::Write(staging));
    }

    pub fn cancel_run(&mut self, run_id: &str) {
        let Some(run) = self.run_keys.get(run_id).and_then(|key| self.runs.get_mut(key)) else { return };
        run.is_cancelled = true;
        // In reverse order, so that cancelling one table does not start or fail a later one.
        for key in run.list_executions().rev().copied().collect::<Vec<_>>() {
            if !matches!(self.execution_mut(key).phase, ExecutionPhase::Abort(_)) {
                self.abort_execution(key, None);
            }
        }
    }

    pub(super) fn fail_execution(&mut self, key: ExecutionKey, error: Error) {
        let ExecutionPhase::Abort(original_error) = &mut self.execution_mut(key).phase else {
            return self.abort_execution(key, Some(error));
        };
        let original_error = original_error.take();
        let hint = "run the same run id again to determine the outcome";
        let note = format!("could not confirm that nothing was published ({error}); {hint}");
        self.execution_mut(key).report.notes.push(note);
        self.finish_unpublished(key, original_error);
    }

    pub(super) fn fail_executions_if(&mut self, filter: impl Fn(ExecutionKey, &TableExecution) -> bool, error: &Error) {
        let keys = self.runs.values().flat_map(RunState::list_executions).rev();
        let selected: Vec<_> = keys.copied().filter(|key| filter(*key, &self.executions[key])).collect();
        selected.into_iter().for_each(|key| self.fail_execution(key, error.clone()));
    }

    /// Fails the execution with `error`, or cancels it if that is `None`. A load first verifies that it is unpublished.
    fn abort_execution(&mut self, key: ExecutionKey, error: Option<Error>) {
        if matches!(self.execution_mut(key).phase, ExecutionPhase::Finished) {
            return;
        }
        self.execution_mut(key).paused_until = Duration::ZERO;
        let commits_by_batch = self.executions[&key].commits_by_batch();
        self.cancel_tasks_and_enter_phase(key, ExecutionPhase::Abort(error.clone()));
        let execution = &self.executions[&key];
        let is_load = execution.load.is_some() && self.runs[&execution.run].request.action == RunAction::Load;
        if !is_load || !execution.needs_abort || commits_by_batch {
            self.finish_unpublished(key, error);
        }
    }

    pub(super) fn finish_unpublished(&mut self, key: ExecutionKey, error: Option<Error>) {
        let has_no_load = self.executions[&key].load.is_none();
        let Some(error) = error else { return self.finish_execution(key, ExecutionState::Cancelled, None) };
        let summary = &mut self.parent_run_mut(key).summary;
        summary.refused |= error.kind == ErrorKind::Usage;
        if has_no_load {
            summary.error = Some(error.message.clone());
        }
        self.finish_execution(key, ExecutionState::Failed, Some(error.message));
    }

    pub(super) fn finish_execution(&mut self, key: ExecutionKey, state: ExecutionState, error: Option<String>) {
        use Bottleneck::{Source, Target, Worker};
        // Iterative, since recursion over a long chain of `needs` could overflow the call stack.
        let mut stack = vec![(key, state, error)];
        while let Some((key, state, error)) = stack.pop() {
            if matches!(self.execution_mut(key).phase, ExecutionPhase::Finished) {
                continue;
            }
            let now = self.now;
            let TableExecution { report, started_at, metrics, .. } = self.execution_mut(key);
            report.state = state;
            report.error = error;
            report.waiting = None;
            report.seconds = started_at.map_or(report.seconds, |started_at| to_seconds(now - started_at));
            let times = [(metrics.source_time, Source), (metrics.worker_time, Worker), (metrics.target_time, Target)];
            let slowest = times.into_iter().max_by_key(|(time, _)| *time).filter(|_| metrics.row_count > 0);
            report.bottleneck = slowest.map(|(_, bottleneck)| bottleneck).or(report.bottleneck);
            self.enter_phase(key, ExecutionPhase::Finished);
            self.release_target(key);
            if self.parent_run_mut(key).staging_count == 0 {
                self.resume_deferred_load(key);
            }
            let is_cancelled = self.parent_run(key).is_cancelled;
            let from = self.executions[&key].report.from.clone();
            for dependent in std::mem::take(&mut self.execution_mut(key).dependents) {
                let execution = self.execution_mut(dependent);
                execution.pending_dependency_count -= 1;
                match state.is_success() {
                    _ if is_cancelled => {}
                    true if execution.pending_dependency_count == 0 => self.start_execution(dependent),
                    false if matches!(execution.phase, ExecutionPhase::Waiting) => {
                        let message = format!("it needs {from}, which was not loaded");
                        stack.push((dependent, ExecutionState::Failed, Some(message)));
                    }
                    _ => {}
                }
            }
            self.parent_run_mut(key).unfinished_count -= 1;
            self.finish_run_if_done(self.executions[&key].run);
        }
    }

    /// A run is finished once all its executions have finished and it has no busy executor.
    pub(super) fn finish_run_if_done(&mut self, key: RunKey) {
        let run = self.runs.get_mut(&key).expect("a run is removed only after it has finished");
        if run.unfinished_count == 0 && run.busy_executor_count == 0 {
            // `refused` means that the run changed nothing, so an invalid entry among loaded tables fails only itself.
            let has_loaded = run.tables.iter().any(|table| self.executions[table].report.state.is_success());
            run.summary.refused &= !(has_loaded && run.request.action == RunAction::Load);
            run.summary.seconds = to_seconds(run.get_age(self.now));
            self.finished_runs.insert(key);
        }
    }
}
