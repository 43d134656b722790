//! Reads Parquet. Fetches only the needed columns, from the row groups that can match `where`.

mod calendar;
mod int96;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, ListArray, NullArray, RecordBatch, StringArray};
use arrow_schema::{DataType as Arrow, Field, Schema, TimeUnit};
use async_trait::async_trait;
use bytes::Bytes;
use calendar::SparkCalendar;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata as ArrowMetadata, ArrowReaderOptions};
use parquet::arrow::async_reader::AsyncFileReader;
use parquet::arrow::{ParquetRecordBatchStreamBuilder, ProjectionMask};
use parquet::basic::Type as Physical;
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::metadata::{FileMetaData, ParquetMetaData, ParquetMetaDataReader, RowGroupMetaData as RowGroup};
use tailrace_codec::{text, typed};
use tailrace_model::{Column, DataType, Error, Result, SelectList, TypeFamily};

use super::output::ReaderOutput;
use super::{
    FileFormat, FileInfo, FileRange, FileReadPlan, InferredSchema, ReadColumn, ReadContext, SharedSource, find_column,
    find_name_index,
};

const FOOTER_PREFETCH_BYTES: usize = 64 << 10;
const MAX_CONCURRENT_FETCHES: usize = 8;
const BATCH_BYTES: i64 = 1 << 20;
/// Lower bound for the estimated text size of a value, because encoded values are smaller than their text.
const TEXT_BYTES_PER_VALUE: u64 = 8;

type ParquetFuture<'a, T> = BoxFuture<'a, ParquetResult<T>>;

#[derive(Clone)]
struct VersionedFileReader(SharedSource, FileInfo);

impl AsyncFileReader for VersionedFileReader {
    fn get_bytes(&mut self, range: Range<u64>) -> ParquetFuture<'_, Bytes> {
        self.get_byte_ranges(vec![range]).map(|fetched| Ok(fetched?.remove(0))).boxed()
    }

    fn get_byte_ranges(&mut self, ranges: Vec<Range<u64>>) -> ParquetFuture<'_, Vec<Bytes>> {
        let Self(store, file) = &*self;
        let fetches = stream::iter(ranges).map(move |range| async move {
            if range.is_empty() { Ok(Bytes::new()) } else { store.read_range(file, range).await }
        });
        let fetches = fetches.buffered(MAX_CONCURRENT_FETCHES);
        fetches.map_err(|error| ParquetError::External(error.into())).try_collect().boxed()
    }

    fn get_metadata<'a>(&'a mut self, _: Option<&'a ArrowReaderOptions>) -> ParquetFuture<'a, Arc<ParquetMetaData>> {
        let size = self.1.size;
        let reader = ParquetMetaDataReader::new().with_prefetch_hint(Some(FOOTER_PREFETCH_BYTES));
        reader.load_and_finish(self, size).map(|metadata| metadata.map(Arc::new)).boxed()
    }
}

fn convert_parquet_error(error: impl Into<ParquetError>) -> Error {
    match &error.into() {
        ParquetError::External(cause) if let Some(original) = cause.downcast_ref::<Error>() => original.clone(),
        error => Error::permanent(format!("it cannot be read as Parquet: {error}")),
    }
}

/// The parquet crate validates only some offsets and sizes in the footer, and can panic on the others.
fn is_valid_row_group(group: &RowGroup, file_bytes: u64) -> bool {
    let is_in_file = group.columns().iter().all(|chunk| {
        let start = u64::try_from(chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset()));
        matches!((start, u64::try_from(chunk.compressed_size())), (Ok(start), Ok(length)) if start + length <= file_bytes)
    });
    // The column chunks of an empty row group are never read.
    group.total_byte_size() >= 0 && (group.num_rows() == 0 || (group.num_rows() > 0 && is_in_file))
}

async fn load_metadata(store: &SharedSource, file: &FileInfo) -> Result<ArrowMetadata> {
    let mut file_reader = VersionedFileReader(store.clone(), file.clone());
    let loaded = ArrowMetadata::load_async(&mut file_reader, ArrowReaderOptions::new()).await;
    let mut metadata = loaded.map_err(convert_parquet_error)?;
    let footer = metadata.metadata().file_metadata();
    let groups = metadata.metadata().row_groups();
    if let Some(index) = groups.iter().position(|group| !is_valid_row_group(group, file.size)) {
        return Err(Error::permanent(format!(
            "it cannot be read as Parquet: its footer is damaged, and gives row group {index} an impossible offset or size"
        )));
    }
    // The parquet crate reads at most the footer's total row count, which some writers leave at 0.
    let row_count = groups.iter().map(RowGroup::num_rows).fold(0, i64::saturating_add);
    if row_count != footer.num_rows() {
        let writer = footer.created_by().map(str::to_owned);
        let entries = footer.key_value_metadata().cloned();
        let orders = footer.column_orders().cloned();
        let footer = FileMetaData::new(footer.version(), row_count, writer, entries, footer.schema_descr_ptr(), orders);
        let corrected = Arc::new(ParquetMetaData::new(footer, groups.to_vec()));
        metadata = ArrowMetadata::try_new(corrected, ArrowReaderOptions::new()).map_err(convert_parquet_error)?;
    }
    with_int96_unit(&metadata, TimeUnit::Microsecond)
}

