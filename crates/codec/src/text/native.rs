//! Encodes Arrow text columns as Greenplum stores them, in the row format that `docs/extension.md` defines.
//!
//! A value is converted only if the server's input function is certain to return the same bytes. Any other value is
//! sent as text for that function, which also reports an invalid one.

use std::ops::Range;

use arrow_array::RecordBatch;
use bytes::Bytes;
use tailrace_model::{DataType, TypeFamily};

use super::binary::{for_each_digit_group, parse_days_since_2000, parse_float, parse_microseconds_since_2000};
use crate::value::{self, count_plain_digits};

/// What the extension's `tailrace_get_format_version()` must return.
pub const FORMAT_VERSION: u32 = 1;

const TAG_NULL: u8 = 0;
const TAG_FIXED: u8 = 128;
const TAG_VARLENA: u8 = 129;
const TAG_TEXT: u8 = 130;
/// The tag of a shorter value is its length plus one.
const MAX_SHORT_BYTES: usize = 126;

/// The years 1 to 9999, in days since 2000.
const DAY_RANGE: Range<i64> = -730_119..2_921_940;
const MICROSECONDS_PER_DAY: i64 = 86_400_000_000;
/// The limit of the short `numeric` format, on the scale. It is applied to the length of the text too.
const MAX_NUMERIC_DIGITS: usize = 63;

/// `resolution` is in microseconds, and lengths are in characters.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NativeType {
    Boolean,
    Smallint,
    Integer,
    Bigint,
    Real,
    Double,
    Numeric {
        max_integer_digits: usize,
        scale: Option<usize>,
    },
    Date,
    Time {
        resolution: i64,
    },
    Timestamp {
        is_zoned: bool,
        resolution: i64,
    },
    Uuid,
    Bytes,
    Text {
        max_length: usize,
    },
    Padded {
        length: usize,
    },
    /// A type with no native form.
    Other,
}

impl NativeType {
    pub fn from_data_type(data_type: &DataType) -> Self {
        let modifiers = data_type.modifiers.iter().map(|modifier| usize::try_from(*modifier).ok());
        let Some(modifiers) = modifiers.collect::<Option<Vec<_>>>().filter(|_| !data_type.is_array) else {
            return Self::Other;
        };
        let get_resolution = || 10_i64.pow(6 - data_type.get_time_precision() as u32);
        match (data_type.get_family(), &modifiers[..]) {
            (TypeFamily::Boolean, []) => Self::Boolean,
            (TypeFamily::Integer(16), []) => Self::Smallint,
            (TypeFamily::Integer(32), []) => Self::Integer,
            (TypeFamily::Integer(64), []) => Self::Bigint,
            (TypeFamily::Real, []) => Self::Real,
            (TypeFamily::Double, []) => Self::Double,
            (TypeFamily::Numeric, []) => Self::Numeric { max_integer_digits: usize::MAX, scale: None },
            (TypeFamily::Numeric, &[precision, scale]) if scale <= precision.min(MAX_NUMERIC_DIGITS) => {
                Self::Numeric { max_integer_digits: precision - scale, scale: Some(scale) }
            }
            (TypeFamily::Date, []) => Self::Date,
            (TypeFamily::Time, _) => Self::Time { resolution: get_resolution() },
            (TypeFamily::Timestamp { is_zoned }, _) => Self::Timestamp { is_zoned, resolution: get_resolution() },
            (TypeFamily::Uuid, []) => Self::Uuid,
            (TypeFamily::Bytes, []) => Self::Bytes,
            (TypeFamily::Text, _) if data_type.name == "char" => {
                Self::Padded { length: *modifiers.first().unwrap_or(&1) }
            }
            (TypeFamily::Text, _) => Self::Text { max_length: *modifiers.first().unwrap_or(&usize::MAX) },
            _ => Self::Other,
        }
    }
}

