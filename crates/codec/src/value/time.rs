//! Converts between ISO 8601 dates and times, as PostgreSQL prints them, and Unix time.

use chrono::{Datelike, NaiveDate};

const DAYS_TO_1970: i32 = 719_163;
const DAYS_IN_400_YEARS: i64 = 146_097;
const SECONDS_PER_DAY: i64 = 86_400;
pub const NANOSECONDS_PER_SECOND: i64 = 1_000_000_000;

/// A date with an optional time of day and zone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TimestampValue {
    /// Unix time. A time without a zone is interpreted as UTC.
    pub seconds: i64,
    pub nanoseconds: u32,
    pub has_time: bool,
    pub has_zone: bool,
}

impl TimestampValue {
    #[inline(always)]
    pub fn parse(text: &str) -> Option<Self> {
        Self::parse_bytes(text.as_bytes())
    }

    #[inline(always)]
    pub fn parse_bytes(text: &[u8]) -> Option<Self> {
        let (mut rest, is_before_christ) = text.strip_suffix(b" BC").map_or((text, false), |rest| (rest, true));
        let mut year = parse_two_digits(&mut rest)? * 100 + parse_two_digits(&mut rest)?;
        if rest.first() != Some(&b'-') {
            let length = rest.len();
            let extra_digits = parse_digits(&mut rest, 1, 2)?;
            year = year * 10_u32.pow((length - rest.len()) as u32) + extra_digits;
        }
        let year = (year > 0).then_some(year as i32)?;
        let month = parse_delimited_digits(&mut rest, b'-')?;
        let day = parse_delimited_digits(&mut rest, b'-')?;
        let date = NaiveDate::from_ymd_opt(if is_before_christ { 1 - year } else { year }, month, day)?;
        let midnight = i64::from(date.num_days_from_ce() - DAYS_TO_1970) * SECONDS_PER_DAY;
        let [b' ' | b'T', rest @ ..] = rest else {
            let date = Self { seconds: midnight, nanoseconds: 0, has_time: false, has_zone: false };
            return rest.is_empty().then_some(date);
        };
        let (seconds_of_day, nanoseconds, zone) = parse_time(rest)?;
        let seconds = midnight + seconds_of_day - parse_utc_offset(zone)?;
        Some(Self { seconds, nanoseconds, has_time: true, has_zone: !zone.is_empty() })
    }

    /// Returns the time since 1970 in units of `10^-precision` seconds, or `None` if that is not exact.
    #[inline]
    pub fn to_ticks(self, precision: u32) -> Option<i64> {
        compute_ticks(self.seconds, self.nanoseconds, precision)
    }

    #[inline]
    pub fn to_days(self) -> Option<i32> {
        (self.seconds % SECONDS_PER_DAY == 0 && self.nanoseconds == 0)
            .then_some((self.seconds / SECONDS_PER_DAY) as i32)
    }

    #[inline]
    pub fn is_valid_date(year: i32, month: u32, day: u32) -> bool {
        year > 0 && NaiveDate::from_ymd_opt(year, month, day).is_some()
    }

    pub fn now() -> Self {
        let since_1970 = std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self::from_ticks(since_1970.as_micros() as i64, 1_000_000, false)
    }

    /// Writers store `infinity` as the extreme value of their integer type.
    pub fn from_days(days: i64) -> Self {
        let is_infinite = days.unsigned_abs() >= i32::MAX as u64;
        let seconds = if is_infinite { days.signum() * i64::MAX } else { days * SECONDS_PER_DAY };
        Self { seconds, nanoseconds: 0, has_time: false, has_zone: false }
    }

    /// Converts `ticks` since 1970, at a resolution of `ticks_per_second`.
    pub fn from_ticks(ticks: i64, ticks_per_second: i64, has_zone: bool) -> Self {
        let nanoseconds = (ticks.rem_euclid(ticks_per_second) * (NANOSECONDS_PER_SECOND / ticks_per_second)) as u32;
        // In nanoseconds, the extreme values are ordinary times.
        let is_infinite = ticks.unsigned_abs() >= i64::MAX as u64 && ticks_per_second < NANOSECONDS_PER_SECOND;
        let seconds = if is_infinite { ticks.signum() * i64::MAX } else { ticks.div_euclid(ticks_per_second) };
        Self { seconds, nanoseconds, has_time: true, has_zone }
    }

