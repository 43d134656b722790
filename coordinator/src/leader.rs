//! Runs a scheduler: supplies its clock, relays its messages and, if it has a store, persists its runs.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use futures::Stream;
use tailrace_config::RunRequest;
use tailrace_model::{Error, Result, RunAction, RunReport, RunSummary, RunUpdate, ToScheduler, ToWorker};
use tokio::sync::{Notify, mpsc, watch};

use crate::etcd::RunStore;
use crate::scheduler::{RunRecord, Scheduler, WorkerKey};

const TICK_INTERVAL: Duration = Duration::from_millis(50);
const UPDATE_INTERVAL: Duration = Duration::from_millis(250);
/// The ledger records what is loaded, so progress in etcd may lag. The save interval grows exponentially, which limits
/// the number of writes for a long run.
const FIRST_SAVE_DELAY: Duration = Duration::from_secs(2);
const SAVE_BACKOFF_FACTOR: f64 = 1.2;
/// How long the report of a run that is not persisted stays available to its caller.
const UNSTORED_REPORT_TTL: Duration = Duration::from_mins(1);

const SAMPLE_INTERVAL: Duration = Duration::from_secs(2);
const MAX_SAMPLES: usize = 900;

pub(crate) type CommandSender = mpsc::UnboundedSender<ToWorker>;

pub struct Leader {
    state: Mutex<LeaderState>,
    /// Locked while a run is added or removed, so that the scheduler and etcd apply those changes in the same order.
    store: tokio::sync::Mutex<Option<RunStore>>,
    clock_origin: (Instant, Duration),
    run_finished: Notify,
    run_removed: watch::Sender<()>,
}

#[derive(Default)]
pub(crate) struct LeaderState {
    pub scheduler: Scheduler,
    worker_senders: HashMap<WorkerKey, CommandSender>,
    last_worker_key: WorkerKey,
    last_attempt_epoch: Duration,
    unstored_reports: HashMap<String, (Instant, RunReport)>,
    /// By run id: the run's age and its number of catalog responses when it was last saved.
    last_saves: HashMap<String, (Duration, usize)>,
    pub throughput: Throughput,
}

/// The cluster's recent throughput, in rows per second.
#[derive(Default)]
pub(crate) struct Throughput {
    /// The time of the last sample, and the highest row count up to that time.
    last_sample: Option<(Duration, u64)>,
    pub rates: VecDeque<(u64, u64)>,
}

impl Throughput {
    /// The row count decreases when a task is lost. Using its maximum avoids counting the retried rows twice.
    fn record_sample(&mut self, now: Duration, rows: impl FnOnce() -> u64) {
        let (sampled_at, previous_rows) = *self.last_sample.get_or_insert((now, 0));
        if now >= sampled_at + SAMPLE_INTERVAL {
            let rows = rows().max(previous_rows);
            self.rates.drain(..self.rates.len().saturating_sub(MAX_SAMPLES - 1));
            let rate = (rows - previous_rows) as f64 / (now - sampled_at).as_secs_f64();
            self.rates.push_back((now.as_secs(), rate as u64));
            self.last_sample = Some((now, rows));
        }
    }
}

impl Leader {
    pub fn new_local() -> Self {
        Self::new(None)
    }

    fn new(store: Option<RunStore>) -> Self {
        let clock_origin = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        let state = LeaderState { scheduler: Scheduler::new(clock_origin.1), ..LeaderState::default() };
        let run_removed = watch::Sender::new(());
        Self { state: state.into(), store: store.into(), clock_origin, run_finished: Notify::new(), run_removed }
    }

    /// Resumes the store's unfinished runs once all of `worker_ids` have reconnected or `timeout` has expired.
    pub(crate) async fn recover(store: RunStore, worker_ids: Vec<String>, timeout: Duration) -> Result<Self> {
        let runs = store.load_unfinished_runs().await?;
        let leader = Self::new(Some(store));
        let restore = move || {
            leader.update_state(|state| {
                runs.into_iter().for_each(|record| state.scheduler.start_run(record, true));
                // The timeout starts after the runs are restored, since workers cannot connect earlier.
                state.scheduler.set_time(leader.now());
                state.scheduler.wait_for_workers(worker_ids, timeout);
            });
            leader
        };
        tokio::task::spawn_blocking(restore).await.map_err(|error| Error::permanent(error.to_string()))
    }

    fn now(&self) -> Duration {
        self.clock_origin.1 + self.clock_origin.0.elapsed()
    }

