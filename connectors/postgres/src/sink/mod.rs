//! Greenplum, and plain PostgreSQL, as a sink.

mod apply;
mod catalog;
mod detail;
mod differences;
mod ledger;
mod locks;
mod maintenance;
mod matching;
mod merge;
mod output;
mod planning;
mod publish;
mod removal;
mod schema;
mod send;
mod staging;
mod state;
mod stream;
mod transfer;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use detail::SinkDetail;
use futures::{FutureExt, StreamExt, future};
use ledger::{Ledger, RunRegistration, wait_until_visible};
use state::{TargetInspection, inspect_target};
use tailrace_connector_api::{
    Catalog, ChecksumReader, PublishRequest, PublishResult, RowBatchStream, RowStream, Session, Sink, StreamCommit,
    StreamSink, TableSink, Verifier, failpoint,
};
use tailrace_ledger::{LedgerHead, LedgerUpdate, TargetState};
use tailrace_model::{
    Attempt, Column, Error, ErrorKind, Load, LoadOutcome, Plan, Position, Result, RetryOptions, SourcePlan, SourceSpec,
    SplitCommit, TableName, TableSpec, TargetPlan, TargetTable,
};
use tailrace_sql_source::build_where_clause;
use transfer::RowTransfer;

use crate::client::{Client, READ_COMMITTED, classify_error};
use crate::greenplum::segments::SegmentLoader;
use crate::source::snapshot::take_snapshot;
use crate::types::check_name_length;

pub use detail::{Columns, format_column_definitions};

const MAX_CACHED_REGISTRATIONS: usize = 100;

pub struct PostgresSink {
    client: Client,
    segment_loader: Arc<SegmentLoader>,
    /// Keyed by run id.
    registrations: HashMap<String, RunRegistration>,
    pending_maintenance: HashMap<TableName, maintenance::PendingMaintenance>,
}

impl PostgresSink {
    pub fn new(client: Client, segment_loader: Arc<SegmentLoader>) -> Result<Self> {
        check_name_length(&client.config.ledger_schema)?;
        Ok(Self { client, segment_loader, registrations: HashMap::new(), pending_maintenance: HashMap::new() })
    }

    fn ledger(&self) -> Ledger<'_> {
        Ledger::new(&self.client)
    }

    /// Adds the entry of `update`, retrying after a concurrent write. [`LedgerUpdate::Finish`] needs the `plan`.
    async fn apply_update(
        &mut self,
        load: &Load,
        update: LedgerUpdate<'_>,
        plan: Option<&Plan>,
    ) -> Result<TargetInspection> {
        self.register_run(load).await?;
        loop {
            let mut inspection = inspect_target(&self.client, load, self.registrations.get(&load.run_id)).await?;
            if !inspection.head.apply_update(load, &update) {
                return Ok(inspection);
            }
            let LedgerHead { number, state, published, .. } = &mut inspection.head;
            let append_future = async {
                let Some(plan) = plan else {
                    failpoint::reach("fence.before_commit").await?;
                    let ledger_key = inspection.target.get_ledger_key();
                    self.ledger().append_fence(&ledger_key, *number + 1, &load.run_id, state).await?;
                    return failpoint::reach("fence.after_commit").await;
                };
                let detail = SinkDetail { sequence_number: *number, ..SinkDetail::from_plan(plan)? };
                state.newest_run_started_at = state.newest_run_started_at.take().max(detail.run_started_at.clone());
                self.client.execute_batch(&self.client.build_begin_sql(READ_COMMITTED)).await?;
                self.ledger().append_entry(plan, &detail, state, published.as_ref()).await?;
                self.client.commit().await
            };
            match self.client.rollback_on_error(append_future.await).await {
                Err(error) if error.kind == ErrorKind::Conflict => {}
                result => return result.map(|()| inspection),
            }
        }
    }
}

#[async_trait]
impl Session for PostgresSink {
    fn is_broken(&self) -> bool {
        self.client.inner.is_closed()
    }

    async fn evict_sessions(&mut self, ids: &[String]) -> Result<()> {
        self.client.terminate_sessions(ids).await
    }

    async fn close(self: Box<Self>) {
        self.client.close().await;
    }
}

#[async_trait]
impl Sink for PostgresSink {
    async fn plan_write(
        &mut self,
        load: &Load,
        state: &TargetState,
        source: &SourcePlan,
        retry_options: RetryOptions,
    ) -> Result<TargetPlan> {
        let inputs = planning::PlanInputs { client: &self.client, load, state, source, retry_options };
        planning::plan_target(inputs, &self.segment_loader).await
    }

    async fn write_split(
        &mut self,
        plan: &Plan,
        index: usize,
        rows: RowStream,
        attempt: Attempt,
    ) -> Result<SplitCommit> {
        let client = &self.client;
        let ledger = self.ledger();
        let detail = SinkDetail::from_plan(plan)?;
        let sender = send::RowSender { client, segment_loader: &self.segment_loader, plan, detail: &detail };
        let mut transfer = RowTransfer::start(sender, rows, attempt.retry_options).await?;
        let write_future = async {
            let staging_table = detail.get_staging_table_sql(client, &plan.plan_id);
            let begin_sql = locks::build_load_begin_sql(client, plan, attempt, true);
            let lock_sql = locks::build_insert_lock_sql(client, &staging_table);
            client.execute_batch(&format!("{begin_sql};{lock_sql}{}", client.build_lookup_reset_sql())).await?;
            let split_commit = transfer.insert_into(&staging_table).await?;
            ledger.insert_split_commit(&plan.plan_id, index, &split_commit).await?;
            failpoint::reach("write.before_commit").await?;
            client.commit().await?;
            Ok(split_commit)
        };
        let find_commit = || ledger.find_split_commit(&plan.plan_id, index);
        let split_commit = match client.rollback_on_error(write_future.await).await {
            Err(error) if error.kind == ErrorKind::Conflict => wait_until_visible(find_commit).await.or(Err(error))?,
            Err(error) => return Err(locks::explain_error(client, plan, &detail, attempt, error).await),
            Ok(split_commit) => split_commit,
        };
        failpoint::reach("write.after_commit").await.map(|()| split_commit)
    }

