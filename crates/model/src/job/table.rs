//! The specification of a load: a table entry with resolved names and validated keys.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{KeyScope, LoadMode, MessageFilter, RejectLimit, SchemaChanges, StringList, Subscription, TableConfig};
use crate::error::{Error, Result, missing_column_error, truncate_text};
use crate::{CaptureSpec, Column, DataType, TableName, TablePattern, ids, map_join, normalize_name};

/// The [`TableSpec::get_source_key`] of every query. Part of the ledger format.
pub const QUERY_SOURCE_KEY: &str = "(query)";

/// [`TableSpec::get_load_key`] hashes the serialized variant names, so they are part of the ledger format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SourceSpec {
    Table(TableName),
    Query(String),
    /// A path or a glob.
    Files(String),
    Topic(Subscription),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TableSpec {
    pub source: String,
    pub target: String,
    #[serde(rename = "origin")]
    pub source_spec: SourceSpec,
    pub into: TableName,
    /// `history` is [`LoadMode::Merge`] here, with a [`Self::get_retention`].
    pub mode: LoadMode,
    /// Set if the table's changes are read from the source's log.
    pub capture: Option<Arc<CaptureSpec>>,
    /// Every key, with defaults applied and parameters bound.
    #[serde(rename = "keys")]
    pub config: TableConfig,
    /// Whether `where` or `query` has a parameter, so that runs may select different rows.
    pub has_filter_parameter: bool,
    /// Whether the entry has `replace_where: true`, which `config` omits.
    pub confirms_whole_table: bool,
    /// The [`Self::get_source_key`] of each entry of the job that has the same target.
    #[serde(rename = "sibling_feeds")]
    pub sibling_source_keys: Arc<[String]>,
    /// The [`Self::get_source_key`] under which the ledger still stores this source, if it was renamed.
    #[serde(rename = "former_feed")]
    pub previous_source_key: Option<String>,
}

impl TableSpec {
    pub fn get_subscription(&self) -> Option<&Subscription> {
        if let SourceSpec::Topic(subscription) = &self.source_spec { Some(subscription) } else { None }
    }

    pub fn get_aggregate(&self) -> Option<&str> {
        if let MessageFilter::Aggregate(name) = &self.get_subscription()?.filter { Some(name) } else { None }
    }

    /// The name of the table, the aggregate or the topic, or the start of the query.
    pub fn format_source_name(&self) -> String {
        match &self.source_spec {
            SourceSpec::Table(name) => name.to_string(),
            SourceSpec::Files(path) => path.clone(),
            SourceSpec::Query(query) => truncate_text(&map_join(query.split_whitespace(), " ", str::to_owned), 80),
            SourceSpec::Topic(subscription) => self.get_aggregate().unwrap_or(&subscription.topic.name).to_owned(),
        }
    }

    /// Whether `pattern`, from `--table` or `needs`, matches this table.
    pub fn matches_pattern(&self, pattern: &TablePattern) -> bool {
        match &self.source_spec {
            _ if pattern.matches(&self.into) => true,
            SourceSpec::Table(name) => pattern.matches(name),
            SourceSpec::Files(path) => pattern.to_table_name().to_directory_name().trim_start_matches("./") == path,
            SourceSpec::Query(_) | SourceSpec::Topic(_) => false,
        }
    }

    /// Whether `name` matches this table, either as a pattern or as an exact aggregate name.
    pub fn matches_name(&self, name: &str) -> bool {
        self.get_aggregate() == Some(name)
            || TablePattern::parse(name).is_ok_and(|pattern| self.matches_pattern(&pattern))
    }

    /// Returns a key that distinguishes the loads of one run into one target.
    pub fn get_load_key(&self) -> String {
        if self.get_subscription().is_some() {
            return ids::hash_json(&self.get_source_key());
        }
        let source = normalize_name(&self.source);
        ids::hash_json(&(&self.source_spec, source, &self.config.filter, &self.config.replace_where))
    }

    /// A target stores one checkpoint per source key and source connection, regardless of the job name.
    pub fn get_source_key(&self) -> String {
        match &self.source_spec {
            SourceSpec::Table(name) => name.to_string(),
            SourceSpec::Query(_) => QUERY_SOURCE_KEY.to_owned(),
            // The path, which often has a parameter, is omitted: a file must load once, whichever pattern matched it.
            SourceSpec::Files(_) => "(files)".to_owned(),
            SourceSpec::Topic(subscription) => {
                format!("{}/{}", subscription.topic.name, self.get_aggregate().unwrap_or("*"))
            }
        }
    }

