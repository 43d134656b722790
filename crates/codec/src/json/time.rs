//! Times in JSON: ISO 8601 strings, or epoch values (the number of units since 1970) and the inference of their unit.

use std::borrow::Cow;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tailrace_model::EpochUnit;

use super::unquote_value;
use crate::value::{Decimal, TimestampValue};

const MICROSECONDS_PER_DAY: i128 = 86_400_000_000;
/// From the coarsest to the finest. Ledgers store indexes into this.
const UNITS: [EpochUnit; 5] =
    [EpochUnit::Days, EpochUnit::Seconds, EpochUnit::Milliseconds, EpochUnit::Microseconds, EpochUnit::Nanoseconds];

/// The years 1 to 9999, in seconds since 1970. The first and the last are common sentinels.
const VALID_YEARS: Range<f64> = -62_135_683_200.0..253_402_300_800.0;
const PLAUSIBLE_YEARS: [Range<f64>; 3] =
    [-2_208_988_800.0..4_133_980_800.0, VALID_YEARS.start..-62_104_060_800.0, 253_370_764_800.0..VALID_YEARS.end];
const YEARS_2001_TO_2100: Range<f64> = 978_307_200.0..4_133_980_800.0;

/// Formats `microseconds` since 1970 as a UTC timestamp with no zone suffix. Returns `None` for a BC or infinite time.
pub fn format_timestamp(microseconds: i64) -> Option<String> {
    let text = TimestampValue::from_ticks(microseconds, 1_000_000, false).to_text();
    text.ends_with(|c: char| c.is_ascii_digit()).then_some(text)
}

#[inline(always)]
fn starts_with_year(text: &str) -> bool {
    text.len() >= 8 && text.as_bytes()[..4].iter().all(u8::is_ascii_digit)
}

/// Returns false for ISO 8601 text, in which a string of eight digits is a date.
#[inline(always)]
pub fn may_be_epoch_value(text: &str, is_string: bool, is_unit_configured: bool) -> bool {
    let is_date = || is_string && text.len() == 8 && !is_unit_configured && is_compact_date(text);
    !(starts_with_year(text) && (text.as_bytes()[4] == b'-' || is_date()))
}

fn is_compact_date(text: &str) -> bool {
    text.get(4..6).is_some_and(|month| ("01"..="12").contains(&month))
        && text.get(6..).is_some_and(|day| ("01"..="31").contains(&day))
}

