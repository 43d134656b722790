//! PostgreSQL as a source.

mod cursor;
mod dialect;
mod driver;
pub mod listing;
pub mod relation;
pub mod snapshot;
pub mod splits;

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use async_trait::async_trait;
use encoding_rs::Encoding;
use serde::{Deserialize, Serialize};
use tailrace_connector_api::{ChecksumReader, LogSource, PlanContext, RowBatchStream, Session, Source, TaskMeter};
use tailrace_ledger::OrphanSource;
use tailrace_model::{
    CatalogRequest, CatalogResponse, Consistency, Error, LoadPath, Result, SourcePlan, SourceSpec, SourceTable,
    TableSpec, quote_literal,
};

use crate::client::{Client, ServerIdentity};
use crate::greenplum::push;
use crate::greenplum::segments::SegmentLoader;
use crate::replication::ExportedSnapshot;
use tailrace_sql_source::previous_source::find_previous_source_key;

pub use dialect::PostgresDialect;

/// Planner estimates are unreliable for small tables, which are often never analysed, so their rows are counted.
const MAX_DESCRIBE_COUNT_BYTES: u64 = 1 << 20;

/// [`SourcePlan::detail`].
#[derive(Serialize, Deserialize)]
pub struct SourceDetail {
    query: tailrace_sql_source::ReadQuery,
    read_path: LoadPath,
    /// `table (columns)` for `COPY`, which is faster than a query. Set if all rows of a plain table are read.
    copy_table_clause: Option<String>,
    pub allow_row_security: bool,
    snapshot_time: SystemTime,
    pub partition_count: usize,
    /// The name of the encoding that an SQL_ASCII database's bytes are in.
    encoding: Option<String>,
}

impl SourceDetail {
    fn from_plan(plan: &SourcePlan) -> Result<Self> {
        Ok(serde_json::from_str(&plan.detail)?)
    }
}

pub struct PostgresSource {
    pub client: Client,
    /// The snapshot that the next plan must use.
    pub log_snapshot: Option<ExportedSnapshot>,
    segment_loader: Arc<SegmentLoader>,
    identity: ServerIdentity,
    exported_snapshot_id: Option<String>,
    in_transaction: bool,
}

impl PostgresSource {
    pub async fn new(client: Client, segment_loader: Arc<SegmentLoader>) -> Result<Self> {
        let identity = client.get_identity().await?.clone();
        Ok(Self {
            client,
            log_snapshot: None,
            segment_loader,
            identity,
            exported_snapshot_id: None,
            in_transaction: false,
        })
    }

    fn can_share_snapshots(&self) -> bool {
        !self.client.is_greenplum && (!self.identity.is_standby || self.client.server_version >= 100_000)
    }

    async fn prepare_transaction(&mut self) -> Result<()> {
        self.release_snapshot().await?;
        self.in_transaction = true;
        Ok(())
    }
}

#[async_trait]
impl Session for PostgresSource {
    fn is_broken(&self) -> bool {
        self.client.inner.is_closed()
    }

    async fn evict_sessions(&mut self, ids: &[String]) -> Result<()> {
        if self.in_transaction {
            // Otherwise a transaction keeps seeing its first snapshot of `pg_stat_activity`.
            self.client.execute_batch("SELECT pg_stat_clear_snapshot()").await?;
        }
        self.client.terminate_sessions(ids).await
    }

    async fn close(self: Box<Self>) {
        self.client.close().await;
    }
}

