//! CSV and other delimited text.

mod dates;
mod heuristics;
mod layout;
mod record;
mod sample;
pub mod values;

use std::borrow::Cow;
use std::iter::zip;

use async_trait::async_trait;
use dates::{DateOrder, find_date_order};
use layout::CsvLayout;
use record::{CsvField, CsvRecord, CsvSyntax};
use serde::{Deserialize, Serialize};
use tailrace_codec::text::TextBatchBuilder;
use tailrace_codec::value::{self, TimestampValue, count_plain_digits};
use tailrace_connector_api::format_value_preview;
use tailrace_model::{Result, TypeFamily};
use values::{NUMERIC_CODE_REASON, ParsedNumber, TYPE_MISMATCH_REASON, ValueFormat, find_common_type, is_numeric_code};

use super::output::{ReaderOutput, RowError};
use super::text::{TextCursor, TextReader, is_blank_text};
use super::{FileFormat, FileRange, InferredSchema, ReadColumn, ReadContext, TypeOrigin, get_scalar_family};

const NULL_MARKER: &[u8] = b"\\N";
const AMBIGUOUS_NUMBER_REASON: &str = "its separator may be a decimal mark or may group digits; set `decimal`";
const INVALID_DATE_REASON: &str =
    "it is not a date, or the file does not show whether the day comes first; check `date_format` and `null_text`";

struct RecordReader<'a> {
    input: TextReader,
    layout: CsvLayout<'a>,
    record: CsvRecord,
    null_text: Option<&'a [u8]>,
    /// Whether `\N`, or a final totals row, is an error because the table configuration does not define its meaning.
    fails_on_null_marker: bool,
    fails_on_totals_row: bool,
}

/// What the planner has detected in a file that has several splits.
#[derive(Serialize, Deserialize)]
pub struct DetectedLayout {
    layout: CsvLayout<'static>,
    delimiter: Vec<u8>,
    first_row: TextCursor,
}

impl<'a> RecordReader<'a> {
    async fn open(context: ReadContext<'a>) -> Result<Self> {
        let mut reader = Self::open_with_sampled_layout(context).await?;
        if reader.layout.needs_date_order {
            let scanner = Self::open_with_sampled_layout(context).await?;
            reader.layout.value_format.date_order = scanner.scan_date_order().await?;
        }
        Ok(reader)
    }

    async fn open_with_sampled_layout(context: ReadContext<'a>) -> Result<Self> {
        let ReadContext { read_plan, file, .. } = context;
        let config = &read_plan.config;
        let mut input = TextReader::open(context).await?;
        let layout = match read_plan.layouts.get(&file.path) {
            Some(DetectedLayout { layout, delimiter, first_row }) => {
                input.seek(first_row).await?;
                CsvLayout { syntax: CsvSyntax { delimiter, ..layout.syntax }, ..layout.clone() }
            }
            None => {
                input.skip_footer(context, config.skip_footer.unwrap_or(0)).await?;
                CsvLayout::detect(&mut input, read_plan, file).await?
            }
        };
        let is_external = !read_plan.is_exported(file);
        // In escaped, unquoted text, an empty field is the only way to write an empty string, so NULL is `\N`.
        let is_escaped = layout.syntax.escape.is_some() && layout.syntax.quote.is_none();
        let null_text = read_plan.get_null_text(file).map(str::as_bytes);
        Ok(Self {
            input,
            layout,
            record: CsvRecord::default(),
            null_text: null_text.or(is_escaped.then_some(NULL_MARKER)),
            fails_on_null_marker: is_external && config.escape.is_none() && null_text != Some(NULL_MARKER),
            fails_on_totals_row: is_external && config.skip_footer.is_none(),
        })
    }

    /// Scans records until a date determines the day and month order.
    async fn scan_date_order(mut self) -> Result<DateOrder> {
        loop {
            while self.read_record()? {
                let values = self.record.fields.iter().map(|field| field.get_raw(self.input.unread_bytes()));
                match find_date_order(values.filter_map(|value| str::from_utf8(value.trim_ascii()).ok())) {
                    (DateOrder::Unknown, _) => self.advance(),
                    (order, _) => return Ok(order),
                }
            }
            if self.input.is_eof {
                return Ok(DateOrder::Unknown);
            }
            self.input.fill_buffer().await?;
        }
    }

