//! A connection's directory or bucket. Paths are strings relative to its root.

mod open;
mod open_files;
mod upload;

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::client::{HttpError, HttpErrorKind};
use object_store::path::Path;
use object_store::{Error as StoreError, GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, RetryError};
use tailrace_config::{Address, Connection};
use tailrace_formats::file::{ByteSource, FileInfo};
use tailrace_model::{Error, ErrorKind, Result, find_cause, format_error_chain, truncate_text};

pub use open_files::find_open_files;
pub use upload::{FileUpload, PART_BYTES};

const COPY_TIMEOUT: Duration = Duration::from_mins(10);

#[derive(Clone)]
pub struct FileStore {
    object_store: Arc<dyn ObjectStore>,
    connection_name: Arc<str>,
    /// The URL without credentials.
    pub display_url: Arc<str>,
    /// The root directory, if the store is a local file system.
    pub local_root: Option<PathBuf>,
}

fn to_file_info(object: ObjectMeta) -> FileInfo {
    let modified_at = object.last_modified.timestamp();
    FileInfo { path: object.location.into(), size: object.size, version: object.e_tag, modified_at }
}

fn parse_object_path(path: &str) -> Result<Path> {
    Path::parse(path).map_err(|error| Error::usage(error.to_string()))
}

/// Whether a retry would get the same response. S3 reports a stalled upload with the status 400 and an XML error code.
fn is_permanent_error(status: u16, body: &str) -> bool {
    (400..500).contains(&status) && !matches!(status, 408 | 429) && !body.contains("<Code>RequestTimeout</Code>")
}