/// Validates a time that is not an epoch value.
#[inline(always)]
pub fn parse_iso_time(text: Cow<'_, str>, is_string: bool) -> Result<Cow<'_, str>, String> {
    // The database would also accept words such as "now" and "today".
    if !(is_string && (starts_with_year(&text) || text.trim_start_matches('-') == "infinity")) {
        return Err("it is neither an ISO 8601 time nor a number".to_owned());
    }
    // Java appends the zone name to the offset.
    let time = text.strip_suffix(']').and_then(|rest| rest.split_once('[')).map(|(time, _)| time.to_owned());
    Ok(time.map_or(text, Cow::Owned))
}

/// Formats `epoch_value`, in `unit`, as a timestamp. If `truncates` is true, digits below a microsecond are dropped.
pub fn convert_epoch_value(epoch_value: Decimal<'_>, unit: EpochUnit, truncates: bool) -> Result<String, &'static str> {
    let to_integer = |epoch_value: Decimal<'_>| if truncates { epoch_value.floor() } else { epoch_value.to_integer() };
    let microseconds = match unit {
        EpochUnit::Days => epoch_value.to_integer()?.saturating_mul(MICROSECONDS_PER_DAY),
        EpochUnit::Seconds => to_integer(epoch_value.multiply_by_power_of_ten(6))?,
        EpochUnit::Milliseconds => to_integer(epoch_value.multiply_by_power_of_ten(3))?,
        EpochUnit::Microseconds => to_integer(epoch_value)?,
        EpochUnit::Nanoseconds => to_integer(epoch_value.multiply_by_power_of_ten(-3))?,
    };
    microseconds.try_into().ok().and_then(format_timestamp).ok_or("it is out of range")
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TimeUnit {
    Configured(EpochUnit),
    Inferred(EpochUnit),
    Unknown,
}

fn to_seconds(epoch_value: f64, unit: EpochUnit) -> f64 {
    match unit {
        EpochUnit::Days => epoch_value * 86_400.0,
        EpochUnit::Seconds => epoch_value,
        EpochUnit::Milliseconds => epoch_value / 1e3,
        EpochUnit::Microseconds => epoch_value / 1e6,
        EpochUnit::Nanoseconds => epoch_value / 1e9,
    }
}

impl TimeUnit {
    /// Returns the inferred unit that a ledger stores as `code`.
    pub fn decode(code: i64) -> Option<EpochUnit> {
        UNITS.get(usize::try_from(code).ok()?).copied()
    }

    pub fn encode(unit: EpochUnit) -> i64 {
        UNITS.iter().take_while(|coarser| **coarser != unit).count() as i64
    }

    /// Returns the unit of `epoch_value`. Fails if the column's unit was inferred and the value clearly has another.
    pub(super) fn resolve(self, epoch_value: f64, is_date: bool) -> Result<EpochUnit, String> {
        match self {
            Self::Configured(unit) => Ok(unit),
            Self::Unknown => {
                let mut votes = UnitVotes::default();
                votes.add_epoch_value(epoch_value);
                Ok(votes.choose_unit(is_date).unwrap_or(EpochUnit::Seconds))
            }
            Self::Inferred(unit) => {
                let mut coarser_units = UNITS[usize::from(!is_date)..].iter().take_while(|other| **other != unit);
                let is_coarser = coarser_units.any(|&unit| YEARS_2001_TO_2100.contains(&to_seconds(epoch_value, unit)));
                if !is_coarser && VALID_YEARS.contains(&to_seconds(epoch_value, unit)) {
                    return Ok(unit);
                }
                let hint = "state it with `epoch`";
                Err(format!("the column's other values are {unit}, and this seems to have another unit; {hint}"))
            }
        }
    }
}

/// For each unit, how many of a column's epoch values are plausible times.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct UnitVotes {
    total: u64,
    plausible: [u64; UNITS.len()],
}

impl UnitVotes {
    /// Adds a JSON value, or an array of them. Anything but an epoch value is ignored.
    pub fn add(&mut self, json: &str) {
        if json.starts_with('[') {
            let items = serde_json::from_str::<Vec<&RawValue>>(json).unwrap_or_default();
            items.iter().filter(|item| !item.get().starts_with("[[[[[[")).for_each(|item| self.add(item.get()));
        } else if let Ok(text) = unquote_value(json)
            && may_be_epoch_value(&text, json.starts_with('"'), false)
            && Decimal::parse(&text).is_some()
        {
            text.parse().into_iter().for_each(|epoch_value| self.add_epoch_value(epoch_value));
        }
    }

    fn add_epoch_value(&mut self, epoch_value: f64) {
        // Zero is the same time in every unit.
        if epoch_value != 0.0 {
            self.total += 1;
            for (votes, unit) in self.plausible.iter_mut().zip(UNITS) {
                *votes += u64::from(PLAUSIBLE_YEARS.iter().any(|years| years.contains(&to_seconds(epoch_value, unit))));
            }
        }
    }

    /// Returns the coarsest unit that is plausible for 90% of the values, if there are any. This tolerates outliers.
    pub fn choose_unit(&self, is_date: bool) -> Option<EpochUnit> {
        let candidates = UNITS.into_iter().zip(self.plausible).skip(usize::from(!is_date));
        let threshold = (self.total * 9).div_ceil(10).min(candidates.clone().map(|(_, votes)| votes).max()?);
        candidates.into_iter().find(|(_, votes)| self.total > 0 && *votes >= threshold).map(|(unit, _)| unit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inference_chooses_coarsest_plausible_unit() {
        let cases = [
            ("44582400000000", false, Some(EpochUnit::Microseconds)),
            ("[86400000, 1710072000123]", false, Some(EpochUnit::Milliseconds)),
            ("[1710072000, 253402214400, -62135596800, 0]", false, Some(EpochUnit::Seconds)),
            ("[19792, -1]", true, Some(EpochUnit::Days)),
            (r#"[0, "2024-01-01", "20240101", null]"#, false, None),
        ];
        for (json, is_date, expected) in cases {
            let mut votes = UnitVotes::default();
            votes.add(json);
            assert_eq!(votes.choose_unit(is_date), expected, "{json}");
        }
    }

    #[test]
    fn ledger_codes_are_stable() {
        assert_eq!(TimeUnit::encode(EpochUnit::Milliseconds), 2);
        assert_eq!(TimeUnit::decode(4), Some(EpochUnit::Nanoseconds));
    }
}
