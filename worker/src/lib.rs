//! A worker: it runs the scheduler's tasks in executors, and keeps them running during a leader failover.

mod capture;
mod cluster;
mod executor;
mod inspect;
mod load;
mod parallel_read;
mod sessions;
mod topic;
mod verify;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use executor::Executor;
use tailrace_config::Connections;
use tailrace_connector_api::Connector;
use tailrace_model::{ExecutorNumber, ProcessMetrics, ToScheduler, ToWorker, WorkerHello, ids, protocol};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};

/// How long [`Worker::reset_state`] waits for the executors to close.
const EXECUTOR_CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// Once it is `true`, the worker accepts no more tasks.
pub type DrainFlag = watch::Receiver<bool>;

pub struct WorkerConfig {
    pub name: String,
    pub slots: u32,
    /// The URL at which Flight clients reach this worker.
    pub flight_url: String,
    pub connections: Connections,
    /// By URL scheme.
    pub connectors: BTreeMap<&'static str, Arc<dyn Connector>>,
}

/// The worker's end of its connection to a scheduler.
pub struct SchedulerChannel {
    pub to_scheduler: mpsc::UnboundedSender<ToScheduler>,
    pub from_scheduler: mpsc::UnboundedReceiver<ToWorker>,
}

#[derive(PartialEq)]
pub enum DisconnectReason {
    ConnectionLost,
    Dismissed,
}

pub struct Worker {
    config: Arc<WorkerConfig>,
    id: String,
    executors: BTreeMap<ExecutorNumber, Executor>,
    /// Events from executors, which are buffered here while there is no leader.
    events: (mpsc::UnboundedSender<ToScheduler>, mpsc::UnboundedReceiver<ToScheduler>),
    activity: watch::Sender<ProcessMetrics>,
}

impl Worker {
    pub fn new(config: WorkerConfig, activity: watch::Sender<ProcessMetrics>) -> Self {
        let events = mpsc::unbounded_channel();
        Self { config: Arc::new(config), id: generate_worker_id(), executors: BTreeMap::new(), events, activity }
    }

    /// Serves one scheduler until `channel` disconnects.
    pub async fn serve_scheduler(&mut self, channel: SchedulerChannel, mut draining: DrainFlag) -> DisconnectReason {
        let SchedulerChannel { to_scheduler, mut from_scheduler } = channel;
        let send_event = |message| drop(to_scheduler.send(message));
        send_event(ToScheduler::Hello(self.build_hello()));
        self.executors.values().filter_map(|executor| executor.pending_request.clone()).for_each(send_event);
        draining.mark_changed();
        // A scheduler in the same process sends no heartbeats, and needs none.
        let mut lease_deadline = None;
        loop {
            tokio::select! {
                biased;
                () = sleep_until(lease_deadline.unwrap_or_else(Instant::now)), if lease_deadline.is_some() => return DisconnectReason::ConnectionLost,
                Ok(()) = draining.changed() => if *draining.borrow() { send_event(ToScheduler::Drain) },
                command = from_scheduler.recv() => match command {
                    None => return DisconnectReason::ConnectionLost,
                    Some(ToWorker::Disconnect) => return DisconnectReason::Dismissed,
                    Some(ToWorker::Heartbeat(lease)) => {
                        lease_deadline = Some(Instant::now() + lease);
                        send_event(ToScheduler::Heartbeat);
                    }
                    Some(command) => self.handle_command(command),
                },
                Some(event) = self.events.1.recv() => {
                    self.record_event(&event);
                    send_event(event);
                }
            }
        }
    }

    /// Cancels every task, closes every connection, and generates a new worker id.
    pub async fn reset_state(&mut self) {
        self.executors.values_mut().for_each(Executor::close);
        let deadline = Instant::now() + EXECUTOR_CLOSE_TIMEOUT;
        while !self.executors.is_empty()
            && let Ok(Some(event)) = tokio::time::timeout_at(deadline, self.events.1.recv()).await
        {
            self.record_event(&event);
        }
        self.executors.clear();
        self.update_busy_slots();
        self.id = generate_worker_id();
    }

    fn build_hello(&self) -> WorkerHello {
        WorkerHello {
            version: protocol::PROTOCOL_VERSION,
            id: self.id.clone(),
            name: self.config.name.clone(),
            slots: self.config.slots,
            flight_url: self.config.flight_url.clone(),
            limits: self.config.connections.get_limits(),
            executors: self.executors.values().filter_map(Executor::get_reported_state).collect(),
        }
    }

    fn handle_command(&mut self, command: ToWorker) {
        match command {
            ToWorker::Run(number, task) => {
                let existing = self.executors.remove(&number);
                let executor = existing.unwrap_or_else(|| Executor::open(self, number, task.route.clone()));
                self.executors.entry(number).or_insert(executor).submit_task(*task);
            }
            ToWorker::GrantPermits(number, _) | ToWorker::GrantReaders(number, _) => {
                self.executors.get_mut(&number).into_iter().for_each(|executor| executor.forward_grant(command.clone()))
            }
            ToWorker::Close(number) => self.executors.get_mut(&number).into_iter().for_each(Executor::close),
            ToWorker::Heartbeat(_) | ToWorker::Disconnect => {}
        }
        self.update_busy_slots();
    }

    fn record_event(&mut self, event: &ToScheduler) {
        use ToScheduler::{AcquirePermits, Closed, Drain, Heartbeat, Hello, Progress, RequestReaders, TaskCompleted};
        match event {
            Closed(number) => drop(self.executors.remove(number)),
            Progress(number, _) | AcquirePermits(number, _) | RequestReaders(number, _) | TaskCompleted(number, _) => {
                self.executors.get_mut(number).into_iter().for_each(|executor| executor.record_event(event));
            }
            Hello(_) | Heartbeat | Drain => {}
        }
        if let TaskCompleted(_, done) = event {
            self.activity.send_modify(|activity| activity.task_metrics += done.metrics);
        }
        self.update_busy_slots();
    }

    fn update_busy_slots(&self) {
        let busy_slots = self.executors.values().filter(|executor| executor.is_busy()).count();
        self.activity.send_modify(|activity| activity.busy_slots = busy_slots);
    }
}

/// The id is short, since it shares a session's 63-byte `application_name` with a load's id and attempt epoch.
fn generate_worker_id() -> String {
    ids::generate_random_hex(6)
}
