//! Workers and their executors. An executor counts against its connections' budgets from when it is opened until its
//! worker reports that it has closed.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tailrace_model::{ConnectionLimits, ExecutorNumber, RetryOptions, Route, TaskKind, ToWorker, WorkerHello};

use super::budget::ConnectionBudgets;
use super::execution::ExecutionKey;

/// Lost workers are tracked so that their sessions are terminated and they cannot rejoin with their old executors.
const MAX_TRACKED_LOST_WORKERS: usize = 100;
const LOST_WORKER_TTL: Duration = Duration::from_hours(1);

/// Identifies one connection to a worker. A worker that reconnects gets a new key.
pub type WorkerKey = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ExecutorKey {
    pub worker: WorkerKey,
    pub number: ExecutorNumber,
}

#[derive(Clone)]
pub struct WorkerRecord {
    pub id: String,
    pub name: String,
    pub slots: u32,
    pub flight_url: String,
    pub is_draining: bool,
    limits: BTreeMap<String, ConnectionLimits>,
    pub executor_count: u32,
}

pub struct ExecutorRecord {
    pub route: Arc<Route>,
    pub task: Option<TaskAssignment>,
    /// The execution whose snapshot this executor holds.
    pub snapshot_owner: Option<ExecutionKey>,
    /// The id of the plan that was last sent to this executor.
    pub plan_id: Option<String>,
    pub idle_since: Duration,
    pub is_closing: bool,
    /// The extra source connections that its task has been granted.
    reader_count: u32,
    /// The value of `total_loss_count` when this executor was last sent lost workers' ids.
    notified_loss_count: usize,
}

#[derive(Clone, Copy)]
pub struct TaskAssignment {
    pub execution: ExecutionKey,
    pub kind: TaskKind,
    pub retry_options: RetryOptions,
    pub rows_read: u64,
}

#[derive(Default)]
pub struct ExecutorPool {
    pub workers: BTreeMap<WorkerKey, WorkerRecord>,
    pub executors: BTreeMap<ExecutorKey, ExecutorRecord>,
    pub budgets: ConnectionBudgets,
    pub outbox: Vec<(WorkerKey, ToWorker)>,
    /// Executors that are open and have no task.
    pub idle_executors: BTreeMap<Arc<Route>, BTreeSet<ExecutorKey>>,
    pub closing_count: usize,
    /// The workers that have a free slot, ordered by executor count.
    available_workers: BTreeSet<(u32, WorkerKey)>,
    pub lost_workers: VecDeque<(String, Duration)>,
    total_loss_count: usize,
    last_executor_number: ExecutorNumber,
}

impl ExecutorPool {
    /// Executor numbers start at `now` in microseconds, so that they differ from those of an earlier leader.
    pub fn new(now: Duration) -> Self {
        Self { last_executor_number: now.as_micros() as u64, ..Self::default() }
    }

    pub fn has_workers(&self) -> bool {
        self.workers.values().any(|worker| !worker.is_draining)
    }

    pub fn add_worker(&mut self, key: WorkerKey, hello: &WorkerHello) {
        hello.limits.iter().for_each(|(connection, limits)| self.budgets.merge_limits(connection, *limits));
        let WorkerHello { id, name, slots, flight_url, limits, .. } = hello.clone();
        let worker = WorkerRecord { id, name, slots, flight_url, is_draining: false, limits, executor_count: 0 };
        self.workers.insert(key, worker);
        self.update_worker(key, |_| {});
    }

    /// The worker's executors must already have been removed.
    pub fn remove_worker(&mut self, key: WorkerKey, now: Duration) {
        let Some(worker) = self.workers.remove(&key) else { return };
        self.available_workers.remove(&(worker.executor_count, key));
        if !self.workers.values().any(|other| other.limits == worker.limits) {
            self.budgets.clear_limits();
            let remaining_limits = self.workers.values().flat_map(|worker| &worker.limits);
            remaining_limits.for_each(|(connection, limits)| self.budgets.merge_limits(connection, *limits));
        }
        self.mark_lost(worker.id, now);
    }

    pub fn mark_lost(&mut self, id: String, now: Duration) {
        self.lost_workers.truncate(MAX_TRACKED_LOST_WORKERS - 1);
        self.lost_workers.push_front((id, now));
        self.total_loss_count += 1;
    }

    /// Returns the ids of the lost workers whose sessions `executor` has not yet been told to terminate.
    pub fn take_pending_evictions(&mut self, executor: ExecutorKey, now: Duration) -> Vec<String> {
        let total_loss_count = self.total_loss_count;
        let notified_count = std::mem::replace(&mut self.executor_mut(executor).notified_loss_count, total_loss_count);
        let new_losses = self.lost_workers.iter().take(total_loss_count - notified_count);
        new_losses.filter(|(_, lost_at)| now < *lost_at + LOST_WORKER_TTL).map(|(id, _)| id.clone()).collect()
    }

    pub fn update_worker(&mut self, key: WorkerKey, update: impl FnOnce(&mut WorkerRecord)) {
        let Some(worker) = self.workers.get_mut(&key) else { return };
        self.available_workers.remove(&(worker.executor_count, key));
        update(worker);
        if !worker.is_draining && worker.executor_count < worker.slots {
            self.available_workers.insert((worker.executor_count, key));
        } else if worker.is_draining && worker.executor_count == 0 {
            self.outbox.push((key, ToWorker::Disconnect));
        }
    }

    pub fn can_serve(&self, worker: WorkerKey, route: &Route) -> bool {
        let worker = &self.workers[&worker];
        !worker.is_draining && self.has_route_connections(worker, route)
    }