    #[inline]
    pub fn write(self, text: &mut Vec<u8>) {
        if self.seconds.unsigned_abs() >= i64::MAX as u64 {
            return text.extend_from_slice(if self.seconds < 0 { b"-infinity" } else { b"infinity" });
        }
        // The calendar repeats every 400 years, which extends the library's range to any year.
        let days = self.seconds.div_euclid(SECONDS_PER_DAY) + i64::from(DAYS_TO_1970);
        let date = NaiveDate::from_num_days_from_ce_opt(days.rem_euclid(DAYS_IN_400_YEARS) as i32);
        let date = date.expect("it is within the first 400 years");
        let year = i64::from(date.year()) + 400 * days.div_euclid(DAYS_IN_400_YEARS);
        let is_common_era = year > 0;
        let year = u32::try_from(if is_common_era { year } else { 1 - year }).unwrap_or(u32::MAX);
        write_date(text, year, date.month(), date.day());
        if self.has_time {
            text.push(b' ');
            write_time(text, self.seconds.rem_euclid(SECONDS_PER_DAY) as u64, self.nanoseconds);
        }
        text.extend_from_slice(if self.has_zone { b"+00" } else { b"" });
        text.extend_from_slice(if is_common_era { b"" } else { b" BC" });
    }

    pub fn to_text(self) -> String {
        let mut text = Vec::with_capacity(32);
        self.write(&mut text);
        String::from_utf8(text).expect("it is ASCII")
    }
}

#[inline]
fn compute_ticks(seconds: i64, nanoseconds: u32, precision: u32) -> Option<i64> {
    let tick_nanoseconds = 10_u32.pow(9 - precision);
    let ticks = seconds.checked_mul(10_i64.pow(precision)).filter(|_| nanoseconds.is_multiple_of(tick_nanoseconds))?;
    ticks.checked_add((nanoseconds / tick_nanoseconds).into())
}

/// Microseconds since midnight, within the day.
pub fn parse_microseconds_of_day(text: &str) -> Option<i64> {
    let (seconds, nanoseconds, _) = parse_time(text.as_bytes()).filter(|(.., zone)| zone.is_empty())?;
    compute_ticks(seconds, nanoseconds, 6)
}

/// Nanoseconds since midnight, up to the `24:00:00` that ends the day.
pub fn parse_nanoseconds_of_day(text: &str) -> Option<i64> {
    if matches!(text, "24:00" | "24:00:00") {
        return Some(SECONDS_PER_DAY * NANOSECONDS_PER_SECOND);
    }
    let (seconds, nanoseconds, _) = parse_time(text.as_bytes()).filter(|(.., zone)| zone.is_empty())?;
    compute_ticks(seconds, nanoseconds, 9)
}

#[inline(always)]
fn parse_digits(text: &mut &[u8], min_length: usize, max_length: usize) -> Option<u32> {
    let length = text.iter().take(max_length).take_while(|byte| byte.is_ascii_digit()).count();
    let digits = text.split_off(..length).filter(|_| length >= min_length)?;
    Some(digits.iter().fold(0, |number, digit| number * 10 + u32::from(digit - b'0')))
}

/// Consumes `delimiter` and the two digits that follow it.
#[inline(always)]
fn parse_delimited_digits(text: &mut &[u8], delimiter: u8) -> Option<u32> {
    *text = text.strip_prefix(&[delimiter])?;
    parse_two_digits(text)
}

#[inline(always)]
fn parse_two_digits(text: &mut &[u8]) -> Option<u32> {
    let [tens @ b'0'..=b'9', ones @ b'0'..=b'9', rest @ ..] = *text else { return None };
    *text = rest;
    Some(u32::from(tens - b'0') * 10 + u32::from(ones - b'0'))
}

