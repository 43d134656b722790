//! Encodes canonical text as RowBinary. The server does not validate that format, so every range is checked here.

use std::ops::RangeInclusive;

use arrow_array::{Array, RecordBatch};
use tailrace_codec::text;
use tailrace_codec::value::{self, TimestampValue};
use tailrace_connector_api::{Reject, RejectCollector};

use crate::layout::InsertColumn;
use crate::types::ColumnType;

type WriteResult = Result<(), &'static str>;

const OUT_OF_RANGE: &str = "it is out of range";
const INVALID_VALUE: &str = "it is not a valid value of that type";

pub struct RowBinaryEncoder<'a> {
    columns: Vec<(&'a InsertColumn, ColumnType)>,
    key: &'a [String],
    /// The range of `Date32` and `DateTime64`, in days since 1970.
    day_range: RangeInclusive<i64>,
}

pub fn write_string(out: &mut Vec<u8>, bytes: &[u8]) {
    write_length(out, bytes.len());
    out.extend_from_slice(bytes);
}

fn write_length(out: &mut Vec<u8>, mut length: usize) {
    while length >= 0x80 {
        out.push(length as u8 | 0x80);
        length >>= 7;
    }
    out.push(length as u8);
}

/// Parses decimal digits into little-endian two's complement. 33 bytes cover both `Int256` and `UInt256`.
fn parse_wide_integer(text: &str) -> Option<[u8; 33]> {
    if let Ok(small) = text.parse::<i64>() {
        let mut bytes = [if small < 0 { 0xff } else { 0 }; 33];
        bytes[..8].copy_from_slice(&small.to_le_bytes());
        return Some(bytes);
    }
    let (sign, digits) = text.strip_prefix('-').map_or((1, text), |digits| (-1, digits));
    let mut bytes = [0_u8; 33];
    for digit in digits.chars() {
        let mut carry = sign * digit.to_digit(10)? as i32;
        for byte in &mut bytes {
            carry += i32::from(*byte) * 10;
            *byte = carry as u8;
            carry >>= 8;
        }
    }
    (1..=78).contains(&digits.len()).then_some(bytes)
}

impl<'a> RowBinaryEncoder<'a> {
    pub fn new(insert_columns: &'a [InsertColumn], key: &'a [String], version: (u32, u32)) -> Self {
        let parse_day = |date| TimestampValue::parse(date)?.to_days().map(i64::from);
        let dates = if version >= (22, 8) { ["1900-01-01", "2299-12-31"] } else { ["1925-01-01", "2283-11-11"] };
        let [first_day, last_day] = dates.map(|date| parse_day(date).expect("the constant is a valid date"));
        let parse_type = |name| ColumnType::parse(name).expect("the plan has only types that can be written");
        let columns = insert_columns.iter().map(|column| (column, parse_type(&column.sql_type))).collect();
        Self { columns, key, day_range: first_day..=last_day }
    }

    /// Appends the valid rows of `batch` to `out`, and returns rejects for the others.
    pub fn encode_batch(&self, batch: &RecordBatch, out: &mut Vec<u8>) -> Vec<Reject> {
        let values = text::get_columns(batch);
        let mut reject_collector = RejectCollector::new(batch, self.key);
        for row in 0..batch.num_rows() {
            let start = out.len();
            for (index, ((insert_column, data_type), values)) in self.columns.iter().zip(&values).enumerate() {
                let text = values.is_valid(row).then(|| values.value(row));
                if let Err(reason) = self.write_value(out, data_type, text, insert_column.is_bytes) {
                    reject_collector.add(row, index, &insert_column.name, &insert_column.sql_type, reason);
                    out.truncate(start);
                    break;
                }
            }
        }
        reject_collector.into_rejects()
    }

