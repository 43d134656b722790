//! One split's rows as input to a staging store. Counts the rows, adds the audit columns and saves the rejects.

use arrow_array::RecordBatch;
use futures::{StreamExt, TryStreamExt};
use tailrace_codec::text;
use tailrace_connector_api::{Reject, RejectBuffer, RowBatch, RowStream, TaskMeter, failpoint};
use tailrace_model::{LoadPath, Plan, Result, SplitCommit};

use crate::planning::JournalPlanDetail;
use crate::{Stage, StagedSplit, StagingStore};

const MAX_BUFFERED_REJECT_BYTES: usize = 4 << 20;

pub struct SplitInput<'a> {
    store: &'a dyn StagingStore,
    stage: &'a Stage,
    pub plan: &'a Plan,
    audit_values: &'a [(String, String)],
    rows: RowStream,
    rejects: RejectBuffer,
    accepted_row_count: u64,
}

/// Writes `rows` to the plan's stage, and saves their rejects.
pub async fn stage_split(
    store: &dyn StagingStore,
    plan: &Plan,
    detail: &JournalPlanDetail,
    split_index: usize,
    rows: RowStream,
) -> Result<StagedSplit> {
    let stage = &detail.build_stage(plan);
    let audit_values = &detail.audit_values;
    let rows = RowStream { batches: rows.batches.fuse().boxed(), meter: rows.meter };
    let rejects = RejectBuffer::new(plan);
    let mut input = SplitInput { store, stage, plan, audit_values, rows, rejects, accepted_row_count: 0 };
    let locations = store.write_split(stage, split_index, &mut input).await?;
    input.flush_rejects(0).await?;
    let SplitInput { accepted_row_count: rows, rejects, .. } = input;
    let commit = SplitCommit { rows, rejected: rejects.count, load_path: LoadPath::Copy };
    Ok(StagedSplit { commit, sample_reject: rejects.example, locations })
}

impl SplitInput<'_> {
    pub fn meter(&self) -> &TaskMeter {
        &self.rows.meter
    }

    /// Number of rows passed to the encoder, minus those that it rejected.
    pub fn accepted_row_count(&self) -> u64 {
        self.accepted_row_count
    }

    /// Passes the next batch to `encode`, which returns its output and rejects. Returns `None` at the end of the split.
    pub async fn encode_next_batch<T>(
        &mut self,
        encode: impl FnOnce(RecordBatch) -> (T, Vec<Reject>),
    ) -> Result<Option<T>> {
        failpoint::reach("transfer.chunk").await?;
        let Some(RowBatch { mut batch, rejects, .. }) = self.rows.batches.try_next().await? else { return Ok(None) };
        if !self.audit_values.is_empty() {
            let constants = self.audit_values.iter().map(|(name, value)| (name.as_str(), value.as_str()));
            batch = text::append_constant_columns(&batch, constants);
        }
        let row_count = batch.num_rows();
        let (encoded, encoder_rejects) = self.rows.meter.measure_worker_time(|| encode(batch));
        self.accepted_row_count += (row_count - encoder_rejects.len()) as u64;
        for reject in rejects.into_iter().chain(encoder_rejects) {
            self.rejects.add(reject)?;
        }
        self.flush_rejects(MAX_BUFFERED_REJECT_BYTES).await.map(|()| Some(encoded))
    }

    async fn flush_rejects(&mut self, threshold_bytes: usize) -> Result<()> {
        if self.rejects.buffered_bytes() > threshold_bytes {
            self.store.save_rejects(self.stage, self.plan, self.rejects.take()).await?;
        }
        Ok(())
    }
}
