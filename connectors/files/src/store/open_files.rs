//! Uses `/proc` to find the local files that a process has open for writing.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// The mode bit that a descriptor's link has if it is open for writing.
const WRITE_MODE_BIT: u32 = 0o200;

/// The indexes of those `paths` that are open for writing.
pub async fn find_open_files(paths: Vec<PathBuf>) -> HashSet<usize> {
    if paths.is_empty() {
        return HashSet::new();
    }
    tokio::task::spawn_blocking(move || scan_descriptors(&paths)).await.expect("the scan does not panic")
}

fn read_file_id(path: &Path) -> Option<(u64, u64)> {
    fs::metadata(path).ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

fn scan_descriptors(paths: &[PathBuf]) -> HashSet<usize> {
    let mut indexes_by_name = HashMap::<_, Vec<_>>::new();
    paths.iter().enumerate().for_each(|(index, path)| indexes_by_name.entry(path.file_name()).or_default().push(index));
    // Processes end, and other users' descriptors are not readable, so errors are expected.
    let list_entries = |path: PathBuf| fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut open_indexes = HashSet::new();
    for descriptor in list_entries("/proc".into()).flat_map(|process| list_entries(process.join("fd"))) {
        // Names are compared first, since `stat` can hang on an unrelated network file system.
        if let Ok(target) = fs::read_link(&descriptor)
            && let Some(indexes) = indexes_by_name.get(&target.file_name())
            && fs::symlink_metadata(&descriptor).is_ok_and(|link| link.mode() & WRITE_MODE_BIT != 0)
            && let Some(file_id) = read_file_id(&descriptor)
        {
            open_indexes.extend(indexes.iter().filter(|index| read_file_id(&paths[**index]) == Some(file_id)));
        }
    }
    open_indexes
}
