//! Reads JSON objects that are line-delimited, concatenated or in an array. Their top-level fields are the columns.

mod documents;

use async_trait::async_trait;
use documents::{DocumentReader, JsonFraming};
use foldhash::{HashMap, HashMapExt};
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use tailrace_codec::json::{self, FieldName, JsonValueReader};
use tailrace_codec::text::TextBatchBuilder;
use tailrace_connector_api::format_value_preview;
use tailrace_model::{Column, Result, TypeFamily, normalize_field_name};

use super::delimited::values::{NUMERIC_CODE_REASON, TYPE_MISMATCH_REASON, is_numeric_code};
use super::output::{ReaderOutput, RowError};
use super::{
    FileFormat, FileRange, FileReadPlan, InferredSchema, ReadColumn, ReadContext, TypeOrigin, find_column,
    find_name_index, rename_column,
};

/// An object's fields, in document order, with unparsed values.
struct ObjectFields<'a>(Vec<(FieldName<'a>, &'a RawValue)>);

impl<'a> Visitor<'a> for ObjectFields<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(field) = map.next_entry()? {
            self.0.push(field);
        }
        Ok(self)
    }
}

fn parse_object_fields(document: &[u8]) -> Result<ObjectFields<'_>, String> {
    let mut parser = serde_json::Deserializer::from_str(json::decode_document(document)?);
    let fields = parser.deserialize_map(ObjectFields(Vec::with_capacity(32)));
    fields.and_then(|fields| parser.end().map(|()| fields)).map_err(|error| format!("it is not a JSON object: {error}"))
}

