//! The execution state of one table of a run, or of a catalog request that precedes the run's tables.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tailrace_model::{Error, Load, Plan, Route, StreamCounters, TableReport, TaskMetrics, TaskPayload};

use super::flight_reads::SplitRequests;
use super::partition_assigner::PartitionAssigner;
use super::retry_policy::RetryState;
use super::{ExecutorKey, RunKey, WorkerKey};

/// An append-optimised table allows 127 concurrent writers, and a lost worker's sessions may still count against that.
const MAX_WRITERS_PER_LOAD: usize = 100;

pub type ExecutionKey = u64;

/// Executions closest to completion are scheduled first, so that snapshots and staging tables are released early.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TaskPriority {
    Finish,
    Continue,
    Start,
}

pub enum ExecutionPhase {
    /// Waiting for its dependencies, or for an earlier load into the same target table.
    Waiting,
    /// A catalog request or an inspection, which consists of one task.
    SingleTask(TaskPayload),
    Open,
    Write(StagingState),
    Publish(Arc<Plan>),
    /// A stream's table, which receives its rows from the batches of the consumer execution.
    Subscribed(Arc<Plan>),
    Consume(Box<PartitionAssigner>),
    Finalize(Arc<Plan>, StreamCounters),
    /// Aborting. The execution then fails with this error, or is cancelled if there is none.
    Abort(Option<Error>),
    Finished,
}

pub struct StagingState {
    pub plan: Arc<Plan>,
    /// The unassigned splits, each with whether an earlier attempt may have committed it.
    pub pending_splits: BTreeMap<usize, bool>,
    /// The executors that hold the snapshot, each with the id under which it exported the snapshot.
    pub snapshot_holders: BTreeMap<ExecutorKey, String>,
    /// The snapshot holders that have no task.
    pub idle_holders: BTreeSet<ExecutorKey>,
    /// After an executor fails to import the snapshot, no other executor tries before this time.
    pub import_blocked_until: Duration,
    /// Set for a Flight read, in which a split becomes pending only when the client requests it.
    pub split_requests: Option<SplitRequests>,
}

/// How important it is to a load that an idle executor keeps holding its snapshot.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum HolderImportance {
    None,
    /// Without this holder, the loss of one worker would lose the snapshot.
    Backup,
    Sole,
}

pub struct TableExecution {
    pub run: RunKey,
    pub route: Arc<Route>,
    /// `None` for a catalog request and for a topic's consumer execution.
    pub load: Option<Arc<Load>>,
    pub phase: ExecutionPhase,
    /// If set, the only worker that may run this execution's tasks.
    pub required_worker: Option<WorkerKey>,
    /// The executors that are running its tasks, or are still cancelling them.
    pub busy_executors: BTreeSet<ExecutorKey>,
    pub paused_until: Duration,
    pub retry_state: RetryState,
    /// Whether an attempt may have left staging tables, or may have published without reporting it.
    pub needs_abort: bool,
    pub queued_priority: Option<TaskPriority>,
    pub pending_dependency_count: usize,
    pub dependents: Vec<ExecutionKey>,
    pub report: TableReport,
    /// The scheduler's sequence number when `report` last changed.
    pub report_version: u64,
    pub started_at: Option<Duration>,
    pub metrics: TaskMetrics,
}

impl TableExecution {
    pub fn new(run: RunKey, route: Route, load: Option<Arc<Load>>, report: TableReport) -> Self {
        Self {
            run,
            route: Arc::new(route),
            load,
            phase: ExecutionPhase::Waiting,
            required_worker: None,
            busy_executors: BTreeSet::new(),
            paused_until: Duration::ZERO,
            retry_state: RetryState::default(),
            needs_abort: false,
            queued_priority: None,
            pending_dependency_count: 0,
            dependents: Vec::new(),
            report,
            report_version: 0,
            started_at: None,
            metrics: TaskMetrics::default(),
        }
    }

    pub fn staging(&self) -> Option<&StagingState> {
        if let ExecutionPhase::Write(staging) = &self.phase { Some(staging) } else { None }
    }

    pub fn staging_mut(&mut self) -> Option<&mut StagingState> {
        if let ExecutionPhase::Write(staging) = &mut self.phase { Some(staging) } else { None }
    }

    pub fn subscribed_plan(&self) -> Option<&Arc<Plan>> {
        if let ExecutionPhase::Subscribed(plan) = &self.phase { Some(plan) } else { None }
    }

    /// Returns the id of the plan, or of the subscription set, that its tasks use.
    pub fn get_plan_id(&self) -> Option<&String> {
        match &self.phase {
            ExecutionPhase::Write(staging) => Some(&staging.plan.plan_id),
            ExecutionPhase::Consume(assigner) => Some(&assigner.subscriptions.as_ref()?.set.generation),
            _ => None,
        }
    }

    fn is_topic_table(&self) -> bool {
        self.load.as_ref().is_some_and(|load| load.table.get_subscription().is_some())
    }

    pub fn is_captured(&self) -> bool {
        self.load.as_ref().is_some_and(|load| load.table.is_captured())
    }

