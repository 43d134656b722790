//! The ledger: the tables in the target database that record what has been loaded.
//!
//! Loads only insert into them, because on Greenplum an `UPDATE` or `DELETE` locks the whole table.

mod format;
mod patches;
mod rejects;

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tailrace_config::RunRequest;
use tailrace_connector_api::failpoint;
use tailrace_ledger::TargetLedgerState;
use tailrace_model::{
    Error, ErrorKind, Load, LoadOutcome, Plan, Result, SplitCommit, map_join, quote_identifier, quote_literal,
    quote_literal_or_null,
};
use tokio_postgres::error::SqlState;

use crate::client::{Client, READ_COMMITTED, TextRow, classify_error};

pub use patches::IS_FULL_STATE;

const MAX_VISIBILITY_POLLS: u32 = 100;

/// A run's row in the ledger's `runs` table.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunRegistration {
    /// Read from the target's clock, so that runs from different machines can be ordered.
    pub started_at: String,
    pub fingerprint: String,
    /// Whether the run is older than `keep_history`, so that its ledger entries may have been pruned.
    #[serde(rename = "is_forgotten")]
    pub is_expired: bool,
    /// Whether this connection registered the run.
    #[serde(rename = "is_first")]
    pub is_new: bool,
}

pub struct Ledger<'a> {
    client: &'a Client,
    /// The schema, quoted.
    pub schema: String,
}

impl<'a> Ledger<'a> {
    pub fn new(client: &'a Client) -> Self {
        Self { client, schema: quote_identifier(&client.config.ledger_schema) }
    }

    /// Returns the SQL after `FROM` that selects the rows of the ledger's `table` that belong to `target`.
    pub fn build_target_clause(&self, table: &str, target: &str) -> String {
        format!("{}.{table} WHERE target = {}", self.schema, quote_literal(target))
    }

    pub async fn register_run(&self, load: &Load) -> Result<RunRegistration> {
        if !self.exists().await? {
            self.create_tables().await?;
        }
        let schema = &self.schema;
        let run_id = quote_literal(&load.run_id);
        let select_sql = format!(
            "SELECT fingerprint, started_at, started_at < now() - interval '{} seconds' AS forgotten FROM {schema}.runs WHERE run_id = {run_id}",
            self.client.config.settings.keep_history.as_secs_f64()
        );
        let find_run = || async { Ok::<_, Error>(self.client.run_transaction(&select_sql).await?.pop()) };
        let mut run = find_run().await?;
        let mut is_new = false;
        if run.is_none() {
            failpoint::reach("enrol.before_commit").await?;
            let fingerprint = quote_literal(&load.fingerprint);
            let insert = format!("INSERT INTO {schema}.runs (run_id, fingerprint) VALUES ({run_id}, {fingerprint})");
            (run, is_new) = match self.insert_and_commit(&format!("{insert};{select_sql}")).await {
                Err(error) if error.kind == ErrorKind::Conflict => (Some(wait_until_visible(find_run).await?), false),
                insert_result => (insert_result?.pop(), true),
            };
            failpoint::reach("enrol.after_commit").await?;
        }
        let to_error = || RunRequest::run_id_conflict_error(&load.run_id).with_connection(&self.client.config.name);
        let run = run.filter(|run| run.get_text("fingerprint") == load.fingerprint).ok_or_else(to_error)?;
        let [fingerprint, started_at] = ["fingerprint", "started_at"].map(|name| run.get_text(name));
        Ok(RunRegistration { fingerprint, started_at, is_expired: run.get_bool("forgotten") && !is_new, is_new })
    }

    /// A concurrent insert of the same key blocks this one on a segment, where only `statement_timeout` applies.
    pub async fn execute_insert(&self, sql: &str) -> Result<Vec<TextRow>> {
        if self.client.is_greenplum {
            // The timeout applies from the next round trip on, and also while the statement waits in a resource queue.
            let timeout = if self.client.has_queue() { &self.client.lock_timeout } else { "5s" };
            let settings_sql = self.client.build_lookup_settings_sql();
            self.client.execute_batch(&format!("SET LOCAL statement_timeout = '{timeout}';{settings_sql}")).await?;
        }
        let reset_timeout_sql = self.client.filter_greenplum_sql(";SET LOCAL statement_timeout = 0");
        self.client.try_query(&format!("{sql}{reset_timeout_sql}")).await.map_err(|error| match error.code() {
            Some(&SqlState::UNIQUE_VIOLATION) => conflict_error(),
            Some(&SqlState::QUERY_CANCELED | &SqlState::LOCK_NOT_AVAILABLE) => {
                Error::new(ErrorKind::Busy, "waiting for another load to commit its ledger row")
            }
            _ => classify_error(error),
        })
    }

    async fn insert_and_commit(&self, sql: &str) -> Result<Vec<TextRow>> {
        self.client.execute_batch(&self.client.build_begin_sql(READ_COMMITTED)).await?;
        self.client.rollback_on_error(self.execute_insert(&format!("{sql};COMMIT")).await).await
    }

    /// Returns a query for `n` and `memory` of the latest entry of `target`. No row means sequence number 0.
    pub fn build_latest_entry_query(&self, target: &str) -> String {
        format!("SELECT n, memory FROM {} ORDER BY n DESC LIMIT 1", self.build_target_clause("ledger", target))
    }

