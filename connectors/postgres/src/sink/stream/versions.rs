//! Orders a batch's messages into the versions that `mode: history` and `deletes: mark` keep.

use std::collections::{HashMap, HashSet};

use tailrace_connector_api::RowOperation;
use tailrace_model::Retention;

/// A message that the target has not applied.
pub struct Event<'a> {
    /// The index of its row in the batch.
    pub index: usize,
    pub operation: RowOperation,
    /// Equal for equal keys. A tombstone has only a `message_key`.
    pub key_rank: i64,
    pub message_key: Option<&'a str>,
    pub time: &'a str,
}

pub struct VersionIntervals<'a> {
    /// By row: when it became current and when it stopped being so, or `None` if it is not inserted.
    pub intervals: Vec<Option<(&'a str, Option<&'a str>)>>,
    /// The rows that may remove a row that the target already has. Each operation has at most one for a key.
    pub first_event_indexes: Vec<usize>,
}

/// `events` are in the order in which they apply.
pub fn chain_versions<'a>(
    events: impl Iterator<Item = Event<'a>>,
    row_count: usize,
    retention: Retention,
) -> VersionIntervals<'a> {
    let mut intervals = vec![None; row_count];
    let mut first_event_indexes = Vec::new();
    // By key rank: the latest inserted row, if there is one.
    let mut latest_rows = HashMap::<i64, Option<usize>>::new();
    let mut rows_by_message_key = HashMap::<_, Vec<usize>>::new();
    let mut seen_message_keys = HashSet::new();
    for Event { index, operation, key_rank, message_key, time } in events {
        let is_first_of_message_key = seen_message_keys.insert(message_key);
        let (is_first, ended_rows) = match operation {
            RowOperation::Tombstone => {
                (is_first_of_message_key, rows_by_message_key.remove(&message_key).unwrap_or_default())
            }
            RowOperation::Delete => {
                (!latest_rows.contains_key(&key_rank), Vec::from_iter(*latest_rows.entry(key_rank).or_default()))
            }
            RowOperation::Insert => {
                let previous = latest_rows.insert(key_rank, Some(index)).flatten();
                rows_by_message_key.entry(message_key).or_default().push(index);
                intervals[index] = Some((time, None));
                (previous.is_none(), Vec::from_iter(previous))
            }
        };
        first_event_indexes.extend(is_first.then_some(index));
        for row in ended_rows {
            match &mut intervals[row] {
                interval if retention == Retention::Mark && operation == RowOperation::Insert => *interval = None,
                Some((_, end_time)) => _ = end_time.get_or_insert(time),
                None => {}
            }
        }
    }
    VersionIntervals { intervals, first_event_indexes }
}
