//! Inspects a target table and its ledger entries, and evaluates whether a load may proceed.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tailrace_ledger::{LedgerHead, LoadStart, TargetFacts, TargetState};
use tailrace_model::{
    Attempt, Error, ErrorKind, Load, LoadMode, LoadPath, Result, SourceSpec, TableName, quote_identifier,
};

use super::catalog::ResolvedTarget;
use super::ledger::{Ledger, RunRegistration};
use super::locks;
use crate::client::{Client, READ_COMMITTED, TextRow};

/// How many of the target's newest rows `initial: target` may compare with the source's.
const MAX_COMPARED_ROWS: usize = 5;

/// The target table and its latest ledger entry. It is serialized as the target state's `detail`.
#[derive(Serialize, Deserialize)]
pub struct TargetInspection {
    pub target: ResolvedTarget,
    pub head: LedgerHead,
    pub registration: Option<RunRegistration>,
    pub has_staging_tables: bool,
    /// This field and the following ones are set by [`TargetInspection::evaluate_load`].
    pub source_server: String,
    pub is_empty: bool,
    /// Whether the load removes all the table's rows first.
    pub empties_table: bool,
}

/// Reads no user table, so no lock on one can block it. If `run` is `None`, the ledger may not exist yet.
pub async fn inspect_target(client: &Client, load: &Load, run: Option<&RunRegistration>) -> Result<TargetInspection> {
    let ledger = Ledger::new(client);
    let has_ledger = run.is_some() || ledger.exists().await?;
    let ledger_key = match load.table.into.schema {
        Some(_) => load.table.into.to_string(),
        None => ResolvedTarget::resolve(client, load).await?.get_ledger_key(),
    };
    // The ledger is read before the catalog, so after a publish in between, the plan's old entry causes a conflict.
    let stages = ledger.build_target_clause("stages", &ledger_key);
    let sql = format!(
        "{}{};SELECT 0 AS n FROM {stages} LIMIT 1",
        client.get_disable_orca_sql(),
        ledger.build_latest_entry_query(&ledger_key)
    );
    let rows = if has_ledger { client.query(&sql).await? } else { Vec::new() };
    let (staging_tables, latest_entries): (Vec<_>, Vec<_>) = rows.iter().partition(|row| row.get("n") == Some("0"));
    let mut target = ResolvedTarget::resolve(client, load).await?;
    if run.is_none() {
        target.missing_grants.extend(ledger.list_missing_grants().await?);
    }
    if client.is_greenplum && load.table.config.load_path >= Some(LoadPath::Segments) {
        let cluster_info = client.get_cluster_info().await?;
        if !cluster_info.may_create_external_tables {
            target.missing_grants.push(format!("ALTER ROLE {} CREATEEXTTABLE;", cluster_info.quoted_role));
        }
    }
    let (sequence_number, ledger_state) = ledger.read_entry(&ledger_key, latest_entries.first().copied()).await?;
    let newest_started_at = ledger_state.newest_run_started_at.as_ref();
    let entries = match run.filter(|run| newest_started_at >= Some(&run.started_at)) {
        Some(run) => ledger.list_entries_since(&ledger_key, run).await?,
        None => Vec::new(),
    };
    let (own, newer): (Vec<_>, Vec<_>) = entries.iter().partition(|row| row.get_text("run_id") == load.run_id);
    let load_entry = own.iter().find(|row| row.get_text("load_key") == load.table.get_load_key());
    let read_newer_run = |row: &TextRow| (row.get_text("run_id"), row.get("replaced").map(str::to_owned));
    let published = load_entry.map(|row| row.get_json("outcome")).transpose()?;
    let newer_runs = newer.into_iter().map(read_newer_run).collect();
    let is_expired = run.is_some_and(|run| run.is_expired);
    Ok(TargetInspection {
        target,
        head: LedgerHead { number: sequence_number, state: ledger_state, published, newer_runs, is_expired },
        registration: run.cloned(),
        has_staging_tables: !staging_tables.is_empty(),
        source_server: String::new(),
        is_empty: true,
        empties_table: false,
    })
}

