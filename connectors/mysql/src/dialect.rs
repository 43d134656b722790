//! MySQL's SQL, in a session with `ANSI_QUOTES` and `NO_BACKSLASH_ESCAPES`.

use tailrace_codec::value::{self, Decimal, TimestampValue};
use tailrace_model::{Column, DataType, Result, SqlRegion, TypeFamily, map_join, quote_literal, split_regions};
use tailrace_sql_source::Dialect;

pub struct MysqlDialect;

impl Dialect for MysqlDialect {
    fn quote_identifier(&self, name: &str) -> String {
        format!("`{}`", name.replace('`', "``"))
    }

    /// The zero date has no equivalent in the target, and loads as NULL.
    fn build_loaded_as_null_condition(&self, column: &Column) -> String {
        let name = self.quote_identifier(&column.name);
        let is_date = matches!(column.data_type.get_family(), TypeFamily::Date | TypeFamily::Timestamp { .. });
        if is_date { format!("{name} IS NULL OR {name} = 0") } else { format!("{name} IS NULL") }
    }

    fn format_literal(&self, text: &str, data_type: &DataType) -> String {
        let is_date = matches!(data_type.get_family(), TypeFamily::Date | TypeFamily::Timestamp { .. });
        match data_type.get_family() {
            // A quoted number would be compared as a float.
            _ if data_type.is_number() && Decimal::parse(text).is_some() => text.trim().to_owned(),
            _ if is_date && let Some(timestamp) = TimestampValue::parse(text) => {
                quote_literal(&TimestampValue { has_zone: false, ..timestamp }.to_text())
            }
            TypeFamily::Bytes => format_hex_literal(&value::parse_bytea(text)),
            // The server would convert invalid text to zero with only a warning. An unknown identifier makes the query
            // fail, with `text` in the message.
            _ if data_type.is_number() || is_date => self.quote_identifier(&format!("{text} (not a {data_type})")),
            _ => quote_literal(text),
        }
    }

    fn has_set_returning_functions(&self) -> bool {
        false
    }

    fn build_offset_clause(&self, offset: u64) -> String {
        format!("LIMIT 1 OFFSET {offset}")
    }

    fn is_preserved_by_case_expression(&self, data_type: &DataType) -> bool {
        !matches!(data_type.name.as_str(), "bit" | "real" | "double precision" | "bytea" | "uuid" | "smallint")
    }
}

/// The driver scans for `:name` parameters outside strings and treats `\'` as an escape, so string literals that
/// contain it are rewritten in hexadecimal.
pub fn escape_for_driver(query: &str) -> Result<String> {
    if !query.contains("\\'") {
        return Ok(query.to_owned());
    }
    Ok(map_join(split_regions(query)?, "", |(region, text)| match region {
        SqlRegion::Literal if text.contains("\\'") => {
            format!(" _utf8mb4 {} ", format_hex_literal(text[1..text.len() - 1].replace("''", "'").as_bytes()))
        }
        _ => text.to_owned(),
    }))
}

fn format_hex_literal(bytes: &[u8]) -> String {
    format!("X'{}'", &tailrace_codec::text::format_bytea(bytes)[2..])
}
