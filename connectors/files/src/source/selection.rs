//! Selects the files that a run reads, and updates the checkpoint.

use std::collections::HashSet;

use futures::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use tailrace_connector_api::PlanContext;
use tailrace_formats::file::FileInfo;
use tailrace_model::{Column, Error, LoadMode, MultipleFiles, Position, Result, RowOverlap, TableSpec};

use super::archive::{list_archived_files, list_destinations};
use super::checkpoint::{FileCheckpoint, ReadPolicy, TailFingerprint};
use super::listing::{Glob, GlobListing};
use super::partitions::PartitionColumns;
use super::unfinished::{DoneFile, find_unfinished_files};
use crate::store::FileStore;

const CONCURRENT_REQUESTS: usize = 16;

pub struct SelectedFile {
    pub file: FileInfo,
    /// The file's path before it was archived.
    pub original_path: String,
    /// See [`tailrace_formats::file::FileRange::loaded_bytes`].
    pub loaded_bytes: u64,
}

impl SelectedFile {
    fn new(file: FileInfo) -> Self {
        Self { original_path: file.path.clone(), file, loaded_bytes: 0 }
    }
}

pub struct FileSelection<'a> {
    pub files: Vec<SelectedFile>,
    pub partitions: PartitionColumns<'a>,
    pub checkpoint: FileCheckpoint,
    pub overlap: RowOverlap,
    /// Whether the glob matches any file, selected or not.
    pub has_matches: bool,
    pub notes: Vec<String>,
}

pub async fn select_files<'a>(
    store: &FileStore,
    table: &'a TableSpec,
    glob: &Glob,
    context: PlanContext<'_>,
    expected_columns: &[Column],
) -> Result<FileSelection<'a>> {
    let config = &table.config;
    let archive_directory = config.archive.as_deref();
    let done_file = config.done_file.as_deref().map(DoneFile);
    let mut checkpoint = match context.position {
        Some(Position::Checkpoint(saved)) => FileCheckpoint::deserialize(saved)?,
        _ => FileCheckpoint::default(),
    };
    let reread_reason = context.reread_reason.filter(|_| table.tracks_files() && archive_directory.is_none());
    let mut notes = Vec::from_iter(reread_reason.map(|reason| format!("every file was read again, since {reason}")));
    let reads_all = context.is_backfill || reread_reason.is_some();
    check_filter_unchanged(table, &mut checkpoint, reads_all)?;

    let mut listing = glob.list_files(store, archive_directory).await?;
    listing.check_no_table_format(store, glob, config.format).await?;
    if let Some(done_file) = done_file {
        done_file.separate_markers(store, glob, &mut listing).await?;
    }
    let GlobListing { mut files, other_paths } = listing;
    let mut archived = Vec::new();
    if let Some(directory) = archive_directory.filter(|_| context.is_backfill) {
        if table.mode != LoadMode::Append {
            return Err(Error::permanent(
                "--backfill and --repair read an `archive` only under `mode: append`, since old files would undo later \
                 corrections; deliver the file again instead",
            ));
        }
        if let Some(path) = checkpoint.list_retained_paths().find(|path| !path.starts_with(&glob.base_directory)) {
            return Err(Error::permanent(format!(
                "--backfill cannot tell which directory each file in `archive` came from, since `from` no longer covers {path}"
            )));
        }
        archived = list_archived_files(store, glob, directory).await?;
        archived.retain(|archived| !done_file.is_some_and(|done_file| done_file.is_marker(&archived.original_path)));
    }
    let has_matches = !files.is_empty();
    checkpoint.record_removed_files(glob, &files, archive_directory.is_some());

    let original_paths = archived.iter().map(|archived| archived.original_path.as_str());
    let paths: Vec<_> = files.iter().map(|file| file.path.as_str()).chain(original_paths).collect();
    let partitions = PartitionColumns::discover(config, glob, expected_columns, &paths)?;
    partitions.prune_paths(&mut files, |file| &file.path)?;
    partitions.prune_paths(&mut archived, |archived| &archived.original_path)?;

    let new_files: Vec<_> = files.iter().filter(|file| !checkpoint.is_loaded(file)).collect();
    let unfinished = find_unfinished_files(store, glob, &new_files, done_file.zip(Some(&other_paths))).await?;
    if let Some(reason) = unfinished.values().next() {
        if table.mode != LoadMode::Append {
            return Err(Error::permanent(format!("{reason}; run again once it is finished")));
        }
        notes.push(format!("unfinished files were left for a later run ({}): {reason}", unfinished.len()));
        files.retain(|file| !unfinished.contains_key(&file.path));
    }

    let mut selected = Vec::new();
    let previous = checkpoint.clone();
    if table.tracks_files() {
        let policy = if archive_directory.is_some() { ReadPolicy::NewVersions } else { ReadPolicy::NewPaths };
        files = checkpoint.record_loaded_files(files, if reads_all { ReadPolicy::All } else { policy })?;
    }
    if let Some(directory) = archive_directory.filter(|_| table.mode == LoadMode::Append) {
        checkpoint.tail_fingerprints.extend(read_tail_fingerprints(store, &files).await?);
        for file in files {
            let mut loaded_bytes = 0;
            if let Some(fingerprint) = previous.tail_fingerprints.get(&file.path).filter(|_| !reads_all)
                && let Some(version) = previous.loaded_versions.get(&file.path)
                && let destinations = list_destinations(glob, directory, &file.path, version)
                && fingerprint.is_prefix_of(store, &file, &destinations).await?
            {
                loaded_bytes = fingerprint.size;
            }
            selected.push(SelectedFile { loaded_bytes, ..SelectedFile::new(file) });
        }
    } else {
        apply_multiple_files(table, &mut files)?;
        selected.extend(files.into_iter().map(SelectedFile::new));
    }
    selected.extend(archived);

    let original_paths: HashSet<_> = selected.iter().map(|selected| &selected.original_path).collect();
    let overlap = match reads_all {
        false => RowOverlap::Boundary,
        true if checkpoint.is_covered_by(&original_paths) => RowOverlap::Complete,
        true => RowOverlap::Partial,
    };
    Ok(FileSelection { files: selected, partitions, checkpoint, overlap, has_matches, notes })
}