fn with_int96_unit(metadata: &ArrowMetadata, unit: TimeUnit) -> Result<ArrowMetadata> {
    let leaf_types: Vec<_> = metadata.parquet_schema().columns().iter().map(|leaf| leaf.physical_type()).collect();
    if !leaf_types.contains(&Physical::INT96) {
        return Ok(metadata.clone());
    }
    let mut leaf_types = leaf_types.into_iter();
    let fields = metadata.schema().fields().iter();
    let fields: Vec<_> = fields.map(|field| int96::with_unit(field, unit, &mut leaf_types)).collect();
    let options = ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields)));
    ArrowMetadata::try_new(metadata.metadata().clone(), options).map_err(convert_parquet_error)
}

fn list_column_names(metadata: &ArrowMetadata, read_plan: &FileReadPlan) -> Result<Vec<String>> {
    read_plan.rename_columns(metadata.schema().fields().iter().map(|field| field.name().clone()).collect())
}

/// Impala and old Hive versions write unannotated strings, so a binary `field` is text if `column_type` is text.
fn is_unannotated_text(field: &Field, column_type: &DataType) -> bool {
    let is_binary = match field.data_type() {
        Arrow::List(item) => column_type.is_array && *item.data_type() == Arrow::Binary,
        arrow_type => !column_type.is_array && *arrow_type == Arrow::Binary,
    };
    is_binary && column_type.get_element_type().is_text()
}

fn decode_text(array: &ArrayRef) -> Option<ArrayRef> {
    let Some(list) = array.as_list_opt::<i32>() else {
        return Some(Arc::new(StringArray::try_from_binary(array.as_binary::<i32>().clone()).ok()?));
    };
    let item = Arc::new(Field::new_list_field(Arrow::Utf8, true));
    Some(Arc::new(ListArray::new(item, list.offsets().clone(), decode_text(list.values())?, list.nulls().cloned())))
}

pub struct Parquet;

#[async_trait]
impl FileFormat for Parquet {
    async fn infer_schema(&self, context: ReadContext<'_>, schema: &mut InferredSchema) -> Result<()> {
        let ReadContext { store, read_plan, file } = context;
        let metadata = load_metadata(store, file).await?;
        let names = list_column_names(&metadata, read_plan)?;
        let schema_indexes = schema.register_columns(&names)?;
        for ((name, field), index) in names.iter().zip(metadata.schema().fields()).zip(schema_indexes) {
            if field.data_type().is_null() {
                continue;
            }
            let is_excluded = match (&read_plan.config.select, &read_plan.config.columns) {
                (Some(SelectList::Columns(selected)), _) => find_name_index(selected, name).is_none(),
                (_, Some(configured)) => find_name_index(configured.keys(), name).is_none(),
                _ => false,
            };
            let description = match typed::describe_fields([field.as_ref()]) {
                Err(_) if is_excluded => continue,
                description => description?,
            };
            let mut file_type = description.columns[0].data_type.clone();
            let expected_column = find_column(&read_plan.expected_columns, name);
            if expected_column.is_some_and(|column| is_unannotated_text(field, &column.data_type)) {
                file_type = DataType { is_array: file_type.is_array, ..DataType::from_name("text") };
            }
            schema.columns[index] = Some(match &schema.columns[index] {
                None => file_type,
                Some(current) if current.can_represent(&file_type) => current.clone(),
                Some(current) => current.find_wider_type(&file_type).unwrap_or_else(|| DataType::from_name("text")),
            });
            if !description.unvalidated_columns.is_empty() && !schema.unchecked_columns.contains(name) {
                schema.unchecked_columns.push(name.clone());
            }
        }
        let groups = metadata.metadata().row_groups();
        let row_count = groups.iter().map(|group| group.num_rows() as u64).sum::<u64>();
        let encoded_bytes = groups.iter().map(|group| group.total_byte_size() as u64).sum::<u64>();
        schema.row_count += row_count;
        schema.text_bytes += encoded_bytes.max(row_count * names.len() as u64 * TEXT_BYTES_PER_VALUE);
        schema.stored_bytes += file.size;
        Ok(())
    }

