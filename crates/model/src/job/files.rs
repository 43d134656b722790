//! Entries that read files: distinguishing paths from table names, and parsing file extensions.

use super::{AuditColumn, Compression, Format, TableConfig};
use crate::{Error, Result};

/// Known extensions. `None` means that the extension does not identify a format.
const EXTENSIONS: [(&str, Option<Format>); 10] = [
    ("csv", Some(Format::Csv)),
    ("tsv", Some(Format::Csv)),
    ("psv", Some(Format::Csv)),
    ("tbl", Some(Format::Csv)),
    ("txt", None),
    ("dat", None),
    ("json", Some(Format::Jsonl)),
    ("jsonl", Some(Format::Jsonl)),
    ("ndjson", Some(Format::Jsonl)),
    ("parquet", Some(Format::Parquet)),
];

/// The parsed last component of a path.
pub struct FileName<'a> {
    pub stem: &'a str,
    /// The lowercase extension, if it is a known one.
    pub extension: Option<&'static str>,
    pub format: Option<Format>,
    pub compression: Compression,
}

impl<'a> FileName<'a> {
    pub fn parse(path: &'a str) -> Self {
        let strip_extension = |name: &'a str, extension: &str| {
            name.rsplit_once('.').filter(|(_, last)| last.eq_ignore_ascii_case(extension)).map(|(stem, _)| stem)
        };
        let name = path.rsplit('/').next().unwrap_or_default();
        let codecs = [("gz", Compression::Gzip), ("zst", Compression::Zstd)];
        let stripped = codecs.iter().find_map(|&(extension, codec)| Some((strip_extension(name, extension)?, codec)));
        let (name, compression) = stripped.unwrap_or((name, Compression::None));
        for (extension, format) in EXTENSIONS {
            if let Some(stem) = strip_extension(name, extension) {
                return Self { stem, extension: Some(extension), format, compression };
            }
        }
        Self { stem: name, extension: None, format: None, compression }
    }
}

/// Whether `from` means files. Double quotes always mean a table.
pub fn is_path(from: &str) -> bool {
    !from.contains('"') && (from.contains('/') || FileName::parse(from).extension.is_some())
}

/// Formats `path` so that `from` does not parse it as a table name.
pub fn format_path(path: &str) -> String {
    if is_path(path) { path.to_owned() } else { format!("./{path}") }
}

/// Strips a leading `./` from `path`. Fails unless the path is inside the connection's root directory.
pub fn normalize_relative_path(path: &str) -> Result<&str> {
    let path = path.trim_start_matches("./");
    if path.starts_with('/') || path.contains("//") || path.split('/').any(|part| matches!(part, "." | "..")) {
        let rule = "must be below its connection's, with no `..`, `//` or `/` at the start";
        return Err(Error::usage(format!("the path \"{path}\" {rule}")));
    }
    Ok(path)
}

/// Returns the value of `{table}`: the file's stem or, if that has wildcards, the directory name.
pub fn derive_table_name(pattern: &str) -> Option<&str> {
    let mut names = [FileName::parse(pattern).stem].into_iter().chain(pattern.rsplit('/').skip(1));
    names.find(|name| !name.is_empty() && !name.contains(['*', '?']))
}

impl TableConfig {
    /// Whether `replace_where` is set to a value other than `true`, which means the whole table.
    pub fn has_slice(&self) -> bool {
        self.replace_where.as_ref().is_some_and(|slice| !slice.trim().eq_ignore_ascii_case("true"))
    }

    pub fn has_deletes(&self) -> bool {
        self.deletes.is_some_and(|deletes| deletes != super::Deletes::Ignore)
    }

    /// Whether the mode keeps one current row for each key.
    pub fn is_merged(&self) -> bool {
        matches!(self.mode, Some(super::LoadMode::Merge | super::LoadMode::History))
    }

    pub fn has_file_column(&self) -> bool {
        self.audit_columns.iter().flatten().any(|column| *column == AuditColumn::File)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_distinguished_from_table_names() {
        assert!(["a/b", "a.CSV", "*.jsonl.gz", "in/"].into_iter().all(is_path));
        assert!(!["public.orders", "public.\"csv\"", "csv", "\"a/b\"", "a.gz"].into_iter().any(is_path));
        assert_eq!(
            ["in/orders.csv.gz", "orders/**/*.csv", "*.csv"].map(derive_table_name),
            [Some("orders"), Some("orders"), None]
        );
        assert!(["../a", "a/../../b", "/etc/a", "a//b"].into_iter().all(|path| normalize_relative_path(path).is_err()));
    }
}
