//! An executor: one thread with its own runtime, so that a row is transferred from source to target on one core.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::FutureExt;
use tailrace_connector_api::TaskMeter;
use tailrace_model::{
    Error, ExecutorNumber, ExecutorState, ReaderRequest, Route, Task, TaskCompletion, TaskKind, TaskMetrics,
    TaskPayload, TaskProgress, ToScheduler, ToWorker,
};
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::sync::oneshot;
use tracing::Instrument;

use crate::Worker;
use crate::load::TaskContext;
use crate::sessions::ExecutorSessions;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

/// The worker's handle to an executor thread.
pub struct Executor {
    state: ExecutorState,
    /// The request for permits or readers that has no response yet, which a new leader must be sent again.
    pub pending_request: Option<ToScheduler>,
    task_sender: mpsc::UnboundedSender<Task>,
    grant_sender: mpsc::UnboundedSender<ToWorker>,
    /// Dropped to close the executor.
    shutdown_sender: Option<oneshot::Sender<()>>,
}

impl Executor {
    pub fn open(worker: &Worker, number: ExecutorNumber, route: Route) -> Self {
        let (task_sender, task_receiver) = mpsc::unbounded_channel();
        let (grant_sender, grant_receiver) = mpsc::unbounded_channel();
        let (shutdown_sender, shutdown_receiver) = oneshot::channel();
        let grant_receiver = Arc::new(grant_receiver.into());
        let events = worker.events.0.clone();
        let event_sender = EventSender { number, events, grant_receiver, progress: Arc::default() };
        let mut sessions = ExecutorSessions::new(worker.config.clone(), worker.id.clone(), route.clone());
        let close_guard = CloseGuard(event_sender.clone());
        let spawned = std::thread::Builder::new().spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let runtime = runtime.expect("cannot create the executor's runtime");
            runtime.block_on(async {
                tokio::select! {
                    biased;
                    _ = shutdown_receiver => {}
                    () = run_tasks(&mut sessions, &event_sender, task_receiver) => {}
                }
                sessions.close().await;
            });
            // Dropped before the runtime, whose drop waits for its blocking tasks.
            drop(close_guard);
        });
        if let Err(error) = spawned {
            tracing::error!("cannot start an executor thread: {error}");
        }
        let run_id = String::new();
        let state = ExecutorState {
            number,
            route,
            run_id,
            load_id: None,
            task_kind: None,
            plan: None,
            snapshot: None,
            reader_count: 0,
        };
        Self { state, pending_request: None, task_sender, grant_sender, shutdown_sender: Some(shutdown_sender) }
    }

    pub fn submit_task(&mut self, task: Task) {
        self.state.begin_task(&task);
        let _ = self.task_sender.send(task);
    }

    pub fn record_event(&mut self, event: &ToScheduler) {
        match event {
            ToScheduler::AcquirePermits(..) => self.pending_request = Some(event.clone()),
            ToScheduler::RequestReaders(_, request) => {
                self.pending_request = Some(event.clone());
                self.state.reader_count = request.held_count;
            }
            ToScheduler::Progress(_, TaskProgress { snapshot: Some(id), .. }) => self.state.snapshot = Some(id.clone()),
            ToScheduler::TaskCompleted(_, done) => {
                self.pending_request = None;
                self.state.end_task(done);
            }
            _ => {}
        }
    }

    pub fn forward_grant(&mut self, grant: ToWorker) {
        if let (Some(_), ToWorker::GrantReaders(_, granted_count)) = (self.pending_request.take(), &grant) {
            self.state.reader_count = self.state.reader_count.max(*granted_count);
        }
        let _ = self.grant_sender.send(grant);
    }

    pub fn close(&mut self) {
        self.shutdown_sender = None;
    }

    pub fn is_busy(&self) -> bool {
        self.state.task_kind.is_some()
    }

    /// Returns the state to report to a new leader, or `None` if the executor is closing.
    pub fn get_reported_state(&self) -> Option<ExecutorState> {
        self.shutdown_sender.as_ref().map(|_| self.state.clone())
    }
}

#[derive(Clone)]
pub struct EventSender {
    number: ExecutorNumber,
    events: mpsc::UnboundedSender<ToScheduler>,
    grant_receiver: Arc<tokio::sync::Mutex<UnboundedReceiver<ToWorker>>>,
    progress: Arc<Mutex<TaskProgress>>,
}

impl EventSender {
    fn send_event(&self, event: ToScheduler) {
        let _ = self.events.send(event);
    }

    pub fn update_progress(&self, update: impl FnOnce(&mut TaskProgress)) -> TaskProgress {
        let mut progress = self.progress.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        update(&mut progress);
        progress.clone()
    }

    pub fn report_progress(&self, update: impl FnOnce(&mut TaskProgress)) {
        self.send_event(ToScheduler::Progress(self.number, self.update_progress(update)));
    }

