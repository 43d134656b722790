//! Generates an entity's core model.

use std::collections::BTreeSet;

use tailrace_model::{map_join, sql_text};

use crate::entity::Entity;
use crate::events::{self, COLUMN_SEPARATOR};
use crate::jinja::{format_list, format_string, quote_identifier, quote_identifiers};
use crate::staging_model::{StagingModel, format_ledger_source_call};

pub fn render_model(entity: &Entity<'_>) -> String {
    let mut ctes = if entity.event_tables.is_empty() { Vec::new() } else { events::build_ctes(entity) };
    ctes.extend(entity.sql_table.map(|table| ("loaded", select_loaded_rows(entity, table))));
    ctes.push(("present", select_present_rows(entity)));
    let hash = |names: &[&str]| format!("md5(row({})::text)", quote_identifiers(names));
    let names: Vec<_> = entity.columns.iter().map(|(name, _)| *name).collect();
    let row_key = format!("{} as _row_key", hash(&entity.replacement_key));
    let row_hash = format!("{} as _row_hash", hash(&names));
    ctes.push(("wanted", format!("select *{COLUMN_SEPARATOR}{row_key}{COLUMN_SEPARATOR}{row_hash}\n    from present")));
    let ctes = map_join(ctes, ",\n\n", |(name, query)| format!("{name} as (\n    {query}\n)"));
    // A failed test blocks a model only if the model depends on every relation that the test reads.
    let dependency_comment = format!("-- depends_on: {}\n", format_ledger_source_call("rejects"));
    let dependency_comment = if entity.event_tables.is_empty() { "" } else { &dependency_comment };
    format!("{}\n\n{dependency_comment}with {ctes}\n{}", render_config(entity), include_str!("changes.sql"))
}

fn render_config(entity: &Entity<'_>) -> String {
    let key = sql_text::quote_identifiers(&entity.key);
    let indexes = format_list(["_row_key", &key].into_iter().filter(|columns| !columns.is_empty()));
    let views = map_join(entity.list_tables(), ", ", |table| format!("ref({})", format_string(&table.view_name)));
    let pre_hooks = [
        // Two concurrent builds would both insert the keys that the table lacks.
        "select pg_advisory_xact_lock(hashtext('tailrace model {{ this.identifier }}'))".to_owned(),
        format!("{{{{ tailrace_check_types(this, [{views}]) }}}}"),
    ];
    let index_hook = format!("{{{{ tailrace_indexes(this, {indexes}) }}}}");
    let tags: BTreeSet<_> = entity.list_tables().flat_map(StagingModel::collect_tags).collect();
    let mut settings = vec![
        "materialized=\"incremental\"".to_owned(),
        "unique_key=\"_row_key\"".to_owned(),
        "on_schema_change=\"append_new_columns\"".to_owned(),
        format!("tags={}", format_list(tags)),
        format!("pre_hook={}", format_list(pre_hooks)),
        format!("post_hook={}", format_list(["delete from {{ this }} where _deleted", &index_hook])),
    ];
    if entity.list_tables().any(|table| table.first_entry().target.is_distributed) {
        let distribution_key = if key.is_empty() { "_row_key" } else { &key };
        settings.push(format!("distributed_by={}", format_string(distribution_key)));
        settings.push("appendoptimized=false".to_owned());
    }
    format!("{{{{ config(\n    {}\n) }}}}", settings.join(",\n    "))
}

/// Selects the SQL table's newest row for each key.
fn select_loaded_rows(entity: &Entity<'_>, table: &StagingModel<'_>) -> String {
    let config = &table.first_entry().table.config;
    let key = quote_identifiers(&entity.key);
    let version = config.version_by.iter().chain(&config.cursor).find_map(|name| table.find_column(name));
    let version = version.filter(|_| !key.is_empty() && !table.has_unique_key());
    let view = table.format_ref_call();
    let Some(version) = version else { return format!("select l.*\n    from {view} l") };
    let version = quote_identifier(&version.name);
    format!("select distinct on ({key}) l.*\n    from {view} l\n    order by {key}, {version} desc nulls last")
}

/// Overlays the SQL table's rows, `l`, with the events' newest values, `e`.
fn select_present_rows(entity: &Entity<'_>) -> String {
    let column_list = map_join(&entity.columns, COLUMN_SEPARATOR, |(name, _)| quote_identifier(name));
    let select = format!("select{}", &COLUMN_SEPARATOR[1..]);
    let Some(table) = entity.sql_table.filter(|_| !entity.event_tables.is_empty()) else {
        let source = if entity.sql_table.is_some() { "loaded" } else { "newest\n    where not _deleted" };
        return format!("{select}{column_list}\n    from {source}");
    };
    let value_columns = entity.get_value_columns();
    let columns = map_join(&entity.columns, COLUMN_SEPARATOR, |(name, _)| {
        let condition = match value_columns.iter().position(|(other, _)| other == name) {
            Some(index) => format!("e._has_delete or e._field_ranks[{}] is not null", index + 1),
            None => "e._event_rank is not null".to_owned(),
        };
        let column = quote_identifier(name);
        match table.list_data_columns().any(|table_column| table_column.name == *name) {
            true => format!("case when {condition} then e.{column} else l.{column} end as {column}"),
            false => format!("e.{column}"),
        }
    });
    let join = format!("full join newest e on {}", entity.build_key_condition("e", "l"));
    format!("{select}{columns}\n    from loaded l\n    {join}\n    where e._deleted is not true")
}
