//! Assigns executors to executions. The run with the fewest busy executors goes first, so that no run is starved.

use std::sync::Arc;
use std::time::Duration;

use tailrace_model::{Error, ExecutionState, Route, Task, TaskKind, TaskPayload, ToWorker};

use super::execution::{ExecutionKey, HolderImportance};
use super::{ExecutorKey, Scheduler, TaskAssignment, WorkerKey};

/// An idle executor keeps its connections open this long, for reuse by the next task.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);

impl Scheduler {
    /// Updates the queues to match the execution's state. Call it after every change to an execution.
    pub(super) fn requeue_execution(&mut self, key: ExecutionKey) {
        let sequence_number = self.next_sequence_number();
        let execution = self.executions.get_mut(&key).expect("a requeued execution exists");
        let next_priority = execution.get_next_task_priority(self.now);
        execution.report_version = sequence_number;
        self.topics_to_reconcile.extend(self.runs[&execution.run].consumer);
        if next_priority.is_some() && execution.find_idle_holder().is_some() {
            self.ready_on_holder.insert(key);
        } else {
            self.ready_on_holder.remove(&key);
        }
        let previous_priority = std::mem::replace(&mut execution.queued_priority, next_priority);
        if previous_priority != next_priority {
            let queue_key = (execution.run, execution.route.clone());
            let queue = self.queues.entry(queue_key.clone()).or_default();
            previous_priority.map(|priority| queue.remove(&(priority, key)));
            queue.extend(next_priority.map(|priority| (priority, key)));
            if queue.is_empty() {
                self.queues.remove(&queue_key);
            }
        }
    }

    pub(super) fn dispatch_tasks(&mut self) {
        self.dispatch_evictions();
        let mut blocked_routes = Vec::new();
        let mut reservations = Vec::new();
        while let Some(key) = self.select_next_execution(&blocked_routes) {
            let execution = &self.executions[&key];
            let route = execution.route.clone();
            let is_starving = self.parent_run(key).busy_executor_count == 0;
            let max_importance = if is_starving { HolderImportance::Backup } else { HolderImportance::None };
            let is_idle =
                |key: &ExecutorKey| self.pool.idle_executors.get(&route).is_some_and(|idle| idle.contains(key));
            let is_available = |key: &ExecutorKey| is_idle(key) && self.pool.can_serve(key.worker, &route);
            let preferred = execution.find_idle_holder().or(execution.get_preferred_executor().filter(is_available));
            let executor = match execution.get_pinned_worker() {
                _ if preferred.is_some() => preferred,
                Some(worker) => self.pool.acquire_executor_on(worker, &route, self.now),
                None => self.acquire_executor(&route, execution.get_sole_worker(), max_importance, &reservations),
            };
            if let Some(executor) = executor {
                self.assign_next_task(key, executor);
            } else if self.executions[&key].busy_executors.is_empty()
                && let Some(reason) = self.pool.get_blocking_reason(&route)
            {
                // Workers supply the connections and their limits, so these may be unknown when a run starts.
                self.fail_execution(key, Error::usage(reason));
            } else {
                self.reclaim_idle_executor(&route, max_importance);
                // Without a reservation, a run that needs two connections might never find both free at the same time.
                if is_starving && self.pool.closing_count > 0 {
                    reservations.extend(route.list_connections().cloned());
                }
                blocked_routes.push(route);
            }
        }
        // A snapshot holder can also read splits, so a load can always finish on the executors that it cannot release.
        while let Some(&key) = self.ready_on_holder.first() {
            let executor = self.executions[&key].find_idle_holder().expect("ready_on_holder implies an idle holder");
            self.assign_next_task(key, executor);
        }
    }

    /// Every task starts by evicting lost workers' sessions, but there may be no further task: the run can finish
    /// before a paused worker's lease expires.
    fn dispatch_evictions(&mut self) {
        for route in self.routes_to_clean.clone() {
            let Some(executor) = self.acquire_executor(&route, None, HolderImportance::None, &[]) else {
                self.reclaim_idle_executor(&route, HolderImportance::None);
                continue;
            };
            self.routes_to_clean.remove(&route);
            self.release_snapshot(executor);
            self.send_task(executor, String::new(), 0, TaskPayload::Evict);
            self.pool.mark_closing(executor);
        }
    }

    fn send_task(&mut self, executor: ExecutorKey, run_id: String, attempt_epoch: u64, payload: TaskPayload) {
        let route = Route::clone(&self.pool.executors[&executor].route);
        let sessions_to_evict = self.pool.take_pending_evictions(executor, self.now);
        let get_limits = |connection: &String| self.pool.budgets.get_limits(connection);
        let is_rate_limited =
            route.list_connections().filter_map(get_limits).any(|limits| limits.max_rows_per_second.is_some());
        let read_only = route.target.as_ref().and_then(get_limits).is_some_and(|limits| limits.read_only);
        let task = Task { route, run_id, attempt_epoch, sessions_to_evict, is_rate_limited, read_only, payload };
        self.pool.outbox.push((executor.worker, ToWorker::Run(executor.number, Box::new(task))));
    }

