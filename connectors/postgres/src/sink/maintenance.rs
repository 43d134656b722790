//! `ANALYZE` and `VACUUM` after a load.

use std::time::{Duration, Instant};

use tailrace_connector_api::PublishResult;
use tailrace_model::{Plan, RereadMode, Result, RowOverlap};

use crate::client::Client;
use crate::sink::detail::SinkDetail;

/// A table is analysed or vacuumed once a load has changed this fraction of its rows.
const MAINTENANCE_THRESHOLD_RATIO: f64 = 0.1;

/// `ANALYZE` takes time in proportion to its sample and to the square of the column count, so a wider table than this
/// gets a smaller sample.
const MAX_FULL_SAMPLE_COLUMNS: usize = 100;
const DEFAULT_STATISTICS_TARGET: usize = 100;
/// A sample of 7,500 rows.
const MIN_STATISTICS_TARGET: usize = 25;

/// How often a run that follows a topic maintains each table.
const FOLLOW_INTERVAL: Duration = Duration::from_hours(1);
const TINY_TABLE_BYTES: u64 = 128 << 10;

const TINY_TABLE_ROWS: f64 = 1000.0;

const TINY_TABLE_VACUUM_PERIOD: u64 = 16;

/// Each `VACUUM` scans every segment's list of tables, so a tiny table is vacuumed only once per
/// `TINY_TABLE_VACUUM_PERIOD` loads, staggered by its oid.
pub fn can_defer_vacuum(plan: &Plan, detail: &SinkDetail) -> bool {
    let Some(existing) = detail.target.existing.as_ref().filter(|_| detail.empties_table) else { return false };
    let is_tiny = plan.source.expected_bytes < TINY_TABLE_BYTES && existing.estimated_rows < TINY_TABLE_ROWS;
    is_tiny && !(detail.sequence_number + u64::from(existing.oid % 251)).is_multiple_of(TINY_TABLE_VACUUM_PERIOD)
}

/// Returns `None` for the server's default. A target is set in a transaction, which would lock every partition at once.
fn choose_statistics_target(plan: &Plan, detail: &SinkDetail) -> Option<usize> {
    let column_count = detail.columns.len();
    let has_partitions = detail
        .get_retained_table()
        .map_or(plan.load.table.config.partition_by.is_some(), |existing| existing.has_partitions);
    (column_count > MAX_FULL_SAMPLE_COLUMNS && !has_partitions).then(|| {
        MIN_STATISTICS_TARGET.max(DEFAULT_STATISTICS_TARGET * MAX_FULL_SAMPLE_COLUMNS.pow(2) / column_count.pow(2))
    })
}

/// Analyses or vacuums a table that has changed enough. Returns a note on failure, which must not fail a load.
pub async fn maintain_table(
    client: &Client,
    plan: &Plan,
    detail: &SinkDetail,
    new_rows: u64,
    dead_rows: u64,
) -> Option<String> {
    let name = detail.target.name.to_sql();
    let existing = detail.get_retained_table();
    let threshold = existing.map_or(0.0, |existing| existing.estimated_rows.max(0.0) * MAINTENANCE_THRESHOLD_RATIO);
    let statement = match (dead_rows as f64 > threshold, new_rows as f64 > threshold) {
        (true, _) => "VACUUM ANALYZE",
        (false, true) => "ANALYZE",
        (false, false) => return None,
    };
    if existing.is_some_and(|existing| !existing.is_owner) {
        return Some(format!("only the table's owner can run {statement} on it, so it was skipped"));
    }
    // VACUUM runs outside a transaction, where no timeout can be set safely, so it starts only if its lock is free.
    let maintenance_future = async {
        let lock_sql = format!("BEGIN;LOCK TABLE {name} IN SHARE UPDATE EXCLUSIVE MODE NOWAIT;COMMIT");
        client.rollback_on_error(client.execute_batch(&lock_sql).await).await?;
        let Some(target) = choose_statistics_target(plan, detail) else {
            return client.execute_batch(&format!("{statement} {name}")).await;
        };
        if statement != "ANALYZE" {
            client.execute_batch(&format!("VACUUM {name}")).await?;
        }
        // An administrator's own target, for the role or for a column, takes precedence.
        let sql = format!(
            "SELECT set_config('default_statistics_target', '{target}', true) \
             WHERE current_setting('default_statistics_target') = '{DEFAULT_STATISTICS_TARGET}';ANALYZE {name}"
        );
        client.run_transaction(&sql).await.map(drop)
    };
    maintenance_future.await.err().map(|error| format!("{statement} was skipped: {error}"))
}

/// What a run that follows a topic has done to a table since the table was last maintained.
pub struct PendingMaintenance {
    new_rows: u64,
    dead_rows: u64,
    since: Instant,
}

impl super::PostgresSink {
    /// Runs after the commit, so a failure is only a note.
    pub(super) async fn clean_up(&mut self, plan: &Plan, is_batch: bool, published: &mut PublishResult) -> Result<()> {
        let PublishResult { outcome, dead_rows, .. } = published;
        let client = &self.client;
        let load = &plan.load;
        if is_batch {
            let start = || PendingMaintenance { new_rows: 0, dead_rows: 0, since: Instant::now() };
            let pending = self.pending_maintenance.entry(load.table.into.clone()).or_insert_with(start);
            pending.new_rows += outcome.commit.rows;
            pending.dead_rows += *dead_rows;
            if pending.since.elapsed() > FOLLOW_INTERVAL {
                let detail = SinkDetail::from_plan(plan)?;
                outcome.notes.extend(maintain_table(client, plan, &detail, pending.new_rows, pending.dead_rows).await);
                *pending = start();
            }
            return Ok(());
        }
        let detail = SinkDetail::from_plan(plan)?;
        let target = detail.target.get_ledger_key();
        if detail.has_staging_tables {
            super::staging::drop_stale_tables(client, &target).await;
        }
        if load.reread == Some(RereadMode::Backfill)
            && plan.source.overlap == RowOverlap::Complete
            && let Err(error) = self.ledger().delete_earlier_rejects(&target, load, &detail.target.server_time).await
        {
            outcome.notes.push(format!("the earlier rows in `rejects` were not deleted: {error}"));
        }
        let dead_rows = if client.is_greenplum && can_defer_vacuum(plan, &detail) { 0 } else { *dead_rows };
        outcome.notes.extend(maintain_table(client, plan, &detail, outcome.commit.rows, dead_rows).await);
        Ok(())
    }
}
