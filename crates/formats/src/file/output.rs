//! Buffers, filters and sends the rows and rejects that a format reader produces.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, RecordBatch, StringViewArray};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use tailrace_codec::text::{TextBatchBuilder, build_schema, get_columns};
use tailrace_codec::value::ValueNormalizer;
use tailrace_connector_api::{BatchSender, Reject, RowBatch, filter_rows};
use tailrace_model::{Code, Error, Result, StringList};

use super::text::build_not_utf8_error;
use super::{FileRange, FileReadPlan, ReadContext, RowFilter};

const FLUSH_REJECT_COUNT: usize = 1000;
const FLUSH_REJECT_BYTES: usize = 1 << 20;

pub struct ReaderOutput {
    sender: BatchSender,
    pub filter: RowFilter,
    pub builder: TextBatchBuilder,
    pub blank_row_count: u64,
    rejects: Vec<Reject>,
    reject_bytes: usize,
    output_indexes: Vec<usize>,
    constants: Vec<(usize, String)>,
    key_tracker: Option<KeyOverlapTracker>,
}

/// Why a row of text cannot be read.
pub struct RowError {
    pub column: Option<String>,
    pub reason: String,
    /// Whether a plan inferred from a full scan might accept the row.
    pub is_sample_mismatch: bool,
}

impl From<String> for RowError {
    fn from(reason: String) -> Self {
        Self { column: None, reason, is_sample_mismatch: false }
    }
}

impl ReaderOutput {
    pub fn new(sender: BatchSender, read_plan: &FileReadPlan, filter: RowFilter) -> Self {
        Self {
            sender,
            filter,
            builder: TextBatchBuilder::new(build_schema(&read_plan.list_columns())),
            blank_row_count: 0,
            rejects: Vec::new(),
            reject_bytes: 0,
            output_indexes: Vec::from_iter(0..read_plan.output_column_count),
            constants: Vec::new(),
            key_tracker: KeyOverlapTracker::new(read_plan),
        }
    }

    pub fn start_range(&mut self, file_range: &FileRange) {
        self.constants.clone_from(&file_range.constants);
        self.key_tracker.iter_mut().for_each(|tracker| tracker.paths.push(file_range.file.path.clone()));
    }

    pub async fn send_batch(&mut self, mut batch: RecordBatch) -> Result<()> {
        if !self.constants.is_empty() {
            let mut columns = batch.columns().to_vec();
            for (index, constant) in &self.constants {
                let values = batch.column(*index).as_string_view().iter().map(|value| value.unwrap_or(constant));
                columns[*index] = Arc::new(StringViewArray::from_iter_values(values));
            }
            batch = RecordBatch::try_new(batch.schema(), columns).expect("only values have changed");
        }
        let filtered = self.filter.apply(&batch);
        // Otherwise the unfiltered rows would stay in memory while `send` waits.
        drop(batch);
        let RowBatch { mut batch, rejects, .. } = filtered;
        if let Some(tracker) = &mut self.key_tracker {
            batch = tracker.filter_batch(&batch)?;
        }
        let batch = batch.project(&self.output_indexes).expect("the output columns come first");
        self.rejects.extend(rejects);
        self.reject_bytes = 0;
        self.sender.send(RowBatch::new(batch, std::mem::take(&mut self.rejects))).await;
        Ok(())
    }

    pub fn is_full(&self) -> bool {
        self.builder.is_full() || self.rejects.len() >= FLUSH_REJECT_COUNT || self.reject_bytes >= FLUSH_REJECT_BYTES
    }

    pub async fn flush(&mut self) -> Result<()> {
        let batch = self.builder.finish().map_err(|error| match error.code {
            Some(Code::InvalidEncoding) => build_not_utf8_error(),
            _ => error,
        })?;
        if batch.num_rows() > 0 || !self.rejects.is_empty() {
            self.send_batch(batch).await?;
        }
        Ok(())
    }

    /// Discards the row being built and records it as a reject. `location` is its line number or byte offset.
    pub fn reject_row(&mut self, context: ReadContext, location: String, row: &[u8], error: RowError) -> Result<()> {
        let ReadContext { read_plan, file, .. } = context;
        let RowError { column, reason, is_sample_mismatch } = error;
        let row = simdutf8::basic::from_utf8(row).map_err(|_| build_not_utf8_error())?.trim_end_matches(['\r', '\n']);
        if is_sample_mismatch && !read_plan.is_full_scan {
            return Err(read_plan.build_sample_mismatch_error(format!("{location}: {reason}")));
        }
        self.builder.discard_row();
        let row = serde_json::json!({"file": file.path, "at": location, "text": row.replace('\0', "\\0")}).to_string();
        self.reject_bytes += row.len();
        let label = format!("{location} in {}", file.path);
        self.rejects.push(Reject { row, label, column, reason, position: None });
        Ok(())
    }
}

/// How to handle key values that occur in more than one file of a run.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum KeyOverlapPolicy {
    Fail,
    FirstFileWins,
}

struct KeyOverlapTracker {
    policy: KeyOverlapPolicy,
    key_names: Vec<String>,
    /// The key columns, each with its index in `read_columns`.
    key_columns: Vec<(usize, ValueNormalizer)>,
    paths: Vec<String>,
    /// Two hashes make a collision negligible, in less memory than the keys.
    hashers: [RandomState; 2],
    /// Maps the hashes of a key value to the index of the first file that contains it.
    first_file_indexes: HashMap<[u64; 2], u32>,
}

impl KeyOverlapTracker {
    fn new(read_plan: &FileReadPlan) -> Option<Self> {
        let policy = read_plan.key_overlap?;
        let key_names = StringList::as_slice_or_empty(&read_plan.config.key).to_vec();
        let columns = read_plan.read_columns.iter().map(|read_column| &read_column.column).enumerate();
        let key_columns = columns.filter(|(_, column)| key_names.contains(&column.name));
        let key_columns = key_columns.map(|(index, column)| (index, ValueNormalizer::new(&column.data_type))).collect();
        let (paths, hashers, first_file_indexes) = Default::default();
        Some(Self { policy, key_names, key_columns, paths, hashers, first_file_indexes })
    }

    /// Returns the rows of `batch` whose key occurs in no earlier file. Under `Fail`, any other row is an error.
    fn filter_batch(&mut self, batch: &RecordBatch) -> Result<RecordBatch> {
        let columns = get_columns(batch);
        let file_index = self.paths.len() as u32 - 1;
        let mut keep_mask = Vec::with_capacity(batch.num_rows());
        let mut values = Vec::new();
        for row in 0..batch.num_rows() {
            values.clear();
            values.extend(self.key_columns.iter().map(|(index, normalizer)| {
                columns[*index].is_valid(row).then(|| normalizer.normalize(columns[*index].value(row)))
            }));
            let hashes = self.hashers.each_ref().map(|hasher| hasher.hash_one(&values));
            let first_file_index = *self.first_file_indexes.entry(hashes).or_insert(file_index);
            if first_file_index != file_index && self.policy == KeyOverlapPolicy::Fail {
                return Err(Error::permanent(format!(
                    "it has {}, and so has {}; they may be parts of one delivery or versions of it, so set `multiple_files` to parts or newest",
                    Reject::new(batch, row, &self.key_names, None, String::new()).label,
                    self.paths[first_file_index as usize]
                )));
            }
            keep_mask.push(first_file_index == file_index);
        }
        Ok(filter_rows(batch, |row| keep_mask[row]))
    }
}
