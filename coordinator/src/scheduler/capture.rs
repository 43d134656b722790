//! What a log's capture adds to a stream: snapshots, and batches that wait for every table.

use std::sync::Arc;

use tailrace_model::{CaptureReport, Error, Load, LoadOutcome, StreamCounters};

use super::retry_policy::MAX_CONSECUTIVE_SNAPSHOTS;
use super::runs::{RunState, to_seconds};
use super::task_events::extend_unique;
use super::{ExecutionKey, ExecutionPhase, Scheduler};

impl Scheduler {
    /// Counts the snapshot's rows, and opens `table` again so that it joins the log.
    pub(super) fn handle_snapshot_published(&mut self, table: ExecutionKey, outcome: LoadOutcome) {
        let LoadOutcome { commit, deleted, notes, .. } = outcome;
        let consumer = self.parent_run(table).consumer.expect("a captured table's run has a consumer");
        let Some(assigner) = self.partition_assigner_mut(consumer) else { return };
        let rows = commit.rows;
        let total = assigner.table_counters.entry(table).or_default();
        *total +=
            StreamCounters { rows, snapshot_rows: rows, deleted, load_path: commit.load_path, ..Default::default() };
        let total = *total;
        let execution = self.execution_mut(table);
        execution.report.rows = total.rows;
        execution.report.deleted = total.deleted;
        execution.report.load_path = Some(total.load_path);
        extend_unique(&mut execution.report.notes, notes);
        let may_continue = execution.retry_state.record_snapshot();
        self.enter_phase(table, ExecutionPhase::Open);
        if !may_continue {
            let message = format!(
                "the table needed more than {MAX_CONSECUTIVE_SNAPSHOTS} snapshots in a row, for the reason in its notes; \
                 remove that cause, or load the table without `capture`"
            );
            self.fail_execution(table, Error::permanent(message));
        }
    }

    /// Whether batches must wait for the `unsubscribed` tables of the capture `consumer`.
    ///
    /// They wait for a table that is only being opened, so that each commit has every table. They go on during a
    /// snapshot, except in a first run, which would otherwise read the log again for each table that joins it.
    pub(super) fn must_wait_for_tables(&self, consumer: ExecutionKey, unsubscribed: &[ExecutionKey]) -> bool {
        let execution = &self.executions[&consumer];
        let is_live = matches!(&execution.phase, ExecutionPhase::Consume(assigner) if assigner.is_live);
        let runs_beside_snapshots = is_live && self.pool.get_route_capacity(&execution.route) > 1;
        unsubscribed.iter().any(|table| !(runs_beside_snapshots && self.executions[table].is_taking_snapshot()))
    }

    /// Returns the last batch's report. Its lag grows while the next batch is overdue, so that a stall is visible.
    pub(super) fn build_capture_report(&self, run: &RunState) -> Option<CaptureReport> {
        let mut report = run.summary.capture.clone()?;
        let mut specs =
            run.tables.iter().filter_map(|table| self.executions[table].load.as_ref()?.table.capture.as_ref());
        if let Some((reported_at, spec)) =
            run.capture_reported_at.zip(specs.next()).filter(|_| run.unfinished_count > 0)
        {
            report.lag_seconds += to_seconds(self.now.saturating_sub(reported_at + spec.commit_interval));
        }
        Some(report)
    }

    /// See [`tailrace_model::SubscriptionSet::idle_loads`].
    pub(super) fn list_idle_loads(&self, consumer: ExecutionKey) -> Vec<Arc<Load>> {
        let run = self.parent_run(consumer);
        let tables = run.tables.iter().map(|table| &self.executions[table]);
        let stopped = tables.filter(|table| table.is_captured() && !table.is_in_stream());
        stopped.filter_map(|table| table.load.clone()).chain(run.excluded_loads.iter().cloned()).collect()
    }
}
