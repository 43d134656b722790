//! Starts a run: its catalog requests, its tables and the dependencies among them.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use tailrace_config::{JobExpansion, RunRequest};
use tailrace_model::{
    CatalogResponse, Error, ErrorKind, ExecutionState, Load, Result, Route, RunAction, RunReport, RunSummary,
    TableName, TableReport, TableSpec, TaskPayload, normalize_name,
};

use super::{ExecutionKey, ExecutionPhase, Scheduler, TableExecution};

pub type RunKey = u64;

/// The state that another leader needs to resume a run.
#[derive(Clone, Debug, Default)]
pub struct RunRecord {
    pub request: Arc<RunRequest>,
    /// The databases' responses for `tables_from` and wildcards, so that a resumed run has the same tables.
    pub catalog_responses: Arc<Vec<CatalogResponse>>,
    /// When the run was accepted, in milliseconds since the Unix epoch.
    pub attempt_epoch: u64,
    pub is_cancelled: bool,
    pub report: RunReport,
}

impl RunRecord {
    pub fn new(request: RunRequest, now: Duration) -> Self {
        let run_id = request.run_id.clone();
        let job = request.job.name.clone();
        let started_at = humantime::format_rfc3339_millis(UNIX_EPOCH + now).to_string();
        let summary = RunSummary { run_id, job, state: ExecutionState::Running, started_at, ..RunSummary::default() };
        let report = RunReport { summary, tables: Vec::new() };
        Self { request: Arc::new(request), attempt_epoch: now.as_millis() as u64, report, ..Self::default() }
    }
}

#[derive(Default)]
pub struct RunState {
    pub request: Arc<RunRequest>,
    pub catalog_responses: Arc<Vec<CatalogResponse>>,
    pub attempt_epoch: u64,
    pub is_cancelled: bool,
    pub summary: RunSummary,
    pub tables: Vec<ExecutionKey>,
    /// The executions that are not tables: catalog requests and the topic consumer.
    pub auxiliary_executions: Vec<ExecutionKey>,
    /// The auxiliary execution that consumes the run's topic or log.
    pub consumer: Option<ExecutionKey>,
    /// When a batch last updated `summary.capture`.
    pub capture_reported_at: Option<Duration>,
    /// For a capture: the job's tables that `--table` excludes.
    pub excluded_loads: Vec<Arc<Load>>,
    /// Populated only for a run recovered from another leader, whose executors report load ids. A load id is unique
    /// only within its target connection, so the key includes that connection.
    pub executions_by_load: HashMap<(String, Option<String>), ExecutionKey>,
    pub unfinished_count: usize,
    /// The number of busy executors. `last_scheduled` is the sequence number of the run's last assignment.
    pub busy_executor_count: usize,
    pub last_scheduled: u64,
    /// The number of loads that are writing splits. `deferred_loads` are waiting to do so.
    pub staging_count: u32,
    pub deferred_loads: VecDeque<ExecutionKey>,
    expansion: Option<JobExpansion>,
    is_recovered: bool,
}

impl RunState {
    pub fn list_executions(&self) -> impl DoubleEndedIterator<Item = &ExecutionKey> {
        self.auxiliary_executions.iter().chain(&self.tables)
    }

    pub fn get_age(&self, now: Duration) -> Duration {
        now.saturating_sub(Duration::from_millis(self.attempt_epoch))
    }
}

impl Scheduler {
    /// Starts a new run or, if `is_recovered`, resumes one whose tables may be ahead of their stored reports.
    pub fn start_run(&mut self, record: RunRecord, is_recovered: bool) {
        let RunRecord { request, catalog_responses, attempt_epoch, is_cancelled, report } = record;
        let run_key = self.next_sequence_number();
        let run_id = request.run_id.clone();
        let expansion = request.validate().and_then(|mut expansion| {
            catalog_responses.iter().try_for_each(|response| expansion.apply_catalog_response(response.clone()))?;
            Ok(expansion)
        });
        let summary = report.summary;
        let run = RunState { request, catalog_responses, attempt_epoch, summary, is_recovered, ..RunState::default() };
        self.runs.insert(run_key, run);
        self.run_keys.insert(run_id.clone(), run_key);
        self.expand_job(run_key, expansion, report.tables);
        if is_cancelled {
            self.cancel_run(&run_id);
        }
    }

