//! Selections, splits and cursors for any SQL source. A connector supplies its own observations and a [`Dialect`], or
//! only a [`SqlEngine`], on which [`SqlSource`] implements a complete source.

pub mod capture;
pub mod cursor;
mod engine;
pub mod planner;
mod portable;
pub mod previous_source;
pub mod relation;
pub mod reread;
pub mod select;
mod source;
pub mod split;
mod takeover;
pub mod version;

pub use cursor::*;
pub use relation::*;
pub use reread::*;
pub use select::*;
pub use version::*;

use std::time::Duration;

use tailrace_codec::value::TimestampValue;
use tailrace_model::{Column, DataType, TableName, TypeFamily, sql_text};

pub use engine::{OpenTransactions, RelationMetadata, SqlEngine};
pub use source::SqlSource;

/// The differences between a source's SQL and standard SQL.
pub trait Dialect: Send + Sync {
    fn quote_identifier(&self, name: &str) -> String {
        sql_text::quote_identifier(name)
    }

    fn quote_table_name(&self, name: &TableName) -> String {
        sql_text::map_join(name.schema.iter().chain([&name.table]), ".", |part| self.quote_identifier(part))
    }

    /// Returns a SQL literal for the canonical `text` of a value.
    fn format_literal(&self, text: &str, data_type: &DataType) -> String;

    /// Returns SQL for the time `text` minus `duration`, or `None` if it cannot be computed.
    fn subtract_duration(&self, text: &str, data_type: &DataType, duration: Duration) -> Option<String> {
        let mut timestamp = TimestampValue::parse(text)?;
        let seconds = duration.as_secs() + u64::from(duration.subsec_nanos() > 0);
        timestamp.seconds = timestamp.seconds.saturating_sub_unsigned(seconds);
        timestamp.has_time = data_type.get_family() != TypeFamily::Date;
        Some(self.format_literal(&timestamp.to_text(), data_type))
    }

    /// Returns a condition that is true only for NULL, and not for a composite value whose fields are NULL.
    fn build_null_condition(&self, expression: &str) -> String {
        format!("{expression} IS NULL")
    }

    /// Returns a condition that is true for every value of `column` that is loaded as NULL.
    fn build_loaded_as_null_condition(&self, column: &Column) -> String {
        self.build_null_condition(&self.quote_identifier(&column.name))
    }

    /// Whether a function in a select list can return several rows.
    fn has_set_returning_functions(&self) -> bool {
        true
    }

    fn get_count_expression(&self) -> &str {
        "COUNT(*)"
    }

    /// Returns the clause after `ORDER BY ...` that skips `offset` rows and fetches one.
    fn build_offset_clause(&self, offset: u64) -> String {
        format!("OFFSET {offset} ROWS FETCH NEXT 1 ROWS ONLY")
    }

    /// Whether a `CASE` expression returns a value of `data_type` unchanged.
    fn is_preserved_by_case_expression(&self, data_type: &DataType) -> bool {
        !data_type.is_array && matches!(data_type.get_family(), TypeFamily::Integer(_) | TypeFamily::Date)
            || data_type.name == "varchar"
    }

    /// Returns a condition that selects at least the rows whose `group_columns` equal those of a row that meets
    /// `condition`. It has the same result for all rows of a group. NULL equals NULL.
    fn build_group_condition(&self, relation: &Relation, group_columns: &[Attribute], condition: &str) -> String {
        sql_text::map_join(group_columns, " AND ", |Attribute { column, not_null, .. }| {
            let name = self.quote_identifier(&column.name);
            let from_clause = format!("FROM {} WHERE {condition}", relation.from_clause);
            let null_condition = format!(" OR {name} IS NULL AND EXISTS (SELECT 1 {from_clause} AND {name} IS NULL)");
            format!("({name} IN (SELECT {name} {from_clause}){})", if *not_null { "" } else { &null_condition })
        })
    }
}

/// The conditions joined by `AND`, or `None` when there are none.
pub fn combine_conditions(conditions: impl IntoIterator<Item = Option<String>>) -> Option<String> {
    let combined = sql_text::map_join(conditions.into_iter().flatten(), " AND ", |sql| sql_text::parenthesize(&sql));
    (!combined.is_empty()).then_some(combined)
}

/// Returns ` WHERE ...`, or an empty string if there are no conditions.
pub fn build_where_clause(conditions: impl IntoIterator<Item = Option<String>>) -> String {
    combine_conditions(conditions).map_or_else(String::new, |combined| format!(" WHERE {combined}"))
}
