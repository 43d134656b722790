//! Parsing, formatting and comparison of canonical text, for the systems that do not accept it directly.

mod decimal;
mod time;

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde_json::value::RawValue;
use tailrace_model::{DataType, TypeFamily, map_join};

pub use decimal::{Decimal, ROUNDING_REASON, count_plain_digits, parse_scaled};
pub use time::{NANOSECONDS_PER_SECOND, TimestampValue, parse_microseconds_of_day, write_date, write_time};

#[inline]
pub fn write_integer(text: &mut Vec<u8>, integer: impl itoa::Integer) {
    text.extend_from_slice(itoa::Buffer::new().format(integer).as_bytes());
}

/// Appends the shortest text that parses back to the same bits.
pub fn write_float(text: &mut Vec<u8>, float: impl std::fmt::Debug) {
    let start = text.len();
    std::io::Write::write_fmt(text, format_args!("{float:?}")).expect("writing to a Vec cannot fail");
    if text[start..].ends_with(b"inf") {
        text.truncate(text.len() - 3);
        text.extend_from_slice(b"Infinity");
    } else if text[start..].ends_with(b".0") {
        text.truncate(text.len() - 2);
    }
}

pub fn write_hex(text: &mut Vec<u8>, bytes: &[u8]) {
    text.extend_from_slice(b"\\x");
    let start = text.len();
    text.resize(start + 2 * bytes.len(), 0);
    hex::encode_to_slice(bytes, &mut text[start..]).expect("the buffer has two bytes per input byte");
}

pub fn parse_boolean(text: &str) -> Option<bool> {
    let matches_any = |words: [&str; 6]| words.iter().any(|word| text.eq_ignore_ascii_case(word));
    let is_true = matches_any(["t", "true", "1", "y", "yes", "on"]);
    (is_true || matches_any(["f", "false", "0", "n", "no", "off"])).then_some(is_true)
}

/// Decodes `\x` followed by hexadecimal digits. Any other `text` is returned as its own bytes.
pub fn parse_bytea(text: &str) -> Cow<'_, [u8]> {
    text.strip_prefix("\\x").and_then(|digits| hex::decode(digits).ok()).map_or(text.as_bytes().into(), Cow::Owned)
}

pub fn parse_uuid(text: &str) -> Option<u128> {
    text.parse::<uuid::fmt::Hyphenated>().ok().map(|id| id.into_uuid().as_u128())
}

/// Returns the flattened elements of an array literal, and whether it is one-dimensional with a lower bound of 1.
pub fn parse_array_elements(array: &str) -> (Vec<Option<String>>, bool) {
    let mut elements = Vec::new();
    let mut element = String::new();
    let mut quoted = false;
    let mut in_quotes = false;
    let mut characters = array[array.find('{').unwrap_or(0)..].chars();
    while let Some(character) = characters.next() {
        match character {
            '\\' => element.extend(characters.next()),
            '"' => {
                quoted = true;
                in_quotes = !in_quotes;
            }
            '{' | '}' | ',' if !in_quotes => match (std::mem::take(&mut element), std::mem::take(&mut quoted)) {
                (element, false) if element.is_empty() => {}
                (element, quoted) => elements.push((quoted || element != "NULL").then_some(element)),
            },
            _ => element.push(character),
        }
    }
    (elements, array.starts_with('{') && array.ends_with('}') && !array.starts_with("{{"))
}

/// Quotes `text` as an element of an array literal.
pub fn quote_array_element(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}

/// A normalized value, whose equality and ordering do not depend on its text format.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Hash)]
pub enum ComparableValue<'a> {
    Integer(i128),
    Number(Decimal<'a>),
    /// Also `NaN` and `infinity`, which come after all other values.
    Text(Cow<'a, str>),
    List(Vec<Option<String>>),
}

impl ComparableValue<'_> {
    pub fn into_owned(self) -> ComparableValue<'static> {
        match self {
            Self::Integer(integer) => ComparableValue::Integer(integer),
            Self::Number(number) => ComparableValue::Number(number.into_owned()),
            Self::Text(text) => ComparableValue::Text(text.into_owned().into()),
            Self::List(list) => ComparableValue::List(list),
        }
    }
}

/// Normalizes the values of one type.
#[derive(Clone, Copy)]
pub struct ValueNormalizer {
    family: TypeFamily,
    is_array: bool,
    is_padded: bool,
}

impl ValueNormalizer {
    pub fn new(data_type: &DataType) -> Self {
        Self { family: data_type.get_family(), is_array: data_type.is_array, is_padded: data_type.name == "char" }
    }

