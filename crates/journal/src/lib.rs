//! Implements the delivery contract for a target that has no transactions, only an atomic create-if-absent for small
//! records.
//!
//! Rows are staged where readers cannot see them. A load commits by creating the next entry in its target's ledger log,
//! which lists the steps that move the rows into the target. A process that finds those steps incomplete applies them
//! before it creates another entry.

mod ledger_log;
mod log;
mod planning;
mod publish;
mod split_input;
mod staging_store;
mod stream;

use std::collections::HashMap;

use async_trait::async_trait;
use ledger_log::{LedgerLog, RunRegistration};
use planning::JournalPlanDetail;
use tailrace_connector_api::{
    PublishInput, PublishRequest, PublishResult, RowBatchStream, RowStream, Session, Sink, StreamCommit, StreamSink,
    TableSink, Verifier,
};
use tailrace_ledger::{LedgerUpdate, LoadStart, TargetFacts, TargetState};
use tailrace_model::{
    Attempt, Code, Column, Error, Load, LoadMode, LoadOutcome, Plan, Position, Result, RetryOptions, SourcePlan,
    SplitCommit, TableSpec, TargetPlan,
};

pub use split_input::SplitInput;
pub use staging_store::{
    CommitPlan, LayoutRequest, RecordStore, Stage, StagedSplit, StagingStore, TargetLayout, TargetSnapshot,
};

const MAX_CACHED_REGISTRATIONS: usize = 100;

pub struct JournalSink {
    store: Box<dyn StagingStore>,
    /// Keyed by load id.
    registrations: HashMap<String, RunRegistration>,
}

impl JournalSink {
    pub fn new(store: impl StagingStore + 'static) -> Self {
        Self { store: Box::new(store), registrations: HashMap::new() }
    }

    fn validate_table(&self, table: &TableSpec) -> Result<()> {
        if let Some(retention) = table.get_retention() {
            return Err(Error::usage(format!(
                "`{}` needs a target that is Greenplum or PostgreSQL",
                retention.get_key_text()
            )));
        }
        if table.get_subscription().is_some() && table.mode == LoadMode::Merge {
            return Err(Error::usage("`mode: merge` from a topic needs Greenplum or PostgreSQL; use `mode: append`"));
        }
        self.store.validate_table(table)
    }

    async fn apply_update(&mut self, load: &Load, update: LedgerUpdate<'_>) -> Result<Option<LoadOutcome>> {
        self.register_run(load).await?;
        self.open_ledger_log(&load.table)?.update_state(load, &self.registrations[&load.get_id()], update).await
    }

    fn open_ledger_log(&self, table: &TableSpec) -> Result<LedgerLog<'_>> {
        Ok(LedgerLog::new(&*self.store, self.store.resolve_target_name(&table.into)?))
    }
}

impl Session for JournalSink {}

#[async_trait]
impl Sink for JournalSink {
    async fn plan_write(
        &mut self,
        load: &Load,
        state: &TargetState,
        source: &SourcePlan,
        _: RetryOptions,
    ) -> Result<TargetPlan> {
        planning::plan_target(&*self.store, load, state, source).await
    }

    async fn write_split(&mut self, plan: &Plan, index: usize, input: RowStream, _: Attempt) -> Result<SplitCommit> {
        Ok(publish::write_split(&self.open_ledger_log(&plan.load.table)?, plan, index, input).await?.commit)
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
}

#[async_trait]
impl Verifier for JournalSink {
    async fn scan(&mut self, table: &TableSpec) -> Result<(Vec<Column>, RowBatchStream)> {
        let snapshot = self.store.inspect_target(table, None).await?;
        if snapshot.relation_id.is_none() {
            let name = self.store.resolve_target_name(&table.into)?;
            return Err(Error::permanent(format!("{name} does not exist")).with_code(Code::UnknownTable));
        }
        self.store.scan_target(table, &snapshot).await
    }
}

#[async_trait]
impl TableSink for JournalSink {
    async fn register_run(&mut self, load: &Load) -> Result<()> {
        self.validate_table(&load.table)?;
        self.store.initialize_storage().await?;
        let registration = self.open_ledger_log(&load.table)?.register_run(load).await?;
        if self.registrations.len() >= MAX_CACHED_REGISTRATIONS {
            self.registrations.clear();
        }
        self.registrations.insert(load.get_id(), registration);
        Ok(())
    }

