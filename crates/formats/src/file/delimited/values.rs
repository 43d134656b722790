//! Parses locale-formatted numbers and dates, and infers their types.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use tailrace_codec::json;
use tailrace_codec::value::{TimestampValue, count_plain_digits};

use super::dates::{DateOrder, ParsedDate, parse_local_date, parse_with_format};

/// Sentinel type for a date whose day and month could be swapped. Planning fails unless another value resolves it.
pub const AMBIGUOUS_DATE_TYPE: &str = "ambiguous date";
/// Sentinel type for `NaN`, which is numeric only if the column also contains numbers.
pub const NAN_TYPE: &str = "nan";
/// Sentinel type for a number whose separators have two interpretations. Planning fails unless it is resolved.
pub const AMBIGUOUS_NUMBER_TYPE: &str = "ambiguous number";
pub const NUMERIC_CODE_REASON: &str = "it may be a code; set the type in `columns` to load it as a number";
pub const TYPE_MISMATCH_REASON: &str = "it does not match the type inferred from the earlier values";
const GROUP_SEPARATORS: [char; 4] = [' ', '\u{a0}', '\u{202f}', '\''];

/// The number and date formats of one file.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ValueFormat {
    pub decimal_separator: Option<char>,
    /// Whether `decimal_separator` comes from the `decimal` key, rather than from the file's numbers.
    pub is_decimal_configured: bool,
    /// Whether the field delimiter is a comma, which makes a comma inside a number unlikely.
    pub has_comma_delimiter: bool,
    pub date_format: Option<String>,
    pub date_order: DateOrder,
}

pub enum ParsedNumber<'a> {
    Certain(Cow<'a, str>),
    /// The separators have only one numeric interpretation, but the value could also be a code or a list.
    Probable(String),
    /// Such as `1,234`.
    Ambiguous,
}

/// Whether parsing `text` as a number would lose a leading zero or plus sign, as in `007` and `+7900`.
#[inline]
pub fn is_numeric_code(text: &(impl AsRef<[u8]> + ?Sized)) -> bool {
    matches!(text.as_ref().trim_prefix(b"-"), [b'0', b'0'..=b'9', ..] | [b'+', ..])
}

/// Returns the decimal separator of `text`, if `text` parses as a number with only one of `.` and `,`.
pub fn detect_decimal_separator(text: &str) -> Option<char> {
    let separator = text.chars().rfind(|c| matches!(c, '.' | ','))?;
    let parses_with = |mark| {
        let format = ValueFormat { decimal_separator: Some(mark), is_decimal_configured: true, ..Default::default() };
        format.parse_number(text).is_some()
    };
    (parses_with(separator) && !parses_with(if separator == '.' { ',' } else { '.' })).then_some(separator)
}

impl ValueFormat {
    #[inline]
    pub fn parse_number<'a>(&self, text: &'a str) -> Option<ParsedNumber<'a>> {
        let fraction_digits = count_plain_digits(text).map(|(_, count)| count);
        let is_plain = fraction_digits.is_some_and(|count| count == 0 || self.decimal_separator != Some(','));
        if is_plain { Some(ParsedNumber::Certain(text.into())) } else { self.parse_formatted_number(text) }
    }

    fn parse_formatted_number<'a>(&self, text: &'a str) -> Option<ParsedNumber<'a>> {
        let (mantissa, exponent) = text.split_at(text.find(['e', 'E']).unwrap_or(text.len()));
        // `1e5` may be a code.
        if !exponent.is_empty() && (exponent[1..].parse::<i16>().is_err() || !text.contains(['.', ',', '-', '+'])) {
            return None;
        }
        let (sign, unsigned) = mantissa.split_at(usize::from(mantissa.starts_with(['-', '+'])));
        let parse_with = |decimal: char| {
            let (integer, fraction) =
                unsigned.split_once(decimal).map_or((unsigned, None), |(left, right)| (left, Some(right)));
            let is_group_separator = |c| GROUP_SEPARATORS.contains(&c) || (matches!(c, '.' | ',') && c != decimal);
            let groups: Vec<_> = integer.split(is_group_separator).collect();
            let is_grouped = (1..=3).contains(&groups[0].len())
                && !integer.starts_with('0')
                && groups[1..].iter().all(|group| group.len() == 3);
            let digits = format!("{}{}{}", groups.concat(), fraction.map_or("", |_| "."), fraction.unwrap_or_default());
            let is_number =
                (groups.len() == 1 || is_grouped) && !digits.starts_with('-') && count_plain_digits(&digits).is_some();
            // The flag is true for a grouped integer.
            is_number.then(|| (format!("{sign}{digits}{exponent}"), groups.len() > 1 && fraction.is_none()))
        };
        let to_certain = |(number, _): (String, bool)| Some(ParsedNumber::Certain(number.into()));
        match (self.decimal_separator, parse_with('.'), parse_with(',')) {
            (Some('.'), dot, _) if self.is_decimal_configured => dot.and_then(to_certain),
            (Some(_), _, comma) if self.is_decimal_configured => comma.and_then(to_certain),
            (Some('.'), Some(dot), _) => to_certain(dot),
            (Some(','), dot, Some(comma)) if dot.is_none() || !comma.1 || !unsigned.contains('.') => to_certain(comma),
            (_, Some(dot), Some(comma)) if dot.0 != comma.0 => Some(ParsedNumber::Ambiguous),
            (_, Some(dot), _) if !dot.1 => to_certain(dot),
            (_, Some((number, _)), _) | (_, _, Some((number, _))) => Some(ParsedNumber::Probable(number)),
            _ => None,
        }
    }

    /// Converts a date, with an optional time of day, to ISO 8601.
    #[inline]
    pub fn parse_timestamp<'a>(&self, text: &'a str) -> Option<Cow<'a, str>> {
        let converted = match &self.date_format {
            Some(format) => parse_with_format(text, format),
            None if TimestampValue::parse(text).is_some() => return Some(text.into()),
            None => parse_local_date(text).and_then(|date| self.date_order.resolve_date(date)),
        };
        converted.map(Cow::Owned).or_else(|| TimestampValue::parse(text).map(|_| text.into()))
    }

    /// Returns the narrowest type that represents `text` losslessly.
    pub fn infer_type(&self, text: &str) -> &'static str {
        let text = text.trim();
        if let Some(timestamp) = self.parse_timestamp(text) {
            return json::infer_text_type(&timestamp);
        }
        let lacks_order = self.date_format.is_none() && self.date_order == DateOrder::Unknown;
        let is_ambiguous_date = || lacks_order && matches!(parse_local_date(text), Some(ParsedDate::Ambiguous(..)));
        match self.parse_number(text) {
            Some(_) if is_numeric_code(text) || text == "-0" => "text",
            Some(ParsedNumber::Certain(number)) => {
                let is_comma_unlikely = self.has_comma_delimiter && self.decimal_separator.is_none();
                let has_unlikely_comma = is_comma_unlikely && text.contains(',') && !text.contains('.');
                // Such as `101,102`, which may be a list regardless of the file's other numbers.
                let may_be_list = !self.is_decimal_configured && text.contains([',', '.']) && !number.contains('.');
                if has_unlikely_comma || may_be_list { AMBIGUOUS_NUMBER_TYPE } else { json::infer_json_type(&number) }
            }
            Some(ParsedNumber::Probable(_) | ParsedNumber::Ambiguous) => AMBIGUOUS_NUMBER_TYPE,
            None if text == "NaN" => NAN_TYPE,
            None if is_ambiguous_date() => AMBIGUOUS_DATE_TYPE,
            None if text.eq_ignore_ascii_case("true") || text.eq_ignore_ascii_case("false") => "boolean",
            None => json::infer_text_type(text),
        }
    }
}

