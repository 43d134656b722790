//! Converts one JSON value to the canonical text of a column's type, or returns the reason for rejecting it.

use std::borrow::Cow;
use std::sync::atomic::{AtomicBool, Ordering};

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use serde_json::value::RawValue;
use tailrace_model::{Column, DataType, EpochUnit, TableConfig, TypeFamily, truncate_text};

use super::{TimeUnit, UnitVotes, time, unquote_value};
use crate::convert::{ValueCheck, has_excess_precision, truncate_fractional_seconds};
use crate::value::{Decimal, count_plain_digits, quote_array_element};

const MAX_DIMENSIONS: usize = 6;

type ReadResult<'a> = Result<Cow<'a, str>, String>;

pub struct JsonValueReader {
    data_type: DataType,
    family: TypeFamily,
    value_check: Option<ValueCheck>,
    time_unit: TimeUnit,
    has_guessed_unit: AtomicBool,
    /// With `trim_times`: the number of fractional second digits that the column stores.
    trim_precision: Option<usize>,
}

impl JsonValueReader {
    /// `inferred_unit` applies unless `config` sets an `epoch` unit for the column.
    pub fn new(Column { name, data_type }: &Column, config: &TableConfig, inferred_unit: Option<EpochUnit>) -> Self {
        let family = if data_type.name == "money" { TypeFamily::Numeric } else { data_type.get_family() };
        let value_check = ValueCheck::for_types(&DataType::from_name("text"), &data_type.get_element_type());
        let configured_unit = config.epoch.as_ref().and_then(|units| units.get_unit(name)).map(TimeUnit::Configured);
        let trims = config.trim_times == Some(true) && data_type.has_seconds();
        Self {
            data_type: data_type.clone(),
            family,
            value_check,
            time_unit: configured_unit.or(inferred_unit.map(TimeUnit::Inferred)).unwrap_or(TimeUnit::Unknown),
            has_guessed_unit: AtomicBool::new(false),
            trim_precision: trims.then(|| data_type.get_time_precision() as usize),
        }
    }

    /// Whether the column is a time column that has no unit for epoch values.
    pub fn lacks_time_unit(&self) -> bool {
        matches!(self.family, TypeFamily::Date | TypeFamily::Timestamp { .. }) && self.time_unit == TimeUnit::Unknown
    }

    /// Whether an epoch value was read without a known unit. The rows must then be read again with one.
    pub fn has_guessed_unit(&self) -> bool {
        self.has_guessed_unit.load(Ordering::Relaxed)
    }

    pub fn choose_time_unit(&self, votes: &UnitVotes) -> Option<EpochUnit> {
        votes.choose_unit(self.family == TypeFamily::Date)
    }

    #[inline(always)]
    fn read_time<'a>(&self, text: Cow<'a, str>, is_string: bool) -> ReadResult<'a> {
        if time::may_be_epoch_value(&text, is_string, matches!(self.time_unit, TimeUnit::Configured(_)))
            && let (Some(epoch_value), Ok(approximate)) = (Decimal::parse(&text), text.parse::<f64>())
        {
            if self.time_unit == TimeUnit::Unknown && approximate != 0.0 {
                self.has_guessed_unit.store(true, Ordering::Relaxed);
            }
            let unit = self.time_unit.resolve(approximate, self.family == TypeFamily::Date)?;
            return Ok(time::convert_epoch_value(epoch_value, unit, self.trim_precision.is_some())?.into());
        }
        time::parse_iso_time(text, is_string)
    }

    pub fn is_binary(&self) -> bool {
        self.family == TypeFamily::Bytes
    }

    pub fn has_time_zone(&self) -> bool {
        self.data_type.name == "timestamptz"
    }

    /// `json` is valid, and is not `null`.
    #[inline(always)]
    pub fn read<'a>(&self, json: &'a str) -> ReadResult<'a> {
        let read =
            if self.data_type.is_array { self.read_array(json, 1).map(Cow::Owned) } else { self.read_scalar(json) };
        read.map_err(|reason| self.format_error(json, &reason))
    }

    /// Checks text that did not come from JSON.
    #[inline(always)]
    pub fn check_text<'a>(&self, text: Cow<'a, str>) -> ReadResult<'a> {
        let is_json = || serde_json::from_str::<&RawValue>(&text).map_err(|error| format!("it is not JSON: {error}"));
        let checked = match &self.value_check {
            _ if self.family == TypeFamily::Json => is_json().map(drop),
            Some(check) => check.apply(&text).map(drop).map_err(str::to_owned),
            None => Ok(()),
        };
        checked.map_err(|reason| self.format_error(&text, &reason)).map(|()| text)
    }

    #[cold]
    fn format_error(&self, value: &str, reason: &str) -> String {
        let hint = if has_excess_precision(value, &self.data_type) { "; `trim_times` allows that" } else { "" };
        format!("{} does not fit {}: {reason}{hint}", truncate_text(value, 60), self.data_type)
    }

    #[inline(always)]
    fn read_scalar<'a>(&self, json: &'a str) -> ReadResult<'a> {
        let is_string = json.starts_with('"');
        let text = if self.family == TypeFamily::Json { return Ok(json.into()) } else { unquote_value(json)? };
        if matches!(&text, Cow::Owned(unescaped) if unescaped.contains('\0')) {
            return Err("the database cannot store the character \\u0000".to_owned());
        }
        let text = match self.family {
            TypeFamily::Integer(bits) if text.parse::<i64>().is_ok_and(|n| matches!(n >> (bits - 1), 0 | -1)) => {
                return Ok(text);
            }
            TypeFamily::Double if is_exact_double(&text) => return Ok(text),
            TypeFamily::Integer(_) | TypeFamily::Double | TypeFamily::Real | TypeFamily::Numeric => {
                let is_special = matches!(&*text, "NaN" | "Infinity" | "-Infinity");
                let is_number = !is_string && !json.starts_with(['t', 'f', '{', '[']);
                let is_valid = is_number || is_special || Decimal::parse(&text).is_some();
                is_valid.then_some(text).ok_or("it is not a number")?
            }
            TypeFamily::Boolean if is_string || matches!(json, "true" | "false" | "0" | "1") => text,
            TypeFamily::Boolean => return Err("it is neither true nor false".to_owned()),
            TypeFamily::Date | TypeFamily::Timestamp { .. } => self.read_time(text, is_string)?,
            TypeFamily::Json | TypeFamily::Text => text,
            _ if !is_string => return Err("it is not a string".to_owned()),
            TypeFamily::Bytes if !text.starts_with("\\x") => {
                let bytes = STANDARD_NO_PAD.decode(text.trim_end_matches('=')).map_err(|_| "it is not Base64")?;
                crate::text::format_bytea(&bytes).into()
            }
            TypeFamily::Bytes | TypeFamily::Time | TypeFamily::Uuid | TypeFamily::Other => text,
        };
        let text = match self.trim_precision.map(|precision| truncate_fractional_seconds(&text, precision)) {
            Some(Cow::Owned(truncated)) => truncated.into(),
            _ => text,
        };
        match self.value_check.as_ref().map(|value_check| value_check.apply(&text)).transpose()? {
            Some(Cow::Owned(reformatted)) => Ok(reformatted.into()),
            _ => Ok(text),
        }
    }

    fn read_array(&self, json: &str, dimension: usize) -> Result<String, String> {
        let items: Vec<&RawValue> = serde_json::from_str(json).map_err(|_| "it is not an array")?;
        let allows_nesting = self.family != TypeFamily::Json && dimension < MAX_DIMENSIONS;
        let items = items.iter().map(|item| match item.get() {
            "null" => Ok("NULL".to_owned()),
            item if allows_nesting && item.starts_with('[') => self.read_array(item, dimension + 1),
            item => self.read_scalar(item).map(|text| quote_array_element(&text)),
        });
        Ok(format!("{{{}}}", items.collect::<Result<Vec<_>, _>>()?.join(",")))
    }
}

