//! Detects the values that a target would silently round, truncate or shift. The target itself rejects invalid text.

use std::borrow::Cow;

use tailrace_model::{DataType, TypeFamily};

use crate::value::{Decimal, ROUNDING_REASON, count_plain_digits, parse_array_elements};

type CheckResult<'a> = Result<Cow<'a, str>, &'static str>;

/// Servers before PostgreSQL 12 read a `real` through a `double`, which changes this one value unless it has more digits.
const DOUBLE_ROUNDING_CASE: (&str, &str) = ("7.038531e-26", "7.03853069e-26");

pub struct ValueCheck {
    source: DataType,
    target: DataType,
    fast_path: FastPath,
}

/// A cheap test that accepts nearly all values without parsing them.
#[derive(Clone, Copy, PartialEq)]
enum FastPath {
    All,
    None,
    /// Numbers with at most these digit counts before and after the decimal point.
    Digits(usize, usize),
    Bytes(usize),
    /// `YYYY-MM-DD HH:MM:SS` in UTC, with at most this number of fractional digits.
    Timestamps(usize),
}

impl FastPath {
    fn for_types(source: &DataType, target: &DataType) -> Self {
        let (digits, scale) = target.get_digit_counts().unwrap_or((i32::MAX, i32::MAX));
        match target.get_family() {
            _ if target.is_array || matches!(source.name.as_str(), "money" | "boolean") => Self::None,
            TypeFamily::Integer(_) => Self::Digits(digits as usize - 1, 0),
            TypeFamily::Numeric if digits >= 0 && scale >= 0 => Self::Digits(digits as usize, scale as usize),
            TypeFamily::Double => Self::Digits(9, 6),
            TypeFamily::Text => Self::Bytes(target.modifiers.first().map_or(usize::MAX, |length| *length as usize)),
            TypeFamily::Date => Self::Bytes("YYYY-MM-DD".len()),
            TypeFamily::Timestamp { .. } => Self::Timestamps(target.get_time_precision() as usize),
            TypeFamily::Boolean | TypeFamily::Bytes | TypeFamily::Json | TypeFamily::Uuid => Self::All,
            TypeFamily::Numeric | TypeFamily::Real | TypeFamily::Time | TypeFamily::Other => Self::None,
        }
    }

    #[inline]
    fn accepts(self, value: &str) -> bool {
        match self {
            Self::All => true,
            Self::None => false,
            Self::Digits(max_integer_digits, max_scale) => count_plain_digits(value)
                .is_some_and(|(integer_digits, scale)| integer_digits <= max_integer_digits && scale <= max_scale),
            Self::Bytes(max_bytes) => value.len() <= max_bytes,
            Self::Timestamps(precision) => {
                let value = value.strip_suffix('Z').or_else(|| value.strip_suffix("+00")).unwrap_or(value).as_bytes();
                let is_fraction = |rest: &[u8]| rest.len() <= precision && rest.iter().all(u8::is_ascii_digit);
                value.len() >= 19
                    && (value[13], value[16]) == (b':', b':')
                    && (value.len() == 19 || (value[19] == b'.' && is_fraction(&value[20..])))
            }
        }
    }
}

impl ValueCheck {
    /// `None` when every value of `source` is safe in `target`.
    pub fn for_types(source: &DataType, target: &DataType) -> Option<Self> {
        let fast_path = FastPath::for_types(source, target);
        let needs_check = (!target.can_represent(source) || target.name == "real") && fast_path != FastPath::All;
        needs_check.then(|| Self { source: source.clone(), target: target.clone(), fast_path })
    }