impl TargetInspection {
    pub async fn evaluate_load(
        mut self,
        client: &Client,
        load: &Load,
        source_server: &str,
        attempt: Attempt,
    ) -> Result<TargetState> {
        let table = &load.table;
        if let Some(state) = self.head.find_final_state(load, source_server) {
            if self.has_staging_tables {
                super::staging::drop_stale_tables(client, &self.target.get_ledger_key()).await;
            }
            return Ok(state);
        }
        let mut start = LoadStart::resolve(load, &self.head.state, source_server, attempt)?;
        start.deletes_all_rows &= !load.is_repair();
        let is_target_name = |from: &TableName| *from == self.target.name || *from == table.into;
        if matches!(&table.source_spec, SourceSpec::Table(from) if is_target_name(from))
            && client.get_identity().await?.server_id == source_server
        {
            return Err(Error::usage(
                "the source and the target are one database, so the table would be loaded into itself; set `into` or `target`",
            ));
        }
        self.source_server = source_server.to_owned();
        self.empties_table = start.deletes_all_rows;
        let existing = self.target.existing.as_ref();
        let relation_id = existing.map(|existing| existing.oid);
        let may_read = existing.is_some_and(|existing| existing.may_read);
        let is_managed = self.head.state.owns(relation_id);
        let cursor = start.target_cursor.filter(|name| existing.and_then(|table| table.find_column(name)).is_some());
        // An existing table is assumed to have rows unless it is queried.
        self.is_empty = relation_id.is_none();
        let keeps_rows = table.mode != LoadMode::Replace && !self.empties_table;
        let inspects_rows = may_read && (!is_managed || keeps_rows || cursor.is_some());
        let newest_rows = if inspects_rows { self.query_rows(client, cursor).await? } else { Vec::new() };
        let existing_columns = self.target.existing.iter().flat_map(|existing| &existing.columns);
        let facts = TargetFacts {
            name: self.target.name.to_string(),
            relation: relation_id,
            is_empty: self.is_empty,
            has_foreign_rows: false,
            columns: existing_columns.map(|existing| existing.column.clone()).collect(),
            maximum: cursor.and_then(|cursor| newest_rows.first()?.get(cursor).cloned()),
        };
        let state = self.head.evaluate(load, source_server, start, facts);
        let missing_grants = self.target.missing_grants.clone();
        Ok(TargetState { newest_rows, missing_grants, detail: serde_json::to_value(self)?, ..state })
    }

    /// Sets `is_empty`, and returns the table's rows with the highest values of `cursor`.
    async fn query_rows(&mut self, client: &Client, cursor: Option<&String>) -> Result<Vec<BTreeMap<String, String>>> {
        let name = self.target.name.to_sql();
        let begin = cursor.map_or_else(|| client.build_minimal_begin_sql(), |_| client.build_begin_sql(READ_COMMITTED));
        let memory_sql = self.target.build_statement_memory_sql(client);
        // With a resource queue, the query would wait for its lock with a long timeout, and not report the lock holder.
        let lock_sql = locks::build_table_lock_sql(client, &name, "ACCESS SHARE") + ";";
        let lock_sql = if client.has_queue() { lock_sql } else { String::new() };
        let newest_rows_query = cursor.map(|name| quote_identifier(name)).map_or_else(String::new, |cursor| {
            format!("SELECT * FROM {name} WHERE {cursor} IS NOT NULL ORDER BY {cursor} DESC LIMIT {MAX_COMPARED_ROWS};")
        });
        let sql = format!("{begin}{memory_sql}{lock_sql}{newest_rows_query}SELECT 1 FROM {name} LIMIT 1;COMMIT");
        let mut rows = match client.rollback_on_error(client.query(&sql).await).await {
            Err(error) if error.kind == ErrorKind::Busy => {
                return Err(locks::build_lock_wait_error(client, &self.target.name).await);
            }
            rows => rows?,
        };
        self.is_empty = rows.pop().is_none();
        let read_cell = |(name, value): (&str, Option<&str>)| Some((name.to_owned(), value?.to_owned()));
        Ok(rows.iter().map(|row| row.iter_cells().filter_map(read_cell).collect()).collect())
    }
}
