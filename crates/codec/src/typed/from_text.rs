//! Converts canonical text to typed arrays.

use std::sync::Arc;

use arrow_array::builder::StringBuilder;
use arrow_array::types::*;
use arrow_array::{Array, ArrayRef, BinaryArray, BooleanArray, PrimitiveArray, RecordBatch, StringViewArray};
use arrow_buffer::OffsetBuffer;
use arrow_schema::{DataType as ArrowType, FieldRef, SchemaRef};
use tailrace_connector_api::{Reject, RejectCollector, RowBatch};
use tailrace_model::Column;

use crate::text;
use crate::value::{self, TimestampValue};

pub const UNREPRESENTABLE_REASON: &str = "the type cannot represent this value; `columns` can make the column text";

pub struct TypedBatchConverter {
    pub schema: SchemaRef,
    key: Vec<String>,
}

impl TypedBatchConverter {
    pub fn new(columns: &[Column], key: &[String]) -> Self {
        Self { schema: super::build_schema(columns), key: key.to_vec() }
    }

    /// Returns the rows that the types can represent, and the batch's rejects extended with the other rows.
    pub fn convert(&self, RowBatch { batch, rejects, .. }: RowBatch) -> (RecordBatch, Vec<Reject>) {
        let mut reject_collector = RejectCollector::new(&batch, &self.key);
        let mut columns = Vec::new();
        for (index, (field, values)) in self.schema.fields().iter().zip(text::get_columns(&batch)).enumerate() {
            columns.push(convert_column(values, field.data_type(), &mut |row| {
                reject_collector.add(row, index, field.name(), field.data_type(), UNREPRESENTABLE_REASON);
            }));
        }
        if !reject_collector.is_empty() {
            return self.convert(reject_collector.remove_rejected_rows(&batch, rejects));
        }
        (RecordBatch::try_new(self.schema.clone(), columns).expect("each array has its field's type"), rejects)
    }
}

/// Calls `on_invalid` with the index of each row whose value `data_type` cannot represent.
fn convert_column(values: &StringViewArray, data_type: &ArrowType, on_invalid: &mut dyn FnMut(usize)) -> ArrayRef {
    let mut column = ColumnParser { values, data_type, on_invalid };
    let parse_timestamp = |text: &str| TimestampValue::parse(text)?.to_ticks(6);
    match data_type {
        ArrowType::Boolean => {
            Arc::new(BooleanArray::new(column.parse_values(value::parse_boolean).into(), values.nulls().cloned()))
        }
        ArrowType::Int16 => column.parse_primitive_array::<Int16Type>(|text| text.parse().ok()),
        ArrowType::Int32 => column.parse_primitive_array::<Int32Type>(|text| text.parse().ok()),
        ArrowType::Int64 => column.parse_primitive_array::<Int64Type>(|text| text.parse().ok()),
        ArrowType::Float32 => column.parse_primitive_array::<Float32Type>(|text| text.parse().ok()),
        ArrowType::Float64 => column.parse_primitive_array::<Float64Type>(|text| text.parse().ok()),
        &ArrowType::Decimal128(precision, scale) => column.parse_primitive_array::<Decimal128Type>(|text| {
            value::parse_scaled(text, precision.into(), scale as u32)?.to_i128()
        }),
        ArrowType::Date32 => column.parse_primitive_array::<Date32Type>(|text| TimestampValue::parse(text)?.to_days()),
        ArrowType::Time64(_) => column.parse_primitive_array::<Time64MicrosecondType>(value::parse_microseconds_of_day),
        ArrowType::Timestamp(..) => column.parse_primitive_array::<TimestampMicrosecondType>(parse_timestamp),
        ArrowType::Binary => Arc::new(BinaryArray::from_iter(values.iter().map(|text| text.map(value::parse_bytea)))),
        ArrowType::List(item) => column.parse_list_array(item),
        _ => {
            let mut texts = StringBuilder::with_capacity(values.len(), values.lengths().sum::<u32>() as usize);
            texts.extend(values);
            Arc::new(texts.finish())
        }
    }
}

struct ColumnParser<'a> {
    values: &'a StringViewArray,
    data_type: &'a ArrowType,
    on_invalid: &'a mut dyn FnMut(usize),
}

impl ColumnParser<'_> {
    fn parse_values<T: Default>(&mut self, parse: impl Fn(&str) -> Option<T>) -> Vec<T> {
        let parsed = self.values.iter().enumerate().map(|(row, text)| {
            text.map_or_else(|| Some(T::default()), &parse).unwrap_or_else(|| {
                (self.on_invalid)(row);
                T::default()
            })
        });
        parsed.collect()
    }

    fn parse_primitive_array<T: ArrowPrimitiveType>(&mut self, parse: impl Fn(&str) -> Option<T::Native>) -> ArrayRef {
        let array = PrimitiveArray::<T>::new(self.parse_values(parse).into(), self.values.nulls().cloned());
        Arc::new(array.with_data_type(self.data_type.clone()))
    }

    fn parse_list_array(&mut self, item: &FieldRef) -> ArrayRef {
        let parse_list = |text: &str| Some(value::parse_array_elements(text)).filter(|(_, is_list)| *is_list);
        let lists = self.parse_values(|text| parse_list(text).map(|(list, _)| list));
        let offsets = OffsetBuffer::<i32>::from_lengths(lists.iter().map(Vec::len));
        let elements = StringViewArray::from_iter(lists.into_iter().flatten());
        let mut on_invalid = |index| (self.on_invalid)(offsets.partition_point(|start| *start as usize <= index) - 1);
        let elements = convert_column(&elements, item.data_type(), &mut on_invalid);
        Arc::new(arrow_array::ListArray::new(item.clone(), offsets, elements, self.values.nulls().cloned()))
    }
}
