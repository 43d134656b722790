//! Reads a target's definition from the system tables.

use serde::{Deserialize, Serialize};
use tailrace_connector_api::RowBatchStream;
use tailrace_journal::TargetSnapshot;
use tailrace_model::{Column, Result, TableName, ids, map_join};

use crate::http::ClickHouseClient;
use crate::quote::{quote_identifier, quote_literal, quote_table_name};
use crate::types::ColumnType;

/// The column comment that marks a `String` column as `bytea`.
pub const BYTES_COMMENT: &str = "bytea";

#[derive(Clone, Serialize, Deserialize)]
pub struct ExistingTable {
    /// All zeros in an `Ordinary` database.
    pub uuid: String,
    pub engine: String,
    /// The text after `ENGINE =`, including the settings.
    pub engine_full: String,
    pub partition_key: String,
    pub sorting_key: String,
    pub comment: String,
    pub dependent_views: String,
    pub columns: Vec<ExistingColumn>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ExistingColumn {
    pub name: String,
    pub sql_type: String,
    /// Whether the column is `MATERIALIZED` or `ALIAS`.
    pub is_computed: bool,
    is_bytes: bool,
}

impl ExistingTable {
    pub fn is_replicated(&self) -> bool {
        self.engine.starts_with("Replicated")
    }
}

impl ExistingColumn {
    /// Returns `None` if Tailrace cannot read or write the column's type.
    pub fn to_column(&self) -> Option<(Column, ColumnType)> {
        let column_type = ColumnType::parse(&self.sql_type)?;
        let mut data_type = column_type.to_data_type();
        if self.is_bytes {
            data_type.name = "bytea".to_owned();
        }
        Some((Column::new(&self.name, data_type), column_type))
    }
}

/// Returns a SQL condition that matches `database` and the table name column `column` against `name`.
pub fn build_name_condition(name: &TableName, column: &str) -> String {
    let database = quote_literal(name.schema.as_deref().unwrap_or_default());
    format!("database = {database} AND {column} = {}", quote_literal(&name.table))
}

pub fn compute_relation_id(uuid: &str) -> u32 {
    u32::from_str_radix(&ids::hash_json(&uuid)[..8], 16).expect("a hash is hexadecimal")
}

pub async fn find_table(client: &ClickHouseClient, name: &TableName) -> Result<Option<ExistingTable>> {
    let table_query = format!(
        "SELECT uuid, engine, engine_full, partition_key, sorting_key, comment, arrayStringConcat(dependencies_table, ', ') \
         FROM system.tables WHERE {}",
        build_name_condition(name, "name")
    );
    let Some(row) = client.query_rows(&table_query).await?.pop() else { return Ok(None) };
    let [uuid, engine, engine_full, partition_key, sorting_key, comment, dependent_views] = row;
    let filter = build_name_condition(name, "table");
    let sql = format!("SELECT name, type, default_kind, comment FROM system.columns WHERE {filter} ORDER BY position");
    let build_column = |[name, sql_type, default_kind, comment]: [String; 4]| {
        let is_computed = matches!(default_kind.as_str(), "MATERIALIZED" | "ALIAS");
        ExistingColumn { name, sql_type, is_computed, is_bytes: comment == BYTES_COMMENT }
    };
    let columns = client.query_rows(&sql).await?.into_iter().map(build_column).collect();
    Ok(Some(ExistingTable { uuid, engine, engine_full, partition_key, sorting_key, comment, dependent_views, columns }))
}

impl ClickHouseClient {
    pub async fn read_snapshot(&self, name: &TableName, cursor: Option<&String>) -> Result<TargetSnapshot> {
        let Some(existing) = find_table(self, name).await? else {
            return Ok(TargetSnapshot { is_empty: true, ..TargetSnapshot::default() });
        };
        let table = quote_table_name(name);
        // Reading a table of another engine might contact other servers or consume a queue.
        let row_count = if existing.engine.ends_with("MergeTree") { self.count_rows(&table).await? } else { 0 };

        let stored_columns = existing.columns.iter().filter(|column| !column.is_computed);
        let columns: Vec<_> = stored_columns.filter_map(ExistingColumn::to_column).collect();
        let mut max_cursor_value = None;
        let cursor_column = columns.iter().find(|(column, _)| Some(&column.name) == cursor);
        if let Some((column, column_type)) = cursor_column.filter(|_| row_count > 0) {
            let maximum = format!("max({})", quote_identifier(&column.name));
            let query = format!("SELECT {} FROM {table}", column_type.build_text_expression(&maximum, false));
            max_cursor_value = self.query_column(&query).await?.pop().filter(|text| !text.is_empty());
        }
        Ok(TargetSnapshot {
            relation_id: Some(compute_relation_id(&existing.uuid)),
            is_empty: row_count == 0,
            row_count,
            has_unmanaged_files: false,
            columns: columns.into_iter().map(|(column, _)| column).collect(),
            max_cursor_value,
            detail: serde_json::to_value(existing)?,
        })
    }

    pub async fn scan_table(&self, name: &TableName, table: &ExistingTable) -> Result<(Vec<Column>, RowBatchStream)> {
        let readable: Vec<_> = table.columns.iter().filter_map(ExistingColumn::to_column).collect();
        let select_list = map_join(&readable, ", ", |(column, column_type)| {
            column_type.build_text_expression(&quote_identifier(&column.name), column.data_type.name == "bytea")
        });
        let final_clause = if table.engine.contains("Replacing") { " FINAL" } else { "" };
        let columns: Vec<_> = readable.into_iter().map(|(column, _)| column).collect();
        let query = format!("SELECT {select_list} FROM {}{final_clause}", quote_table_name(name));
        self.stream_query(&query, &columns).await.map(|rows| (columns, rows))
    }
}
