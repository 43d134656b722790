//! Spark's legacy calendar, which is Julian before 1582-10-15. Parquet's own is proleptic Gregorian.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{ArrowTimestampType, Date32Type, TimestampMicrosecondType, TimestampMillisecondType};
use arrow_array::{ArrayRef, make_array};
use arrow_schema::{DataType as Arrow, TimeUnit};
use chrono::NaiveDate;
use parquet::file::metadata::FileMetaData;

/// In days since 1970.
const GREGORIAN_START_DAY: i64 = -141_427;
const YEAR_1900_START_DAY: i64 = -25_567;
const JULIAN_DAY_OF_1970: i64 = 2_440_588;

#[derive(Clone, Copy)]
pub struct SparkCalendar {
    has_legacy_dates: bool,
    has_legacy_int96: bool,
    is_written_in_utc: bool,
}

/// Converts `days` since 1970 to the Gregorian day that has the same year, month and day as its Julian date.
fn rebase_days(days: i64) -> i64 {
    if days >= GREGORIAN_START_DAY {
        return days;
    }
    // Counted from March of 4801 BC, so that leap days end a year.
    let day_count = days + JULIAN_DAY_OF_1970 + 32_082;
    let years = (4 * day_count + 3).div_euclid(1461);
    let day_of_year = day_count - (1461 * years).div_euclid(4);
    let months = (5 * day_of_year + 2) / 153;
    let year = years - 4800 + months / 10;
    let month = months + 3 - 12 * (months / 10);
    let first_day = NaiveDate::from_ymd_opt(year as i32, month as u32, 1);
    first_day.map_or(days, |first| i64::from(first.to_epoch_days()) + day_of_year - (153 * months + 2) / 5)
}

impl SparkCalendar {
    pub fn from_metadata(metadata: &FileMetaData) -> Self {
        let get_value = |key: &str| {
            let entries = metadata.key_value_metadata()?;
            let entry = entries.iter().find(|entry| entry.key.strip_prefix("org.apache.spark.") == Some(key))?;
            Some(entry.value.as_deref().unwrap_or_default())
        };
        let version = get_value("version").map(|text| text.split('.').map_while(|part| part.parse::<u32>().ok()));
        let is_before = |release: [u32; 2]| version.clone().is_some_and(|version| version.lt(release));
        Self {
            has_legacy_dates: is_before([3, 0]) || get_value("legacyDateTime").is_some(),
            has_legacy_int96: is_before([3, 1]) || get_value("legacyINT96").is_some(),
            is_written_in_utc: matches!(get_value("timeZone"), Some("UTC" | "Etc/UTC" | "GMT" | "Z")),
        }
    }

    pub fn is_legacy(self) -> bool {
        self.has_legacy_dates || self.has_legacy_int96
    }

    /// Converts `array` to the Gregorian calendar. Returns `None` if a timestamp is before 1900 and was not written in
    /// UTC, because converting it needs the time zone rules of the writer's JVM.
    pub fn rebase_array(self, array: &ArrayRef, is_int96: bool) -> Option<ArrayRef> {
        // Spark does not rebase a 64-bit timestamp that has no zone.
        let is_legacy = |has_zone| if is_int96 { self.has_legacy_int96 } else { self.has_legacy_dates && has_zone };
        match array.data_type() {
            Arrow::Date32 if self.has_legacy_dates => Some(Arc::new(
                array.as_primitive::<Date32Type>().unary::<_, Date32Type>(|days| rebase_days(days.into()) as i32),
            )),
            Arrow::Timestamp(TimeUnit::Millisecond, zone) if is_legacy(zone.is_some()) => {
                self.rebase_timestamps::<TimestampMillisecondType>(array, 86_400_000)
            }
            Arrow::Timestamp(TimeUnit::Microsecond, zone) if is_legacy(zone.is_some()) => {
                self.rebase_timestamps::<TimestampMicrosecondType>(array, 86_400_000_000)
            }
            data_type if self.is_legacy() && data_type.is_nested() => {
                let data = array.to_data();
                let children = data.child_data().iter().cloned().map(make_array);
                let children = children.map(|child| Some(self.rebase_array(&child, is_int96)?.to_data()));
                let children = children.collect::<Option<_>>()?;
                Some(make_array(data.into_builder().child_data(children).build().expect("only values have changed")))
            }
            _ => Some(array.clone()),
        }
    }

    fn rebase_timestamps<T: ArrowTimestampType>(self, array: &ArrayRef, ticks_per_day: i64) -> Option<ArrayRef> {
        let rebased = array.as_primitive::<T>().try_unary::<_, T, _>(|ticks| match ticks.div_euclid(ticks_per_day) {
            ..YEAR_1900_START_DAY if !self.is_written_in_utc => Err(()),
            days => Ok(ticks.saturating_add((rebase_days(days) - days) * ticks_per_day)),
        });
        Some(Arc::new(rebased.ok()?.with_data_type(array.data_type().clone())))
    }
}