    fn select_next_execution(&self, blocked_routes: &[Arc<Route>]) -> Option<ExecutionKey> {
        let unblocked_queues = self.queues.iter().filter(|((_, route), _)| !blocked_routes.contains(route));
        let ranked = unblocked_queues.filter_map(|((run, route), queue)| {
            let run = &self.runs[run];
            let (priority, execution) = queue.first()?;
            // Among one run's routes, a route with an idle executor is preferred, which avoids reconnecting.
            let must_connect = self.pool.idle_executors.get(route).is_none_or(|idle| idle.is_empty());
            Some((run.busy_executor_count, run.last_scheduled, *priority, must_connect, *execution))
        });
        ranked.min().map(|(.., execution)| execution)
    }

    fn get_holder_importance(&self, executor: ExecutorKey) -> HolderImportance {
        let owner = self.pool.executors[&executor].snapshot_owner;
        owner.map_or(HolderImportance::None, |key| self.executions[&key].get_holder_importance(executor))
    }

    /// Prefers any worker other than `avoided_worker`, so that a load's snapshot survives the loss of one worker.
    fn acquire_executor(
        &mut self,
        route: &Arc<Route>,
        avoided_worker: Option<WorkerKey>,
        max_importance: HolderImportance,
        reservations: &[String],
    ) -> Option<ExecutorKey> {
        let may_open = self.pool.budgets.can_open_executor(route, reservations, self.now);
        for excluded_worker in [avoided_worker, None] {
            let is_free = |executor: &ExecutorKey| {
                Some(executor.worker) != excluded_worker
                    && self.pool.can_serve(executor.worker, route)
                    && self.get_holder_importance(*executor) <= max_importance
            };
            if let Some(executor) = self.pool.list_idle_executors(route).find(is_free) {
                return Some(executor);
            }
            if may_open && let Some(worker) = self.pool.find_least_loaded_worker(route, excluded_worker) {
                return Some(self.pool.open_executor(worker, route.clone(), self.now));
            }
        }
        None
    }

    /// Closes an idle executor that occupies the connection or the slot that `route` needs.
    fn reclaim_idle_executor(&mut self, route: &Route, max_importance: HolderImportance) {
        if self.pool.closing_count > 0 || self.pool.budgets.is_in_outage(route, self.now) {
            return;
        }
        let exhausted = self.pool.budgets.find_exhausted_connection(route, &[]);
        let competes = |other: &Route| exhausted.is_none_or(|name| other.list_connections().any(|used| used == name));
        let candidates = self.pool.idle_executors.iter().filter(|(other, _)| competes(other));
        let is_reclaimable = |executor: &ExecutorKey| {
            (exhausted.is_some() || self.pool.can_serve(executor.worker, route))
                && self.get_holder_importance(*executor) <= max_importance
        };
        if let Some(executor) = candidates.flat_map(|(_, executors)| executors).copied().find(is_reclaimable) {
            self.close_executor(executor);
        }
    }

    /// A draining worker keeps an executor only while that executor is the sole holder of a snapshot.
    pub(super) fn close_if_unneeded(&mut self, executor: ExecutorKey) {
        let is_draining = self.pool.workers[&executor.worker].is_draining;
        let has_timed_out = self.now >= self.pool.executors[&executor].idle_since + IDLE_TIMEOUT;
        let max_importance = if is_draining { HolderImportance::Backup } else { HolderImportance::None };
        if (is_draining || has_timed_out) && self.get_holder_importance(executor) <= max_importance {
            self.close_executor(executor);
        }
    }

    pub(super) fn close_executor(&mut self, executor: ExecutorKey) {
        self.release_snapshot(executor);
        if self.pool.mark_closing(executor) {
            self.pool.outbox.push((executor.worker, ToWorker::Close(executor.number)));
        }
    }

    /// Removes `executor` from the holders of its snapshot, if it has one.
    pub(super) fn release_snapshot(&mut self, executor: ExecutorKey) {
        let Some(key) = self.pool.executor_mut(executor).snapshot_owner.take() else { return };
        if let Some(staging) = self.execution_mut(key).staging_mut() {
            staging.snapshot_holders.remove(&executor);
            staging.idle_holders.remove(&executor);
        }
        self.requeue_execution(key);
    }

    fn assign_next_task(&mut self, key: ExecutionKey, executor: ExecutorKey) {
        if self.pool.executor_mut(executor).snapshot_owner != Some(key) {
            self.release_snapshot(executor);
        }
        let cached_plan_id = self.pool.executor_mut(executor).plan_id.take();
        let payload = self.execution_mut(key).take_task(executor, cached_plan_id.as_ref());
        self.record_assignment(key, executor, payload.get_kind());
        self.pool.executor_mut(executor).plan_id = self.executions[&key].get_plan_id().cloned();
        let run = self.parent_run(key);
        self.send_task(executor, run.request.run_id.clone(), run.attempt_epoch, payload);
    }

    pub(super) fn record_assignment(&mut self, key: ExecutionKey, executor: ExecutorKey, kind: TaskKind) {
        let now = self.now;
        self.parent_run_mut(key).last_scheduled = self.next_sequence_number();
        self.parent_run_mut(key).busy_executor_count += 1;
        let execution = self.execution_mut(key);
        execution.busy_executors.insert(executor);
        execution.staging_mut().map(|staging| staging.idle_holders.remove(&executor));
        execution.started_at.get_or_insert(now);
        execution.report.state = ExecutionState::Running;
        let retry_options = execution.retry_state.options;
        self.pool.mark_busy(executor).task = Some(TaskAssignment { execution: key, kind, retry_options, rows_read: 0 });
        self.requeue_execution(key);
    }
}
