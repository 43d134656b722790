//! The planning strategies of an [`crate::SqlEngine`], which need only standard SQL and no snapshot.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use tailrace_codec::value::TimestampValue;
use tailrace_connector_api::PlanContext;
use tailrace_model::{
    Collation, Column, Consistency, DataType, Error, LoadMode, Result, SelectList, SourcePlan, SourceSpec, TableSpec,
    TypeFamily, ids, parenthesize,
};

use crate::planner::{self, Driver};
use crate::{
    Attribute, CursorContext, CursorObservation, CursorWindow, Dialect, OpenTransactions, ReadQuery, Relation,
    RelationMetadata, RowVersionFilter, Selection, SourceStorage, SourceVersion, SqlSource, build_missing_table_error,
    build_non_sql_source_error, build_where_clause, format_lookback_note, split,
};

/// The assumed size of one value, used when the server does not report the table's size.
const ESTIMATED_VALUE_BYTES: u64 = 12;

type CollationsByColumn = BTreeMap<String, Collation>;

pub struct OpenedRelation {
    pub(crate) relation: Relation,
    pub(crate) metadata: RelationMetadata,
}

impl std::ops::Deref for OpenedRelation {
    type Target = Relation;

    fn deref(&self) -> &Relation {
        &self.relation
    }
}

impl SqlSource {
    /// A query is treated as a view.
    pub(crate) async fn describe_relation(&mut self, source: &SourceSpec) -> Result<OpenedRelation> {
        let (from_clause, mut metadata) = match source {
            SourceSpec::Table(name) => match self.0.read_table_metadata(name).await? {
                Some(metadata) => (self.0.dialect().quote_table_name(name), metadata),
                None => return Err(build_missing_table_error(name, &self.0.list_tables().await.unwrap_or_default())),
            },
            SourceSpec::Query(query) => {
                let attributes = self.0.describe_query(query).await?;
                let metadata = RelationMetadata { attributes, is_view: true, ..RelationMetadata::default() };
                (format!("{} q", parenthesize(query)), metadata)
            }
            other => return Err(build_non_sql_source_error(other)),
        };
        let attributes = std::mem::take(&mut metadata.attributes);
        let primary_key = std::mem::take(&mut metadata.primary_key);
        let relation = Relation { from_clause, attributes, primary_key, has_inheritance_children: false };
        Ok(OpenedRelation { relation, metadata })
    }

    /// Returns the row count and estimated byte size of the rows that match `filter`.
    pub(crate) async fn estimate_size(&mut self, opened: &OpenedRelation, filter: Option<&str>) -> Result<(u64, u64)> {
        let OpenedRelation { relation, metadata: RelationMetadata { estimated_size, .. } } = opened;
        let large_size = estimated_size.filter(|(rows, bytes)| *rows > 0 && *bytes > split::MAX_EXACT_COUNT_BYTES);
        if let Some(size) = large_size.filter(|_| filter.is_none()) {
            return Ok(size);
        }
        let rows = planner::count_rows(self, relation, [filter.map(str::to_owned), None]).await?;
        let default_row_bytes = relation.attributes.len() as u64 * ESTIMATED_VALUE_BYTES;
        Ok((rows, rows * large_size.map_or(default_row_bytes, |(rows, bytes)| bytes / rows)))
    }

    /// See [`SourcePlan::collations`].
    async fn read_collations(&mut self, table: &TableSpec, selection: &Selection) -> Result<CollationsByColumn> {
        let mut collations = BTreeMap::new();
        let uses_key = matches!(table.mode, LoadMode::Merge | LoadMode::DeleteInsert);
        let (SourceSpec::Table(name), true) = (&table.source_spec, uses_key) else { return Ok(collations) };
        for Column { name: column, data_type } in &selection.columns {
            let is_plain_key = selection.key.contains(column) && !selection.expression_hashes.contains_key(column);
            if data_type.is_text() && is_plain_key {
                let collation = self.0.read_collation(name, column).await?;
                collations.extend(collation.map(|collation| (column.clone(), collation)));
            }
        }
        Ok(collations)
    }
}

#[async_trait]
impl Driver for SqlSource {
    type Opened = OpenedRelation;

    fn dialect(&self) -> Arc<dyn Dialect> {
        self.0.dialect()
    }

    async fn open(&mut self, table: &TableSpec, _: &mut Vec<String>) -> Result<OpenedRelation> {
        let config = &table.config;
        if config.encoding.is_some() {
            return Err(Error::usage("`encoding` does not apply to this source, whose driver decodes text"));
        }
        let opened = self.describe_relation(&table.source_spec).await?;
        let selects_all = config.select.as_ref().is_none_or(|list| matches!(list, SelectList::Sql(sql) if sql == "*"));
        if let Some(error) = opened.metadata.select_all_error.clone().filter(|_| selects_all) {
            return Err(error.context("reading every column, since there is no `select`"));
        }
        Ok(opened)
    }

    async fn select(&mut self, relation: &OpenedRelation, table: &TableSpec) -> Result<Selection> {
        let dialect = self.0.dialect();
        let mut described = None;
        if let Some(query) = Selection::build_describe_query(table, relation) {
            let attributes = self.0.describe_query(&query).await;
            described = Some(attributes.map_err(|error| error.with_key_context("select", &table.config.select))?);
        }
        let may_repeat_rows = described.is_some() && dialect.has_set_returning_functions();
        Selection::new(&*dialect, table, relation, described, may_repeat_rows)
    }

    async fn query_values(&mut self, query: &str, data_type: &DataType) -> Result<Vec<String>> {
        let rows = self.0.query_rows(query, &[Column::new("value", data_type.clone())]).await?;
        Ok(rows.into_iter().flatten().flatten().collect())
    }

