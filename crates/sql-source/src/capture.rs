//! What every SQL source requires of a captured table.

use tailrace_model::{Error, Result, SelectList, SourceSpec, TableName, TableSpec, has_word, quote_identifier};

use crate::build_non_sql_source_error;
use crate::split::is_deterministic;

pub fn get_table_name(table: &TableSpec) -> Result<&TableName> {
    let SourceSpec::Table(name) = &table.source_spec else {
        return Err(build_non_sql_source_error(&table.source_spec));
    };
    Ok(name)
}

/// Whether `filter` may refer to `column`. Unquoted names are not case-sensitive.
pub fn is_used_by_filter(filter: Option<&String>, column: &str) -> bool {
    let spellings = [column.to_owned(), quote_identifier(column)];
    filter.is_some_and(|sql| spellings.iter().any(|name| has_word(&sql.to_lowercase(), &name.to_lowercase())))
}

/// Whether the capture of `table` reads `column` from the log.
pub fn is_column_captured(table: &TableSpec, column: &str) -> bool {
    match &table.config.select {
        Some(SelectList::Columns(names)) => {
            names.iter().any(|name| name == column) || is_used_by_filter(table.config.filter.as_ref(), column)
        }
        _ => true,
    }
}

pub fn check_filter(table: &TableSpec) -> Result<()> {
    if table.config.filter.as_deref().is_none_or(is_deterministic) {
        return Ok(());
    }
    Err(Error::permanent(
        "a captured table's `where` must depend only on its row, since a row is tested only when it changes; \
         compare columns with constants, without subqueries, the current time or functions other than lower, upper, \
         coalesce and nullif",
    ))
}

/// Whether each change must have all its values. A row that begins to meet `where` can otherwise take them from the
/// source's present row, which is wrong if no later change replaces or deletes it in the target.
pub fn needs_logged_values(table: &TableSpec) -> bool {
    table.config.filter.is_some() && (table.get_retention().is_some() || !table.propagates_deletes())
}
