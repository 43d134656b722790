//! Recovery after a leader failover. Plans and snapshots are recovered from executors, since they exist nowhere else.

use std::sync::Arc;
use std::time::Duration;

use tailrace_model::{Consistency, ExecutorState, TableReport, TaskKind, ToWorker, WorkerHello};

use super::{ExecutionKey, ExecutionPhase, ExecutorKey, Scheduler, WorkerKey};

impl Scheduler {
    /// Suspends dispatching until all of `worker_ids` have reported their executors or `timeout` has expired.
    pub fn wait_for_workers(&mut self, worker_ids: impl IntoIterator<Item = String>, timeout: Duration) {
        self.awaited_workers = worker_ids.into_iter().collect();
        self.reconnect_deadline = self.now + timeout;
    }

    /// Restores the reports of finished tables. Any other table may have been published since its report was saved.
    pub(super) fn restore_reports(&mut self, keys: &[ExecutionKey], reports: Vec<TableReport>) {
        for key in keys {
            let execution = self.execution_mut(*key);
            execution.needs_abort = true;
            let load_key = execution.load.as_ref().map(|load| (load.get_id(), execution.route.target.clone()));
            self.parent_run_mut(*key).executions_by_load.extend(load_key.zip(Some(*key)));
            self.record_connect_success(*key);
        }
        let mut finished = Vec::new();
        for (key, report) in keys.iter().zip(reports) {
            let execution = self.execution_mut(*key);
            if report.state.is_final() {
                finished.push((*key, report.state, report.error.clone()));
                execution.report = report;
            } else if execution.commits_by_batch() {
                execution.report = TableReport { waiting: None, splits_done: 0, ..report };
            } else {
                execution.report.retries = report.retries;
                execution.report.workers = report.workers;
                execution.report.notes = report.notes;
            }
        }
        finished.into_iter().for_each(|(key, state, error)| self.finish_execution(key, state, error));
    }

    pub(super) fn handle_hello(&mut self, worker: WorkerKey, hello: WorkerHello) {
        // Messages on the previous connection may have been lost, so a worker that reconnects must reset its state.
        if let Some((&previous_key, _)) = self.pool.workers.iter().find(|(_, registered)| registered.id == hello.id) {
            self.handle_worker_lost(previous_key);
        }
        if self.pool.lost_workers.iter().any(|(lost_id, _)| *lost_id == hello.id) {
            return self.pool.outbox.push((worker, ToWorker::Disconnect));
        }
        self.awaited_workers.remove(&hello.id);
        self.pool.add_worker(worker, &hello);
        for state in hello.executors {
            let executor = ExecutorKey { worker, number: state.number };
            self.pool.add_executor(executor, Arc::new(state.route.clone()), self.now);
            self.pool.set_reader_count(executor, state.reader_count);
            if self.recover_executor(executor, state).is_none() {
                self.close_executor(executor);
            }
        }
    }

    /// Returns `None` if the executor cannot be reused.
    fn recover_executor(&mut self, executor: ExecutorKey, state: ExecutorState) -> Option<()> {
        let run = &self.runs[self.run_keys.get(&state.run_id)?];
        let key = *run.executions_by_load.get(&(state.load_id?, state.route.target))?;
        let execution = &self.executions[&key];
        let is_unstarted = matches!(execution.phase, ExecutionPhase::Waiting | ExecutionPhase::Open)
            && execution.busy_executors.is_empty();
        if state.task_kind == Some(TaskKind::Open) {
            is_unstarted.then(|| self.enter_phase(key, ExecutionPhase::Open))?;
            self.record_assignment(key, executor, TaskKind::Open);
            return Some(());
        }
        let plan = state.plan.filter(|plan| {
            state.task_kind.is_some() || state.snapshot.is_some() || plan.source.consistency == Consistency::PerSplit
        })?;
        if is_unstarted {
            self.start_staging(key, plan.clone(), true);
        }
        let execution = self.execution_mut(key);
        let is_idle = execution.busy_executors.is_empty();
        let staging = execution.staging_mut().filter(|staging| staging.plan.plan_id == plan.plan_id)?;
        match state.task_kind {
            Some(TaskKind::Write(split)) => staging.pending_splits.remove(&split).map(drop)?,
            Some(TaskKind::Publish) if is_idle => self.enter_phase(key, ExecutionPhase::Publish(plan)),
            Some(_) => return None,
            None => {}
        }
        if let Some(kind) = state.task_kind {
            self.record_assignment(key, executor, kind);
        }
        self.record_snapshot(key, executor, state.snapshot);
        self.requeue_execution(key);
        Some(())
    }
}
