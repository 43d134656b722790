//! Writes only the rows in which the target differs from the incoming rows. Rows are compared as multisets, by hash, so
//! they need no key.

use tailrace_model::{Result, map_join, quote_identifier, quote_literal};
use tailrace_sql_source::{build_where_clause, combine_conditions};

use super::apply::StagingApplier;
use crate::checksums::build_comparable_sql;

/// Each scored column costs one join.
const MAX_SCORED_COLUMNS: usize = 8;

/// After [`StagingApplier::build_hash_count_join`], the condition for a row of `s` that has no counterpart.
const IS_UNMATCHED: &str = "s._tailrace_number > coalesce(counts.count, 0)";

impl StagingApplier<'_> {
    /// Returns the columns whose values come from the source and are written to the target unchanged.
    pub fn list_compared_columns(&self) -> Vec<String> {
        let columns = self.plan.target.columns.iter().take(self.detail.columns.len() - self.detail.constants.len());
        columns.map(|target| target.column.name.clone()).filter(|name| !self.detail.is_generated(name)).collect()
    }

    /// Returns SQL for a hash of the columns `names` of the row `alias`.
    pub fn build_columns_hash(&self, alias: &str, names: &[String]) -> String {
        let columns = self.plan.target.columns.iter().map(|target| &target.column);
        let values = map_join(columns.filter(|column| names.contains(&column.name)), ", ", |column| {
            build_comparable_sql(format!("{alias}.{}", quote_identifier(&column.name)), &column.data_type)
        });
        format!("md5(ROW({values})::text)")
    }

    pub fn build_row_hash(&self, alias: &str) -> String {
        self.build_columns_hash(alias, &self.list_compared_columns())
    }

    /// Returns a condition for the target rows whose cursor value can match an incoming row. The bound is a constant,
    /// so the server can prune partitions and use an index.
    pub async fn build_cursor_scope(&self) -> Result<Option<String>> {
        let Some(cursor) = self.plan.load.table.config.cursor.as_deref().map(quote_identifier) else { return Ok(None) };
        let query = format!("SELECT min({cursor}), bool_or({cursor} IS NULL) AS has_null FROM {}", self.staging_table);
        let range = self.client.query_one(&query).await?;
        let from_minimum = range.get("min").map(|min| format!("{cursor} >= {}", quote_literal(min)));
        let bounds = from_minimum.into_iter().chain(range.get_bool("has_null").then(|| format!("{cursor} IS NULL")));
        Ok(Some(map_join(bounds, " OR ", |bound| bound)))
    }

    /// Returns a join of the first table's rows `s`, numbered per hash of `columns`, to the number of the second table's
    /// rows with the same hash. Each of `tables` is paired with its scope.
    fn build_hash_count_join(&self, tables: [(&str, &Option<String>); 2], columns: &[String]) -> String {
        let alias = self.get_target_alias();
        let hash = self.build_columns_hash(&alias, columns);
        let [rows, other_rows] =
            tables.map(|(table, scope)| format!("{table} AS {alias}{}", build_where_clause([scope.clone()])));
        format!(
            "(SELECT *, row_number() OVER (PARTITION BY _tailrace_hash) AS _tailrace_number \
             FROM (SELECT *, {hash} AS _tailrace_hash FROM {rows}) hashed) s \
             LEFT JOIN (SELECT {hash} AS hash, count(*) FROM {other_rows} GROUP BY 1) counts ON counts.hash = s._tailrace_hash"
        )
    }

    /// Returns a query for the incoming rows that the target lacks.
    pub fn build_missing_rows_query(&self, scope: &Option<String>, columns: &[String]) -> String {
        let target = self.get_target_sql();
        let count_join = self.build_hash_count_join([(self.staging_table, &None), (target.as_str(), scope)], columns);
        format!("SELECT s.* FROM {count_join} WHERE {IS_UNMATCHED}")
    }

    /// Returns a query for the target rows within `scope`. `_tailrace_is_surplus` marks those without an incoming row.
    pub fn build_target_rows_query(&self, scope: &Option<String>, columns: &[String]) -> String {
        let target = self.get_target_sql();
        let count_join = self.build_hash_count_join([(target.as_str(), scope), (self.staging_table, &None)], columns);
        format!("SELECT s.*, {IS_UNMATCHED} AS _tailrace_is_surplus FROM {count_join}")
    }

    /// Inserts the rows that the target lacks, by `columns`. Equal rows are counted, so real duplicates are inserted.
    pub async fn insert_missing_rows(&self, scope: &Option<String>, columns: &[String]) -> Result<u64> {
        self.insert_rows(&format!("({})", self.build_missing_rows_query(scope, columns)), "").await
    }

    /// Deletes the target rows within `scope` that occur more often in the target than in the incoming rows.
    pub async fn delete_surplus_rows(&self, scope: &Option<String>) -> Result<u64> {
        let alias = self.get_target_alias();
        let target_rows = self.build_target_rows_query(scope, &self.list_compared_columns());
        let surplus_query = format!("SELECT _tailrace_hash FROM ({target_rows}) s WHERE _tailrace_is_surplus");
        let is_surplus = format!("{} IN ({surplus_query})", self.build_row_hash(&alias));
        let filter = build_where_clause([scope.clone(), Some(is_surplus)]);
        self.client.execute(&format!("DELETE FROM {} AS {alias}{filter}", self.get_target_sql())).await
    }

    /// Extends `rows_query` with the number of columns in which each row equals a row of `table` that has the
    /// same `match_columns`. Without a key, this score distinguishes the earlier version of an incoming row from a row
    /// that the source has deleted.
    fn build_similarity_query(&self, rows_query: &str, table: &str, match_columns: &[String]) -> String {
        let other_columns = self.list_compared_columns().into_iter().filter(|name| !match_columns.contains(name));
        let scored_columns: Vec<_> =
            other_columns.take(if self.plan.source.key_is_unique { 0 } else { MAX_SCORED_COLUMNS }).collect();
        let joins = map_join(scored_columns.iter().enumerate(), "", |(index, name)| {
            let columns = [match_columns, std::slice::from_ref(name)].concat();
            let [hash, target] = ["f", "t"].map(|alias| self.build_columns_hash(alias, &columns));
            format!(" LEFT JOIN (SELECT DISTINCT {hash} AS hash FROM {table} f) f{index} ON f{index}.hash = {target}")
        });
        let score = map_join(0..scored_columns.len(), "", |index| format!(" + (f{index}.hash IS NOT NULL)::int"));
        format!("SELECT t.*, 0{score} AS _tailrace_likeness FROM ({rows_query}) t{joins}")
    }

    /// Overwrites target rows with the differing values of the incoming rows that have the same `match_columns`. Other
    /// target rows and target-only columns are unchanged. Returns the number of rows changed.
    pub async fn overwrite_stale_rows(&self, scope: &Option<String>, match_columns: &[String]) -> Result<u64> {
        let alias = self.get_target_alias();
        let compared_columns = self.list_compared_columns();
        let target_only_columns = self.detail.list_target_only_columns();
        let build_match_hash = |alias: &str| self.build_columns_hash(alias, match_columns);
        let missing_rows_query = self.build_missing_rows_query(scope, &compared_columns);
        let changed_count = self.client.count_rows(&format!("({missing_rows_query}) s")).await?;
        if changed_count == 0 {
            return Ok(0);
        }
        let number_rows_by_hash = |rows_query: &str, window: &str| {
            let match_hash = build_match_hash("s");
            format!(
                "(SELECT *, {match_hash} AS _tailrace_id, row_number() OVER (PARTITION BY {match_hash}{window}) AS _tailrace_pair FROM ({rows_query}) s)"
            )
        };
        let incoming_query = format!("SELECT * FROM {} s", number_rows_by_hash(&missing_rows_query, ""));
        let incoming_table = self.create_work_table("fresh", &incoming_query).await?;
        let has_match = format!("{} IN (SELECT _tailrace_id FROM {incoming_table})", build_match_hash(&alias));
        let scope = combine_conditions([scope.clone(), Some(has_match)]);

        // Rows with equal `match_columns` cannot be addressed individually, so all of them are deleted and reinserted.
        let values = map_join(self.detail.list_written_columns(), ", ", |name| {
            format!("CASE WHEN s._tailrace_id IS NULL THEN t.{0} ELSE s.{0} END AS {0}", quote_identifier(name))
        });
        let target_only_values = map_join(&target_only_columns, "", |name| format!(", t.{}", quote_identifier(name)));
        let target_rows = self.build_target_rows_query(&scope, &compared_columns);
        let scored_rows = self.build_similarity_query(&target_rows, &incoming_table, match_columns);
        let ranked_rows = number_rows_by_hash(&scored_rows, ", _tailrace_is_surplus ORDER BY _tailrace_likeness DESC");
        let replacement_query = format!(
            "SELECT {values}{target_only_values} FROM {ranked_rows} t LEFT JOIN {incoming_table} s \
             ON t._tailrace_is_surplus AND t._tailrace_id = s._tailrace_id AND t._tailrace_pair = s._tailrace_pair"
        );
        let replacement_table = self.create_work_table("kept", &replacement_query).await?;
        let filter = build_where_clause([scope]);
        self.client.execute(&format!("DELETE FROM {} AS {alias}{filter}", self.get_target_sql())).await?;
        self.insert_full_rows(&target_only_columns, &replacement_table, "").await?;
        self.client.execute_batch(&format!("DROP TABLE {incoming_table}, {replacement_table}")).await?;
        Ok(changed_count)
    }
}