pub fn find_common_type<'a>(left: &'a str, right: &'a str) -> &'a str {
    let is_number = |name| matches!(name, "bigint" | "numeric" | AMBIGUOUS_NUMBER_TYPE | NAN_TYPE);
    let is_date = |name| matches!(name, "date" | "timestamp" | "timestamptz" | AMBIGUOUS_DATE_TYPE);
    match [left, right] {
        both if both.contains(&AMBIGUOUS_NUMBER_TYPE) && both.into_iter().all(is_number) => AMBIGUOUS_NUMBER_TYPE,
        both if both.contains(&AMBIGUOUS_DATE_TYPE) && both.into_iter().all(is_date) => AMBIGUOUS_DATE_TYPE,
        both if both.contains(&NAN_TYPE) && both.into_iter().all(is_number) && left != right => "numeric",
        _ => json::find_common_type(left, right),
    }
}

/// Returns `bigint` or a date or timestamp type if all `values` are integers or ISO 8601 times, and otherwise `text`.
pub fn infer_partition_type(values: &[String]) -> &'static str {
    let get_type = |value: &String| match value.parse::<i64>() {
        Ok(integer) if integer.to_string() == *value => "bigint",
        _ => json::infer_text_type(value),
    };
    values.iter().map(get_type).reduce(json::find_common_type).unwrap_or("text")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn normalize_number(decimal: Option<char>, text: &str) -> String {
        match (ValueFormat { decimal_separator: decimal, ..ValueFormat::default() }).parse_number(text) {
            Some(ParsedNumber::Certain(number)) => number.into_owned(),
            Some(ParsedNumber::Probable(number)) => number,
            Some(ParsedNumber::Ambiguous) => "?".to_owned(),
            None => "no".to_owned(),
        }
    }

    #[test]
    fn number_is_parsed_only_if_unambiguous() {
        let texts = ["-1 234,50", "1,234.5", "1,234", "1.234", "0,123", "1,5E-3", "1,2,3", "1e5"];
        assert_eq!(
            texts.map(|text| normalize_number(None, text)),
            ["-1234.50", "1234.5", "?", "1.234", "0.123", "1.5E-3", "no", "no"]
        );
        assert_eq!(["1,234", "1.234", "1.5"].map(|text| normalize_number(Some(','), text)), ["1.234", "?", "1.5"]);
        assert_eq!(
            ["1,234", "1,5", "1.25", "31.01.2024"].map(detect_decimal_separator),
            [None, Some(','), Some('.'), None]
        );
    }

    #[test]
    fn type_inference_is_lossless() {
        let types = ["007", "+7900", "12345678901234567890", "19.90", "31.01.2024", "01.02.03", "TRUE", "-5"]
            .map(|text| ValueFormat::default().infer_type(text));
        assert_eq!(types, ["text", "text", "numeric", "numeric", "date", "text", "boolean", "bigint"]);
    }
}