/// Whether some double formats as `text` when printed with the same number of digits.
fn is_exact_double(text: &str) -> bool {
    if count_plain_digits(text).is_some_and(|(integer_digits, scale)| integer_digits + scale <= 15) {
        return true;
    }
    let (Some(decimal), Ok(double)) = (Decimal::parse(text), text.parse::<f64>()) else { return false };
    (decimal.digits.len() <= 15 && double.is_normal()) || decimal.matches_float(double)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_value(data_type: &str, json: &str) -> Option<String> {
        JsonValueReader::new(&Column::new("c", data_type.parse().unwrap()), &TableConfig::default(), None)
            .read(json)
            .ok()
            .map(Cow::into_owned)
    }

    #[test]
    fn values_are_converted_without_loss() {
        let cases = [
            ("numeric", "12345678901234567890.1234567890", "12345678901234567890.1234567890"),
            ("bigint", "1e3", "1000"),
            ("smallint", "\"-32768\"", "-32768"),
            ("float8", "0.10000000000000001", "0.10000000000000001"),
            ("text", r#""a\n\u0416""#, "a\nЖ"),
            ("text", r#"{"a": 1.0}"#, r#"{"a": 1.0}"#),
            ("timestamptz", "1700000000.5", "2023-11-14 22:13:20.5"),
            ("timestamp", "1700000000123", "2023-11-14 22:13:20.123"),
            ("timestamp", "\"1700000000123456000\"", "2023-11-14 22:13:20.123456"),
            ("timestamptz", "\"2024-01-01T00:00+03:00[Europe/Moscow]\"", "2024-01-01T00:00+03:00"),
            ("date", "-1", "1969-12-31 00:00:00"),
            ("date", "\"20240131\"", "20240131"),
            ("bytea", "\"AP8=\"", "\\x00ff"),
            ("text[]", r#"[["a\"", null], ["NULL", 1]]"#, r#"{{"a\"",NULL},{"NULL","1"}}"#),
        ];
        for (data_type, json, expected) in cases {
            assert_eq!(read_value(data_type, json).as_deref(), Some(expected), "{json} as {data_type}");
        }
    }

    #[test]
    fn lossy_or_invalid_values_are_rejected() {
        let cases = [
            ("smallint", "32768"),
            ("integer", "1.5"),
            ("integer", "true"),
            ("integer", "\"\""),
            ("float8", "9007199254740993"),
            ("float8", "1e999"),
            ("numeric(5,2)", "1.234"),
            ("text", r#""\u0000""#),
            ("varchar(2)", "\"abc\""),
            ("timestamptz", "\"now\""),
            ("timestamp", "1700000000123456789"),
            ("date", "1700000000"),
            ("interval", "5"),
            ("integer[]", "5"),
        ];
        for (data_type, json) in cases {
            assert_eq!(read_value(data_type, json), None, "{json} as {data_type}");
        }
    }
}
