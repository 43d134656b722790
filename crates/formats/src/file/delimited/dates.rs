//! Dates and times in notations other than ISO 8601.

use chrono::{NaiveDate, NaiveDateTime};
use serde::{Deserialize, Serialize};
use tailrace_codec::value::TimestampValue;

/// Whether the day or the month comes first in dates such as `01/02/2024`.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum DateOrder {
    #[default]
    Unknown,
    DayFirst,
    MonthFirst,
    /// The file has dates of both orders.
    Conflicting,
}

pub enum ParsedDate {
    /// The date in ISO 8601, and the order that it implies.
    Certain(String, DateOrder),
    /// The date in ISO 8601, parsed day-first and month-first.
    Ambiguous(String, String),
}

impl DateOrder {
    pub fn combine_orders(self, other: Self) -> Self {
        match (self, other) {
            (Self::Unknown, order) | (order, Self::Unknown) => order,
            _ if self == other => self,
            _ => Self::Conflicting,
        }
    }

    /// Returns `date` in ISO 8601, or `None` if this order leaves it ambiguous or contradicts it.
    pub fn resolve_date(self, date: ParsedDate) -> Option<String> {
        match (date, self) {
            (ParsedDate::Certain(iso, order), _) if order == Self::Unknown || self.combine_orders(order) == order => {
                Some(iso)
            }
            (ParsedDate::Ambiguous(iso, _), Self::DayFirst) => Some(iso),
            (ParsedDate::Ambiguous(_, iso), Self::MonthFirst) => Some(iso),
            _ => None,
        }
    }
}

/// Converts ` 1:02:03 PM` to ` 13:02:03`.
fn to_24_hour_time(time: &str) -> Option<String> {
    let (clock, meridiem) = time.split_at_checked(time.len().saturating_sub(2)).unwrap_or((time, ""));
    let Some(half_days) = ["am", "pm"].iter().position(|suffix| suffix.eq_ignore_ascii_case(meridiem)) else {
        return Some(time.to_owned());
    };
    let (hours, rest) = clock.trim().split_once(':')?;
    let hours = hours.parse::<usize>().ok().filter(|hours| (1..=12).contains(hours))?;
    Some(format!(" {}:{rest}", hours % 12 + 12 * half_days))
}

/// Parses `text` with `format`, and returns it in ISO 8601. A time of day may follow the part that `format` matches.
pub fn parse_with_format(text: &str, format: &str) -> Option<String> {
    let has_time = format.contains(['H', 'I', 'T', 'R', 's', 'c', 'X', 'r', '+', 'k', 'l']);
    let iso = match has_time.then(|| NaiveDateTime::parse_from_str(text, format).ok()).flatten() {
        Some(time) => time.to_string(),
        None => {
            let (date, time) = NaiveDate::parse_and_remainder(text, format).ok()?;
            format!("{date}{}", to_24_hour_time(time)?)
        }
    };
    // `%Y` also accepts `24`, as the year 24.
    TimestampValue::parse(&iso).filter(|_| !iso.starts_with('0') || text.contains(&iso[..4])).map(|_| iso)
}

/// Recognises a notation by the first character that is not a digit.
pub fn parse_local_date(text: &str) -> Option<ParsedDate> {
    let digit_count = text.bytes().take_while(u8::is_ascii_digit).count();
    let bytes = (8..=48).contains(&text.len()).then_some(text.as_bytes())?;
    let [separator, next, ..] = bytes[digit_count..] else { return None };
    let parse_certain =
        |format| parse_with_format(text, format).map(|iso| ParsedDate::Certain(iso, DateOrder::Unknown));
    let [day_first, month_first] = match (digit_count, separator, next.is_ascii_digit()) {
        (0, _, false) => return parse_certain("%B %d, %Y"),
        (4, b'/', true) => return parse_certain("%Y/%m/%d"),
        // Dot-separated dates are always day-first.
        (1 | 2, b'.', true) => return parse_certain("%d.%m.%Y"),
        (1 | 2, b' ', false) => return parse_certain("%d %B %Y"),
        (1 | 2, b'-', false) => return parse_certain("%d-%B-%Y"),
        (1 | 2, b'/', true) => ["%d/%m/%Y", "%m/%d/%Y"],
        (1 | 2, b'-', true) => ["%d-%m-%Y", "%m-%d-%Y"],
        _ => return None,
    };
    Some(match (parse_with_format(text, day_first), parse_with_format(text, month_first)) {
        (Some(iso), Some(swapped_iso)) if iso == swapped_iso => ParsedDate::Certain(iso, DateOrder::Unknown),
        (Some(iso), Some(swapped_iso)) => ParsedDate::Ambiguous(iso, swapped_iso),
        (Some(iso), None) => ParsedDate::Certain(iso, DateOrder::DayFirst),
        (None, iso) => ParsedDate::Certain(iso?, DateOrder::MonthFirst),
    })
}

/// Returns the order that `texts` imply, and whether any of them is ambiguous.
pub fn find_date_order<T: AsRef<str>>(texts: impl Iterator<Item = T>) -> (DateOrder, bool) {
    let candidates = texts.filter(|text| {
        matches!(text.as_ref().as_bytes(), [b'0'..=b'9', b'/' | b'-', ..] | [b'0'..=b'9', _, b'/' | b'-', ..])
    });
    let dates = candidates.filter_map(|text| parse_local_date(text.as_ref()));
    dates.fold((DateOrder::Unknown, false), |(order, has_ambiguous), date| match date {
        ParsedDate::Certain(_, implied_order) => (order.combine_orders(implied_order), has_ambiguous),
        ParsedDate::Ambiguous(..) => (order, true),
    })
}
