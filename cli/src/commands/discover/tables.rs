//! Entries for a database's tables.

use serde::Deserialize;
use tailrace_config::Job;
use tailrace_model::{
    Result, SourceTable, StringList, TableConfig, TablePattern, TableReport, derive_table_name, format_path, is_path,
    map_join, normalize_name, quote_identifier,
};

use super::DiscoveredJob;
use super::yaml::format_scalar;
use crate::args::DiscoverArgs;
use crate::render::format_row_count;

/// Substrings of the names of last-modified columns, most likely first.
const UPDATE_WORDS: [&str; 6] = ["updat", "modif", "chang", "edit", "обновл", "измен"];
/// Substrings of the names of creation-time columns. Such a cursor misses updates, unless the source has row versions.
const INSERT_WORDS: [&str; 2] = ["creat", "созда"];

pub fn build_discovery_job(args: &DiscoverArgs) -> Job {
    let build_entry = |from| TableConfig { from: Some(from), ..TableConfig::default() };
    let tables = match &args.files {
        Some(path) => vec![TableConfig { into: Some("files".to_owned()), ..build_entry(format_path(path)) }],
        None if args.schema.is_empty() => vec![build_entry("*.*".to_owned())],
        None => args.schema.iter().map(|name| build_entry(format!("{}.*", quote_identifier(name)))).collect(),
    };
    Job { tables, ..Job::default() }
}

/// If `job` is set, returns only the tables that it does not list.
pub(super) fn build_entries(tables: &[&TableReport], args: &DiscoverArgs, job: Option<&Job>) -> Result<DiscoveredJob> {
    let is_file_source = args.files.is_some();
    let Some(job) = job else {
        if args.capture {
            return build_captured_entries(tables, &args.schema);
        }
        let entries = tables.iter().map(|table| format_entry(table, is_file_source, &[])).collect::<Result<_>>()?;
        let offer =
            "# This source's log can be read instead of scanning its tables: run `tailrace discover` with --capture.";
        let keys =
            Vec::from_iter(tables.iter().any(|table| table.detail["can_capture"] == true).then(|| offer.to_owned()));
        return Ok(DiscoveredJob { keys, entries });
    };
    let source = &super::redact_secrets(&args.source)?;
    let default_source = job.defaults.as_ref().and_then(|defaults| defaults.source.as_ref()).or(job.source.as_ref());
    let matches_source = |name: &String| normalize_name(name) == normalize_name(&args.source) || name == source;
    let is_this_source = |name: Option<&String>| name.is_some_and(matches_source);
    let source_entries = job.tables.iter().filter(|entry| is_this_source(entry.source.as_ref().or(default_source)));
    let names = source_entries.flat_map(|entry| entry.from.iter().chain(StringList::as_slice_or_empty(&entry.except)));
    let (paths, names): (Vec<_>, Vec<_>) = names.partition(|name| is_path(name));
    let patterns = names.into_iter().map(|name| TablePattern::parse(&replace_parameters_with_wildcards(name)));
    let existing_patterns: Vec<_> = patterns.collect::<Result<_>>()?;
    let mut extra_keys = vec!["active: false".to_owned()];
    extra_keys.extend((!is_this_source(default_source)).then(|| format!("source: {}", format_scalar(source))));
    let mut entries = Vec::new();
    for table in tables {
        let is_listed = match args.files {
            Some(_) => paths.iter().any(|path| path.trim_start_matches("./") == table.from),
            None => TablePattern::parse(&table.from)
                .map(|name| existing_patterns.iter().any(|pattern| pattern.matches(&name.to_table_name())))?,
        };
        if !is_listed {
            entries.push(format_entry(table, is_file_source, &extra_keys)?);
        }
    }
    Ok(DiscoveredJob { entries, ..DiscoveredJob::default() })
}

fn build_captured_entries(tables: &[&TableReport], schemas: &[String]) -> Result<DiscoveredJob> {
    let mut entries = Vec::new();
    for table in tables {
        let SourceTable { row_count, can_capture, .. } = SourceTable::deserialize(&table.detail)?;
        let first_line = format!("- from: {}  # about {}", format_scalar(&table.from), format_row_count(row_count));
        let inactive = "  active: false  # cannot be captured yet; `tailrace plan` gives the remedy when it is active";
        entries.push([first_line].into_iter().chain((!can_capture).then(|| inactive.to_owned())).collect());
    }
    let name = format_scalar(&if schemas.is_empty() { "all_schemas".to_owned() } else { schemas.join("_") });
    let keys =
        vec![format!("name: {name}  # identifies the capture, so each job needs its own"), "capture: log".to_owned()];
    Ok(DiscoveredJob { keys, entries })
}

/// The entry's lines, without the list's indentation.
fn format_entry(table: &TableReport, is_file_source: bool, extra_keys: &[String]) -> Result<Vec<String>> {
    let SourceTable { columns, key, row_count, has_row_versions, .. } = SourceTable::deserialize(&table.detail)?;
    let scalars = columns.iter().filter(|column| !column.data_type.is_array);
    let timestamps = scalars.filter(|column| column.data_type.name.starts_with("timestamp"));
    let find_column = |word: &str| timestamps.clone().find(|column| column.name.to_lowercase().contains(word));
    let detects_updates = has_row_versions || UPDATE_WORDS.into_iter().find_map(find_column).is_some();
    let cursor = UPDATE_WORDS.into_iter().chain(INSERT_WORDS).find_map(find_column);
    let mut keys = extra_keys.to_vec();
    keys.extend((!key.is_empty()).then(|| format!("key: [{}]", map_join(&key, ", ", |name| format_scalar(name)))));
    if is_file_source {
        keys.extend(derive_table_name(&table.from).is_none().then(|| "into: files".to_owned()));
        keys.push("columns:".to_owned());
        let types = columns.iter().map(|column| (&column.name, column.data_type.to_string()));
        keys.extend(types.map(|(name, data_type)| format!("  {}: {}", format_scalar(name), format_scalar(&data_type))));
    }
    match cursor.filter(|_| !is_file_source).map(|cursor| format!("cursor: {}", format_scalar(&cursor.name))) {
        Some(cursor) if !key.is_empty() && detects_updates => {
            keys.extend(["mode: merge".to_owned(), cursor, "deletes: true  # false keeps deleted rows".to_owned()])
        }
        Some(cursor) => keys.push(format!("# If rows are only ever added, use `mode: append` and `{cursor}`.")),
        None => {}
    }
    let from = if is_file_source { format_path(&table.from) } else { table.from.clone() };
    let first_line = format!("- from: {}  # about {}", format_scalar(&from), format_row_count(row_count));
    Ok([first_line].into_iter().chain(keys.iter().map(|line| format!("  {line}"))).collect())
}

/// An inactive entry would override a wildcard, so a table counts as listed if any parameter value yields its name.
fn replace_parameters_with_wildcards(name: &str) -> String {
    map_join(name.split("{{"), "*", |part| part.split_once("}}").map_or(part, |(_, after)| after).to_owned())
}
