//! Applies one table's changes from a log. Keys are sent as arrays, since a staging table for each batch would bloat
//! Greenplum's catalog.

use arrow_array::RecordBatch;
use async_trait::async_trait;
use tailrace_connector_api::{BatchHandler, ChangeChunk, LogChanges, PublishResult, RowLookup};
use tailrace_model::{Column, LoadPath, Result, Retention, VALID_FROM, VALID_TO, quote_literal};
use tailrace_sql_source::build_where_clause;

use super::{build_join_settings_sql, check_no_cascade};
use crate::greenplum::doubles::add_guard_digits;
use crate::key_list::{build_key_condition, build_rows_relation, look_up_rows};
use crate::sink::apply::{AppliedRowCounts, StagingApplier};
use crate::sink::removal::{RemovalCause, RowRemoval};
use crate::sink::send::RowSender;
use crate::sink::staging::create_transient_table;
use crate::sink::transfer::RowTransfer;

const TIME_COLUMN: &str = "_tailrace_time";

struct LogWriter<'a> {
    sender: RowSender<'a>,
    /// The name and SQL type of each key column.
    key: Vec<(&'a str, &'a str)>,
}

pub async fn write_log_changes(
    sender: RowSender<'_>,
    changes: &LogChanges<'_>,
    load_path: LoadPath,
    bisects_rejects: bool,
) -> Result<PublishResult> {
    let RowSender { client, plan, detail, .. } = sender;
    check_no_cascade(sender).await?;
    let find_column =
        |name: &String| detail.columns.iter().find(|(other, _)| other == name).expect("the plan has the key");
    let key = plan.source.key.iter().map(find_column).map(|(name, sql_type)| (name.as_str(), sql_type.as_str()));
    let writer = LogWriter { sender, key: key.collect() };
    // Only `merge` statements preserve the target's own columns, and leave out those that it generates.
    let keeps_history = plan.load.table.get_retention() == Some(Retention::History);
    let is_staged = (!detail.list_target_only_columns().is_empty() && !keeps_history)
        || detail.list_written_columns().count() < detail.columns.len();
    let mut result = PublishResult::default();
    result.outcome.commit.load_path = load_path;
    for index in 0..changes.chunk_count {
        let ChangeChunk { truncated_at, deleted_keys, superseded_keys, rows } =
            changes.source.read_chunk(index, &writer).await?;
        let mut deleted = 0;
        if let Some(time) = truncated_at {
            let removal = RowRemoval { plan, detail, cause: RemovalCause::Deleted, time: quote_literal(&time) };
            deleted += client.execute(&removal.build_sql(None, "true")).await?;
        }
        deleted += writer.remove_rows(deleted_keys, RemovalCause::Deleted).await?;
        let merges = is_staged && !keeps_history;
        let superseded = if merges { 0 } else { writer.remove_rows(superseded_keys, RemovalCause::Superseded).await? };
        let mut transfer = RowTransfer::new(sender, rows, bisects_rejects);
        transfer.set_load_path(if bisects_rejects { LoadPath::Copy } else { load_path })?;
        let row_counts = if is_staged {
            let staging_table = &detail.get_staging_table_sql(client, &plan.plan_id);
            create_transient_table(client, plan, detail, staging_table).await?;
            let row_count = transfer.insert_into(staging_table).await?.rows;
            let applier = StagingApplier { client, plan, detail, staging_table };
            match merges {
                true => applier.apply_rows(row_count).await?,
                false => applier.insert_unchanged().await.map(|()| AppliedRowCounts::from_written(row_count))?,
            }
        } else {
            AppliedRowCounts::from_written(transfer.insert_into(&detail.target.name.to_sql()).await?.rows)
        };
        result.outcome.commit.rows += row_counts.written;
        result.outcome.deleted += deleted;
        result.dead_rows += deleted + superseded + row_counts.overwritten;
    }
    // A transaction that spans chunks may have replaced its own versions, which no reader of the source has seen.
    if keeps_history && changes.chunk_count > 1 {
        let sql = format!("DELETE FROM {} WHERE {VALID_FROM} = {VALID_TO}", detail.target.name.to_sql());
        result.outcome.commit.rows = result.outcome.commit.rows.saturating_sub(client.execute(&sql).await?);
    }
    Ok(result)
}

impl LogWriter<'_> {
    /// Chooses the join method for `keys`, and returns them as this server must receive them.
    async fn prepare_keys(&self, keys: RecordBatch) -> Result<RecordBatch> {
        let RowSender { client, detail, .. } = self.sender;
        client.execute_batch(&build_join_settings_sql(client, detail, keys.num_rows())).await?;
        let doubles = self.key.iter().enumerate().filter(|(_, (_, sql_type))| *sql_type == "double precision");
        Ok(add_guard_digits(keys, doubles.map(|(index, _)| index).filter(|_| client.is_greenplum_6())))
    }

    async fn remove_rows(&self, keys: RecordBatch, cause: RemovalCause) -> Result<u64> {
        let RowSender { client, plan, detail, .. } = self.sender;
        if keys.num_rows() == 0 {
            return Ok(0);
        }
        let time_column = (keys.num_columns() > self.key.len()).then_some((TIME_COLUMN, "timestamptz"));
        let columns: Vec<_> = self.key.iter().copied().chain(time_column).collect();
        let relation = build_rows_relation(&self.prepare_keys(keys).await?, &columns) + " s";
        let removal = RowRemoval { plan, detail, cause, time: format!("s.{TIME_COLUMN}") };
        client.execute(&removal.build_sql(Some(&relation), &build_key_condition(&self.key))).await
    }
}

#[async_trait]
impl RowLookup for LogWriter<'_> {
    async fn look_up_rows(&self, keys: &RecordBatch, columns: &[Column], handler: &mut BatchHandler<'_>) -> Result<()> {
        let RowSender { client, plan, detail, .. } = self.sender;
        let filter = build_where_clause([plan.load.table.build_current_row_condition()]);
        let relation = format!("(SELECT * FROM {}{filter})", detail.target.name.to_sql());
        look_up_rows(client, &relation, (&self.prepare_keys(keys.clone()).await?, &self.key), columns, handler).await
    }
}
