//! Encodes rows as text, native values or binary `COPY`, and sends them to a table in one statement.

use std::collections::HashMap;

use arrow_array::RecordBatch;
use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use tailrace_codec::text;
use tailrace_codec::text::binary::{self, BinaryType};
use tailrace_codec::text::native::{self, NativeType};
use tailrace_connector_api::TaskMeter;
use tailrace_model::{Column, DataType, LoadPath, Plan, Result, quote_identifiers, quote_literal};
use tokio_postgres::types::Type;

use super::detail::SinkDetail;
use crate::client::{Client, TextRow};
use crate::greenplum::segments::{ExternalTableMethod, NATIVE_FORMAT, SegmentLoader, TEXT_FORMAT};
use crate::load_method::{Chunks, CopyMethod, InsertResult, LoadMethod};

#[derive(Clone, Copy)]
pub struct RowSender<'a> {
    pub client: &'a Client,
    pub segment_loader: &'a SegmentLoader,
    pub plan: &'a Plan,
    pub detail: &'a SinkDetail,
}

impl RowSender<'_> {
    /// Encodes `batch` as native rows if there are `native_types`, and otherwise as text.
    pub fn encode(&self, meter: &TaskMeter, batch: &RecordBatch, native_types: Option<&[NativeType]>) -> Bytes {
        let chunk = meter.measure_worker_time(|| match (self.append_constant_columns(batch), native_types) {
            (batch, Some(native_types)) => native::encode(&batch, native_types),
            (batch, None) => text::encode(&batch),
        });
        meter.record_rows(0, chunk.len());
        chunk
    }

    /// Returns the sent columns. The name of a custom type may not parse, and such a type is not interpreted.
    pub fn parse_sent_columns(&self) -> Vec<Column> {
        let parse_type = |sql_type: String| sql_type.parse().unwrap_or_else(|_| DataType::from_name("unknown"));
        let columns = self.detail.list_sent_columns().into_iter();
        columns.map(|(name, sql_type)| Column::new(name, parse_type(sql_type))).collect()
    }

    pub fn encode_binary(&self, meter: &TaskMeter, batch: &RecordBatch, formats: &[BinaryType]) -> Option<Bytes> {
        let chunk = meter.measure_worker_time(|| binary::encode(&self.append_constant_columns(batch), formats));
        chunk.inspect(|chunk| meter.record_rows(0, chunk.len()))
    }

    fn append_constant_columns(&self, batch: &RecordBatch) -> RecordBatch {
        match &self.detail.constants[batch.num_columns() - self.plan.target.columns.len()..] {
            [] => batch.clone(),
            constants => text::append_constant_columns(batch, constants.iter().map(|value| ("", value.as_deref()))),
        }
    }

    /// Returns the binary format of each column, if all have one. The server cannot detect a wrong format of the same
    /// size, so the column types are read from `table` while it is locked.
    pub async fn query_binary_formats(&self, table: &str) -> Result<Option<Vec<BinaryType>>> {
        let relation = quote_literal(table);
        let query = format!("SELECT attname, atttypid FROM pg_attribute WHERE attrelid = {relation}::regclass");
        let read_type = |row: &TextRow| Ok((row.get_text("attname"), row.get_number("atttypid")?));
        let oids: HashMap<_, u32> = self.client.query(&query).await?.iter().map(read_type).collect::<Result<_>>()?;
        let formats = self.detail.list_sent_columns().into_iter().map(|(name, _)| get_binary_format(*oids.get(&name)?));
        Ok(formats.collect::<Option<_>>().filter(|_| self.client.has_integer_datetimes))
    }

    pub async fn send(&self, load_path: LoadPath, table: &str, chunks: Chunks<'_>) -> Result<InsertResult> {
        let loader = self.segment_loader;
        let method: &dyn LoadMethod = match load_path {
            LoadPath::Native => &ExternalTableMethod { loader, format: NATIVE_FORMAT },
            LoadPath::Segments => &ExternalTableMethod { loader, format: TEXT_FORMAT },
            LoadPath::Auto | LoadPath::Copy => &CopyMethod,
        };
        method.insert(self.client, table, &self.detail.list_sent_columns(), chunks).await
    }

    pub async fn send_binary(&self, table: &str, chunks: impl Stream<Item = Result<Bytes>>) -> Result<InsertResult> {
        let framed_chunks = stream::iter([Ok(binary::HEADER)]).chain(chunks).chain(stream::iter([Ok(binary::TRAILER)]));
        let names = quote_identifiers(self.detail.list_sent_columns().iter().map(|(name, _)| name));
        self.client.copy_in(&format!("COPY {table} ({names}) FROM STDIN (FORMAT binary)"), framed_chunks).await
    }
}

fn get_binary_format(type_oid: u32) -> Option<BinaryType> {
    Some(match Type::from_oid(type_oid)? {
        Type::BOOL => BinaryType::Boolean,
        Type::INT2 => BinaryType::Smallint,
        Type::INT4 => BinaryType::Integer,
        Type::INT8 => BinaryType::Bigint,
        Type::FLOAT4 => BinaryType::Real,
        Type::FLOAT8 => BinaryType::Double,
        Type::NUMERIC => BinaryType::Numeric,
        Type::DATE => BinaryType::Date,
        Type::TIME => BinaryType::Time,
        Type::TIMESTAMP => BinaryType::Timestamp { is_zoned: false },
        Type::TIMESTAMPTZ => BinaryType::Timestamp { is_zoned: true },
        Type::UUID => BinaryType::Uuid,
        Type::BYTEA => BinaryType::Bytes,
        Type::TEXT | Type::VARCHAR | Type::BPCHAR | Type::JSON => BinaryType::Text,
        Type::JSONB => BinaryType::Jsonb,
        _ => return None,
    })
}
