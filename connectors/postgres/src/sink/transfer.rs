//! Writes one stream of rows into one table, inside the caller's transaction.

use arrow_array::RecordBatch;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use tailrace_codec::text;
use tailrace_codec::text::native::{self, NativeType};
use tailrace_connector_api::{Changes, Reject, RejectBuffer, RowBatch, RowStream, failpoint};
use tailrace_model::{
    Error, ErrorKind, LoadPath, Result, RetryOptions, RowOverlap, SplitCommit, TypeFamily, truncate_text,
};

use super::detail::SinkDetail;
use super::ledger::Ledger;
use super::send::RowSender;
use super::stream::incoming_keys::{IncomingKeys, RemovedRowCounts};
use crate::client::{ServerResult, classify_error, is_data_error, strip_segment_suffix};
use crate::greenplum::doubles::add_guard_digits;
use crate::greenplum::segments::LARGE_LOAD_BYTES;

/// Rejects are buffered while a statement uses the connection. Above this size, the load is retried with bisection.
const MAX_BUFFERED_REJECT_BYTES: usize = 16 << 20;
/// If fewer bytes were read ahead, a second statement in binary format is not worth its cost.
const MIN_BINARY_COPY_BYTES: usize = 64 << 10;
/// Greenplum's coordinator, the bottleneck of `COPY`, handles each binary value, but each byte of text. Binary is
/// therefore faster there only from this mean size of a value.
const MIN_GREENPLUM_BINARY_VALUE_BYTES: usize = 32;

pub struct RowTransfer<'a> {
    sender: RowSender<'a>,
    rows: RowStream,
    pub bisects_rejects: bool,
    buffered_chunks: Vec<Bytes>,
    load_path: LoadPath,
    /// Set if `load_path` is [`LoadPath::Native`].
    native_types: Option<Vec<NativeType>>,
    pub rejects: RejectBuffer,
    /// Set for a stream, whose caller stores the rejects.
    pub changes: Option<&'a Changes>,
    pub removed: RemovedRowCounts,
    sent_row_count: u64,
}

impl<'a> RowTransfer<'a> {
    pub fn new(sender: RowSender<'a>, rows: RowStream, bisects_rejects: bool) -> Self {
        Self {
            sender,
            rows: RowStream { batches: rows.batches.fuse().boxed(), meter: rows.meter },
            bisects_rejects,
            buffered_chunks: Vec::new(),
            load_path: LoadPath::Copy,
            native_types: None,
            rejects: RejectBuffer::new(sender.plan),
            changes: None,
            removed: RemovedRowCounts::default(),
            sent_row_count: 0,
        }
    }

    /// Reads ahead to the end of the rows or `LARGE_LOAD_BYTES`, so that the load path does not depend on an estimate.
    pub async fn start(sender: RowSender<'a>, rows: RowStream, retry_options: RetryOptions) -> Result<Self> {
        let RowSender { client, segment_loader, plan, detail } = sender;
        let mut transfer = Self::new(sender, rows, retry_options.bisect_rejects);
        if plan.source.overlap == RowOverlap::Window && !plan.load.table.get_max_rejects().is_zero() {
            let rows = Ledger::new(client).list_rejected_rows(&detail.target.get_ledger_key(), &plan.load).await?;
            transfer.rejects.previously_rejected_rows.extend(rows);
        }
        if retry_options.bisect_rejects {
            return Ok(transfer);
        }
        let is_known_large =
            (plan.target.is_staged || plan.source.is_parallel_read) && plan.target.load_path != LoadPath::Copy;
        let read_ahead_limit = if client.is_greenplum && !is_known_large { LARGE_LOAD_BYTES } else { 1 };
        let mut buffered_bytes = 0;
        while buffered_bytes < read_ahead_limit
            && let Some(chunk) = transfer.next_chunk().await?
        {
            buffered_bytes += chunk.len();
            transfer.buffered_chunks.push(chunk);
        }
        let profile = detail.build_load_profile(&plan.load.table, is_known_large || buffered_bytes >= LARGE_LOAD_BYTES);
        let (load_path, note) = segment_loader.choose_load_path(client, profile).await?;
        transfer.rows.meter.add_notes(note);
        transfer.set_load_path(load_path).map(|()| transfer)
    }

