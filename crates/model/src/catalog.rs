//! Source and target catalog metadata of a loaded table.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Column, TableName, TableSpec};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LoadedTable {
    pub table: TableSpec,
    pub source: SourceTable,
    pub target: TargetTable,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SourceTable {
    pub columns: Vec<Column>,
    /// The primary key.
    pub key: Vec<String>,
    /// An estimate, unless the table is small.
    #[serde(rename = "rows")]
    pub row_count: u64,
    /// Whether an incremental load detects rows that were updated without a new cursor value.
    pub has_row_versions: bool,
    /// Whether the source's settings, and the table's key and columns, allow `capture: log`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub can_capture: bool,
    pub comment: Option<String>,
    /// Comments by column name.
    #[serde(rename = "comments")]
    pub column_comments: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TargetTable {
    /// The schema-qualified name.
    pub name: TableName,
    pub columns: Vec<Column>,
    /// Whether the database distributes rows across segments.
    pub is_distributed: bool,
    pub ledger_schema: String,
    /// See [`crate::topic::TopicCheckpoint::is_topic_recreated`].
    #[serde(rename = "has_outlived_topic")]
    pub is_topic_recreated: bool,
}
