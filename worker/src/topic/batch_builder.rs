//! Routes a batch's messages to their target tables.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::ControlFlow;

use tailrace_connector_api::{HeaderLookup, Message, MessageBuffer, StreamCommit};
use tailrace_formats::message::{Router, build_reject};
use tailrace_ledger::OffsetDelta;
use tailrace_model::{
    LoadMode, LogEntry, NO_AGGREGATE, PartitionOffset, PartitionOffsets, StreamCounters, SubscriptionSet, TableSpec,
    TopicSpec, truncate_text,
};

use super::offset_tracker::{OffsetRanges, OffsetTracker};
use crate::topic::changes::SelectedMessage;

/// The memory limit for a batch's messages. They are decoded into rows incrementally, while they are written.
pub const MAX_BATCH_BYTES: usize = 32 << 20;

/// The approximate fixed memory cost of writing to one table.
const TABLE_OVERHEAD_BYTES: usize = 16 << 10;

/// The checkpoint id under which the offsets of unroutable messages are saved.
const UNROUTABLE_CHECKPOINT_ID: &str = "unreadable";

/// Maps messages to tables. A table is identified by its index in the subscription set.
pub struct RoutingTable {
    router: Router,
    table_count: usize,
    is_routed: bool,
    raw_table: Option<usize>,
    topic_tables: Vec<usize>,
    tables_by_aggregate: HashMap<Vec<u8>, Vec<usize>>,
    merge_tables: Vec<usize>,
    /// The merge-mode tables to which a tombstone without an aggregate may apply.
    tombstone_tables: Vec<usize>,
    listed_names: HashSet<Vec<u8>>,
}

impl RoutingTable {
    pub fn new(topic: &TopicSpec, subscriptions: &SubscriptionSet) -> Self {
        let tables = || subscriptions.plans.iter().map(|plan| &plan.load.table).enumerate();
        let mut tables_by_aggregate = HashMap::<_, Vec<_>>::new();
        for (index, aggregate) in tables().filter_map(|(index, table)| Some((index, table.get_aggregate()?))) {
            tables_by_aggregate.entry(aggregate.into()).or_default().push(index);
        }
        let find_tables = |predicate: fn(&TableSpec) -> bool| -> Vec<usize> {
            tables().filter(|(_, table)| predicate(table)).map(|(index, _)| index).collect()
        };
        Self {
            router: Router::new(&topic.route_by),
            table_count: subscriptions.plans.len(),
            is_routed: !topic.route_by.is_empty(),
            raw_table: tables().position(|(_, table)| table.is_raw()),
            topic_tables: find_tables(|table| !table.is_raw() && table.get_aggregate().is_none()),
            tables_by_aggregate,
            merge_tables: find_tables(|table| table.mode == LoadMode::Merge),
            tombstone_tables: find_tables(|spec| spec.mode == LoadMode::Merge && spec.config.tombstones != Some(false)),
            listed_names: subscriptions.listed_aggregates.iter().map(|name| name.clone().into_bytes()).collect(),
        }
    }

    /// The result excludes the raw table. A tombstone is routed only to merge-mode tables.
    fn find_target_tables(&self, message: &Message<'_>) -> impl Iterator<Item = usize> + Clone + use<'_> {
        let is_tombstone = message.value.is_none();
        let has_key = message.key.is_some();
        let tables = match message.aggregate {
            Some(aggregate) => self.tables_by_aggregate.get(aggregate).map_or(&[][..], Vec::as_slice),
            None if is_tombstone => &self.tombstone_tables,
            None => &self.topic_tables,
        };
        let accepts_tombstone = move |table: &usize| has_key && self.merge_tables.binary_search(table).is_ok();
        tables.iter().copied().filter(move |table| !is_tombstone || accepts_tombstone(table))
    }
}

pub struct BatchBuilder<'a> {
    routing_table: &'a RoutingTable,
    pub messages: MessageBuffer,
    /// By table.
    pub table_messages: Vec<Vec<SelectedMessage>>,
    selected_count: usize,
    pub unrouted: BTreeMap<String, u64>,
    pub routing_counters: StreamCounters,
    /// The messages that could not be routed, each with the reason.
    pub unreadable: Vec<(u32, String)>,
    /// The number of messages scanned so far, which `max_messages` limits.
    pub scanned_count: usize,
    max_messages: usize,
}

/// The per-partition state for routing messages and detecting log truncation.
pub struct PartitionScanState {
    start_offset: i64,
    /// No table has received a message at or above this offset, so the report has not counted those messages.
    first_new_offset: i64,
    /// The tables' distinct offsets.
    table_offsets: BTreeSet<PartitionOffset>,
    /// Those of `table_offsets` that a message shows to be in a truncated part of the log.
    pub truncated_offsets: BTreeSet<PartitionOffset>,
    pub last_message: Option<LogEntry>,
}

impl PartitionScanState {
    pub fn from_ranges(tracker: &OffsetTracker, ranges: &OffsetRanges) -> Vec<Self> {
        let scan_states = ranges.values().enumerate().map(|(index, range)| Self {
            start_offset: range.start,
            first_new_offset: tracker.list_partition_offsets(index).map(|to| to.high_watermark).max().unwrap_or(0),
            table_offsets: tracker.list_partition_offsets(index).collect(),
            truncated_offsets: BTreeSet::new(),
            last_message: None,
        });
        scan_states.collect()
    }