    pub fn get_load_path(&self) -> LoadPath {
        self.load_path
    }

    /// Rows are read ahead as text, which takes a fraction of a batch's memory, so the native path encodes them again.
    pub fn set_load_path(&mut self, load_path: LoadPath) -> Result<()> {
        self.load_path = load_path;
        if load_path == LoadPath::Native {
            let columns = self.sender.parse_sent_columns();
            let types = columns.iter().map(|column| NativeType::from_data_type(&column.data_type));
            let types = self.native_types.insert(types.collect());
            let schema = text::build_schema(&columns);
            for chunk in self.buffered_chunks.iter_mut().filter(|chunk| !chunk.is_empty()) {
                *chunk = native::encode(&text::decode_batch(&schema, chunk.to_vec())?, types);
            }
        }
        Ok(())
    }

    /// Whether it is already known that there is no row at all.
    pub fn is_empty(&self) -> bool {
        !self.bisects_rejects && self.sent_row_count == 0 && self.rejects.count == 0
    }

    async fn next_batch(&mut self) -> Result<Option<RowBatch>> {
        let Some(mut row_batch) = self.rows.batches.try_next().await? else { return Ok(None) };
        row_batch.rejects.drain(..).try_for_each(|reject| self.rejects.add(reject))?;
        if self.sender.client.is_greenplum_6() {
            // A stream's keys are sent as text on the native path too.
            let is_scalar_text = self.load_path != LoadPath::Native || self.changes.is_some();
            let types = self.sender.plan.target.columns.iter().map(|target| &target.column.data_type).enumerate();
            let doubles = types.filter(|(_, data_type)| {
                data_type.get_family() == TypeFamily::Double && (data_type.is_array || is_scalar_text)
            });
            row_batch.batch = add_guard_digits(row_batch.batch, doubles.map(|(index, _)| index));
        }
        Ok(Some(row_batch))
    }

    /// Returns the next batch to send. It does not use the connection, which a statement may be holding.
    async fn next_batch_to_send(&mut self) -> Result<Option<RecordBatch>> {
        let batch = self.next_batch().await?.map(|row_batch| row_batch.batch);
        if self.changes.is_none() && self.rejects.buffered_bytes() > MAX_BUFFERED_REJECT_BYTES {
            return Err(Error::new(ErrorKind::ValueRejected, "many rows are being rejected"));
        }
        Ok(batch.inspect(|batch| self.sent_row_count += batch.num_rows() as u64))
    }

    async fn next_chunk(&mut self) -> Result<Option<Bytes>> {
        let batch = self.next_batch_to_send().await?;
        Ok(batch.map(|batch| self.sender.encode(&self.rows.meter, &batch, self.native_types.as_deref())))
    }

    pub async fn insert_into(&mut self, table: &str) -> Result<SplitCommit> {
        if self.bisects_rejects {
            while let Some(batch) = self.next_batch().await? {
                self.bisect_rejects(table, batch).await?;
                self.store_rejects().await?;
            }
        } else if self.deletes_rows() {
            // Each `DELETE` may scan the table, so all the batches share one.
            let mut batches = Vec::new();
            while let Some(batch) = self.next_batch().await? {
                batches.push(batch);
            }
            self.write_batches(table, &batches).await?.map_err(classify_insert_error)?;
        } else {
            while self.buffered_chunks.is_empty()
                && let Some(chunk) = self.next_chunk().await?
            {
                self.buffered_chunks.extend((!chunk.is_empty()).then_some(chunk));
            }
            let inserted_row_count = self.copy_in_binary(table).await? + self.send_remaining_chunks(table).await?;
            check_inserted_row_count(self.sender.detail, self.sent_row_count, inserted_row_count)?;
            self.store_rejects().await?;
        }
        Ok(SplitCommit { rows: self.sent_row_count, rejected: self.rejects.count, load_path: self.load_path })
    }

