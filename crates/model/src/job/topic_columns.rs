//! The columns of a topic's table that can be derived from its entry.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::{EpochUnits, LoadMode, MessageFilter, StringList, TableSpec};
use crate::{Column, Error, JsonPath, Result, TablePattern, format_suggestion};

/// A column that Tailrace adds to a topic's table.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum MetadataColumn {
    Topic,
    Partition,
    Offset,
    Timestamp,
    Key,
    Aggregate,
    Value,
    /// Whether an appended event matches `delete_when`.
    Deleted,
    /// The names of the columns whose fields the event lacks, which a dbt core model must distinguish from `null`.
    Absent,
}

impl MetadataColumn {
    pub const IN_EVERY_TABLE: [Self; 5] = [Self::Topic, Self::Partition, Self::Offset, Self::Timestamp, Self::Key];

    pub fn get_default_name(self) -> &'static str {
        METADATA_COLUMNS[self as usize].1
    }
}

/// Each metadata column with its default name and type.
const METADATA_COLUMNS: [(MetadataColumn, &str, &str); 9] = [
    (MetadataColumn::Topic, "_topic", "text"),
    (MetadataColumn::Partition, "_partition", "integer"),
    (MetadataColumn::Offset, "_offset", "bigint"),
    (MetadataColumn::Timestamp, "_timestamp", "timestamptz"),
    (MetadataColumn::Key, "_key", "text"),
    (MetadataColumn::Aggregate, "aggregate", "text"),
    (MetadataColumn::Value, "value", "text"),
    (MetadataColumn::Deleted, "_deleted", "boolean"),
    (MetadataColumn::Absent, "_absent", "text[]"),
];

impl TableSpec {
    pub fn get_metadata_column_name(&self, column: MetadataColumn) -> &str {
        let default_name = column.get_default_name();
        self.config.rename.as_ref().and_then(|names| names.get(default_name)).map_or(default_name, String::as_str)
    }

    /// Empty unless the table is merged.
    pub fn get_merge_key(&self) -> Vec<String> {
        match StringList::as_slice_or_empty(&self.config.key) {
            _ if self.mode != LoadMode::Merge => Vec::new(),
            [] => vec![self.get_metadata_column_name(MetadataColumn::Key).to_owned()],
            key => key.to_vec(),
        }
    }

    pub fn is_raw(&self) -> bool {
        self.get_subscription().is_some_and(|subscription| subscription.filter == MessageFilter::Raw)
    }

    fn list_metadata_definitions(&self) -> impl Iterator<Item = &(MetadataColumn, &'static str, &'static str)> {
        METADATA_COLUMNS.iter().filter(|(column, ..)| match column {
            MetadataColumn::Aggregate | MetadataColumn::Value => self.is_raw(),
            MetadataColumn::Deleted => self.mode == LoadMode::Append && self.config.delete_when.is_some(),
            MetadataColumn::Absent => self.config.entity.is_some() && !self.is_raw(),
            _ => true,
        })
    }

    pub fn list_metadata_columns(&self) -> impl Iterator<Item = (MetadataColumn, Column)> {
        self.list_metadata_definitions().map(|&(column, _, default_type)| {
            let configured = self.config.columns.iter().flatten().find(|(key, _)| self.overrides_type(key, column));
            let parse_default_type = || default_type.parse().expect("the default type name is valid");
            let data_type = configured.map_or_else(parse_default_type, |(_, data_type)| data_type.clone());
            (column, Column::new(self.get_metadata_column_name(column), data_type))
        })
    }

    /// Whether `key`, a name under `columns`, overrides the type of `column`. The position columns keep their types,
    /// since comparisons depend on them.
    fn overrides_type(&self, key: &str, column: MetadataColumn) -> bool {
        let is_renamed = self.is_raw() && key == self.get_metadata_column_name(column);
        let is_named = key == column.get_default_name() || is_renamed;
        is_named && matches!(column, MetadataColumn::Key | MetadataColumn::Aggregate | MetadataColumn::Value)
    }

    /// Returns the columns that the `columns` key reads from the message, each with its path.
    pub fn list_configured_fields(&self) -> Result<Vec<(JsonPath, Column)>> {
        let is_metadata_column =
            |name: &str| self.list_metadata_definitions().any(|(column, ..)| self.overrides_type(name, *column));
        let configured = self.config.columns.iter().flatten().filter(|(name, _)| !is_metadata_column(name));
        let fields = configured.map(|(key, data_type)| {
            let (path, name) = match self.get_column_path(key) {
                Some(path) => (path?, key.clone()),
                None => JsonPath::parse(key).map(|path| (path.clone(), path.to_column_name()))?,
            };
            Ok((path, Column { name, data_type: data_type.clone() }))
        });
        fields.collect()
    }

    pub fn get_column_path(&self, column: &str) -> Option<Result<JsonPath>> {
        self.config.paths.as_ref()?.get(column).map(|path| JsonPath::parse(path))
    }

    /// Runs all validation that needs no database.
    pub fn check_topic_keys(&self) -> Result<()> {
        let config = &self.config;
        let default_names = || self.list_metadata_definitions().map(|(_, name, _)| *name);
        let mut renamed = config.rename.iter().flatten().map(|(name, _)| name);
        if let Some(name) = renamed.find(|name| default_names().all(|default_name| default_name != *name)) {
            let hint = format_suggestion(name, default_names());
            return Err(Error::usage(format!("`rename`: Tailrace adds no column \"{name}\" to this table{hint}")));
        }
        let paths = config.paths.iter().flatten().map(|(_, path)| path);
        let conditions = config.delete_when.iter().flatten().map(|(path, _)| path);
        paths.chain(conditions).try_for_each(|path| JsonPath::parse(path).map(drop))?;
        config.like.as_deref().map(TablePattern::parse).transpose()?;
        let fields = self.list_configured_fields().map_err(|error| error.context("`columns`"))?;
        if let Some((_, Column { name, .. })) = fields.first().filter(|_| self.is_raw()) {
            let message = format!("`columns`: the raw table has no column \"{name}\" whose type can be chosen");
            return Err(Error::usage(message));
        }
        let mut columns: Vec<_> = fields.into_iter().map(|(_, column)| column).collect();
        columns.extend(self.list_metadata_columns().map(|(_, column)| column));
        let mut names = HashSet::new();
        if let Some(name) = columns.iter().map(|c| &c.name).find(|name| name.is_empty() || !names.insert(*name)) {
            let hint = "name it under `columns`, and give its path under `paths`";
            return Err(Error::usage(format!("the column \"{name}\" needs a name of its own; {hint}")));
        }
        if config.like.is_none() && config.columns.is_some() { self.check_referenced_columns(&columns) } else { Ok(()) }
    }

    /// Fails if `key`, `paths` or `epoch` references a column that is not in `columns`.
    pub fn check_referenced_columns(&self, columns: &[Column]) -> Result<()> {
        let names = || columns.iter().map(|column| column.name.as_str());
        let path_references = self.config.paths.iter().flatten().map(|(name, _)| ("paths", name));
        let epoch_references = self.config.epoch.iter().flat_map(EpochUnits::list_columns).map(|name| ("epoch", name));
        let key_references = StringList::as_slice_or_empty(&self.config.key).iter().map(|name| ("key", name));
        let mut references = key_references.chain(path_references).chain(epoch_references);
        references.find(|(_, name)| names().all(|column_name| column_name != *name)).map_or(Ok(()), |(key, name)| {
            let hint = format_suggestion(name, names());
            Err(Error::usage(format!("`{key}`: the table has no column \"{name}\"{hint}")))
        })
    }
}
