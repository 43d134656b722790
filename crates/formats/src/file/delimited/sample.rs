//! The first rows of a file, from which its layout is detected.

use std::collections::HashMap;

use tailrace_model::{Error, truncate_text};

use super::record::{CsvRecord, CsvSyntax};
use crate::file::text::TextReader;

pub const SAMPLE_ROW_COUNT: usize = 500;

/// A row of the sample that is not blank.
pub struct SampleRow {
    pub cells: Vec<String>,
    /// The end of the row, as (byte count, line count) from the start of the sample.
    pub end: (usize, u64),
    pub is_malformed: bool,
    pub has_too_many_fields: bool,
    pub is_single_line: bool,
    /// For each unquoted value but the first, whether it starts with a space.
    pub has_leading_space: Vec<bool>,
}

impl SampleRow {
    /// Number of cells up to and including the last non-empty one.
    pub fn width(&self) -> usize {
        self.cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)
    }

    pub fn format_excerpt(&self) -> String {
        truncate_text(&self.cells[..self.width()].join(", "), 80)
    }
}

pub fn build_too_many_fields_error() -> Error {
    Error::permanent("a row has more than the limit of 16,384 values; check `delimiter`")
}

pub fn sample_rows(reader: &TextReader, syntax: CsvSyntax<'_>) -> Vec<SampleRow> {
    let mut rows = Vec::new();
    let mut record = CsvRecord::default();
    let mut end = (0, 0);
    while let unread @ [_, ..] = &reader.unread_bytes()[end.0..]
        && rows.len() < SAMPLE_ROW_COUNT
        && syntax.parse_record(unread, reader.is_eof, &mut record)
    {
        end = (end.0 + record.length, end.1 + record.embedded_line_breaks + 1);
        let cells = syntax.decode_cells(unread, &record);
        let is_single_line = record.embedded_line_breaks == 0 && unread[record.length - 1] != b'\r';
        let unquoted_fields = record.fields[1..].iter().filter(|field| !field.is_quoted);
        let values = unquoted_fields.map(|field| syntax.decode_field(unread, field));
        let has_leading_space = values.filter_map(|value| value.first().map(|byte| *byte == b' ')).collect();
        let CsvRecord { is_malformed, has_too_many_fields, .. } = record;
        let row = SampleRow { cells, end, is_malformed, has_too_many_fields, is_single_line, has_leading_space };
        rows.extend((row.width() > 0 || has_too_many_fields).then_some(row));
    }
    rows
}

/// Returns the most common cell count in `rows`, and the number of rows that have it.
pub fn find_most_common_width(rows: &[SampleRow]) -> (usize, usize) {
    let mut counts = HashMap::new();
    rows.iter().filter(|row| !row.is_malformed).for_each(|row| *counts.entry(row.cells.len()).or_insert(0) += 1);
    counts.into_iter().max_by_key(|(width, count)| (*count, *width)).unwrap_or_default()
}
