//! Converts typed arrays to canonical text.

use std::io::Write;
use std::ops::Range;

use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_array::{Array, ArrayAccessor, RecordBatch};
use arrow_buffer::NullBuffer;
use arrow_schema::{DataType as ArrowType, Field, IntervalUnit, SchemaRef, TimeUnit};
use tailrace_model::{Result, TypeFamily};

use crate::text::TextBatchBuilder;
use crate::value::{self, NANOSECONDS_PER_SECOND, TimestampValue, write_float, write_hex, write_integer, write_time};

/// Appends the text of the value in a row.
type ValueWriter<'a> = Box<dyn Fn(usize, &mut Vec<u8>) + 'a>;

/// Converts `typed` to text batches of `schema`. Its fields must have been validated by [`super::describe_fields`].
pub fn to_text_batches(typed: &RecordBatch, schema: SchemaRef) -> Result<Vec<RecordBatch>> {
    let arrays = typed.schema_ref().fields().iter().zip(typed.columns());
    let columns: Vec<_> = arrays.map(|(field, array)| ArrayFormatter::new(field, array)).collect();
    let mut builder = TextBatchBuilder::new(schema);
    let mut batches = Vec::new();
    for row in 0..typed.num_rows() {
        for column in &columns {
            if column.is_null(row) { builder.push(None) } else { builder.write(|text| (column.writer)(row, text)) }
        }
        builder.end_row();
        if builder.is_full() || row + 1 == typed.num_rows() {
            batches.push(builder.finish()?);
        }
    }
    Ok(batches)
}

pub fn format_array_value(field: &Field, array: &dyn Array, row: usize) -> Option<String> {
    ArrayFormatter::new(field, array).format_value(row)
}

struct ArrayFormatter<'a> {
    writer: ValueWriter<'a>,
    nulls: Option<NullBuffer>,
    /// `None` for an array.
    family: Option<TypeFamily>,
}

impl<'a> ArrayFormatter<'a> {
    fn new(field: &Field, array: &'a dyn Array) -> Self {
        let data_type = super::to_column_type(field).expect("the field has been described");
        let family = (!data_type.is_array).then(|| data_type.get_family());
        Self { writer: make_array_writer(array, family), nulls: array.logical_nulls(), family }
    }

    /// For a value inside a JSON document, where even a plain list is JSON.
    fn new_nested(field: &Field, array: &'a dyn Array) -> Self {
        match Self::new(field, array) {
            Self { family: None, nulls, .. } => {
                Self { writer: make_array_writer(array, Some(TypeFamily::Json)), nulls, family: Some(TypeFamily::Json) }
            }
            formatter => formatter,
        }
    }

    #[inline]
    fn is_null(&self, row: usize) -> bool {
        self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row))
    }

    fn format_value(&self, row: usize) -> Option<String> {
        let mut text = (!self.is_null(row)).then(Vec::new)?;
        (self.writer)(row, &mut text);
        String::from_utf8(text).ok()
    }

    fn write_json(&self, row: usize, json: &mut Vec<u8>) {
        crate::json::write_value(json, self.format_value(row).as_deref(), self.family.unwrap_or(TypeFamily::Text));
    }
}

fn make_writer<'a, A: ArrayAccessor + 'a>(array: A, write: impl Fn(&mut Vec<u8>, A::Item) + 'a) -> ValueWriter<'a> {
    Box::new(move |row, text| write(text, array.value(row)))
}

fn make_decimal_writer<T: DecimalType<Native: itoa::Integer>>(array: &dyn Array, scale: i8) -> ValueWriter<'_> {
    make_writer(array.as_primitive::<T>(), move |text, n| write_decimal(text, itoa::Buffer::new().format(n), scale))
}

