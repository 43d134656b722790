//! Creates staging tables, and garbage-collects unused staging tables and expired ledger entries.

use std::time::Duration;

use tailrace_connector_api::failpoint;
use tailrace_model::{Plan, Result, TablePattern, quote_literal};

use super::catalog;
use super::detail::SinkDetail;
use super::ledger::{IS_FULL_STATE, Ledger};
use crate::client::Client;
use crate::greenplum::segments::LARGE_LOAD_BYTES;

/// Greenplum's fastest storage for many rows that are written once and read once.
const BULK_STORAGE: &str = " WITH (appendonly = true, orientation = row)";

/// Creates a staging table that exists only during the publishing transaction.
pub async fn create_transient_table(client: &Client, plan: &Plan, detail: &SinkDetail, name: &str) -> Result<()> {
    let is_bulk = plan.source.expected_bytes >= LARGE_LOAD_BYTES as u64 && !detail.needs_reconciliation;
    let storage = client.filter_greenplum_sql(if is_bulk { BULK_STORAGE } else { " WITH (appendonly = false)" });
    let unlogged = if client.is_greenplum { "" } else { "UNLOGGED" };
    let SinkDetail { staging_columns: columns, staging_distribution: distribution, .. } = detail;
    client.execute_batch(&format!("CREATE {unlogged} TABLE {name} {columns}{storage}{distribution}")).await
}

/// The table is logged, so that a server restart cannot empty it after its splits have committed. It is recorded in
/// `stages` in the transaction that creates it.
pub async fn create_staging_table(client: &Client, plan: &Plan, detail: &SinkDetail) -> Result<()> {
    let schema = Ledger::new(client).schema;
    let target = quote_literal(&detail.target.get_ledger_key());
    let load_id = quote_literal(&plan.load.get_id());
    // A load that restarts first drops the staging table of its previous attempt.
    drop_staging_tables(client, &format!("s.target = {target} AND s.load = {load_id}")).await;
    if detail.final_layout.is_some() && !detail.target.schema_exists {
        catalog::create_schema(client, detail.target.name.schema.as_deref().unwrap_or_default()).await?;
    }
    let name = detail.get_staging_table_sql(client, &plan.plan_id);
    let storage = if client.is_greenplum { BULK_STORAGE } else { " WITH (autovacuum_enabled = false)" };
    let layout = detail.final_layout.clone().unwrap_or_else(|| format!("{storage}{}", detail.staging_distribution));
    let sql = format!(
        "CREATE TABLE {name} {}{layout};INSERT INTO {schema}.stages (generation, target, n, load, relation) VALUES ({}, {target}, {}, {load_id}, {})",
        detail.staging_columns,
        quote_literal(&plan.plan_id),
        detail.sequence_number,
        quote_literal(&name),
    );
    failpoint::reach("prepare.before_commit").await?;
    client.run_transaction(&sql).await?;
    failpoint::reach("prepare.after_commit").await
}

fn build_fenced_condition(schema: &str) -> String {
    format!("EXISTS (SELECT 1 FROM {schema}.ledger l WHERE l.target = s.target AND l.n > s.n)")
}

/// Drops the staging tables of `target` whose plans can no longer publish.
pub async fn drop_stale_tables(client: &Client, target: &str) {
    let is_fenced = build_fenced_condition(&Ledger::new(client).schema);
    drop_staging_tables(client, &format!("s.target = {} AND {is_fenced}", quote_literal(target))).await;
}

/// Cleans up staging tables and ledger entries of all targets. It is called once per run.
pub async fn collect_garbage(client: &Client) {
    let schema = Ledger::new(client).schema;
    let expired_condition = format!("recorded_at < {}", build_cutoff_time_sql(client.config.settings.keep_history));
    let cleanup_future = async {
        let rows = client.query(&format!("SELECT 'stages' AS found FROM {schema}.stages LIMIT 1;SELECT 'history' AS found FROM {schema}.ledger WHERE {expired_condition} LIMIT 1")).await?;
        let has_rows = |category| rows.iter().any(|row| row.get("found") == Some(category));
        if has_rows("stages") {
            fence_abandoned_plans(client).await?;
            drop_staging_tables(client, &build_fenced_condition(&schema)).await;
        }
        if has_rows("history") {
            prune_history(client, &expired_condition).await?;
        }
        Ok(())
    };
    log_cleanup_error(cleanup_future.await);
}

