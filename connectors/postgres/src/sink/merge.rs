//! The statements of `merge`.

use tailrace_model::{
    CHANGED_COLUMN, Error, Result, Retention, RowOverlap, SourcePlan, TableSpec, map_join, quote_identifier,
    quote_identifiers,
};

use super::apply::{AppliedRowCounts, StagingApplier};
use super::matching::KeyMatch;
use super::removal::{RemovalCause, build_current_filter};

/// Returns the column that determines which of a key's rows is newest.
pub fn get_version_column<'a>(table: &'a TableSpec, source: &SourcePlan) -> Option<&'a String> {
    let is_selected = |name: &&String| source.columns.iter().any(|column| column.name == **name);
    table.config.version_by.as_ref().or(table.config.cursor.as_ref().filter(is_selected))
}

impl StagingApplier<'_> {
    /// Returns a subquery for the incoming rows, one per key.
    async fn build_newest_rows_query(&self) -> Result<String> {
        let source = &self.plan.source;
        let staging_table = self.staging_table;
        let filter = if self.detail.has_changed_flag { format!(" WHERE {CHANGED_COLUMN}") } else { String::new() };
        let key = quote_identifiers(&source.key);
        if !source.key_is_unique {
            if let Some(version_column) = get_version_column(&self.plan.load.table, source) {
                let order = format!("{key}, {} DESC NULLS LAST", quote_identifier(version_column));
                return Ok(format!("(SELECT DISTINCT ON ({key}) * FROM {staging_table}{filter} ORDER BY {order})"));
            }
            let duplicate_keys = format!("{staging_table} GROUP BY {key} HAVING count(*) > 1");
            if let Some(row) = self.describe_first_row(&duplicate_keys).await? {
                let message = format!("several rows have the key {row}; set `version_by` to say which is newest");
                return Err(Error::permanent(message));
            }
        }
        Ok(format!("(SELECT * FROM {staging_table}{filter})"))
    }

    pub async fn merge_rows(&self) -> Result<AppliedRowCounts> {
        let source = &self.plan.source;
        let target = self.get_target_sql();
        let incoming = self.build_newest_rows_query().await?;
        let key_match = self.build_key_match(&source.key).await?;
        let mut counts = AppliedRowCounts::default();
        let keeps_history = self.plan.load.table.get_retention() == Some(Retention::History);
        if source.implies_deletes(&self.plan.load.table) {
            let is_absent = key_match.build_no_match_condition(&format!("{} s", self.staging_table));
            let scope = source.repair_scope.as_ref().map_or_else(String::new, |scope| format!(" AND ({scope})"));
            let sql = self.build_removal(RemovalCause::Deleted).build_sql(None, &format!("{is_absent}{scope}"));
            counts.deleted = self.client.execute(&sql).await?;
        } else if !source.is_for_batches(&self.plan.load.table) {
            counts.deleted = self.delete_collation_equal_keys().await?;
        }
        let may_have_duplicates = self.plan.load.adopt || source.overlap.may_be_stale();
        let has_duplicate_keys = may_have_duplicates && self.has_duplicate_keys(&key_match).await?;
        if (source.overlap >= RowOverlap::Window || keeps_history) && !has_duplicate_keys {
            self.unstage_unchanged_rows(&incoming, &key_match).await?;
        }
        let version = self.detail.version_column.as_deref().map(quote_identifier);
        let newer_filter = map_join(version, "", |name| format!(" AND (s.{name} >= t.{name} OR t.{name} IS NULL)"));
        let values: Vec<_> = self.detail.list_written_columns().filter(|name| !source.key.contains(name)).collect();
        let target_only = self.detail.list_target_only_columns();
        // UPDATE preserves target-only columns and triggers no foreign key action. However, it cannot move a row to
        // another partition on Greenplum 6, and if there are no columns to preserve, DELETE scans less.
        let uses_update = !keeps_history && (!self.client.is_greenplum || !target_only.is_empty());
        let has_partitions = self.detail.target.existing.as_ref().is_some_and(|existing| existing.has_partitions);
        let mut new_key_filter = format!("WHERE {}", key_match.build_no_match_condition(&format!("{target} t")));
        if !uses_update {
            counts.overwritten = self.delete_matching_rows(&key_match, &incoming, &newer_filter).await?;
            if newer_filter.is_empty() {
                new_key_filter.clear();
            }
        } else if (self.client.is_greenplum && has_partitions) || has_duplicate_keys {
            // New keys are inserted first, since existing keys no longer meet `key_match` if they change partition.
            let work_table = self.copy_matching_rows(&incoming, &key_match, &newer_filter).await?;
            counts.written = self.insert_rows(&incoming, &new_key_filter).await?;
            self.delete_matching_rows(&key_match, &work_table, "").await?;
            counts.overwritten = self.insert_full_rows(&target_only, &work_table, "").await?;
            counts.written += counts.overwritten;
            self.client.execute_batch(&format!("DROP TABLE {work_table}")).await?;
            return Ok(counts);
        } else if !values.is_empty() {
            let updates = map_join(&values, ", ", |name| format!("{0} = s.{0}", quote_identifier(name)));
            for condition in &key_match.0 {
                let sql = format!("UPDATE {target} t SET {updates} FROM {incoming} s WHERE {condition}{newer_filter}");
                counts.written += self.client.execute(&sql).await?;
            }
            counts.overwritten = counts.written;
        }
        counts.written += self.insert_rows(&incoming, &new_key_filter).await?;
        Ok(counts)
    }

    /// Removes from the staging table the keys whose newest row the target already has, so that they are not rewritten.
    async fn unstage_unchanged_rows(&self, incoming: &str, key_match: &KeyMatch) -> Result<()> {
        let staging_table = self.staging_table;
        let target = self.get_target_sql();
        let key = &self.plan.source.key;
        let is_same =
            format!("{} = {}{}", self.build_row_hash("t"), self.build_row_hash("s"), build_current_filter(self.plan));
        for condition in &key_match.0 {
            let delete_sql = match self.plan.source.key_is_unique {
                true => format!(
                    "DELETE FROM {staging_table} s WHERE EXISTS (SELECT 1 FROM {target} t WHERE {condition} AND {is_same})"
                ),
                false => format!(
                    "DELETE FROM {staging_table} x WHERE {} IN (SELECT {} FROM {incoming} s JOIN {target} t ON {condition} AND {is_same})",
                    self.build_columns_hash("x", key),
                    self.build_columns_hash("s", key)
                ),
            };
            self.client.execute(&delete_sql).await?;
        }
        Ok(())
    }

    /// Another loader may have left duplicate keys in the target.
    async fn has_duplicate_keys(&self, key_match: &KeyMatch) -> Result<bool> {
        let key = quote_identifiers(&self.plan.source.key);
        let target = self.get_target_sql();
        let staging_table = self.staging_table;
        let duplicates_query = map_join(&key_match.0, " UNION ALL ", |condition| {
            format!(
                "(SELECT 1 FROM {target} t WHERE EXISTS (SELECT 1 FROM {staging_table} s WHERE {condition}) \
                 GROUP BY {key} HAVING count(*) > 1 LIMIT 1)"
            )
        });
        self.client.has_rows(&duplicates_query).await
    }

    /// Returns the name of a new work table with the matching rows and their values of the target-only columns.
    async fn copy_matching_rows(&self, incoming: &str, key_match: &KeyMatch, newer_filter: &str) -> Result<String> {
        let target_only = self.detail.list_target_only_columns();
        let target = self.get_target_sql();
        let key = Self::qualify_columns("s", &self.plan.source.key);
        let target_only_values = map_join(target_only, "", |name| format!(", t.{}", quote_identifier(name)));
        let select_sql = map_join(&key_match.0, " UNION ALL ", |condition| {
            format!(
                "(SELECT DISTINCT ON ({key}) s.*{target_only_values} FROM {incoming} s JOIN {target} t ON {condition}{newer_filter})"
            )
        });
        self.create_work_table("kept", &select_sql).await
    }
}
