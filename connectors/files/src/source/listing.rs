//! Lists the files that match a path or glob.

use std::collections::{BTreeSet, HashSet};

use futures::future::try_join_all;
use tailrace_formats::file::{FileInfo, split_path};
use tailrace_model::{Error, ErrorKind, FileName, Format, Result};
use wildmatch::WildMatch;

use super::archive::normalize_directory;
use crate::store::FileStore;

/// (format name, metadata directory, suffix of a metadata file).
const TABLE_FORMATS: [(&str, &str, &str); 3] =
    [("Delta", "_delta_log", ""), ("Hudi", ".hoodie", ""), ("Iceberg", "metadata", ".metadata.json")];

pub struct Glob {
    /// The directory prefix before the first wildcard.
    pub base_directory: String,
    segments: Vec<String>,
}

/// The files that match a glob, sorted by path, and the paths of the listed files that do not match.
pub struct GlobListing {
    pub files: Vec<FileInfo>,
    pub other_paths: HashSet<String>,
}

impl Glob {
    pub fn new(pattern: &str) -> Self {
        let pattern = if pattern.is_empty() || pattern.ends_with('/') { &format!("{pattern}**") } else { pattern };
        let literal_prefix = &pattern[..pattern.find(['*', '?']).unwrap_or(pattern.len())];
        let (base_directory, rest) = pattern.split_at(split_path(literal_prefix).0.len());
        Self { base_directory: base_directory.to_owned(), segments: rest.split('/').map(str::to_owned).collect() }
    }

    pub fn matches(&self, path: &str) -> bool {
        path.strip_prefix(&self.base_directory)
            .is_some_and(|rest| match_segments(&self.segments, &Vec::from_iter(rest.split('/'))))
    }

    pub fn is_single_file(&self) -> bool {
        matches!(&self.segments[..], [name] if !name.contains(['*', '?']))
    }

    /// Lists the matching files, excluding those under `archive_directory`.
    pub async fn list_files(&self, store: &FileStore, archive_directory: Option<&str>) -> Result<GlobListing> {
        let base = &self.base_directory;
        let candidates = match &self.segments[..] {
            [name] if self.is_single_file() => Vec::from_iter(store.find_file(&format!("{base}{name}")).await?),
            [name] => store.list_files(base, name == "**").await?,
            _ => store.list_files(base, true).await?,
        };
        let archive_prefix = archive_directory.map(|directory| format!("{}/", normalize_directory(directory)));
        let is_archived = |path: &str| archive_prefix.as_ref().is_some_and(|prefix| path.starts_with(prefix));
        let (mut files, unmatched): (Vec<_>, Vec<_>) = candidates.into_iter().partition(|file| {
            self.matches(&file.path) && !is_archived(&file.path) && !is_directory_marker(store, file)
        });
        files.sort_by(|left, right| left.path.cmp(&right.path));
        Ok(GlobListing { files, other_paths: unmatched.into_iter().map(|file| file.path).collect() })
    }
}

/// Cloud consoles create `name/`, which object_store lists without the slash, and Hadoop creates `name_$folder$`.
fn is_directory_marker(store: &FileStore, file: &FileInfo) -> bool {
    let has_extension = FileName::parse(&file.path).extension.is_some();
    file.size == 0 && (file.path.ends_with("_$folder$") || (store.local_root.is_none() && !has_extension))
}

fn match_segments(segments: &[String], names: &[&str]) -> bool {
    // As in Spark, `_name=value` is a partition's directory.
    let is_visible =
        |name: &str| !name.starts_with('.') && (!name.starts_with('_') || (names.len() > 1 && name.contains('=')));
    match (segments, names) {
        ([], []) => true,
        ([wildcard, rest @ ..], [name, subpath @ ..]) if wildcard == "**" => {
            match_segments(rest, names)
                || (is_visible(name) && (subpath.is_empty() && rest.is_empty() || match_segments(segments, subpath)))
        }
        ([segment, rest @ ..], [name, subpath @ ..]) => {
            (is_visible(name) || !segment.starts_with(['*', '?']))
                && WildMatch::new(segment).matches(name)
                && match_segments(rest, subpath)
        }
        _ => false,
    }
}

/// If `path` is a table's metadata file, returns the table's format and root directory.
fn find_table_root(path: &str) -> Option<(&'static str, &str)> {
    let (directory, _) = path.rsplit_once('/')?;
    TABLE_FORMATS.into_iter().find_map(|(format, metadata_directory, suffix)| {
        let root = directory.strip_suffix(metadata_directory).filter(|root| root.is_empty() || root.ends_with('/'))?;
        path.ends_with(suffix).then_some((format, root))
    })
}

impl GlobListing {
    /// Fails for a Delta, Hudi or Iceberg table, whose directory also contains logically deleted files.
    pub async fn check_no_table_format(&self, store: &FileStore, glob: &Glob, format: Option<Format>) -> Result<()> {
        let paths = || self.files.iter().map(|file| &file.path);
        let data_paths = || paths().filter(|path| FileName::parse(path).format.or(format) == Some(Format::Parquet));
        if glob.is_single_file() || data_paths().next().is_none() {
            return Ok(());
        }
        let ancestors = glob.base_directory.match_indices('/').map(|(end, _)| &glob.base_directory[..=end]).chain([""]);
        let directories = ancestors.flat_map(|ancestor| TABLE_FORMATS.map(|(_, name, _)| format!("{ancestor}{name}")));
        let listings = directories.map(async |directory| match store.list_files(&directory, false).await {
            // The credentials may allow listing only the glob's directory.
            Err(error) if error.kind == ErrorKind::Permanent => Ok(Vec::new()),
            result => result,
        });
        let listings = try_join_all(listings).await?;
        let metadata_paths = listings.iter().flatten().map(|file| &file.path).chain(&self.other_paths).chain(paths());
        let tables = BTreeSet::from_iter(metadata_paths.filter_map(|path| find_table_root(path)));
        match tables.into_iter().find(|(_, root)| data_paths().any(|path| path.starts_with(root))) {
            None => Ok(()),
            Some((format, root)) => Err(Error::permanent(format!(
                "./{root} holds a table in the {format} format, whose files include rows that it has removed; \
                 export its current rows as plain Parquet"
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_match_within_directories_and_skip_hidden_names() {
        let paths = ["in/a.csv", "in/x/b.csv", "in/_x/c.csv", "in/.d.csv", "inner/e.csv"];
        let matched = |pattern| Vec::from_iter(paths.into_iter().filter(|path| Glob::new(pattern).matches(path)));
        assert_eq!(matched("in/*.csv"), ["in/a.csv"]);
        assert_eq!([matched("in/**/*.csv"), matched("in/")], [["in/a.csv", "in/x/b.csv"]; 2]);
        assert_eq!(matched("in*/_x/?.csv"), ["in/_x/c.csv"]);
    }
}
