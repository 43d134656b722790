//! Detects a file's delimiter, title, header and decimal separator from its first rows and the table configuration.

use std::collections::HashSet;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};
use tailrace_model::{Error, FileName, Result, TableConfig};

use super::dates::{DateOrder, find_date_order};
use super::heuristics::{check_no_escapes, check_no_units_row, check_no_unlabelled_totals};
use super::record::{CsvRecord, CsvSyntax};
use super::sample::{SAMPLE_ROW_COUNT, SampleRow, build_too_many_fields_error, find_most_common_width, sample_rows};
use super::values::{ValueFormat, detect_decimal_separator};
use crate::file::text::TextReader;
use crate::file::{FileInfo, FileReadPlan, find_column, rename_column};

const DELIMITERS: [&[u8]; 4] = [b",", b";", b"\t", b"|"];
/// Provides a `'static` slice for the delimiter in a `sep=` line, so that it outlives the read buffer.
static ASCII_BYTES: LazyLock<[u8; 128]> = LazyLock::new(|| std::array::from_fn(|index| index as u8));
const MAX_DELIMITER_BYTES: usize = 8;
const MAX_HEADER_BYTES: usize = 1 << 20;
/// Number of leading rows searched for the header.
const HEADER_SEARCH_ROWS: usize = 20;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct CsvLayout<'a> {
    pub syntax: CsvSyntax<'a>,
    pub value_format: ValueFormat,
    /// Empty if the file has no rows.
    pub column_names: Vec<String>,
    /// Number of fields per row. Fields beyond `column_names` are empty.
    pub field_count: usize,
    /// Whether every line break in the sample ends a row.
    pub can_split: bool,
    /// Whether a space follows each delimiter, in the header too.
    pub is_padded: bool,
    /// The first row skipped above the header, if any.
    pub title: Option<String>,
    /// Whether the sample has ambiguous dates and none that determines the day and month order.
    pub needs_date_order: bool,
}

/// Fails if one of the first two rows exceeds a size limit, before more of it is read.
fn check_first_rows(reader: &TextReader, candidates: &[CsvSyntax<'_>], has_header: bool) -> Result<()> {
    let mut first = CsvRecord::default();
    let mut second = CsvRecord::default();
    let mut has_first_row = false;
    for syntax in candidates {
        if syntax.parse_record(reader.unread_bytes(), false, &mut first) {
            has_first_row = true;
            syntax.parse_record(&reader.unread_bytes()[first.length..], false, &mut second);
            let is_plausible = first.fields.len() > 1 || candidates.len() == 1;
            first.has_too_many_fields |= second.has_too_many_fields && is_plausible;
        }
        if first.has_too_many_fields {
            return Err(build_too_many_fields_error());
        }
    }
    if has_header && !has_first_row && reader.unread_bytes().len() >= MAX_HEADER_BYTES {
        return Err(Error::permanent("its header is larger than the limit of 1 MiB, or a quote in it is never closed"));
    }
    Ok(())
}

fn build_syntax<'a>(config: &TableConfig, extension: Option<&str>, delimiter: &'a [u8]) -> Result<CsvSyntax<'a>> {
    let escape = parse_ascii_option("escape", config.escape.as_deref().unwrap_or_default())?;
    let is_unquoted = extension == Some("tbl") || (escape.is_some_and(|byte| byte != b'"') && delimiter == b"\t");
    let quote = parse_ascii_option("quote", config.quote.as_deref().unwrap_or(if is_unquoted { "" } else { "\"" }))?;
    Ok(CsvSyntax { delimiter, quote, escape: escape.filter(|escape| Some(*escape) != quote) })
}

fn parse_ascii_option(key: &str, text: &str) -> Result<Option<u8>> {
    match text.as_bytes() {
        [] => Ok(None),
        [byte] if !matches!(byte, b'\r' | b'\n') => Ok(Some(*byte)),
        _ => Err(Error::usage(format!("`{key}` must be one ASCII character"))),
    }
}