    /// Whether this stream's table receives batches, or is on its way to that.
    pub fn is_in_stream(&self) -> bool {
        use ExecutionPhase::*;
        matches!(self.phase, Waiting | Open | Write(_) | Publish(_) | Subscribed(_))
    }

    /// A captured table that needs a snapshot fails its first `Open` task, which makes the retry read all rows.
    pub fn is_taking_snapshot(&self) -> bool {
        self.retry_state.options.read_all || matches!(self.phase, ExecutionPhase::Write(_) | ExecutionPhase::Publish(_))
    }

    /// Whether a failure or a cancellation leaves only committed batches, and so nothing to roll back or abort.
    pub fn commits_by_batch(&self) -> bool {
        self.is_topic_table() || (self.is_captured() && !self.is_taking_snapshot())
    }

    /// Returns the executor that has prefetched messages for the next task.
    pub fn get_preferred_executor(&self) -> Option<ExecutorKey> {
        let ExecutionPhase::Consume(assigner) = &self.phase else { return None };
        assigner.last_executors.get(assigner.pending_partitions.front()?).copied()
    }

    /// Returns the only worker that may run the next task, if there is such a constraint.
    pub fn get_pinned_worker(&self) -> Option<WorkerKey> {
        self.required_worker.or_else(|| self.list_requested_workers().next())
    }

    /// Returns an idle snapshot holder that may run the next task.
    pub fn find_idle_holder(&self) -> Option<ExecutorKey> {
        let pinned_worker = self.get_pinned_worker();
        let mut holders = self.staging()?.idle_holders.iter().copied();
        holders.find(|executor| pinned_worker.is_none_or(|worker| worker == executor.worker))
    }

    /// Returns `None` if no task is runnable at `now`.
    pub fn get_next_task_priority(&self, now: Duration) -> Option<TaskPriority> {
        use ExecutionPhase::*;
        match &self.phase {
            _ if now < self.paused_until => None,
            Write(staging) => {
                let can_read = now >= staging.import_blocked_until || self.find_idle_holder().is_some();
                let can_write = self.busy_executors.len() < MAX_WRITERS_PER_LOAD;
                (!staging.pending_splits.is_empty() && can_write && can_read).then_some(TaskPriority::Continue)
            }
            Consume(assigner) => assigner.has_work().then_some(TaskPriority::Continue),
            _ if !self.busy_executors.is_empty() => None,
            Publish(_) | Finalize(..) | Abort(_) => Some(TaskPriority::Finish),
            SingleTask(_) | Open => Some(TaskPriority::Start),
            Waiting | Subscribed(_) | Finished => None,
        }
    }

    /// Takes the next runnable task. `cached_plan_id` identifies the plan that `executor` already has.
    pub fn take_task(&mut self, executor: ExecutorKey, cached_plan_id: Option<&String>) -> TaskPayload {
        use ExecutionPhase::*;
        let load = || self.load.clone().expect("an execution in this phase has a load");
        let retry_options = self.retry_state.options;
        match &mut self.phase {
            SingleTask(payload) => payload.clone(),
            Open => TaskPayload::Open(load(), retry_options),
            Write(StagingState { plan, pending_splits, snapshot_holders, .. }) => {
                let (split, is_retry) = pending_splits.pop_first().expect("a runnable execution has a pending split");
                // Holders are ordered by worker, so the first and the last are the least likely to be lost together.
                let mut ids = snapshot_holders.values().cloned();
                let snapshot_ids = ids.next().into_iter().chain(ids.next_back()).collect();
                let plan = (cached_plan_id != Some(&plan.plan_id)).then(|| plan.clone());
                TaskPayload::Write { plan, split, snapshot_ids, is_retry, retry_options }
            }
            Publish(plan) => TaskPayload::Publish(plan.clone()),
            Abort(_) => TaskPayload::Abort(load()),
            Consume(assigner) => TaskPayload::Consume(assigner.assign_batch(executor, cached_plan_id)),
            Finalize(plan, counters) => TaskPayload::Finalize(plan.clone(), *counters),
            Waiting | Subscribed(_) | Finished => unreachable!("an execution in this phase has no task"),
        }
    }

    pub fn get_holder_importance(&self, executor: ExecutorKey) -> HolderImportance {
        let Some(staging) = self.staging() else { return HolderImportance::None };
        let mut other_workers = staging.snapshot_holders.keys().filter(|key| **key != executor).map(|key| key.worker);
        let Some(first) = other_workers.next() else { return HolderImportance::Sole };
        let is_backup = first != executor.worker && other_workers.next_back().is_none_or(|last| last == first);
        if is_backup { HolderImportance::Backup } else { HolderImportance::None }
    }

    /// Returns the worker that has all of this execution's busy executors, if there is one.
    pub fn get_sole_worker(&self) -> Option<WorkerKey> {
        let worker = self.busy_executors.first()?.worker;
        (worker == self.busy_executors.last()?.worker).then_some(worker)
    }
}
