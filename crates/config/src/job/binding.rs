//! Resolves a table entry: applies defaults, binds parameters, and checks for conflicting keys.

use tailrace_model::sql_text::{split_statements, validate_fragment};
use tailrace_model::{
    AuditColumn, Deletes, Error, LoadMode, LoadPath, ReplaceBy, Result, SchemaChanges, SelectList, StringList,
    TableConfig, is_path,
};

use crate::job::params::Params;

/// Applies `defaults`, binds `params`, and checks for conflicting keys.
pub(super) fn bind_entry(entry: TableConfig, defaults: &TableConfig, params: &Params) -> Result<TableConfig> {
    let explicit = entry.clone();
    let mut entry = apply_defaults(entry, defaults);
    drop_defaults_that_do_not_apply(&mut entry, &explicit);
    // Only a read of the whole table shows that a key has been deleted.
    let reads_whole_table = entry.filter.is_none() && entry.from.as_deref().is_some_and(|from| !is_path(from));
    if entry.mode == Some(LoadMode::History) && reads_whole_table && entry.max_rejects.is_none() {
        entry.deletes.get_or_insert(Deletes::Apply);
    }
    let select = if let Some(SelectList::Sql(sql)) = &mut entry.select { Some(sql) } else { None };
    let fragments = [
        ("query", entry.query.as_mut()),
        ("where", entry.filter.as_mut()),
        ("replace_where", entry.replace_where.as_mut()),
        ("partition_by", entry.partition_by.as_mut()),
        ("engine", entry.engine.as_mut()),
        ("select", select),
    ];
    for (key, sql) in fragments {
        let Some(sql) = sql else { continue };
        *sql = bind_fragment(key, sql, params)?;
    }
    for (key, scripts) in [("before", &mut entry.before), ("after", &mut entry.after)] {
        let Some(StringList(scripts)) = scripts else { continue };
        *scripts = parse_hook_statements(scripts, params).map_err(|error| error.context(format!("`{key}`")))?;
    }
    let values = [&mut entry.initial, &mut entry.lookback].into_iter().flatten().map(|value| &mut value.0);
    for text in values.chain([&mut entry.archive, &mut entry.done_file].into_iter().flatten()) {
        *text = params.substitute_in_text(text)?;
    }
    check_keys_agree(&entry).map(|()| entry)
}

/// Applies `defaults`. `deletes: mark` implies `merge`, and as a default applies only to that mode.
pub(super) fn apply_defaults(entry: TableConfig, defaults: &TableConfig) -> TableConfig {
    let explicit_deletes = entry.deletes;
    let mut entry = entry.with_defaults(defaults);
    if entry.deletes == Some(Deletes::Mark) && *entry.mode.get_or_insert(LoadMode::Merge) != LoadMode::Merge {
        entry.deletes = explicit_deletes;
    }
    entry
}

/// Resets inapplicable keys to their values in `explicit`, so that a default for one mode does not invalidate another.
fn drop_defaults_that_do_not_apply(entry: &mut TableConfig, explicit: &TableConfig) {
    let reads_files = entry.from.as_deref().is_some_and(is_path);
    if reads_files || explicit.mode == Some(LoadMode::Replace) {
        entry.cursor = explicit.cursor.clone();
    }
    if !reads_files {
        entry.reset_file_keys(explicit);
        entry.encoding.clone_from(&explicit.encoding);
        if explicit.audit_columns.is_none() {
            entry.audit_columns.iter_mut().for_each(|columns| columns.retain(|column| *column != AuditColumn::File));
        }
    }
    if entry.cursor.is_none() {
        entry.initial = explicit.initial.clone();
        entry.lookback = explicit.lookback.clone();
    }
    if entry.mode.is_some_and(|mode| mode != LoadMode::Replace) {
        entry.replace_where = explicit.replace_where.clone();
        entry.replace_by = explicit.replace_by;
    }
    if entry.has_slice() {
        entry.replace_by = explicit.replace_by;
    }
    if !entry.is_merged() {
        entry.deletes = explicit.deletes;
    }
    if explicit.has_deletes() {
        entry.max_rejects = explicit.max_rejects;
    }
}