    /// Parses the next row into `record`. Returns `false` if the row is not completely buffered.
    #[inline]
    fn read_record(&mut self) -> Result<bool> {
        let unread = self.input.unread_bytes();
        let is_complete =
            !unread.is_empty() && self.layout.syntax.parse_record(unread, self.input.is_eof, &mut self.record);
        if self.record.has_too_many_fields {
            return Err(sample::build_too_many_fields_error());
        }
        let is_null_marker = |field: &CsvField| !field.is_quoted && field.get_raw(unread) == NULL_MARKER;
        if is_complete && self.fails_on_null_marker && self.record.fields.iter().any(is_null_marker) {
            let evidence = format!("\\N, which may mean NULL, at {}", self.input.format_location());
            return Err(heuristics::build_escape_error(&evidence));
        }
        Ok(is_complete)
    }

    /// Fails if the current row is the file's last and looks like a totals row.
    #[inline]
    fn check_not_totals(&self) -> Result<()> {
        let unread = self.input.unread_bytes();
        if !(self.input.is_eof && self.fails_on_totals_row && is_blank_text(&unread[self.record.length..])) {
            return Ok(());
        }
        let cells = self.layout.syntax.decode_cells(unread, &self.record);
        if heuristics::is_labelled_totals(&cells, &self.layout.value_format) {
            return Err(heuristics::build_totals_error(&cells));
        }
        Ok(())
    }

    #[inline]
    fn advance(&mut self) {
        self.input.advance(self.record.length, self.record.embedded_line_breaks + 1);
    }

    /// If `null_text` is empty, a full-width row of empty fields is a row of NULLs rather than a blank row.
    #[inline]
    fn is_blank(&self) -> bool {
        let fields = &self.record.fields;
        fields.iter().all(|field| field.is_blank(self.input.unread_bytes()))
            && !(self.null_text == Some(b"") && fields.len() == self.layout.field_count)
    }

    #[inline]
    fn check_record_structure(&self) -> Result<(), String> {
        let fields = &self.record.fields;
        let width = fields.len();
        let column_count = self.layout.column_names.len();
        if self.record.is_malformed {
            return Err("a quote in it is never closed, or is followed by more text; check `quote` and `escape`".into());
        }
        if (width == column_count || width == self.layout.field_count)
            && fields[column_count..].iter().all(|extra_field| extra_field.is_blank(self.input.unread_bytes()))
        {
            return Ok(());
        }
        Err(format!("it has {width} values, and the file has {column_count} columns; check `delimiter` and `quote`"))
    }

    #[inline]
    fn decode_field(&self, field: &CsvField) -> Option<Cow<'_, [u8]>> {
        let syntax = self.layout.syntax;
        let unread = self.input.unread_bytes();
        if let Some(escape) = syntax.escape.filter(|_| !field.is_quoted) {
            if field.get_raw(unread) == [escape, b'N'] {
                return None;
            }
            if self.null_text == Some(NULL_MARKER) {
                return Some(syntax.decode_field(unread, field));
            }
        }
        let value = match syntax.decode_field(unread, field) {
            Cow::Borrowed([b' ', rest @ ..]) if self.layout.is_padded && !field.is_quoted => Cow::Borrowed(rest),
            value => value,
        };
        (field.is_quoted || *value != *self.null_text.unwrap_or_default()).then_some(value)
    }

    #[inline]
    fn add_row(&self, converters: &[ColumnConverter], builder: &mut TextBatchBuilder) -> Result<(), RowError> {
        self.check_record_structure()?;
        let value_format = &self.layout.value_format;
        for converter in converters {
            let value = converter.field_index.and_then(|index| self.decode_field(&self.record.fields[index]));
            let non_canonical = value.as_deref().filter(|value| !converter.is_canonical(value, value_format));
            match non_canonical.map(|value| str::from_utf8(value.trim_ascii())) {
                Some(Ok("")) => builder.push(None),
                Some(Ok(text)) => match converter.convert_value(text, value_format) {
                    Ok(converted) => builder.push(Some(converted.as_bytes())),
                    Err(reason) => return Err(converter.build_row_error(text, reason)),
                },
                Some(Err(_)) | None => builder.push(value.as_deref()),
            }
        }
        builder.end_row();
        Ok(())
    }

    /// Widens the types in `schema` to hold the current row. `column_indexes` maps each field to its column.
    fn merge_types(&self, column_indexes: &[usize], schema: &mut InferredSchema) {
        for (field, &index) in self.record.fields.iter().zip(column_indexes) {
            let can_widen = schema.columns[index].as_ref().is_none_or(|data_type| data_type.name != "text");
            if let Some(value) = self.decode_field(field).filter(|value| can_widen && !value.trim_ascii().is_empty()) {
                schema.merge_type(index, self.layout.value_format.infer_type(&String::from_utf8_lossy(&value)));
            }
        }
    }
}

