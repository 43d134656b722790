//! Greenplum 6 reads a `double precision` through a `long double`. That rounds twice, and changes about one value in
//! 4,000, such as 45.001417. With 17 significant digits, every value is read exactly.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{RecordBatch, StringViewArray};
use tailrace_codec::value::count_plain_digits;

const SEPARATORS: [char; 3] = ['{', '}', ','];

/// Rewrites the affected values of the columns at `indexes`, which hold doubles or arrays of them.
pub fn add_guard_digits(batch: RecordBatch, indexes: impl Iterator<Item = usize>) -> RecordBatch {
    let (schema, mut columns, _) = batch.into_parts();
    for index in indexes {
        let values = columns[index].as_string_view();
        if values.iter().flatten().any(may_round_twice) {
            let rewrite = |value: &str| if may_round_twice(value) { rewrite_numbers(value) } else { value.to_owned() };
            columns[index] = Arc::new(StringViewArray::from_iter(values.iter().map(|value| value.map(rewrite))));
        }
    }
    RecordBatch::try_new(schema, columns).expect("the types and the row count are unchanged")
}

fn rewrite_numbers(value: &str) -> String {
    let rewrite_part = |part: &str| {
        let (number, separator) = part.split_at(part.trim_end_matches(SEPARATORS).len());
        // A number that is out of range parses as zero or infinity here, and is left for the server to refuse.
        match number.trim().parse::<f64>() {
            Ok(double) if double.is_finite() && double != 0.0 => format!("{double:.16e}{separator}"),
            _ => part.to_owned(),
        }
    };
    value.split_inclusive(SEPARATORS).map(rewrite_part).collect()
}

/// Returns `false` only if `text` is too far from the midpoint of two doubles to be rounded to it as a `long double`.
fn may_round_twice(text: &str) -> bool {
    let Some((_, scale)) = count_plain_digits(text).filter(|(integer_digits, scale)| integer_digits + scale <= 19)
    else {
        return true;
    };
    let digits = text.bytes().filter(u8::is_ascii_digit).fold(0, |number, digit| number * 10 + u64::from(digit - b'0'));
    if digits == 0 || scale == 0 {
        return false;
    }
    let quotient = (u128::from(digits) << (64 + digits.leading_zeros())) / 10_u128.pow(scale as u32);
    // A `long double` has 11 bits more than a double, and the twelfth decides how it is rounded.
    matches!(quotient << quotient.leading_zeros() << f64::MANTISSA_DIGITS >> (128 - 12), 0x7ff | 0x800)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_values_near_a_midpoint_are_affected() {
        assert!(may_round_twice("45.001417") && may_round_twice("-45.001417"));
        assert!(!["45.001418", "0.1", "-0.0", "9007199254740993"].into_iter().any(may_round_twice));
    }

    #[test]
    fn only_finite_numbers_are_rewritten() {
        assert_eq!(rewrite_numbers("[0:3]={0.1,NULL,NaN,1e999}"), "[0:3]={1.0000000000000001e-1,NULL,NaN,1e999}");
    }
}