    async fn open_window(&mut self, opened: &OpenedRelation, context: &CursorContext<'_>) -> Result<CursorWindow> {
        let OpenedRelation { relation, metadata } = opened;
        let (cursor, name) = (context.cursor, &context.cursor.column.name);
        self.0.wait_for_stable_definition(metadata).await?;
        // A column that is dropped and added again moves to the end.
        let columns = relation.attributes.iter().map(|Attribute { column, .. }| (&column.name, &column.data_type.name));
        let definition = ids::hash_json(&(&metadata.definition, columns.collect::<Vec<_>>()));
        let version = SourceVersion { definition, ..SourceVersion::default() };
        let database = self.0.database_name();
        let window = CursorWindow::new(context, &database, version, &SourceStorage::default())?;
        if !cursor.can_split && cursor.column.data_type.get_family() == TypeFamily::Text {
            return Err(Error::permanent(format!(
                "`cursor`: \"{name}\" may sort in one order and compare in another, so rows would be missed; choose another column"
            )));
        }
        Ok(window)
    }

    async fn detect_changes(
        &mut self,
        _: &OpenedRelation,
        context: &CursorContext<'_>,
        window: &mut CursorWindow,
        notes: &mut Vec<String>,
    ) -> Result<(CursorObservation, RowVersionFilter)> {
        let CursorContext { dialect, table, relation, cursor, .. } = *context;
        let filter = &table.config.filter;
        let name = dialect.quote_identifier(&cursor.column.name);
        let data_type = &cursor.column.data_type;
        let build_max_query = |operator: &str, bound: Option<&str>| {
            let bound = bound.map(|bound| format!("{name} {operator} {}", dialect.format_literal(bound, data_type)));
            let alias = dialect.quote_identifier("value");
            let where_clause = build_where_clause([filter.clone(), bound]);
            format!("SELECT MAX({name}) AS {alias} FROM {}{where_clause}", relation.from_clause)
        };
        // Cap the maximum at the current time, so that a future value does not cause earlier rows to be skipped.
        let family = data_type.get_family();
        let has_time = family != TypeFamily::Date;
        let now = TimestampValue { has_time, ..self.0.read_current_time().await? }.to_text();
        let cap = matches!(family, TypeFamily::Date | TypeFamily::Timestamp { .. }).then_some(now.as_str());
        let values = self.query_values(&build_max_query("<=", cap), data_type).await;
        let max_value = values.map_err(|error| error.with_key_context("where", filter))?.pop();
        let OpenTransactions { ids: open_transactions, is_complete } = self.0.list_open_transactions().await?;
        let late_rows = match is_complete {
            true => "written with an older cursor value",
            false => "that commits late, or with an older cursor value,",
        };
        let requirement = self.0.get_open_transactions_requirement().filter(|_| !is_complete);
        let hint = requirement.map(|requirement| format!("; finding late commits needs {requirement}"));
        notes.push(format_lookback_note(table, &cursor.column, late_rows) + hint.as_deref().unwrap_or_default());

        if let Some(saved) = window.get_saved_checkpoint().filter(|saved| saved.max_value != max_value)
            && let Some(low_watermark) = &saved.low_watermark
            && self.query_values(&build_max_query(">=", Some(low_watermark)), data_type).await?.is_empty()
        {
            window.restart_after_cursor_regression(max_value.as_deref());
        }
        let observation = CursorObservation { max_value, open_transactions, ..CursorObservation::default() };
        Ok((observation, RowVersionFilter::default()))
    }

    async fn split(
        &mut self,
        opened: OpenedRelation,
        table: &TableSpec,
        _: PlanContext<'_>,
        selection: Selection,
        notes: &mut Vec<String>,
    ) -> Result<SourcePlan> {
        let OpenedRelation { relation, metadata } = &opened;
        let config = &table.config;
        let collations = self.read_collations(table, &selection).await?;
        let skips_estimate = metadata.is_view && config.split_by.is_none();
        let filter = selection.filter.as_deref();
        let size = if skips_estimate { Ok((0, 0)) } else { self.estimate_size(&opened, filter).await };
        let (rows, bytes) = size.map_err(|error| error.with_key_context("where", &config.filter))?;
        let count = split::choose_split_count(table, rows, bytes, false);
        let mut splits = vec![String::new()];
        let needs_splits = count > 1 || config.split_by.is_some() || (metadata.is_view && config.split_rows.is_some());
        // A captured table is read in one snapshot, which no other connection can share.
        if needs_splits && !table.is_captured() && split::allows_per_split_snapshots(table)? {
            let is_deterministic = !metadata.is_view && selection.is_deterministic;
            let mut key = split::choose_split_key(table, relation, is_deterministic, notes)?;
            key.truncate(metadata.max_split_key_columns.unwrap_or(usize::MAX));
            if !key.is_empty() {
                splits = split::find_key_ranges(&mut *self.0, relation, &selection.filter, &key, count, rows).await?;
            }
        }
        let detail = serde_json::to_string(&ReadQuery::new(&selection, relation))?;
        let mut plan = selection.into_plan();
        for Column { name, data_type } in &mut plan.columns {
            if data_type.has_seconds() && data_type.modifiers.first() > Some(&6) {
                data_type.modifiers.clear();
                plan.unvalidated_columns.push(name.clone());
            }
        }
        Ok(SourcePlan {
            may_contain_nul: true,
            consistency: if splits.len() > 1 { Consistency::PerSplit } else { config.consistency.unwrap_or_default() },
            splits,
            expected_rows: rows,
            expected_bytes: bytes,
            collations,
            snapshot_at: TimestampValue { has_zone: true, ..TimestampValue::now() }.to_text(),
            detail,
            ..plan
        })
    }
}
