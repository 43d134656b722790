//! Tables uploaded by Flight clients, buffered as Arrow IPC streams until their loads finish. A load therefore starts
//! only when its table is complete, and can re-read it on a retry.

use std::collections::HashMap;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use arrow_flight::FlightData;
use arrow_ipc::writer::{EncodedData, write_message};
use futures::{Stream, StreamExt, stream};
use tailrace_model::{Error, Result};
use tailrace_proto::internal::UploadChunk;

const MAX_TOTAL_BYTES: u64 = 16 << 30;
const CHUNK_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub struct UploadRegistry {
    by_ticket: Mutex<HashMap<String, Weak<Upload>>>,
    total_bytes: Arc<AtomicU64>,
}

pub struct Upload {
    /// An anonymous file, which the operating system deletes however the process exits.
    file: Arc<std::fs::File>,
    size_bytes: u64,
    row_count: u64,
    registry_bytes: Arc<AtomicU64>,
}

fn storage_error(error: impl std::fmt::Display) -> Error {
    Error::permanent(format!("the coordinator cannot store the rows in its temporary directory: {error}"))
}

impl UploadRegistry {
    pub fn create_upload(&self) -> Result<Upload> {
        let file = Arc::new(tempfile::tempfile().map_err(storage_error)?);
        Ok(Upload { file, size_bytes: 0, row_count: 0, registry_bytes: self.total_bytes.clone() })
    }

    /// Workers can read `upload` by `ticket` until the returned `Arc` is dropped.
    pub fn register_upload(&self, ticket: String, upload: Upload) -> Result<Arc<Upload>> {
        let upload = Arc::new(upload);
        let mut by_ticket = self.by_ticket.lock().unwrap_or_else(PoisonError::into_inner);
        by_ticket.retain(|_, upload| upload.strong_count() > 0);
        if by_ticket.contains_key(&ticket) {
            return Err(Error::usage("a write with this run id is in progress"));
        }
        by_ticket.insert(ticket, Arc::downgrade(&upload));
        Ok(upload)
    }

    pub fn read_upload(&self, ticket: &str) -> Result<impl Stream<Item = Result<UploadChunk>> + use<>> {
        let upload = self.by_ticket.lock().unwrap_or_else(PoisonError::into_inner).get(ticket).and_then(Weak::upgrade);
        let message = "the coordinator no longer has the rows; write them again with the same run_id";
        let upload = upload.ok_or_else(|| Error::permanent(message))?;
        let Upload { size_bytes: total_bytes, row_count: total_rows, .. } = *upload;
        let file = upload.file.clone();
        Ok(stream::iter((0..total_bytes).step_by(CHUNK_BYTES as usize)).then(move |start| {
            let file = file.clone();
            let mut bytes = vec![0; CHUNK_BYTES.min(total_bytes - start) as usize];
            run_blocking_io(move || {
                file.read_exact_at(&mut bytes, start).map(|()| UploadChunk { bytes, total_bytes, total_rows })
            })
        }))
    }
}

async fn run_blocking_io<T: Send + 'static>(operation: impl FnOnce() -> io::Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(operation).await.map_err(storage_error)?.map_err(storage_error)
}

impl Upload {
    pub async fn append_message(&mut self, FlightData { data_header, data_body, .. }: FlightData) -> Result<()> {
        if data_header.is_empty() {
            return Ok(());
        }
        let message = arrow_ipc::root_as_message(&data_header).ok();
        let message = message.filter(|message| message.bodyLength() == data_body.len() as i64);
        let row_count = message.map(|message| message.header_as_record_batch().map_or(0, |batch| batch.length()));
        let total_rows = row_count.and_then(|count| self.row_count.checked_add(count.try_into().ok()?));
        self.row_count = total_rows.ok_or_else(|| Error::usage("a message is not Arrow data"))?;
        // The body is written separately, to avoid copying it.
        let header = EncodedData { ipc_message: data_header.to_vec(), arrow_data: Vec::new() };
        let mut prefix = Vec::new();
        write_message(&mut prefix, header, &Default::default()).map_err(storage_error)?;
        let start = self.size_bytes;
        let size = (prefix.len() + data_body.len()) as u64;
        self.size_bytes += size;
        if self.registry_bytes.fetch_add(size, Ordering::Relaxed) + size > MAX_TOTAL_BYTES {
            let limit = MAX_TOTAL_BYTES >> 30;
            let reason = format!("concurrent writes are limited to {limit} GiB in total; send the table in parts");
            return Err(storage_error(reason));
        }
        let file = self.file.clone();
        let body_start = start + prefix.len() as u64;
        let write = move || file.write_all_at(&prefix, start).and_then(|()| file.write_all_at(&data_body, body_start));
        run_blocking_io(write).await
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        self.registry_bytes.fetch_sub(self.size_bytes, Ordering::Relaxed);
    }
}