    pub(crate) fn lock_state(&self) -> MutexGuard<'_, LeaderState> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        state.scheduler.set_time(self.now());
        state
    }

    pub(crate) fn update_state<T>(&self, action: impl FnOnce(&mut LeaderState) -> T) -> T {
        let mut state = self.lock_state();
        let result = action(&mut state);
        for (worker, message) in state.scheduler.poll_commands() {
            state.worker_senders.get(&worker).map(|sender| sender.send(message));
        }
        if !state.scheduler.finished_runs.is_empty() {
            self.run_finished.notify_one();
        }
        result
    }

    /// Ticks the scheduler and persists its runs. Returns only when the store fails.
    pub async fn run_scheduler_loop(&self) -> Error {
        let tick = async {
            loop {
                tokio::time::sleep(TICK_INTERVAL).await;
                self.update_state(|LeaderState { scheduler, throughput, .. }| {
                    scheduler.tick();
                    throughput.record_sample(self.now(), || scheduler.count_rows_read());
                });
            }
        };
        let persist = async {
            loop {
                let _ = tokio::time::timeout(TICK_INTERVAL, self.run_finished.notified()).await;
                if let Err(error) = self.persist_runs().await {
                    return error;
                }
            }
        };
        tokio::select! { never = tick => never, error = persist => error }
    }

    /// A run's final state is persisted before any watcher is notified.
    async fn persist_runs(&self) -> Result<()> {
        let mut store = self.store.lock().await;
        let next_finished = || self.lock_state().scheduler.peek_finished_run();
        while let Some(record) = next_finished() {
            let is_stored = save_if_load(&mut store, &record).await?;
            let mut state = self.lock_state();
            let RunSummary { run_id, state: outcome, rows, .. } = record.report.summary.clone();
            tracing::info!(run = run_id, rows, "run {outcome}");
            state.scheduler.remove_run(&run_id);
            state.last_saves.remove(&run_id);
            state.unstored_reports.remove(&run_id);
            state.unstored_reports.retain(|_, (finished_at, _)| finished_at.elapsed() < UNSTORED_REPORT_TTL);
            state.unstored_reports.extend((!is_stored).then(|| (run_id, (Instant::now(), record.report))));
            drop(state);
            self.run_removed.send_replace(());
        }
        if let Some(store) = store.as_mut() {
            store.check_no_write_error()?;
            for record in self.collect_runs_to_save() {
                store.save_run(&record).await?;
            }
        }
        Ok(())
    }

    fn collect_runs_to_save(&self) -> Vec<RunRecord> {
        let LeaderState { scheduler, last_saves, .. } = &mut *self.lock_state();
        let loads = scheduler.list_run_ages().filter(|(request, ..)| request.action == RunAction::Load);
        let mut records = Vec::new();
        for (request, age, response_count) in loads {
            let (last_age, last_count) = last_saves.get(&request.run_id).copied().unwrap_or_default();
            if response_count != last_count || age > last_age.mul_f64(SAVE_BACKOFF_FACTOR) + FIRST_SAVE_DELAY {
                last_saves.insert(request.run_id.clone(), (age, response_count));
                records.extend(scheduler.build_run_record(&request.run_id));
            }
        }
        records
    }

    /// `request` has passed [`RunRequest::validate`].
    pub async fn submit_run(&self, request: RunRequest) -> Result<()> {
        let mut store = self.store.lock().await;
        let run_id = request.run_id.clone();
        if let Some(active_request) = self.lock_state().scheduler.get_request(&run_id) {
            let message = format!("the run {run_id} is already running with other options; wait for it to end");
            return match active_request.compute_fingerprint() == request.compute_fingerprint() {
                true if *active_request == request => Ok(()),
                true => Err(Error::usage(message)),
                false => Err(RunRequest::run_id_conflict_error(&run_id)),
            };
        }
        let stored_fingerprint = store.as_ref().and_then(|store| store.get_fingerprint(&run_id));
        if stored_fingerprint.is_some_and(|fingerprint| fingerprint != request.compute_fingerprint()) {
            return Err(RunRequest::run_id_conflict_error(&run_id));
        }
        // The attempt epoch identifies an attempt, so it must be strictly increasing.
        let attempt_epoch = self.update_state(|state| {
            state.last_attempt_epoch = self.now().max(state.last_attempt_epoch + Duration::from_millis(1));
            state.last_attempt_epoch
        });
        let record = RunRecord::new(request, attempt_epoch);
        save_if_load(&mut store, &record).await?;
        tracing::info!(run = run_id, "run submitted");
        self.update_state(|state| state.scheduler.start_run(record, false));
        Ok(())
    }

    /// Returns `false` if no run has the id `run_id`.
    pub async fn cancel_run(&self, run_id: &str) -> Result<bool> {
        let mut store = self.store.lock().await;
        let Some(record) = self.lock_state().scheduler.build_run_record(run_id) else {
            return Ok(store.as_ref().is_some_and(|store| store.get_fingerprint(run_id).is_some()));
        };
        save_if_load(&mut store, &RunRecord { is_cancelled: true, ..record }).await?;
        self.update_state(|state| state.scheduler.cancel_run(run_id));
        Ok(true)
    }

    pub(crate) async fn load_run(&self, run_id: &str) -> Result<Option<RunRecord>> {
        let Some(store) = &*self.store.lock().await else { return Ok(None) };
        store.load_run(run_id).await
    }

    pub(crate) async fn get_run_update(&self, run_id: &str, version: u64) -> Result<Option<RunUpdate>> {
        let in_memory = {
            let state = self.lock_state();
            let update = state.scheduler.get_run_update(run_id, version);
            update.or_else(|| Some(state.unstored_reports.get(run_id)?.1.clone().into()))
        };
        match in_memory {
            None => Ok(self.load_run(run_id).await?.map(|record| record.report.into())),
            update => Ok(update),
        }
    }

    /// Streams the run's updates until it finishes. The stream is empty if `run_id` is unknown.
    pub fn watch_run(self: Arc<Self>, run_id: String) -> impl Stream<Item = Result<RunUpdate>> {
        let start = (self.run_removed.subscribe(), self, run_id, None);
        futures::stream::try_unfold(Some(start), async |watch| {
            let Some((mut run_removed, leader, run_id, version)) = watch else { return Ok(None) };
            if version.is_some() {
                let removal = run_removed.wait_for(|()| leader.lock_state().scheduler.get_request(&run_id).is_none());
                let _ = tokio::time::timeout(UPDATE_INTERVAL, removal).await;
            }
            let Some(update) = leader.get_run_update(&run_id, version.unwrap_or(0)).await? else { return Ok(None) };
            let is_running = !update.summary.state.is_final();
            let next = is_running.then_some((run_removed, leader, run_id, Some(update.version)));
            Ok(Some((update, next)))
        })
    }

    /// Returns the `limit` newest runs, newest first, and then any older active runs that follow a topic.
    pub(crate) async fn list_runs(&self, limit: usize) -> Vec<RunSummary> {
        let mut runs = self.store.lock().await.as_ref().map(|store| store.list_summaries(limit)).unwrap_or_default();
        let active: HashMap<_, _> =
            self.lock_state().scheduler.list_summaries().map(|run| (run.run_id.clone(), run)).collect();
        runs.iter_mut().for_each(|run| active.get(&run.run_id).into_iter().for_each(|active| run.clone_from(active)));
        // A run that follows a topic is long-lived, so it is often not among the `limit` newest.
        let is_older = |run: &RunSummary| run.is_following() && runs.iter().all(|listed| listed.run_id != run.run_id);
        let older: Vec<_> = active.into_values().filter(is_older).collect();
        [runs, older].concat()
    }

    /// Returns the key that identifies the worker in [`Self::handle_event`] and [`Self::handle_worker_lost`].
    pub fn register_worker(&self, commands: mpsc::UnboundedSender<ToWorker>) -> WorkerKey {
        let mut state = self.lock_state();
        state.last_worker_key += 1;
        let key = state.last_worker_key;
        state.worker_senders.insert(key, commands);
        key
    }

    pub fn handle_event(&self, worker: WorkerKey, message: ToScheduler) {
        self.update_state(|state| state.scheduler.handle_event(worker, message));
    }

    pub(crate) fn handle_worker_lost(&self, worker: WorkerKey) {
        self.update_state(|state| {
            state.worker_senders.remove(&worker);
            state.scheduler.handle_worker_lost(worker);
        });
    }
}

/// Returns whether `record` was saved. Only loads are: any other run has a waiting caller, which can resubmit it.
async fn save_if_load(store: &mut Option<RunStore>, record: &RunRecord) -> Result<bool> {
    let Some(store) = store.as_mut().filter(|_| record.request.action == RunAction::Load) else { return Ok(false) };
    store.save_run(record).await.map(|()| true)
}