#[async_trait]
impl Source for PostgresSource {
    fn get_checksum_reader(&mut self) -> Option<Box<dyn ChecksumReader + '_>> {
        Some(crate::checksums::PostgresChecksums::boxed(&self.client))
    }

    fn as_log_source(&mut self) -> Result<&mut dyn LogSource> {
        Ok(self)
    }

    fn get_server_id(&self) -> String {
        self.identity.server_id.clone()
    }

    async fn query_catalog(&mut self, request: &CatalogRequest) -> Result<CatalogResponse> {
        self.prepare_transaction().await?;
        self.client.execute_batch(&self.client.build_begin_sql("READ ONLY")).await?;
        match request {
            CatalogRequest::Tables { .. } => listing::list_tables(&self.client).await.map(CatalogResponse::Tables),
            CatalogRequest::Entries { query, .. } => {
                listing::read_table_configs(&self.client, query).await.map(CatalogResponse::Entries)
            }
        }
    }

    async fn describe_table(&mut self, table: &TableSpec) -> Result<SourceTable> {
        self.prepare_transaction().await?;
        let (relation, _) = snapshot::take_table_snapshot(&self.client, table).await?;
        let from_clause = &relation.from_clause;
        let estimate = snapshot::lock_and_estimate(&self.client, &format!("SELECT * FROM {from_clause}")).await?;
        let is_counted = !relation.leaves.is_empty() && relation.size_bytes <= MAX_DESCRIBE_COUNT_BYTES;
        let row_count = if is_counted { self.client.count_rows(from_clause).await? } else { estimate.row_count };
        Ok(SourceTable { row_count, ..listing::describe_table(&self.client, &table.source_spec, &relation).await? })
    }

    async fn find_previous_source_key(&mut self, spec: &TableSpec, orphans: &[OrphanSource]) -> Result<Option<String>> {
        self.release_snapshot().await?;
        let mut oid = None;
        if let SourceSpec::Table(name) = &spec.source_spec {
            let row = self.client.query_optional(&relation::build_oid_query(name)).await?;
            oid = row.map(|row| row.get_number("oid")).transpose()?;
        }
        Ok(find_previous_source_key(spec, oid, &listing::list_tables(&self.client).await?, orphans))
    }

    async fn list_missing_grants(&mut self, table: &TableSpec) -> Result<Vec<String>> {
        self.release_snapshot().await?;
        match &table.source_spec {
            SourceSpec::Table(name) => listing::list_missing_grants(&self.client, name).await,
            _ => Ok(Vec::new()),
        }
    }

    async fn estimate_skew(&mut self, plan: &SourcePlan, key: &[String], bucket_count: u32) -> Result<Option<f64>> {
        splits::measure_skew(&self.client, plan, key, bucket_count).await.map(Some)
    }

    async fn plan_read(&mut self, table: &TableSpec, plan_context: PlanContext<'_>) -> Result<SourcePlan> {
        tailrace_sql_source::planner::plan(self, table, plan_context).await
    }

    async fn import_snapshot(&mut self, plan: &SourcePlan, snapshot_ids: &[String]) -> Result<()> {
        self.prepare_transaction().await?;
        snapshot::import_snapshot(&self.client, &SourceDetail::from_plan(plan)?, snapshot_ids).await
    }

    async fn get_snapshot_id(&mut self) -> Option<String> {
        if !self.in_transaction {
            return None;
        }
        // Any statement verifies that the transaction is still valid. A server that cannot share snapshots returns a
        // placeholder id that cannot be imported.
        let id = match &self.exported_snapshot_id {
            Some(id) => quote_literal(id),
            None if self.can_share_snapshots() => "pg_export_snapshot()".to_owned(),
            None => "'unshared'".to_owned(),
        };
        let row = self.client.query_one(&format!("SELECT {id} AS id")).await;
        self.exported_snapshot_id = row.ok().map(|row| row.get_text("id"));
        self.exported_snapshot_id.clone()
    }

    async fn read_split(&mut self, plan: &SourcePlan, index: usize, meter: &Arc<TaskMeter>) -> Result<RowBatchStream> {
        let detail = SourceDetail::from_plan(plan)?;
        let read_path = detail.read_path;
        let query = detail.query.build_sql(&plan.splits[index]);
        let max_age = self.client.config.settings.max_snapshot_age;
        if read_path != LoadPath::Copy {
            self.prepare_transaction().await?;
            let client = &self.client;
            let server = &self.segment_loader.server;
            let Some(blocking_reason) = push::probe_connectivity(client, server).await? else {
                return push::read_rows(client, server, &detail, &query, &plan.columns).await;
            };
            if read_path == LoadPath::Segments {
                return Err(Error::permanent(blocking_reason));
            }
            meter.add_notes([format!("reading through COPY instead of the segments, because {blocking_reason}")]);
        }
        let started_at = Instant::now();
        if plan.consistency == Consistency::PerSplit || read_path != LoadPath::Copy {
            self.prepare_transaction().await?;
            snapshot::take_split_snapshot(&self.client, &detail, &query).await?;
        } else if !plan.is_parallel_read && detail.snapshot_time.elapsed().is_ok_and(|age| age > max_age) {
            return Err(Error::permanent(
                "the snapshot has outlived the connection's `max_snapshot_age` and is holding back VACUUM on the source; \
                 raise the limit, add workers, or set `consistency: per_split`",
            ));
        }
        let from = detail.copy_table_clause.filter(|_| plan.splits.len() == 1).unwrap_or_else(|| format!("({query})"));
        let batches = match detail.encoding.and_then(|name| Encoding::for_label(name.as_bytes())) {
            Some(encoding) => self.client.copy_out_decoded(&from, &plan.columns, encoding).await,
            None => self.client.copy_out(&from, &plan.columns, "reading the source").await,
        };
        meter.add_notes(self.client.describe_past_queue_wait(started_at));
        batches
    }

    async fn release_snapshot(&mut self) -> Result<()> {
        self.exported_snapshot_id = None;
        self.log_snapshot = None;
        if std::mem::take(&mut self.in_transaction) { self.client.execute_batch("ROLLBACK").await } else { Ok(()) }
    }
}
