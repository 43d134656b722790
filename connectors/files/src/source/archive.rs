//! Moves loaded files to the `archive` directory.

use std::collections::HashSet;
use std::sync::Arc;
use std::{fs, io};

use futures::StreamExt;
use serde::Deserialize;
use tailrace_connector_api::failpoint;
use tailrace_formats::file::{self, FileInfo, split_path};
use tailrace_model::{Compression, Error, ErrorKind, FileName, Result, TableSpec};

use super::checkpoint::{FileCheckpoint, TailFingerprint, format_version};
use super::listing::Glob;
use super::selection::SelectedFile;
use super::unfinished::DoneFile;
use crate::store::{FileStore, FileUpload, PART_BYTES, find_open_files};

const SUFFIX_DIGITS: usize = 8;
/// S3's limit for one multipart upload.
const MAX_UPLOAD_PARTS: u64 = 10_000;

pub fn normalize_directory(archive_directory: &str) -> &str {
    archive_directory.trim_start_matches("./").trim_end_matches('/')
}

fn find_stem_end(path: &str) -> usize {
    split_path(path).0.len() + FileName::parse(path).stem.len()
}

/// Returns the archive path for `path`, and a fallback with a `version` suffix for when the first already exists.
pub fn list_destinations(glob: &Glob, archive_directory: &str, path: &str, version: &str) -> [String; 2] {
    let base_path = format!("{}/{}", normalize_directory(archive_directory), &path[glob.base_directory.len()..]);
    let (stem, extension) = base_path.split_at(find_stem_end(&base_path));
    let suffixed_path = format!("{stem}-{}{extension}", &version[..SUFFIX_DIGITS]);
    [base_path, suffixed_path]
}

/// Lists the files in the archive `directory` whose original paths match `glob`.
pub async fn list_archived_files(store: &FileStore, glob: &Glob, directory: &str) -> Result<Vec<SelectedFile>> {
    let prefix = format!("{}/", normalize_directory(directory));
    let files = Glob::new(&prefix).list_files(store, None).await?.files;
    let paths: HashSet<_> = files.iter().map(|file| file.path.clone()).collect();
    let remove_suffix = |path: &str| {
        let (stem, extension) = path.split_at(find_stem_end(path));
        let is_hash = |text: &str| text.len() == SUFFIX_DIGITS && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        let (stem, _) = stem.rsplit_once('-').filter(|(_, suffix)| is_hash(suffix))?;
        Some(format!("{stem}{extension}")).filter(|base_path| paths.contains(base_path))
    };
    let archived = files.into_iter().map(|file| {
        let base_path = remove_suffix(&file.path).unwrap_or_else(|| file.path.clone());
        let original_path = format!("{}{}", glob.base_directory, &base_path[prefix.len()..]);
        SelectedFile { file, original_path, loaded_bytes: 0 }
    });
    Ok(archived.filter(|archived| glob.matches(&archived.original_path)).collect())
}

pub async fn archive_files(store: &FileStore, table: &TableSpec, checkpoint: &serde_json::Value) -> Result<()> {
    let Some(archive_directory) = &table.config.archive else { return Ok(()) };
    let glob = &super::build_glob(table)?;
    let checkpoint = FileCheckpoint::deserialize(checkpoint)?;
    let done_file = table.config.done_file.as_deref().map(DoneFile);
    let choose_destination = async |file: &FileInfo| {
        let [base_path, suffixed_path] = list_destinations(glob, archive_directory, &file.path, &format_version(file));
        Ok::<_, Error>(if store.find_file(&base_path).await?.is_some() { suffixed_path } else { base_path })
    };
    let listing = glob.list_files(store, Some(archive_directory)).await?;
    let mut moved_files = Vec::new();
    for file in listing.files.into_iter().filter(|file| checkpoint.is_loaded(file)) {
        failpoint::reach("archive.before_move").await?;
        let destination = choose_destination(&file).await?;
        match move_file(store, &file, &destination).await {
            // The file was appended to or replaced after the load; the next run loads it.
            Err(error) if error.kind == ErrorKind::Conflict => {}
            result => moved_files.push((file, destination, result?)),
        }
    }
    // After a rename no writer can open the file by its old name, so this check misses none.
    let local_paths = store.local_root.iter().flat_map(|root| moved_files.iter().map(|(_, path, _)| root.join(path)));
    let open_indexes = find_open_files(local_paths.collect()).await;
    for (index, (file, new_path, method)) in moved_files.iter().enumerate() {
        if let (MoveMethod::Renamed, Some(root)) = (method, &store.local_root)
            && (open_indexes.contains(&index)
                || store.find_file(new_path).await?.is_some_and(|current| !current.has_same_version(file)))
        {
            // Unlike a rename, a hard link fails if the original path already exists.
            let [archived, original] = [new_path, &file.path].map(|path| root.join(path));
            fs::hard_link(&archived, original).and_then(|()| fs::remove_file(&archived)).map_err(|error| {
                let message = format!("{new_path} is still being written ({error}); load its new rows with --backfill");
                Error::permanent(message)
            })?;
        } else if let Some(path) = done_file.and_then(|done_file| done_file.get_file_marker(&file.path))
            && let Some(marker) = store.find_file(&path).await?
        {
            move_file(store, &marker, &choose_destination(&marker).await?).await?;
        }
    }
    Ok(())
}

enum MoveMethod {
    Renamed,
    Copied,
}

async fn move_file(store: &FileStore, file: &FileInfo, destination: &str) -> Result<MoveMethod> {
    if let Some(root) = &store.local_root {
        if !store.find_file(&file.path).await?.is_some_and(|current| current.has_same_version(file)) {
            return Err(Error::new(ErrorKind::Conflict, "the file has changed"));
        }
        let [from, to] = [file.path.as_str(), destination].map(|path| root.join(path));
        match fs::create_dir_all(to.parent().unwrap_or(root)).and_then(|()| fs::rename(&from, &to)) {
            Err(error) if error.kind() != io::ErrorKind::CrossesDevices => return Err(store.classify_error(&error)),
            Err(_) if find_open_files(vec![from]).await.is_empty() => {}
            Err(_) => return Err(Error::new(ErrorKind::Conflict, "the file is being written")),
            Ok(()) => return Ok(MoveMethod::Renamed),
        }
    }
    copy_file(store, file, destination).await?;
    if let Some(changed) = store.find_file(&file.path).await?.filter(|current| !current.has_same_version(file)) {
        // If the source was only appended to, delete the copy: it would be mistaken for a completed move.
        if let Some(copy) = store.find_file(destination).await?.filter(|copy| copy.size > 0)
            && TailFingerprint::read(store, &copy, copy.size).await?.is_prefix_of(store, &changed, &[]).await?
        {
            store.delete_files([destination.to_owned()]).await?;
        }
        return Err(Error::new(ErrorKind::Conflict, "the file has changed"));
    }
    store.delete_files([file.path.clone()]).await.map(|()| MoveMethod::Copied)
}

/// Copies through this process, because a server-side copy cannot be pinned to a version and S3 limits it to 5 GB.
async fn copy_file(store: &FileStore, file: &FileInfo, destination: &str) -> Result<()> {
    let part_bytes = PART_BYTES.max(file.size.div_ceil(MAX_UPLOAD_PARTS) as usize);
    let mut chunks = file::read_chunks(&(Arc::new(store.clone()) as _), file, 0);
    let mut copy = FileUpload::new(store, destination, Compression::None, part_bytes)?;
    while let Some(chunk) = chunks.next().await {
        let chunk = copy.abort_on_error(chunk).await?;
        copy.write(&chunk).await?;
    }
    copy.finish().await
}