    #[inline]
    pub fn apply<'a>(&self, value: &'a str) -> CheckResult<'a> {
        if self.fast_path.accepts(value) { Ok(value.into()) } else { self.check_slow_path(value) }
    }

    fn check_slow_path<'a>(&self, value: &'a str) -> CheckResult<'a> {
        if self.target.name == "real" && self.source.name == "real" {
            let (shortest, safe) = DOUBLE_ROUNDING_CASE;
            return Ok(if value.contains(shortest) { value.replace(shortest, safe).into() } else { value.into() });
        }
        if !self.target.is_array {
            return self.check_scalar(value);
        }
        parse_array_elements(value).0.iter().flatten().try_for_each(|element| self.check_scalar(element).map(drop))?;
        Ok(value.into())
    }

    fn check_scalar<'a>(&self, value: &'a str) -> CheckResult<'a> {
        let fail_if = |is_invalid: bool, reason| if is_invalid { Err(reason) } else { Ok(value.into()) };
        let target = &self.target;
        match target.name.as_str() {
            _ if target.is_number() => self.check_number(value),
            "varchar" | "char" | "varbit" => {
                let text = if self.source.name == "char" { value.trim_end_matches(' ') } else { value };
                let is_too_long = |limit: &i32| text.len() > *limit as usize && text.chars().count() > *limit as usize;
                fail_if(target.modifiers.first().is_some_and(is_too_long), "it is too long")
            }
            "name" => fail_if(value.len() > 63, "it is too long"),
            "\"char\"" => fail_if(value.len() > 1, "it is too long"),
            "money" => fail_if(count_fraction_digits(value) > 2, ROUNDING_REASON),
            "date" => {
                let has_time = find_time_of_day(value).is_some_and(|time| time.contains(|c| matches!(c, '1'..='9')));
                fail_if(has_time, "its time of day would be lost")
            }
            name if target.has_seconds() => {
                let has_date = || find_time_of_day(value).is_some_and(|time| !value.trim().starts_with(time));
                fail_if(count_fraction_digits(value) > target.get_time_precision() as usize, ROUNDING_REASON)?;
                fail_if(matches!(name, "timestamp" | "time") && has_offset(value), "its time zone would be lost")?;
                fail_if(matches!(name, "time" | "timetz") && has_date(), "its date would be lost")?;
                fail_if(name.contains(' ') && !fits_interval_fields(value, name), "its smaller fields would be lost")
            }
            _ => Ok(value.into()),
        }
    }

    fn check_number<'a>(&self, value: &'a str) -> CheckResult<'a> {
        let value = match self.source.name.as_str() {
            "money" => Cow::Owned(value.replace(['$', ','], "")),
            "boolean" => return Ok(Cow::Owned(u8::from(value == "t").to_string())),
            _ => Cow::Borrowed(value),
        };
        // Older servers print floats with more digits than they need.
        let shortest = match self.source.name.as_str() {
            "real" => value.parse::<f32>().ok().map(|float| format!("{float:e}")),
            "double precision" => value.parse::<f64>().ok().map(|float| format!("{float:e}")),
            _ => None,
        };
        let Some(decimal) = Decimal::parse(shortest.as_deref().unwrap_or(&value)) else { return Ok(value) };
        if let Some(bits) = self.target.get_integer_bits() {
            let integer = decimal.to_integer()?;
            if !(-(1 << (bits - 1))..1 << (bits - 1)).contains(&integer) {
                return Err("it is out of range");
            }
            return Ok(if self.source.get_integer_bits().is_some() { value } else { integer.to_string().into() });
        }
        let nearest = match self.target.name.as_str() {
            "real" => value.trim().parse::<f32>().ok().map(|float| (format!("{float:e}"), f64::from(float))),
            "double precision" => value.trim().parse::<f64>().ok().map(|float| (format!("{float:e}"), float)),
            _ => None,
        };
        match (nearest, self.target.get_digit_counts()) {
            (Some((_, float)), _) if self.source.is_float() && value.parse() == Ok(float) => {}
            (Some((_, float)), _) if decimal.matches_float(float) => {}
            (Some((text, _)), _) if Decimal::parse(&text).as_ref() != Some(&decimal) => return Err(ROUNDING_REASON),
            (None, Some((integer_digits, scale))) => decimal.check_digit_limits(integer_digits.into(), scale.into())?,
            _ => {}
        }
        let (shortest, safe) = DOUBLE_ROUNDING_CASE;
        Ok(match (self.target.name == "real").then(|| value.trim().parse::<f32>()) {
            Some(Ok(float)) if shortest.parse() == Ok(float.abs()) => {
                format!("{}{safe}", if float < 0.0 { "-" } else { "" }).into()
            }
            _ => value,
        })
    }
}

/// The significant digits after the point of an amount, or of a time's seconds.
fn count_fraction_digits(value: &str) -> usize {
    let fraction = find_time_of_day(value).unwrap_or(value).split_once('.').map_or("", |(_, fraction)| fraction);
    fraction[..fraction.find(|c: char| !c.is_ascii_digit()).unwrap_or(fraction.len())].trim_end_matches('0').len()
}

/// Truncates the fractional seconds of `value` to `precision` digits.
pub fn truncate_fractional_seconds(value: &str, precision: usize) -> Cow<'_, str> {
    let time_parts = find_time_of_day(value).and_then(|time| time.split_once('.'));
    let Some((_, fraction)) = time_parts else { return value.into() };
    let start = value.len() - fraction.len();
    let length = fraction.bytes().take_while(u8::is_ascii_digit).count();
    let end = if precision == 0 { start - 1 } else { start + precision };
    if length > precision { [&value[..end], &fraction[length..]].concat().into() } else { value.into() }
}

