//! Decodes messages into the rows of one table.

use std::borrow::Cow;
use std::sync::Arc;

use arrow_schema::SchemaRef;
use tailrace_codec::json::{JsonValueReader, UnitVotes};
use tailrace_codec::text::{self, TextBatchBuilder, format_bytea};
use tailrace_codec::value::{TimestampValue, quote_array_element, write_integer};
use tailrace_connector_api::{Message, RowOperation};
use tailrace_model::{EpochUnit, Error, LoadMode, MetadataColumn, Plan, Result, TopicCheckpoint, TopicSpec, map_join};

use super::encode_as_text;
use super::envelope::{Envelope, FieldValues};
use super::layout::ColumnSource;

/// The end of the year 294276, which is PostgreSQL's last.
const MAX_MILLISECONDS: i64 = 9_224_318_015_999_999;

#[derive(Clone)]
pub struct MessageDecoder {
    pub topic: Arc<TopicSpec>,
    pub checkpoint: Arc<TopicCheckpoint>,
    plan: Arc<Plan>,
    schema: SchemaRef,
    /// The metadata column is `None` for a column that is read from a message field.
    columns: Arc<[(Option<MetadataColumn>, JsonValueReader)]>,
    envelope: Option<Arc<Envelope>>,
    /// The indexes of a merged table's key columns.
    key_indexes: Vec<usize>,
}

/// Why a message cannot be decoded into a row of a table.
#[derive(Clone, Debug)]
pub struct DecodeError {
    pub column: Option<String>,
    pub reason: String,
}

impl MessageDecoder {
    pub fn new(plan: &Arc<Plan>) -> Result<Self> {
        let table = &plan.load.table;
        let source = &plan.source;
        let topic = table.get_subscription().ok_or_else(|| Error::permanent("the table reads no topic"))?.topic.clone();
        let column_sources: Vec<ColumnSource> = serde_json::from_str(&source.detail)?;
        let columns = column_sources.iter().zip(&plan.target.columns).map(|(column_source, target)| {
            let metadata = if let ColumnSource::Metadata(metadata) = column_source { Some(*metadata) } else { None };
            (metadata, JsonValueReader::new(&target.column, &table.config, None))
        });
        let key = source.key.iter().filter(|_| table.mode == LoadMode::Merge);
        Ok(Self {
            envelope: Envelope::new(&column_sources, &topic.payload, &table.config)?.map(Arc::new),
            topic,
            checkpoint: Arc::new(serde_json::from_value(source.checkpoint.clone().unwrap_or_default())?),
            plan: plan.clone(),
            schema: text::build_schema(&source.columns),
            columns: columns.collect(),
            key_indexes: key.filter_map(|name| source.columns.iter().position(|column| column.name == *name)).collect(),
        })
    }

    /// Returns the indexes and names of the time columns that have no unit for epoch values.
    pub fn list_columns_without_unit(&self) -> impl Iterator<Item = (usize, &String)> {
        let columns = self.columns.iter().zip(self.schema.fields()).enumerate();
        let columns = columns.filter(|(_, ((metadata, reader), _))| metadata.is_none() && reader.lacks_time_unit());
        columns.map(|(index, (_, field))| (index, field.name()))
    }

