//! Quotes identifiers and string literals for ClickHouse SQL.

use tailrace_model::{TableName, map_join};

pub fn quote_identifier(name: &str) -> String {
    format!("`{}`", name.replace('\\', "\\\\").replace('`', "\\`"))
}

pub fn quote_identifiers<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    map_join(names, ", ", |name| quote_identifier(name.as_ref()))
}

pub fn quote_literal(text: &str) -> String {
    format!("'{}'", text.replace('\\', "\\\\").replace('\'', "\\'"))
}

pub fn quote_table_name(name: &TableName) -> String {
    map_join(name.schema.iter().chain([&name.table]), ".", |part| quote_identifier(part))
}