/// Under `mode: append`, fails if `where` has changed: rows that the old condition excluded would never be loaded.
fn check_filter_unchanged(table: &TableSpec, checkpoint: &mut FileCheckpoint, reads_all: bool) -> Result<()> {
    let filter_hash = (table.mode == LoadMode::Append && !table.has_filter_parameter).then(|| table.hash_filter());
    match (std::mem::replace(&mut checkpoint.filter_hash, filter_hash), &checkpoint.filter_hash) {
        (Some(saved), Some(current)) if saved != *current && !reads_all => Err(Error::permanent(
            "`where` has changed since the files were loaded; add the rows that it now selects with --backfill, \
             or reload the table with --full-refresh",
        )),
        _ => Ok(()),
    }
}

async fn read_tail_fingerprints(store: &FileStore, files: &[FileInfo]) -> Result<Vec<(String, TailFingerprint)>> {
    let reads: Vec<_> = (files.iter().filter(|file| file.size > 0))
        .map(|file| async move { Ok((file.path.clone(), TailFingerprint::read(store, file, file.size).await?)) })
        .collect();
    stream::iter(reads).buffered(CONCURRENT_REQUESTS).try_collect().await
}

/// Applies `multiple_files`. With `newest`, sorts `files` newest first, so that a newer file's keys take precedence.
fn apply_multiple_files(table: &TableSpec, files: &mut Vec<FileInfo>) -> Result<()> {
    match (table.config.multiple_files, table.mode) {
        (Some(MultipleFiles::Newest), mode) => {
            files.sort_by(|first, second| (second.modified_at, &second.path).cmp(&(first.modified_at, &first.path)));
            files.truncate(if mode == LoadMode::Replace { 1 } else { usize::MAX });
        }
        (None, LoadMode::Replace) if table.config.archive.is_some() => {
            if let [first, second, ..] = &Vec::from_iter(files.iter().filter(|file| file.size > 0))[..] {
                return Err(Error::permanent(format!(
                    "{} and {} are both pending, and may be parts of one delivery or versions of it; set `multiple_files` to parts or newest",
                    first.path, second.path
                )));
            }
        }
        _ => {}
    }
    Ok(())
}