    /// The units that `messages` suggest for the time columns at `indexes`.
    pub fn infer_time_units<'a>(
        &self,
        indexes: &[usize],
        messages: impl Iterator<Item = Message<'a>>,
    ) -> Vec<(usize, EpochUnit)> {
        let mut votes = vec![UnitVotes::default(); indexes.len()];
        for (values, _) in messages.filter_map(|message| self.envelope.as_ref()?.read(message.value?).ok()) {
            for (index, votes) in indexes.iter().zip(&mut votes) {
                values.get(*index).into_iter().for_each(|json| votes.add(json));
            }
        }
        let columns = indexes.iter().zip(&votes);
        columns.filter_map(|(index, votes)| Some((*index, self.columns[*index].1.choose_time_unit(votes)?))).collect()
    }

    /// A decoder for one batch. `units` is by column index.
    pub fn with_time_units(&self, units: &[(usize, EpochUnit)]) -> Self {
        let Self { plan, columns, .. } = self;
        let columns = columns.iter().zip(&plan.target.columns).enumerate().map(|(index, ((metadata, _), target))| {
            let unit = units.iter().find(|(column, _)| *column == index).map(|(_, unit)| *unit);
            (*metadata, JsonValueReader::new(&target.column, &plan.load.table.config, unit))
        });
        Self { columns: columns.collect(), ..self.clone() }
    }

    /// See [`JsonValueReader::has_guessed_unit`].
    pub fn has_guessed_unit(&self) -> bool {
        self.columns.iter().any(|(_, reader)| reader.has_guessed_unit())
    }

    pub fn create_builder(&self) -> TextBatchBuilder {
        TextBatchBuilder::new(self.schema.clone())
    }

    /// Appends the row for `message` to `builder`. Appends nothing on an error.
    pub fn add_row(&self, message: Message<'_>, builder: &mut TextBatchBuilder) -> Result<RowOperation, DecodeError> {
        let result = self.visit_cells(message, |cell| builder.push(cell.map(str::as_bytes)));
        match result {
            Ok(_) => builder.end_row(),
            Err(_) => builder.discard_row(),
        }
        result
    }

    /// Calls `visit` with each column's value, stopping at the first error.
    fn visit_cells(&self, message: Message, mut visit: impl FnMut(Option<&str>)) -> Result<RowOperation, DecodeError> {
        let (values, operation) = self.read_fields(message).map_err(|reason| DecodeError { column: None, reason })?;
        let is_merge = !self.key_indexes.is_empty();
        let mut buffer = Vec::with_capacity(32);
        for (index, (metadata, reader)) in self.columns.iter().enumerate() {
            let to_error = |reason| DecodeError { column: Some(self.schema.field(index).name().clone()), reason };
            let is_key = operation != RowOperation::Tombstone && self.key_indexes.contains(&index);
            let cell = match metadata {
                Some(MetadataColumn::Deleted) if operation == RowOperation::Delete => Some(Ok("t".into())),
                Some(MetadataColumn::Deleted) => Some(Ok("f".into())),
                Some(MetadataColumn::Absent) => values.as_ref().and_then(|values| {
                    let absent = self.schema.fields().iter().enumerate().filter(|(index, _)| values.is_absent(*index));
                    let names = map_join(absent, ",", |(_, field)| quote_array_element(field.name()));
                    (!names.is_empty()).then(|| Ok(format!("{{{names}}}").into()))
                }),
                Some(metadata) => self
                    .format_metadata_value(*metadata, message, reader, &mut buffer)
                    .map(|text| reader.check_text(text)),
                None if operation != RowOperation::Insert && is_merge && !is_key => None,
                None => values.as_ref().and_then(|values| values.get(index)).map(|json| reader.read(json)),
            };
            if is_key && cell.is_none() {
                return Err(to_error("`merge` needs a key, and the message has none".to_owned()));
            }
            visit(cell.transpose().map_err(to_error)?.as_deref());
        }
        Ok(if is_merge { operation } else { RowOperation::Insert })
    }

    fn read_fields<'a>(&'a self, message: Message<'a>) -> Result<(Option<FieldValues<'a>>, RowOperation), String> {
        match (&self.envelope, message.value) {
            (_, None) if !self.key_indexes.is_empty() && message.key.is_some() => {
                if message.aggregate.is_none() && self.plan.load.table.config.tombstones.is_none() {
                    return Err("the tombstone names no aggregate, and several tables are merged; \
                                set `tombstones: true` on those that it is for"
                        .to_owned());
                }
                Ok((None, RowOperation::Tombstone))
            }
            (None, _) => Ok((None, RowOperation::Insert)),
            (Some(_), None) => Err("the message has no value".to_owned()),
            (Some(envelope), Some(value)) => envelope.read(value).map(|(values, operation)| (Some(values), operation)),
        }
    }

    /// Values that are not text in the message are formatted into `buffer`.
    #[inline(always)]
    fn format_metadata_value<'a>(
        &'a self,
        metadata: MetadataColumn,
        message: Message<'a>,
        reader: &JsonValueReader,
        buffer: &'a mut Vec<u8>,
    ) -> Option<Cow<'a, str>> {
        let format_bytes = |bytes| if reader.is_binary() { format_bytea(bytes).into() } else { encode_as_text(bytes) };
        buffer.clear();
        match metadata {
            MetadataColumn::Topic => return Some(self.topic.name.as_str().into()),
            MetadataColumn::Deleted | MetadataColumn::Absent => return None,
            MetadataColumn::Key => return message.key.map(format_bytes),
            MetadataColumn::Aggregate => return message.aggregate.map(format_bytes),
            MetadataColumn::Value => return message.value.map(format_bytes),
            MetadataColumn::Partition => write_integer(buffer, message.partition),
            MetadataColumn::Offset => write_integer(buffer, message.offset),
            // An explicit offset saves the server a time zone lookup.
            MetadataColumn::Timestamp => {
                // An out-of-range timestamp from a producer must not reject its message, so it becomes `infinity`.
                let ticks = Some(message.timestamp?).filter(|value| *value <= MAX_MILLISECONDS).unwrap_or(i64::MAX);
                TimestampValue::from_ticks(ticks, 1000, reader.has_time_zone()).write(buffer);
            }
        }
        str::from_utf8(buffer).ok().map(Cow::Borrowed)
    }
}
