//! Encodes Arrow text columns as binary `COPY`, so that the server does not have to parse them.
//!
//! Only text that the server is certain to parse the same way is converted. Other values are sent as text, for the
//! server to validate.

use std::str::FromStr;

use arrow_array::{Array, RecordBatch};
use bytes::{BufMut, Bytes};

use crate::value::{self, TimestampValue, count_plain_digits};

pub const HEADER: Bytes = Bytes::from_static(b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0");
pub const TRAILER: Bytes = Bytes::from_static(&[0xff; 2]);

const DAYS_TO_2000: i32 = 10_957;
const MICROSECONDS_TO_2000: i64 = DAYS_TO_2000 as i64 * 86_400_000_000;
/// Every server accepts a binary `numeric` with up to this number of digits.
const MAX_NUMERIC_DIGITS: usize = 1000;

/// The types whose binary encoding is implemented.
#[derive(Clone, Copy, Debug)]
pub enum BinaryType {
    Boolean,
    Smallint,
    Integer,
    Bigint,
    Real,
    Double,
    Numeric,
    Date,
    Time,
    Timestamp { is_zoned: bool },
    Uuid,
    Bytes,
    Text,
    Jsonb,
}

/// Returns `None` if a value must be sent as text.
pub fn encode(batch: &RecordBatch, binary_types: &[BinaryType]) -> Option<Bytes> {
    let columns = super::get_columns(batch);
    let text_bytes: usize = columns.iter().map(|column| column.lengths().map(|n| n as usize).sum::<usize>()).sum();
    let mut buffer = Vec::with_capacity(text_bytes + batch.num_rows() * (2 + 12 * binary_types.len()));
    let column_count = i16::try_from(binary_types.len()).ok()?;
    for row in 0..batch.num_rows() {
        buffer.put_i16(column_count);
        for (column, binary_type) in columns.iter().zip(binary_types) {
            match column.is_null(row) {
                true => buffer.put_i32(-1),
                false => write_value(&mut buffer, column.value(row), *binary_type)?,
            }
        }
    }
    Some(buffer.into())
}

#[inline(always)]
fn write_value(buffer: &mut Vec<u8>, text: &str, binary_type: BinaryType) -> Option<()> {
    match binary_type {
        BinaryType::Boolean => write_field(buffer, &[value::parse_boolean(text)?.into()]),
        BinaryType::Smallint => write_field(buffer, &i16::to_be_bytes(text.parse().ok()?)),
        BinaryType::Integer => write_field(buffer, &i32::to_be_bytes(text.parse().ok()?)),
        BinaryType::Bigint => write_field(buffer, &i64::to_be_bytes(text.parse().ok()?)),
        BinaryType::Real => write_field(buffer, &parse_float(text, f32::is_normal)?.to_be_bytes()),
        BinaryType::Double => write_field(buffer, &parse_float(text, f64::is_normal)?.to_be_bytes()),
        BinaryType::Numeric => write_numeric(buffer, text.as_bytes())?,
        BinaryType::Date => write_field(buffer, &parse_days_since_2000(text)?.to_be_bytes()),
        BinaryType::Time => write_field(buffer, &value::parse_microseconds_of_day(text)?.to_be_bytes()),
        BinaryType::Timestamp { is_zoned } => {
            write_field(buffer, &parse_microseconds_since_2000(text, is_zoned)?.to_be_bytes())
        }
        BinaryType::Uuid => write_field(buffer, &value::parse_uuid(text)?.to_be_bytes()),
        BinaryType::Bytes => write_field(buffer, &hex::decode(text.strip_prefix("\\x")?).ok()?),
        BinaryType::Text => write_field(buffer, text.as_bytes()),
        BinaryType::Jsonb => {
            const VERSION: u8 = 1;
            buffer.put_u32(1 + text.len() as u32);
            buffer.push(VERSION);
            buffer.extend_from_slice(text.as_bytes());
        }
    }
    Some(())
}

#[inline(always)]
fn write_field(buffer: &mut Vec<u8>, value: &[u8]) {
    buffer.extend_from_slice(&(value.len() as u32).to_be_bytes());
    buffer.extend_from_slice(value);
}

/// Rust parses an out-of-range number as zero or infinity, whereas the server rejects it.
pub(super) fn parse_float<F: FromStr + Copy>(text: &str, is_normal: fn(F) -> bool) -> Option<F> {
    text.parse().ok().filter(|float| is_normal(*float) || !text.contains(|c| matches!(c, '1'..='9')))
}

#[inline(always)]
pub(super) fn parse_days_since_2000(text: &str) -> Option<i32> {
    match (TimestampValue::parse(text), text) {
        (Some(timestamp), _) if !timestamp.has_time => Some(timestamp.to_days()? - DAYS_TO_2000),
        (_, "infinity") => Some(i32::MAX),
        (_, "-infinity") => Some(i32::MIN),
        _ => None,
    }
}

#[inline(always)]
pub(super) fn parse_microseconds_since_2000(text: &str, is_zoned: bool) -> Option<i64> {
    let is_utc = || text.trim_suffix(" BC").ends_with("+00") || text.ends_with('Z');
    match (TimestampValue::parse(text), text) {
        (Some(timestamp), _) if timestamp.has_zone == is_zoned && (!is_zoned || is_utc()) => {
            timestamp.to_ticks(6)?.checked_sub(MICROSECONDS_TO_2000)
        }
        (_, "infinity") => Some(i64::MAX),
        (_, "-infinity") => Some(i64::MIN),
        _ => None,
    }
}

/// Writes a header (group count, first group's weight, sign, scale), then four-digit groups aligned at the point.
#[inline(always)]
fn write_numeric(buffer: &mut Vec<u8>, text: &[u8]) -> Option<()> {
    const NEGATIVE: u16 = 0x4000;
    const NOT_A_NUMBER: [u8; 8] = [0, 0, 0, 0, 0xc0, 0, 0, 0];
    let Some((integer_digits, scale)) = count_plain_digits(text).filter(|_| text.len() <= MAX_NUMERIC_DIGITS) else {
        return (text == b"NaN").then(|| write_field(buffer, &NOT_A_NUMBER));
    };
    let is_negative = text[0] == b'-';
    let integer_part = &text[is_negative.into()..][..integer_digits];
    let fraction = &text[text.len() - scale..];
    let weight = integer_digits.div_ceil(4) as u16 - 1;
    let group_count = (integer_digits.div_ceil(4) + scale.div_ceil(4)) as u16;
    let header = [0, 8 + 2 * group_count, group_count, weight, if is_negative { NEGATIVE } else { 0 }, scale as u16];
    buffer.extend_from_slice(header.map(u16::to_be_bytes).as_flattened());
    for_each_digit_group(integer_part, fraction, |group| buffer.extend_from_slice(&group.to_be_bytes()));
    Some(())
}

/// Calls `visit` with each base-10000 digit of a number, most significant first.
#[inline(always)]
pub(super) fn for_each_digit_group(integer_part: &[u8], fraction: &[u8], mut visit: impl FnMut(u16)) {
    let parse_group = |digits: &[u8]| digits.iter().fold(0, |number, digit| number * 10 + u16::from(digit - b'0'));
    integer_part.rchunks(4).rev().for_each(|digits| visit(parse_group(digits)));
    fraction.chunks(4).for_each(|digits| visit(parse_group(digits) * [1000, 100, 10, 1][digits.len() - 1]));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encode_to_hex(text: &str, binary_type: BinaryType) -> Option<String> {
        let mut row = Vec::new();
        write_value(&mut row, text, binary_type).map(|()| hex::encode(&row[4..]))
    }

    #[test]
    fn encoding_matches_server_binary_format() {
        let cases = [
            (BinaryType::Numeric, "-12345.60", "0003000140000002000109291770"),
            (BinaryType::Date, "1999-12-31", "ffffffff"),
            (BinaryType::Timestamp { is_zoned: true }, "2000-01-01 00:00:00.000001+00", "0000000000000001"),
            (BinaryType::Time, "00:00:01.5", "000000000016e360"),
            (BinaryType::Time, "0:01", "0000000003938700"),
            (BinaryType::Double, "-0", "8000000000000000"),
            (BinaryType::Jsonb, "{}", "017b7d"),
        ];
        for (binary_type, text, expected) in cases {
            assert_eq!(encode_to_hex(text, binary_type).as_deref(), Some(expected), "{text}");
        }
    }

    #[test]
    fn ambiguous_values_fall_back_to_text() {
        let cases = [
            (BinaryType::Smallint, "32768"),
            (BinaryType::Integer, " 1"),
            (BinaryType::Real, "1e39"),
            (BinaryType::Double, "1e-999"),
            (BinaryType::Numeric, "1e3"),
            (BinaryType::Date, "2024-01-01 00:00:00+03"),
            (BinaryType::Timestamp { is_zoned: false }, "2024-01-01 00:00:00+03"),
            (BinaryType::Timestamp { is_zoned: true }, "2024-01-01 00:00:00"),
            (BinaryType::Timestamp { is_zoned: true }, "2024-01-01 00:00:00+99:00"),
            (BinaryType::Timestamp { is_zoned: false }, "2024-01-01 00:00:00.0000001"),
            (BinaryType::Timestamp { is_zoned: false }, "2024-01-01 10:20.5"),
            (BinaryType::Timestamp { is_zoned: true }, "2024-01-01 1:20.0+00"),
            (BinaryType::Time, "10:20.5"),
            (BinaryType::Bytes, r"a\000"),
        ];
        for (binary_type, text) in cases {
            assert_eq!(encode_to_hex(text, binary_type), None, "{text}");
        }
    }
}
