//! Finds the key under which an earlier load recorded a table's source.

use tailrace_ledger::OrphanSource;
use tailrace_model::{
    ListedTable, Position, QUERY_SOURCE_KEY, SourceSpec, TableName, TablePattern, TableSpec, has_word,
};

use crate::CursorCheckpoint;

/// Returns the key of the element of `orphans` that matches `table`. `relation_id` is
/// [`crate::version::SourceVersion::relation_id`] of the source table.
pub fn find_previous_source_key(
    table: &TableSpec,
    relation_id: Option<u32>,
    tables: &[ListedTable],
    orphans: &[OrphanSource],
) -> Option<String> {
    let resolve = |name: &TableName| {
        let mut default_names = tables.iter().filter(|listed| listed.in_search_path).map(|listed| &listed.name);
        default_names.find(|listed| name.schema.is_none() && listed.table == name.table).unwrap_or(name).clone()
    };
    let is_previous_source = |orphan: &&OrphanSource| {
        let checkpoint = match &orphan.position {
            Some(Position::Checkpoint(saved)) => serde_json::from_value::<CursorCheckpoint>(saved.clone()).ok(),
            _ => None,
        };
        // The ledger stores only a hash of a query, so the query may have read any table.
        if orphan.source_key == QUERY_SOURCE_KEY {
            return checkpoint.is_some();
        }
        let Ok(pattern) = TablePattern::parse(&orphan.source_key) else { return false };
        let previous_name = pattern.to_table_name();
        let previous_id = checkpoint.as_ref().and_then(|saved| saved.version.as_ref()?.relation_id);
        let has_same_id = relation_id.is_some() && relation_id == previous_id;
        match &table.source_spec {
            SourceSpec::Table(name) => resolve(name) == resolve(&previous_name) || has_same_id,
            SourceSpec::Query(query) => {
                checkpoint.is_some() && has_word(&query.to_lowercase(), &previous_name.table.to_lowercase())
            }
            SourceSpec::Files(_) | SourceSpec::Topic(_) => false,
        }
    };
    let keys = orphans.iter().filter(is_previous_source).map(|orphan| &orphan.source_key);
    keys.min_by_key(|key| *key == QUERY_SOURCE_KEY).cloned()
}
