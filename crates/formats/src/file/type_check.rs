//! Validates values against their column types, because text files and Parquet strings accept any value.

use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;
use serde::de::IgnoredAny;
use tailrace_codec::typed::{UNREPRESENTABLE_REASON, is_arrow_string};
use tailrace_codec::value::{self, TimestampValue};
use tailrace_connector_api::{RejectCollector, RowBatch};
use tailrace_model::{Column, Format, Plan, SourceSpec, TypeFamily};

/// Whether the values of `column` may be invalid for its type, and no other step validates them.
pub fn needs_type_check(column: &Column, format: Format, plan: &Plan) -> bool {
    let table = &plan.load.table;
    // A file source is read with the target directory's column types, which is equivalent to configuring them.
    let is_unvalidated = table.config.columns.as_ref().is_some_and(|configured| configured.contains_key(&column.name))
        || matches!(table.source_spec, SourceSpec::Files(_))
        || plan.source.unvalidated_columns.contains(&column.name);
    is_unvalidated && (format != Format::Parquet || is_arrow_string(&column.data_type))
}

pub struct ColumnTypeChecker<'a> {
    /// The columns to check, each with its index in the batch.
    columns: Vec<(usize, &'a Column)>,
    key: &'a [String],
}

impl<'a> ColumnTypeChecker<'a> {
    pub fn new(columns: &'a [Column], should_check: impl Fn(&Column) -> bool, key: &'a [String]) -> Self {
        Self { columns: columns.iter().enumerate().filter(|(_, column)| should_check(column)).collect(), key }
    }

    pub fn check_batch(&self, batch: &RecordBatch) -> RowBatch {
        let mut reject_collector = RejectCollector::new(batch, self.key);
        for &(index, Column { name, data_type }) in &self.columns {
            let family = data_type.get_family();
            let is_valid = if data_type.is_array { is_valid_array } else { is_valid_value };
            for (row, text) in batch.column(index).as_string_view().iter().enumerate() {
                if text.is_some_and(|text| !is_valid(family, text)) {
                    reject_collector.add(row, index, name, data_type, UNREPRESENTABLE_REASON);
                }
            }
        }
        reject_collector.remove_rejected_rows(batch, Vec::new())
    }
}

/// Ranges and precision are already checked. Unlike Parquet, text formats can represent values such as `infinity`.
fn is_valid_value(family: TypeFamily, text: &str) -> bool {
    match family {
        TypeFamily::Boolean => value::parse_boolean(text).is_some(),
        TypeFamily::Integer(_) => text.parse::<i64>().is_ok(),
        TypeFamily::Numeric | TypeFamily::Real | TypeFamily::Double => text.trim().parse::<f64>().is_ok(),
        TypeFamily::Date | TypeFamily::Timestamp { .. } if matches!(text, "infinity" | "-infinity") => true,
        TypeFamily::Date => TimestampValue::parse(text).and_then(TimestampValue::to_days).is_some(),
        TypeFamily::Timestamp { .. } => TimestampValue::parse(text).is_some(),
        TypeFamily::Time => text == "24:00:00" || value::parse_microseconds_of_day(text).is_some(),
        TypeFamily::Json => serde_json::from_str::<IgnoredAny>(text).is_ok(),
        TypeFamily::Uuid => {
            let digits = || text.trim_matches(['{', '}']).bytes().filter(|byte| *byte != b'-');
            digits().count() == 32 && digits().all(|byte| byte.is_ascii_hexdigit())
        }
        TypeFamily::Bytes | TypeFamily::Text | TypeFamily::Other => true,
    }
}

fn is_valid_array(family: TypeFamily, text: &str) -> bool {
    text.starts_with(['{', '['])
        && text.ends_with('}')
        && value::parse_array_elements(text).0.iter().flatten().all(|element| is_valid_value(family, element))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::{ArrayRef, StringViewArray};
    use tailrace_codec::text;

    use super::*;

    #[test]
    fn value_invalid_for_configured_type_is_rejected() {
        // (type, valid value, invalid value).
        let cases = [
            ("integer", "-7", "seven"),
            ("numeric(5,2)", "NaN", "1,5"),
            ("boolean", "t", "maybe"),
            ("date", "infinity", "2023-02-29"),
            ("timestamptz", "2024-01-01 10:00:00+03", "now"),
            ("time", "24:00:00", "25:00:00"),
            ("jsonb", "[1, 2]", "[1, 2"),
            ("uuid", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", "a0eebc99"),
            ("integer[]", "{{1},{NULL}}", "{1,x}"),
            ("text[]", "[0:1]={a,b}", "a,b"),
        ];
        for (data_type, valid, invalid) in cases {
            let columns = [Column::new("v", data_type.parse().unwrap())];
            let values: ArrayRef = Arc::new(StringViewArray::from_iter([Some(valid), Some(invalid), None]));
            let batch = RecordBatch::try_new(text::build_schema(&columns), vec![values]).unwrap();

            let checked = ColumnTypeChecker::new(&columns, |_| true, &[]).check_batch(&batch);
            assert_eq!(text::collect_rows(&checked.batch), [vec![Some(valid.to_owned())], vec![None]], "{data_type}");
            assert_eq!(
                checked.rejects[0].reason,
                format!("\"{invalid}\" does not fit {data_type}: {UNREPRESENTABLE_REASON}")
            );
            assert_eq!(ColumnTypeChecker::new(&columns, |_| false, &[]).check_batch(&batch).batch, batch);
        }
    }
}
