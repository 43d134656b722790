//! The units of a table's time columns in one batch: from the ledger, or else inferred from the batch's messages.

use std::sync::Arc;

use tailrace_codec::json::TimeUnit;
use tailrace_connector_api::MessageBuffer;
use tailrace_formats::message::MessageDecoder;
use tailrace_ledger::OffsetDelta;
use tailrace_model::{PartitionOffset, PartitionOffsets};

use crate::topic::changes::SelectedMessage;

/// Nearly every column that has numeric epoch values has one within this many messages.
pub const SAMPLED_MESSAGES: usize = 256;

/// `saved_offsets` are those of partition 0. Returns the decoder for this batch, and the units to store.
pub fn resolve_time_units(
    decoder: &Arc<MessageDecoder>,
    saved_offsets: &PartitionOffsets,
    messages: &MessageBuffer,
    table_messages: &[SelectedMessage],
    sample_size: usize,
) -> (Arc<MessageDecoder>, Vec<OffsetDelta>) {
    let ledger_keys: Vec<_> = (decoder.list_columns_without_unit().filter(|_| !table_messages.is_empty()))
        .map(|(index, name)| (index, format!("{}/epoch/{name}", decoder.checkpoint.checkpoint_id)))
        .collect();
    if ledger_keys.is_empty() {
        return (decoder.clone(), Vec::new());
    }
    let mut units = Vec::new();
    let mut unresolved_columns = Vec::new();
    for (index, ledger_key) in &ledger_keys {
        match saved_offsets.get(ledger_key).and_then(|partition_offset| TimeUnit::decode(partition_offset.next)) {
            Some(unit) => units.push((*index, unit)),
            None => unresolved_columns.push(*index),
        }
    }
    let infer_units = |message_count| {
        let sample = table_messages.iter().take(message_count).map(|selected| messages.get(selected.message_index));
        decoder.infer_time_units(&unresolved_columns, sample)
    };
    let has_epoch_values = !unresolved_columns.is_empty() && !infer_units(sample_size).is_empty();
    // A saved unit is permanent, so it is inferred from the whole batch.
    let inferred = if has_epoch_values { infer_units(usize::MAX) } else { Vec::new() };
    let new_time_units = ledger_keys.iter().filter_map(|(index, ledger_key)| {
        let (_, unit) = inferred.iter().find(|(column, _)| column == index)?;
        let to = PartitionOffset { next: TimeUnit::encode(*unit), ..PartitionOffset::default() };
        Some(OffsetDelta { key: ledger_key.as_str().into(), partition: 0, from: None, to, is_idempotent: true })
    });
    units.extend(&inferred);
    (Arc::new(decoder.with_time_units(&units)), new_time_units.collect())
}
