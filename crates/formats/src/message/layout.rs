//! The columns of a topic's table, and the part of a message that each is read from.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use tailrace_model::{
    AuditColumn, Column, Consistency, DataType, JsonPath, LoadMode, MetadataColumn, PathSegment, Result, SourcePlan,
    StringList, TableSpec, TopicCheckpoint, normalize_field_name,
};

/// A list of these, one for each column, is [`SourcePlan::detail`].
#[derive(Serialize, Deserialize)]
pub(super) enum ColumnSource {
    Field(JsonPath),
    Metadata(MetadataColumn),
}

/// `like` contains the columns of the table that the `like` key names.
pub fn build_source_plan(table: &TableSpec, like: Vec<Column>, checkpoint: &TopicCheckpoint) -> Result<SourcePlan> {
    let metadata: Vec<_> =
        table.list_metadata_columns().map(|(metadata, column)| (ColumnSource::Metadata(metadata), column)).collect();
    // Tailrace adds these columns to tables. `like` skips them instead of reading them from messages.
    let system = MetadataColumn::IN_EVERY_TABLE.into_iter().chain([MetadataColumn::Deleted, MetadataColumn::Absent]);
    let mut reserved_names = Vec::from_iter(system.map(MetadataColumn::get_default_name).chain(AuditColumn::NAMES));
    reserved_names.extend(metadata.iter().map(|(_, column)| column.name.as_str()));
    let is_data_column = |column: &Column| !reserved_names.contains(&column.name.as_str());
    let mut fields = resolve_fields(table, like.into_iter().filter(is_data_column).collect())?;
    if fields.is_empty() && !table.is_raw() {
        fields.push((JsonPath::default(), Column::new("value", DataType::from_name("jsonb"))));
    }
    let fields = fields.into_iter().map(|(path, column)| (ColumnSource::Field(path), column));
    let (column_sources, columns): (Vec<_>, Vec<_>) = fields.chain(metadata).unzip();
    let is_merge = table.mode == LoadMode::Merge;
    let key = if is_merge { table.get_merge_key() } else { StringList::as_slice_or_empty(&table.config.key).to_vec() };
    table.check_referenced_columns(&columns)?;
    Ok(SourcePlan {
        columns,
        key_is_unique: is_merge,
        key,
        consistency: Consistency::PerSplit,
        checkpoint: Some(serde_json::to_value(checkpoint)?),
        snapshot_at: humantime::format_rfc3339_micros(SystemTime::now()).to_string(),
        detail: serde_json::to_string(&column_sources)?,
        ..SourcePlan::default()
    })
}

/// Returns `like_columns`, then the configured columns, which replace any `like` column of the same name.
fn resolve_fields(table: &TableSpec, like_columns: Vec<Column>) -> Result<Vec<(JsonPath, Column)>> {
    let mut configured = table.list_configured_fields()?;
    let mut fields = Vec::new();
    let normalized_names: Vec<_> = like_columns.iter().map(|column| normalize_field_name(&column.name)).collect();
    for (column, normalized_name) in like_columns.into_iter().zip(&normalized_names) {
        let is_ambiguous = normalized_names.iter().filter(|other| *other == normalized_name).count() > 1;
        let name = column.name.clone();
        let segment = if is_ambiguous { PathSegment::Field(name) } else { PathSegment::FuzzyField(name) };
        let relative_path = JsonPath { is_absolute: false, segments: vec![segment] };
        let default_path = table.get_column_path(&column.name).unwrap_or(Ok(relative_path))?;
        let configured_index = configured.iter().position(|(_, configured)| configured.name == column.name);
        let implicit_path = JsonPath { is_absolute: false, segments: vec![PathSegment::Field(column.name.clone())] };
        fields.push(match configured_index.map(|index| configured.remove(index)) {
            Some((path, column)) if path == implicit_path => (default_path, column),
            field => field.unwrap_or((default_path, column)),
        });
    }
    fields.append(&mut configured);
    Ok(fields)
}
