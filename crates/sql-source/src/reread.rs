//! Determines which rows an incremental load must re-read because the saved position cannot detect their changes.

use std::collections::BTreeSet;

use tailrace_connector_api::PlanContext;
use tailrace_model::{RowOverlap, map_join};

use crate::{ColumnVersion, Dialect, Selection, SourceVersion};

/// The source's information about the physical tables that store its rows.
#[derive(Default)]
pub struct SourceStorage {
    /// The ids of the tables that have no rows.
    pub empty_table_ids: BTreeSet<u32>,
    /// A SQL expression for the id of the table that stores a row.
    pub table_id_expression: Option<&'static str>,
    /// Whether row versions identify the rows written by a table rewrite.
    pub finds_rewritten_rows: bool,
}

#[derive(Default)]
pub struct RereadPlan {
    /// If set, every row is read, for this reason.
    pub full_read_reason: Option<String>,
    /// Conditions for the rows to read in addition to the changed rows, if `full_read_reason` is `None`.
    pub conditions: Vec<String>,
    pub overlap: RowOverlap,
    pub redefined_columns: BTreeSet<String>,
    pub notes: Vec<String>,
}

impl RereadPlan {
    pub fn require_full_read(&mut self, reason: impl Into<String>) {
        self.full_read_reason.get_or_insert(reason.into());
        self.overlap = RowOverlap::Complete;
    }

    pub fn mark_all_columns_redefined(&mut self, selection: &Selection, cursor: &str) {
        let names = selection.columns.iter().map(|column| column.name.clone());
        self.redefined_columns.extend(names.filter(|name| name != cursor));
    }

    fn add_condition(&mut self, condition: String, note: String) {
        self.conditions.push(condition);
        self.notes.push(note);
    }

    /// Re-reads rows so that existing target rows get a value for each column that the last load lacked.
    pub fn compare_columns(&mut self, dialect: &dyn Dialect, selection: &Selection, plan_context: PlanContext<'_>) {
        let PlanContext { loaded_columns, target_columns, .. } = plan_context;
        let names = selection.columns.iter().map(|column| &column.name);
        for name in names.filter(|name| !loaded_columns.is_empty() && !loaded_columns.contains(name)) {
            let has_old_values = target_columns.iter().any(|column| column.name == *name);
            if has_old_values || selection.expression_hashes.contains_key(name) {
                self.require_full_read(format!("the column \"{name}\" is new"));
            } else {
                let condition = format!("NOT ({})", dialect.build_null_condition(&dialect.quote_identifier(name)));
                let note = format!("the rows with a value in the new column \"{name}\" are read again");
                self.add_condition(condition, note);
                self.overlap = self.overlap.max(RowOverlap::Partial);
            }
        }
    }

    pub fn compare_versions(
        &mut self,
        saved: &SourceVersion,
        current: &SourceVersion,
        storage: &SourceStorage,
        selection: &Selection,
        cursor: &str,
    ) {
        let saved_names = &saved.column_name_hashes;
        let is_renamed = |(id, names): (_, &Vec<u32>)| saved_names.get(id).is_some_and(|old| !names.starts_with(old));
        let is_redefined = saved.relation_id != current.relation_id || saved.definition != current.definition;
        if is_redefined || current.column_name_hashes.iter().any(is_renamed) {
            self.mark_all_columns_redefined(selection, cursor);
            return self.require_full_read("the source has been replaced or redefined");
        }
        let is_relabeled = |(id, label): (&u32, &u32)| saved.enum_label_hashes.get(id).is_some_and(|old| old != label);
        if current.enum_label_hashes.iter().any(is_relabeled) {
            self.mark_all_columns_redefined(selection, cursor);
            self.require_full_read("a value of an enum type has been renamed");
        }
        if !current.merge_key.is_empty() && saved.merge_key != current.merge_key {
            self.require_full_read("the table was not merged by this `key` before");
        }
        let is_rewritten = |id: &u32| saved.file_ids.get(id).is_some_and(|file| *file != current.file_ids[id]);
        let has_rewrite = current.file_ids.keys().any(is_rewritten);
        for (name, ColumnVersion(id, revision)) in &current.columns {
            let Some(ColumnVersion(saved_id, saved_revision)) = saved.columns.get(name) else { continue };
            let is_selected = selection.columns.iter().any(|column| column.name == *name);
            let is_changed = id != saved_id || (has_rewrite && revision != saved_revision);
            if is_changed && (is_selected || !selection.expression_hashes.is_empty()) {
                self.redefined_columns.extend([name].into_iter().chain(selection.expression_hashes.keys()).cloned());
                self.require_full_read(format!("the column \"{name}\" has been replaced or converted"));
            }
        }
        if has_rewrite && current.columns.is_empty() {
            // Under a view or a query, any column may have been converted.
            self.mark_all_columns_redefined(selection, cursor);
        }
        let misses_rewrite = |id: &u32| is_rewritten(id) && !storage.finds_rewritten_rows;
        let is_unread = |id: &&u32| !saved.file_ids.contains_key(id) || misses_rewrite(id);
        let nonempty_table_ids = current.file_ids.keys().filter(|id| !storage.empty_table_ids.contains(id));
        let unread_table_ids: Vec<_> = nonempty_table_ids.filter(is_unread).collect();
        let has_removed_table = saved.file_ids.keys().any(|id| !current.file_ids.contains_key(id));
        if has_rewrite || (has_removed_table && !unread_table_ids.is_empty()) {
            self.overlap = self.overlap.max(RowOverlap::Partial);
        }
        match storage.table_id_expression {
            _ if unread_table_ids.is_empty() => {}
            Some(table_id_expression) => self.add_condition(
                format!("{table_id_expression} IN ({})", map_join(&unread_table_ids, ", ", |id| id.to_string())),
                format!("new or rewritten partitions are read in full: {}", unread_table_ids.len()),
            ),
            None => self.require_full_read("a table that stores the source's rows is new or has been rewritten"),
        }
    }
}
