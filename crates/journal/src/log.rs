//! A log's batches. Each chunk of a table's changes is one `merge`, and the last one also stores the table's offset.

use arrow_array::RecordBatch;
use async_trait::async_trait;
use tailrace_connector_api::{
    BatchHandler, ChangeChunk, LogChanges, PublishInput, PublishResult, RowLookup, StreamCommit,
};
use tailrace_model::{Attempt, CaptureCheckpoint, Column, Plan, Result};

use crate::planning::JournalPlanDetail;
use crate::publish::{StreamEntry, publish_load};
use crate::stream::advance_offsets;
use crate::{JournalSink, Stage, StagingStore};

struct StoreLookup<'a> {
    store: &'a dyn StagingStore,
    stage: Stage,
    plan: &'a Plan,
}

#[async_trait]
impl RowLookup for StoreLookup<'_> {
    async fn look_up_rows(&self, keys: &RecordBatch, columns: &[Column], handler: &mut BatchHandler<'_>) -> Result<()> {
        self.store.look_up_rows(&self.stage, self.plan, keys, columns, handler).await
    }
}

impl JournalSink {
    pub(crate) async fn publish_log_changes(
        &mut self,
        plan: &Plan,
        changes: LogChanges<'_>,
        stream: &StreamCommit,
        attempt: Attempt,
    ) -> Result<PublishResult> {
        let mut total = PublishResult::default();
        if changes.chunk_count == 0 {
            let mut entry = self.begin_stream_entry(plan, stream).await?;
            advance_offsets(&mut entry, stream, &changes.deltas)?;
            return self.open_ledger_log(&plan.load.table)?.append_entry(entry).await.map(|_| total);
        }
        // A chunk cannot be applied twice, so a batch that stops between two chunks leaves the table invalid.
        let mut checkpoint: CaptureCheckpoint =
            serde_json::from_value(plan.source.checkpoint.clone().unwrap_or_default())?;
        checkpoint.invalidation = Some("a batch was interrupted in the middle of a large transaction".to_owned());
        let mut interrupted_plan = plan.clone();
        interrupted_plan.source.checkpoint = Some(serde_json::to_value(checkpoint)?);
        for index in 0..changes.chunk_count {
            let is_last = index + 1 == changes.chunk_count;
            let saved_plan = if index == 0 { plan } else { &interrupted_plan };
            let mut entry = self.begin_stream_entry(saved_plan, stream).await?;
            // Every chunk checks the offset, so that none is applied over what another reader has loaded.
            let unchanged_offsets = entry.offsets.clone();
            advance_offsets(&mut entry, stream, &changes.deltas)?;
            if !is_last {
                entry.offsets = unchanged_offsets;
            }
            let mut state = self.read_batch_state(saved_plan, stream, attempt).await?;
            let lookup_plan = self.plan_batch(saved_plan, &state, true).await?;
            let stage = JournalPlanDetail::from_plan(&lookup_plan)?.build_stage(&lookup_plan);
            let lookup = StoreLookup { store: &*self.store, stage, plan };
            let ChangeChunk { truncated_at, deleted_keys, rows, .. } =
                changes.source.read_chunk(index, &lookup).await?;
            state.detail["truncates"] = truncated_at.is_some().into();
            let chunk_plan = self.plan_batch(if is_last { plan } else { &interrupted_plan }, &state, false).await?;
            let stream_entry = StreamEntry { entry, deleted_keys: Some(deleted_keys) };
            let ledger = self.open_ledger_log(&plan.load.table)?;
            let outcome =
                publish_load(&ledger, &chunk_plan, PublishInput::Stream(rows), Some(stream_entry)).await?.outcome;
            total.outcome.commit.rows += outcome.commit.rows;
            total.outcome.deleted += outcome.deleted;
        }
        Ok(total)
    }
}
