//! Staging splits, and committing them.

use arrow_array::RecordBatch;
use futures::{StreamExt, TryStreamExt, stream};
use tailrace_connector_api::{PublishInput, PublishResult, RowStream, failpoint, reject_limit_error};
use tailrace_ledger::{check_row_count_change, check_shrink};
use tailrace_model::{ErrorKind, LoadOutcome, LoadPath, Plan, Result, SplitCommit};

use crate::ledger_log::{LedgerEntry, LedgerLog, build_conflict_error, parse_base_sequence, read_record};
use crate::planning::JournalPlanDetail;
use crate::split_input::stage_split;
use crate::{CommitPlan, Stage, StagedSplit, StagingStore};

const MAX_CONCURRENT_READS: usize = 8;

fn format_split_commit_key(stage: &Stage, split_index: usize) -> String {
    format!("{}/receipts/{}/{split_index}", stage.target_id, stage.name)
}

pub async fn read_staged_split(store: &dyn StagingStore, stage: &Stage, index: usize) -> Result<Option<StagedSplit>> {
    read_record(store, &format_split_commit_key(stage, index)).await
}

/// Replaces an error in `result` with a conflict if another load has published since `stage` was planned. That load
/// discards `stage`, which is the likely cause of the error.
async fn map_error_to_conflict<T>(ledger: &LedgerLog<'_>, stage: &Stage, result: Result<T>) -> Result<T> {
    if result.is_err() && ledger.read_head().await.is_ok_and(|head| head.sequence != parse_base_sequence(&stage.name)) {
        return Err(build_conflict_error());
    }
    result
}

pub async fn write_split(ledger: &LedgerLog<'_>, plan: &Plan, index: usize, rows: RowStream) -> Result<StagedSplit> {
    let detail = JournalPlanDetail::from_plan(plan)?;
    let stage = detail.build_stage(plan);
    let result = stage_split(ledger.store, plan, &detail, index, rows).await;
    let staged_split = map_error_to_conflict(ledger, &stage, result).await?;
    failpoint::reach("write.before_commit").await?;
    let (committed, _) = ledger.create_record(&format_split_commit_key(&stage, index), staged_split).await?;
    failpoint::reach("write.after_commit").await.map(|()| committed)
}

/// What a stream's batch adds to a load.
pub struct StreamEntry {
    /// The next entry, with the new offsets.
    pub entry: LedgerEntry,
    pub deleted_keys: Option<RecordBatch>,
}

pub async fn publish_load(
    ledger: &LedgerLog<'_>,
    plan: &Plan,
    input: PublishInput<'_>,
    stream_entry: Option<StreamEntry>,
) -> Result<PublishResult> {
    let store = ledger.store;
    let detail = JournalPlanDetail::from_plan(plan)?;
    let table = &plan.load.table;
    let stage = detail.build_stage(plan);
    let (rows, changes) = match input {
        PublishInput::Staged => (None, None),
        PublishInput::Stream(rows) => (Some(rows), None),
        PublishInput::Changes(changes) => (Some(changes.source.clone().decode()), Some(changes.source)),
        PublishInput::Log(_) => unreachable!("a log's changes are published chunk by chunk"),
    };
    let is_streamed = rows.is_some();
    let (next, deleted_keys) = stream_entry.map_or((None, None), |stream| (Some(stream.entry), stream.deleted_keys));
    let step = if next.is_some() { "batch" } else { "publish" };
    let prepared = async {
        let splits: Vec<StagedSplit> = match rows {
            Some(rows) => {
                store.prepare_stage(&stage).await?;
                vec![stage_split(store, plan, &detail, 0, rows).await?]
            }
            None => {
                let stage = &stage;
                let commits = stream::iter(0..plan.source.splits.len()).map(move |index| async move {
                    read_staged_split(store, stage, index).await?.ok_or_else(build_conflict_error)
                });
                commits.buffered(MAX_CONCURRENT_READS).try_collect().await?
            }
        };
        let row_count: u64 = splits.iter().map(|split| split.commit.rows).sum();
        let rejected: u64 = splits.iter().map(|split| split.commit.rejected).sum();
        let max_rejects = table.get_max_rejects();
        let sample_reject = splits.iter().find_map(|split| split.sample_reject.clone());
        if let Some(changes) = &changes {
            changes.check_rejects(rejected, sample_reject.as_deref())?;
        } else if !max_rejects.permits(rejected, row_count + rejected) {
            return Err(reject_limit_error(max_rejects, rejected, &sample_reject.unwrap_or_default()));
        }
        let entry = if let Some(entry) = next { entry } else { ledger.read_head().await?.build_successor() };
        if entry.sequence - 1 != parse_base_sequence(&stage.name) {
            return Err(build_conflict_error());
        }
        let commit_plan = store.prepare_commit(&stage, plan, &splits, deleted_keys.as_ref()).await?;
        let CommitPlan { rows_before, rows_written, rows_deleted, .. } = commit_plan;
        if rows_before > 0 {
            check_row_count_change(&plan.source, rows_written + rejected, rows_deleted)?;
        }
        check_shrink(table, rows_before, (rows_before + rows_written).saturating_sub(rows_deleted))?;
        Ok((entry, commit_plan, rejected, sample_reject))
    };
    let prepared = prepared.await;
    if prepared.is_err() && is_streamed {
        // No other process uses this stage. If discarding fails, the target's next load discards it.
        let _ = store.discard_stage(&stage.target_id, &stage.name).await;
    }
    let (mut entry, commit_plan, rejected, first_reject) = map_error_to_conflict(ledger, &stage, prepared).await?;
    let outcome = LoadOutcome {
        commit: SplitCommit { rows: commit_plan.rows_written, rejected, load_path: LoadPath::Copy },
        deleted: commit_plan.rows_deleted,
        splits: plan.source.splits.len(),
        consistency: plan.source.consistency,
        notes: Vec::new(),
    };
    entry.state = detail.ledger_state;
    entry.stage_steps = Some((stage.name, commit_plan.steps));
    entry.state.record_publish(Some(commit_plan.relation_id), commit_plan.rows_written);
    // A stream's run has an outcome only once it has finished.
    if !table.is_streamed() {
        entry.record_outcome(&plan.load, detail.run_started_at, outcome.clone());
    }
    failpoint::reach(&format!("{step}.before_commit")).await?;
    let entry = ledger.append_entry(entry).await?;
    failpoint::reach(&format!("{step}.after_commit")).await.map_err(|error| error.with_kind(ErrorKind::InDoubt))?;
    ledger.apply_entry(&entry).await.map(|()| PublishResult { outcome, dead_rows: 0, first_reject })
}
