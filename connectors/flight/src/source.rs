//! A source for a table that a client has uploaded to the leader. The table's `query` key holds the upload's ticket.

use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_buffer::Buffer;
use arrow_ipc::reader::StreamDecoder;
use async_trait::async_trait;
use tailrace_codec::value::TimestampValue;
use tailrace_codec::{text, typed};
use tailrace_connector_api::{PlanContext, RowBatchStream, Source, TaskMeter, produce_batches};
use tailrace_model::{Error, LoadMode, Result, SourcePlan, StringList, TableSpec};
use tailrace_proto::internal::{FetchUploadRequest, UploadChunk};
use tailrace_proto::to_error;
use tonic::Streaming;

use crate::FlightService;

/// A client's batch may be its entire table, so it is converted to text in slices of this many rows.
const SLICE_ROWS: usize = 4096;

struct UploadReader {
    chunks: Streaming<UploadChunk>,
    decoder: StreamDecoder,
    unread: Buffer,
    received_bytes: u64,
    total_bytes: u64,
    total_rows: u64,
}

impl UploadReader {
    async fn open(service: &FlightService, ticket: &str) -> Result<Self> {
        let request = FetchUploadRequest { ticket: ticket.to_owned() };
        let mut leader = service.connect_to_leader().await?;
        let chunks = leader.internal.fetch_upload(request).await.map_err(to_error)?.into_inner();
        let decoder = StreamDecoder::new();
        Ok(Self { chunks, decoder, unread: Buffer::default(), received_bytes: 0, total_bytes: 0, total_rows: 0 })
    }

    /// Decodes more input. Returns `None` at the end of the upload, and `Some(None)` if no batch is complete yet.
    async fn decode_next(&mut self) -> Result<Option<Option<RecordBatch>>> {
        if self.unread.is_empty() {
            let Some(chunk) = self.chunks.message().await.map_err(to_error)? else {
                let error = Error::transient("the upload stream from the coordinator was truncated");
                return if self.received_bytes == self.total_bytes { Ok(None) } else { Err(error) };
            };
            self.received_bytes += chunk.bytes.len() as u64;
            self.total_bytes = chunk.total_bytes;
            self.total_rows = chunk.total_rows;
            self.unread = Buffer::from_vec(chunk.bytes);
        }
        let decoded = self.decoder.decode(&mut self.unread);
        decoded.map(Some).map_err(|error| Error::usage(format!("the rows are not valid Arrow data: {error}")))
    }
}

#[async_trait]
impl Source for FlightService {
    fn get_server_id(&self) -> String {
        crate::SCHEME.to_owned()
    }

    async fn plan_read(&mut self, table: &TableSpec, _: PlanContext<'_>) -> Result<SourcePlan> {
        let ticket = table.config.query.clone().unwrap_or_default();
        let key = StringList::as_slice_or_empty(&table.config.key).to_vec();
        let mut upload = UploadReader::open(self, &ticket).await?;
        while upload.decoder.schema().is_none() && upload.decode_next().await?.is_some() {}
        let schema = upload.decoder.schema().filter(|schema| !schema.fields().is_empty());
        let schema = schema.ok_or_else(|| Error::usage("the table has no columns"))?;
        let plan = typed::describe_fields(schema.fields().iter().map(|field| &**field))?;
        table.check_column_names(&plan.columns)?;
        if table.mode == LoadMode::Merge && key.is_empty() {
            return Err(Error::usage("`merge` needs a `key`"));
        }
        let snapshot_at = TimestampValue { has_zone: true, ..TimestampValue::now() }.to_text();
        let UploadReader { total_rows: expected_rows, total_bytes: expected_bytes, .. } = upload;
        Ok(SourcePlan { key, splits: vec![ticket], snapshot_at, expected_rows, expected_bytes, ..plan })
    }

    async fn read_split(&mut self, plan: &SourcePlan, index: usize, _: &Arc<TaskMeter>) -> Result<RowBatchStream> {
        let mut upload = UploadReader::open(self, &plan.splits[index]).await?;
        let schema = text::build_schema(&plan.columns);
        Ok(produce_batches(async move |mut sender| {
            while let Some(decoded) = upload.decode_next().await? {
                let Some(client_batch) = decoded else { continue };
                for start in (0..client_batch.num_rows()).step_by(SLICE_ROWS) {
                    let slice = client_batch.slice(start, SLICE_ROWS.min(client_batch.num_rows() - start));
                    for batch in typed::to_text_batches(&slice, schema.clone())? {
                        sender.send(batch).await;
                    }
                }
            }
            Ok(())
        }))
    }
}