/// Checks every cause, since an upload wraps the file system's `io::Error` in another one.
fn is_disk_full(error: &(dyn std::error::Error + 'static)) -> bool {
    let mut io_errors = std::iter::successors(Some(error), |error| error.source()).filter_map(|e| e.downcast_ref());
    io_errors.any(|e: &io::Error| matches!(e.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded))
}

impl FileStore {
    pub fn open(connection: &Connection, create_directory: bool) -> Result<Self> {
        let Connection { name, address, .. } = connection;
        let object_store = open::open_object_store(address.clone(), create_directory)
            .map_err(|error| error.with_connection_context(name))?;
        let display_url = Address { user: None, ..address.clone() }.to_string().into();
        let local_root = open::get_local_path(address).map(PathBuf::from);
        Ok(Self { object_store, connection_name: name.as_str().into(), display_url, local_root })
    }

    pub fn classify_error(&self, error: &(dyn std::error::Error + 'static)) -> Error {
        let message = truncate_text(&format_error_chain(error).replace('\n', " "), 600);
        let response = find_cause::<RetryError>(error).and_then(|error| Some((error.status()?, error.body())));
        let is_refused = response.is_some_and(|(status, body)| is_permanent_error(status.as_u16(), body.unwrap_or("")));
        match find_cause::<HttpError>(error) {
            Some(http_error) if http_error.kind() == HttpErrorKind::Connect => {
                Error::unreachable(&self.display_url, format_error_chain(http_error))
                    .with_connection_context(&self.connection_name)
            }
            None if self.local_root.is_some() && is_disk_full(error) => {
                Error::transient(format!("the disk of {} is full; free some space", self.display_url))
            }
            None if is_refused || self.display_url.starts_with("file:") => Error::permanent(message),
            _ => Error::transient(message),
        }
    }

    fn ignore_not_found<T>(&self, result: object_store::Result<T>) -> Result<Option<T>> {
        match result {
            Err(StoreError::NotFound { .. }) => Ok(None),
            result => result.map(Some).map_err(|error| self.classify_error(&error)),
        }
    }

    pub async fn find_file(&self, path: &str) -> Result<Option<FileInfo>> {
        Ok(self.ignore_not_found(self.object_store.head(&parse_object_path(path)?).await)?.map(to_file_info))
    }

    /// Lists the files in `directory` and, if `is_recursive`, in its subdirectories.
    pub async fn list_files(&self, directory: &str, is_recursive: bool) -> Result<Vec<FileInfo>> {
        let directory = parse_object_path(directory)?;
        let listing = match is_recursive {
            true => self.object_store.list(Some(&directory)).try_collect().await,
            false => self.object_store.list_with_delimiter(Some(&directory)).await.map(|listing| listing.objects),
        };
        let files: Vec<ObjectMeta> = listing.map_err(|error| self.classify_error(&error))?;
        Ok(files.into_iter().filter(|metadata| metadata.location != directory).map(to_file_info).collect())
    }

    pub async fn read_text(&self, path: &str) -> Result<Option<String>> {
        let path = parse_object_path(path)?;
        let bytes = self.ignore_not_found(async { self.object_store.get(&path).await?.bytes().await }.await)?;
        let text = bytes.map(|bytes| String::from_utf8(bytes.into())).transpose();
        text.map_err(|_| Error::permanent(format!("{path} is not UTF-8 text")))
    }

    /// Writes `text` to `path`. Returns `false`, and writes nothing, if `path` already exists.
    pub async fn create_if_absent(&self, path: &str, text: String) -> Result<bool> {
        match self.object_store.put_opts(&parse_object_path(path)?, text.into(), PutMode::Create.into()).await {
            Err(StoreError::AlreadyExists { .. }) => Ok(false),
            created => created.map(|_| true).map_err(|error| self.classify_error(&error)),
        }
    }

    /// Returns `false` if `from` does not exist.
    pub async fn rename_file(&self, from: &str, to: &str) -> Result<bool> {
        let from_path = parse_object_path(from)?;
        let to_path = parse_object_path(to)?;
        let renamed = match self.display_url.starts_with("az:") {
            true => tokio::time::timeout(COPY_TIMEOUT, self.rename_after_copy(&from_path, &to_path))
                .await
                .map_err(|_| Error::transient(format!("the store is still copying {from}")))?,
            false => self.object_store.rename(&from_path, &to_path).await,
        };
        // Stores return different errors for a missing source, so check whether it exists.
        match renamed {
            Err(_) if self.find_file(from).await?.is_none() => Ok(false),
            renamed => renamed.map(|()| true).map_err(|error| self.classify_error(&error)),
        }
    }

    /// Azure may respond mid-copy, when the destination is still empty and deleting the source would fail the copy.
    async fn rename_after_copy(&self, from: &Path, to: &Path) -> object_store::Result<()> {
        let size = self.object_store.head(from).await?.size;
        self.object_store.copy(from, to).await?;
        while self.object_store.head(to).await?.size != size {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        self.object_store.delete(from).await
    }

    pub async fn delete_files(&self, paths: impl IntoIterator<Item = String>) -> Result<()> {
        let paths: Vec<_> = paths.into_iter().map(|path| parse_object_path(&path)).collect::<Result<_>>()?;
        let deleted: Vec<_> = self.object_store.delete_stream(stream::iter(paths).map(Ok).boxed()).collect().await;
        deleted.into_iter().try_for_each(|deleted| self.ignore_not_found(deleted).map(drop))
    }
}

#[async_trait]
impl ByteSource for FileStore {
    async fn read_range(&self, file: &FileInfo, range: Range<u64>) -> Result<Bytes> {
        let options = GetOptions { if_match: file.version.clone(), range: Some(range.into()), ..GetOptions::default() };
        let path = parse_object_path(&file.path)?;
        let result = async { self.object_store.get_opts(&path, options).await?.bytes().await }.await;
        result.map_err(|error| match error {
            StoreError::Precondition { .. } | StoreError::NotFound { .. } => {
                Error::new(ErrorKind::Conflict, format!("{} changed while it was being read", file.path))
            }
            error => self.classify_error(&error),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::is_permanent_error;

    #[test]
    fn timeouts_and_throttling_are_not_permanent() {
        let cases = [
            (400, "InvalidArgument", true),
            (400, "RequestTimeout", false),
            (403, "AccessDenied", true),
            (429, "SlowDown", false),
            (503, "SlowDown", false),
        ];
        for (status, code, is_permanent) in cases {
            let message = format!("<Error><Code>{code}</Code></Error>");
            assert_eq!(is_permanent_error(status, &message), is_permanent, "{message}");
        }
    }
}
