//! Files, and the storage that their bytes are read from.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use serde::{Deserialize, Serialize};
use tailrace_model::{Error, Result};

/// Each request fetches a whole chunk, so that a slow target cannot make it time out.
const CHUNK_BYTES: u64 = 4 << 20;

const PREFETCH_CHUNK_COUNT: usize = 2;

/// A file's metadata at the time it was listed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FileInfo {
    pub path: String,
    pub size: u64,
    pub version: Option<String>,
    /// Unix time in whole seconds, because a store's listing may be more precise than its other responses.
    #[serde(rename = "modified")]
    pub modified_at: i64,
}

impl FileInfo {
    /// Compares ETags without quotes: Azure quotes them, except in a listing.
    pub fn has_same_version(&self, other: &Self) -> bool {
        let [left, right] = [self, other].map(|file| file.version.as_deref().map(|etag| etag.trim_matches('"')));
        left == right
    }
}

/// The name prefix of every data file.
pub const PART_PREFIX: &str = "part-";

/// Splits `path` into its directory, including the trailing slash, and its file name.
pub fn split_path(path: &str) -> (&str, &str) {
    path.split_at(path.rfind('/').map_or(0, |slash| slash + 1))
}

/// Returns the directory of `file` if its name starts with `PART_PREFIX`.
pub fn get_part_directory(file: &FileInfo) -> Option<&str> {
    let (directory, name) = split_path(&file.path);
    name.starts_with(PART_PREFIX).then_some(directory)
}

/// The storage of files: a directory, a bucket, or anything else that can serve byte ranges.
#[async_trait]
pub trait ByteSource: Send + Sync {
    /// Fails with [`tailrace_model::ErrorKind::Conflict`] if the file is no longer the one that was listed.
    async fn read_range(&self, file: &FileInfo, range: Range<u64>) -> Result<Bytes>;
}

pub type SharedSource = Arc<dyn ByteSource>;

/// Streams `file` from the offset `start`, with prefetching.
pub fn read_chunks(store: &SharedSource, file: &FileInfo, start: u64) -> BoxStream<'static, Result<Bytes>> {
    let (store, file) = (store.clone(), Arc::new(file.clone()));
    let fetches = stream::iter((start..file.size).step_by(CHUNK_BYTES as usize)).map(move |start| {
        let (store, file) = (store.clone(), file.clone());
        tokio::spawn(async move { store.read_range(&file, start..file.size.min(start + CHUNK_BYTES)).await })
    });
    let chunks = fetches.buffered(PREFETCH_CHUNK_COUNT);
    chunks.map(|joined| joined.map_err(|error| Error::transient(error.to_string()))?).boxed()
}
