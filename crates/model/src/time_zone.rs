//! The `target_time_zone` key: a named zone from the bundled IANA database.

use jiff::Timestamp;
use jiff::tz::{self, Offset};

use crate::{Error, Result, truncate_text};

#[derive(Clone)]
pub struct TimeZone(tz::TimeZone);

impl TimeZone {
    pub fn parse(name: &str) -> Result<Self> {
        tz::TimeZone::get(name).map(Self).map_err(|_| {
            let name = truncate_text(name, 60);
            Error::usage(format!("`target_time_zone`: \"{name}\" is unknown; write a name such as Europe/Moscow"))
        })
    }

    /// Converts `utc_seconds`, a Unix time, to seconds since 1970 in local time.
    pub fn to_local_seconds(&self, utc_seconds: i64) -> i64 {
        utc_seconds.saturating_add(self.0.to_offset(clamp_seconds(utc_seconds)).seconds().into())
    }

    /// The inverse of [`Self::to_local_seconds`]. A local time that occurs twice gives the earlier instant.
    pub fn to_utc_seconds(&self, local_seconds: i64) -> i64 {
        let local = clamp_seconds(local_seconds);
        let instant = self.0.to_ambiguous_timestamp(Offset::UTC.to_datetime(local)).earlier().unwrap_or(local);
        local_seconds.saturating_add(instant.as_second() - local.as_second())
    }
}

fn clamp_seconds(seconds: i64) -> Timestamp {
    Timestamp::from_second(seconds).unwrap_or(if seconds < 0 { Timestamp::MIN } else { Timestamp::MAX })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ambiguous_local_time_resolves_to_earlier_instant() {
        let berlin = TimeZone::parse("Europe/Berlin").unwrap();
        // 2024-10-27 00:30 UTC, and an hour later, are both 02:30 in Berlin.
        let earlier = 1_729_989_000;
        let later = 1_729_992_600;
        assert_eq!(berlin.to_local_seconds(earlier), earlier + 7200);
        assert_eq!(berlin.to_local_seconds(later), earlier + 7200);
        assert_eq!(berlin.to_utc_seconds(earlier + 7200), earlier);
    }
}
