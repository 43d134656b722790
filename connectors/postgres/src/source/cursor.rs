//! PostgreSQL's inputs to an incremental load: the open transactions, and the rows written since the last load.

use tailrace_model::{Result, SourceSpec, TableSpec, parenthesize, quote_identifier};
use tailrace_sql_source::{
    Attribute, CursorObservation, CursorWindow, Dialect, RowVersionFilter, build_non_sql_source_error,
    build_where_clause, format_lookback_note,
};

use super::{PostgresDialect, snapshot};
use crate::client::{Client, classify_error};
use crate::source::driver::OpenedRelation;

/// Past this size, the report mentions that the scan for back-dated rows can be turned off.
const COSTLY_SCAN_BYTES: u64 = 10 << 30;
/// Transaction ids are compared modulo 2^32, so an older horizon cannot be compared.
const MAX_HORIZON_AGE: u64 = 1 << 30;

/// Any role may run this query. Tailrace's readers and autovacuum are excluded, since they write no rows.
const OPEN_TRANSACTIONS_QUERY: &str = "SELECT l.virtualxid AS id, 'open' AS state FROM pg_locks l LEFT JOIN pg_stat_activity a USING (pid) \
    WHERE l.locktype = 'virtualxid' AND l.virtualxid = l.virtualtransaction AND l.pid <> pg_backend_pid() AND (a.pid IS NULL \
    OR a.datname = current_database() AND a.usename IS NOT NULL AND a.application_name NOT LIKE 'tailrace % read'); \
    SELECT 'prepared ' || transaction AS id, 'prepared' AS state FROM pg_prepared_xacts WHERE database = current_database()";

#[derive(Clone)]
pub struct CursorTracker {
    column_name: String,
    from_clause: String,
    observation: CursorObservation,
    server_time: String,
}

impl CursorTracker {
    /// Reads the cursor's maximum, then the open transactions. The snapshot must be taken after both.
    pub async fn observe_cursor(client: &Client, table: &TableSpec) -> Result<Option<Self>> {
        let Some(column_name) = table.config.cursor.clone() else { return Ok(None) };
        let from = match &table.source_spec {
            SourceSpec::Topic(_) | SourceSpec::Files(_) => return Err(build_non_sql_source_error(&table.source_spec)),
            SourceSpec::Table(table) => table.to_sql(),
            SourceSpec::Query(query) => format!("{} AS query", parenthesize(query)),
        };
        let mut partition_count = 0;
        if let (SourceSpec::Table(table), true) = (&table.source_spec, client.is_greenplum) {
            partition_count = super::relation::count_partitions(client, table).await?;
        }
        let allow_row_security = table.config.allow_row_security == Some(true);
        let sql = format!(
            "{}{}SELECT max({}) AS high, now() AS clock FROM {from}{};{OPEN_TRANSACTIONS_QUERY};COMMIT",
            snapshot::build_read_begin_sql(client, "ISOLATION LEVEL READ COMMITTED READ ONLY", allow_row_security),
            client.build_statement_memory_sql(partition_count),
            quote_identifier(&column_name),
            build_where_clause([table.config.filter.clone()]),
        );
        let rows = match client.try_query(&sql).await {
            Ok(rows) => rows,
            Err(error) => {
                // Describing the table gives a clearer error for a wrong table or column name.
                client.execute_batch("ROLLBACK").await?;
                snapshot::take_table_snapshot(client, table).await?.0.find_attribute("cursor", &column_name)?;
                return Err(classify_error(error).context("reading the cursor's maximum"));
            }
        };
        let list_rows = |state| rows[1..].iter().filter(move |row| row.get("state") == Some(state));
        let collect_ids = |state| list_rows(state).map(|row| row.get_text("id")).collect();
        let [open_transactions, prepared_transactions] = ["open", "prepared"].map(collect_ids);
        let max_value = rows[0].get("high").map(str::to_owned);
        let observation =
            CursorObservation { max_value, open_transactions, prepared_transactions, ..Default::default() };
        Ok(Some(Self { column_name, from_clause: from, observation, server_time: rows[0].get_text("clock") }))
    }

