//! The interface that `verify` uses on the source and the target. Equal rows have equal checksums on every engine.

use async_trait::async_trait;
use tailrace_model::{Column, Result, TableSpec};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ComparisonSide {
    Source,
    Target,
}

/// The rows of one side of a table, and how to compare them.
#[derive(Clone, Copy)]
pub struct ChecksumInput<'a> {
    pub table: &'a TableSpec,
    pub side: ComparisonSide,
    /// The columns to compare, each with the type whose canonical text both sides hash.
    pub columns: &'a [Column],
    /// The columns that identify a row. Key ranges apply to the first one.
    pub key: &'a [Column],
    pub key_range: &'a KeyRange,
    /// Whether both sides may use their native hash function, instead of the MD5 of UTF-8 that every engine supports.
    pub uses_native_hash: bool,
}

/// From `from`, inclusive, to `to`, exclusive; `None` is unbounded. The first range also includes NULLs.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize)]
pub struct KeyRange {
    pub from: Option<String>,
    pub to: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RangeChecksum {
    pub row_count: u64,
    pub checksum: String,
}

pub struct HashedRow {
    pub key: String,
    /// One for each compared column.
    pub hashes: Vec<u32>,
}

#[async_trait]
pub trait ChecksumReader: Send {
    /// Takes the snapshot that later calls read, and returns the side's columns and its key, if it has one.
    async fn begin_snapshot(&mut self, table: &TableSpec, side: ComparisonSide) -> Result<(Vec<Column>, Vec<String>)>;

    /// Returns the engine's native hash of a fixed string. Sides that return the same value can use that hash function.
    async fn compute_sample_hash(&mut self) -> Result<String>;

    /// Returns ascending keys that split the input's range into about `range_count` ranges of similar size.
    async fn find_range_bounds(&mut self, input: ChecksumInput<'_>, range_count: usize) -> Result<Vec<String>>;

    /// Returns one checksum for each of the ranges into which `bounds` split the input's range.
    async fn compute_checksums(&mut self, input: ChecksumInput<'_>, bounds: &[String]) -> Result<Vec<RangeChecksum>>;

    /// Returns at most `limit` rows of the input's range.
    async fn list_hashed_rows(&mut self, input: ChecksumInput<'_>, limit: usize) -> Result<Vec<HashedRow>>;

    /// A condition on the side's table that selects `ranges`, if the key is one of its own columns.
    fn build_condition(&self, input: ChecksumInput<'_>, ranges: &[KeyRange]) -> Option<String>;

    async fn end_snapshot(&mut self) -> Result<()>;
}
