//! The steps of a publishing transaction that only a stream's batch has.

pub mod incoming_keys;
pub mod log_changes;
pub mod offsets;
mod replay;
mod versions;

use async_trait::async_trait;
use tailrace_connector_api::{Changes, PublishResult, Reject, ReplayTarget, StreamCommit, StreamSink};
use tailrace_ledger::LedgerUpdate;
use tailrace_model::{
    Error, ErrorKind, LoadMode, LoadOutcome, LoadPath, MetadataColumn, Partition, PartitionOffsets, Plan, Result,
    StreamCounters, TableSpec, map_join, quote_identifier, quote_literal,
};

use super::PostgresSink;
use super::detail::SinkDetail;
use super::maintenance::maintain_table;
use super::output::TablePublisher;
use super::send::RowSender;
use super::transfer::RowTransfer;
use crate::client::Client;
use crate::sink::ledger::Ledger;

/// Longer than another reader's batch takes. Waiting for the topic lock blocks no other session.
const TOPIC_LOCK_TIMEOUT: &str = "20s";

/// Scanning this many rows costs about as much as one lookup in an index.
const SCANNED_ROWS_PER_LOOKUP: usize = 20;
/// The minimum estimated row count for using an index. Greenplum would scan a seemingly tiny table in a nested loop.
const MIN_INDEX_SCAN_ROWS: usize = 100_000;

type WriteResult = Result<(PublishResult, Vec<Reject>)>;
type Outputs<'a> = [(usize, &'a TablePublisher<'a>)];

pub fn deletes_rows(plan: &Plan, changes: &Changes) -> bool {
    plan.load.table.mode == LoadMode::Merge || !changes.replayed.is_empty()
}

/// Returns SQL that makes Greenplum join `key_count` keys to the target by its index or by a hash, whichever is faster.
/// The planner cannot tell, since it assumes that every array has 100 elements. The table may have grown since planning.
/// With Greenplum's default `random_page_cost` of 100, it would scan a million rows for any number of keys.
fn build_join_settings_sql(client: &Client, detail: &SinkDetail, key_count: usize) -> String {
    let Some(existing) = detail.target.existing.as_ref().filter(|_| client.is_greenplum) else { return String::new() };
    let min_rows = MIN_INDEX_SCAN_ROWS.max(key_count * SCANNED_ROWS_PER_LOOKUP);
    format!(
        "{}SET LOCAL gp_enable_relsize_collection = on;SELECT set_config('random_page_cost', '4', true), \
         set_config('enable_nestloop', \
         (relhasindex AND {} AND reltuples >= {min_rows})::text, true) FROM pg_class WHERE oid = {}",
        client.get_disable_orca_sql(),
        !existing.is_append_optimised,
        existing.oid
    )
}

async fn check_no_cascade(RowSender { client, detail, .. }: RowSender<'_>) -> Result<()> {
    let Some(existing) = &detail.target.existing else { return Ok(()) };
    let Some(referencing_table) = existing.list_cascading_tables(client).await?.into_iter().next() else {
        return Ok(());
    };
    Err(Error::permanent(format!(
        "merging and replaying delete rows, which would also change {referencing_table} through its foreign key; drop that key's ON DELETE action"
    )))
}

/// Serializes the batches that delete rows, which would otherwise time out on each other's table locks.
pub async fn lock_topic(client: &Client, topic_id: &str) -> Result<()> {
    let lock = format!("SELECT pg_advisory_xact_lock(hashtext({}))", quote_literal(topic_id));
    client.execute_batch(&client.with_lock_timeout(TOPIC_LOCK_TIMEOUT, &lock)).await.map_err(|error| match error.kind {
        ErrorKind::Busy => Error::new(ErrorKind::Busy, "waiting for another reader of the topic to commit its batch"),
        _ => error,
    })
}

/// Returns the indexes of the tables that another run has emptied or repositioned since they were planned for.
pub async fn find_restarted_tables(client: &Client, topic_id: &str, outputs: &Outputs<'_>) -> Result<Vec<usize>> {
    let newer_condition = map_join(outputs, "", |(_, TablePublisher { detail, .. })| {
        format!(" OR (target = {} AND n > {})", quote_literal(&detail.target.get_ledger_key()), detail.sequence_number)
    });
    let ledger = Ledger::new(client);
    let query = format!(
        "SELECT DISTINCT ON (target) target, n, memory FROM {}.ledger WHERE false{newer_condition} ORDER BY target, n DESC",
        ledger.schema
    );
    let mut restarted = Vec::new();
    for entry in client.query(&query).await? {
        let target = entry.get_text("target");
        let ledger_state = ledger.read_state(&target, &entry).await?;
        for (index, TablePublisher { plan, detail, .. }) in outputs {
            let table = &plan.load.table;
            if detail.target.get_ledger_key() == target
                && ledger_state.get_position(table, topic_id) != detail.ledger_state.get_position(table, topic_id)
            {
                restarted.push(*index);
            }
        }
    }
    Ok(restarted)
}