    fn as_table_sink(&mut self) -> Result<&mut dyn TableSink> {
        Ok(self)
    }

    fn as_stream_sink(&mut self) -> Result<&mut dyn StreamSink> {
        Ok(self)
    }

    fn as_verifier(&mut self) -> Result<&mut dyn Verifier> {
        Ok(self)
    }

    fn as_catalog(&mut self) -> Option<&mut dyn Catalog> {
        Some(self)
    }
}

#[async_trait]
impl Verifier for PostgresSink {
    fn get_checksum_reader(&mut self) -> Option<Box<dyn ChecksumReader + '_>> {
        Some(crate::checksums::PostgresChecksums::boxed(&self.client))
    }

    async fn scan(&mut self, table: &TableSpec) -> Result<(Vec<Column>, RowBatchStream)> {
        let (relation, _) = take_snapshot(&self.client, &SourceSpec::Table(table.into.clone()), false).await?;
        let columns = relation.list_columns();
        let filter =
            build_where_clause([table.config.replace_where.clone(), table.build_current_row_condition_for(&columns)]);
        let query = format!("(SELECT * FROM {}{filter})", relation.from_clause);
        let inner = self.client.inner.clone();
        let rows = self.client.copy_out(&query, &columns, "reading the target").await?;
        let rollback = async move { inner.batch_execute("ROLLBACK").await.err().map(classify_error).map(Err) };
        Ok((columns, rows.chain(rollback.into_stream().filter_map(future::ready)).boxed()))
    }
}

#[async_trait]
impl Catalog for PostgresSink {
    async fn describe(&mut self, table: &TableName) -> Result<TargetTable> {
        catalog::describe_table(&self.client, table).await
    }

    async fn probe(&mut self) -> Result<Option<String>> {
        if !self.client.is_greenplum {
            return Err(Error::usage("the target is PostgreSQL, which has no segments to reach a worker"));
        }
        catalog::create_schema(&self.client, &self.client.config.ledger_schema).await?;
        self.segment_loader.probe_connectivity(&self.client).await
    }
}

#[async_trait]
impl TableSink for PostgresSink {
    async fn register_run(&mut self, load: &Load) -> Result<()> {
        if self.registrations.get(&load.run_id).is_none_or(|cached| cached.fingerprint != load.fingerprint) {
            let registration = self.ledger().register_run(load).await?;
            if registration.is_new {
                staging::collect_garbage(&self.client).await;
            }
            if self.registrations.len() >= MAX_CACHED_REGISTRATIONS {
                self.registrations.clear();
            }
            self.registrations.insert(load.run_id.clone(), registration);
        }
        Ok(())
    }

    async fn read_target_state(&mut self, load: &Load, server: &str, attempt: Attempt) -> Result<TargetState> {
        let started_at = Instant::now();
        let inspection = inspect_target(&self.client, load, self.registrations.get(&load.run_id)).await?;
        let wait_reason = self.client.describe_queue_wait(started_at).await?;
        Ok(TargetState { wait_reason, ..inspection.evaluate_load(&self.client, load, server, attempt).await? })
    }

    async fn preview_load(&mut self, plan: &Plan) -> Result<Option<u64>> {
        planning::preview_load(&self.client, plan, &SinkDetail::from_plan(plan)?).await
    }

    async fn prepare(&mut self, plan: &Plan) -> Result<()> {
        staging::create_staging_table(&self.client, plan, &SinkDetail::from_plan(plan)?).await
    }

    async fn find_split_commit(&mut self, plan: &Plan, split_index: usize) -> Result<Option<SplitCommit>> {
        self.ledger().find_split_commit(&plan.plan_id, split_index).await
    }

    async fn publish(
        &mut self,
        inputs: Vec<PublishRequest<'_>>,
        stream: Option<&StreamCommit>,
        attempt: Attempt,
    ) -> Result<Vec<Result<PublishResult>>> {
        let plans: Vec<_> = inputs.iter().map(|request| request.plan).collect();
        let mut results = publish::publish_outputs(&self.client, &self.segment_loader, inputs, stream, attempt).await?;
        for (plan, result) in plans.into_iter().zip(&mut results) {
            // A bounded stream run maintains its tables in `finish_run` instead.
            if let Ok(published) = result
                && (stream.is_none() || plan.load.follow)
            {
                self.clean_up(plan, stream.is_some(), published).await?;
            }
        }
        Ok(results)
    }

    async fn abort_load(&mut self, load: &Load, attempt: Attempt) -> Result<Option<LoadOutcome>> {
        let inspection = self.apply_update(load, LedgerUpdate::Fence(attempt), None).await?;
        staging::drop_stale_tables(&self.client, &inspection.target.get_ledger_key()).await;
        Ok(inspection.head.published)
    }

    async fn set_position(&mut self, load: &Load, server: &str, position: Option<Position>) -> Result<()> {
        let relation = catalog::ResolvedTarget::resolve(&self.client, load).await?.existing.map(|table| table.oid);
        self.apply_update(load, LedgerUpdate::SetPosition { server, relation, position: position.as_ref() }, None)
            .await
            .map(drop)
    }
}