/// Returns the seconds since midnight, the nanoseconds, and the remaining text.
#[inline]
fn parse_time(mut text: &[u8]) -> Option<(i64, u32, &[u8])> {
    let hours = parse_digits(&mut text, 1, 2)?;
    let minutes = parse_delimited_digits(&mut text, b':')?;
    let seconds = match text.first() {
        Some(b':') => parse_delimited_digits(&mut text, b':')?,
        // ISO 8601 reads `10:20.5` as hours and minutes, and PostgreSQL as minutes and seconds.
        Some(b'.') => return None,
        _ => 0,
    };
    let mut nanoseconds = 0;
    if let Some(fraction) = text.strip_prefix(b".") {
        text = fraction;
        nanoseconds = parse_digits(&mut text, 1, 9)? * 10_u32.pow((9 + text.len() - fraction.len()) as u32);
    }
    let is_valid = hours < 24 && minutes < 60 && seconds < 60;
    is_valid.then_some((i64::from(hours * 3600 + minutes * 60 + seconds), nanoseconds, text))
}

/// Seconds east of UTC.
fn parse_utc_offset(zone: &[u8]) -> Option<i64> {
    let (sign, mut rest) = match zone.trim_ascii_start() {
        b"" | b"Z" | b"UTC" => return Some(0),
        [b'+', rest @ ..] => (1, rest),
        [b'-', rest @ ..] => (-1, rest),
        _ => return None,
    };
    let mut seconds = 0;
    for unit in [3600, 60, 1] {
        seconds += unit * i64::from(parse_digits(&mut rest, 2, 2)?);
        if rest.is_empty() {
            return Some(sign * seconds);
        }
        rest = rest.trim_prefix(b":");
    }
    None
}

#[inline(always)]
fn write_two_digits(text: &mut Vec<u8>, delimiter: &[u8], number: u32) {
    text.extend_from_slice(delimiter);
    text.extend([b'0' + (number / 10) as u8, b'0' + (number % 10) as u8]);
}

#[inline]
pub fn write_date(text: &mut Vec<u8>, year: u32, month: u32, day: u32) {
    if year > 9999 {
        super::write_integer(text, year / 10_000);
    }
    write_two_digits(text, b"", year / 100 % 100);
    write_two_digits(text, b"", year % 100);
    write_two_digits(text, b"-", month);
    write_two_digits(text, b"-", day);
}

/// Appends a time of day, or a duration whose hours may exceed 23.
#[inline]
pub fn write_time(text: &mut Vec<u8>, seconds: u64, nanoseconds: u32) {
    if seconds >= 360_000 {
        super::write_integer(text, seconds / 360_000);
    }
    write_two_digits(text, b"", (seconds / 3600 % 100) as u32);
    write_two_digits(text, b":", (seconds / 60 % 60) as u32);
    write_two_digits(text, b":", (seconds % 60) as u32);
    if nanoseconds > 0 {
        let mut digits = itoa::Buffer::new();
        let padded = digits.format(i64::from(nanoseconds) + NANOSECONDS_PER_SECOND);
        text.push(b'.');
        text.extend_from_slice(&padded.trim_end_matches('0').as_bytes()[1..]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn canonical_text_round_trips() {
        for text in
            ["1969-12-31 23:59:59.000001", "0044-03-15 BC", "20000-01-01 00:00:00+00", "2024-02-29 01:02:03.123456789"]
        {
            assert_eq!(TimestampValue::parse(text).unwrap().to_text(), text);
        }
        assert_eq!(TimestampValue::parse("1970-01-01T05:30+05:30").unwrap().to_ticks(6), Some(0));
        assert_eq!(TimestampValue::parse("1970-01-01 00:00:00.0000001").unwrap().to_ticks(6), None);
    }

    #[test]
    fn invalid_timestamps_are_rejected() {
        for text in [
            "2023-02-29",
            "24-01-01",
            "0000-01-01",
            "2024-01-01 24:00:00",
            "2024-01-01 10:20.5",
            "2024-01-01 10:00 MSK",
            "now",
            "2024-01-01x",
        ] {
            assert_eq!(TimestampValue::parse(text), None, "{text}");
        }
    }
}
