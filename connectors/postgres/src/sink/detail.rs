//! The part of a plan that only this sink reads.

use serde::{Deserialize, Serialize};
use tailrace_ledger::TargetLedgerState;
use tailrace_model::{CHANGED_COLUMN, Plan, ReplaceBy, Result, TableName, TableSpec, map_join, quote_identifier};

use crate::client::Client;
use crate::greenplum::LoadProfile;
use crate::sink::catalog::{ExistingTable, ResolvedTarget};

/// The name and SQL type of each column.
pub type Columns = [(String, String)];

/// [`tailrace_model::TargetPlan::detail`].
#[derive(Serialize, Deserialize)]
pub struct SinkDetail {
    pub target: ResolvedTarget,
    /// The sequence number of the ledger entry that the plan is based on.
    pub sequence_number: u64,
    /// The state to store in the next ledger entry.
    pub ledger_state: TargetLedgerState,
    pub run_started_at: Option<String>,
    pub has_staging_tables: bool,
    /// Whether the plan relies on the existing table having no rows.
    pub assumes_empty: bool,
    pub empties_table: bool,
    /// Whether the publish creates the table.
    pub creates_table: bool,
    /// The name and type of each column that the target gets values for.
    pub columns: Vec<(String, String)>,
    /// Whether the rows have [`CHANGED_COLUMN`] after the source's columns.
    pub has_changed_flag: bool,
    /// The values of the retention's columns and of the audit columns. A stream's rows have their own for the former.
    pub constants: Vec<Option<String>>,
    pub ddl: Vec<String>,
    /// Run after the rows are loaded, which is faster.
    pub key_index_sql: Option<String>,
    /// The SQL between a staging table's name and its storage clause in `CREATE TABLE`.
    pub staging_columns: String,
    pub staging_distribution: String,
    /// Set if the staging table has the new target's layout, and is renamed to become the target.
    pub final_layout: Option<String>,
    /// Whether incoming rows must be compared with the target's rows, or with each other, before they are inserted.
    pub needs_reconciliation: bool,
    /// For `append`: the columns that identify an incoming row as already in the target.
    pub match_columns: Vec<String>,
    /// The columns that every load of this source has filled.
    pub always_loaded_columns: Vec<String>,
    /// For `merge`: a target row is kept if its value in this column is greater than the incoming row's.
    pub version_column: Option<String>,
    /// Whether other sources fill the table too, so that a primary key does not identify a row.
    pub is_shared: bool,
}

impl SinkDetail {
    pub fn from_plan(plan: &Plan) -> Result<Self> {
        Ok(serde_json::from_str(&plan.target.detail)?)
    }

    /// A table that will be renamed starts in the target's schema, so that it gets that schema's default grants.
    pub fn get_staging_table_sql(&self, client: &Client, plan_id: &str) -> String {
        let schema = self.target.name.schema.as_ref().filter(|_| self.final_layout.is_some());
        TableName::new(schema.unwrap_or(&client.config.ledger_schema), format!("_tailrace_{plan_id}")).to_sql()
    }

    pub fn build_load_profile<'a>(&self, table: &'a TableSpec, is_large: bool) -> LoadProfile<'a> {
        let has_append_optimised_rows = self
            .get_retained_table()
            .is_some_and(|existing| existing.is_append_optimised && existing.estimated_rows > 0.0);
        let has_delete = (self.empties_table || table.config.replace_where.is_some())
            && table.config.replace_by != Some(ReplaceBy::Truncate);
        // See `TablePublisher::would_prevent_vacuum`.
        LoadProfile { table, is_large, avoids_copy: has_append_optimised_rows && has_delete && !self.assumes_empty }
    }

    pub fn has_triggers(&self) -> bool {
        self.target.existing.as_ref().is_some_and(|existing| existing.has_triggers)
    }

    /// Returns the existing target table, unless the load recreates it.
    pub fn get_retained_table(&self) -> Option<&ExistingTable> {
        self.target.existing.as_ref().filter(|_| !self.creates_table)
    }

    pub fn is_generated(&self, name: &str) -> bool {
        self.get_retained_table().and_then(|table| table.find_column(name)).is_some_and(|column| column.is_generated)
    }

    /// Returns the names of the columns that the load writes: all that it has values for, except generated columns.
    pub fn list_written_columns(&self) -> impl Iterator<Item = &String> {
        self.columns.iter().map(|(name, _)| name).filter(|name| !self.is_generated(name))
    }

    /// Returns the names of the non-generated target columns that the load has no values for.
    pub fn list_target_only_columns(&self) -> Vec<&String> {
        let columns = self.get_retained_table().into_iter().flat_map(|table| &table.columns);
        let names = columns.filter(|column| !column.is_generated).map(|column| &column.column.name);
        names.filter(|name| self.columns.iter().all(|(loaded_name, _)| loaded_name != *name)).collect()
    }

    /// The names and types of the values in a row as it is sent.
    pub fn list_sent_columns(&self) -> Vec<(String, String)> {
        let mut columns = self.columns.clone();
        if self.has_changed_flag {
            columns.insert(columns.len() - self.constants.len(), (CHANGED_COLUMN.to_owned(), "boolean".to_owned()));
        }
        columns
    }
}

pub fn format_column_definitions(columns: &Columns) -> String {
    map_join(columns, ", ", |(name, sql_type)| format!("{} {sql_type}", quote_identifier(name)))
}
