//! Uploads one file. The file is not visible in the store until the upload finishes.
//!
//! S3 keeps the parts of an unfinished upload, and charges for them, until it is aborted.

use std::time::Duration;

use async_compression::tokio::write::{GzipEncoder, ZstdEncoder};
use object_store::buffered::BufWriter;
use tailrace_model::{Compression, Error, Result};
use tokio::io::{AsyncWrite, AsyncWriteExt};

use super::{FileStore, parse_object_path};

pub const PART_BYTES: usize = 10 << 20;
const MAX_CONCURRENT_PARTS: usize = 2;
/// Keeps an unreachable store from delaying the error report.
const ABORT_TIMEOUT: Duration = Duration::from_secs(5);

trait UploadWriter: AsyncWrite + Send + Unpin {
    fn inner_mut(&mut self) -> &mut BufWriter;
}

impl UploadWriter for BufWriter {
    fn inner_mut(&mut self) -> &mut BufWriter {
        self
    }
}

impl UploadWriter for GzipEncoder<BufWriter> {
    fn inner_mut(&mut self) -> &mut BufWriter {
        self.get_mut()
    }
}

impl UploadWriter for ZstdEncoder<BufWriter> {
    fn inner_mut(&mut self) -> &mut BufWriter {
        self.get_mut()
    }
}

/// Ignores errors, so that the caller reports the original failure.
async fn abort_upload(mut writer: Box<dyn UploadWriter>) {
    let _ = tokio::time::timeout(ABORT_TIMEOUT, writer.inner_mut().abort()).await;
}

pub struct FileUpload<'a> {
    store: &'a FileStore,
    /// `None` once it has been finished or aborted.
    writer: Option<Box<dyn UploadWriter>>,
    /// Before compression.
    pub bytes_written: usize,
}

impl<'a> FileUpload<'a> {
    pub fn new(store: &'a FileStore, path: &str, compression: Compression, part_bytes: usize) -> Result<Self> {
        let buffered = BufWriter::with_capacity(store.object_store.clone(), parse_object_path(path)?, part_bytes);
        let buffered = buffered.with_max_concurrency(MAX_CONCURRENT_PARTS);
        let writer: Box<dyn UploadWriter> = match compression {
            Compression::Gzip => Box::new(GzipEncoder::new(buffered)),
            Compression::Zstd => Box::new(ZstdEncoder::new(buffered)),
            Compression::None | Compression::Snappy => Box::new(buffered),
        };
        Ok(Self { store, writer: Some(writer), bytes_written: 0 })
    }

    pub async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.bytes_written += bytes.len();
        let result = self.writer.as_mut().expect("an upload is not used after it fails").write_all(bytes).await;
        let result = result.map_err(|error| self.store.classify_error(&error));
        self.abort_on_error(result).await
    }

    /// Aborts the upload if `result` is an error. Unlike `Drop`, awaits the abort, since the process may then exit.
    pub async fn abort_on_error<T>(&mut self, result: Result<T>) -> Result<T> {
        if let Some(writer) = self.writer.take_if(|_| result.is_err()) {
            abort_upload(writer).await;
        }
        result
    }

    pub async fn finish(mut self) -> Result<()> {
        let mut writer = self.writer.take().expect("an upload is not used after it fails");
        // A shutdown that is cancelled midway cannot be aborted, so it runs in a separate task.
        let shutdown = tokio::spawn(async move {
            let result = writer.shutdown().await;
            if result.is_err() {
                abort_upload(writer).await;
            }
            result
        });
        let result = shutdown.await.map_err(|error| Error::transient(error.to_string()))?;
        result.map_err(|error| self.store.classify_error(&error))
    }
}

/// A cancelled load drops its uploads.
impl Drop for FileUpload<'_> {
    fn drop(&mut self) {
        if let (Some(writer), Ok(runtime)) = (self.writer.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(abort_upload(writer));
        }
    }
}
