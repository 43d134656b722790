//! The one planner of every SQL source. A [`Driver`] supplies its snapshot, change-detection and split strategies.

use std::ops::Deref;
use std::sync::Arc;

use async_trait::async_trait;
use tailrace_connector_api::PlanContext;
use tailrace_model::{DataType, Error, Result, SourcePlan, TableSpec};

use crate::{
    CursorContext, CursorObservation, CursorWindow, Dialect, IncrementalRead, Relation, RowVersionFilter, Selection,
    build_where_clause, takeover,
};

#[async_trait]
pub trait Driver: Send {
    /// What the driver keeps about one table or query while it is planned.
    type Opened: Deref<Target = Relation> + Send + Sync;

    fn dialect(&self) -> Arc<dyn Dialect>;

    /// Describes the table or query, in a new snapshot if the server can hold one.
    async fn open(&mut self, table: &TableSpec, notes: &mut Vec<String>) -> Result<Self::Opened>;

    /// Resolves `select`, which the server must describe if it has expressions.
    async fn select(&mut self, opened: &Self::Opened, table: &TableSpec) -> Result<Selection>;

    /// The non-NULL values of a query with one column, which is named `value`.
    async fn query_values(&mut self, query: &str, data_type: &DataType) -> Result<Vec<String>>;

    /// Calls [`CursorWindow::new`] with the version of the source's definition.
    async fn open_window(&mut self, opened: &Self::Opened, context: &CursorContext<'_>) -> Result<CursorWindow>;

    /// Finds the cursor's maximum, the open transactions, and any other means of detecting changed rows. Restarts
    /// `window` if the maximum has decreased.
    async fn detect_changes(
        &mut self,
        opened: &Self::Opened,
        context: &CursorContext<'_>,
        window: &mut CursorWindow,
        notes: &mut Vec<String>,
    ) -> Result<(CursorObservation, RowVersionFilter)>;

    /// A digest of the selected rows that meet `condition`, if that is the only way to tell that they are unchanged.
    async fn compute_digest(&mut self, _: &Self::Opened, _: &Selection, _condition: &str) -> Result<Option<String>> {
        Ok(None)
    }

    /// Divides `selection` into splits, and returns [`Selection::into_plan`] with those and the driver's own detail.
    async fn split(
        &mut self,
        opened: Self::Opened,
        table: &TableSpec,
        plan_context: PlanContext<'_>,
        selection: Selection,
        notes: &mut Vec<String>,
    ) -> Result<SourcePlan>;
}

pub async fn plan(driver: &mut impl Driver, table: &TableSpec, plan_context: PlanContext<'_>) -> Result<SourcePlan> {
    let dialect = &*driver.dialect();
    let mut notes = Vec::new();
    let opened = driver.open(table, &mut notes).await?;
    let mut selection = driver.select(&opened, table).await?;
    let mut increment = None;
    if let Some(cursor) = &table.config.cursor {
        let cursor = opened.find_attribute("cursor", cursor)?;
        let context = CursorContext { dialect, table, relation: &opened, selection: &selection, cursor, plan_context };
        let incremental_read = increment.insert(plan_increment(driver, &opened, &context, &mut notes).await?);
        selection.restrict_to_changed_rows(dialect, table, &opened, incremental_read.condition.clone())?;
    }
    let mut plan = driver.split(opened, table, plan_context, selection, &mut notes).await?;
    plan.notes = notes;
    increment.map(|increment| increment.apply_to_plan(&mut plan)).transpose()?;
    Ok(plan)
}

async fn plan_increment<D: Driver>(
    driver: &mut D,
    opened: &D::Opened,
    context: &CursorContext<'_>,
    notes: &mut Vec<String>,
) -> Result<IncrementalRead> {
    let CursorContext { dialect, table, relation, selection, cursor, plan_context } = *context;
    let mut window = driver.open_window(opened, context).await?;
    if window.get_saved_checkpoint().is_none() && !plan_context.is_backfill {
        takeover::check_takeover(driver, context, &cursor.column).await?;
    }
    let (mut observation, version_filter) = driver.detect_changes(opened, context, &mut window, notes).await?;
    if window.get_saved_checkpoint().is_none() && !cursor.not_null {
        let is_null = dialect.build_null_condition(&dialect.quote_identifier(&cursor.column.name));
        let null_count = count_rows(driver, relation, [table.config.filter.clone(), Some(is_null)]).await?;
        notes.extend((null_count > 0).then(|| format!("{null_count} rows have a NULL cursor")));
    }
    if CursorWindow::needs_row_count(context) {
        observation.row_count = Some(count_rows(driver, relation, [table.config.filter.clone(), None]).await?);
    }
    let saved = window.get_saved_checkpoint().filter(|_| window.depends_only_on_cursor());
    let saved_digest = saved.and_then(|saved| saved.digest.clone());
    let mut increment = window.into_incremental_read(context, &version_filter, &observation)?;

    // Every run reads the newest rows again, unless their digest shows them to be unchanged.
    let next_window = CursorWindow::from_checkpoint(increment.checkpoint.clone());
    let next_condition = next_window.build_condition(dialect, table, &cursor.column, &version_filter)?;
    increment.checkpoint.digest = match &next_condition {
        Some(condition) => driver.compute_digest(opened, selection, condition).await?,
        None => None,
    };
    if next_condition == increment.condition && saved_digest.is_some() && saved_digest == increment.checkpoint.digest {
        increment.condition = Some("false".to_owned());
    }
    Ok(increment)
}

pub(crate) async fn count_rows(driver: &mut impl Driver, from: &Relation, filters: [Option<String>; 2]) -> Result<u64> {
    let where_clause = build_where_clause(filters);
    let query = format!("SELECT {} FROM {}{where_clause}", driver.dialect().get_count_expression(), from.from_clause);
    let count = driver.query_values(&query, &DataType::from_name("bigint")).await?.concat();
    count.parse().map_err(|_| Error::permanent(format!("the source returned \"{count}\" as a row count")))
}
