//! Unnamed temporary files, for the part of a transaction that does not fit in memory.

use std::fs::File;
use std::os::unix::fs::FileExt;

use arrow_array::RecordBatch;
use tailrace_codec::text::{self, TextBatchBuilder};
use tailrace_model::{Column, Error, Result};

const MAX_SPOOLED_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct SpillFile {
    /// Created by the first write.
    file: Option<File>,
    length: u64,
}

#[derive(Clone, Copy)]
pub struct SpillRange {
    offset: u64,
    length: usize,
}

impl SpillFile {
    pub fn append(&mut self, bytes: &[u8]) -> Result<SpillRange> {
        let file = self.file.take().map_or_else(tempfile::tempfile, Ok).map_err(convert_error)?;
        self.file.insert(file).write_all_at(bytes, self.length).map_err(convert_error)?;
        let range = SpillRange { offset: self.length, length: bytes.len() };
        self.length += bytes.len() as u64;
        Ok(range)
    }

    pub fn read(&self, range: SpillRange) -> Result<Vec<u8>> {
        let mut bytes = vec![0; range.length];
        let file = self.file.as_ref().expect("a range comes from a write");
        file.read_exact_at(&mut bytes, range.offset).map(|()| bytes).map_err(convert_error)
    }
}

/// A chunk's rows. With the values that the log omits, they can be far larger than the chunk.
pub struct RowSpool {
    pub builder: TextBatchBuilder,
    batches: Vec<RecordBatch>,
    byte_count: usize,
    file: SpillFile,
    spilled: Vec<SpillRange>,
}

impl RowSpool {
    pub fn new(columns: &[Column]) -> Self {
        let builder = TextBatchBuilder::new(text::build_schema(columns));
        Self { builder, batches: Vec::new(), byte_count: 0, file: SpillFile::default(), spilled: Vec::new() }
    }

    pub fn end_row(&mut self) -> Result<()> {
        self.builder.end_row();
        if !self.builder.is_full() {
            return Ok(());
        }
        let batch = self.builder.finish()?;
        let value_lengths = text::get_columns(&batch).into_iter().flat_map(|column| column.lengths());
        self.byte_count += value_lengths.map(|length| length as usize + size_of::<u128>()).sum::<usize>();
        match self.byte_count > MAX_SPOOLED_BYTES {
            true => self.spilled.push(self.file.append(&text::encode(&batch))?),
            false => self.batches.push(batch),
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<impl Iterator<Item = Result<RecordBatch>> + use<>> {
        let last_batch = self.builder.finish()?;
        let schema = last_batch.schema();
        let spilled = self.spilled.into_iter().map(move |range| text::decode_batch(&schema, self.file.read(range)?));
        let batches = self.batches.into_iter().chain([last_batch]).filter(|batch| batch.num_rows() > 0);
        Ok(batches.map(Ok).chain(spilled))
    }
}

fn convert_error(error: std::io::Error) -> Error {
    let directory = std::env::temp_dir();
    let hint = "set TMPDIR to a writable directory with room for it";
    Error::permanent(format!("cannot spill a large transaction to {}: {error}; {hint}", directory.display()))
}