    fn write_value(&self, out: &mut Vec<u8>, sql_type: &ColumnType, text: Option<&str>, is_bytes: bool) -> WriteResult {
        let data_type = match sql_type {
            ColumnType::Nullable(inner) => {
                out.push(text.is_none().into());
                if text.is_none() { return Ok(()) } else { inner }
            }
            _ => sql_type,
        };
        let text = text.ok_or("the column is not Nullable")?;
        let parse_bytes = || if is_bytes { value::parse_bytea(text) } else { text.as_bytes().into() };
        let parse_timestamp = || TimestampValue::parse(text).ok_or(OUT_OF_RANGE);

        let check_range = |count: Option<i64>, range: RangeInclusive<i64>| {
            let count = count.ok_or(value::ROUNDING_REASON)?;
            range.contains(&count).then_some(count).ok_or(OUT_OF_RANGE)
        };
        let parse_days = |range| check_range(parse_timestamp()?.to_days().map(i64::from), range);
        let parse_seconds = |range| check_range(parse_timestamp()?.to_ticks(0), range);
        match *data_type {
            ColumnType::Nullable(_) => return Err(INVALID_VALUE),
            ColumnType::Array(ref element) => {
                let (elements, true) = value::parse_array_elements(text) else {
                    return Err("it is not a one-dimensional array with lower bound 1");
                };
                write_length(out, elements.len());
                elements.iter().try_for_each(|text| self.write_value(out, element, text.as_deref(), is_bytes))?;
            }
            ColumnType::Integer { bytes, is_signed } => {
                let parse_decimal = || parse_wide_integer(&value::parse_scaled(text, 76, 0)?.to_string());
                let wide_bytes = parse_wide_integer(text).or_else(parse_decimal).ok_or(INVALID_VALUE)?;
                let is_negative = wide_bytes[32] >= 0x80;
                let keeps_sign = if is_signed { (wide_bytes[bytes - 1] >= 0x80) == is_negative } else { !is_negative };
                if !keeps_sign || wide_bytes[bytes..].iter().any(|byte| *byte != if is_negative { 0xff } else { 0 }) {
                    return Err(OUT_OF_RANGE);
                }
                out.extend_from_slice(&wide_bytes[..bytes]);
            }
            ColumnType::Float32 => out.extend(text.parse::<f32>().map_err(|_| INVALID_VALUE)?.to_le_bytes()),
            ColumnType::Float64 => out.extend(text.parse::<f64>().map_err(|_| INVALID_VALUE)?.to_le_bytes()),
            ColumnType::Bool => out.push(value::parse_boolean(text).ok_or(INVALID_VALUE)?.into()),
            ColumnType::Decimal { precision, scale } => {
                let bytes = 4 << [9, 18, 38].into_iter().filter(|max_precision| precision > *max_precision).count();
                let scaled = value::parse_scaled(text, precision, scale).ok_or(INVALID_VALUE)?;
                out.extend_from_slice(&scaled.to_le_bytes()[..bytes]);
            }
            ColumnType::Date => out.extend((parse_days(0..=u16::MAX.into())? as u16).to_le_bytes()),
            ColumnType::Date32 => out.extend((parse_days(self.day_range.clone())? as i32).to_le_bytes()),
            ColumnType::DateTime => out.extend((parse_seconds(0..=u32::MAX.into())? as u32).to_le_bytes()),
            ColumnType::DateTime64 { digits } => {
                let timestamp = parse_timestamp()?;
                check_range(Some(timestamp.seconds.div_euclid(86_400)), self.day_range.clone())?;
                out.extend(timestamp.to_ticks(digits).ok_or(OUT_OF_RANGE)?.to_le_bytes());
            }
            ColumnType::Uuid => out.extend(value::parse_uuid(text).ok_or(INVALID_VALUE)?.rotate_left(64).to_le_bytes()),
            ColumnType::String => write_string(out, &parse_bytes()),
            // The server would pad a shorter value with NULs.
            ColumnType::FixedString(length) => match parse_bytes() {
                bytes if bytes.len() == length => out.extend_from_slice(&bytes),
                _ => return Err("its byte length differs from the FixedString's"),
            },
            ColumnType::Enum { bytes, ref values } => {
                out.extend_from_slice(&values.get(text).ok_or(INVALID_VALUE)?.to_le_bytes()[..bytes])
            }
        }
        Ok(())
    }
}