/// Writes one table's changes, and returns its rejects unstored.
pub async fn write_changes(sender: RowSender<'_>, changes: &Changes, path: LoadPath, bisects: bool) -> WriteResult {
    let RowSender { plan, detail, .. } = sender;
    if deletes_rows(plan, changes) {
        check_no_cascade(sender).await?;
    }
    check_replayable(sender, changes).await?;
    let mut transfer = RowTransfer::new(sender, changes.source.clone().decode(), bisects);
    transfer.changes = Some(changes);
    transfer.set_load_path(if bisects { LoadPath::Copy } else { path })?;
    let commit = transfer.insert_into(&detail.target.name.to_sql()).await?;
    let RowTransfer { mut rejects, removed, .. } = transfer;
    changes.source.check_rejects(rejects.count, rejects.example.as_deref())?;
    let outcome = LoadOutcome { commit, deleted: removed.deleted, ..LoadOutcome::default() };
    let dead_rows = removed.deleted + removed.overwritten;
    Ok((PublishResult { outcome, dead_rows, first_reject: rejects.example.take() }, rejects.take()))
}

/// A row without an offset cannot be matched to a replay of its message.
async fn check_replayable(sender: RowSender<'_>, changes: &Changes) -> Result<()> {
    let table = &sender.plan.load.table;
    let is_adopted = |&(partition, offset): &(Partition, i64)| {
        changes.deltas.iter().any(|delta| delta.partition == partition && offset < delta.to.adopted_to)
    };
    if table.mode == LoadMode::Merge || !changes.replayed.iter().any(is_adopted) {
        return Ok(());
    }
    let offset_column = quote_identifier(table.get_metadata_column_name(MetadataColumn::Offset));
    let query = format!("SELECT 1 FROM {} WHERE {offset_column} IS NULL LIMIT 1", sender.detail.target.name.to_sql());
    if sender.client.has_rows(&query).await? {
        return Err(Error::permanent(format!(
            "the table has adopted rows with no {offset_column}, which loading their messages again would duplicate; \
             set the start offsets with `tailrace state set`, or start over with --full-refresh"
        )));
    }
    Ok(())
}

/// Deletes run first, since on Greenplum two batches that had already inserted would deadlock on their deletes.
pub async fn store_rejects(
    client: &Client,
    commit: &StreamCommit,
    run_id: &str,
    tables: Vec<(&TablePublisher<'_>, &Changes, Vec<Reject>)>,
) -> Result<()> {
    let StreamCommit { topic, topic_id, .. } = commit;
    for (output, changes, _) in &tables {
        delete_replayed_rejects(output, topic_id, changes).await?;
    }
    let ledger = Ledger::new(client);
    for (output, _, rejects) in tables.into_iter().filter(|(.., rejects)| !rejects.is_empty()) {
        let target = output.detail.target.get_ledger_key();
        let source = output.plan.load.table.format_source_name();
        ledger.insert_rejects([&target, run_id, &source, topic_id], rejects).await?;
    }
    ledger.insert_rejects([topic, run_id, topic, topic_id], commit.rejects.clone()).await
}

/// A replayed message has now been loaded, or rejected again.
async fn delete_replayed_rejects(output: &TablePublisher<'_>, topic_id: &str, changes: &Changes) -> Result<()> {
    let TablePublisher { client, plan, detail } = output;
    for positions in changes.replayed.chunk_by(|left, right| left.0 == right.0) {
        let (partition, first) = positions[0];
        let (_, last) = positions[positions.len() - 1];
        let rejects_clause = replay::build_rejects_clause(client, plan, detail, topic_id);
        let rejects = format!("FROM {rejects_clause} AND \"partition\" = {partition} AND \"offset\"");
        let stored = client.query_column(&format!("SELECT \"offset\" {rejects} BETWEEN {first} AND {last}")).await?;
        // The other rejects have been compacted out of the topic, so the table has their only copy.
        let is_replayed =
            |offset: &String| offset.parse().is_ok_and(|offset| positions.binary_search(&(partition, offset)).is_ok());
        let offsets = Vec::from_iter(stored.into_iter().filter(is_replayed)).join(", ");
        if !offsets.is_empty() {
            client.execute_batch(&format!("DELETE {rejects} IN (SELECT unnest('{{{offsets}}}'::bigint[]))")).await?;
        }
    }
    Ok(())
}

#[async_trait]
impl StreamSink for PostgresSink {
    async fn read_offsets(
        &mut self,
        topic_id: &str,
        _: &[&TableSpec],
        partitions: &[Partition],
    ) -> Result<Vec<PartitionOffsets>> {
        let entries = offsets::read_latest_entries(&self.client, topic_id, partitions).await?;
        Ok(entries.into_iter().map(|entry| entry.offsets).collect())
    }

    async fn finish_run(&mut self, plan: &Plan, outcome: LoadOutcome, counters: StreamCounters) -> Result<LoadOutcome> {
        let inspection = self.apply_update(&plan.load, LedgerUpdate::Finish(&outcome), Some(plan)).await?;
        let mut outcome = inspection.head.published.unwrap_or(outcome);
        let detail = SinkDetail::from_plan(plan)?;
        outcome.notes.extend(
            maintain_table(&self.client, plan, &detail, counters.rows - counters.snapshot_rows, counters.dead_rows)
                .await,
        );
        Ok(outcome)
    }

    fn as_replay_target(&mut self) -> Result<&mut dyn ReplayTarget> {
        Ok(self)
    }
}
