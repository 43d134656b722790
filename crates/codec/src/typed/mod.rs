//! Converts the typed Arrow arrays of Parquet and Flight to and from canonical text.

mod from_text;
mod to_text;

use std::sync::Arc;

use arrow_schema::{DataType as ArrowType, Field, Schema, SchemaRef, TimeUnit};
use tailrace_model::{Column, DataType, Error, Result, SourcePlan, TypeFamily};

use crate::text::TYPE_TAG;

pub use from_text::{TypedBatchConverter, UNREPRESENTABLE_REASON};
pub use to_text::{format_array_value, to_text_batches};

/// DuckDB and others read a longer decimal as a float.
const MAX_DECIMAL_DIGITS: i32 = 38;
const EXTENSION_NAME_KEY: &str = "ARROW:extension:name";

/// Types without an Arrow equivalent map to `Utf8`.
fn to_arrow_type(data_type: &DataType) -> ArrowType {
    match data_type.get_family() {
        _ if data_type.is_array => ArrowType::new_list(to_arrow_type(&data_type.get_element_type()), true),
        TypeFamily::Boolean => ArrowType::Boolean,
        TypeFamily::Integer(16) => ArrowType::Int16,
        TypeFamily::Integer(32) => ArrowType::Int32,
        TypeFamily::Integer(_) => ArrowType::Int64,
        TypeFamily::Real => ArrowType::Float32,
        TypeFamily::Double => ArrowType::Float64,
        TypeFamily::Numeric => match data_type.modifiers[..] {
            [precision, scale] if precision <= MAX_DECIMAL_DIGITS && (0..=precision).contains(&scale) => {
                ArrowType::Decimal128(precision as u8, scale as i8)
            }
            _ => ArrowType::Utf8,
        },
        TypeFamily::Date => ArrowType::Date32,
        TypeFamily::Time => ArrowType::Time64(TimeUnit::Microsecond),
        TypeFamily::Timestamp { is_zoned } => {
            ArrowType::Timestamp(TimeUnit::Microsecond, is_zoned.then(|| "UTC".into()))
        }
        TypeFamily::Bytes => ArrowType::Binary,
        TypeFamily::Json | TypeFamily::Uuid | TypeFamily::Text | TypeFamily::Other => ArrowType::Utf8,
    }
}

/// Whether values of `data_type`, or its elements, are Arrow strings, which [`TypedBatchConverter`] does not validate.
pub fn is_arrow_string(data_type: &DataType) -> bool {
    to_arrow_type(&data_type.get_element_type()) == ArrowType::Utf8
}

/// A string column is tagged with its logical type, which [`describe_fields`] restores.
pub fn build_schema(columns: &[Column]) -> SchemaRef {
    let field = |Column { name, data_type }: &Column| {
        let is_tagged = is_arrow_string(data_type) && data_type.name != "text";
        let tag = is_tagged.then(|| (TYPE_TAG.to_owned(), data_type.to_string()));
        Field::new(name, to_arrow_type(data_type), true).with_metadata(std::collections::HashMap::from_iter(tag))
    };
    Arc::new(Schema::new(columns.iter().map(field).collect::<Vec<_>>()))
}

/// Returns a source plan with the columns that [`to_text_batches`] produces for `fields`.
pub fn describe_fields<'a>(fields: impl IntoIterator<Item = &'a Field>) -> Result<SourcePlan> {
    let mut plan = SourcePlan { may_contain_nul: true, ..SourcePlan::default() };
    for field in fields {
        let name = field.name().clone();
        if plan.columns.iter().any(|other| other.name == name) {
            return Err(Error::permanent(format!("two columns are named \"{name}\"")));
        }
        let arrow_type = field.data_type();
        let format_message = || format!("the column \"{name}\" is {arrow_type}, which cannot be loaded; leave it out");
        let field_type = to_column_type(field).ok_or_else(|| Error::permanent(format_message()))?;
        let tag = field.metadata().get(TYPE_TAG).filter(|_| field_type.is_text());
        let tagged_type = tag.and_then(|tag| tag.parse().ok());
        plan.unvalidated_columns.extend((tagged_type.is_some() || has_nanoseconds(arrow_type)).then(|| name.clone()));
        plan.columns.push(Column::new(name, tagged_type.unwrap_or(field_type)));
    }
    Ok(plan)
}

fn get_list_item(data_type: &ArrowType) -> Option<&Field> {
    use ArrowType::*;
    if let List(item) | LargeList(item) | FixedSizeList(item, _) = data_type { Some(item) } else { None }
}

fn has_nanoseconds(data_type: &ArrowType) -> bool {
    use {ArrowType::*, TimeUnit::Nanosecond};
    match data_type {
        Timestamp(Nanosecond, _) | Time64(Nanosecond) | Duration(Nanosecond) | Interval(_) => true,
        Dictionary(_, values) => has_nanoseconds(values),
        other => get_list_item(other).is_some_and(|item| has_nanoseconds(item.data_type())),
    }
}