/// `field_cache` maps a column index to the field's normalized name and whether its column is a date or timestamp.
fn infer_object_schema(
    read_plan: &FileReadPlan,
    fields: &[(FieldName<'_>, &RawValue)],
    field_cache: &mut HashMap<usize, (String, bool)>,
    schema: &mut InferredSchema,
) -> Result<()> {
    let mut column_indexes = Vec::with_capacity(fields.len());
    for (FieldName(name), value) in fields {
        let name = rename_column(&read_plan.config, name);
        let column_index = schema.register_column(name)?;
        let (_, is_time) = field_cache.entry(column_index).or_insert_with(|| {
            let column = find_column(&read_plan.expected_columns, name);
            let family = column.map(|column| column.data_type.get_element_type().get_family());
            (normalize_field_name(name), matches!(family, Some(TypeFamily::Date | TypeFamily::Timestamp { .. })))
        });
        if *is_time {
            schema.unit_votes.entry(name.to_owned()).or_default().add(value.get());
        }
        if value.get() != "null" {
            schema.merge_type(column_index, json::infer_json_type(value.get()));
        }
        column_indexes.push(column_index);
    }
    let mut by_normalized_name = HashMap::with_capacity(column_indexes.len());
    for index in column_indexes {
        if let Some(other) = by_normalized_name.insert(&field_cache[&index].0, index).filter(|other| *other != index) {
            let names = [index, other].map(|index| schema.columns.get_index(index).map(|(name, _)| name.clone()));
            schema.exact_match_names.extend(names.into_iter().flatten());
        }
    }
    Ok(())
}

pub struct JsonLines;

#[async_trait]
impl FileFormat for JsonLines {
    async fn infer_schema(&self, context: ReadContext<'_>, schema: &mut InferredSchema) -> Result<()> {
        let ReadContext { read_plan, file, .. } = context;
        let mut documents = DocumentReader::open(context).await?;
        let mut row_count = 0;
        let mut field_cache = HashMap::default();
        loop {
            while let Some(length) = documents.peek_document_length()? {
                if let Ok(ObjectFields(fields)) = parse_object_fields(&documents.reader.unread_bytes()[..length]) {
                    row_count += 1;
                    infer_object_schema(read_plan, &fields, &mut field_cache, schema)?;
                }
                documents.advance(length);
            }
            if documents.reader.is_eof || !(read_plan.is_full_scan || row_count == 0) {
                break;
            }
            documents.reader.fill_buffer().await?;
        }
        let can_split = documents.framing == JsonFraming::Lines && documents.reader.is_raw_utf8();
        schema.unsplittable_paths.extend((!can_split).then(|| file.path.clone()));
        documents.reader.record_sample_size(schema, file, row_count);
        Ok(())
    }

    async fn read_range(&self, context: ReadContext<'_>, range: &FileRange, output: &mut ReaderOutput) -> Result<()> {
        let read_plan = context.read_plan;
        let mut documents = DocumentReader::open(context).await?;
        documents.reader.set_loaded_prefix(context, range.loaded_bytes).await?;
        let can_split = documents.framing == JsonFraming::Lines;
        if !documents.reader.seek_range(context, &range.byte_range, can_split).await? {
            return Ok(());
        }
        let value_readers = Vec::from_iter(read_plan.read_columns.iter().map(|ReadColumn { column, .. }| {
            let is_date = column.data_type.get_element_type().get_family() == TypeFamily::Date;
            let unit = read_plan.unit_votes.get(&column.name).and_then(|votes| votes.choose_unit(is_date));
            JsonValueReader::new(column, &read_plan.config, unit)
        }));
        let mut row_decoder = JsonRowDecoder { read_plan, value_readers, index_cache: HashMap::default() };
        loop {
            while let Some(length) = documents.peek_document_length()? {
                let document = &documents.reader.unread_bytes()[..length];
                if !document.trim_ascii().is_empty()
                    && !documents.reader.is_row_loaded(length)?
                    && let Err(row_error) = row_decoder.add_row(document, &mut output.builder)
                {
                    output.reject_row(context, documents.reader.format_location(), document, row_error)?;
                }
                documents.advance(length);
                if documents.reader.is_past_range() {
                    return Ok(());
                }
                if output.is_full() {
                    output.flush().await?;
                }
            }
            if documents.reader.is_eof {
                return Ok(());
            }
            documents.reader.fill_buffer().await?;
        }
    }

    fn has_optional_fields(&self) -> bool {
        true
    }
}

struct JsonRowDecoder<'a> {
    read_plan: &'a FileReadPlan,
    value_readers: Vec<JsonValueReader>,
    /// Maps a field name to its index in `read_columns`, or to `None` if the field is not read.
    index_cache: HashMap<String, Option<usize>>,
}

impl JsonRowDecoder<'_> {
    fn resolve_column_index(&mut self, name: &str) -> Result<Option<usize>, RowError> {
        if let Some(column_index) = self.index_cache.get(name) {
            return Ok(*column_index);
        }
        let FileReadPlan { config, column_names, exact_match_names, read_columns, .. } = self.read_plan;
        let renamed = rename_column(config, name);
        if let Err(error) = self.read_plan.check_column_known(renamed) {
            return Err(RowError { column: None, reason: error.message, is_sample_mismatch: true });
        }
        let column_name = find_name_index(column_names, renamed).map(|index| &column_names[index]);
        let column_name = column_name.filter(|matched| *matched == renamed || !exact_match_names.contains(renamed));
        let column_index = read_columns.iter().position(|read_column| Some(&read_column.column.name) == column_name);
        // Bound the cache, because objects used as maps can have unlimited distinct field names.
        if self.index_cache.len() < 4 * super::MAX_COLUMNS {
            self.index_cache.insert(name.to_owned(), column_index);
        }
        Ok(column_index)
    }

    fn add_row(&mut self, document: &[u8], builder: &mut TextBatchBuilder) -> Result<(), RowError> {
        let FileReadPlan { config, column_names, read_columns, .. } = self.read_plan;
        let ObjectFields(fields) = parse_object_fields(document)?;
        let mut values = vec![None; self.value_readers.len()];
        for (FieldName(name), value) in &fields {
            if let Some(column_index) = self.resolve_column_index(name)?
                && let Some(previous_value) = values[column_index].replace(value.get())
                && previous_value != value.get()
            {
                let reason = format!("it has \"{name}\" twice, in the same or another spelling");
                let column = Some(read_columns[column_index].column.name.clone());
                return Err(RowError { column, reason, is_sample_mismatch: true });
            }
        }
        let is_column = |name: &str| find_name_index(column_names, rename_column(config, name)).is_some();
        // A wrapper object around the rows must not be loaded as a row of NULLs.
        if let Some((FieldName(field), _)) = fields.first()
            && values.iter().all(Option::is_none)
            && !fields.iter().any(|(FieldName(name), _)| is_column(name))
        {
            let reason = format!("none of its fields, such as \"{field}\", is a column; each object must be one row");
            return Err(reason.into());
        }
        for ((read_column, reader), value) in read_columns.iter().zip(&self.value_readers).zip(values) {
            let Some(value) = value.filter(|value| *value != "null") else {
                builder.push(None);
                continue;
            };
            let ReadColumn { column: Column { name, data_type }, type_origin } = read_column;
            let build_type_error =
                |reason| Err(format!("{} does not fit {data_type}: {reason}", format_value_preview(value)));
            let is_unbounded_text = data_type.get_family() == TypeFamily::Text && data_type.modifiers.is_empty();
            let find_common_type = || json::find_common_type(&data_type.name, json::infer_json_type(value));
            let is_code = || data_type.is_number() && is_numeric_code(value.trim_matches('"'));
            let text = match type_origin {
                // NUL characters are handled later, by `replace_nul`.
                _ if is_unbounded_text && !data_type.is_array => json::unquote_value(value),
                TypeOrigin::Inferred if find_common_type() != data_type.name => build_type_error(TYPE_MISMATCH_REASON),
                TypeOrigin::Target if is_code() => build_type_error(NUMERIC_CODE_REASON),
                _ => reader.read(value),
            };
            let reject =
                |reason, is_sample_mismatch| RowError { column: Some(name.clone()), reason, is_sample_mismatch };
            let text = text.map_err(|reason| reject(reason, *type_origin == TypeOrigin::Inferred))?;
            if reader.has_guessed_unit() && !self.read_plan.is_full_scan {
                return Err(reject("it is a number, and the sample shows no unit for the column".to_owned(), true));
            }
            builder.push(Some(text.as_bytes()));
        }
        builder.end_row();
        Ok(())
    }
}
