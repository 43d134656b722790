//! From an entry and its source to a table specification.

use std::sync::Arc;

use tailrace_model::{
    Error, KeyScope, LoadMode, MessageFilter, MultipleFiles, Result, SelectList, SourceSpec, Subscription, TableConfig,
    TableName, TablePattern, TableSpec, TimeZone, derive_table_name, format_path, is_url, normalize_relative_path,
};

use crate::job::binding::check_conflicts;
use crate::job::params::Params;

/// `entry` has been through [`super::binding::bind_entry`]; `source_spec` is its table, or one its pattern matched.
pub fn build_table(entry: &TableConfig, source_spec: SourceSpec, params: &Params) -> Result<TableSpec> {
    let missing = |key| Error::usage(format!("`{key}` is missing; give a connection's name or a URL"));
    let source = entry.source.clone().ok_or_else(|| missing("source"))?;
    let target = entry.target.clone().ok_or_else(|| missing("target"))?;
    let into = match (&entry.into, &source_spec) {
        (Some(into), _) => resolve_target_name(into, &source, &source_spec, params)?,
        (None, SourceSpec::Table(name)) => name.clone(),
        (None, SourceSpec::Topic(subscription)) => TableName { schema: None, ..subscription.get_placeholder_values() },
        (None, SourceSpec::Files(_)) => resolve_target_name("{table}", &source, &source_spec, params)?,
        (None, SourceSpec::Query(_)) => return Err(Error::usage("a `query` needs `into`, the target table")),
    };
    let mut keys = TableConfig { into: Some(into.to_string()), except: None, ..entry.clone() };
    keys.from = match &source_spec {
        SourceSpec::Table(name) => Some(name.to_string()),
        SourceSpec::Files(path) => Some(format_path(path)),
        SourceSpec::Topic(Subscription { filter: MessageFilter::Aggregate(name), .. }) => Some(name.clone()),
        SourceSpec::Topic(Subscription { filter: MessageFilter::All, topic }) => Some(topic.name.clone()),
        SourceSpec::Topic(_) | SourceSpec::Query(_) => None,
    };
    match source_spec {
        SourceSpec::Files(_) => check_for_files(&keys).and_then(|()| check_scope(&keys, KeyScope::Files))?,
        SourceSpec::Topic(_) => {}
        SourceSpec::Table(_) | SourceSpec::Query(_) => check_scope(&keys, KeyScope::Sql)?,
    }
    keys.target_time_zone.as_deref().map(TimeZone::parse).transpose()?;
    let confirms_whole_table = !keys.has_slice() && keys.replace_where.take().is_some();
    let reads_topic = matches!(source_spec, SourceSpec::Topic(_));
    let default_mode = if reads_topic { LoadMode::Append } else { LoadMode::Replace };
    let mode = if entry.is_merged() { LoadMode::Merge } else { entry.mode.unwrap_or(default_mode) };
    let table = TableSpec {
        source,
        target,
        source_spec,
        into,
        mode,
        capture: None,
        config: keys,
        has_filter_parameter: false,
        confirms_whole_table,
        sibling_source_keys: Arc::default(),
        previous_source_key: None,
    };
    if reads_topic { table.check_topic_keys() } else { Ok(()) }.map(|()| table)
}

fn resolve_target_name(template: &str, source: &str, source_spec: &SourceSpec, params: &Params) -> Result<TableName> {
    let name = match source_spec {
        SourceSpec::Table(name) => Some(name.clone()),
        SourceSpec::Topic(subscription) => Some(subscription.get_placeholder_values()),
        SourceSpec::Files(path) => derive_table_name(path).map(|name| TableName { schema: None, table: name.into() }),
        SourceSpec::Query(_) => None,
    };
    let name = name.as_ref();
    let source = Some(source).filter(|source| !is_url(source));
    let expand_placeholders = |part: &str| {
        let mut expanded = String::new();
        let mut rest = part;
        while let Some(start) = rest.find('{') {
            let terminator = if rest[start..].starts_with("{{") { "}}" } else { "}" };
            let end = rest[start..].find(terminator).map_or(rest.len(), |length| start + length + terminator.len());
            let value = match &rest[start..end] {
                "{source}" => source.map(str::to_owned).ok_or("{source} needs a named connection, not a URL"),
                "{schema}" => name.and_then(|name| name.schema.clone()).ok_or("{schema} needs a table in `from`"),
                "{table}" if let Some(name) = name => Ok(name.table.clone()),
                "{table}" => Err("give the table's name, since `from` has none for {table}"),
                parameter if terminator == "}}" => Ok(params.substitute_in_text(parameter)?),
                _ => Err("the placeholders are {source}, {schema}, {table} and {{ parameter }}"),
            };
            expanded += &rest[..start];
            expanded += &value.map_err(|reason| Error::usage(format!("`into`: {reason}")))?;
            rest = &rest[end..];
        }
        Ok(expanded + rest)
    };
    let pattern = TablePattern::parse(template)?;
    if pattern.has_wildcard() {
        return Err(Error::usage("`into` cannot have a wildcard; use {schema} and {table}"));
    }
    Ok(pattern.try_map(expand_placeholders)?.to_table_name())
}

/// Fails if the entry has a key that a source of `scope` does not read.
fn check_scope(entry: &TableConfig, scope: KeyScope) -> Result<()> {
    let file_column = (entry.has_file_column() && scope != KeyScope::Files)
        .then_some(("audit_columns: [_file]", &[KeyScope::Files][..]));
    let Some((key, scopes)) = entry.find_key_outside(scope).or(file_column) else { return Ok(()) };
    Err(Error::usage(match [KeyScope::Topic, KeyScope::Files].map(|scope| scopes.contains(&scope)) {
        [true, true] => format!("`{key}` needs a job with a `topic`, or files in `from`"),
        [true, false] => format!("`{key}` needs a job with a `topic`"),
        [false, _] => format!("`{key}` needs files in `from`"),
    }))
}

fn check_for_files(entry: &TableConfig) -> Result<()> {
    entry.archive.as_deref().map(normalize_relative_path).transpose()?;
    let appends_newest = entry.mode == Some(LoadMode::Append) && entry.multiple_files == Some(MultipleFiles::Newest);
    let deletes_archived = entry.has_deletes() && entry.archive.is_some();
    let is_archive_empty = entry.archive.as_ref().is_some_and(|path| path.trim_matches(['.', '/']).is_empty());
    check_conflicts(&[
        (entry.cursor.is_some(), "files have no `cursor`; `mode: append` loads each of them once"),
        (
            entry.done_file.as_ref().is_some_and(|name| name.is_empty() || name.contains(['/', '*', '?'])),
            "`done_file` must be a file name without a directory or a wildcard, such as _SUCCESS or {file}.done",
        ),
        (appends_newest, "`multiple_files: newest` cannot go with `mode: append`, which loads every file"),
        (entry.split_by.is_some(), "files are split by their size, so `split_by` does not apply"),
        (matches!(&entry.select, Some(SelectList::Sql(_))), "for files, write `select` as a list of columns"),
        (entry.is_merged() && entry.key.is_none(), "`merge` needs a `key`, since files have none"),
        (deletes_archived, "`deletes` cannot go with `archive`, since the archived files' rows would look deleted"),
        (is_archive_empty, "`archive` must name a directory"),
    ])
}