/// Returns the syntax under which the most rows have the same field count.
fn choose_syntax<'a>(input: &TextReader, syntaxes: &[CsvSyntax<'a>], extension: Option<&str>) -> Result<CsvSyntax<'a>> {
    let score = |syntax @ CsvSyntax { delimiter, .. }: CsvSyntax<'_>| {
        let rows = sample_rows(input, syntax);
        let (width, row_count) = find_most_common_width(&rows);
        let splits_header = rows.first().is_some_and(|first| first.cells.len() > 1 && !first.is_malformed);
        let is_consistent = width > 1 && (row_count * 2 >= rows.len() || splits_header);
        let is_default = matches!((extension, delimiter), (Some("tsv"), b"\t") | (Some("psv" | "tbl"), b"|"));
        (if is_consistent { row_count } else { usize::from(splits_header) }, is_default)
    };
    let mut ranked: Vec<_> = syntaxes.iter().map(|syntax| (score(*syntax), *syntax)).collect();
    ranked.sort_by_key(|(score, _)| std::cmp::Reverse(*score));
    match ranked[..] {
        [((1.., _), best), (runner_up_score, runner_up), ..] if ranked[0].0 == runner_up_score => {
            let [best, runner_up] = [best, runner_up].map(|syntax| syntax.delimiter[0] as char);
            Err(Error::permanent(format!("both {best:?} and {runner_up:?} could separate its values; set `delimiter`")))
        }
        // If no candidate splits any row, the extension's default delimiter ranks first, and otherwise the comma.
        _ => Ok(ranked[0].1),
    }
}