    /// Text that is invalid for the type is compared as a string.
    pub fn normalize<'a>(self, text: &'a str) -> ComparableValue<'a> {
        self.try_normalize(text).unwrap_or(ComparableValue::Text(text.into()))
    }

    pub fn try_normalize<'a>(self, text: &'a str) -> Option<ComparableValue<'a>> {
        use ComparableValue::{Integer, List, Number, Text};
        if self.is_array {
            let normalize_element = |text: String| format!("{:?}", Self { is_array: false, ..self }.normalize(&text));
            let (elements, _) = parse_array_elements(text);
            return Some(List(elements.into_iter().map(|element| element.map(normalize_element)).collect()));
        }
        let to_ordered_bits = |float: f64| {
            let bits = i128::from(float.abs().to_bits());
            Integer(if float < 0.0 { -bits } else { bits })
        };
        Some(match self.family {
            TypeFamily::Boolean => Integer(parse_boolean(text)?.into()),
            TypeFamily::Integer(_) | TypeFamily::Numeric => match text {
                "t" => Number(Decimal::parse("1")?),
                "f" => Number(Decimal::parse("0")?),
                _ => Decimal::parse(text).map(Number).or_else(|| Self::parse_non_finite(text))?,
            },
            TypeFamily::Real => to_ordered_bits(text.parse::<f32>().ok()?.into()),
            TypeFamily::Double => to_ordered_bits(text.parse().ok()?),
            TypeFamily::Date | TypeFamily::Timestamp { .. } if text == "-infinity" => Integer(i128::MIN),
            TypeFamily::Date | TypeFamily::Timestamp { .. } if text == "infinity" => Text(text.into()),
            TypeFamily::Date | TypeFamily::Timestamp { .. } => {
                let TimestampValue { seconds, nanoseconds, .. } = TimestampValue::parse(text)?;
                Integer(i128::from(seconds) * i128::from(NANOSECONDS_PER_SECOND) + i128::from(nanoseconds))
            }
            TypeFamily::Time => Integer(time::parse_nanoseconds_of_day(text)?.into()),
            TypeFamily::Uuid => Integer(parse_uuid(text)?.wrapping_sub(1 << 127) as i128),
            TypeFamily::Json => Text(normalize_json(serde_json::from_str(text).ok()?)?.into()),
            TypeFamily::Bytes => Text(hex::encode(parse_bytea(text)).into()),
            TypeFamily::Text if self.is_padded => Text(text.trim_end_matches(' ').into()),
            TypeFamily::Text | TypeFamily::Other => Text(text.into()),
        })
    }

    /// `-Infinity` comes before every number, and `Infinity` and then `NaN` after.
    fn parse_non_finite(text: &str) -> Option<ComparableValue<'static>> {
        match text.to_ascii_lowercase().as_str() {
            "-infinity" | "-inf" => Some(ComparableValue::Integer(i128::MIN)),
            "infinity" | "inf" | "+infinity" | "+inf" => Some(ComparableValue::Text("Infinity".into())),
            "nan" => Some(ComparableValue::Text("NaN".into())),
            _ => None,
        }
    }
}

/// Returns the same string for documents that differ only in whitespace, escapes, field order or number format.
fn normalize_json(json: &RawValue) -> Option<String> {
    let text = json.get();
    let normalize_child = |json| normalize_json(json).unwrap_or_default();
    Some(match text.as_bytes()[0] {
        b'{' => {
            let fields: BTreeMap<String, &RawValue> = serde_json::from_str(text).ok()?;
            format!("{{{}}}", map_join(fields, ",", |(name, value)| format!("{name:?}:{}", normalize_child(value))))
        }
        b'[' => format!("[{}]", map_join(serde_json::from_str::<Vec<&RawValue>>(text).ok()?, ",", normalize_child)),
        b'"' => format!("{:?}", crate::json::unquote_value(text).ok()?),
        _ => Decimal::parse(text).map_or_else(|| text.to_owned(), |number| format!("{number:?}")),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_compare_independently_of_formatting() {
        // A type, two representations of one value, and a greater value.
        let cases = [
            ("numeric", "-1.50", "-15e-1", "-1.4"),
            ("numeric", "9", "09.0", "10"),
            ("numeric", "-Infinity", "-inf", "-1e99"),
            ("numeric", "Infinity", "inf", "NaN"),
            ("time", "10:00:00.000000010", "10:00:00.00000001", "12:00"),
            ("time", "9:00", "09:00:00", "09:00:00.000000001"),
            ("time", "23:59:59.9", "23:59:59.90", "24:00:00"),
            ("real", "0.100000001", "0.1", "NaN"),
            ("timestamptz", "2024-01-01T03:00+03", "2024-01-01 00:00:00+00", "infinity"),
            ("jsonb", r#"{"b":1e1,"a":"\u0416"}"#, r#"{"a": "Ж", "b": 10}"#, r#"{"b": 1}"#),
            ("integer[]", r#"{"1",NULL}"#, "{1,NULL}", "{1,2}"),
        ];
        for (data_type, value, equal, greater) in cases {
            let normalize = |text| ValueNormalizer::new(&data_type.parse().unwrap()).normalize(text);
            assert!(normalize(value) == normalize(equal) && normalize(value) < normalize(greater), "{value}");
        }
    }

    #[test]
    fn scaled_number_is_exact_or_rejected() {
        let scaled = |text| parse_scaled(text, 30, 2).map(|number| number.to_string());
        assert_eq!(
            ["-1.5", "0", "1e25"].map(|text| scaled(text).unwrap()),
            ["-150", "0", &format!("1{}", "0".repeat(27))]
        );
        assert_eq!(["1.005", "1e28", "NaN"].map(scaled), [None, None, None]);
    }
}
