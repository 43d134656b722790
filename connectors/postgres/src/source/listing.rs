//! Catalog queries for wildcards, `tables_from` and `discover`.

use serde_json::{Map, Value};
use tailrace_model::{ListedTable, Result, SourceSpec, SourceTable, TableName, limits, parenthesize, quote_literal};

use super::relation::PostgresRelation;
use crate::client::{Client, TextRow};

pub async fn list_tables(client: &Client) -> Result<Vec<ListedTable>> {
    let has_parent = "EXISTS (SELECT 1 FROM pg_inherits WHERE inhrelid = c.oid)";
    let is_partition = if client.server_version >= 100_000 { "c.relispartition" } else { has_parent };
    let relkind_sql = super::relation::get_relkind_expression(client);
    let sql = format!(
        "SELECT n.nspname, c.relname, {relkind_sql} IN ('r', 'p') AND NOT {is_partition} AS own_rows, pg_table_is_visible(c.oid) AS visible \
         FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') \
         AND n.nspname !~ '^(pg_|gp_toolkit$|information_schema$)' AND n.nspname <> {} AND c.relname !~ '^_tailrace_' ORDER BY 1, 2",
        quote_literal(&client.config.ledger_schema)
    );
    let convert_row = |row: &TextRow| ListedTable {
        name: TableName::new(row.get_text("nspname"), row.get_text("relname")),
        stores_rows: row.get_bool("own_rows"),
        in_search_path: row.get_bool("visible"),
    };
    Ok(client.query(&sql).await?.iter().map(convert_row).collect())
}

/// Returns each row of `query` as a JSON object, so that array and JSON columns can supply lists and maps.
pub async fn read_table_configs(client: &Client, query: &str) -> Result<Vec<Map<String, Value>>> {
    let limit = limits::MAX_TABLES_PER_JOB + 1;
    let sql = format!("SELECT row_to_json(q) AS entry FROM {} AS q LIMIT {limit}", parenthesize(query));
    client.query(&sql).await?.iter().map(|row| row.get_json("entry")).collect()
}

pub async fn describe_table(client: &Client, spec: &SourceSpec, relation: &PostgresRelation) -> Result<SourceTable> {
    let columns = relation.list_columns();
    let key = relation.primary_key.clone();
    let has_row_versions = relation.has_heap_system_columns;
    let mut source_table = SourceTable { columns, key, has_row_versions, ..Default::default() };
    let SourceSpec::Table(name) = spec else { return Ok(source_table) };
    let comments_query = format!(
        "SELECT attname, description FROM pg_description LEFT JOIN pg_attribute ON attrelid = objoid AND attnum = objsubid \
         WHERE objoid = {}::regclass AND classoid = 'pg_class'::regclass",
        quote_literal(&name.to_sql())
    );
    for row in client.query(&comments_query).await? {
        match row.get("attname") {
            Some(column) => drop(source_table.column_comments.insert(column.to_owned(), row.get_text("description"))),
            None => source_table.comment = Some(row.get_text("description")),
        }
    }
    Ok(source_table)
}

pub async fn list_missing_grants(client: &Client, name: &TableName) -> Result<Vec<String>> {
    let sql = format!(
        "SELECT unnest(ARRAY[\
         CASE WHEN NOT has_schema_privilege(n.oid, 'USAGE') THEN format('GRANT USAGE ON SCHEMA %I TO %I;', nspname, current_user) END, \
         CASE WHEN NOT has_table_privilege(c.oid, 'SELECT') THEN format('GRANT SELECT ON %I.%I TO %I;', nspname, relname, current_user) END]) \
         FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE {}",
        crate::types::build_table_name_condition(name)
    );
    client.query_column(&sql).await
}
