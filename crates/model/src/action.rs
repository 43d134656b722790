//! What a run does with each table, and the catalog lookups that expand a job.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{TableName, TableSpec};

/// The operation to apply to each table. Any operation on a database is a run, so that connection limits apply to it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunAction {
    #[default]
    Load,
    Resolve,
    Plan,
    Describe,
    /// Reads the metadata of a loaded table, for dbt.
    Catalog,
    Verify,
    ShowState,
    /// Checks, on every worker, whether the target's segments can fetch rows from it.
    Probe,
    /// Plans one table, and reads each split when a Flight client asks for it.
    Stream,
    /// Removes a capture's replication slot and publication, and its tables' positions.
    DropCapture,
    /// Cursor values by table name; `None` clears the saved position.
    SetState(BTreeMap<String, Option<String>>),
}

impl RunAction {
    /// Returns the position that this action sets for `table`, if any. `Some(None)` clears the position.
    pub fn get_position_override(&self, table: &TableSpec) -> Option<Option<&str>> {
        let Self::SetState(values) = self else { return None };
        values.iter().find(|(name, _)| table.matches_name(name)).map(|(_, value)| value.as_deref())
    }
}

/// How a load re-reads rows that precede its saved position.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RereadMode {
    /// `--backfill`: upserts the whole source, and saves a new position.
    Backfill,
    /// `verify --repair`: upserts the rows that differ, and leaves the position as it is.
    Repair,
}

/// A database query that job expansion depends on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CatalogRequest {
    Entries { connection: String, query: String },
    Tables { connection: String },
}

impl CatalogRequest {
    pub fn connection(&self) -> &str {
        let (Self::Entries { connection, .. } | Self::Tables { connection }) = self;
        connection
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CatalogResponse {
    /// One JSON object per row.
    Entries(Vec<serde_json::Map<String, serde_json::Value>>),
    Tables(Vec<ListedTable>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ListedTable {
    pub name: TableName,
    /// False for views and partitions. Wildcards skip them, since their rows are loaded through other tables.
    #[serde(rename = "holds_own_rows")]
    pub stores_rows: bool,
    /// Whether the unqualified name resolves to this table.
    pub in_search_path: bool,
}