    #[inline]
    fn observe_message(&mut self, message: Message<'_>) {
        self.last_message = message.to_log_entry();
        if let Some(entry) = self.last_message
            && entry.offset < self.first_new_offset.max(self.start_offset)
        {
            let truncated = self.table_offsets.iter().filter(|offset| offset.detects_log_truncation(entry));
            self.truncated_offsets.extend(truncated);
        }
    }
}

impl<'a> BatchBuilder<'a> {
    pub fn new(routing_table: &'a RoutingTable, max_messages: usize, mut messages: MessageBuffer) -> Self {
        // The last message may exceed `MAX_BATCH_BYTES`.
        messages.reset(2 * MAX_BATCH_BYTES);
        Self {
            routing_table,
            messages,
            table_messages: vec![Vec::new(); routing_table.table_count],
            selected_count: 0,
            unrouted: BTreeMap::new(),
            routing_counters: StreamCounters::default(),
            unreadable: Vec::new(),
            scanned_count: 0,
            max_messages,
        }
    }

    pub fn remaining_bytes(&self) -> usize {
        let overhead = (self.table_messages.len() * TABLE_OVERHEAD_BYTES).min(MAX_BATCH_BYTES / 4);
        let used_bytes = self.messages.get_size_bytes() + self.selected_count * size_of::<SelectedMessage>() + overhead;
        if self.scanned_count < self.max_messages { MAX_BATCH_BYTES.saturating_sub(used_bytes) } else { 0 }
    }

    /// Adds a message read from the topic. Returns `Break` when the batch is full.
    pub fn route_message(
        &mut self,
        message: Message<'_>,
        headers: &HeaderLookup<'_, '_>,
        tracker: &OffsetTracker,
        scan_states: &mut [PartitionScanState],
    ) -> ControlFlow<()> {
        let routing_table = self.routing_table;
        let partition_index = tracker.get_partition_index(message.partition);
        let scan_state = &mut scan_states[partition_index];
        scan_state.observe_message(message);
        if message.offset < scan_state.start_offset {
            return ControlFlow::Continue(());
        }
        let routed = routing_table.router.route(message.value, headers);
        let aggregate = routed.as_ref().ok().and_then(Option::as_deref);
        let message = Message { aggregate: aggregate.map(str::as_bytes), ..message };
        let target_tables = routing_table.find_target_tables(&message);
        let mut message_index = None;
        for table in target_tables.clone().chain(routing_table.raw_table) {
            let Ok(deltas) = &tracker.tables[table] else { continue };
            let PartitionOffset { next, high_watermark, .. } = deltas[partition_index].to;
            if (scan_state.start_offset..=message.offset).contains(&next) {
                let stored_index = *message_index.get_or_insert_with(|| self.messages.push(message));
                self.select_message(table, stored_index, message.offset < high_watermark);
            }
        }
        self.scanned_count += 1;
        if message.offset >= scan_state.first_new_offset {
            self.routing_counters.messages += 1;
            match (&routed, aggregate) {
                _ if target_tables.count() > 0 => {}
                (Err(reason), _) if !routing_table.tables_by_aggregate.is_empty() => {
                    self.routing_counters.rejected += 1;
                    let stored_index = message_index.unwrap_or_else(|| self.messages.push(message));
                    self.unreadable.push((stored_index, reason.clone()));
                }
                _ if message.value.is_none() => self.count_unrouted("(tombstone)"),
                (_, Some(name)) if !routing_table.listed_names.contains(name.as_bytes()) => self.count_unrouted(name),
                (_, None) if routing_table.is_routed => self.count_unrouted(NO_AGGREGATE),
                _ => {}
            }
        }
        if self.remaining_bytes() > 0 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }

    /// Adds a message read from one of `table`'s archives.
    pub fn add_replayed_message(&mut self, table: usize, message: Message<'_>, is_replayed: bool) {
        self.scanned_count += 1;
        let mut target_tables = self.routing_table.find_target_tables(&message).chain(self.routing_table.raw_table);
        if target_tables.any(|target_table| target_table == table) {
            let message_index = self.messages.push(message);
            self.select_message(table, message_index, is_replayed);
        }
    }

    fn select_message(&mut self, table: usize, message_index: u32, is_replayed: bool) {
        self.table_messages[table].push(SelectedMessage { message_index, is_replayed });
        self.selected_count += 1;
    }

    fn count_unrouted(&mut self, name: &str) {
        match self.unrouted.get_mut(name) {
            Some(count) => *count += 1,
            None => tailrace_model::topic::count_unrouted(&mut self.unrouted, truncate_text(name, 200), 1),
        }
    }

    /// Moves the unreadable messages that no earlier batch, of any job, has stored into `commit`.
    pub fn drain_unreadable(&mut self, tracker: &OffsetTracker, saved: &[PartitionOffsets], commit: &mut StreamCommit) {
        let mut deltas = BTreeMap::new();
        for (message_index, reason) in std::mem::take(&mut self.unreadable) {
            let message @ Message { partition, offset, .. } = self.messages.get(message_index);
            let from = saved[tracker.get_partition_index(partition)].get(UNROUTABLE_CHECKPOINT_ID).copied();
            if from.is_none_or(|saved_offset| offset >= saved_offset.next) {
                let to = PartitionOffset { next: offset + 1, ..PartitionOffset::default() };
                let key = UNROUTABLE_CHECKPOINT_ID.into();
                deltas.insert(partition, OffsetDelta { key, partition, from, to, is_idempotent: false });
                commit.rejects.push(build_reject(message, &commit.topic, None, &reason));
            }
        }
        commit.deltas.extend(deltas.into_values());
    }
}
