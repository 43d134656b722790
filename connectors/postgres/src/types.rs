//! Maps the server's types to Tailrace's.

use tailrace_model::{Column, DataType, Error, Result, TableName, quote_literal};

use crate::client::{Client, TextRow};

/// Types with lower oids are built in, and the same on every server that has them.
const FIRST_CUSTOM_OID: u32 = 10_000;
const MAX_NAME_BYTES: usize = 63;

/// Whether the type `oid` is built in, so that it can be resolved without a catalog query.
pub fn is_built_in(oid: u32) -> bool {
    oid < FIRST_CUSTOM_OID && tokio_postgres::types::Type::from_oid(oid).is_some()
}

/// `row` must have `attname`, `atttypid`, and `format_type` as `type`.
pub async fn resolve_column(client: &Client, row: &TextRow) -> Result<Column> {
    let data_type = resolve_data_type(client, row.get_number("atttypid")?, &row.get_text("type")).await?;
    Ok(Column::new(row.get_text("attname"), data_type))
}

/// A domain becomes its base type. An enum, a composite or a custom range becomes text, which holds any of its values.
pub async fn resolve_data_type(client: &Client, mut oid: u32, type_name: &str) -> Result<DataType> {
    let mut type_name = type_name.to_owned();
    let mut dimensions = 0;
    let mut modifier = -1;
    while !is_built_in(oid) {
        let sql = format!(
            "SELECT typtype, typname, typdelim, typtypmod, typcategory = 'A' AND typtype = 'b' AS is_array, typelem, typbasetype, \
             format_type(typbasetype, typtypmod) AS base, format_type(typelem, {modifier}) AS element FROM pg_type WHERE oid = {oid}"
        );
        let type_row = client.query_one(&sql).await?;
        match type_row.get("typtype") {
            Some("d") => {
                oid = type_row.get_number("typbasetype")?;
                type_name = type_row.get_text("base");
                modifier = type_row.get_number::<i32>("typtypmod")?;
            }
            // An array with another delimiter could not be read as `text[]`.
            _ if type_row.get_bool("is_array") && type_row.get("typdelim") != Some(",") => {
                return Ok(DataType::from_name("text"));
            }
            _ if type_row.get_bool("is_array") => {
                oid = type_row.get_number("typelem")?;
                type_name = type_row.get_text("element");
                dimensions += 1;
            }
            kind => {
                type_name = if kind == Some("b") { type_row.get_text("typname") } else { "text".to_owned() };
                break;
            }
        }
    }
    let element_type = type_name.parse().unwrap_or_else(|_| DataType::from_name("text"));
    Ok(match dimensions {
        0 => element_type,
        1 if !element_type.is_array => DataType { is_array: true, ..element_type },
        _ => DataType { is_array: true, ..DataType::from_name("text") },
    })
}

/// The server would silently truncate a longer `name`, which could then refer to another table.
pub fn check_name_length(name: &str) -> Result<()> {
    if name.len() > MAX_NAME_BYTES {
        return Err(Error::permanent(format!(
            "the name \"{name}\" is {} bytes long, and the server truncates names at {MAX_NAME_BYTES}; choose a shorter one, as with `rename` for a file's column",
            name.len()
        )));
    }
    Ok(())
}

pub fn check_table_name(name: &TableName) -> Result<()> {
    name.schema.iter().chain([&name.table]).try_for_each(|part| check_name_length(part))
}

/// Returns a condition for `name` on `pg_class c` and `pg_namespace n`. Unlike `regclass`, it needs no schema grant.
pub fn build_table_name_condition(name: &TableName) -> String {
    let table = quote_literal(&name.table);
    match &name.schema {
        Some(schema) => format!("c.relname = {table} AND n.nspname = {}", quote_literal(schema)),
        None => format!("c.relname = {table} AND pg_table_is_visible(c.oid)"),
    }
}

/// Returns the column names for the `int2vector` in `attribute_numbers`. `attributes` are rows of `pg_attribute`.
pub fn resolve_attribute_names(attribute_numbers: &str, attributes: &[TextRow]) -> Vec<String> {
    let find_row = |number| attributes.iter().find(|row| row.get("attnum") == Some(number));
    attribute_numbers.split(' ').filter_map(find_row).map(|row| row.get_text("attname")).collect()
}
