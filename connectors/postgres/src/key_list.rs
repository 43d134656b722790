//! Sends rows as array literals, so that a statement can join them without a staging table.

use std::fmt::Write;

use arrow_array::{RecordBatch, StringViewArray};
use futures::TryStreamExt;
use tailrace_codec::text;
use tailrace_connector_api::BatchHandler;
use tailrace_model::{Column, DataType, Result, map_join, quote_identifier};

use crate::client::Client;

/// Returns a subquery for `rows`. It has `_tailrace_index`, the 0-based row index, and then each of `columns`, which is
/// a name and an SQL type.
pub fn build_rows_relation(rows: &RecordBatch, columns: &[(&str, &str)]) -> String {
    let values = map_join(columns.iter().enumerate(), ", ", |(index, (name, sql_type))| {
        format!("c{index}::{sql_type} AS {}", quote_identifier(name))
    });
    let arrays = map_join(text::get_columns(rows).into_iter().zip(columns), ", ", |(values, (_, sql_type))| {
        // Parsing an integer with its array is cheaper than a cast.
        let element_type = if matches!(*sql_type, "integer" | "bigint") { sql_type } else { "text" };
        format!("{}::{element_type}[]", format_array_literal(values))
    });
    let aliases = map_join(0..columns.len(), ", ", |index| format!("c{index}"));
    format!("(SELECT n - 1 AS _tailrace_index, {values} FROM unnest({arrays}) WITH ORDINALITY u({aliases}, n))")
}

fn format_array_literal(values: &StringViewArray) -> String {
    let mut literal = "'{".to_owned();
    for (index, value) in values.iter().enumerate() {
        literal.extend((index > 0).then_some(','));
        match value {
            None => literal += "NULL",
            Some(value) if !value.is_empty() && value.bytes().all(|byte| byte.is_ascii_digit()) => literal += value,
            Some(value) => {
                let escaped = value.replace('\\', "\\\\").replace('"', "\\\"").replace('\'', "''");
                write!(literal, "\"{escaped}\"").expect("writing to a String cannot fail");
            }
        }
    }
    literal + "}'"
}

/// Returns a condition that the rows `t` and `s` have the same `key`, whose columns are not nullable.
pub fn build_key_condition(key: &[(&str, &str)]) -> String {
    map_join(key, " AND ", |(name, _)| format!("t.{0} = s.{0}", quote_identifier(name)))
}

/// See [`tailrace_connector_api::RowLookup`]. It must run in a transaction with the pinned settings.
pub async fn look_up_rows(
    client: &Client,
    relation: &str,
    (keys, key_columns): (&RecordBatch, &[(&str, &str)]),
    columns: &[Column],
    handler: &mut BatchHandler<'_>,
) -> Result<()> {
    let values = map_join(columns, "", |column| format!(", t.{}", quote_identifier(&column.name)));
    let query = format!(
        "(SELECT s._tailrace_index{values} FROM {} s JOIN {relation} t ON {})",
        build_rows_relation(keys, key_columns),
        build_key_condition(key_columns)
    );
    let columns = [&[Column::new("index", DataType::from_name("bigint"))], columns].concat();
    let mut batches = client.copy_out(&query, &columns, "reading unchanged values").await?;
    while let Some(row_batch) = batches.try_next().await? {
        handler(row_batch.batch)?;
    }
    Ok(())
}
