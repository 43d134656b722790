//! Takes and shares snapshots, with the locks that keep them consistent.
//!
//! A snapshot does not protect against `TRUNCATE` or a table rewrite: it then sees the table as empty. A table is
//! therefore locked before the snapshot is taken. Tables that cannot be locked first (those of a query, or of a later
//! reader) are checked after they are locked.

use serde_json::Value;
use tailrace_model::{Error, ErrorKind, Result, SourceSpec, TableSpec, quote_literal};
use tailrace_sql_source::{build_missing_table_error, build_non_sql_source_error};

use super::SourceDetail;
use super::listing::list_tables;
use super::relation::PostgresRelation;
use crate::client::{Client, classify_error};
use crate::types::check_table_name;

const SNAPSHOT_ISOLATION: &str = "ISOLATION LEVEL REPEATABLE READ READ ONLY";

type Snapshot = (PostgresRelation, SnapshotInfo);

pub struct SnapshotInfo {
    pub taken_at: String,
    /// Every transaction with a lower id had ended.
    pub xmin_horizon: u64,
    pub next_transaction_id: u64,
}

#[derive(Clone, Copy)]
pub struct SizeEstimate {
    pub row_count: u64,
    pub byte_count: u64,
}

pub fn build_read_begin_sql(client: &Client, characteristics: &str, allow_row_security: bool) -> String {
    let enables_row_security = allow_row_security && client.server_version >= 90500;
    client.build_begin_sql(characteristics) + if enables_row_security { "SET LOCAL row_security = on;" } else { "" }
}

/// Starts a transaction on a new snapshot, and describes the table or query as of that snapshot.
pub async fn take_table_snapshot(client: &Client, table: &TableSpec) -> Result<Snapshot> {
    take_snapshot(client, &table.source_spec, table.config.allow_row_security == Some(true)).await
}

pub async fn take_snapshot(client: &Client, source_spec: &SourceSpec, allow_row_security: bool) -> Result<Snapshot> {
    begin_snapshot(client, source_spec, &build_read_begin_sql(client, SNAPSHOT_ISOLATION, allow_row_security)).await
}

/// Like [`take_table_snapshot`], on a replication slot's snapshot. The table cannot be locked before that is taken: the
/// slot waits for open transactions, one of which may be waiting for the lock.
pub async fn import_log_snapshot(client: &Client, table: &TableSpec, snapshot_id: &str) -> Result<Snapshot> {
    let begin_sql = build_read_begin_sql(client, SNAPSHOT_ISOLATION, false);
    let import_sql = format!("{begin_sql}SET TRANSACTION SNAPSHOT {};", quote_literal(snapshot_id));
    let snapshot = begin_snapshot(client, &table.source_spec, &import_sql).await?;
    check_not_rewritten(client).await.map(|()| snapshot)
}

async fn begin_snapshot(client: &Client, source_spec: &SourceSpec, begin_sql: &str) -> Result<Snapshot> {
    let snapshot_query = "SELECT clock_timestamp() AS at, txid_snapshot_xmin(s) AS horizon, txid_snapshot_xmax(s) AS next FROM txid_current_snapshot() s";
    let start_sql = format!("{begin_sql}{snapshot_query}");
    let (snapshot_row, relation) = match source_spec {
        SourceSpec::Topic(_) | SourceSpec::Files(_) => return Err(build_non_sql_source_error(source_spec)),
        SourceSpec::Query(query) => {
            (client.query_one(&start_sql).await?, PostgresRelation::from_query(client, query).await?)
        }
        SourceSpec::Table(name) => {
            check_table_name(name)?;
            let lock = client.with_short_lock_timeout(&format!("LOCK TABLE {} IN ACCESS SHARE MODE", name.to_sql()));
            let lock_result = client.try_query(&format!("{begin_sql}{lock};{snapshot_query}")).await;
            let (snapshot_row, is_locked_before_snapshot) = match lock_result {
                Ok(mut rows) => (rows.remove(0), true),
                Err(error) => match error.code().map(|code| code.code()) {
                    // A materialised view, or a table with grants on some columns only, can be read but not locked.
                    Some("42809" | "42501") => (client.query_one(&format!("ROLLBACK;{start_sql}")).await?, false),
                    Some("42P01" | "3F000") => {
                        let _ = client.execute_batch("ROLLBACK").await;
                        return Err(build_missing_table_error(name, &list_tables(client).await.unwrap_or_default()));
                    }
                    Some("55P03") => {
                        return Err(Error::new(ErrorKind::Busy, format!("waiting for a lock on {name} in the source")));
                    }
                    _ => return Err(classify_error(error)),
                },
            };
            (snapshot_row, PostgresRelation::from_table(client, name, is_locked_before_snapshot).await?)
        }
    };
    let xmin_horizon = snapshot_row.get_number("horizon")?;
    let next_transaction_id = snapshot_row.get_number("next")?;
    Ok((relation, SnapshotInfo { taken_at: snapshot_row.get_text("at"), xmin_horizon, next_transaction_id }))
}