fn to_column_type(field: &Field) -> Option<DataType> {
    use ArrowType::*;
    let extension = field.metadata().get(EXTENSION_NAME_KEY).map(String::as_str);
    Some(DataType::from_name(match field.data_type() {
        Boolean => "boolean",
        Int8 | Int16 | UInt8 => "smallint",
        Int32 | UInt16 => "integer",
        Int64 | UInt32 => "bigint",
        UInt64 => return Some(DataType::with_modifiers("numeric", [20, 0])),
        Float16 | Float32 => "real",
        Float64 => "double precision",
        Decimal32(digits, scale) | Decimal64(digits, scale) | Decimal128(digits, scale) | Decimal256(digits, scale) => {
            let scale = i32::from(*scale);
            return Some(DataType::with_modifiers("numeric", [i32::from(*digits) - scale.min(0), scale.max(0)]));
        }
        Date32 | Date64 => "date",
        Time32(_) | Time64(_) => "time",
        Timestamp(_, None) => "timestamp",
        Timestamp(..) => "timestamptz",
        Duration(_) | Interval(_) => "interval",
        Utf8 | LargeUtf8 | Utf8View if extension == Some("arrow.json") => "jsonb",
        Null | Utf8 | LargeUtf8 | Utf8View => "text",
        FixedSizeBinary(16) if extension == Some("arrow.uuid") => "uuid",
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => "bytea",
        Dictionary(_, values) => return to_column_type(&Field::new("", ArrowType::clone(values), true)),
        Struct(fields) => fields.iter().all(|field| to_column_type(field).is_some()).then_some("jsonb")?,
        Map(entries, _) => return to_column_type(entries),
        other => match to_column_type(get_list_item(other)?)? {
            element if element.is_array || element.name == "jsonb" => "jsonb",
            element => return Some(DataType { is_array: true, ..element }),
        },
    }))
}

#[cfg(test)]
mod tests {
    use arrow_array::RecordBatch;

    use super::*;
    use crate::text::{self, TextBatchBuilder};

    fn build_test_batch(values: &[(&str, &str)]) -> (Vec<Column>, RecordBatch) {
        let columns: Vec<_> = values.iter().map(|(name, _)| Column::new(*name, name.parse().unwrap())).collect();
        let mut builder = TextBatchBuilder::new(text::build_schema(&columns));
        values.iter().for_each(|(_, value)| builder.push(Some(value.as_bytes())));
        builder.end_row();
        values.iter().for_each(|_| builder.push(None));
        builder.end_row();
        (columns, builder.finish().unwrap())
    }

    #[test]
    fn text_round_trips_through_typed_arrays() {
        let (columns, batch) = build_test_batch(&[
            ("boolean", "t"),
            ("smallint", "-32768"),
            ("real", "-0"),
            ("double precision", "-Infinity"),
            ("numeric(38,10)", "-1234567890123456789012345678.0000000001"),
            ("numeric(3,3)", "-0.005"),
            ("numeric", "NaN"),
            ("date", "0001-01-01 BC"),
            ("time", "23:59:59.999999"),
            ("timestamptz", "1969-12-31 23:59:59.5+00"),
            ("bytea", "\\x00ff"),
            ("text[]", r#"{"a\"",NULL,"NULL"}"#),
            ("interval", "1 mon"),
        ]);
        let (typed, rejects) = TypedBatchConverter::new(&columns, &[]).convert(batch.clone().into());
        assert_eq!(
            (describe_fields(typed.schema_ref().fields().iter().map(|field| &**field)).unwrap().columns, rejects),
            (columns, vec![])
        );
        assert_eq!(to_text_batches(&typed, batch.schema()).unwrap(), [batch]);
    }

    #[test]
    fn nanoseconds_in_a_dictionary_are_checked() {
        let times = ArrowType::Timestamp(TimeUnit::Nanosecond, None);
        let field = Field::new("at", ArrowType::Dictionary(Box::new(ArrowType::Int32), Box::new(times)), true);
        assert_eq!(describe_fields([&field]).unwrap().unvalidated_columns, ["at"]);
    }

    #[test]
    fn values_unrepresentable_in_arrow_are_rejected() {
        for value in [("date", "infinity"), ("numeric(5,2)", "NaN"), ("integer[]", "{{1}}"), ("time", "24:00:00")] {
            let (columns, batch) = build_test_batch(&[value]);
            let (typed, rejects) = TypedBatchConverter::new(&columns, &[]).convert(batch.into());
            assert_eq!((typed.num_rows(), rejects.len()), (1, 1), "{value:?}");
        }
    }
}
