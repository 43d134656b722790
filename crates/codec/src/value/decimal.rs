//! Decimal numbers of any size, compared by their digits.

use std::borrow::Cow;
use std::cmp::Ordering;

use arrow_buffer::i256;

pub const ROUNDING_REASON: &str = "it would be rounded";

/// `0.digits × 10^exponent`, where `digits` has no leading or trailing zeros.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Decimal<'a> {
    negative: bool,
    pub(crate) digits: Cow<'a, str>,
    exponent: i64,
}

impl<'a> Decimal<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let text = text.trim();
        let unsigned = text.trim_prefix(['-', '+']);
        let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
        let (integer_part, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let has_only_digits = integer_part.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit());
        if integer_part.len() + fraction.len() == 0 || !has_only_digits {
            return None;
        }
        let integer_part = integer_part.trim_start_matches('0');
        let fraction = fraction.trim_end_matches('0');
        let (digits, point) = match (integer_part, fraction) {
            ("", "") => return Some(Self { negative: false, digits: "".into(), exponent: 0 }),
            ("", _) => {
                let digits = fraction.trim_start_matches('0');
                (digits.into(), digits.len() as i64 - fraction.len() as i64)
            }
            (_, "") => (integer_part.trim_end_matches('0').into(), integer_part.len() as i64),
            _ => ([integer_part, fraction].concat().into(), integer_part.len() as i64),
        };
        let exponent = point + i64::from(exponent.parse::<i32>().ok()?);
        Some(Self { negative: text.starts_with('-'), digits, exponent })
    }

    pub fn into_owned(self) -> Decimal<'static> {
        Decimal { negative: self.negative, digits: self.digits.into_owned().into(), exponent: self.exponent }
    }

    /// Whether `float` equals this number when formatted with the same number of significant digits.
    pub fn matches_float(&self, float: f64) -> bool {
        let printed = format!("{float:.*e}", self.digits.len().clamp(1, 1000) - 1);
        Decimal::parse(&printed).is_some_and(|number| number == *self)
    }

    pub fn multiply_by_power_of_ten(self, power: i64) -> Self {
        Self { exponent: if self.digits.is_empty() { 0 } else { self.exponent + power }, ..self }
    }

    /// Fails unless the number fits in `max_integer_digits` digits before the decimal point and `max_scale` after it.
    pub fn check_digit_limits(&self, max_integer_digits: i64, max_scale: i64) -> Result<(), &'static str> {
        match self.digits.len() as i64 {
            0 => Ok(()),
            _ if self.exponent > max_integer_digits => Err("it is out of range"),
            digits if digits - self.exponent > max_scale => Err(ROUNDING_REASON),
            _ => Ok(()),
        }
    }

    /// Returns the largest integer that is less than or equal to the number.
    pub fn floor(&self) -> Result<i128, &'static str> {
        let exponent = self.exponent.max(0);
        let integer_part = self.digits.get(..exponent as usize).unwrap_or(&self.digits);
        let truncated = Decimal { negative: self.negative, digits: integer_part.into(), exponent };
        Ok(truncated.to_integer()? - i128::from(self.negative && integer_part.len() < self.digits.len()))
    }

    pub fn to_integer(&self) -> Result<i128, &'static str> {
        self.check_digit_limits(20, 0)?;
        let zero_count = (self.exponent - self.digits.len() as i64) as u32;
        let magnitude = self.digits.parse::<i128>().unwrap_or(0) * 10_i128.pow(zero_count);
        Ok(if self.negative { -magnitude } else { magnitude })
    }
}

impl PartialOrd for Decimal<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        let sign = |number: &Self| if number.negative { -1 } else { i8::from(!number.digits.is_empty()) };
        let by_magnitude = (self.exponent, &self.digits).cmp(&(other.exponent, &other.digits));
        Some(sign(self).cmp(&sign(other)).then(if self.negative { by_magnitude.reverse() } else { by_magnitude }))
    }
}

/// Returns the digit counts before and after the decimal point, if `text` is a number with no `+`, exponent or space.
#[inline]
pub fn count_plain_digits(text: &(impl AsRef<[u8]> + ?Sized)) -> Option<(usize, usize)> {
    let unsigned = text.as_ref().trim_prefix(b"-");
    let integer_digits = unsigned.iter().take_while(|byte| byte.is_ascii_digit()).count();
    match &unsigned[integer_digits..] {
        _ if integer_digits == 0 => None,
        [] => Some((integer_digits, 0)),
        [b'.'] => None,
        [b'.', fraction @ ..] if fraction.iter().all(u8::is_ascii_digit) => Some((integer_digits, fraction.len())),
        _ => None,
    }
}

/// Returns `text × 10^scale`, or `None` unless that is an integer of at most `precision` digits.
#[inline(always)]
pub fn parse_scaled(text: &str, precision: u32, scale: u32) -> Option<i256> {
    let scaled = parse_scaled_fast(text.as_bytes(), precision, scale);
    scaled.map(i256::from).or_else(|| parse_scaled_slow(text, precision, scale))
}

/// The single-pass fast path, for plain decimal text whose result has at most 18 digits.
#[inline(always)]
fn parse_scaled_fast(text: &[u8], precision: u32, scale: u32) -> Option<i64> {
    let unsigned = text.trim_prefix(b"-");
    let mut digits = 0_i64;
    let mut integer_digits = unsigned.len();
    for (index, byte) in unsigned.iter().enumerate() {
        match byte {
            b'0'..=b'9' => digits = digits.wrapping_mul(10).wrapping_add(i64::from(byte - b'0')),
            b'.' if integer_digits == unsigned.len() => integer_digits = index,
            _ => return None,
        }
    }
    let zeros = scale.checked_sub(unsigned.len().saturating_sub(integer_digits + 1) as u32)?;
    let fits = integer_digits > 0 && integer_digits as u32 + scale <= precision.min(18);
    fits.then(|| digits * 10_i64.pow(zeros) * if unsigned.len() < text.len() { -1 } else { 1 })
}

fn parse_scaled_slow(text: &str, precision: u32, scale: u32) -> Option<i256> {
    let number = Decimal::parse(text)?.multiply_by_power_of_ten(scale.into());
    number.check_digit_limits(precision.into(), 0).ok()?;
    let zeros = "0".repeat(number.exponent as usize - number.digits.len());
    i256::from_string(&format!("{}0{}{zeros}", if number.negative { "-" } else { "" }, number.digits))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fast_scaling_matches_slow_scaling() {
        let edge_cases =
            ["", "-", ".", "1.", ".5", "1.2.3", "--1", "1-", "-0.00", "007.50", "1.230", "1.234", "1e2", " 1"];
        let long_numbers = ["9999999999999999.99", "-99999999999999999.99", "99999999999999999999999"];
        for text in edge_cases.into_iter().chain(long_numbers) {
            for (precision, scale) in [(3, 2), (18, 2), (38, 0)] {
                assert_eq!(parse_scaled(text, precision, scale), parse_scaled_slow(text, precision, scale), "{text}");
            }
        }
    }
}