impl<'a> CsvLayout<'a> {
    /// Detects the layout, and advances `reader` to the first data row.
    pub async fn detect(reader: &mut TextReader, read_plan: &'a FileReadPlan, file: &FileInfo) -> Result<Self> {
        let config = &read_plan.config;
        let extension = FileName::parse(&file.path).extension;
        let line_syntax = CsvSyntax { delimiter: b",", quote: None, escape: None };
        let mut record = CsvRecord::default();
        for _ in 0..config.skip_rows.unwrap_or(0) {
            while !line_syntax.parse_record(reader.unread_bytes(), reader.is_eof, &mut record) {
                reader.fill_buffer().await?;
            }
            reader.advance(record.length, 1);
            if record.length == 0 {
                break;
            }
        }
        let mut delimiter = config.delimiter.as_deref().map(str::as_bytes);
        let is_valid = |text: &str| (1..=MAX_DELIMITER_BYTES).contains(&text.len()) && !text.contains(['\r', '\n']);
        if !config.delimiter.as_deref().is_none_or(is_valid) {
            let message = format!("`delimiter` must have 1 to {MAX_DELIMITER_BYTES} bytes, and no line break");
            return Err(Error::usage(message));
        }
        if let [b's', b'e', b'p', b'=', declared @ ..0x80, end @ (b'\r' | b'\n'), next, ..] = *reader.unread_bytes() {
            delimiter = delimiter.or(Some(std::slice::from_ref(&ASCII_BYTES[usize::from(declared)])));
            reader.advance(if (end, next) == (b'\r', b'\n') { 7 } else { 6 }, 1);
        }
        let delimiters = delimiter.map_or_else(|| DELIMITERS.to_vec(), |delimiter| vec![delimiter]);
        let candidates = delimiters.into_iter().map(|delimiter| build_syntax(config, extension, delimiter));
        let candidates: Vec<_> = candidates.collect::<Result<_>>()?;
        let has_header = config.header.unwrap_or(extension != Some("tbl"));
        // Rows of NULLs are blank, so the sample leaves them out, and a file may have no others.
        let has_null_rows = read_plan.get_null_text(file) == Some("");
        let needs_sample = !has_null_rows || has_header || read_plan.expected_columns.is_empty();
        let is_sampled = |reader: &TextReader| {
            let syntax = candidates[0];
            let rows = sample_rows(reader, syntax).len();
            let mut record = CsvRecord::default();
            // Unlike the sample, this counts blank rows.
            let mut parse_row = |start: usize| {
                syntax.parse_record(&reader.unread_bytes()[start..], false, &mut record).then_some(record.length)
            };
            rows >= 2 || (has_null_rows && (rows == 1 || !needs_sample) && parse_row(0).and_then(parse_row).is_some())
        };
        // The first rows may be longer than one chunk.
        while !reader.is_eof && !is_sampled(reader) {
            check_first_rows(reader, &candidates, has_header)?;
            reader.fill_buffer().await?;
        }
        let syntax = if let [only] = candidates[..] { only } else { choose_syntax(reader, &candidates, extension)? };
        let rows = sample_rows(reader, syntax);
        let is_external = !read_plan.is_exported(file);
        if rows.iter().any(|row| row.has_too_many_fields) {
            return Err(build_too_many_fields_error());
        }
        if config.escape.is_none() && is_external {
            check_no_escapes(reader, syntax, &rows)?;
        }
        let (date_order, has_ambiguous_dates) = find_date_order(rows.iter().flat_map(|row| &row.cells));
        let needs_date_order = has_ambiguous_dates && date_order == DateOrder::Unknown && config.date_format.is_none();
        let value_format = ValueFormat { date_order, ..detect_value_format(config, syntax, &rows)? };
        let can_split = rows.iter().all(|row| row.is_single_line);
        let mut layout = Self { syntax, value_format, can_split, needs_date_order, ..Self::default() };
        let mut data_rows = &rows[..];
        if rows.is_empty() && needs_sample {
            reader.advance(reader.unread_bytes().len(), 0);
        } else if has_header {
            let is_configured = config.skip_rows.is_some() && config.header.is_some();
            let index = if is_configured { 0 } else { layout.find_header(read_plan, &rows)? };
            layout.column_names = read_plan.rename_columns(parse_header_names(&rows[index])?)?;
            layout.title = (index > 0).then(|| rows[0].format_excerpt());
            reader.advance(rows[index].end.0, rows[index].end.1);
            data_rows = &rows[index + 1..];
            // With `max_rejects`, a row of units that does not fit the known types is a reject.
            let rejects_units = config.max_rejects.is_some() && !read_plan.expected_columns.is_empty();
            if config.skip_rows.is_none() && is_external && !rejects_units {
                check_no_units_row(data_rows, &layout.value_format, config.null_text.as_deref())?;
            }
            layout.is_padded = !rows[index].has_leading_space.is_empty()
                && rows[index..].iter().all(|row| !row.has_leading_space.contains(&false));
        } else if read_plan.expected_columns.is_empty() {
            let (width, _) = find_most_common_width(&rows);
            let has_trailing_delimiter = width > 1 && rows.iter().all(|row| row.width() < width);
            let names = (1..=width - usize::from(has_trailing_delimiter)).map(|number| format!("column_{number}"));
            layout.column_names = read_plan.rename_columns(names.collect())?;
        } else {
            layout.column_names = read_plan.expected_columns.iter().map(|column| column.name.clone()).collect();
            if find_most_common_width(&rows).0 < layout.column_names.len() {
                layout.column_names.retain(|name| !read_plan.path_columns.contains(name));
            }
        }
        if config.skip_footer.is_none() && is_external && reader.is_eof && rows.len() < SAMPLE_ROW_COUNT {
            check_no_unlabelled_totals(data_rows, &layout.value_format)?;
        }
        // Trailing delimiters must be in every row; otherwise a delimiter inside a value could be mistaken for one.
        let (width, _) = find_most_common_width(data_rows);
        let column_count = layout.column_names.len();
        let has_trailing_fields = data_rows.iter().all(|row| row.cells.len() != width || row.width() <= column_count);
        layout.field_count = if has_trailing_fields { width.max(column_count) } else { column_count };
        Ok(layout)
    }

