//! Rows that cannot be loaded, and enforcement of `max_rejects`.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Display;

use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;
use serde_json::Value;
use tailrace_model::{CHANGED_COLUMN, Error, Plan, RejectLimit, Result, map_join, truncate_text};

use crate::RowBatch;

#[derive(Clone, Debug, PartialEq)]
pub struct Reject {
    /// The whole row, as a JSON object of strings.
    pub row: String,
    /// The row's key, or else its first values.
    pub label: String,
    pub column: Option<String>,
    pub reason: String,
    /// A message's partition and offset.
    pub position: Option<(usize, i64)>,
}

impl Reject {
    pub fn new(batch: &RecordBatch, row: usize, key: &[String], column: Option<String>, reason: String) -> Self {
        let names = batch.schema_ref().fields().iter().map(|field| field.name().as_str());
        let texts = batch.columns().iter().map(|array| array.is_valid(row).then(|| array.as_string_view().value(row)));
        let values: Vec<_> = names.zip(texts).filter(|(name, _)| *name != CHANGED_COLUMN).collect();
        let label_values = values.iter().filter(|(name, _)| key.is_empty() || key.iter().any(|key| key == name));
        let label = map_join(label_values.take(key.len().max(3)), ", ", |(name, text)| {
            format!("{name}={}", format_value_preview(text.unwrap_or("NULL")))
        });
        // A NUL in JSON cannot be read back from PostgreSQL.
        let values = values.into_iter().map(|(name, text)| (name, text.map(|text| text.replace('\0', "\\0"))));
        Self { row: Value::from_iter(values).to_string(), label, column, reason, position: None }
    }

    pub fn describe(&self) -> String {
        let column = self.column.as_ref().map_or_else(String::new, |column| format!("column \"{column}\" of "));
        format!("{column}the row with {}: {}", self.label, self.reason)
    }
}

/// Truncates `value` and escapes NUL characters, for use in a message.
pub fn format_value_preview(value: &str) -> String {
    truncate_text(value, 60).replace('\0', "\\0")
}

/// The rows of one batch that have a value which does not fit its column.
pub struct RejectCollector<'a> {
    batch: &'a RecordBatch,
    key: &'a [String],
    by_row: BTreeMap<usize, Reject>,
}

impl<'a> RejectCollector<'a> {
    pub fn new(batch: &'a RecordBatch, key: &'a [String]) -> Self {
        Self { batch, key, by_row: BTreeMap::new() }
    }

    /// Rejects `row` for its value in the column at `index`. The reject describes the row's first invalid value.
    pub fn add(&mut self, row: usize, index: usize, column: &str, data_type: &dyn Display, reason: &str) -> &Reject {
        self.by_row.entry(row).or_insert_with(|| {
            let values = self.batch.column(index);
            let value = values.is_valid(row).then(|| values.as_string_view().value(row));
            let value = value.map(|value| format!("\"{}\"", format_value_preview(value)));
            let reason = format!("{} does not fit {data_type}: {reason}", value.as_deref().unwrap_or("NULL"));
            Reject::new(self.batch, row, self.key, Some(column.to_owned()), reason)
        })
    }

    pub fn is_empty(&self) -> bool {
        self.by_row.is_empty()
    }

    pub fn into_rejects(self) -> Vec<Reject> {
        self.by_row.into_values().collect()
    }

    /// Removes the rejected rows from `batch`, and appends them to `rejects`.
    pub fn remove_rejected_rows(self, batch: &RecordBatch, mut rejects: Vec<Reject>) -> RowBatch {
        let batch =
            if self.is_empty() { batch.clone() } else { filter_rows(batch, |row| !self.by_row.contains_key(&row)) };
        rejects.extend(self.by_row.into_values());
        RowBatch::new(batch, rejects)
    }
}

pub fn filter_rows(batch: &RecordBatch, is_kept: impl FnMut(usize) -> bool) -> RecordBatch {
    let mask = arrow_array::BooleanArray::from(Vec::from_iter((0..batch.num_rows()).map(is_kept)));
    arrow_select::filter::filter_record_batch(batch, &mask).expect("the mask has one value for each row")
}

/// Counts rejects, and buffers them until the sink can store them.
pub struct RejectBuffer {
    limit: RejectLimit,
    /// Whether the table may have a `max_rejects`.
    may_reject: bool,
    buffered: Vec<Reject>,
    buffered_bytes: usize,
    /// The rows that earlier loads have rejected, which are neither counted nor stored again.
    pub previously_rejected_rows: HashSet<String>,
    pub count: u64,
    /// Describes the first one.
    pub example: Option<String>,
}

impl RejectBuffer {
    pub fn new(plan: &Plan) -> Self {
        let table = &plan.load.table;
        Self {
            // The limit of a stream covers the whole run; see `ChangeSource::check_rejects`.
            limit: table.get_subscription().map_or(table.get_max_rejects(), |_| RejectLimit::Rows(u64::MAX)),
            may_reject: !table.is_captured(),
            buffered: Vec::new(),
            buffered_bytes: 0,
            previously_rejected_rows: HashSet::new(),
            count: 0,
            example: None,
        }
    }

    /// Fails as soon as the count is certain to exceed `max_rejects`.
    pub fn add(&mut self, reject: Reject) -> Result<()> {
        if self.previously_rejected_rows.contains(&reject.row) {
            return Ok(());
        }
        self.count += 1;
        self.example.get_or_insert_with(|| reject.describe());
        if self.limit.is_zero() {
            let hint = match self.may_reject {
                true => {
                    "Fix the value, change the column's type, or set `max_rejects` to send such rows to the rejects table"
                }
                false => "Change the column's type, or fix the value and run the job once with --backfill",
            };
            return Err(Error::permanent(format!("cannot load {}. {hint}", reject.describe())));
        }
        if !self.limit.permits(self.count, u64::MAX) {
            return Err(reject_limit_error(self.limit, self.count, &reject.describe()));
        }
        self.buffered_bytes += reject.row.len() + reject.label.len() + reject.reason.len();
        self.buffered.push(reject);
        Ok(())
    }

    pub fn buffered_bytes(&self) -> usize {
        self.buffered_bytes
    }

    pub fn take(&mut self) -> Vec<Reject> {
        self.buffered_bytes = 0;
        std::mem::take(&mut self.buffered)
    }
}

pub fn reject_limit_error(limit: RejectLimit, count: u64, example: &str) -> Error {
    Error::permanent(format!(
        "{count} rows were rejected, more than `max_rejects: {limit}` allows. One of them: {example}. Fix the values, or raise `max_rejects`"
    ))
}
