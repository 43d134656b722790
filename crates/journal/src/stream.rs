//! Streams. Each batch is an `append` to each of its tables, whose ledger entry also stores the table's offsets.

use async_trait::async_trait;
use tailrace_connector_api::{Changes, PublishInput, PublishResult, StreamCommit, StreamSink, TableSink};
use tailrace_ledger::{LedgerUpdate, OffsetDelta, TargetState, apply_delta};
use tailrace_model::{
    Attempt, Error, ErrorKind, LoadOutcome, Partition, PartitionOffsets, Plan, Position, Result, StreamCounters,
    TableSpec, ids,
};

use crate::ledger_log::{LedgerEntry, build_conflict_error};
use crate::planning::JournalPlanDetail;
use crate::publish::StreamEntry;
use crate::{JournalSink, planning, publish};

impl JournalSink {
    pub(crate) async fn publish_changes(
        &mut self,
        plan: &Plan,
        changes: Changes,
        stream: &StreamCommit,
        stores_unrouted: bool,
        attempt: Attempt,
    ) -> Result<PublishResult> {
        if !changes.replayed.is_empty() {
            self.as_replay_target()?;
        }
        let mut entry = self.begin_stream_entry(plan, stream).await?;
        advance_offsets(&mut entry, stream, &changes.deltas)?;
        let ledger = self.open_ledger_log(&plan.load.table)?;
        if stores_unrouted && !stream.rejects.is_empty() {
            self.store.save_rejects(&ledger.build_stage(entry.sequence), plan, stream.rejects.clone()).await?;
            for delta in &stream.deltas {
                get_offsets(&mut entry, stream, delta).insert(delta.key.to_string(), delta.to);
            }
        }
        if changes.message_count == 0 {
            return ledger.append_entry(entry).await.map(|_| PublishResult::default());
        }
        let state = self.read_batch_state(plan, stream, attempt).await?;
        let plan = self.plan_batch(plan, &state, true).await?;
        let ledger = self.open_ledger_log(&plan.load.table)?;
        let stream_entry = StreamEntry { entry, deleted_keys: None };
        publish::publish_load(&ledger, &plan, PublishInput::Changes(changes), Some(stream_entry)).await
    }

    /// Returns the next ledger entry, unless the table's checkpoint is no longer that of `plan`.
    pub(crate) async fn begin_stream_entry(&mut self, plan: &Plan, stream: &StreamCommit) -> Result<LedgerEntry> {
        let load = &plan.load;
        if !self.registrations.contains_key(&load.get_id()) {
            self.register_run(load).await?;
        }
        let entry = self.open_ledger_log(&load.table)?.read_and_apply_head().await?.build_successor();
        let planned_position = plan.source.checkpoint.clone().map(Position::Checkpoint);
        if entry.state.get_position(&load.table, &stream.topic_id) != planned_position.as_ref() {
            return Err(Error::new(ErrorKind::Conflict, "another run has moved the table's position"));
        }
        Ok(entry)
    }

    pub(crate) async fn read_batch_state(
        &mut self,
        plan: &Plan,
        stream: &StreamCommit,
        attempt: Attempt,
    ) -> Result<TargetState> {
        // A log's server id is not its stream's id, and the ledger state must keep the one that it was planned with.
        let planned_state = JournalPlanDetail::from_plan(plan)?.ledger_state;
        let server =
            planned_state.get_source_state(&plan.load.table, &stream.topic_id).map_or("", |source| &source.server);
        let state = self.read_target_state(&plan.load, server, attempt).await?;
        if state.published.is_some() || state.blocking_reason.is_some() {
            Err(build_conflict_error())
        } else {
            Ok(state)
        }
    }

    /// A plan is valid for one ledger entry, so each batch needs a new one. `is_unchanged` requires that the batch
    /// would neither empty the table nor change its checkpoint.
    pub(crate) async fn plan_batch(&self, plan: &Plan, state: &TargetState, is_unchanged: bool) -> Result<Plan> {
        let target = planning::plan_target(&*self.store, &plan.load, state, &plan.source).await?;
        if (is_unchanged && !target.is_initialized) || target.columns != plan.target.columns {
            return Err(Error::new(ErrorKind::Conflict, "the target changed after the load was planned"));
        }
        Ok(Plan { plan_id: ids::generate_random_hex(8), target, ..plan.clone() })
    }
}

fn get_offsets<'a>(entry: &'a mut LedgerEntry, stream: &StreamCommit, delta: &OffsetDelta) -> &'a mut PartitionOffsets {
    entry.offsets.entry(format!("{}/{}", stream.topic_id, delta.partition)).or_default()
}

pub fn advance_offsets(entry: &mut LedgerEntry, stream: &StreamCommit, deltas: &[OffsetDelta]) -> Result<()> {
    deltas.iter().try_for_each(|delta| apply_delta(get_offsets(entry, stream, delta), delta))
}

#[async_trait]
impl StreamSink for JournalSink {
    async fn read_offsets(
        &mut self,
        topic_id: &str,
        tables: &[&TableSpec],
        partitions: &[Partition],
    ) -> Result<Vec<PartitionOffsets>> {
        let mut offsets = vec![PartitionOffsets::new(); partitions.len()];
        for table in tables {
            let head = self.open_ledger_log(table)?.read_head().await?;
            for (merged, partition) in offsets.iter_mut().zip(partitions) {
                // Only the offset of unroutable messages can be in several tables' ledgers.
                for (key, offset) in head.offsets.get(&format!("{topic_id}/{partition}")).into_iter().flatten() {
                    merged.entry(key.clone()).and_modify(|other| *other = *offset.max(other)).or_insert(*offset);
                }
            }
        }
        Ok(offsets)
    }

    async fn finish_run(&mut self, plan: &Plan, outcome: LoadOutcome, _: StreamCounters) -> Result<LoadOutcome> {
        Ok(self.apply_update(&plan.load, LedgerUpdate::Finish(&outcome)).await?.unwrap_or(outcome))
    }
}
