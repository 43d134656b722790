//! The statements that a publishing transaction runs for one table.

use std::time::Instant;

use tailrace_connector_api::{Changes, LogChanges, PublishResult, failpoint, reject_limit_error};
use tailrace_ledger::{check_row_count_change, check_shrink};
use tailrace_model::{
    Code, Error, ErrorKind, LoadMode, LoadOutcome, LoadPath, Plan, ReplaceBy, Result, SplitCommit, StringList,
    parenthesize, quote_identifier, quote_literal,
};
use tailrace_sql_source::build_where_clause;

use super::apply::{AppliedRowCounts, StagingApplier};
use super::catalog::build_signature_query;
use super::detail::SinkDetail;
use super::ledger::Ledger;
use super::maintenance::can_defer_vacuum;
use super::transfer::RowTransfer;
use super::{locks, staging, stream};
use crate::client::Client;

pub struct TablePublisher<'a> {
    pub client: &'a Client,
    pub plan: &'a Plan,
    pub detail: &'a SinkDetail,
}

pub enum OutputRows<'a> {
    Staged,
    Table(Box<RowTransfer<'a>>),
    Changes(Changes, LoadPath),
    Log(LogChanges<'a>, LoadPath),
}

impl OutputRows<'_> {
    pub fn is_known_empty(&self) -> bool {
        matches!(self, Self::Table(transfer) if transfer.is_empty())
    }
}

