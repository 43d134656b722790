//! Maps the server's result column metadata to Tailrace's types.

use mysql_async::consts::ColumnFlags;
use mysql_async::consts::ColumnType::*;
use tailrace_model::{Column, DataType};
use tailrace_sql_source::Attribute;

const BINARY_CHARACTER_SET: u16 = 63;
/// Results are in utf8mb4, and their lengths in bytes.
const MAX_BYTES_PER_CHARACTER: i32 = 4;

pub fn build_attribute(metadata: &mysql_async::Column) -> Attribute {
    let length = metadata.column_length() as i32;
    let decimals = i32::from(metadata.decimals());
    let is_unsigned = metadata.flags().contains(ColumnFlags::UNSIGNED_FLAG);
    let is_enum_or_set = metadata.flags().intersects(ColumnFlags::ENUM_FLAG | ColumnFlags::SET_FLAG);
    // The length of an expression is only an estimate.
    let is_table_column = !metadata.org_table_ref().is_empty();
    let has_max_length = is_table_column && !is_enum_or_set && length > 0;
    let data_type = match (metadata.column_type(), is_unsigned) {
        (MYSQL_TYPE_TINY | MYSQL_TYPE_YEAR, _) | (MYSQL_TYPE_SHORT, false) => DataType::from_name("smallint"),
        (MYSQL_TYPE_SHORT | MYSQL_TYPE_INT24, _) | (MYSQL_TYPE_LONG, false) => DataType::from_name("integer"),
        (MYSQL_TYPE_LONG, true) | (MYSQL_TYPE_LONGLONG, false) => DataType::from_name("bigint"),
        (MYSQL_TYPE_LONGLONG, true) => DataType::with_modifiers("numeric", [20, 0]),
        (MYSQL_TYPE_DECIMAL | MYSQL_TYPE_NEWDECIMAL, _) if is_table_column => {
            DataType::with_modifiers("numeric", [length - i32::from(decimals > 0) - i32::from(!is_unsigned), decimals])
        }
        (MYSQL_TYPE_DECIMAL | MYSQL_TYPE_NEWDECIMAL, _) => DataType::from_name("numeric"),
        (MYSQL_TYPE_FLOAT, _) => DataType::from_name("real"),
        (MYSQL_TYPE_DOUBLE, _) => DataType::from_name("double precision"),
        (MYSQL_TYPE_DATE | MYSQL_TYPE_NEWDATE, _) => DataType::from_name("date"),
        (MYSQL_TYPE_DATETIME | MYSQL_TYPE_DATETIME2, _) => DataType::from_name("timestamp"),
        (MYSQL_TYPE_TIMESTAMP | MYSQL_TYPE_TIMESTAMP2, _) => DataType::from_name("timestamptz"),
        (MYSQL_TYPE_TIME | MYSQL_TYPE_TIME2, _) => DataType::from_name("interval"),
        (MYSQL_TYPE_BIT, _) => DataType::with_modifiers("bit", [length]),
        (MYSQL_TYPE_JSON, _) => DataType::from_name("json"),
        (MYSQL_TYPE_NULL, _) => DataType::from_name("text"),
        _ if metadata.character_set() == BINARY_CHARACTER_SET => DataType::from_name("bytea"),
        (MYSQL_TYPE_STRING | MYSQL_TYPE_VAR_STRING | MYSQL_TYPE_VARCHAR, _) if has_max_length => {
            DataType::with_modifiers("varchar", [length / MAX_BYTES_PER_CHARACTER])
        }
        _ => DataType::from_name("text"),
    };
    // ENUM sorts by its index in the value list, but compares as text.
    let can_split = !is_enum_or_set && !data_type.is_float() && !matches!(data_type.name.as_str(), "bit" | "json");
    Attribute { can_split, ..Column::new(metadata.name_str(), data_type).into() }
}

/// Applies `declared_type` from the catalog, because result metadata reports MariaDB's newer types as `CHAR`.
pub fn apply_declared_type(attribute: &mut Attribute, declared_type: &str) {
    match declared_type {
        "uuid" => attribute.column.data_type = DataType::from_name("uuid"),
        "inet4" | "inet6" => attribute.column.data_type = DataType::from_name("text"),
        // A constant such as 5 would be read as 2005.
        _ if declared_type.starts_with("year") => attribute.can_split = false,
        _ => {}
    }
    attribute.declared_type = Some(declared_type.to_owned());
}