    async fn read_range(&self, context: ReadContext<'_>, range: &FileRange, output: &mut ReaderOutput) -> Result<()> {
        let ReadContext { store, read_plan, file } = context;
        let metadata = load_metadata(store, file).await?;
        let file_reader = VersionedFileReader(store.clone(), file.clone());
        let columns = read_plan.list_columns();
        let file_indexes = read_plan.resolve_column_indexes(&list_column_names(&metadata, read_plan)?)?;
        for (index, Column { name, data_type }) in file_indexes.iter().zip(&columns) {
            let Some(field) = index.map(|index| metadata.schema().field(index)) else { continue };
            if field.data_type().is_null() || is_unannotated_text(field, data_type) {
                continue;
            }
            let description = typed::describe_fields([field])?;
            let file_type = &description.columns[0].data_type;
            let needs_check = !description.unvalidated_columns.is_empty();
            if !data_type.can_represent(file_type) || (needs_check && !read_plan.unchecked_columns.contains(name)) {
                let reason = format!("its column \"{name}\" is {file_type}, and {data_type} in other files");
                return Err(read_plan.build_sample_mismatch_error(reason));
            }
        }
        let read_bounds = |group: &RowGroup, index: usize| {
            let file_index = file_indexes[index].filter(|_| !read_plan.path_columns.contains(&columns[index].name))?;
            read_min_max(&metadata, file_index, &columns[index], group)
        };
        let groups = metadata.metadata().row_groups();
        let get_start = |group: &RowGroup| group.columns().first().map(|first| first.byte_range().0);
        let is_in_range = |group: &RowGroup| get_start(group).is_some_and(|start| range.byte_range.contains(&start));
        let group_indexes = Vec::from_iter((0..groups.len()).filter(|index| {
            let group = &groups[*index];
            group.num_rows() > 0 && is_in_range(group) && output.filter.may_match(|column| read_bounds(group, column))
        }));
        let row_groups = group_indexes.iter().map(|index| &groups[*index]);
        let max_row_bytes = row_groups.map(|group| group.total_byte_size() / group.num_rows()).max().unwrap_or(1);

        // The reader returns the columns in file order.
        let projected_indexes = Vec::from_iter(BTreeSet::from_iter(file_indexes.iter().flatten().copied()));
        let mask = ProjectionMask::roots(metadata.parquet_schema(), projected_indexes.iter().copied());
        // A top-level column is included if it has an INT96 at any depth.
        let leaves = metadata.parquet_schema();
        let indexes = (0..leaves.num_columns()).filter(|leaf| leaves.column(*leaf).physical_type() == Physical::INT96);
        let int96_columns = BTreeSet::from_iter(indexes.map(|leaf| leaves.get_column_root_idx(leaf)));
        let calendar = SparkCalendar::from_metadata(metadata.metadata().file_metadata());
        let trims_times = read_plan.config.trim_times == Some(true);
        for root_index in projected_indexes.iter().filter(|root_index| int96_columns.contains(root_index)) {
            check_int96_lossless(&file_reader, &metadata, *root_index, &group_indexes, trims_times).await?;
        }
        let prepare_column = |batch: &RecordBatch, file_index: Option<usize>, Column { name, data_type }: &Column| {
            let Some(file_index) = file_index else {
                let nulls: ArrayRef = Arc::new(NullArray::new(batch.num_rows()));
                return Ok((Field::new(name, Arrow::Null, true), nulls));
            };
            let file_column = metadata.schema().field(file_index);
            let array = batch.column(projected_indexes.partition_point(|other| *other < file_index));
            let array = match is_unannotated_text(file_column, data_type) {
                true => decode_text(array)
                    .ok_or("is binary and not UTF-8, so it does not fit a text column; make that bytea"),
                false => calendar.rebase_array(array, int96_columns.contains(&file_index)).ok_or(
                    "has a time before 1900 in Spark's legacy calendar, which depends on the writer's time zone; \
                 rewrite the file with Spark's rebase mode CORRECTED",
                ),
            };
            let array = array.map_err(|reason| Error::permanent(format!("its column \"{name}\" {reason}")))?;
            Ok::<_, Error>((file_column.clone().with_data_type(array.data_type().clone()), array))
        };
        let batch_size = (BATCH_BYTES / max_row_bytes.max(1)).clamp(1, 8192) as usize;
        let reader = ParquetRecordBatchStreamBuilder::new_with_metadata(file_reader, metadata.clone());
        let reader = reader.with_projection(mask).with_row_groups(group_indexes).with_batch_size(batch_size);
        let mut batches = reader.build().map_err(convert_parquet_error)?;
        let schema = text::build_schema(&columns);
        while let Some(batch) = batches.try_next().await.map_err(convert_parquet_error)? {
            let pairs = file_indexes.iter().zip(&columns).map(|(index, column)| prepare_column(&batch, *index, column));
            let (fields, arrays): (Vec<_>, Vec<_>) = pairs.collect::<Result<_>>()?;
            let batch = RecordBatch::try_new(Arc::new(Schema::new(fields)), arrays).map_err(convert_parquet_error)?;
            for batch in typed::to_text_batches(&batch, schema.clone())? {
                output.send_batch(batch).await?;
            }
        }
        Ok(())
    }