impl TablePublisher<'_> {
    /// Runs `begin_sql`, locks the target, and checks that it has not changed since planning.
    pub async fn lock_target(&self, begin_sql: &str, rows: &mut OutputRows<'_>) -> Result<()> {
        let Self { client, plan, detail } = *self;
        let table = &plan.load.table;
        let name = detail.target.name.to_sql();
        let Some(existing) = &detail.target.existing else { return client.execute_batch(begin_sql).await };
        let only_inserts = match &*rows {
            OutputRows::Changes(changes, _) => !stream::deletes_rows(plan, changes),
            _ if detail.empties_table => false,
            _ => table.mode == LoadMode::Append || (rows.is_known_empty() && table.mode != LoadMode::Replace),
        };
        let lock_sql = match only_inserts {
            _ if !detail.ddl.is_empty() || table.config.replace_by == Some(ReplaceBy::Truncate) => {
                locks::build_table_lock_sql(client, &name, "ACCESS EXCLUSIVE")
            }
            true if rows.is_known_empty() => String::new(),
            true => locks::build_insert_lock_sql(client, &name),
            // This blocks other writers, and not readers.
            false => locks::build_table_lock_sql(client, &name, "EXCLUSIVE"),
        };
        // Other readers of a stream add rows to a table that was empty when it was planned for.
        let is_checked = detail.assumes_empty && !matches!(rows, OutputRows::Changes(..) | OutputRows::Log(..));
        let row_sql = if is_checked { format!(";SELECT NULL AS signature FROM {name} LIMIT 1") } else { String::new() };
        let signature_sql = build_signature_query(&format!("{}::regclass", quote_literal(&name)));
        let memory_sql = detail.target.build_statement_memory_sql(client);
        let sql = format!("{begin_sql};{memory_sql}{lock_sql};{signature_sql}{row_sql}");
        let row = match client.query_optional(&sql).await {
            Err(error) if error.code == Some(Code::UnknownTable) => None,
            row => row?,
        };
        match row {
            Some(row) if row.get_text("signature") == existing.signature => Ok(()),
            _ => Err(Error::new(ErrorKind::Conflict, "the target changed after the load was planned")),
        }
    }

    /// Whether publishing runs none of the job's own SQL, and no DDL.
    pub fn is_data_only(&self) -> bool {
        let config = &self.plan.load.table.config;
        let has_hooks = config.before.is_some() || config.after.is_some();
        !has_hooks && config.replace_where.is_none() && self.detail.ddl.is_empty()
    }

    /// Makes every change to this output, its ledger entry last.
    pub async fn apply_changes(&self, transfer: Option<&mut RowTransfer<'_>>) -> Result<PublishResult> {
        let Self { client, plan, detail } = *self;
        let table = &plan.load.table;
        let ledger = Ledger::new(client);
        let name = detail.target.name.to_sql();
        let staging_table = detail.get_staging_table_sql(client, &plan.plan_id);
        let staged_total = if transfer.is_none() { Some(self.sum_split_commits(&staging_table).await?) } else { None };
        let previous_columns =
            detail.target.existing.iter().flat_map(|existing| &existing.columns).map(|existing| &existing.column);
        let previous_filter = &build_where_clause([table.build_current_row_condition_for(previous_columns)]);
        let current_filter = build_where_clause([table.build_current_row_condition()]);
        let limits_shrink = table.config.max_shrink.is_some() && detail.target.existing.is_some();
        let previous_row_count = if limits_shrink { self.count_target_rows(previous_filter).await? } else { 0 };
        let renames_staging = staged_total.is_some() && detail.final_layout.is_some();
        if renames_staging {
            let new_name = quote_identifier(&detail.target.name.table);
            client.execute_batch(&format!("ALTER TABLE {staging_table} RENAME TO {new_name}")).await?;
        }
        let add_context = |error: Error| error.with_key_context("columns", &table.config.columns);
        for statement in detail.ddl.iter().filter(|_| !renames_staging) {
            client.execute(statement).await.map_err(|error| add_context(error).context("changing the target"))?;
        }
        self.run_hook("before", &table.config.before).await?;
        let has_no_rows = transfer.as_deref().is_some_and(RowTransfer::is_empty);
        let (removed_count, is_truncated) = self.remove_replaced_rows(has_no_rows).await?;
        if table.get_subscription().is_some() && detail.empties_table {
            ledger.delete_topic_records(&detail.target.get_ledger_key()).await?;
        }

        let applier = StagingApplier { client, plan, detail, staging_table: &staging_table };
        let (commit, row_counts) = match (transfer, staged_total) {
            (Some(transfer), _) if has_no_rows && !plan.source.implies_deletes(table) && !plan.load.is_repair() => {
                (SplitCommit { rows: 0, rejected: 0, load_path: transfer.get_load_path() }, AppliedRowCounts::default())
            }
            (Some(transfer), _) if detail.needs_reconciliation => {
                staging::create_transient_table(client, plan, detail, &staging_table).await?;
                let commit = transfer.insert_into(&staging_table).await?;
                (commit, applier.apply_rows(commit.rows).await?)
            }
            (Some(transfer), _) => {
                let commit = if removed_count > 0 && self.would_prevent_vacuum(transfer) {
                    staging::create_transient_table(client, plan, detail, &staging_table).await?;
                    let commit = transfer.insert_into(&staging_table).await?;
                    applier.insert_unchanged().await.map(|()| commit)?
                } else {
                    transfer.insert_into(&name).await?
                };
                self.check_replace_where(commit.rows).await?;
                (commit, AppliedRowCounts::from_written(commit.rows))
            }
            (None, Some(commit)) if renames_staging => (commit, AppliedRowCounts::from_written(commit.rows)),
            (None, commit) => {
                let commit = commit.expect("a load without a row transfer is staged");
                (commit, applier.apply_rows(commit.rows).await?)
            }
        };
        let SplitCommit { rows, rejected, .. } = commit;
        let AppliedRowCounts { written, deleted, overwritten } = row_counts;
        if !table.get_max_rejects().permits(rejected, rows + rejected) {
            let example = ledger.describe_example_reject(&plan.plan_id).await?;
            return Err(reject_limit_error(table.get_max_rejects(), rejected, &example));
        }
        if !detail.assumes_empty && !detail.creates_table {
            check_row_count_change(&plan.source, written + rejected, deleted + overwritten)?;
        }
        client.execute_batch(detail.key_index_sql.as_deref().unwrap_or_default()).await?;
        if previous_row_count > 0 {
            check_shrink(table, previous_row_count, self.count_target_rows(&current_filter).await?)?;
        }
        self.run_hook("after", &table.config.after).await?;

        let mut ledger_state = detail.ledger_state.clone();
        let started_at = Instant::now();
        let oid_query = format!("SELECT {}::regclass::oid", quote_literal(&name));
        let oid_row = if detail.creates_table { Some(client.query_one(&oid_query).await?) } else { None };
        ledger_state.record_publish(oid_row.map(|row| row.get_number("oid")).transpose()?, written);
        let commit = SplitCommit { rows: written, ..commit };
        let deleted = removed_count + deleted;
        let splits = plan.source.splits.len();
        let mut outcome = LoadOutcome { commit, deleted, splits, consistency: plan.source.consistency, notes: vec![] };
        failpoint::reach("publish.before_link").await?;
        let recorded_outcome = (!table.is_streamed()).then_some(&outcome);
        ledger.append_entry(plan, detail, &ledger_state, recorded_outcome).await?;
        outcome.notes.extend(client.describe_past_queue_wait(started_at));
        let dead_rows = if is_truncated { 0 } else { deleted + overwritten };
        Ok(PublishResult { outcome, dead_rows, first_reject: None })
    }

    /// Greenplum 6 does not count the rows that `COPY` adds to an append-optimised table's file, and `VACUUM` skips a
    /// file that it considers empty. Dead rows would therefore accumulate unless the new rows are written by `INSERT`.
    fn would_prevent_vacuum(&self, transfer: &RowTransfer<'_>) -> bool {
        let is_append_optimised = self.detail.target.existing.as_ref().is_some_and(|table| table.is_append_optimised);
        let is_bulk_copy = transfer.get_load_path() == LoadPath::Copy && !transfer.bisects_rejects;
        is_append_optimised && is_bulk_copy && !can_defer_vacuum(self.plan, self.detail)
    }

    /// Returns the sum of the split commits. Fails unless every split has one and the staged row count is their total.
    async fn sum_split_commits(&self, staging_table: &str) -> Result<SplitCommit> {
        // The lock waits for any attempt that is still writing, and blocks further writes.
        self.client.execute_batch(&locks::build_table_lock_sql(self.client, staging_table, "ACCESS EXCLUSIVE")).await?;
        let commits = Ledger::new(self.client).query_split_commits(&self.plan.plan_id, "").await?;
        let rows: u64 = commits.iter().map(|commit| commit.rows).sum();
        let load_path = commits.iter().map(|commit| commit.load_path).max().unwrap_or(LoadPath::Copy);
        let staged_row_count = self.client.count_rows(staging_table).await?;
        if commits.len() != self.plan.source.splits.len() || staged_row_count != rows {
            return Err(Error::new(ErrorKind::Conflict, "the staged rows do not match the committed splits"));
        }
        Ok(SplitCommit { rows, rejected: commits.iter().map(|commit| commit.rejected).sum(), load_path })
    }

    /// Returns the number of rows deleted, and whether the table was truncated instead.
    async fn remove_replaced_rows(&self, has_no_rows: bool) -> Result<(u64, bool)> {
        let config = &self.plan.load.table.config;
        let name = self.detail.target.name.to_sql();
        let delete_sql = format!("DELETE FROM {name}");
        let is_empty = self.detail.creates_table || self.detail.assumes_empty;
        match &config.replace_where {
            _ if (is_empty && config.before.is_none()) || self.plan.load.is_repair() => Ok((0, false)),
            Some(condition) => {
                let deleted = self.client.execute(&format!("{delete_sql} WHERE {}", parenthesize(condition))).await;
                Ok((deleted.map_err(|error| error.with_key_context("replace_where", &config.replace_where))?, false))
            }
            None if config.replace_by == Some(ReplaceBy::Truncate) => {
                // Counting needs a scan, which is justified if the report would otherwise show only "0 rows".
                let deleted = if has_no_rows { self.count_target_rows("").await? } else { 0 };
                self.client.execute_batch(&format!("TRUNCATE {name}")).await.map(|()| (deleted, true))
            }
            None if self.detail.empties_table => Ok((self.client.execute(&delete_sql).await?, false)),
            None => Ok((0, false)),
        }
    }

    async fn count_target_rows(&self, filter: &str) -> Result<u64> {
        self.client.count_rows(&format!("{} {filter}", self.detail.target.name.to_sql())).await
    }

    /// The rows matching `replace_where` were deleted under lock, so if each sent row meets it, `sent_row_count` match.
    async fn check_replace_where(&self, sent_row_count: u64) -> Result<()> {
        let replace_where = &self.plan.load.table.config.replace_where;
        let Some(replace_where_sql) = replace_where else { return Ok(()) };
        let row_count = self.count_target_rows(&format!("WHERE {}", parenthesize(replace_where_sql))).await;
        if row_count.map_err(|error| error.with_key_context("replace_where", replace_where))? != sent_row_count {
            return Err(Error::new(ErrorKind::ValueRejected, "some rows are outside `replace_where`"));
        }
        Ok(())
    }

    async fn run_hook(&self, hook_name: &str, statements: &Option<StringList>) -> Result<()> {
        for statement in StringList::as_slice_or_empty(statements) {
            self.client.execute_batch(statement).await.map_err(|error| error.context(format!("`{hook_name}`")))?;
        }
        Ok(())
    }
}