pub struct CsvFormat;

#[async_trait]
impl FileFormat for CsvFormat {
    async fn infer_schema(&self, context: ReadContext<'_>, schema: &mut InferredSchema) -> Result<()> {
        let ReadContext { read_plan, file, .. } = context;
        let mut reader = RecordReader::open(context).await?;
        let mut row_count = 0;
        let column_indexes = schema.register_columns(&reader.layout.column_names)?;
        let title = reader.layout.title.as_ref();
        schema.notes.extend(title.map(|title| format!("the title of {} was skipped: {title}", file.path)));
        let mut can_split = reader.layout.can_split && reader.input.is_raw_utf8();
        loop {
            while reader.read_record()? {
                can_split &= reader.record.embedded_line_breaks == 0;
                if !reader.is_blank() && reader.check_record_structure().is_ok() {
                    row_count += 1;
                    if read_plan.config.max_rejects.is_none() {
                        reader.check_not_totals()?;
                    }
                    if read_plan.config.columns.is_none() {
                        reader.merge_types(&column_indexes, schema);
                    }
                }
                reader.advance();
            }
            if reader.input.is_eof || !read_plan.is_full_scan {
                break;
            }
            reader.input.fill_buffer().await?;
        }
        schema.unsplittable_paths.extend((!can_split).then(|| file.path.clone()));
        reader.input.record_sample_size(schema, file, row_count);
        Ok(())
    }

    async fn read_range(&self, context: ReadContext<'_>, range: &FileRange, output: &mut ReaderOutput) -> Result<()> {
        let ReadContext { read_plan, file, .. } = context;
        let mut reader = RecordReader::open(context).await?;
        if reader.layout.column_names.is_empty() {
            return Ok(());
        }
        let field_indexes = read_plan.resolve_column_indexes(&reader.layout.column_names)?;
        let converters =
            Vec::from_iter(zip(field_indexes, &read_plan.read_columns).map(|(field_index, read_column)| {
                ColumnConverter { field_index, read_column, family: get_scalar_family(&read_column.column.data_type) }
            }));
        reader.input.set_loaded_prefix(context, range.loaded_bytes).await?;
        let is_split = range.byte_range != (0..file.size) && reader.layout.can_split && reader.input.is_raw_utf8();
        if !reader.input.seek_range(context, &range.byte_range, is_split).await? {
            return Ok(());
        }
        loop {
            while reader.read_record()? {
                // Ranges are aligned to line breaks, so the next range could start inside this value.
                if is_split && reader.record.embedded_line_breaks > 0 {
                    let location = reader.input.format_location();
                    let reason = format!("{location}: a value has a line break, so the file cannot be split");
                    return Err(read_plan.build_sample_mismatch_error(reason));
                }
                if reader.is_blank() {
                    output.blank_row_count += u64::from(reader.record.fields.len() > 1 || converters.len() == 1);
                } else if !reader.input.is_row_loaded(reader.record.length)? {
                    let result = reader.add_row(&converters, &mut output.builder);
                    if result.is_ok() || read_plan.config.max_rejects.is_none() {
                        reader.check_not_totals()?;
                    }
                    if let Err(mut error) = result {
                        // If the range starts inside a multi-line value, its rows can be malformed in any way.
                        let CsvSyntax { quote, escape, .. } = reader.layout.syntax;
                        error.is_sample_mismatch |= reader.input.line_number.is_none() && quote.or(escape).is_some();
                        let row = &reader.input.unread_bytes()[..reader.record.length];
                        output.reject_row(context, reader.input.format_location(), row, error)?;
                    }
                }
                reader.advance();
                if reader.input.is_past_range() {
                    return Ok(());
                }
                if output.is_full() {
                    output.flush().await?;
                }
            }
            if reader.input.is_eof {
                return Ok(());
            }
            reader.input.fill_buffer().await?;
        }
    }