    fn deletes_rows(&self) -> bool {
        self.changes.is_some_and(|changes| super::stream::deletes_rows(self.sender.plan, changes))
    }

    /// Inserts `batches`, after deleting the rows that a stream's changes replace.
    async fn write_batches(&mut self, table: &str, batches: &[RowBatch]) -> Result<ServerResult<()>> {
        let sender = self.sender;
        let mut removed = self.removed;
        let mut rows: Vec<_> = batches.iter().map(|row_batch| row_batch.batch.clone()).collect();
        if self.deletes_rows() {
            let incoming_keys = IncomingKeys::new(sender, batches)?;
            match incoming_keys.apply(batches, &mut removed).await {
                Ok(remaining) => rows = remaining,
                Err(error) => return Ok(Err(error)),
            }
        }
        rows.retain(|batch| batch.num_rows() > 0);
        let row_count = rows.iter().map(|batch| batch.num_rows() as u64).sum();
        if row_count > 0 {
            let meter = self.rows.meter.clone();
            let native_types = self.native_types.as_deref();
            let chunks = stream::iter(rows).map(move |batch| Ok(sender.encode(&meter, &batch, native_types)));
            match sender.send(self.load_path, table, chunks.boxed()).await? {
                Ok(inserted_row_count) => check_inserted_row_count(sender.detail, row_count, inserted_row_count)?,
                Err(error) => return Ok(Err(error)),
            }
        }
        self.sent_row_count += row_count;
        self.removed = removed;
        Ok(Ok(()))
    }

    /// Sends the buffered chunks as text, then binary rows up to the first batch that must be sent as text, which is
    /// left in `buffered_chunks`. Triggers would observe the multiple statements, so a table with them gets only text.
    async fn copy_in_binary(&mut self, table: &str) -> Result<u64> {
        let sender = self.sender;
        let buffered_bytes: usize = self.buffered_chunks.iter().map(Bytes::len).sum();
        let value_count = self.sent_row_count as usize * sender.detail.columns.len();
        let is_faster = !sender.client.is_greenplum || buffered_bytes >= value_count * MIN_GREENPLUM_BINARY_VALUE_BYTES;
        if self.load_path != LoadPath::Copy
            || !is_faster
            || buffered_bytes < MIN_BINARY_COPY_BYTES
            || sender.detail.has_triggers()
        {
            return Ok(0);
        }
        let Some(formats) = sender.query_binary_formats(table).await? else { return Ok(0) };
        let chunks = stream::iter(std::mem::take(&mut self.buffered_chunks)).map(Ok).boxed();
        let text_row_count = sender.send(self.load_path, table, chunks).await?.map_err(classify_insert_error)?;
        let chunks = stream::try_unfold((self, formats), async |(transfer, formats)| {
            failpoint::reach("transfer.chunk").await?;
            let Some(batch) = transfer.next_batch_to_send().await? else { return Ok(None) };
            let meter = &transfer.rows.meter;
            let chunk = sender.encode_binary(meter, &batch, &formats);
            transfer.buffered_chunks.extend(chunk.is_none().then(|| sender.encode(meter, &batch, None)));
            Ok(chunk.map(|chunk| (chunk, (transfer, formats))))
        });
        Ok(text_row_count + sender.send_binary(table, chunks).await?.map_err(classify_insert_error)?)
    }

