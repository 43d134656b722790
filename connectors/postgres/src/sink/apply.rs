//! Each load mode's statements for moving rows from a staging table into the locked target.

use tailrace_ledger::{build_reused_cursor_error, may_reuse_cursor};
use tailrace_model::{
    Error, LoadMode, Plan, Result, RowOverlap, SourcePlan, StringList, map_join, parenthesize, quote_identifier,
    quote_identifiers,
};
use tailrace_sql_source::combine_conditions;

use super::detail::SinkDetail;
use super::transfer::classify_insert_error;
use crate::client::{Client, classify_error};

const MAX_SAMPLED_PAIRS: u32 = 1000;

#[derive(Default)]
pub struct AppliedRowCounts {
    pub written: u64,
    /// The number of rows deleted without a replacement.
    pub deleted: u64,
    /// The number of rows replaced by a newer version.
    pub overwritten: u64,
}

impl AppliedRowCounts {
    pub fn from_written(written: u64) -> Self {
        Self { written, ..Self::default() }
    }
}

/// In its statements, `t` is the target and `s` is the incoming rows.
pub struct StagingApplier<'a> {
    pub client: &'a Client,
    pub plan: &'a Plan,
    pub detail: &'a SinkDetail,
    pub staging_table: &'a str,
}

impl StagingApplier<'_> {
    /// Applies the `row_count` rows of the staging table to the target, and drops the staging table.
    pub async fn apply_rows(&self, row_count: u64) -> Result<AppliedRowCounts> {
        let staging_table = self.staging_table;
        self.check_replace_where().await?;
        let mut settings = vec![("default_statistics_target", "1")];
        if self.detail.target.existing.as_ref().is_some_and(|existing| existing.needs_index_hint) {
            settings.extend([("enable_nestloop", "on"), ("random_page_cost", "2")]);
        }
        let mut reset_sql = String::new();
        if self.detail.needs_reconciliation {
            let set_sql = map_join(&settings, "", |(name, value)| format!("SET LOCAL {name} = {value};"));
            // The `after` hook comes later in this transaction.
            reset_sql = map_join(&settings, "", |(name, _)| format!("SET LOCAL {name} TO DEFAULT;"));
            // Without statistics, the planner might hash the whole target to find a few rows.
            let key = self.plan.source.key.first().unwrap_or(&self.detail.columns[0].0);
            self.client.execute_batch(&format!("{set_sql}ANALYZE {staging_table} ({})", quote_identifier(key))).await?;
        }
        let has_match_columns = !self.detail.match_columns.is_empty();
        let row_counts = match self.plan.load.table.mode {
            LoadMode::Merge if self.detail.needs_reconciliation => self.merge_rows().await?,
            LoadMode::Replace | LoadMode::DeleteInsert if self.plan.load.is_repair() => self.repair_rows().await?,
            LoadMode::DeleteInsert if self.detail.needs_reconciliation => self.delete_and_insert().await?,
            LoadMode::Append if has_match_columns && row_count > 0 => self.append_new_rows(row_count).await?,
            _ => AppliedRowCounts::from_written(self.insert_rows(staging_table, "").await?),
        };
        self.client.execute_batch(&format!("{reset_sql}DROP TABLE {staging_table}")).await.map(|()| row_counts)
    }

    /// Inserts the staging table's rows unchanged, and drops it. As with `COPY`, a data error triggers bisection.
    pub async fn insert_unchanged(&self) -> Result<()> {
        let insert_sql = self.build_insert_sql(&[], self.staging_table, "");
        self.client.inner.execute_typed(&insert_sql, &[]).await.map_err(classify_insert_error)?;
        self.client.execute_batch(&format!("DROP TABLE {}", self.staging_table)).await
    }

    pub fn get_target_sql(&self) -> String {
        self.detail.target.name.to_sql()
    }

    /// Returns the name by which the job's SQL conditions refer to the target.
    pub fn get_target_alias(&self) -> String {
        quote_identifier(&self.detail.target.name.table)
    }

    /// Creates an additional work table from `query`, and returns its name. The caller drops it.
    pub async fn create_work_table(&self, suffix: &str, query: &str) -> Result<String> {
        let name = self.detail.get_staging_table_sql(self.client, &format!("{}_{suffix}", self.plan.plan_id));
        let distribution = self.client.filter_greenplum_sql(" DISTRIBUTED RANDOMLY");
        self.client.execute_batch(&format!("CREATE TABLE {name} AS {query}{distribution}")).await.map(|()| name)
    }

    pub fn qualify_columns(alias: &str, names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
        map_join(names, ", ", |name| format!("{alias}.{}", quote_identifier(name.as_ref())))
    }

    /// Runs `INSERT ... SELECT ... FROM relation AS s`, followed by `clauses`.
    pub async fn insert_rows(&self, relation: &str, clauses: &str) -> Result<u64> {
        self.insert_full_rows(&[], relation, clauses).await
    }

    pub async fn insert_full_rows(&self, target_only: &[&String], relation: &str, clauses: &str) -> Result<u64> {
        let insert_sql = self.build_insert_sql(target_only, relation, clauses);
        let may_reject = !self.plan.load.table.get_max_rejects().is_zero();
        let result = self.client.inner.execute_typed(&insert_sql, &[]).await;
        result.map_err(if may_reject { classify_insert_error } else { classify_error })
    }

    /// `target_only` are the columns that only the target has, if `relation` has values for them.
    fn build_insert_sql(&self, target_only: &[&String], relation: &str, clauses: &str) -> String {
        let names = || self.detail.list_written_columns().chain(target_only.iter().copied());
        let order = match StringList::as_slice_or_empty(&self.plan.load.table.config.order_by) {
            [] => String::new(),
            order => format!(" ORDER BY {}", Self::qualify_columns("s", order)),
        };
        let overriding = if self.client.server_version >= 100_000 { " OVERRIDING SYSTEM VALUE" } else { "" };
        let insert_sql = format!("INSERT INTO {} ({}){overriding}", self.get_target_sql(), quote_identifiers(names()));
        let values = Self::qualify_columns("s", names());
        format!("{insert_sql} SELECT {values} FROM {relation} AS s {clauses}{order}")
    }

    /// Formats the key of one row of `relation`, or its first three columns, for an error message.
    pub async fn describe_first_row(&self, relation: &str) -> Result<Option<String>> {
        let first_columns = self.detail.columns.iter().take(3).map(|(name, _)| name.clone()).collect();
        let names = Some(self.plan.source.key.clone()).filter(|key| !key.is_empty()).unwrap_or(first_columns);
        let query = format!("SELECT {} FROM {relation} LIMIT 1", quote_identifiers(names));
        let Some(row) = self.client.query_optional(&query).await? else { return Ok(None) };
        Ok(Some(map_join(row.iter_cells(), ", ", |(name, value)| format!("{name}={}", value.unwrap_or("NULL")))))
    }

    async fn check_replace_where(&self) -> Result<()> {
        let Some(replace_where) = &self.plan.load.table.config.replace_where else { return Ok(()) };
        let alias = self.get_target_alias();
        let relation = format!("{} AS {alias} WHERE {} IS NOT TRUE", self.staging_table, parenthesize(replace_where));
        let nonmatching_row = self.describe_first_row(&relation).await;
        let row = nonmatching_row.map_err(|error| error.with_key_context("replace_where", &Some(replace_where)))?;
        let Some(row) = row else { return Ok(()) };
        let hint = "make `where` or `query` select that slice only";
        Err(Error::permanent(format!("the row with {row} is outside `replace_where`; {hint}")))
    }

    /// Inserts the rows that the target lacks, and overwrites the rows whose values differ.
    async fn append_new_rows(&self, staged: u64) -> Result<AppliedRowCounts> {
        let scope = self.build_cursor_scope().await?;
        let columns = &self.choose_safe_match_columns(&scope).await?;
        let inserted = self.insert_missing_rows(&scope, columns).await?;
        let may_differ = inserted < staged && self.list_compared_columns().iter().any(|name| !columns.contains(name));
        let overwritten = if may_differ { self.overwrite_stale_rows(&scope, columns).await? } else { 0 };
        Ok(AppliedRowCounts { written: inserted + overwritten, deleted: 0, overwritten })
    }

    /// Returns the columns by which incoming rows are matched to the target rows within `scope`. After a source is
    /// replaced, its rows may reuse the cursor values of different rows, which `append` must not overwrite.
    async fn choose_safe_match_columns(&self, scope: &Option<String>) -> Result<Vec<String>> {
        let Plan { load, source, .. } = self.plan;
        let match_columns = &self.detail.match_columns;
        let loaded_columns = self.detail.always_loaded_columns.clone();
        let other_columns: Vec<_> = loaded_columns.iter().filter(|name| !match_columns.contains(name)).collect();
        if !may_reuse_cursor(load, source, match_columns) || other_columns.is_empty() {
            return Ok(match_columns.clone());
        }
        let build_match_hash = |alias| self.build_columns_hash(alias, match_columns);
        let is_equal = |name: &String| {
            let [target, incoming] = ["t", "m"].map(|alias| self.build_columns_hash(alias, std::slice::from_ref(name)));
            format!("({target} = {incoming})::int")
        };
        let pairs_query = format!(
            "SELECT {} AS id, {} AS equal_count FROM ({}) t JOIN (SELECT DISTINCT ON ({}) * FROM ({}) m) m ON {0} = {3} \
             WHERE _tailrace_is_surplus LIMIT {MAX_SAMPLED_PAIRS}",
            build_match_hash("t"),
            map_join(other_columns.iter().copied(), " + ", is_equal),
            self.build_target_rows_query(scope, &loaded_columns),
            build_match_hash("m"),
            self.build_missing_rows_query(scope, &loaded_columns)
        );
        let summary = format!(
            "SELECT count(DISTINCT id) AS value_count, avg(equal_count) * 2 < {} AS is_dissimilar FROM ({pairs_query}) pairs",
            other_columns.len()
        );
        let summary = self.client.query_one(&summary).await?;
        let has_key = source.key_is_unique || load.table.config.key.is_some();
        match summary.get_number::<u64>("value_count")? {
            0 => Ok(if has_key { match_columns.clone() } else { loaded_columns }),
            // A rotated log shares its first cursor value with the end of the old one.
            1 if !has_key => Ok(loaded_columns),
            _ if has_key && !summary.get_bool("is_dissimilar") => Ok(match_columns.clone()),
            _ => Err(build_reused_cursor_error()),
        }
    }

    /// Returns a condition for the target rows whose key value occurs in the incoming rows.
    fn build_incoming_key_condition(&self) -> String {
        let target_hash = self.build_columns_hash(&self.get_target_alias(), &self.plan.source.key);
        let incoming_hash = self.build_columns_hash("s", &self.plan.source.key);
        format!("{target_hash} IN (SELECT {incoming_hash} FROM {} s)", self.staging_table)
    }

    /// Makes the target rows that `replace` or `delete_insert` would rewrite equal to the incoming rows.
    async fn repair_rows(&self) -> Result<AppliedRowCounts> {
        let table = &self.plan.load.table;
        let is_by_key = table.mode == LoadMode::DeleteInsert;
        let moved_count = if is_by_key { self.delete_moved_rows().await? } else { 0 };
        let scope = combine_conditions([
            table.config.replace_where.clone(),
            self.plan.source.repair_scope.clone(),
            is_by_key.then(|| self.build_incoming_key_condition()),
        ]);
        let deleted = moved_count + self.delete_surplus_rows(&scope).await?;
        let written = self.insert_missing_rows(&scope, &self.list_compared_columns()).await?;
        Ok(AppliedRowCounts { written, deleted, overwritten: 0 })
    }

    async fn delete_and_insert(&self) -> Result<AppliedRowCounts> {
        let source = &self.plan.source;
        let mut deleted = self.delete_collation_equal_keys().await? + self.delete_moved_rows().await?;
        if source.overlap == RowOverlap::Complete {
            self.unstage_unchanged_keys().await?;
        }
        deleted += self.delete_matching_rows(&self.build_key_match(&source.key).await?, self.staging_table, "").await?;
        Ok(AppliedRowCounts { written: self.insert_rows(self.staging_table, "").await?, deleted, overwritten: 0 })
    }

    /// Deletes the target rows whose primary key occurs in the incoming rows with a different `key` value.
    async fn delete_moved_rows(&self) -> Result<u64> {
        let SourcePlan { key, primary_key, .. } = &self.plan.source;
        if primary_key.is_empty() || self.detail.is_shared || key.iter().all(|name| primary_key.contains(name)) {
            return Ok(0);
        }
        let has_moved = format!(" AND {} <> {}", self.build_columns_hash("t", key), self.build_columns_hash("s", key));
        self.delete_matching_rows(&self.build_key_match(primary_key).await?, self.staging_table, &has_moved).await
    }

    /// When the whole source is re-read, removes from the staging table the key values that have no new or changed row.
    /// Rows that the source has purged from those key values stay in the target as history.
    async fn unstage_unchanged_keys(&self) -> Result<()> {
        let Plan { load, source, .. } = self.plan;
        let columns = self.list_compared_columns();
        let missing_rows_query = self.build_missing_rows_query(&None, &columns);
        let build_unchanged_condition = |alias: &str| {
            let [key_hash, changed_key_hash] = [alias, "m"].map(|alias| self.build_columns_hash(alias, &source.key));
            format!("NOT EXISTS (SELECT 1 FROM ({missing_rows_query}) m WHERE {changed_key_hash} = {key_hash})")
        };
        if !source.primary_key.is_empty() {
            let delete_sql = format!("DELETE FROM {} x WHERE {}", self.staging_table, build_unchanged_condition("x"));
            return self.client.execute(&delete_sql).await.map(drop);
        }
        if load.reread.is_some() {
            return Ok(());
        }
        // Without a primary key, a row counts as moved if an incoming row has its other values under a different key.
        let is_value = |name: &String| !source.key.contains(name) && load.table.config.cursor.as_ref() != Some(name);
        let value_columns: Vec<_> = columns.iter().filter(|name| is_value(name)).cloned().collect();
        let ambiguous_rows = format!(
            "({}) t WHERE _tailrace_is_surplus AND {} AND NOT EXISTS (SELECT 1 FROM ({missing_rows_query}) m WHERE {} = {})",
            self.build_target_rows_query(&Some(self.build_incoming_key_condition()), &columns),
            build_unchanged_condition("t"),
            self.build_columns_hash("m", &value_columns),
            self.build_columns_hash("t", &value_columns)
        );
        let Some(row) = self.describe_first_row(&ambiguous_rows).await? else { return Ok(()) };
        Err(Error::permanent(format!(
            "the source now has fewer rows with {row} than the target, and no primary key tells whether they were moved or purged; \
             run once with --backfill to replace them by the source's, or set `find_backdated: false` if rows never move"
        )))
    }
}
