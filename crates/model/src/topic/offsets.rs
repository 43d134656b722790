//! The start offsets that `--offsets` and `state set` request for a table.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::Partition;
use crate::{Error, truncate_text};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OffsetSpec {
    Earliest,
    Latest,
    /// Milliseconds since 1970.
    Time(i64),
    Group(String),
    #[serde(rename = "each")]
    PerPartition(BTreeMap<Partition, StartOffset>),
    Archive(ArchiveTable),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StartOffset {
    Oldest,
    At(i64),
}

/// A table in the target that stores complete messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ArchiveTable {
    Raw,
    Rejects,
}

impl FromStr for OffsetSpec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parsed = match text.trim() {
            "earliest" => Some(Self::Earliest),
            "latest" => Some(Self::Latest),
            "raw" => Some(Self::Archive(ArchiveTable::Raw)),
            "rejects" => Some(Self::Archive(ArchiveTable::Rejects)),
            text => match text.strip_prefix("group:") {
                Some(group) => (!group.is_empty()).then(|| Self::Group(group.to_owned())),
                None if text.contains('=') => parse_partition_offsets(text).map(Self::PerPartition),
                None => parse_unix_milliseconds(text).map(Self::Time),
            },
        };
        parsed.ok_or_else(|| {
            Error::usage(format!(
                "\"{}\" is not a valid offset specification; write earliest, latest, a time such as 2027-01-01T00:00:00Z, \
                 each partition once as in 0=1200,1=earliest, group:NAME, raw or rejects",
                truncate_text(text, 60)
            ))
        })
    }
}

fn parse_partition_offsets(text: &str) -> Option<BTreeMap<Partition, StartOffset>> {
    let mut starts = BTreeMap::new();
    for pair in text.split(',') {
        let (partition, offset) = pair.split_once('=')?;
        let start = match offset.trim() {
            "earliest" => StartOffset::Oldest,
            offset => StartOffset::At(offset.parse().ok().filter(|offset| *offset >= 0)?),
        };
        starts.insert(partition.trim().parse().ok()?, start).is_none().then_some(())?;
    }
    Some(starts)
}

/// A date, or a time without a zone, is interpreted as UTC.
fn parse_unix_milliseconds(text: &str) -> Option<i64> {
    let mut candidates = [text.to_owned(), format!("{text}Z"), format!("{text}T00:00:00Z")].into_iter();
    let time = candidates.find_map(|text| chrono::DateTime::parse_from_rfc3339(&text).ok())?;
    // Kafka treats negative timestamps as sentinel values.
    Some(time.timestamp_millis().max(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_offset_formats_are_parsed() {
        let parse = |text: &str| text.parse::<OffsetSpec>().ok();
        for text in ["1970-01-02", "1970-01-02 00:00:00", "1970-01-02T03:00:00+03:00"] {
            assert_eq!(parse(text), Some(OffsetSpec::Time(86_400_000)), "{text}");
        }
        assert_eq!(
            parse("0=5, 2=earliest"),
            Some(OffsetSpec::PerPartition([(0, StartOffset::At(5)), (2, StartOffset::Oldest)].into()))
        );
        for text in ["", "5", "0=-1", "0=1,0=2", "group:", "oldest"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
