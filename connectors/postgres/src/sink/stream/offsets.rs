//! The log of each partition in the ledger's `offsets` table. Its latest entry has the offset of every target table.

use std::collections::{BTreeMap, BTreeSet};

use tailrace_connector_api::failpoint;
use tailrace_ledger::{OffsetDelta, apply_delta};
use tailrace_model::{Error, ErrorKind, Partition, PartitionOffset, PartitionOffsets, Result, map_join, quote_literal};

use crate::client::Client;
use crate::sink::ledger::Ledger;
use crate::sink::staging::log_cleanup_error;

/// A partition's log is pruned to its latest entry once per this many entries.
const PRUNE_INTERVAL_ENTRIES: u64 = 256;

#[derive(Default)]
pub struct LogEntry {
    sequence_number: u64,
    pub offsets: PartitionOffsets,
}

/// The stored format. Tables usually have the same offset, so each offset is written once, with its checkpoint ids.
type GroupedOffsets = Vec<(PartitionOffset, Vec<String>)>;

fn build_partition_key(topic_id: &str, partition: Partition) -> String {
    quote_literal(&format!("{topic_id}/{partition}"))
}

pub async fn read_latest_entries(client: &Client, topic_id: &str, partitions: &[Partition]) -> Result<Vec<LogEntry>> {
    let schema = Ledger::new(client).schema;
    let queries = map_join(partitions.iter().enumerate(), ";", |(index, partition)| {
        let chain = build_partition_key(topic_id, *partition);
        format!("SELECT {index} AS at, n, marks FROM {schema}.offsets WHERE chain = {chain} ORDER BY n DESC LIMIT 1")
    });
    let mut entries: Vec<_> = partitions.iter().map(|_| LogEntry::default()).collect();
    for row in client.query(&queries).await? {
        let groups = row.get_json::<GroupedOffsets>("marks")?.into_iter();
        let offsets = groups.flat_map(|(offset, ids)| ids.into_iter().map(move |id| (id, offset))).collect();
        let sequence_number = row.get_number("n")?;
        entries[row.get_number::<usize>("at")?] = LogEntry { sequence_number, offsets };
    }
    Ok(entries)
}

/// The last write of a batch. The offsets of other checkpoints are copied unchanged, so that jobs that share a topic do
/// not overwrite each other's progress. Returns the new entries whose logs are due for pruning.
pub async fn advance_offsets(
    client: &Client,
    topic_id: &str,
    run_id: &str,
    deltas: &[&OffsetDelta],
) -> Result<Vec<(String, u64)>> {
    let partitions = Vec::from_iter(BTreeSet::from_iter(deltas.iter().map(|delta| delta.partition)));
    let mut entries: BTreeMap<_, _> =
        partitions.iter().zip(read_latest_entries(client, topic_id, &partitions).await?).collect();
    for delta in deltas {
        let latest_entry = entries.get_mut(&delta.partition).expect("each partition has a latest entry");
        apply_delta(&mut latest_entry.offsets, delta)
            .or_else(|error| if failpoint::is_skipped("offsets.fence") { Ok(()) } else { Err(error) })?;
    }
    let ledger = Ledger::new(client);
    let schema = &ledger.schema;
    let mut statements = String::new();
    let mut prunable = Vec::new();
    for (partition, LogEntry { sequence_number, offsets }) in entries {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (checkpoint_id, offset) in offsets {
            groups.entry(offset).or_default().push(checkpoint_id);
        }
        let partition_offsets = quote_literal(&serde_json::to_string(&GroupedOffsets::from_iter(groups))?);
        let chain = build_partition_key(topic_id, *partition);
        let sequence_number = sequence_number + 1;
        // Pruning makes old sequence numbers available again, so also check for a newer entry.
        statements += &format!(
            "INSERT INTO {schema}.offsets (chain, n, run_id, marks) VALUES ({chain}, {sequence_number}, {}, {partition_offsets});\
             SELECT n FROM {schema}.offsets WHERE chain = {chain} AND n > {sequence_number} LIMIT 1;",
            quote_literal(run_id)
        );
        prunable.extend((sequence_number % PRUNE_INTERVAL_ENTRIES == 0).then_some((chain, sequence_number)));
    }
    let conflict_error = || Error::new(ErrorKind::Conflict, "another reader loaded these messages first");
    if ledger.execute_insert(&statements).await?.is_empty() { Ok(prunable) } else { Err(conflict_error()) }
}

pub async fn prune_entries(client: &Client, prunable: &[(String, u64)]) {
    if prunable.is_empty() {
        return;
    }
    let offsets_table = format!("{}.offsets", Ledger::new(client).schema);
    let older_condition =
        map_join(prunable, " OR ", |(chain, sequence_number)| format!("(chain = {chain} AND n < {sequence_number})"));
    let prune_future = async {
        let lock_sql = client.build_nowait_lock_sql(&offsets_table);
        client.run_transaction(&format!("{lock_sql}DELETE FROM {offsets_table} WHERE {older_condition}")).await?;
        // Greenplum has no autovacuum.
        client.execute_batch(client.filter_greenplum_sql(&format!("VACUUM {offsets_table}"))).await
    };
    log_cleanup_error(prune_future.await);
}