    pub async fn detect_changes(
        mut self,
        client: &Client,
        opened: &OpenedRelation,
        table: &TableSpec,
        cursor: &Attribute,
        window: &mut CursorWindow,
        notes: &mut Vec<String>,
    ) -> Result<(CursorObservation, RowVersionFilter)> {
        let OpenedRelation { relation, snapshot_info, .. } = opened;
        let identity = client.get_identity().await?;
        let has_xmin = relation.has_heap_system_columns;
        let finds_backdated = table.config.find_backdated != Some(false);
        let get_horizon = |window: &CursorWindow| window.get_saved_checkpoint()?.xmin_horizon.filter(|_| has_xmin);
        if get_horizon(window).is_some_and(|horizon| horizon > snapshot_info.next_transaction_id) {
            return Err(window.build_regression_error("the source's transaction counter has gone back"));
        }
        self.adjust_max_value(client, window, cursor).await?;

        let written_since = get_horizon(window).map(|horizon| match snapshot_info.next_transaction_id - horizon {
            // Ids below 3 are special, and the 32-bit counter skips them.
            ..MAX_HORIZON_AGE => {
                format!("age(xmin) <= (SELECT age('{}'::xid)) AND age(xmin) >= 0", (horizon as u32).max(3))
            }
            _ => "true".to_owned(),
        });
        if table.config.find_backdated.is_none() && written_since.is_some() && relation.size_bytes > COSTLY_SCAN_BYTES {
            let hint = "if there can be none, set `find_backdated: false`";
            notes.push(format!("the whole table is scanned for back-dated rows; {hint}"));
        }
        let finds_late_commits = has_xmin && (finds_backdated || !identity.is_standby);
        if !finds_late_commits {
            notes.push(format_lookback_note(table, &cursor.column, "written with an older cursor value"));
        }
        self.observation.xmin_horizon = Some(snapshot_info.xmin_horizon);
        Ok((self.observation, RowVersionFilter { written_since, finds_backdated, finds_late_commits }))
    }

    /// Restarts `window` if the maximum has decreased, and caps the maximum at the server's time, so that a future
    /// value does not cause earlier rows to be skipped.
    async fn adjust_max_value(&mut self, client: &Client, window: &mut CursorWindow, cursor: &Attribute) -> Result<()> {
        let checkpoint = window.get_saved_checkpoint();
        let max_value = self.observation.max_value.as_deref();
        if checkpoint.and_then(|saved| saved.max_value.as_deref()) == max_value {
            return Ok(());
        }
        // A late commit may lower the maximum by overwriting the newest row, but not below the low watermark.
        let low_watermark = checkpoint.and_then(|saved| saved.low_watermark.as_deref());
        let format_value = |text: &str| PostgresDialect.format_literal(text, &cursor.column.data_type);
        let format_literal = |text: Option<&str>| text.map_or_else(|| "NULL".to_owned(), format_value);
        let max_literal = format_literal(max_value);
        let capped_max_sql = match cursor.column.data_type.name.as_str() {
            "timestamptz" | "timestamp" | "date" => {
                format!("least({max_literal}, {})", format_value(&self.server_time))
            }
            _ => max_literal.clone(),
        };
        // Two untyped literals would be compared as text. The empty subquery supplies the column's type and collation.
        let sql = format!(
            "SELECT coalesce((SELECT {} FROM {} WHERE false), {max_literal}) >= {} AS kept_up, {capped_max_sql} AS capped",
            quote_identifier(&self.column_name),
            self.from_clause,
            format_literal(low_watermark)
        );
        let comparison_row = client.query_one(&sql).await?;
        if low_watermark.is_some() && !comparison_row.get_bool("kept_up") {
            window.restart_after_cursor_regression(max_value);
        }
        self.observation.max_value = max_value.map(|_| comparison_row.get_text("capped"));
        Ok(())
    }
}
