//! The scheduler: a state machine that turns events into commands for workers. It does no I/O and reads no clock.
//!
//! A *run* has one *table execution* for each table. Executions request executors, which the [`pool`] opens within each
//! connection's limits.

mod budget;
mod capture;
mod dispatch;
mod execution;
mod failover;
mod flight_reads;
mod partition_assigner;
mod phases;
mod pool;
mod readers;
mod reports;
mod retry_policy;
mod runs;
#[cfg(test)]
mod simulation;
mod task_events;
mod topic;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use execution::{ExecutionKey, ExecutionPhase, StagingState, TableExecution, TaskPriority};
use pool::{ExecutorKey, ExecutorPool, TaskAssignment};
use runs::{RunKey, RunState};
use tailrace_model::{Error, Route, TableName, TaskMetrics, ToScheduler, ToWorker};

pub use pool::WorkerKey;
pub use runs::RunRecord;

const NO_WORKER_TIMEOUT: Duration = Duration::from_mins(10);

type ExecutionQueue = BTreeSet<(TaskPriority, ExecutionKey)>;

#[derive(Default)]
pub struct Scheduler {
    /// The time since the Unix epoch. It is monotonic.
    now: Duration,
    pool: ExecutorPool,
    runs: BTreeMap<RunKey, RunState>,
    run_keys: HashMap<String, RunKey>,
    executions: HashMap<ExecutionKey, TableExecution>,
    /// The executions that are waiting for an executor.
    queues: BTreeMap<(RunKey, Arc<Route>), ExecutionQueue>,
    /// The queued executions that have an idle executor holding their snapshot.
    ready_on_holder: BTreeSet<ExecutionKey>,
    timers: BTreeSet<(Duration, ExecutionKey)>,
    /// The routes on which a lost worker or a broken connection may have left a session, and its locks.
    routes_to_clean: BTreeSet<Arc<Route>>,
    /// Loads into the same table run one at a time, since only one of two concurrent loads could publish.
    target_queues: HashMap<(String, TableName), VecDeque<ExecutionKey>>,
    /// The topic consumer executions whose runs have changed since they were last reconciled.
    topics_to_reconcile: BTreeSet<ExecutionKey>,
    /// Runs whose executions have all finished.
    pub(crate) finished_runs: BTreeSet<RunKey>,
    /// The ids of the previous leader's workers that have not reconnected yet.
    awaited_workers: BTreeSet<String>,
    reconnect_deadline: Duration,
    no_worker_since: Duration,
    /// The counter for keys, scheduling order and report versions.
    sequence_number: u64,
    metrics: TaskMetrics,
    retry_count: u64,
}

impl Scheduler {
    pub fn new(now: Duration) -> Self {
        Self { now, pool: ExecutorPool::new(now), no_worker_since: now, ..Self::default() }
    }

    pub fn set_time(&mut self, now: Duration) {
        self.now = self.now.max(now);
    }

    /// Dispatches all runnable tasks, and returns the pending commands for workers.
    pub fn poll_commands(&mut self) -> Vec<(WorkerKey, ToWorker)> {
        for topic in take(&mut self.topics_to_reconcile) {
            if self.executions.contains_key(&topic) {
                self.reconcile_topic(topic);
            }
        }
        if self.awaited_workers.is_empty() {
            self.dispatch_tasks();
        }
        take(&mut self.pool.outbox)
    }

    /// Handles expired deadlines. Call it several times per second.
    pub fn tick(&mut self) {
        while let Some(&(deadline, execution_key)) = self.timers.first()
            && deadline <= self.now
        {
            self.timers.pop_first();
            if self.executions.contains_key(&execution_key) {
                self.requeue_execution(execution_key);
            }
        }
        if self.now >= self.reconnect_deadline {
            take(&mut self.awaited_workers).into_iter().for_each(|worker_id| self.pool.mark_lost(worker_id, self.now));
        }
        let idle_executors: Vec<_> = self.pool.idle_executors.values().flatten().copied().collect();
        idle_executors.into_iter().for_each(|executor| self.close_if_unneeded(executor));
        self.fail_idle_flight_reads();
        if self.pool.has_workers() || !self.has_runs() {
            self.no_worker_since = self.now;
        } else if self.now > self.no_worker_since + NO_WORKER_TIMEOUT {
            let message = "no worker has been available for 10 minutes; start one with `tailrace worker`";
            self.fail_executions_if(|_, _| true, &Error::permanent(message));
        }
    }

    pub fn handle_event(&mut self, worker: WorkerKey, message: ToScheduler) {
        let to_key = |number| ExecutorKey { worker, number };
        match message {
            ToScheduler::Hello(hello) => self.handle_hello(worker, hello),
            ToScheduler::Heartbeat => {}
            ToScheduler::Drain => self.pool.update_worker(worker, |record| record.is_draining = true),
            ToScheduler::Progress(number, progress) => self.handle_progress(to_key(number), progress),
            ToScheduler::AcquirePermits(number, rows) => self.pool.acquire_permits(to_key(number), rows, self.now),
            ToScheduler::RequestReaders(number, request) => self.grant_readers(to_key(number), request),
            ToScheduler::TaskCompleted(number, done) => self.handle_task_done(to_key(number), *done),
            ToScheduler::Closed(number) => self.handle_executor_closed(to_key(number)),
        }
    }

    /// Handles a disconnect or lease expiry. Other workers terminate this worker's sessions and take over its tasks.
    pub fn handle_worker_lost(&mut self, worker: WorkerKey) {
        for executor in self.pool.list_worker_executors(worker) {
            self.routes_to_clean.insert(self.pool.executor_mut(executor).route.clone());
            self.handle_executor_closed(executor);
        }
        let requires_worker = |_: ExecutionKey, execution: &TableExecution| {
            execution.required_worker == Some(worker) || execution.list_requested_workers().any(|other| other == worker)
        };
        self.fail_executions_if(requires_worker, &Error::permanent("the worker has left"));
        self.pool.remove_worker(worker, self.now);
    }

    fn next_sequence_number(&mut self) -> u64 {
        self.sequence_number += 1;
        self.sequence_number
    }

    fn execution_mut(&mut self, key: ExecutionKey) -> &mut TableExecution {
        self.executions.get_mut(&key).expect("an execution outlives its executors and queue entries")
    }

    fn run_mut(&mut self, key: RunKey) -> &mut RunState {
        self.runs.get_mut(&key).expect("a run is removed only after it has finished")
    }

    fn parent_run(&self, execution_key: ExecutionKey) -> &RunState {
        &self.runs[&self.executions[&execution_key].run]
    }

    fn parent_run_mut(&mut self, execution_key: ExecutionKey) -> &mut RunState {
        self.runs.get_mut(&self.executions[&execution_key].run).expect("a run outlives its executions")
    }
}