    /// Waits until the connections' `max_rows_per_second` permits `row_count` rows.
    pub async fn acquire_permits(&self, row_count: usize) {
        self.send_event(ToScheduler::AcquirePermits(self.number, row_count as u64));
        if let Some(ToWorker::GrantPermits(_, delay)) = self.receive_grant().await {
            tokio::time::sleep(delay).await;
        }
    }

    /// Returns the number of extra source connections that the task may have open.
    pub async fn request_readers(&self, request: ReaderRequest) -> u32 {
        self.send_event(ToScheduler::RequestReaders(self.number, request));
        if let Some(ToWorker::GrantReaders(_, granted_count)) = self.receive_grant().await { granted_count } else { 0 }
    }

    async fn receive_grant(&self) -> Option<ToWorker> {
        self.grant_receiver.lock().await.recv().await
    }
}

/// Sends `Closed` on drop, even if the thread panics or never starts, so that the scheduler does not wait indefinitely.
struct CloseGuard(EventSender);

impl Drop for CloseGuard {
    fn drop(&mut self) {
        self.0.send_event(ToScheduler::Closed(self.0.number));
    }
}

async fn run_tasks(sessions: &mut ExecutorSessions, event_sender: &EventSender, mut tasks: UnboundedReceiver<Task>) {
    while let Some(task) = tasks.recv().await {
        let span = create_task_span(&task, sessions);
        let done = execute_task(sessions, event_sender, &task).instrument(span).await;
        event_sender.send_event(ToScheduler::TaskCompleted(event_sender.number, Box::new(done)));
        if task.payload == TaskPayload::Evict {
            break;
        }
    }
}

fn create_task_span(task: &Task, sessions: &ExecutorSessions) -> tracing::Span {
    let load = match &task.payload {
        TaskPayload::QueryCatalog(_) | TaskPayload::Consume(_) | TaskPayload::Evict => None,
        TaskPayload::Inspect(load, _) | TaskPayload::Open(load, _) | TaskPayload::Abort(load) => Some(&**load),
        TaskPayload::Write { plan, .. } => plan.as_ref().or(sessions.plan.as_ref()).map(|plan| &plan.load),
        TaskPayload::Publish(plan) | TaskPayload::Finalize(plan, _) => Some(&plan.load),
    };
    let split = if let TaskKind::Write(split) = task.payload.get_kind() { Some(split) } else { None };
    tracing::info_span!("task", run = task.run_id, table = load.map(|load| load.table.into.to_string()), split)
}

async fn execute_task(sessions: &mut ExecutorSessions, event_sender: &EventSender, task: &Task) -> TaskCompletion {
    let started_at = Instant::now();
    let meter = Arc::new(TaskMeter::default());
    let stall_timeout = sessions.get_stall_timeout();
    event_sender.update_progress(|progress| *progress = TaskProgress::default());
    // Discards grants that arrived after their task finished, so that this task cannot use them.
    while event_sender.grant_receiver.lock().await.try_recv().is_ok() {}
    let work = AssertUnwindSafe(async {
        let result = TaskContext { sessions, task, event_sender, meter: &meter }.run_task().await;
        (result, meter.get_metrics(started_at), sessions.retain_or_release_snapshot().await)
    });
    let outcome = tokio::select! {
        biased;
        outcome = work.catch_unwind() => outcome.map_err(|_| Error::permanent("internal error: the task panicked; see the worker's log")),
        stall_error = monitor_progress(event_sender, &meter, stall_timeout) => Err(stall_error),
    };
    if outcome.is_err() {
        sessions.close().await;
    }
    sessions.close_extra_sources().await;
    let (result, metrics, snapshot) = outcome.unwrap_or_else(|error| (Err(error), meter.get_metrics(started_at), None));
    let step = task.payload.get_kind();
    let seconds = started_at.elapsed().as_secs_f64();
    match &result {
        Ok(_) => tracing::info!(?step, rows = metrics.row_count, seconds, "done"),
        Err(error) => tracing::info!(?step, kind = ?error.kind, seconds, "failed: {error}"),
    }
    let notes = meter.take_notes();
    TaskCompletion { result, snapshot, metrics, notes, broken_session_ids: sessions.take_broken_ids() }
}

/// Reports progress periodically. Returns an error once no row has been read or sent for `stall_timeout`.
async fn monitor_progress(event_sender: &EventSender, meter: &TaskMeter, stall_timeout: Duration) -> Error {
    let mut last_counts = (0, 0);
    let mut last_progress_at = Instant::now();
    while last_progress_at.elapsed() < stall_timeout {
        tokio::time::sleep(PROGRESS_INTERVAL).await;
        let TaskMetrics { row_count, byte_count, .. } = meter.get_metrics(last_progress_at);
        if std::mem::replace(&mut last_counts, (row_count, byte_count)) != last_counts {
            last_progress_at = Instant::now();
            event_sender.report_progress(|progress| progress.rows = row_count);
        }
    }
    Error::permanent(format!(
        "no row moved for {} seconds; check the databases for blocked queries, or raise the connections' `stall_timeout`",
        stall_timeout.as_secs()
    ))
}
