//! Generates `sources.yml`.

use serde_json::{Value, json};
use tailrace_config::to_yaml;

use crate::jinja::{escape_template, quote_identifier};
use crate::staging_model::{LEDGER_SOURCE, StagingModel};

pub fn render_sources(tables: &[StagingModel<'_>]) -> String {
    let schema_sources = tables.chunk_by(|left, right| left.source_name == right.source_name).map(|tables| {
        let schema = tables[0].first_entry().target.name.schema.as_deref().unwrap_or_default();
        build_source(&tables[0].source_name, schema, tables.iter().map(build_table).collect())
    });
    let ledger_source = tables.first().map(|table| {
        let tables = ["loads", "rejects", "deleted_keys"].map(|name| json!({"name": name}));
        build_source(LEDGER_SOURCE, &table.first_entry().target.ledger_schema, tables.into())
    });
    to_yaml(&json!({"version": 2, "sources": schema_sources.chain(ledger_source).collect::<Vec<_>>()}))
}

/// Returns the identifier, and whether dbt should quote it. Only newer dbt versions escape the quotes inside a name.
fn prepare_identifier(name: &str) -> (String, bool) {
    if name.contains('"') { (quote_identifier(name), false) } else { (escape_template(name), true) }
}

fn build_source(name: &str, schema: &str, tables: Vec<Value>) -> Value {
    let (schema, quote) = prepare_identifier(schema);
    json!({"name": name, "schema": schema, "quoting": {"schema": quote}, "tables": tables})
}

fn build_table(table: &StagingModel<'_>) -> Value {
    let source = &table.first_entry().source;
    let key = table.get_key_columns();
    let columns = table.columns.iter().map(|column| {
        let name = column.loaded_name;
        let mut entry = json!({"name": escape_template(name), "data_type": column.data_type, "quote": true});
        if let Some(comment) = source.column_comments.get(name) {
            entry["description"] = escape_template(comment).into();
        }
        if table.has_one_row_per_key() && key.iter().any(|key| key.loaded_name == name) && supports_generic_tests(name)
        {
            // A key that is configured in the job may contain NULLs.
            let is_required = source.key.iter().any(|key| key == name) || table.is_event_table();
            let tests = [is_required.then_some("not_null"), (key.len() == 1).then_some("unique")];
            entry["tests"] = tests.into_iter().flatten().collect();
        }
        entry
    });
    let loaded_from = format!("Loaded from {}.", table.first_entry().table.format_source_name());
    let (name, quote) = prepare_identifier(&table.first_entry().target.name.table);
    json!({
        "name": table.name,
        "identifier": name,
        "quoting": {"identifier": quote},
        "description": escape_template(source.comment.as_ref().unwrap_or(&loaded_from)),
        "tags": table.collect_tags().into_iter().map(|tag| escape_template(tag)).collect::<Vec<_>>(),
        "columns": columns.collect::<Vec<_>>(),
    })
}

/// dbt's generic tests insert a column's name into a template without escaping it.
pub fn supports_generic_tests(column: &str) -> bool {
    !column.contains(['{', '"', '\'', '\\'])
}