fn make_array_writer<'a>(array: &'a dyn Array, family: Option<TypeFamily>) -> ValueWriter<'a> {
    use ArrowType::*;
    let write_text = |text: &mut Vec<u8>, value: &str| text.extend_from_slice(value.as_bytes());
    match array.data_type() {
        Null => Box::new(|_, _| {}),
        Boolean => make_writer(array.as_boolean(), |text, boolean| text.push(if boolean { b't' } else { b'f' })),
        Int8 => make_writer(array.as_primitive::<Int8Type>(), write_integer),
        Int16 => make_writer(array.as_primitive::<Int16Type>(), write_integer),
        Int32 => make_writer(array.as_primitive::<Int32Type>(), write_integer),
        Int64 => make_writer(array.as_primitive::<Int64Type>(), write_integer),
        UInt8 => make_writer(array.as_primitive::<UInt8Type>(), write_integer),
        UInt16 => make_writer(array.as_primitive::<UInt16Type>(), write_integer),
        UInt32 => make_writer(array.as_primitive::<UInt32Type>(), write_integer),
        UInt64 => make_writer(array.as_primitive::<UInt64Type>(), write_integer),
        Float16 => make_writer(array.as_primitive::<Float16Type>(), |text, half| write_float(text, half.to_f32())),
        Float32 => make_writer(array.as_primitive::<Float32Type>(), write_float),
        Float64 => make_writer(array.as_primitive::<Float64Type>(), write_float),
        &Decimal32(_, scale) => make_decimal_writer::<Decimal32Type>(array, scale),
        &Decimal64(_, scale) => make_decimal_writer::<Decimal64Type>(array, scale),
        &Decimal128(_, scale) => make_decimal_writer::<Decimal128Type>(array, scale),
        &Decimal256(_, scale) => make_writer(array.as_primitive::<Decimal256Type>(), move |text, n| {
            write_decimal(text, &n.to_string(), scale)
        }),
        Date32 => make_writer(array.as_primitive::<Date32Type>(), |text, days| {
            TimestampValue::from_days(days.into()).write(text)
        }),
        Date64 => make_writer(array.as_primitive::<Date64Type>(), |text, time| {
            TimestampValue::from_days(time.div_euclid(86_400_000)).write(text)
        }),
        Timestamp(unit, zone) => {
            let (ticks, ticks_per_second) = collect_ticks(array, unit);
            let has_zone = zone.is_some();
            Box::new(move |row, text| TimestampValue::from_ticks(ticks[row], ticks_per_second, has_zone).write(text))
        }
        Time32(unit) | Time64(unit) | Duration(unit) => {
            let (ticks, ticks_per_second) = collect_ticks(array, unit);
            Box::new(move |row, text| write_duration(text, ticks[row], ticks_per_second))
        }
        Interval(IntervalUnit::YearMonth) => {
            make_writer(array.as_primitive::<IntervalYearMonthType>(), |text, value| write_interval(text, value, 0, 0))
        }
        Interval(IntervalUnit::DayTime) => make_writer(array.as_primitive::<IntervalDayTimeType>(), |text, value| {
            write_interval(text, 0, value.days, i64::from(value.milliseconds) * 1_000_000)
        }),
        Interval(_) => make_writer(array.as_primitive::<IntervalMonthDayNanoType>(), |text, value| {
            write_interval(text, value.months, value.days, value.nanoseconds)
        }),
        Utf8 => make_writer(array.as_string::<i32>(), write_text),
        LargeUtf8 => make_writer(array.as_string::<i64>(), write_text),
        Utf8View => make_writer(array.as_string_view(), write_text),
        Binary => make_writer(array.as_binary::<i32>(), write_hex),
        LargeBinary => make_writer(array.as_binary::<i64>(), write_hex),
        BinaryView => make_writer(array.as_binary_view(), write_hex),
        FixedSizeBinary(_) if family == Some(TypeFamily::Uuid) => {
            make_writer(array.as_fixed_size_binary(), move |text, id| {
                write_text(text, &uuid::Uuid::from_slice(id).unwrap_or_default().to_string())
            })
        }
        FixedSizeBinary(_) => make_writer(array.as_fixed_size_binary(), write_hex),
        Dictionary(..) if array.as_any_dictionary().values().is_empty() => Box::new(|_, _| {}),
        Dictionary(..) => {
            let keys = array.as_any_dictionary().normalized_keys();
            let write = make_array_writer(array.as_any_dictionary().values(), family);
            Box::new(move |row, text| write(keys[row], text))
        }
        Struct(fields) => {
            let children = fields.iter().zip(array.as_struct().columns());
            let formatters: Vec<_> = children.map(|(field, array)| ArrayFormatter::new_nested(field, array)).collect();
            Box::new(move |row, json| {
                write_bracketed(json, b"{}", 0..formatters.len(), |json, index| {
                    crate::json::write_name(json, fields[index].name());
                    formatters[index].write_json(row, json);
                })
            })
        }
        Map(..) => {
            let map = array.as_map();
            let (key, value) = map.entries_fields();
            let keys = ArrayFormatter::new_nested(key, map.keys());
            let values = ArrayFormatter::new_nested(value, map.values());
            Box::new(move |row, json| {
                write_bracketed(json, b"{}", get_element_range(map.offsets(), row), |json, index| {
                    crate::json::write_name(json, &keys.format_value(index).unwrap_or_default());
                    values.write_json(index, json);
                })
            })
        }
        List(item) => make_list_writer(item, array.as_list::<i32>().values(), family, move |row| {
            get_element_range(array.as_list::<i32>().offsets(), row)
        }),
        LargeList(item) => make_list_writer(item, array.as_list::<i64>().values(), family, move |row| {
            get_element_range(array.as_list::<i64>().offsets(), row)
        }),
        FixedSizeList(item, size) => make_list_writer(item, array.as_fixed_size_list().values(), family, move |row| {
            row * *size as usize..(row + 1) * *size as usize
        }),
        other => unreachable!("{other} has no column type"),
    }
}

