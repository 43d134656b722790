//! Heuristics that detect totals rows, unit rows and backslash escapes in a delimited file.

use tailrace_model::{Error, Result, truncate_text};

use super::record::CsvSyntax;
use super::sample::{SampleRow, sample_rows};
use super::values::{ParsedNumber, ValueFormat};
use crate::file::text::TextReader;

const ENGLISH_TOTALS_LABELS: [&str; 5] = ["total", "totals", "grand total", "subtotal", "sum"];
const OTHER_TOTALS_LABELS: [&str; 7] = ["итого", "итог", "общий итог", "всего", "gesamt", "summe", "合计"];
const NULL_PLACEHOLDERS: [&str; 9] = ["n/a", "na", "nan", "null", "none", "nil", "-", "?", "\\n"];
const MAX_UNIT_CHARS: usize = 12;

pub fn build_totals_error(cells: &[String]) -> Error {
    let row = truncate_text(&cells.join(", "), 80);
    Error::permanent(format!("its last row ({row}) looks like totals; set `skip_footer` to 1, or to 0 to load it"))
}

pub fn build_escape_error(evidence: &str) -> Error {
    Error::permanent(format!(
        "it has {evidence}; set `escape: '\\'` to decode its backslashes, or `escape: \"\"` to load them as they are"
    ))
}

/// Whether the non-empty `cells` are a totals label followed only by numbers.
pub fn is_labelled_totals(cells: &[String], value_format: &ValueFormat) -> bool {
    let mut non_empty = cells.iter().filter(|cell| !cell.is_empty());
    let label = non_empty.next().map(|cell| cell.trim_end_matches(':').to_lowercase()).unwrap_or_default();
    let is_label = ENGLISH_TOTALS_LABELS.contains(&label.as_str()) || OTHER_TOTALS_LABELS.contains(&label.as_str());
    cells.len() > 1 && is_label && non_empty.all(|cell| value_format.parse_number(cell).is_some())
}

/// Fails if only the last row has an empty first cell, and it has a column's sum. `rows` must be all data rows.
pub fn check_no_unlabelled_totals(rows: &[SampleRow], value_format: &ValueFormat) -> Result<()> {
    let [data_rows @ .., last_row] = rows else { return Ok(()) };
    let read_number = |row: &SampleRow, index: usize| match value_format.parse_number(row.cells.get(index)?)? {
        ParsedNumber::Certain(number) => number.parse::<f64>().ok(),
        _ => None,
    };
    let is_sum = |index| {
        let sum: f64 = data_rows.iter().filter_map(|row| read_number(row, index)).sum();
        read_number(last_row, index).is_some_and(|total| total != 0.0 && (total - sum).abs() <= total.abs() * 1e-9)
    };
    let lacks_first_cell =
        data_rows.len() >= 2 && last_row.cells[0].is_empty() && data_rows.iter().all(|row| !row.cells[0].is_empty());
    let is_empty_or_number = |cell: &String| cell.is_empty() || value_format.parse_number(cell).is_some();
    if lacks_first_cell && last_row.cells.iter().all(is_empty_or_number) && (0..last_row.cells.len()).any(is_sum) {
        return Err(build_totals_error(&last_row.cells));
    }
    Ok(())
}

/// Fails if the first of `rows` contains only short words above numeric columns.
pub fn check_no_units_row(rows: &[SampleRow], value_format: &ValueFormat, null_text: Option<&str>) -> Result<()> {
    let [first_row, data_rows @ ..] = rows else { return Ok(()) };
    let is_numeric = |index: usize| {
        let mut cells = data_rows.iter().filter_map(|row| row.cells.get(index)).filter(|cell| !cell.is_empty());
        cells.clone().next().is_some() && cells.all(|cell| value_format.parse_number(cell).is_some())
    };
    let is_unit = |(index, cell): (usize, &String)| {
        cell.chars().count() <= MAX_UNIT_CHARS
            && !cell.starts_with(|c: char| c.is_ascii_digit())
            && value_format.parse_number(cell).is_none()
            && !NULL_PLACEHOLDERS.contains(&cell.to_lowercase().as_str())
            && Some(cell.as_str()) != null_text
            && is_numeric(index)
    };
    let mut non_empty = first_row.cells.iter().enumerate().filter(|(_, cell)| !cell.is_empty());
    if data_rows.len() >= 2 && first_row.cells.len() > 1 && non_empty.all(is_unit) {
        return Err(Error::permanent(format!(
            "the row under its header ({}) looks like units; skip both with `header: false`, `skip_rows: 2` and \
             `columns`, or load it with `skip_rows: 0`",
            first_row.format_excerpt()
        )));
    }
    Ok(())
}

/// Fails if the sample appears to use backslash escapes. `rows` were sampled with `syntax`, which has no escape.
pub fn check_no_escapes(reader: &TextReader, syntax: CsvSyntax<'_>, rows: &[SampleRow]) -> Result<()> {
    let sample_bytes = &reader.unread_bytes()[..rows.last().map_or(0, |row| row.end.0)];
    if memchr::memchr(b'\\', sample_bytes).is_none() {
        return Ok(());
    }
    let count_malformed = |rows: &[SampleRow]| rows.iter().filter(|row| row.is_malformed).count();
    if count_malformed(&sample_rows(reader, CsvSyntax { escape: Some(b'\\'), ..syntax })) < count_malformed(rows) {
        return Err(build_escape_error("quotes that are escaped with a backslash"));
    }
    let mut rest = sample_bytes;
    let mut has_escape = false;
    while let Some(backslash) = memchr::memchr(b'\\', rest) {
        match rest.get(backslash + 1) {
            Some(b'\\' | b't' | b'n' | b'r') => has_escape = true,
            Some(b'N') => {}
            _ => return Ok(()),
        }
        rest = &rest[backslash + 2..];
    }
    if has_escape && syntax.delimiter == b"\t" {
        return Err(build_escape_error("escapes such as \\t and \\\\"));
    }
    Ok(())
}