fn check_keys_agree(entry: &TableConfig) -> Result<()> {
    let mode = entry.mode.unwrap_or(LoadMode::Replace);
    let replaces = mode == LoadMode::Replace;
    let has_cursor = entry.cursor.is_some();
    let has_cursor_keys = entry.initial.is_some() || entry.lookback.is_some();
    let has_replace_keys = entry.replace_where.is_some() || entry.replace_by.is_some();
    let truncates = entry.replace_by == Some(ReplaceBy::Truncate);
    let may_reject = entry.max_rejects.is_some_and(|rejects| !rejects.is_zero());
    let is_partial = has_cursor || entry.filter.is_some() || entry.query.is_some();
    let has_deletes = entry.has_deletes();
    let marks_deletes = entry.deletes == Some(Deletes::Mark);
    let recreates = entry.schema_changes == Some(SchemaChanges::Recreate);
    let is_empty = |names: &Option<StringList>| names.as_ref().is_some_and(|names| names.0.is_empty());
    let selects_nothing = entry.select == Some(SelectList::Columns(Vec::new()));
    let has_empty_list = selects_nothing || is_empty(&entry.key) || is_empty(&entry.distributed_by);
    check_conflicts(&[
        (entry.from.is_some() == entry.query.is_some(), "give either `from` or `query`"),
        (
            is_partial && entry.mode.is_none(),
            "state `mode` with `cursor`, `where` or `query`, since `replace` would remove the target's other rows",
        ),
        (replaces && has_cursor, "`replace` with a `cursor` would keep only the newest rows; use `append` or `merge`"),
        (!replaces && has_replace_keys, "`replace_where` and `replace_by` need `mode: replace`"),
        (entry.has_slice() && truncates, "`replace_by: truncate` cannot replace a slice; drop it or `replace_where`"),
        (!has_cursor && has_cursor_keys, "`initial` and `lookback` need a `cursor`"),
        (mode == LoadMode::DeleteInsert && entry.key.is_none(), "`delete_insert` needs a `key`"),
        (has_deletes && !entry.is_merged(), "`deletes` needs `mode: merge`"),
        (
            marks_deletes && mode == LoadMode::History,
            "`mode: history` records a delete in `_valid_to`; remove `deletes: mark`",
        ),
        (
            recreates && (marks_deletes || mode == LoadMode::History),
            "`schema_changes: recreate` would lose the rows that `mode: history` and `deletes: mark` keep",
        ),
        (has_deletes && may_reject, "`deletes` cannot go with `max_rejects`, since a rejected row would look deleted"),
        (entry.read_path == Some(LoadPath::Native), "`native` is only a `load_path`; use `read_path: segments`"),
        (has_empty_list, "`select`, `key` and `distributed_by` cannot be empty"),
    ])
}

/// Fails with the reason of the first conflict that applies.
pub(super) fn check_conflicts(conflicts: &[(bool, &str)]) -> Result<()> {
    conflicts.iter().find(|(applies, _)| *applies).map_or(Ok(()), |(_, reason)| Err(Error::usage(*reason)))
}

pub(super) fn bind_fragment(key: &str, sql: &str, params: &Params) -> Result<String> {
    let fragment = params.substitute_in_sql(sql).and_then(|sql| validate_fragment(&sql));
    fragment.map_err(|error| error.context(format!("`{key}`")))
}

/// Splits `scripts` into statements, and rejects transaction control. Hooks run inside the publishing transaction, so
/// ending it would publish a partial load.
fn parse_hook_statements(scripts: &[String], params: &Params) -> Result<Vec<String>> {
    let mut statements = Vec::new();
    for script in scripts {
        statements.extend(split_statements(&params.substitute_in_sql(script)?)?);
    }
    for statement in &statements {
        let keyword = statement.split(|c: char| !c.is_alphabetic()).next().unwrap_or_default().to_uppercase();
        if ["BEGIN", "START", "COMMIT", "END", "ROLLBACK", "ABORT", "PREPARE"].contains(&keyword.as_str()) {
            let message = format!("{keyword} is not allowed, since this runs inside the publishing transaction");
            return Err(Error::usage(message));
        }
    }
    Ok(statements)
}
