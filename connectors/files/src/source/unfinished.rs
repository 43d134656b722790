//! Files whose writer may not have finished.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::unistd::geteuid;
use tailrace_codec::value::TimestampValue;
use tailrace_formats::file::{ByteSource, FileInfo, is_splittable, split_path};
use tailrace_model::{FileName, Format, Result};
use wildmatch::WildMatch;

use super::listing::{Glob, GlobListing};
use crate::store::{FileStore, find_open_files};

/// A file that another user owns and that was modified within this interval must end in a line break.
const RECENT_CHANGE_SECONDS: i64 = 60;

/// The `done_file` key.
#[derive(Clone, Copy)]
pub struct DoneFile<'a>(pub &'a str);

impl DoneFile<'_> {
    /// Returns the marker path for `path`, or `None` if markers are per directory.
    pub fn get_file_marker(self, path: &str) -> Option<String> {
        let (directory, name) = split_path(path);
        let stem = FileName::parse(name).stem;
        let parts: Vec<_> = self.0.split("{file}").map(|part| part.replace("{stem}", stem)).collect();
        Some(parts.join(name)).filter(|marker| marker != self.0).map(|marker| format!("{directory}{marker}"))
    }

    pub fn is_marker(self, path: &str) -> bool {
        WildMatch::new(&self.0.replace("{file}", "*").replace("{stem}", "*")).matches(split_path(path).1)
    }

    /// Moves marker files from `listing.files` to `listing.other_paths`.
    pub async fn separate_markers(self, store: &FileStore, glob: &Glob, listing: &mut GlobListing) -> Result<()> {
        if glob.is_single_file() {
            let siblings = store.list_files(&glob.base_directory, false).await?;
            listing.other_paths.extend(siblings.into_iter().map(|file| file.path));
        }
        let markers = listing.files.extract_if(.., |file| self.is_marker(&file.path));
        listing.other_paths.extend(markers.map(|marker| marker.path));
        Ok(())
    }

    fn has_marker(self, glob: &Glob, path: &str, markers: &HashSet<String>) -> bool {
        if let Some(marker) = self.get_file_marker(path) {
            return markers.contains(&marker);
        }
        let directories = path.match_indices('/').map(|(slash, _)| &path[..=slash]).chain([""]);
        let is_within_base = |directory: &&str| directory.len() >= glob.base_directory.len();
        directories.filter(is_within_base).any(|directory| markers.contains(&format!("{directory}{}", self.0)))
    }
}

/// Returns a map from the path of each unfinished file to a message with the reason.
pub async fn find_unfinished_files(
    store: &FileStore,
    glob: &Glob,
    files: &[&FileInfo],
    markers: Option<(DoneFile<'_>, &HashSet<String>)>,
) -> Result<BTreeMap<String, String>> {
    let local_paths = store.local_root.iter().flat_map(|root| files.iter().map(|file| root.join(&file.path)));
    let open_indexes = find_open_files(local_paths.collect()).await;
    let mut unfinished = BTreeMap::new();
    for (index, file) in files.iter().enumerate() {
        let reason = match (markers, &store.local_root) {
            (Some((done_file, markers)), _) if !done_file.has_marker(glob, &file.path, markers) => {
                let marker = done_file.get_file_marker(&file.path);
                format!("has no `done_file` {} yet", marker.as_deref().unwrap_or(done_file.0))
            }
            _ if open_indexes.contains(&index) => "is still being written".to_owned(),
            (None, Some(root)) if is_truncated(store, root, file).await? => {
                "has just changed and has no final line break, so it may be still being written".to_owned()
            }
            _ => continue,
        };
        unfinished.insert(file.path.clone(), format!("{} {reason}", file.path));
    }
    Ok(unfinished)
}

/// Heuristic for text files whose writer may be invisible in `/proc`. Other formats' framing shows truncation.
async fn is_truncated(store: &FileStore, root: &Path, file: &FileInfo) -> Result<bool> {
    let has_other_owner = || fs::metadata(root.join(&file.path)).is_ok_and(|stat| stat.uid() != geteuid().as_raw());
    let format = FileName::parse(&file.path).format;
    let is_text = is_splittable(file) && format != Some(Format::Parquet);
    let is_recent = TimestampValue::now().seconds - file.modified_at < RECENT_CHANGE_SECONDS;
    let may_be_truncated = is_text && is_recent && has_other_owner();
    if !may_be_truncated || file.size == 0 {
        return Ok(may_be_truncated);
    }
    let tail = store.read_range(file, file.size.saturating_sub(4)..file.size).await?;
    let ends_document = format == Some(Format::Jsonl) && matches!(tail[..], [.., b'}' | b']']);
    Ok(!(ends_document || tail.ends_with(b"PAR1") || matches!(tail[..], [.., b'\n' | b'\r'] | [.., b'\n' | b'\r', 0])))
}
