//! The messages between the scheduler and a worker, over channels or gRPC.
//!
//! Tasks run in *executors*. An executor is one of a worker's slots, with one source connection and one target connection,
//! plus any extra readers that it is granted. The scheduler thereby enforces each connection's limit across a cluster.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    BatchAssignment, BatchResult, CatalogRequest, CatalogResponse, ConnectionLimits, Load, LoadOutcome, Partition,
    Plan, Result, RetryOptions, RunAction, SplitCommit, StreamCounters, TaskMetrics, TopicMetadata,
};

/// A worker and a coordinator must have the same version to communicate.
pub const PROTOCOL_VERSION: u32 = 5;

/// Identifies an executor within its worker.
pub type ExecutorNumber = u64;

/// The connections that an executor may use, by [`crate::normalize_name`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Route {
    pub source: Option<String>,
    pub target: Option<String>,
}

impl Route {
    pub fn list_connections(&self) -> impl Iterator<Item = &String> {
        self.source.iter().chain(&self.target)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub route: Route,
    pub run_id: String,
    /// When this scheduler started the run. An attempt may terminate the sessions of an attempt with a lower epoch.
    pub attempt_epoch: u64,
    /// The ids of lost workers and broken sessions, whose remaining server sessions must be terminated first.
    pub sessions_to_evict: Vec<String>,
    /// Whether the task must request rate-limit permits with [`ToScheduler::AcquirePermits`].
    pub is_rate_limited: bool,
    /// Whether any worker has the target as `read_only`.
    pub read_only: bool,
    pub payload: TaskPayload,
}

/// Every task is safe to retry.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum TaskPayload {
    QueryCatalog(CatalogRequest),
    Inspect(Arc<Load>, RunAction),
    /// Plans the load. It also completes a load that needs no staging, and initializes a stream's table.
    Open(Arc<Load>, RetryOptions),
    Write {
        /// Omitted if the executor already has the plan.
        plan: Option<Arc<Plan>>,
        split: usize,
        /// The ids under which other executors hold the load's snapshot.
        snapshot_ids: Vec<String>,
        /// Whether an earlier attempt may have committed the split.
        is_retry: bool,
        retry_options: RetryOptions,
    },
    Publish(Arc<Plan>),
    /// Loads one batch of a topic or a log.
    Consume(BatchAssignment),
    /// Records the totals of a run's batches for a table.
    Finalize(Arc<Plan>, StreamCounters),
    /// Prevents every attempt at the load from publishing, and reports whether one already did.
    Abort(Arc<Load>),
    /// Only evicts sessions, and then closes the executor.
    Evict,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum TaskOutput {
    CatalogResponse(CatalogResponse),
    /// The inspection result, and the error message if the table counts as failed.
    Inspected(Value, Option<String>),
    Staged(Arc<Plan>),
    Written(SplitCommit),
    /// A captured table's snapshot has been published, so the table must be opened again.
    SnapshotPublished(LoadOutcome),
    /// A stream's table is ready to receive batches.
    Ready(Arc<Plan>, TopicMetadata),
    Consumed(BatchResult),
    Published(LoadOutcome),
    /// The id of a newer run that has already replaced all the rows that this load would replace.
    Superseded(String),
    NotPublished,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskCompletion {
    pub result: Result<TaskOutput>,
    /// The snapshot that the executor still holds.
    pub snapshot: Option<String>,
    pub metrics: TaskMetrics,
    pub notes: Vec<String>,
    /// The ids of broken sessions, which may still be open on their servers.
    pub broken_session_ids: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TaskProgress {
    /// Rows read by the current task.
    pub rows: u64,
    pub expected_rows: Option<u64>,
    /// Why the task is delayed, if it is.
    pub wait_reason: Option<String>,
    pub snapshot: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkerHello {
    pub version: u32,
    /// Regenerated each time the worker starts or loses its lease.
    pub id: String,
    pub name: String,
    pub slots: u32,
    /// The URL that Flight clients connect to.
    pub flight_url: String,
    pub limits: BTreeMap<String, ConnectionLimits>,
    /// The executors that a previous leader opened, from which a new leader recovers the running tasks.
    #[serde(rename = "lanes")]
    pub executors: Vec<ExecutorState>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ExecutorState {
    pub number: ExecutorNumber,
    pub route: Route,
    pub run_id: String,
    /// The [`Load::get_id`] of the current or last task.
    pub load_id: Option<String>,
    pub task_kind: Option<TaskKind>,
    pub plan: Option<Arc<Plan>>,
    pub snapshot: Option<String>,
    /// The number of extra source connections that the task may have open.
    #[serde(default)]
    pub reader_count: u32,
}

impl ExecutorState {
    pub fn begin_task(&mut self, task: &Task) {
        let (load_id, plan) = match &task.payload {
            TaskPayload::Write { plan: None, .. } => (self.load_id.take(), self.plan.clone()),
            TaskPayload::Write { plan: Some(plan), .. } | TaskPayload::Publish(plan) => {
                (Some(plan.load.get_id()), Some(plan.clone()))
            }
            TaskPayload::Open(load, _) => (Some(load.get_id()), None),
            TaskPayload::QueryCatalog(_)
            | TaskPayload::Inspect(..)
            | TaskPayload::Abort(_)
            | TaskPayload::Consume(_)
            | TaskPayload::Finalize(..)
            | TaskPayload::Evict => (None, None),
        };
        if plan.as_ref().map(|plan| &plan.plan_id) != self.plan.as_ref().map(|plan| &plan.plan_id) {
            self.snapshot = None;
        }
        self.run_id = task.run_id.clone();
        self.load_id = load_id;
        self.plan = plan;
        self.task_kind = Some(task.payload.get_kind());
    }

    pub fn end_task(&mut self, completion: &TaskCompletion) {
        self.task_kind = None;
        self.reader_count = 0;
        self.snapshot = completion.snapshot.clone();
        if let Ok(TaskOutput::Staged(plan)) = &completion.result {
            self.plan = Some(plan.clone());
        }
    }
}

/// A task without its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TaskKind {
    #[serde(rename = "Lookup")]
    QueryCatalog,
    Inspect,
    Open,
    Write(usize),
    Publish,
    /// Identified by its first partition.
    Consume(Partition),
    #[serde(rename = "Settle")]
    Abort,
    Evict,
}

impl TaskPayload {
    pub fn get_kind(&self) -> TaskKind {
        match self {
            Self::QueryCatalog(_) => TaskKind::QueryCatalog,
            Self::Inspect(..) => TaskKind::Inspect,
            Self::Open(..) => TaskKind::Open,
            Self::Write { split, .. } => TaskKind::Write(*split),
            Self::Publish(_) | Self::Finalize(..) => TaskKind::Publish,
            Self::Consume(assignment) => TaskKind::Consume(assignment.partitions[0].0),
            Self::Abort(_) => TaskKind::Abort,
            Self::Evict => TaskKind::Evict,
        }
    }
}

/// A task's request for extra source connections. They are returned by a later request, or when the task ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ReaderRequest {
    pub held_count: u32,
    pub desired_count: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToScheduler {
    Hello(WorkerHello),
    Heartbeat,
    /// The worker accepts no new tasks.
    Drain,
    Progress(ExecutorNumber, TaskProgress),
    /// Requests rate-limit permits for the given row count.
    AcquirePermits(ExecutorNumber, u64),
    RequestReaders(ExecutorNumber, ReaderRequest),
    TaskCompleted(ExecutorNumber, Box<TaskCompletion>),
    Closed(ExecutorNumber),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToWorker {
    /// Shows that the leader is alive, and carries the lease duration that both sides use.
    Heartbeat(Duration),
    /// Runs the task, first opening the executor if it is new.
    Run(ExecutorNumber, Box<Task>),
    /// The response to [`ToScheduler::AcquirePermits`], with the delay before the task may continue.
    GrantPermits(ExecutorNumber, Duration),
    /// The response to [`ToScheduler::RequestReaders`]. If it is below the held count, the task closes the surplus.
    GrantReaders(ExecutorNumber, u32),
    /// Cancels the executor's task, if it has one, and closes its connections.
    Close(ExecutorNumber),
    /// The worker has drained, or has lost its lease and must register again.
    Disconnect,
}