    pub(super) fn add_execution(&mut self, execution: TableExecution) -> ExecutionKey {
        let key = self.next_sequence_number();
        self.run_mut(execution.run).unfinished_count += 1;
        self.executions.insert(key, TableExecution { report_version: key, ..execution });
        key
    }

    pub(super) fn handle_catalog_response(&mut self, execution_key: ExecutionKey, response: CatalogResponse) {
        let run_key = self.executions[&execution_key].run;
        let run = self.run_mut(run_key);
        let mut expansion = run.expansion.take().expect("a run with a pending catalog request has an expansion");
        Arc::make_mut(&mut run.catalog_responses).push(response.clone());
        self.expand_job(run_key, expansion.apply_catalog_response(response).map(|()| expansion), Vec::new());
        self.finish_execution(execution_key, ExecutionState::Succeeded, None);
    }

    fn expand_job(&mut self, run_key: RunKey, expansion: Result<JobExpansion>, saved_reports: Vec<TableReport>) {
        let result = expansion.and_then(|expansion| {
            let Some(catalog_request) = expansion.next_catalog_request() else {
                let request = self.runs[&run_key].request.clone();
                let tables = expansion.select_tables(&request.tables)?;
                if request.action == RunAction::DropCapture && tables.is_empty() {
                    return Err(Error::usage("`state drop-capture` needs at least one active table in the job"));
                }
                if request.job.capture.is_some() && !request.tables.is_empty() {
                    let selected: HashSet<_> = tables.iter().map(|(table, _)| table.get_capture_key()).collect();
                    let fingerprint = request.compute_fingerprint();
                    let all_tables = expansion.select_tables(&[])?.into_iter().map(|(table, _)| table);
                    let excluded = all_tables.filter(|table| !selected.contains(&table.get_capture_key()));
                    let loads = excluded.map(|table| build_load(&request, &fingerprint, table));
                    self.run_mut(run_key).excluded_loads = loads.collect();
                }
                self.add_tables(run_key, tables, saved_reports);
                return Ok(());
            };
            let route = Route { source: Some(normalize_name(catalog_request.connection())), target: None };
            let execution = self.add_execution(TableExecution::new(run_key, route, None, TableReport::default()));
            let run = self.run_mut(run_key);
            run.auxiliary_executions.push(execution);
            run.expansion = Some(expansion);
            self.enter_phase(execution, ExecutionPhase::SingleTask(TaskPayload::QueryCatalog(catalog_request)));
            Ok(())
        });
        if let Err(error) = result {
            let summary = &mut self.run_mut(run_key).summary;
            summary.refused = error.kind == ErrorKind::Usage;
            summary.error = Some(error.message);
        }
        self.finish_run_if_done(run_key);
    }