    /// Hashes `where` and `query`, which determine the selected rows. Part of the ledger format.
    pub fn hash_filter(&self) -> String {
        ids::hash_json(&(&self.config.filter, &self.config.query))
    }

    pub fn has_position(&self) -> bool {
        self.config.cursor.is_some() || self.is_streamed()
    }

    /// Whether the table is loaded batch by batch, from a topic or a log.
    pub fn is_streamed(&self) -> bool {
        self.get_subscription().is_some() || self.is_captured()
    }

    /// Whether the first run starts from the maximum cursor value in the target.
    pub fn starts_at_target(&self) -> bool {
        self.config.initial.as_ref().is_some_and(|initial| initial.0 == "target")
    }

    /// Returns the lowest cursor value to load, if `initial` sets one.
    pub fn get_initial_value(&self) -> Option<&str> {
        self.config.initial.as_ref().filter(|_| !self.starts_at_target()).map(|initial| initial.0.as_str())
    }

    /// Whether the load skips files that it has already loaded.
    pub fn tracks_files(&self) -> bool {
        matches!(self.source_spec, SourceSpec::Files(_))
            && (self.mode == LoadMode::Append || self.config.archive.is_some())
    }

    /// Fails if the entry has a [`KeyScope::TargetOption`] key that is not among the `supported` ones of `target`.
    pub fn check_target_options(&self, supported: &[&str], target: &str) -> Result<()> {
        // The raw table has a default `storage`.
        let is_supported = |key: &str| supported.contains(&key) || (key == "storage" && self.is_raw());
        let mut keys = self.config.list_keys();
        let key = keys.find(|(key, scopes)| scopes.contains(&KeyScope::TargetOption) && !is_supported(key));
        key.map_or(Ok(()), |(key, _)| Err(Error::usage(format!("`{key}` does not apply to {target}"))))
    }

    /// Fails if a job key references a column that is not in `columns`, the source's columns.
    pub fn check_column_names(&self, columns: &[Column]) -> Result<()> {
        let config = &self.config;
        // For files, the `columns` key is the schema, of which `select` may choose a subset.
        let overrides = config.columns.iter().filter(|_| !matches!(self.source_spec, SourceSpec::Files(_)));
        let names_by_key = [
            ("key", StringList::as_slice_or_empty(&config.key).iter().collect::<Vec<_>>()),
            ("version_by", config.version_by.iter().collect()),
            ("order_by", StringList::as_slice_or_empty(&config.order_by).iter().collect()),
            ("epoch", config.epoch.iter().flat_map(super::EpochUnits::list_columns).collect()),
            ("columns", overrides.flat_map(|columns| columns.keys()).collect()),
            ("cursor", config.cursor.iter().filter(|_| self.mode == LoadMode::Append).collect()),
        ];
        let is_missing = |name: &&&String| columns.iter().all(|column| column.name != ***name);
        let missing = names_by_key.iter().find_map(|(key, names)| Some((key, names.iter().find(is_missing)?)));
        missing.map_or(Ok(()), |(key, name)| Err(missing_column_error(key, name, columns)))
    }

    /// Returns `columns` with the type overrides of the `columns` key applied.
    pub fn apply_configured_types(&self, columns: &[Column]) -> Vec<Column> {
        let override_type =
            |column: &Column| Some(Column::new(&column.name, self.config.columns.as_ref()?.get(&column.name)?.clone()));
        columns.iter().map(|column| override_type(column).unwrap_or_else(|| column.clone())).collect()
    }

    /// Returns the target type that `columns` sets for `column`. For files and topics, that key describes the source.
    pub fn get_requested_type(&self, column: &str) -> Option<&DataType> {
        let is_sql = matches!(self.source_spec, SourceSpec::Table(_) | SourceSpec::Query(_));
        self.config.columns.as_ref().filter(|_| is_sql)?.get(column)
    }

    pub fn replaces_whole_table(&self) -> bool {
        self.mode == LoadMode::Replace && self.config.replace_where.is_none()
    }

    pub fn get_schema_changes(&self) -> SchemaChanges {
        self.config.schema_changes.unwrap_or(SchemaChanges::Add)
    }

    pub fn get_max_rejects(&self) -> RejectLimit {
        let default = self.get_subscription().map_or(RejectLimit::Rows(0), |_| RejectLimit::OnePercentOrHundred);
        self.config.max_rejects.unwrap_or(default)
    }

    pub fn propagates_deletes(&self) -> bool {
        self.config.has_deletes() || (self.is_captured() && self.config.deletes.is_none())
    }
}