    fn has_schema(&self) -> bool {
        true
    }

    fn needs_value_check(&self, column: &ReadColumn, schema: &InferredSchema) -> bool {
        find_name_index(&schema.unchecked_columns, &column.column.name).is_some()
    }
}

/// No single time unit represents every INT96 value, so the column is also read as seconds and as nanoseconds to check
/// that microseconds are lossless.
async fn check_int96_lossless(
    file_reader: &VersionedFileReader,
    metadata: &ArrowMetadata,
    root_index: usize,
    row_group_indexes: &[usize],
    trims_times: bool,
) -> Result<()> {
    // Whole columns are read, since a map's values cannot be read without its keys.
    let open_stream = |unit| {
        let mask = ProjectionMask::roots(metadata.parquet_schema(), [root_index]);
        let metadata = with_int96_unit(metadata, unit)?;
        let reader = ParquetRecordBatchStreamBuilder::new_with_metadata(file_reader.clone(), metadata);
        reader.with_projection(mask).with_row_groups(row_group_indexes.to_vec()).build().map_err(convert_parquet_error)
    };
    let overflows_microseconds = |seconds: i64, _: i64| seconds.unsigned_abs() >= i64::MAX as u64 / 1_000_000;
    let has_nanoseconds =
        |seconds: i64, nanoseconds: i64| nanoseconds.wrapping_sub(seconds.wrapping_mul(1_000_000_000)) % 1000 != 0;
    let mut pairs = open_stream(TimeUnit::Second)?.zip(open_stream(TimeUnit::Nanosecond)?);
    while let Some((seconds, nanoseconds)) = pairs.next().await {
        let seconds = seconds.map_err(convert_parquet_error)?;
        let nanoseconds = nanoseconds.map_err(convert_parquet_error)?;
        let any_matches = |is_lossy| int96::any_timestamp_matches(seconds.column(0), nanoseconds.column(0), is_lossy);
        let reason = if any_matches(overflows_microseconds) {
            "has a time that is out of range"
        } else if !trims_times && any_matches(has_nanoseconds) {
            "has nanoseconds, which would be lost; `trim_times` allows that"
        } else {
            continue;
        };
        let name = metadata.schema().field(root_index).name();
        return Err(Error::permanent(format!("its column \"{name}\" {reason}")));
    }
    Ok(())
}

/// Returns the minimum and maximum of `column` in `group`, unless they are missing or are ordered unlike in `where`.
fn read_min_max(metadata: &ArrowMetadata, index: usize, column: &Column, group: &RowGroup) -> Option<(String, String)> {
    let field = metadata.schema().field(index);
    let footer = metadata.metadata().file_metadata();
    let family = typed::describe_fields([field]).ok()?.columns.pop()?.data_type.get_family();
    // Float statistics exclude NaN. Parquet orders JSON, intervals and tagged columns differently from `where`.
    let is_ordered = match family {
        _ if family != column.data_type.get_family() => false,
        TypeFamily::Real | TypeFamily::Double | TypeFamily::Json | TypeFamily::Other => false,
        TypeFamily::Date | TypeFamily::Timestamp { .. } => !SparkCalendar::from_metadata(footer).is_legacy(),
        _ => true,
    };
    let statistics = StatisticsConverter::try_new(field.name(), metadata.schema(), metadata.parquet_schema()).ok();
    let statistics = statistics.filter(|_| is_ordered && !field.metadata().contains_key(text::TYPE_TAG))?;
    let statistics = statistics.with_column_orders(footer.column_orders().map(Vec::as_slice));
    let format_value = |values: ArrayRef| {
        typed::format_array_value(&field.clone().with_data_type(values.data_type().clone()), &values, 0)
    };
    format_value(statistics.row_group_mins([group]).ok()?).zip(format_value(statistics.row_group_maxes([group]).ok()?))
}