fn make_list_writer<'a>(
    item: &Field,
    items: &'a dyn Array,
    family: Option<TypeFamily>,
    get_range: impl Fn(usize) -> Range<usize> + 'a,
) -> ValueWriter<'a> {
    let items = ArrayFormatter::new_nested(item, items);
    Box::new(move |row, text| match family {
        Some(_) => write_bracketed(text, b"[]", get_range(row), |json, index| items.write_json(index, json)),
        None => write_bracketed(text, b"{}", get_range(row), |text, index| {
            let element = items.format_value(index).map(|item| value::quote_array_element(&item));
            text.extend_from_slice(element.as_deref().unwrap_or("NULL").as_bytes());
        }),
    })
}

fn get_element_range<O: arrow_array::OffsetSizeTrait>(offsets: &[O], row: usize) -> Range<usize> {
    offsets[row].as_usize()..offsets[row + 1].as_usize()
}

fn write_bracketed(text: &mut Vec<u8>, brackets: &[u8; 2], items: Range<usize>, write: impl Fn(&mut Vec<u8>, usize)) {
    text.push(brackets[0]);
    for index in items.clone() {
        text.extend((index > items.start).then_some(b','));
        write(text, index);
    }
    text.push(brackets[1]);
}

/// Returns the underlying integers of a temporal array, and the number of them in a second.
fn collect_ticks(array: &dyn Array, unit: &TimeUnit) -> (Vec<i64>, i64) {
    let data = array.to_data();
    let ticks = match array.data_type() {
        ArrowType::Time32(_) => data.buffer::<i32>(0)[..array.len()].iter().map(|ticks| i64::from(*ticks)).collect(),
        _ => data.buffer::<i64>(0)[..array.len()].to_vec(),
    };
    let ticks_per_second = match unit {
        TimeUnit::Second => 1,
        TimeUnit::Millisecond => 1_000,
        TimeUnit::Microsecond => 1_000_000,
        TimeUnit::Nanosecond => NANOSECONDS_PER_SECOND,
    };
    (ticks, ticks_per_second)
}

fn write_duration(text: &mut Vec<u8>, ticks: i64, ticks_per_second: i64) {
    let magnitude = TimestampValue::from_ticks(ticks.saturating_abs().min(i64::MAX - 1), ticks_per_second, false);
    text.extend((ticks < 0).then_some(b'-'));
    write_time(text, magnitude.seconds as u64, magnitude.nanoseconds);
}

fn write_interval(text: &mut Vec<u8>, months: i32, days: i32, nanoseconds: i64) {
    write!(text, "{months} mons {days:+} days {}", if nanoseconds < 0 { "" } else { "+" })
        .expect("writing to a Vec cannot fail");
    write_duration(text, nanoseconds, NANOSECONDS_PER_SECOND);
}

#[inline]
fn write_decimal(text: &mut Vec<u8>, unscaled: &str, scale: i8) {
    let digits = unscaled.trim_start_matches('-').as_bytes();
    let fraction_length = scale.max(0) as usize;
    let (integer_part, fraction) = digits.split_at(digits.len().saturating_sub(fraction_length));
    text.extend(unscaled.starts_with('-').then_some(b'-'));
    text.extend_from_slice(if integer_part.is_empty() { b"0" } else { integer_part });
    text.extend((fraction_length > 0).then_some(b'.'));
    text.resize(text.len() + fraction_length - fraction.len() + scale.min(0).unsigned_abs() as usize, b'0');
    text.extend_from_slice(fraction);
}