    pub async fn read_latest_sequence_number(&self, target: &str) -> Result<u64> {
        let latest_entry = self.client.query_optional(&self.build_latest_entry_query(target)).await?;
        latest_entry.map_or(Ok(0), |row| row.get_number("n"))
    }

    /// Returns the entries of the loads into `target` by `run` and by runs that started later.
    pub async fn list_entries_since(&self, target: &str, run: &RunRegistration) -> Result<Vec<TextRow>> {
        let entries = self.build_target_clause("ledger", target);
        let filter = format!("run_started_at >= {}", quote_literal(&run.started_at));
        let sql = format!("SELECT run_id, load_key, outcome, replaced FROM {entries} AND {filter} ORDER BY n");
        self.client.query(&sql).await
    }

    /// Returns SQL that inserts the entry `sequence_number` and selects any newer one, since pruning frees old numbers.
    fn build_insert_entry_sql(&self, target: &str, sequence_number: u64, columns: &[(&str, Option<&str>)]) -> String {
        let schema = &self.schema;
        let target = quote_literal(target);
        format!(
            "INSERT INTO {schema}.ledger (target, n, {}) VALUES ({target}, {sequence_number}, {});\
             SELECT n FROM {schema}.ledger WHERE target = {target} AND n > {sequence_number} LIMIT 1",
            map_join(columns, ", ", |(name, _)| (*name).to_owned()),
            map_join(columns, ", ", |(_, value)| quote_literal_or_null(*value)),
        )
    }

    /// The last write of the publishing transaction. `outcome` is `None` if the run has only set up the table.
    pub async fn append_entry(
        &self,
        plan: &Plan,
        detail: &super::SinkDetail,
        ledger_state: &TargetLedgerState,
        outcome: Option<&LoadOutcome>,
    ) -> Result<()> {
        let load = &plan.load;
        let target = detail.target.get_ledger_key();
        let mut sequence_number = detail.sequence_number + 1;
        if failpoint::is_skipped("ledger.fence") {
            sequence_number = self.read_latest_sequence_number(&target).await? + 1;
        }
        let replace_where = load.table.config.replace_where.as_deref().filter(|_| !load.is_repair());
        let outcome = outcome.map(serde_json::to_string).transpose()?;
        let load_key = load.table.get_load_key();
        let source_name = load.table.format_source_name();
        let mode = load.table.get_configured_mode().to_string();
        let state_json = self.encode_state(&target, sequence_number, ledger_state).await?;
        let columns = [
            ("memory", Some(state_json.as_str())),
            ("run_id", Some(load.run_id.as_str())),
            ("outcome", outcome.as_deref()),
            ("load_key", Some(&load_key)),
            ("run_started_at", detail.run_started_at.as_deref().filter(|_| outcome.is_some())),
            ("replaced", if detail.empties_table { Some("") } else { replace_where }),
            ("job", load.job_name.as_deref()),
            ("source", Some(&source_name)),
            ("mode", Some(&mode)),
            ("snapshot_at", Some(&plan.source.snapshot_at)),
        ];
        let sql = self.build_insert_entry_sql(&target, sequence_number, &columns);
        if self.execute_insert(&sql).await?.is_empty() { Ok(()) } else { Err(conflict_error()) }
    }

    /// Commits an entry that publishes nothing, which invalidates every plan based on the previous entry.
    pub async fn append_fence(&self, target: &str, number: u64, run_id: &str, state: &TargetLedgerState) -> Result<()> {
        let state_json = self.encode_state(target, number, state).await?;
        let columns = [("memory", Some(state_json.as_str())), ("run_id", Some(run_id))];
        let sql = self.build_insert_entry_sql(target, number, &columns);
        // If a newer entry exists, the inserted row is harmless and is pruned later.
        if self.insert_and_commit(&sql).await?.is_empty() { Ok(()) } else { Err(conflict_error()) }
    }

    pub async fn insert_split_commit(&self, plan_id: &str, split_index: usize, commit: &SplitCommit) -> Result<()> {
        let commit_json = serde_json::to_string(commit)?;
        let values = format!("{}, {split_index}, {}", quote_literal(plan_id), quote_literal(&commit_json));
        let sql = format!("INSERT INTO {}.receipts (generation, split, receipt) VALUES ({values})", self.schema);
        self.execute_insert(&sql).await.map(drop)
    }

    pub async fn query_split_commits(&self, plan_id: &str, condition: &str) -> Result<Vec<SplitCommit>> {
        let plan_id = quote_literal(plan_id);
        let sql = format!("SELECT receipt FROM {}.receipts WHERE generation = {plan_id} {condition}", self.schema);
        self.client.query(&sql).await?.iter().map(|row| row.get_json("receipt")).collect()
    }

    pub async fn find_split_commit(&self, plan_id: &str, split_index: usize) -> Result<Option<SplitCommit>> {
        Ok(self.query_split_commits(plan_id, &format!("AND split = {split_index}")).await?.pop())
    }
}

pub fn conflict_error() -> Error {
    Error::new(ErrorKind::Conflict, "another load into this table committed first")
}

/// Polls `find` until it returns a value. On Greenplum, a concurrent commit can cause a unique violation shortly
/// before its rows become visible.
pub async fn wait_until_visible<T, F: Future<Output = Result<Option<T>>>>(find: impl Fn() -> F) -> Result<T> {
    for _ in 0..MAX_VISIBILITY_POLLS {
        if let Some(value) = find().await? {
            return Ok(value);
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Err(Error::transient("timed out waiting for a committed ledger row to become visible"))
}