fn build_cutoff_time_sql(age: Duration) -> String {
    format!("now() - interval '{} seconds'", age.as_secs_f64())
}

/// Fences the plans whose staging table has been idle for longer than `keep_scratch`.
async fn fence_abandoned_plans(client: &Client) -> Result<()> {
    let ledger = Ledger::new(client);
    let idle_cutoff = build_cutoff_time_sql(client.config.settings.keep_scratch);
    let schema = &ledger.schema;
    let abandoned_query = format!(
        "SELECT target, n FROM {schema}.stages s WHERE created_at < {idle_cutoff} AND NOT {} \
         AND NOT EXISTS (SELECT 1 FROM {schema}.receipts r WHERE r.generation = s.generation AND written_at >= {idle_cutoff})",
        build_fenced_condition(schema)
    );
    for staging_row in client.query(&abandoned_query).await? {
        let target = staging_row.get_text("target");
        let latest_entry = client.query_optional(&ledger.build_latest_entry_query(&target)).await?;
        let (sequence_number, ledger_state) = ledger.read_entry(&target, latest_entry.as_ref()).await?;
        if sequence_number == staging_row.get_number::<u64>("n")? {
            ledger.append_fence(&target, sequence_number + 1, "(collector)", &ledger_state).await?;
        }
    }
    Ok(())
}

/// Deletes the ledger entries that match `expired_condition` and precede their target's latest full state.
async fn prune_history(client: &Client, expired_condition: &str) -> Result<()> {
    let ledger_table = format!("{}.ledger", Ledger::new(client).schema);
    // A DELETE that waited for its lock would block every other load's insert.
    let lock_sql = client.build_nowait_lock_sql(&ledger_table);
    let sql = format!(
        "{lock_sql}DELETE FROM {ledger_table} l WHERE {expired_condition} AND n < (SELECT max(n) FROM {ledger_table} m WHERE m.target = l.target AND m.{IS_FULL_STATE})"
    );
    failpoint::reach("prune.before_commit").await?;
    client.run_transaction(&sql).await?;
    failpoint::reach("prune.after_commit").await
}

/// Drops the staging tables that `condition` selects from `stages s`. A publish that needs one of them then fails.
async fn drop_staging_tables(client: &Client, condition: &str) {
    let schema = Ledger::new(client).schema;
    let drop_future = async {
        let mut dropped_plan_ids = Vec::new();
        let query = format!("SELECT generation, relation FROM {schema}.stages s WHERE {condition}");
        for staging_row in client.query(&query).await? {
            let plan_id = staging_row.get_text("generation");
            // Write access to the ledger must not allow dropping other tables or running SQL as this role.
            let name = TablePattern::parse(&staging_row.get_text("relation"))?.to_table_name();
            if name.table == format!("_tailrace_{plan_id}") {
                failpoint::reach("collect.before_commit").await?;
                let drop_sql = client.with_short_lock_timeout(&format!("DROP TABLE IF EXISTS {}", name.to_sql()));
                let result = client.run_transaction(&drop_sql).await;
                log_cleanup_error(result.map(|_| dropped_plan_ids.push(quote_literal(&plan_id))));
                failpoint::reach("collect.after_commit").await?;
            }
        }
        if !dropped_plan_ids.is_empty() {
            let filter = format!("WHERE generation IN ({})", dropped_plan_ids.join(", "));
            let lock_sql = client.build_nowait_lock_sql(&format!("{schema}.receipts, {schema}.stages"));
            let sql = format!("{lock_sql}DELETE FROM {schema}.receipts {filter};DELETE FROM {schema}.stages {filter}");
            client.run_transaction(&sql).await?;
        }
        Ok(())
    };
    log_cleanup_error(drop_future.await);
}

/// A cleanup error never fails a load, since the next run retries.
pub fn log_cleanup_error(result: Result<()>) {
    if let Err(error) = result {
        tracing::debug!("cleanup failed and is deferred to a later run: {error}");
    }
}