/// The time of day in `value`, and all that follows it.
fn find_time_of_day(value: &str) -> Option<&str> {
    let hours = value[..value.find(':')?].trim_end_matches(|c: char| c.is_ascii_digit()).len();
    Some(&value[hours..])
}

/// Whether `value` is in a zone other than UTC, in which targets read times.
fn has_offset(value: &str) -> bool {
    let after_time =
        find_time_of_day(value).unwrap_or("").trim_start_matches(|c: char| c.is_ascii_digit() || c == ':' || c == '.');
    let is_keyword = |word: &str| ["Z", "UTC", "GMT", "BC", "AD", "AM", "PM"].contains(&word.to_uppercase().as_str());
    !after_time.split_whitespace().all(|word| word.chars().all(|c| "+-0:".contains(c)) || is_keyword(word))
}

/// Whether the interval `value` has no field smaller than the last one of `type_name`, such as `interval day to hour`.
fn fits_interval_fields(value: &str, type_name: &str) -> bool {
    let time = find_time_of_day(value).unwrap_or("0:0:0");
    let is_time_zero_from = |field| time.split(':').skip(field).all(|part| part.chars().all(|c| c == '0' || c == '.'));
    match type_name.rsplit(' ').next() {
        Some("year") => !value.contains("mon") && !value.contains("day") && is_time_zero_from(0),
        Some("month") => !value.contains("day") && is_time_zero_from(0),
        Some("day") => is_time_zero_from(0),
        Some("hour") => is_time_zero_from(1),
        Some("minute") => is_time_zero_from(2),
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check_value(source: &str, target: &str, value: &str) -> Option<String> {
        ValueCheck::for_types(&source.parse().unwrap(), &target.parse().unwrap())
            .unwrap()
            .apply(value)
            .ok()
            .map(Cow::into_owned)
    }

    #[test]
    fn lossy_conversions_are_rejected() {
        // The source type, the target type, a value that fits, and one that the target would change.
        let cases = [
            ("numeric", "numeric(5,2)", "-123.4500", "1.234"),
            ("numeric", "numeric(5,2)", "NaN", "1234"),
            ("numeric", "numeric(2,-2)", "1200", "1210"),
            ("float8", "numeric(5,2)", "0.10000000000000001", "1e-05"),
            ("bigint", "smallint", "-32768", "32768"),
            ("bigint", "float8", "9007199254740992", "9007199254740993"),
            ("numeric", "real", "0.1", "0.123456789"),
            ("text", "float8", "0.10000000000000001", "0.10000000000000004"),
            ("float8", "real", "0.10000000149011612", "0.30000000000000004"),
            ("text", "varchar(2)", "Жж", "ab "),
            ("timestamp", "timestamp(3)", "2024-01-01 00:00:00.123", "2024-01-01 00:00:00.1234"),
            ("text", "timestamptz(1)", "2024-01-01 00:00:00.5+05:30", "2024-01-01 00:00:00.55+05:30"),
            ("text", "timestamp", "2024-01-01T00:00:00Z", "2024-01-01T00:00:00+03:00"),
            ("timestamp", "date", "2024-01-01 00:00:00", "2024-01-01 00:00:00.5"),
            ("timetz", "time", "10:00:00+00", "10:00:00-03"),
            ("text", "time", "10:00:00", "2024-01-01 10:00:00"),
            ("interval", "interval day to hour", "1 day 02:00:00", "1 day 02:03:00"),
            ("numeric[]", "numeric(3,1)[]", "{{1.5,NULL},{2,3}}", "[0:1]={1.5,2.25}"),
            ("text[]", "varchar(3)[]", r#"{"a,\"",NULL}"#, r#"{"NULL"}"#),
        ];
        for (source, target, exact_value, lossy_value) in cases {
            assert_eq!(
                check_value(source, target, exact_value).as_deref(),
                Some(exact_value),
                "{source} into {target}"
            );
            assert_eq!(check_value(source, target, lossy_value), None, "{lossy_value} into {target}");
        }
    }

    #[test]
    fn a_real_that_old_servers_round_twice_gets_more_digits() {
        assert_eq!(check_value("text", "real", "-7.038531E-26").as_deref(), Some("-7.03853069e-26"));
    }

    #[test]
    fn whole_numbers_are_formatted_as_integers() {
        assert_eq!(check_value("numeric(9,2)", "integer", "-1200.00").as_deref(), Some("-1200"));
        assert_eq!(check_value("float8", "bigint", "1e+15").as_deref(), Some("1000000000000000"));
        assert_eq!(check_value("money", "numeric(9,2)", "-$1,234.50").as_deref(), Some("-1234.50"));
    }
}
