//! Removes rows from a merged table: by `DELETE`, or by ending them as `mode: history` and `deletes: mark` do.

use tailrace_model::{Plan, Retention, VALID_FROM, map_join};

use super::detail::SinkDetail;

#[derive(Clone, Copy, PartialEq)]
pub enum RemovalCause {
    /// The source no longer has the row.
    Deleted,
    /// A new row with its key is about to be inserted.
    Superseded,
}

/// In its conditions, `t` is the target.
pub struct RowRemoval<'a> {
    pub plan: &'a Plan,
    pub detail: &'a SinkDetail,
    pub cause: RemovalCause,
    /// SQL for the time of the change.
    pub time: String,
}

impl RowRemoval<'_> {
    /// Returns the statement for the rows that meet `condition`. If there is a `relation`, which includes its alias, the
    /// condition joins it. A table with a [`Retention`] must match each row to at most one row of `relation`.
    pub fn build_sql(&self, relation: Option<&str>, condition: &str) -> String {
        let Self { plan, detail, cause, time } = self;
        let target = detail.target.name.to_sql();
        let retention = plan.load.table.get_retention();
        let Some(retention) =
            retention.filter(|retention| *retention == Retention::History || *cause == RemovalCause::Deleted)
        else {
            let exists = relation.map(|relation| format!("EXISTS (SELECT 1 FROM {relation} WHERE {condition})"));
            return format!("DELETE FROM {target} t WHERE {}", exists.as_deref().unwrap_or(condition));
        };
        let end_column = retention.get_end_column();
        let start = if retention == Retention::History { format!(", t.{VALID_FROM}") } else { String::new() };
        let from = map_join(relation, "", |relation| format!(" FROM {relation}"));
        format!(
            "UPDATE {target} t SET {end_column} = greatest(({time})::timestamptz{start}){from} WHERE ({condition}) AND t.{end_column} IS NULL"
        )
    }
}

/// Returns ` AND ...` for the rows of `t` that the source still has, or an empty string if those are all its rows.
pub fn build_current_filter(plan: &Plan) -> String {
    map_join(plan.load.table.build_current_row_condition(), "", |condition| format!(" AND t.{condition}"))
}

/// Returns ` AND ...` for the rows of `t` that an incoming row with their key replaces. That includes a marked row.
pub fn build_replaceable_filter(plan: &Plan) -> String {
    if plan.load.table.get_retention() == Some(Retention::History) { build_current_filter(plan) } else { String::new() }
}
