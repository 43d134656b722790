//! Implements a complete source on a [`SqlEngine`].

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use async_trait::async_trait;
use futures::TryStreamExt;
use serde_json::Value;
use tailrace_codec::{json, text};
use tailrace_connector_api::{LogSource, PlanContext, RowBatchStream, Session, Source, TaskMeter};
use tailrace_ledger::OrphanSource;
use tailrace_model::{
    CHANGED_COLUMN, CaptureCheckpoint, CatalogRequest, CatalogResponse, Column, DataType, Error, ErrorKind, Result,
    SourcePlan, SourceSpec, SourceTable, TableSpec, TypeFamily,
};

use crate::{ReadQuery, RelationMetadata, SqlEngine, planner, previous_source};

const SKEW_SAMPLE_ROWS: usize = 100_000;

pub struct SqlSource(pub Box<dyn SqlEngine>);

#[async_trait]
impl Session for SqlSource {
    fn is_broken(&self) -> bool {
        self.0.is_broken()
    }

    async fn evict_sessions(&mut self, ids: &[String]) -> Result<()> {
        self.0.evict_sessions(ids).await
    }

    async fn close(self: Box<Self>) {
        self.0.close().await;
    }
}

#[async_trait]
impl Source for SqlSource {
    fn get_server_id(&self) -> String {
        self.0.server_id()
    }

    async fn query_catalog(&mut self, request: &CatalogRequest) -> Result<CatalogResponse> {
        match request {
            CatalogRequest::Tables { .. } => self.0.list_tables().await.map(CatalogResponse::Tables),
            CatalogRequest::Entries { query, .. } => read_table_configs(&mut *self.0, query).await,
        }
    }

    async fn describe_table(&mut self, table: &TableSpec) -> Result<SourceTable> {
        let opened = self.describe_relation(&table.source_spec).await?;
        let row_count = if opened.metadata.is_view { 0 } else { self.estimate_size(&opened, None).await?.0 };
        let columns = opened.list_columns();
        let RelationMetadata { comment, column_comments, .. } = opened.metadata;
        let key = opened.relation.primary_key;
        Ok(SourceTable { columns, key, row_count, comment, column_comments, ..SourceTable::default() })
    }

    async fn find_previous_source_key(&mut self, spec: &TableSpec, orphans: &[OrphanSource]) -> Result<Option<String>> {
        Ok(previous_source::find_previous_source_key(spec, None, &self.0.list_tables().await?, orphans))
    }

    async fn list_missing_grants(&mut self, table: &TableSpec) -> Result<Vec<String>> {
        let SourceSpec::Table(name) = &table.source_spec else { return Ok(Vec::new()) };
        self.0.list_missing_grants(name).await
    }

    async fn plan_read(&mut self, table: &TableSpec, plan_context: PlanContext<'_>) -> Result<SourcePlan> {
        planner::plan(self, table, plan_context).await
    }

    fn as_log_source(&mut self) -> Result<&mut dyn LogSource> {
        self.0.as_log_source()
    }

    async fn import_snapshot(&mut self, plan: &SourcePlan, _: &[String]) -> Result<()> {
        let capture = plan.checkpoint.as_ref().map(CaptureCheckpoint::from_json).transpose()?.flatten();
        let message = "a captured table can be read only by the connection that took its snapshot";
        capture.map_or(Ok(()), |_| Err(Error::new(ErrorKind::SnapshotUnavailable, message)))
    }

    async fn get_snapshot_id(&mut self) -> Option<String> {
        self.0.holds_snapshot().then(|| "unshared".to_owned())
    }

    async fn release_snapshot(&mut self) -> Result<()> {
        self.0.release_snapshot().await
    }

    async fn estimate_skew(&mut self, plan: &SourcePlan, key: &[String], bucket_count: u32) -> Result<Option<f64>> {
        let mut bucket_sizes = vec![0_usize; bucket_count as usize];
        let mut sampled_row_count = 0;
        let mut batches = self.read_split(plan, 0, &Arc::default()).await?;
        while sampled_row_count < SKEW_SAMPLE_ROWS
            && let Some(row_batch) = batches.try_next().await?
        {
            for row in text::collect_rows(&row_batch.batch) {
                let key_fields = plan.columns.iter().zip(row).filter(|(column, _)| key.contains(&column.name));
                let values: Vec<_> = key_fields.map(|(_, value)| value).collect();
                let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(values);
                bucket_sizes[(hash % u64::from(bucket_count)) as usize] += 1;
            }
            sampled_row_count += row_batch.batch.num_rows();
        }
        let max_bucket_size = bucket_sizes.into_iter().max().unwrap_or(0);
        Ok(Some((max_bucket_size as f64 * f64::from(bucket_count) / sampled_row_count.max(1) as f64).max(1.0)))
    }

    async fn read_split(&mut self, plan: &SourcePlan, index: usize, meter: &Arc<TaskMeter>) -> Result<RowBatchStream> {
        let read_query: ReadQuery = serde_json::from_str(&plan.detail)?;
        let mut columns = plan.columns.clone();
        // The query returns the flag as text, since not every server has a boolean type.
        for column in columns.iter_mut().filter(|column| column.name == CHANGED_COLUMN) {
            column.data_type = DataType::from_name("text");
        }
        let batches = self.0.stream_query(&read_query.build_sql(&plan.splits[index]), &columns, meter).await;
        batches.map_err(|error| error.context("reading the source"))
    }
}

/// Returns each row of a `tables_from` query as a JSON object.
async fn read_table_configs(engine: &mut dyn SqlEngine, query: &str) -> Result<CatalogResponse> {
    let columns: Vec<_> = engine.describe_query(query).await?.into_iter().map(|attribute| attribute.column).collect();
    let rows = engine.query_rows(query, &columns).await?;
    let to_object = |row: Vec<_>| columns.iter().zip(row).map(|(column, text)| to_json_field(column, text)).collect();
    rows.into_iter().map(to_object).collect::<Result<_>>().map(CatalogResponse::Entries)
}

/// A `text` that starts with `[` or `{` is parsed as JSON.
fn to_json_field(column: &Column, text: Option<String>) -> Result<(String, Value)> {
    let is_json = text.as_ref().is_some_and(|text| text.starts_with(['[', '{']));
    let name = column.name.to_lowercase();
    let mut buffer = Vec::new();
    let family = if is_json { TypeFamily::Json } else { column.data_type.get_family() };
    json::write_value(&mut buffer, text.as_deref(), family);
    let value = match serde_json::from_slice(&buffer)? {
        // Many servers have no boolean type.
        Value::Number(number) if name == "active" => Value::Bool(number.as_f64() != Some(0.0)),
        value => value,
    };
    Ok((name, value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numeric_zero_parses_as_inactive() {
        let column = Column::new("ACTIVE", DataType::from_name("numeric"));
        for (text, is_active) in [("0", false), ("0.00", false), ("1", true), ("-1", true)] {
            assert_eq!(
                to_json_field(&column, Some(text.to_owned())).unwrap(),
                ("active".to_owned(), Value::Bool(is_active))
            );
        }
    }
}
