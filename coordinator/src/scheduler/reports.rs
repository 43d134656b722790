//! Reports on the scheduler's runs and workers.

use std::time::Duration;

use tailrace_config::RunRequest;
use tailrace_model::{ExecutionState, ProcessMetrics, RunSummary, RunUpdate, TableReport, TaskKind, WorkerReport};

use super::pool::{TaskAssignment, WorkerRecord};
use super::runs::{RunRecord, RunState, to_seconds};
use super::{Scheduler, TableExecution};

impl Scheduler {
    fn get_run(&self, run_id: &str) -> Option<&RunState> {
        self.runs.get(self.run_keys.get(run_id)?)
    }

    pub fn get_request(&self, run_id: &str) -> Option<&RunRequest> {
        self.get_run(run_id).map(|run| &*run.request)
    }

    /// Returns the table reports that changed after `version`. The run is reported as running until it is removed.
    pub fn get_run_update(&self, run_id: &str, version: u64) -> Option<RunUpdate> {
        let run = self.get_run(run_id)?;
        let executions = run.tables.iter().map(|key| &self.executions[key]).enumerate();
        let changed = executions.filter(|(_, execution)| execution.report_version > version);
        let tables = changed.map(|(index, execution)| (index, self.build_table_report(execution))).collect();
        let summary = self.build_summary(run);
        Some(RunUpdate { summary, version: self.sequence_number, table_count: run.tables.len(), tables })
    }

    pub fn list_summaries(&self) -> impl Iterator<Item = RunSummary> {
        self.runs.values().map(|run| self.build_summary(run))
    }

    /// Returns each run's request, age and number of catalog responses.
    pub fn list_run_ages(&self) -> impl Iterator<Item = (&RunRequest, Duration, usize)> {
        self.runs.values().map(|run| (&*run.request, run.get_age(self.now), run.catalog_responses.len()))
    }

    fn build_table_report(&self, execution: &TableExecution) -> TableReport {
        let running_since = execution.started_at.filter(|_| !execution.report.state.is_final());
        let seconds = running_since.map_or(execution.report.seconds, |started_at| to_seconds(self.now - started_at));
        TableReport { seconds, ..execution.report.clone() }
    }

    fn build_summary(&self, run: &RunState) -> RunSummary {
        let wait_reason = match self.pool.has_workers() {
            true => run.auxiliary_executions.last().and_then(|key| self.executions[key].report.waiting.clone()),
            false => Some("waiting for a worker".to_owned()),
        };
        let rows = run.tables.iter().map(|key| self.executions[key].report.rows).sum();
        let error = run.summary.error.clone().or(wait_reason);
        RunSummary {
            rows,
            error,
            capture: self.build_capture_report(run),
            seconds: to_seconds(run.get_age(self.now)),
            ..run.summary.clone()
        }
    }

    pub fn build_run_record(&self, run_id: &str) -> Option<RunRecord> {
        let run = self.get_run(run_id)?;
        let tables = run.tables.iter().map(|key| self.build_table_report(&self.executions[key])).collect();
        let summary = RunSummary { error: run.summary.error.clone(), ..self.build_summary(run) };
        let RunState { attempt_epoch, is_cancelled, .. } = *run;
        let report = tailrace_model::RunReport { summary, tables };
        let catalog_responses = run.catalog_responses.clone();
        Some(RunRecord { request: run.request.clone(), catalog_responses, attempt_epoch, is_cancelled, report })
    }

    pub fn has_runs(&self) -> bool {
        !self.runs.is_empty()
    }

    /// Returns a finished run with its final report. The run remains until [`Self::remove_run`] is called.
    pub fn peek_finished_run(&self) -> Option<RunRecord> {
        let run = &self.runs[self.finished_runs.first()?];
        let mut record = self.build_run_record(&run.request.run_id)?;
        let states = || run.list_executions().map(|key| self.executions[key].report.state);
        record.report.summary.seconds = run.summary.seconds;
        record.report.summary.state = match run.summary.error {
            _ if states().any(|state| state == ExecutionState::Cancelled) => ExecutionState::Cancelled,
            None if states().all(ExecutionState::is_success) => ExecutionState::Succeeded,
            _ => ExecutionState::Failed,
        };
        Some(record)
    }

    pub fn remove_run(&mut self, run_id: &str) {
        let Some(key) = self.run_keys.remove(run_id) else { return };
        self.finished_runs.remove(&key);
        for execution in self.runs.remove(&key).iter().flat_map(RunState::list_executions) {
            self.executions.remove(execution);
        }
    }

    fn describe_task(&self, task: TaskAssignment) -> String {
        let action = match task.kind {
            TaskKind::QueryCatalog => "listing tables",
            TaskKind::Inspect => "inspecting",
            TaskKind::Open => "loading",
            TaskKind::Write(split) => &format!("split {split} of"),
            TaskKind::Publish => "publishing",
            TaskKind::Consume(_) => "reading",
            TaskKind::Abort | TaskKind::Evict => "cleaning up",
        };
        let run = self.parent_run(task.execution);
        let RunSummary { topic, capture, .. } = &run.summary;
        let stream = topic.as_ref().map(|topic| &topic.name).or(capture.as_ref().map(|capture| &capture.name));
        let stream = stream.filter(|_| run.consumer == Some(task.execution));
        let name = stream.unwrap_or(&self.executions[&task.execution].report.into);
        format!("{}: {action} {name}", run.request.run_id)
    }

    pub fn list_workers(&self) -> Vec<WorkerReport> {
        let reports = self.pool.workers.iter().map(|(key, worker)| {
            let WorkerRecord { name, id, slots, is_draining: draining, .. } = worker.clone();
            let executors = self.pool.list_worker_executors(*key);
            let assignments = executors.iter().filter_map(|executor| self.pool.executors[executor].task);
            let tasks: Vec<_> = assignments.map(|task| self.describe_task(task)).collect();
            WorkerReport { name, id, slots, busy: tasks.len() as u32, draining, tasks }
        });
        reports.collect()
    }

    /// Includes both finished and running tasks.
    pub fn count_rows_read(&self) -> u64 {
        let running_tasks = self.pool.executors.values().filter_map(|executor| executor.task);
        self.metrics.row_count + running_tasks.map(|task| task.rows_read).sum::<u64>()
    }

    pub fn get_activity(&self) -> ProcessMetrics {
        let get_topic = |run: &RunState| Some((run.request.run_id.clone(), run.summary.topic.clone()?));
        let get_capture = |run: &RunState| {
            Some((
                run.request.run_id.clone(),
                self.build_capture_report(run).filter(|report| report.position.is_some())?,
            ))
        };
        let states = self.executions.values().map(|execution| execution.report.state);
        ProcessMetrics {
            task_metrics: self.metrics,
            retries: self.retry_count,
            workers: self.pool.workers.len(),
            active_runs: self.runs.len(),
            topics: self.runs.values().filter_map(get_topic).collect(),
            captures: self.runs.values().filter_map(get_capture).collect(),
            queued_tables: states.filter(|state| *state == ExecutionState::Pending).count(),
            busy_slots: self.runs.values().map(|run| run.busy_executor_count).sum(),
            ..ProcessMetrics::default()
        }
    }
}
