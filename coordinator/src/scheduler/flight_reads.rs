//! A Flight client's read: a load in which each split is read on demand, by the worker that the client connects to.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tailrace_model::{Error, Plan, Result, RunAction};

use super::{ExecutionKey, Scheduler, StagingState, TableExecution, WorkerKey};

/// A read fails, and releases its snapshot, if the client requests no split for this long.
const READ_IDLE_TIMEOUT: Duration = Duration::from_mins(5);

#[derive(Default)]
pub struct SplitRequests {
    /// By split: the worker from which the client has requested it.
    pub workers: BTreeMap<usize, WorkerKey>,
    pub last_active_at: Duration,
}

impl TableExecution {
    /// Returns the worker of each pending split request, in dispatch order.
    pub fn list_requested_workers(&self) -> impl Iterator<Item = WorkerKey> {
        self.staging().into_iter().flat_map(|staging| {
            let requests = staging.split_requests.iter();
            requests.flat_map(|requests| staging.pending_splits.keys().map(|split| requests.workers[split]))
        })
    }
}

impl Scheduler {
    fn find_flight_read(&self, run_id: &str) -> Option<ExecutionKey> {
        let run = &self.runs[self.run_keys.get(run_id)?];
        run.tables.first().copied().filter(|_| run.request.action == RunAction::Stream)
    }

    /// Returns the read's plan and the Flight URLs to distribute its splits over, or `None` until it is planned.
    pub fn get_read_endpoints(&self, run_id: &str) -> Option<(Arc<Plan>, Vec<String>)> {
        let execution = &self.executions[&self.find_flight_read(run_id)?];
        let staging = execution.staging()?;
        let mut workers = Vec::from_iter(self.pool.workers.keys().copied());
        // Snapshot holders come first, since there may be no free connection, or the snapshot may not be shareable.
        let holds_snapshot = |worker: &WorkerKey| staging.snapshot_holders.keys().any(|key| key.worker == *worker);
        workers.retain(|worker| holds_snapshot(worker) || self.pool.can_serve(*worker, &execution.route));
        workers.sort_by_key(|worker| !holds_snapshot(worker));
        workers.truncate(self.pool.get_route_capacity(&execution.route) as usize);
        let urls: Vec<_> = workers.iter().map(|worker| self.pool.workers[worker].flight_url.clone()).collect();
        (!urls.is_empty()).then(|| (staging.plan.clone(), urls))
    }

    /// Schedules `split` on the worker whose Flight URL is `url`.
    pub fn request_split(&mut self, run_id: &str, split: usize, url: &str) -> Result<()> {
        let read_ended_error = || Error::permanent("that read has ended; start again from get_flight_info");
        let worker = self.pool.workers.iter().find(|(_, worker)| worker.flight_url == url).map(|(key, _)| *key);
        let worker = worker.ok_or_else(|| Error::transient("this worker has not joined the leader"))?;
        let key = self.find_flight_read(run_id).ok_or_else(read_ended_error)?;
        let now = self.now;
        let staging = self.execution_mut(key).staging_mut().ok_or_else(read_ended_error)?;
        let split_requests = staging.split_requests.as_mut().expect("a Flight read has split requests");
        if split >= staging.plan.source.splits.len() || split_requests.workers.contains_key(&split) {
            return Err(Error::usage("that ticket has been used; each endpoint is read once"));
        }
        split_requests.workers.insert(split, worker);
        split_requests.last_active_at = now;
        staging.pending_splits.insert(split, false);
        self.requeue_execution(key);
        Ok(())
    }

    pub(super) fn fail_idle_flight_reads(&mut self) {
        let now = self.now;
        let reads = self.runs.values().filter(|run| run.request.action == RunAction::Stream);
        for key in reads.flat_map(|run| run.tables.clone()).collect::<Vec<_>>() {
            let execution = self.execution_mut(key);
            let is_active = !execution.busy_executors.is_empty();
            let Some(StagingState { split_requests: Some(requests), .. }) = execution.staging_mut() else { continue };
            if is_active {
                requests.last_active_at = now;
            } else if now > requests.last_active_at + READ_IDLE_TIMEOUT {
                let error = Error::permanent("nothing was read for five minutes; start again from get_flight_info");
                self.fail_execution(key, error);
            }
        }
    }
}
