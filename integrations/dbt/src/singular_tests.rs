//! The tests that dbt's generic tests cannot express in every dbt version. Each selects the failing rows.

use tailrace_model::map_join;

use crate::entity::Entity;
use crate::jinja::{quote_identifier, quote_literal};
use crate::sources::supports_generic_tests;
use crate::staging_model::{StagingModel, format_ledger_source_call};

pub fn build_unique_key_test(table: &StagingModel<'_>) -> Option<String> {
    let key = table.get_key_columns();
    let has_generic_test =
        table.has_one_row_per_key() && matches!(&key[..], [column] if supports_generic_tests(column.loaded_name));
    let key = map_join(key, ", ", |column| quote_identifier(&column.name));
    let view = table.format_ref_call();
    (table.has_unique_key() && !has_generic_test)
        .then(|| format!("select {key}\nfrom {view}\ngroup by {key}\nhaving count(*) > 1\n"))
}

pub fn build_value_test(table: &StagingModel<'_>, entities: &[Entity<'_>]) -> String {
    let uses_table = |entity: &&Entity<'_>| entity.event_tables.iter().any(|other| other.view_name == table.view_name);
    let view = table.format_ref_call();
    let sql_tables = entities.iter().filter(uses_table).filter_map(|entity| entity.sql_table);
    let narrowing_checks = sql_tables.flat_map(StagingModel::list_data_columns).filter_map(|column| {
        let target_type = column.data_type;
        let event_column = table.find_matching_column(&column.name)?;
        let event_type = event_column.data_type;
        let name = quote_identifier(&event_column.name);
        let label = quote_literal(&event_column.name);
        // Numbers are compared numerically (1.5 equals 1.50), and others as text, since some types lack equality.
        let cast = if event_type.is_number() { "" } else { "::text" };
        // A value has many text representations, so a text column is checked only for its length.
        let needs_check = !target_type.can_represent(event_type) && (!event_type.is_text() || target_type.is_text());
        let select = format!("select _partition, _offset, {label}, 'it does not fit {target_type}'");
        let condition = format!("{name}::{target_type}::{event_type}{cast} <> {name}{cast}");
        needs_check.then(|| format!("union all\n{select}\nfrom {view}\nwhere {condition}\n"))
    });
    let checks: String = narrowing_checks.collect();
    let select = r#"select "partition", "offset", column_name, reason"#;
    let rejects = format_ledger_source_call("rejects");
    // The reference makes dbt run this test with the view, ahead of the models that use it.
    format!("-- depends_on: {view}\n{select}\nfrom {rejects}\nwhere target = {}\n{checks}", table.format_ledger_name())
}
