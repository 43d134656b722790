//! The storage, distribution and key index of the tables that Tailrace creates.

use tailrace_model::error::missing_column_error;
use tailrace_model::{
    Column, LoadMode, Result, SourcePlan, Storage, StringList, TableName, TableSpec, ids, map_join, quote_identifiers,
};

use crate::client::Client;

/// Below this size, a column-oriented table's files and catalog rows cost more than they save.
pub const SMALL_TABLE_BYTES: u64 = 16 << 20;

pub const KEY_INDEX_PREFIX: &str = "tailrace_key_";

/// Types that can be a primary key in PostgreSQL, and not a distribution key in Greenplum.
const UNHASHABLE_TYPES: [&str; 3] = ["money", "tsvector", "tsquery"];

#[derive(Default)]
pub struct Layout {
    /// The SQL that follows the column list in `CREATE TABLE`.
    pub clauses: String,
    pub distributed_by: Vec<String>,
}

/// On PostgreSQL, which has none of these options, the job's layout keys are ignored.
pub async fn plan_layout(client: &Client, spec: &TableSpec, source: &SourcePlan, columns: &[Column]) -> Result<Layout> {
    if !client.is_greenplum {
        return Ok(Layout::default());
    }
    let has_column = |name: &String| columns.iter().any(|column| column.name == *name);
    let is_unhashable = |column: &Column| UNHASHABLE_TYPES.contains(&column.data_type.name.as_str());
    let has_unhashable_key = columns.iter().filter(|column| source.key.contains(&column.name)).any(is_unhashable);
    let (distributed_by, distribution) = match StringList::as_slice_or_empty(&spec.config.distributed_by) {
        [] if has_unhashable_key => (Vec::new(), build_distribution_clause(&[])),
        [] => (source.key.clone(), build_distribution_clause(&source.key)),
        names if names.iter().all(has_column) => (names.to_vec(), build_distribution_clause(names)),
        [keyword] if ["random", "randomly"].contains(&keyword.as_str()) => (Vec::new(), build_distribution_clause(&[])),
        [keyword] if keyword == "replicated" => (Vec::new(), " DISTRIBUTED REPLICATED".to_owned()),
        names => {
            let missing_column = names.iter().find(|name| !has_column(name)).map_or("", String::as_str);
            return Err(missing_column_error("distributed_by", missing_column, columns.iter()));
        }
    };
    let is_mutable = matches!(spec.mode, LoadMode::Merge | LoadMode::DeleteInsert);
    let default = if is_mutable || source.expected_bytes < SMALL_TABLE_BYTES { Storage::Heap } else { Storage::Column };
    let storage = match spec.config.storage.unwrap_or(default) {
        Storage::Heap => "appendonly = false".to_owned(),
        orientation => {
            // zstd is a build-time option of Greenplum.
            let sql = "SELECT max(compname::text) AS codec FROM pg_compression WHERE compname IN ('zlib', 'zstd')";
            let codec = client.query_one(sql).await?.get_text("codec");
            format!("appendonly = true, orientation = {orientation}, compresstype = {codec}, compresslevel = 1")
        }
    };
    let partitioning = map_join(&spec.config.partition_by, "", |clause| format!(" PARTITION BY {clause}\n"));
    Ok(Layout { clauses: format!(" WITH ({storage}){distribution}{partitioning}"), distributed_by })
}

pub fn build_distribution_clause(key: &[String]) -> String {
    match key {
        [] => " DISTRIBUTED RANDOMLY".to_owned(),
        _ => format!(" DISTRIBUTED BY ({})", quote_identifiers(key)),
    }
}

/// Returns `CREATE INDEX` for the key of a large `merge` target, so that a merge costs time in proportion to its
/// changes instead of a full scan. A key that is the source's primary key is known to fit in an index.
pub fn build_key_index_sql(table: &TableSpec, source: &SourcePlan, name: &TableName, entry_id: u64) -> Option<String> {
    let can_index = table.config.partition_by.is_none() && matches!(table.config.storage, None | Some(Storage::Heap));
    let is_large = source.expected_bytes >= SMALL_TABLE_BYTES || table.is_streamed();
    let needs_index = table.mode == LoadMode::Merge && source.key_is_unique && is_large;
    let index_name = format!("{KEY_INDEX_PREFIX}{}", ids::hash_json(&(name, entry_id)));
    let key = quote_identifiers(&source.key);
    (can_index && needs_index).then(|| format!("CREATE INDEX {index_name} ON {} ({key})", name.to_sql()))
}