    /// A connection that is configured on no worker matches every worker. The task's error then names it.
    fn has_route_connections(&self, worker: &WorkerRecord, route: &Route) -> bool {
        route.list_connections().all(|name| worker.limits.contains_key(name) || self.budgets.get_limits(name).is_none())
    }

    /// Returns why the current workers can never open an executor on `route`, regardless of free capacity.
    pub fn get_blocking_reason(&self, route: &Route) -> Option<String> {
        let source = route.source.as_ref()?;
        let target = route.target.as_ref()?;
        if source == target && self.budgets.get_limits(source).is_some_and(|limits| limits.max_connections < 2) {
            let reason = "the source and the target are one connection, which takes a `max_connections` of at least 2";
            return Some(reason.to_owned());
        }
        let has_both = self.workers.values().any(|worker| self.has_route_connections(worker, route));
        let reason = || format!("no worker knows both \"{source}\" and \"{target}\"; give one worker both connections");
        (!self.workers.is_empty() && !has_both).then(reason)
    }

    /// Returns the maximum number of executors on `route` in an otherwise idle cluster.
    pub fn get_route_capacity(&self, route: &Route) -> u32 {
        let slots = self.workers.values().map(|worker| worker.slots).sum();
        let limits = route.list_connections().map(|connection| self.budgets.get_limits(connection).unwrap_or_default());
        limits.map(|limits| limits.max_connections).fold(slots, u32::min)
    }

    pub fn find_least_loaded_worker(&self, route: &Route, excluded_worker: Option<WorkerKey>) -> Option<WorkerKey> {
        let mut workers = self.available_workers.iter().map(|(_, worker)| *worker);
        workers.find(|worker| Some(*worker) != excluded_worker && self.can_serve(*worker, route))
    }

    pub fn list_idle_executors(&self, route: &Route) -> impl Iterator<Item = ExecutorKey> {
        self.idle_executors.get(route).into_iter().flatten().copied()
    }

    /// Returns an executor on `worker`, exceeding its slots if necessary, for a task that is pinned to that worker.
    pub fn acquire_executor_on(&mut self, worker: WorkerKey, route: &Arc<Route>, now: Duration) -> Option<ExecutorKey> {
        let is_free = |key: &ExecutorKey| key.worker == worker && self.executors[key].snapshot_owner.is_none();
        let idle = self.list_idle_executors(route).find(is_free);
        let may_open = self.budgets.can_open_executor(route, &[], now);
        idle.or_else(|| may_open.then(|| self.open_executor(worker, route.clone(), now)))
    }

    pub fn executor_mut(&mut self, key: ExecutorKey) -> &mut ExecutorRecord {
        self.executors.get_mut(&key).expect("an executor stays in the pool while an execution refers to it")
    }

    pub fn list_worker_executors(&self, worker: WorkerKey) -> Vec<ExecutorKey> {
        let range = ExecutorKey { worker, number: 0 }..=ExecutorKey { worker, number: ExecutorNumber::MAX };
        self.executors.range(range).map(|(key, _)| *key).collect()
    }

    pub fn open_executor(&mut self, worker: WorkerKey, route: Arc<Route>, now: Duration) -> ExecutorKey {
        self.last_executor_number += 1;
        let key = ExecutorKey { worker, number: self.last_executor_number };
        self.add_executor(key, route, now);
        key
    }

    pub fn add_executor(&mut self, key: ExecutorKey, route: Arc<Route>, now: Duration) {
        route.list_connections().for_each(|connection| self.budgets.get_or_insert(connection).open_count += 1);
        self.update_worker(key.worker, |worker| worker.executor_count += 1);
        let executor = ExecutorRecord {
            route,
            task: None,
            snapshot_owner: None,
            plan_id: None,
            idle_since: now,
            is_closing: false,
            reader_count: 0,
            notified_loss_count: 0,
        };
        self.executors.insert(key, executor);
        self.mark_idle(key, now);
    }

    pub fn set_reader_count(&mut self, key: ExecutorKey, reader_count: u32) {
        let executor = self.executor_mut(key);
        let previous_count = std::mem::replace(&mut executor.reader_count, reader_count);
        if let Some(source) = executor.route.source.clone() {
            let budget = self.budgets.get_or_insert(&source);
            budget.open_count = budget.open_count + reader_count - previous_count;
        }
    }

    pub fn mark_idle(&mut self, key: ExecutorKey, now: Duration) {
        let executor = self.executor_mut(key);
        executor.idle_since = now;
        let route = executor.route.clone();
        self.idle_executors.entry(route).or_default().insert(key);
    }

    pub fn mark_busy(&mut self, key: ExecutorKey) -> &mut ExecutorRecord {
        if let Some(idle) = self.idle_executors.get_mut(&self.executors[&key].route) {
            idle.remove(&key);
        }
        self.executor_mut(key)
    }

    /// Returns `false` if the executor was already closing.
    pub fn mark_closing(&mut self, key: ExecutorKey) -> bool {
        let was_open = !std::mem::replace(&mut self.mark_busy(key).is_closing, true);
        self.closing_count += usize::from(was_open);
        was_open
    }

    pub fn remove_executor(&mut self, key: ExecutorKey) {
        self.mark_busy(key);
        let executor = self.executors.remove(&key).expect("mark_busy has found the executor");
        self.closing_count -= usize::from(executor.is_closing);
        executor.route.list_connections().for_each(|connection| self.budgets.get_or_insert(connection).open_count -= 1);
        self.update_worker(key.worker, |worker| worker.executor_count -= 1);
    }

    pub fn acquire_permits(&mut self, key: ExecutorKey, row_count: u64, now: Duration) {
        if let Some(executor) = self.executors.get(&key) {
            let delay = self.budgets.acquire_permits(&executor.route, row_count, now);
            self.outbox.push((key.worker, ToWorker::GrantPermits(key.number, delay)));
        }
    }
}