pub fn encode(batch: &RecordBatch, native_types: &[NativeType]) -> Bytes {
    let columns = super::get_columns(batch);
    assert_eq!(columns.len(), native_types.len(), "each column has a type");
    let text_bytes: usize = columns.iter().map(|column| column.lengths().map(|n| n as usize).sum::<usize>()).sum();
    let mut buffer = Vec::with_capacity(text_bytes + batch.num_rows() * (4 + 5 * columns.len()));
    let nulls: Vec<_> = columns.iter().map(|column| arrow_array::Array::nulls(*column)).collect();
    for row in 0..batch.num_rows() {
        let start = buffer.len();
        buffer.extend_from_slice(&[0; 4]);
        for ((column, nulls), native_type) in columns.iter().zip(&nulls).zip(native_types) {
            if nulls.is_some_and(|nulls| nulls.is_null(row)) {
                buffer.push(TAG_NULL);
            } else if let text = column.value(row)
                && write_value(&mut buffer, text, native_type).is_none()
            {
                write_long_header(&mut buffer, TAG_TEXT, text.len());
                buffer.extend_from_slice(text.as_bytes());
            }
        }
        let length = (buffer.len() - start - 4) as u32;
        buffer[start..start + 4].copy_from_slice(&length.to_le_bytes());
    }
    buffer.into()
}

/// Writes nothing, and returns `None`, if `text` must be sent as text.
#[inline(always)]
fn write_value(buffer: &mut Vec<u8>, text: &str, native_type: &NativeType) -> Option<()> {
    match *native_type {
        NativeType::Boolean => write_fixed(buffer, [value::parse_boolean(text)?.into()]),
        NativeType::Smallint => write_fixed(buffer, i16::to_le_bytes(text.parse().ok()?)),
        NativeType::Integer => write_fixed(buffer, i32::to_le_bytes(text.parse().ok()?)),
        NativeType::Bigint => write_fixed(buffer, i64::to_le_bytes(text.parse().ok()?)),
        NativeType::Real => write_fixed(buffer, parse_float(text, f32::is_normal)?.to_le_bytes()),
        NativeType::Double => write_fixed(buffer, parse_float(text, f64::is_normal)?.to_le_bytes()),
        NativeType::Numeric { max_integer_digits, scale } => {
            write_numeric(buffer, text.as_bytes(), max_integer_digits, scale)?
        }
        NativeType::Date => {
            let days = parse_days_since_2000(text).filter(|days| DAY_RANGE.contains(&(*days).into()))?;
            write_fixed(buffer, days.to_le_bytes())
        }
        NativeType::Time { resolution } => write_time(buffer, value::parse_microseconds_of_day(text)?, resolution)?,
        NativeType::Timestamp { is_zoned, resolution } => {
            write_time(buffer, parse_microseconds_since_2000(text, is_zoned)?, resolution)?
        }
        NativeType::Uuid => write_fixed(buffer, value::parse_uuid(text)?.to_be_bytes()),
        NativeType::Bytes => write_varlena(buffer, &hex::decode(text.strip_prefix("\\x")?).ok()?, 0),
        NativeType::Text { max_length } if text.len() <= max_length || text.chars().count() <= max_length => {
            write_varlena(buffer, text.as_bytes(), 0)
        }
        NativeType::Padded { length } => {
            let count = if text.is_ascii() { text.len() } else { text.chars().count() };
            // The server adds longer padding, so that a batch's size stays proportional to its text.
            write_varlena(
                buffer,
                text.as_bytes(),
                length.checked_sub(count).filter(|padding| *padding <= MAX_SHORT_BYTES)?,
            )
        }
        NativeType::Text { .. } | NativeType::Other => return None,
    }
    Some(())
}

#[inline(always)]
fn write_fixed<const N: usize>(buffer: &mut Vec<u8>, bytes: [u8; N]) {
    buffer.push(TAG_FIXED);
    buffer.extend_from_slice(&bytes);
}

#[inline(always)]
fn write_long_header(buffer: &mut Vec<u8>, tag: u8, length: usize) {
    buffer.push(tag);
    buffer.extend_from_slice(&(length as u32).to_le_bytes());
}

/// Writes `bytes` followed by `padding` spaces.
#[inline(always)]
fn write_varlena(buffer: &mut Vec<u8>, bytes: &[u8], padding: usize) {
    match bytes.len() + padding {
        length @ ..=MAX_SHORT_BYTES => buffer.push(length as u8 + 1),
        length => write_long_header(buffer, TAG_VARLENA, length),
    }
    buffer.extend_from_slice(bytes);
    buffer.resize(buffer.len() + padding, b' ');
}

