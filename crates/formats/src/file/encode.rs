//! Encodes one output file, in any format.

use arrow_array::{Array, RecordBatch};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression as Codec;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use serde::{Deserialize, Serialize};
use tailrace_codec::typed::TypedBatchConverter;
use tailrace_codec::{json, text, value};
use tailrace_connector_api::{Reject, RowBatch};
use tailrace_model::{Column, Compression, Error, Format, Plan, Result, TypeFamily};

use super::type_check::{ColumnTypeChecker, needs_type_check};

/// Dictionary page limit. A larger dictionary saves little space and has slow lookups.
const DICTIONARY_BYTES: usize = 64 << 10;

/// How the files are written.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct FileSpec {
    pub format: Format,
    /// Only for CSV, like `header`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delimiter: Option<char>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub header: Option<bool>,
    pub columns: Vec<Column>,
}

pub struct FileEncoder<'a> {
    file_spec: &'a FileSpec,
    families: Vec<TypeFamily>,
    type_checker: ColumnTypeChecker<'a>,
    parquet: Option<(TypedBatchConverter, ArrowWriter<Vec<u8>>)>,
    text_buffer: Vec<u8>,
}

fn convert_parquet_error(error: parquet::errors::ParquetError) -> Error {
    Error::permanent(format!("cannot write Parquet: {error}"))
}

impl<'a> FileEncoder<'a> {
    pub fn new(file_spec: &'a FileSpec, compression: Compression, plan: &'a Plan) -> Result<Self> {
        let key = &plan.source.key;
        let FileSpec { format, columns, .. } = file_spec;
        let type_checker = ColumnTypeChecker::new(columns, |column| needs_type_check(column, *format, plan), key);
        let families = columns.iter().map(|column| super::get_scalar_family(&column.data_type)).collect();
        let mut encoder = Self { file_spec, families, type_checker, parquet: None, text_buffer: Vec::new() };
        if *format == Format::Parquet {
            let codec = match compression {
                Compression::None => Codec::UNCOMPRESSED,
                Compression::Snappy => Codec::SNAPPY,
                Compression::Gzip => Codec::GZIP(Default::default()),
                Compression::Zstd => Codec::ZSTD(Default::default()),
            };
            let builder = WriterProperties::builder().set_statistics_enabled(EnabledStatistics::Chunk);
            let properties = builder.set_compression(codec).set_dictionary_page_size_limit(DICTIONARY_BYTES).build();
            let converter = TypedBatchConverter::new(columns, key);
            let writer = ArrowWriter::try_new(Vec::new(), converter.schema.clone(), Some(properties));
            encoder.parquet = Some((converter, writer.map_err(convert_parquet_error)?));
        } else if file_spec.header == Some(true) {
            encoder.write_delimited_row(columns.iter().map(|column| (Some(column.name.as_str()), TypeFamily::Text)));
        }
        Ok(encoder)
    }

    /// Returns the encoded bytes that are ready to upload, and the rejects for rows that the format cannot represent.
    pub fn encode_batch(&mut self, batch: RecordBatch, row_group_bytes: usize) -> (Result<Vec<u8>>, Vec<Reject>) {
        let checked = self.type_checker.check_batch(&batch);
        if let Some((converter, writer)) = &mut self.parquet {
            let (typed_batch, rejects) = converter.convert(checked);
            let mut result = writer.write(&typed_batch);
            if result.is_ok() && writer.memory_size() > row_group_bytes {
                result = writer.flush();
            }
            return (result.map_err(convert_parquet_error).map(|()| std::mem::take(writer.inner_mut())), rejects);
        }
        let RowBatch { batch, rejects, .. } = checked;
        let columns = text::get_columns(&batch);
        let families = self.families.clone();
        for row in 0..batch.num_rows() {
            let values = columns.iter().map(|values| values.is_valid(row).then(|| values.value(row)));
            let values = values.zip(families.iter().copied());
            match self.file_spec.format {
                Format::Csv => self.write_delimited_row(values),
                Format::Jsonl => self.write_json_row(values),
                Format::Parquet => unreachable!("`self.parquet` encodes Parquet"),
            }
        }
        (Ok(std::mem::take(&mut self.text_buffer)), rejects)
    }

    fn write_json_row<'v>(&mut self, values: impl Iterator<Item = (Option<&'v str>, TypeFamily)>) {
        for (index, ((value, family), column)) in values.zip(&self.file_spec.columns).enumerate() {
            self.text_buffer.push(if index == 0 { b'{' } else { b',' });
            json::write_name(&mut self.text_buffer, &column.name);
            json::write_value(&mut self.text_buffer, value, family);
        }
        self.text_buffer.extend_from_slice(b"}\n");
    }

    /// Returns the remaining bytes, including any footer.
    pub fn finish(self) -> Result<Vec<u8>> {
        self.parquet.map_or(Ok(self.text_buffer), |(_, writer)| writer.into_inner().map_err(convert_parquet_error))
    }

    fn write_delimited_row<'v>(&mut self, values: impl Iterator<Item = (Option<&'v str>, TypeFamily)>) {
        let delimiter = self.file_spec.delimiter.unwrap_or(',') as u8;
        // Readers trim spaces, and PostgreSQL treats `\.` as the end-of-data marker.
        let needs_no_quotes = |value: &str| {
            !(value.is_empty() || value == "\\." || value.starts_with([' ', '\t', '\u{feff}']) || value.ends_with(' '))
                && value.bytes().all(|byte| byte != delimiter && !matches!(byte, b'"' | b'\n' | b'\r'))
        };
        let buffer = &mut self.text_buffer;
        for (value, family) in values {
            let flag = value.filter(|_| family == TypeFamily::Boolean).and_then(value::parse_boolean);
            match value {
                None => {}
                _ if let Some(flag) = flag => buffer.extend_from_slice(if flag { b"true" } else { b"false" }),
                Some(value) if needs_no_quotes(value) => buffer.extend_from_slice(value.as_bytes()),
                Some(value) => buffer.extend_from_slice(format!("\"{}\"", value.replace('"', "\"\"")).as_bytes()),
            }
            buffer.push(delimiter);
        }
        buffer.pop();
        buffer.push(b'\n');
    }
}