    async fn read_target_state(&mut self, load: &Load, server: &str, attempt: Attempt) -> Result<TargetState> {
        self.validate_table(&load.table)?;
        let ledger = self.open_ledger_log(&load.table)?;
        let run = self.registrations.get(&load.get_id());
        // Only a registered run may write, so only it completes an earlier run's unfinished commit.
        let head = if run.is_some() { ledger.read_and_apply_head().await? } else { ledger.read_head().await? };
        let head = head.to_head(load, run);
        if let Some(state) = head.find_final_state(load, server) {
            return Ok(state);
        }
        let start = LoadStart::resolve(load, &head.state, server, attempt)?;
        let snapshot = self.store.inspect_target(&load.table, start.target_cursor).await?;
        // Files that a concurrent load is publishing would otherwise be mistaken for unmanaged files.
        if run.is_some()
            && (snapshot.has_unmanaged_files || head.state.relation_id != snapshot.relation_id)
            && ledger.read_head().await?.sequence != head.number
        {
            return Err(ledger_log::build_conflict_error());
        }
        let facts = TargetFacts {
            name: ledger.target_name.clone(),
            relation: snapshot.relation_id,
            is_empty: snapshot.is_empty,
            has_foreign_rows: snapshot.has_unmanaged_files,
            columns: snapshot.columns.clone(),
            maximum: snapshot.max_cursor_value.clone(),
        };
        let detail = serde_json::to_value(planning::JournalStateDetail {
            stage: ledger.build_stage(head.number),
            ledger_state: head.state.clone(),
            snapshot,
            server: server.to_owned(),
            truncates: start.deletes_all_rows,
            run_started_at: run.map(|run| run.started_at.clone()).unwrap_or_default(),
        })?;
        Ok(TargetState { always_stages: true, detail, ..head.evaluate(load, server, start, facts) })
    }

    async fn preview_load(&mut self, plan: &Plan) -> Result<Option<u64>> {
        Ok(JournalPlanDetail::from_plan(plan)?.replaced_row_count)
    }

    async fn prepare(&mut self, plan: &Plan) -> Result<()> {
        self.store.prepare_stage(&JournalPlanDetail::from_plan(plan)?.build_stage(plan)).await
    }

    async fn find_split_commit(&mut self, plan: &Plan, split_index: usize) -> Result<Option<SplitCommit>> {
        let stage = JournalPlanDetail::from_plan(plan)?.build_stage(plan);
        Ok(publish::read_staged_split(&*self.store, &stage, split_index).await?.map(|staged| staged.commit))
    }

    /// Each table has a ledger of its own, so the tables commit one after another.
    async fn publish(
        &mut self,
        requests: Vec<PublishRequest<'_>>,
        stream: Option<&StreamCommit>,
        attempt: Attempt,
    ) -> Result<Vec<Result<PublishResult>>> {
        let mut results = Vec::new();
        for PublishRequest { plan, input } in requests {
            results.push(match (input, stream) {
                (PublishInput::Changes(changes), Some(stream)) => {
                    // The first table to commit also stores the messages that could not be routed.
                    let is_first = !results.iter().any(Result::is_ok);
                    self.publish_changes(plan, changes, stream, is_first, attempt).await
                }
                (PublishInput::Log(changes), Some(stream)) => {
                    self.publish_log_changes(plan, changes, stream, attempt).await
                }
                (input, _) => publish::publish_load(&self.open_ledger_log(&plan.load.table)?, plan, input, None).await,
            });
        }
        Ok(results)
    }

    async fn abort_load(&mut self, load: &Load, attempt: Attempt) -> Result<Option<LoadOutcome>> {
        self.apply_update(load, LedgerUpdate::Fence(attempt)).await
    }

    async fn set_position(&mut self, load: &Load, server: &str, position: Option<Position>) -> Result<()> {
        self.validate_table(&load.table)?;
        let relation = self.store.inspect_target(&load.table, None).await?.relation_id;
        self.apply_update(load, LedgerUpdate::SetPosition { server, relation, position: position.as_ref() })
            .await
            .map(drop)
    }
}