#[inline(always)]
fn write_time(buffer: &mut Vec<u8>, microseconds: i64, resolution: i64) -> Option<()> {
    let is_exact = resolution == 1 || microseconds % resolution == 0;
    (is_exact && DAY_RANGE.contains(&microseconds.div_euclid(MICROSECONDS_PER_DAY)))
        .then(|| write_fixed(buffer, microseconds.to_le_bytes()))
}

/// Writes a header with the sign, the scale and the weight of the first base-10000 digit, and then the digits from the
/// first to the last that is not zero.
#[inline(always)]
fn write_numeric(buffer: &mut Vec<u8>, text: &[u8], max_integer_digits: usize, scale: Option<usize>) -> Option<()> {
    const SHORT_FORMAT: u16 = 0x8000;
    const NEGATIVE: u16 = 0x2000;
    let (integer_digits, text_scale) = count_plain_digits(text).filter(|_| text.len() <= MAX_NUMERIC_DIGITS)?;
    let scale = scale.unwrap_or(text_scale);
    let is_negative = text[0] == b'-';
    let mut integer_part = &text[is_negative.into()..][..integer_digits];
    while let [b'0', rest @ ..] = integer_part {
        integer_part = rest;
    }
    if text_scale > scale || integer_part.len() > max_integer_digits {
        return None;
    }
    let start = buffer.len();
    buffer.extend_from_slice(&[0; 3]);
    let mut weight = integer_part.len().div_ceil(4) as i16 - 1;
    let mut end = None;
    for_each_digit_group(integer_part, &text[text.len() - text_scale..], |group| {
        if group == 0 && end.is_none() {
            weight -= 1;
        } else {
            buffer.extend_from_slice(&group.to_le_bytes());
            end = if group == 0 { end } else { Some(buffer.len()) };
        }
    });
    let sign_and_weight = end.map_or(0, |_| if is_negative { NEGATIVE } else { 0 } | (weight as u16 & 0x7f));
    let [low, high] = (SHORT_FORMAT | (scale as u16) << 7 | sign_and_weight).to_le_bytes();
    buffer.truncate(end.unwrap_or(start + 3));
    let tag = (buffer.len() - start) as u8;
    buffer[start..start + 3].copy_from_slice(&[tag, low, high]);
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encode_to_hex(data_type: &str, text: &str) -> Option<String> {
        let mut buffer = Vec::new();
        let written = write_value(&mut buffer, text, &NativeType::from_data_type(&data_type.parse().unwrap()));
        assert_eq!(written.is_none(), buffer.is_empty());
        written.map(|()| hex::encode(buffer))
    }

    #[test]
    fn values_are_encoded_as_stored() {
        let cases = [
            ("numeric", "-12345.60", "0901a1010029097017"),
            ("numeric(9,2)", "10000", "0501810100"),
            ("numeric", "0.00001", "05fe82e803"),
            ("numeric(3,1)", "-0.0", "038080"),
            ("date", "1999-12-31", "80ffffffff"),
            ("timestamptz(3)", "2000-01-01 00:00:00.001+00", "80e803000000000000"),
            ("char(3)", "Ж", "05d0962020"),
            ("varchar(1)", "Ж", "03d096"),
        ];
        for (data_type, text, expected) in cases {
            assert_eq!(encode_to_hex(data_type, text).as_deref(), Some(expected), "{text} as {data_type}");
        }
    }

    #[test]
    fn values_that_the_server_may_change_or_refuse_are_sent_as_text() {
        let cases = [
            ("numeric(3,1)", "1.25"),
            ("numeric(3,1)", "100"),
            ("numeric", "NaN"),
            ("date", "10000-01-01"),
            ("date", "infinity"),
            ("timestamp", "0001-12-31 00:00:00 BC"),
            ("time(0)", "00:00:00.5"),
            ("varchar(1)", "a "),
            ("char(1)", "ab"),
            ("integer[]", "1"),
            ("jsonb", "{}"),
        ];
        for (data_type, text) in cases {
            assert_eq!(encode_to_hex(data_type, text), None, "{text} as {data_type}");
        }
    }
}