    fn add_tables(&mut self, run_key: RunKey, tables: Vec<(TableSpec, Vec<usize>)>, saved_reports: Vec<TableReport>) {
        let request = self.runs[&run_key].request.clone();
        let fingerprint = request.compute_fingerprint();
        // A probe repeats its single table once per worker.
        let is_probe = request.action == RunAction::Probe;
        let workers = self.pool.workers.iter().filter(|(_, worker)| is_probe && !worker.is_draining);
        let workers: Vec<_> = workers.map(|(key, worker)| (*key, worker.name.clone())).collect();
        let execution_count = if is_probe { workers.len() } else { tables.len() };
        let (tables, dependencies): (Vec<_>, Vec<_>) = tables.into_iter().cycle().take(execution_count).unzip();
        let topic = tables.first().and_then(|table| Some(table.get_subscription()?.topic.name.clone()));
        let add_table = |table: TableSpec| {
            let source = (!is_probe).then(|| normalize_name(&table.source));
            let target = (request.action != RunAction::Describe).then(|| normalize_name(&table.target));
            let from = table.format_source_name();
            let report = TableReport { from, into: table.into.to_string(), ..TableReport::default() };
            let load = build_load(&request, &fingerprint, table);
            self.add_execution(TableExecution::new(run_key, Route { source, target }, Some(load), report))
        };
        let keys: Vec<_> = tables.into_iter().map(add_table).collect();
        self.run_mut(run_key).tables = keys.clone();
        for (key, (worker, name)) in keys.iter().zip(workers) {
            let execution = self.execution_mut(*key);
            execution.required_worker = Some(worker);
            execution.report.from = name.clone();
            execution.report.into = name;
        }
        let is_stream = topic.is_some() || (request.job.capture.is_some() && !keys.is_empty());
        if is_stream && request.action == RunAction::Load {
            self.add_consumer(run_key, Route::clone(&self.executions[&keys[0]].route), topic);
        }
        for (execution, dependencies) in keys.iter().zip(dependencies).filter(|_| request.action == RunAction::Load) {
            self.execution_mut(*execution).pending_dependency_count = dependencies.len();
            dependencies.into_iter().for_each(|index| self.execution_mut(keys[index]).dependents.push(*execution));
        }
        let mut independent = keys.clone();
        independent.retain(|key| self.executions[key].pending_dependency_count == 0);
        // `saved_reports` may be empty, if an earlier leader loaded tables before it saved their catalog response.
        if self.runs[&run_key].is_recovered {
            self.restore_reports(&keys, saved_reports);
        }
        independent.into_iter().for_each(|key| self.start_execution(key));
    }

    /// Starts an execution whose dependencies have all succeeded.
    pub(super) fn start_execution(&mut self, key: ExecutionKey) {
        let is_waiting = matches!(self.executions[&key].phase, ExecutionPhase::Waiting);
        let Some(load) = self.executions[&key].load.clone().filter(|_| is_waiting) else { return };
        match self.parent_run(key).request.action.clone() {
            RunAction::Resolve => {
                let config = serde_json::to_value(&load.table.config).expect("plain data serialises");
                self.execution_mut(key).report.detail = config;
                self.finish_execution(key, ExecutionState::Succeeded, None);
            }
            RunAction::Load => {
                let queue = self.target_queues.entry(get_target_key(&load)).or_default();
                queue.push_back(key);
                if queue.len() == 1 {
                    self.enter_phase(key, ExecutionPhase::Open);
                }
            }
            RunAction::Stream => self.enter_phase(key, ExecutionPhase::Open),
            action => self.enter_phase(key, ExecutionPhase::SingleTask(TaskPayload::Inspect(load, action))),
        }
    }

    pub(super) fn release_target(&mut self, key: ExecutionKey) {
        let Some(target) = self.executions[&key].load.as_deref().map(get_target_key) else { return };
        let Some(queue) = self.target_queues.get_mut(&target) else { return };
        queue.iter().position(|other| *other == key).map(|index| queue.remove(index));
        let Some(&next) = queue.front() else { return drop(self.target_queues.remove(&target)) };
        if matches!(self.executions[&next].phase, ExecutionPhase::Waiting) {
            self.enter_phase(next, ExecutionPhase::Open);
        }
    }
}

fn build_load(request: &RunRequest, fingerprint: &str, table: TableSpec) -> Arc<Load> {
    let RunRequest { adopt, full_refresh, reread, follow, .. } = *request;
    let run_id = request.run_id.clone();
    let job_name = request.job.name.clone();
    let fingerprint = fingerprint.to_owned();
    let offsets = request.offsets.clone();
    Arc::new(Load { run_id, job_name, fingerprint, adopt, full_refresh, reread, follow, offsets, table })
}

fn get_target_key(load: &Load) -> (String, TableName) {
    (normalize_name(&load.table.target), load.table.into.clone())
}

/// Converts `duration` to seconds, with millisecond precision.
pub fn to_seconds(duration: Duration) -> f64 {
    duration.as_millis() as f64 / 1000.0
}
