//! The deletes of merged aggregates, as events. A merged table keeps no row for a delete, and the ledger keeps only a
//! hash of its key, so each is found by hashing the keys that the entity's tables have.

use tailrace_model::{MetadataColumn, build_deleted_key_sql, map_join, sql_text};

use crate::entity::Entity;
use crate::jinja::{self, escape_template, quote_identifier, quote_identifiers};
use crate::staging_model::{StagingColumn, StagingModel, format_ledger_source_call};

/// The common table expressions `known_keys` and `events_and_deletes`, or none if `events` has every relevant delete.
pub fn build_ctes(entity: &Entity<'_>) -> Vec<(&'static str, String)> {
    let mut selects = vec!["select * from events".to_owned()];
    for table in entity.event_tables.iter().filter(|table| table.is_merged()) {
        selects.extend(build_key_hashes(entity, table).iter().map(|key_hash| select_deletes(entity, table, key_hash)));
    }
    // With only one table, the load has already applied every delete.
    if selects.len() == 1 || entity.list_tables().count() == 1 {
        return Vec::new();
    }
    vec![("known_keys", select_known_keys(entity)), ("events_and_deletes", selects.join("\n    union all\n    "))]
}

/// Returns the name of the entity's column that corresponds to the column `column_name` of `table`.
fn find_entity_column<'a>(entity: &Entity<'a>, table: &StagingModel<'_>, column_name: &str) -> Option<&'a str> {
    let mut names = entity.columns.iter().map(|(name, _)| *name);
    names.find(|name| table.find_matching_column(name).is_some_and(|table_column| table_column.name == column_name))
}

/// The distinct values of the entity's key, with any other columns that an aggregate is merged by.
fn select_known_keys(entity: &Entity<'_>) -> String {
    let mut names: Vec<&str> = entity.key.clone();
    for table in entity.event_tables.iter().filter(|table| table.is_merged()) {
        for column in table.get_key_columns() {
            names.extend(find_entity_column(entity, table, &column.name).filter(|name| !names.contains(name)));
        }
    }
    let event_columns = quote_identifiers(&names);
    let Some(table) = entity.sql_table else { return format!("select distinct {event_columns} from events") };
    let table_columns = map_join(&names, ", ", |name| match table.columns.iter().any(|column| column.name == *name) {
        true => quote_identifier(name),
        false => "null".to_owned(),
    });
    let view = table.format_ref_call();
    format!("select {event_columns} from events\n    union\n    select {table_columns} from {view}")
}

/// SQL for each hash under which `table` would record a delete of the row `k` of `known_keys`.
fn build_key_hashes(entity: &Entity<'_>, table: &StagingModel<'_>) -> Vec<String> {
    let target = table.first_entry().target.name.to_string();
    let only_key = entity.key.first().filter(|_| entity.key.len() == 1);
    let message_key = only_key.map(|name| format!("k.{}::text", sql_text::quote_identifier(name)));
    let get_value = |column: &StagingColumn<'_>| match find_entity_column(entity, table, &column.name) {
        Some(name) => Some(format!("k.{}::{}", sql_text::quote_identifier(name), column.data_type)),
        None => message_key.clone().filter(|_| column.name == MetadataColumn::Key.get_default_name()),
    };
    let key_columns = table.get_key_columns().into_iter();
    let field_delete_key: Option<Vec<_>> =
        key_columns.map(|column| Some((Some((column.loaded_name, column.data_type)), get_value(column)?))).collect();
    let tombstone_key = message_key.clone().map(|key| vec![(None, key)]);
    field_delete_key
        .into_iter()
        .chain(tombstone_key)
        .map(|key| escape_template(&build_deleted_key_sql(&target, &key)))
        .collect()
}

/// The deletes of `table` that `key_hash` finds, with the columns of `events`.
///
/// A delete that seems newer than a row which `table` still has is left out: its offset is from a topic that has since
/// been created again, or it is a tombstone for another message key.
fn select_deletes(entity: &Entity<'_>, table: &StagingModel<'_>, key_hash: &str) -> String {
    let columns = map_join(&entity.columns, ", ", |(name, _)| match entity.key.contains(name) {
        true => format!("k.{}", quote_identifier(name)),
        false => "null".to_owned(),
    });
    let origin = jinja::quote_literal(&table.view_name);
    let subscription = table.first_entry().table.get_subscription().expect("an aggregate has a topic");
    let topic = jinja::quote_literal(&subscription.topic.name);
    let same_key = entity.build_key_condition("e", "k");
    let deleted_keys = format_ledger_source_call("deleted_keys");
    format!(
        r#"select {columns},
        {origin}, {topic}, d."partition", d."offset", d."timestamp", true, array[]::text[]
    from known_keys k
    join {deleted_keys} d on d.key = {key_hash}
    where not exists (
        select 1 from events e
        where e._origin = {origin} and {same_key}
          and case when e._partition = d."partition" then e._offset < d."offset" else e._timestamp < d."timestamp" end
    )"#
    )
}
