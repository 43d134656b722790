//! The files that have been loaded into a target. Stored in the ledger, so part of the ledger format.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::{Deserialize, Serialize};
use tailrace_formats::file::{ByteSource, FileInfo};
use tailrace_model::{Error, Result, ids};

use super::listing::Glob;
use crate::store::FileStore;

/// Limit on `removed_files`. Applies only with `archive`, where a file that reappears is loaded again anyway.
const MAX_REMOVED_FILES: usize = 1000;
const HASHED_TAIL_BYTES: u64 = 16 << 10;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct FileCheckpoint {
    /// The newest file's path, for display only.
    #[serde(rename = "value")]
    newest_path: Option<String>,
    /// Maps a path to the version that was loaded; see [`format_version`].
    #[serde(rename = "loaded")]
    pub loaded_versions: BTreeMap<String, String>,
    /// The paths and versions of loaded files that no longer exist, oldest first.
    #[serde(rename = "gone")]
    removed_files: Vec<(String, String)>,
    /// Hash of the `where` condition used to load the files. `None` if the condition has a parameter.
    #[serde(rename = "filter", default, skip_serializing_if = "Option::is_none")]
    pub filter_hash: Option<String>,
    /// For files loaded with `mode: append` and not yet archived: maps a path to its fingerprint at load time.
    #[serde(rename = "endings", default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tail_fingerprints: BTreeMap<String, TailFingerprint>,
}

/// Returns `HASH@TIME`. On S3, only the modification time distinguishes two uploads of identical bytes.
pub fn format_version(file: &FileInfo) -> String {
    format!("{}@{}", ids::hash_json(&(&file.version, file.size)), file.modified_at)
}

impl FileCheckpoint {
    pub fn is_loaded(&self, file: &FileInfo) -> bool {
        self.loaded_versions.get(&file.path) == Some(&format_version(file))
    }

    /// Whether `paths` contains every loaded file, including removed ones. False if entries may have been evicted.
    pub fn is_covered_by(&self, paths: &HashSet<&String>) -> bool {
        self.removed_files.len() != MAX_REMOVED_FILES && self.list_retained_paths().all(|path| paths.contains(path))
    }

    pub fn list_retained_paths(&self) -> impl Iterator<Item = &String> {
        self.loaded_versions.keys().chain(self.removed_files.iter().map(|(path, _)| path))
    }

    /// Moves loaded paths that match `glob` but are not in `files` to `removed_files`.
    pub fn record_removed_files(&mut self, glob: &Glob, files: &[FileInfo], is_archived: bool) {
        let existing_paths: HashSet<_> = files.iter().map(|file| file.path.as_str()).collect();
        let is_removed = |path: &str| glob.matches(path) && !existing_paths.contains(path);
        self.removed_files.extend(self.loaded_versions.extract_if(.., |path, _| is_removed(path)));
        self.tail_fingerprints.retain(|path, _| existing_paths.contains(path.as_str()));
        if is_archived {
            self.removed_files.drain(..self.removed_files.len().saturating_sub(MAX_REMOVED_FILES));
        }
    }

    /// Records `files` as loaded, and returns those that are to be read.
    pub fn record_loaded_files(&mut self, files: Vec<FileInfo>, policy: ReadPolicy) -> Result<Vec<FileInfo>> {
        let removed_versions: HashMap<_, _> = self.removed_files.iter().cloned().collect();
        let is_same_hash = |left: &str, right: &str| left.split('@').next() == right.split('@').next();
        let mut files_to_read = Vec::new();
        for file in files {
            let version = format_version(&file);
            let previous = self.loaded_versions.insert(file.path.clone(), version.clone());
            match (previous.as_ref().or_else(|| removed_versions.get(&file.path)), policy) {
                (Some(loaded), ReadPolicy::NewVersions) if *loaded == version => {}
                (Some(loaded), ReadPolicy::NewPaths) if is_same_hash(loaded, &version) => {}
                (Some(_), ReadPolicy::NewPaths) => {
                    return Err(Error::permanent(format!(
                        "{} has changed since it was loaded; give new rows a new name, add its missing rows with \
                         --backfill, or reload the table with --full-refresh",
                        file.path
                    )));
                }
                _ => files_to_read.push(file),
            }
        }
        self.removed_files.retain(|(path, _)| !self.loaded_versions.contains_key(path));
        self.newest_path = files_to_read.last().map(|file| file.path.clone()).or(self.newest_path.take());
        Ok(files_to_read)
    }
}

#[derive(Clone, Copy)]
pub enum ReadPolicy {
    NewPaths,
    /// With `archive`, a new file may reuse the path of an earlier one.
    NewVersions,
    All,
}

/// A file's size and a hash of its last bytes. Detects an append between the file's load and its move to `archive`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct TailFingerprint {
    pub size: u64,
    hash: String,
    modified: i64,
}

impl TailFingerprint {
    /// Computes the fingerprint of the first `size` bytes of `file`. `size` must be at least 1.
    pub async fn read(store: &FileStore, file: &FileInfo, size: u64) -> Result<Self> {
        let tail = store.read_range(file, size.saturating_sub(HASHED_TAIL_BYTES)..size).await?;
        Ok(Self { size, hash: ids::hash_json(&&tail[..]), modified: file.modified_at })
    }

    /// Whether `file` is the fingerprinted file with bytes appended. False if that file is at one of `archive_paths`.
    pub async fn is_prefix_of(&self, store: &FileStore, file: &FileInfo, archive_paths: &[String]) -> Result<bool> {
        if file.size <= self.size || Self::read(store, file, self.size).await?.hash != self.hash {
            return Ok(false);
        }
        for path in archive_paths {
            let archived = store.find_file(path).await?;
            if archived.is_some_and(|archived| archived.size == self.size && archived.modified_at >= self.modified) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