    fn find_header(&self, read_plan: &FileReadPlan, rows: &[SampleRow]) -> Result<usize> {
        let FileReadPlan { config, expected_columns, path_columns, .. } = read_plan;
        let candidate_rows = &rows[..if config.skip_rows.is_some() { 1 } else { rows.len().min(HEADER_SEARCH_ROWS) }];
        let is_expected =
            |cell: &&String| !cell.is_empty() && find_column(expected_columns, rename_column(config, cell)).is_some();
        let count_expected_names = |row: &SampleRow| row.cells.iter().filter(is_expected).count();
        let file_column_count = expected_columns.iter().filter(|column| !path_columns.contains(&column.name)).count();
        let has_expected_names =
            |row: &SampleRow| count_expected_names(row) * 2 >= file_column_count.min(row.width().max(2)).max(1);
        let (width, _) = find_most_common_width(rows);
        let width = rows.iter().filter(|row| row.cells.len() == width).map(SampleRow::width).max().unwrap_or(1);
        let is_title = |row: &SampleRow| width > 1 && (row.width() == 1 || row.cells.len() < width);
        let is_one_cell_title = |row: &SampleRow| width > 1 && row.width() == 1 && candidate_rows.len() > 1;
        if let Some(index) = candidate_rows.iter().position(|row| has_expected_names(row) && !is_one_cell_title(row)) {
            return Ok(index);
        }
        let build_error = |index: usize, reason: &str| {
            Err(Error::permanent(format!("its first row ({}) {reason}", rows[index].format_excerpt())))
        };
        if config.columns.is_some() && config.header.is_none() {
            return build_error(0, "does not have the names in `columns`; if it has no header, set `header: false`");
        }
        let index = candidate_rows.iter().position(|row| !is_title(row)).unwrap_or(0);
        let is_typed = |cell: &String| !cell.is_empty() && self.value_format.infer_type(cell) != "text";
        let has_values = rows[index].cells.iter().any(is_typed);
        // A title that contains delimiters could also be a header with too few fields.
        let is_confirmed_header = !has_values && rows[index + 1..].iter().any(|row| row.cells.iter().any(is_typed));
        if index > 0 && (has_values || (rows[..index].iter().any(|row| row.width() > 1) && !is_confirmed_header)) {
            let reason = "has fewer values than the rest; set `skip_rows` if it is a title, or check `delimiter`";
            return build_error(0, reason);
        }
        if has_values && config.header.is_none() {
            return build_error(0, "looks like values rather than names; set `header` to false, or to true");
        }
        if file_column_count > 0 && config.header.is_none() && count_expected_names(&rows[index]) == 0 {
            let reason = "has none of the table's column names; set `header: false` if it has values, \
                          or else `rename` or `header: true`";
            return build_error(index, reason);
        }
        Ok(index)
    }
}

fn parse_header_names(header: &SampleRow) -> Result<Vec<String>> {
    let cells = header.cells[..header.width()].iter().zip(1..);
    let names: Vec<_> = cells
        .map(|(cell, number)| if cell.is_empty() { format!("column_{number}") } else { cell.to_lowercase() })
        .collect();
    let mut unique_names = HashSet::new();
    match names.iter().find(|name| !unique_names.insert(*name)) {
        Some(duplicate) => Err(Error::permanent(format!(
            "its header has \"{duplicate}\" twice; rename one, or set `header: false`, `skip_rows` and `columns`"
        ))),
        None if header.is_malformed => Err(Error::permanent(format!(
            "its header has a stray quote: {}; check `quote` and `delimiter`",
            header.format_excerpt()
        ))),
        None => Ok(names),
    }
}

fn detect_value_format(config: &TableConfig, syntax: CsvSyntax<'_>, rows: &[SampleRow]) -> Result<ValueFormat> {
    let has_comma_delimiter = syntax.delimiter == b",";
    if config.decimal.is_some_and(|separator| !matches!(separator, '.' | ',')) {
        return Err(Error::usage("`decimal` is \".\" or \",\""));
    }
    let cells = rows.iter().flat_map(|row| &row.cells);
    let separators: HashSet<_> = cells.filter_map(|cell| detect_decimal_separator(cell)).collect();
    let is_unique = separators.len() == 1;
    let detected = separators.into_iter().find(|separator| is_unique && !(has_comma_delimiter && *separator == ','));
    let decimal_separator = config.decimal.or(detected);
    let is_decimal_configured = config.decimal.is_some();
    let date_format = config.date_format.clone();
    Ok(ValueFormat { decimal_separator, is_decimal_configured, has_comma_delimiter, date_format, ..Default::default() })
}
