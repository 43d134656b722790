//! The differences between PostgreSQL's SQL and standard SQL.

use std::time::Duration;

use tailrace_model::{DataType, map_join, quote_identifier, quote_literal};
use tailrace_sql_source::{Attribute, Dialect, Relation};

pub struct PostgresDialect;

impl Dialect for PostgresDialect {
    /// Casts only the types that are used in arithmetic: the server coerces any other literal to the column's type.
    fn format_literal(&self, text: &str, data_type: &DataType) -> String {
        let supports_arithmetic = data_type.is_number() || data_type.has_seconds() || data_type.name == "date";
        let literal = quote_literal(text);
        if supports_arithmetic && !data_type.is_array { format!("{literal}::{}", data_type.name) } else { literal }
    }

    fn subtract_duration(&self, text: &str, data_type: &DataType, duration: Duration) -> Option<String> {
        Some(format!("{} - interval '{} seconds'", self.format_literal(text, data_type), duration.as_secs_f64()))
    }

    fn is_preserved_by_case_expression(&self, _: &DataType) -> bool {
        true
    }

    /// Wrapping a value in an array makes NULL equal to NULL, and still allows a hash join.
    fn build_group_condition(&self, relation: &Relation, group_columns: &[Attribute], condition: &str) -> String {
        let values = map_join(group_columns, ", ", |key| match (quote_identifier(&key.column.name), key.not_null) {
            (name, true) => name,
            (name, false) => format!("ARRAY[{name}]"),
        });
        format!("({values}) IN (SELECT {values} FROM {} WHERE {condition})", relation.from_clause)
    }

    fn build_null_condition(&self, expression: &str) -> String {
        format!("{expression} IS NOT DISTINCT FROM NULL")
    }
}