    async fn detect_layout(&self, context: ReadContext<'_>) -> Result<Option<DetectedLayout>> {
        let RecordReader { layout, input, .. } = RecordReader::open(context).await?;
        let CsvSyntax { delimiter, quote, escape } = layout.syntax;
        let layout =
            CsvLayout { syntax: CsvSyntax { delimiter: &[], quote, escape }, needs_date_order: false, ..layout };
        Ok(Some(DetectedLayout { layout, delimiter: delimiter.to_vec(), first_row: input.get_cursor() }))
    }

    fn needs_value_check(&self, column: &ReadColumn, _schema: &InferredSchema) -> bool {
        column.type_origin != TypeOrigin::Inferred
    }
}

/// Converts one column's values to canonical text.
struct ColumnConverter<'a> {
    /// `None` if the file does not have the column.
    field_index: Option<usize>,
    read_column: &'a ReadColumn,
    family: TypeFamily,
}

impl ColumnConverter<'_> {
    #[cold]
    fn build_row_error(&self, text: &str, reason: &str) -> RowError {
        let ReadColumn { column, type_origin } = self.read_column;
        let reason = format!("\"{}\" does not fit {}: {reason}", format_value_preview(text), column.data_type);
        RowError { column: Some(column.name.clone()), reason, is_sample_mismatch: *type_origin == TypeOrigin::Inferred }
    }

    /// Fast path: whether `text` is already canonical, as nearly all values are.
    #[inline(always)]
    fn is_canonical(&self, text: &[u8], format: &ValueFormat) -> bool {
        match self.family {
            TypeFamily::Text => true,
            TypeFamily::Integer(_) | TypeFamily::Numeric if is_numeric_code(text) => false,
            TypeFamily::Integer(_) => text.len() <= 18 && matches!(count_plain_digits(text), Some((_, 0))),
            TypeFamily::Numeric => format.decimal_separator != Some(',') && count_plain_digits(text).is_some(),
            TypeFamily::Date if format.date_format.is_some() => false,
            TypeFamily::Date => text.len() == 10 && TimestampValue::parse_bytes(text).is_some(),
            _ => false,
        }
    }

    /// Returns `text` in canonical form, or the reason that it does not fit the column's type.
    fn convert_value<'t>(&self, text: &'t str, format: &ValueFormat) -> Result<Cow<'t, str>, &'static str> {
        let ReadColumn { column, type_origin } = self.read_column;
        let type_name = &column.data_type.name;
        if *type_origin == TypeOrigin::Inferred && find_common_type(type_name, format.infer_type(text)) != type_name {
            return Err(TYPE_MISMATCH_REASON);
        }
        match self.family {
            TypeFamily::Integer(_) | TypeFamily::Numeric | TypeFamily::Real | TypeFamily::Double => {}
            TypeFamily::Date | TypeFamily::Timestamp { .. } if text.trim_start_matches('-') != "infinity" => {
                return format.parse_timestamp(text).ok_or(INVALID_DATE_REASON);
            }
            TypeFamily::Boolean => {
                let flag = value::parse_boolean(text).ok_or("it is neither true nor false")?;
                return Ok(if flag { "t" } else { "f" }.into());
            }
            _ => return Ok(text.into()),
        }
        let forbids_dot = format.is_decimal_configured && format.decimal_separator == Some(',');
        match format.parse_number(text) {
            Some(_) if is_numeric_code(text) && *type_origin != TypeOrigin::Configured => Err(NUMERIC_CODE_REASON),
            Some(ParsedNumber::Certain(number)) => Ok(number),
            Some(ParsedNumber::Probable(number)) => Ok(number.into()),
            Some(ParsedNumber::Ambiguous) => Err(AMBIGUOUS_NUMBER_REASON),
            // Such as `.5`, `1e5` and `NaN`.
            None if text.parse::<f64>().is_ok() && !(forbids_dot && text.contains('.')) => Ok(text.into()),
            None => Err("it is not a number; check `decimal` and `null_text`"),
        }
    }
}