/// Starts a transaction on a snapshot that another reader holds.
pub async fn import_snapshot(client: &Client, detail: &SourceDetail, snapshot_ids: &[String]) -> Result<()> {
    let mut last_error = Error::permanent("no reader holds it any more");
    for snapshot_id in snapshot_ids {
        let import_result = async {
            // Waiting behind an ALTER TABLE that itself waits for the first reader would block the source indefinitely.
            let lock_sql = client.with_lock_timeout("50ms", &format!("EXPLAIN {}", detail.query.build_sql("")));
            let begin_sql = build_read_begin_sql(client, SNAPSHOT_ISOLATION, detail.allow_row_security);
            let snapshot_id = quote_literal(snapshot_id);
            client.execute_batch(&format!("{begin_sql}SET TRANSACTION SNAPSHOT {snapshot_id};{lock_sql}")).await?;
            check_not_rewritten(client).await
        };
        match client.rollback_on_error(import_result.await).await {
            Err(error) if !client.inner.is_closed() => last_error = error,
            import_result => return import_result,
        }
    }
    Err(last_error.with_kind(ErrorKind::SnapshotUnavailable).context("cannot share the table's snapshot"))
}

pub async fn take_split_snapshot(client: &Client, detail: &SourceDetail, query: &str) -> Result<()> {
    let begin_sql = build_read_begin_sql(client, SNAPSHOT_ISOLATION, detail.allow_row_security);
    client.execute_batch(&(begin_sql + &client.build_statement_memory_sql(detail.partition_count))).await?;
    lock_and_estimate(client, query).await?;
    check_not_rewritten(client).await
}

/// Planning `query` locks every relation that it would read until the transaction ends.
pub async fn lock_and_estimate(client: &Client, query: &str) -> Result<SizeEstimate> {
    let explain_sql = client.with_short_lock_timeout(&format!("EXPLAIN (FORMAT JSON) {query}\n"));
    let explain_json = client.query_column(&explain_sql).await?.concat();
    let plan = &serde_json::from_str::<Value>(&explain_json).unwrap_or_default()[0]["Plan"];
    let row_count = plan["Plan Rows"].as_f64().unwrap_or(0.0);
    let row_width = plan["Plan Width"].as_f64().unwrap_or(0.0);
    Ok(SizeEstimate { row_count: row_count as u64, byte_count: (row_count * row_width) as u64 })
}

/// Fails if a locked table's current data file differs from the one recorded in the snapshot.
pub async fn check_not_rewritten(client: &Client) -> Result<()> {
    let sql = "SELECT l.relation::regclass FROM pg_locks l LEFT JOIN pg_class c ON c.oid = l.relation \
        WHERE l.pid = pg_backend_pid() AND l.locktype = 'relation' AND l.relation >= 16384 \
        AND pg_relation_filenode(l.relation) <> coalesce(c.relfilenode, 0) AND coalesce(c.relkind, 'r') IN ('r', 'm')";
    let Some(table) = client.query_column(sql).await?.into_iter().next() else { return Ok(()) };
    Err(Error::transient(format!("{table} was truncated or rewritten as the read began")))
}