    /// If `buffered_chunks` is empty, the stream has ended.
    async fn send_remaining_chunks(&mut self, table: &str) -> Result<u64> {
        if self.buffered_chunks.is_empty() {
            return Ok(0);
        }
        let Self { sender, load_path, .. } = *self;
        let buffered_chunks = stream::iter(std::mem::take(&mut self.buffered_chunks)).map(Ok);
        let remaining_chunks = stream::try_unfold(self, async |transfer| {
            failpoint::reach("transfer.chunk").await?;
            Ok(transfer.next_chunk().await?.map(|chunk| (chunk, transfer)))
        });
        let chunks = buffered_chunks.chain(remaining_chunks).boxed();
        sender.send(load_path, table, chunks).await?.map_err(classify_insert_error)
    }

    async fn store_rejects(&mut self) -> Result<()> {
        if let Some(changes) = self.changes {
            return changes.source.check_rejects(self.rejects.count, self.rejects.example.as_deref());
        }
        let load = &self.sender.plan.load;
        let target = self.sender.detail.target.get_ledger_key();
        let common_values = [&*target, &load.run_id, &load.table.format_source_name(), &self.sender.plan.plan_id];
        Ledger::new(self.sender.client).insert_rejects(common_values, self.rejects.take()).await
    }

    /// Loads the valid rows of `batch`, halving each slice that the target rejects until the invalid rows are isolated.
    async fn bisect_rejects(&mut self, table: &str, batch: RowBatch) -> Result<()> {
        let RowSender { client, detail, .. } = self.sender;
        let mut pending_slices = vec![batch];
        while let Some(slice) = pending_slices.pop() {
            let row_count = slice.batch.num_rows();
            client.execute_batch("SAVEPOINT sift").await?;
            let error = match self.write_batches(table, std::slice::from_ref(&slice)).await? {
                Ok(()) => {
                    client.execute_batch("RELEASE sift").await?;
                    continue;
                }
                Err(error) if is_data_error(&error) => error,
                Err(error) => return Err(classify_error(error)),
            };
            client.execute_batch("ROLLBACK TO sift;RELEASE sift").await?;
            if row_count > 1 {
                pending_slices.extend([slice.slice(row_count / 2..row_count), slice.slice(0..row_count / 2)]);
            } else {
                let (column, reason) = find_error_column(&error, detail);
                self.rejects.add(match self.changes {
                    Some(changes) => changes.source.build_reject(&slice.changes[0], column, &reason),
                    None => Reject::new(&slice.batch, 0, &self.sender.plan.source.key, column, reason),
                })?;
                if let Some(changes) = self.changes {
                    changes.source.check_rejects(self.rejects.count, self.rejects.example.as_deref())?;
                }
            }
        }
        Ok(())
    }
}

/// A trigger may skip rows. Without one, a different count means that rows were lost in transit.
fn check_inserted_row_count(detail: &SinkDetail, sent: u64, inserted: u64) -> Result<()> {
    if inserted != sent && !detail.has_triggers() {
        return Err(Error::transient(format!("{sent} rows were sent, and the target inserted {inserted}")));
    }
    Ok(())
}

/// Returns the column that a single-row `error` refers to, and the error message.
fn find_error_column(error: &tokio_postgres::Error, detail: &SinkDetail) -> (Option<String>, String) {
    let Some(database_error) = error.as_db_error() else { return (None, error.to_string()) };
    // The server names the column in its context line, whatever its language, as `..., column NAME: "value"`.
    let context = database_error.where_().unwrap_or_default().lines().last().unwrap_or_default();
    let context = context.split(": \"").next().unwrap_or_default();
    let names = detail.columns.iter().map(|(name, _)| name.as_str());
    let context_column = names.filter(|name| context.ends_with(&format!(" {name}"))).max_by_key(|name| name.len());
    let message = truncate_text(strip_segment_suffix(database_error.message()), 300);
    (database_error.column().or(context_column).map(str::to_owned), message)
}

/// A data error triggers a retry with bisection, which finds the invalid row.
pub fn classify_insert_error(error: tokio_postgres::Error) -> Error {
    let is_rejected = is_data_error(&error);
    let error = classify_error(error);
    if is_rejected { error.with_kind(ErrorKind::ValueRejected) } else { error }
}
