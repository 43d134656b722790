//! Decodes one table's messages into rows while its sink consumes them.

use std::sync::Arc;

use futures::StreamExt;
use tailrace_codec::text::TextBatchBuilder;
use tailrace_connector_api::{
    Change, ChangeSource, Changes, Message, MessageBuffer, Reject, RowBatch, RowStream, TaskMeter, reject_limit_error,
};
use tailrace_formats::message::{DecodeError, MessageDecoder, build_reject};
use tailrace_ledger::OffsetDelta;
use tailrace_model::{Error, RejectLimit, Result, StreamCounters};

/// Enough to saturate the memory bus, and few enough to stay in the CPU cache.
const PREFETCHED_MESSAGES: usize = 32;

/// One of a batch's messages, routed to one table.
#[derive(Clone, Copy, Debug)]
pub struct SelectedMessage {
    pub message_index: u32,
    /// See [`Change::is_replayed`].
    pub is_replayed: bool,
}

pub struct TableMessages {
    pub messages: Arc<MessageBuffer>,
    pub selected: Arc<[SelectedMessage]>,
    pub decoder: Arc<MessageDecoder>,
    pub meter: Arc<TaskMeter>,
    /// `None` for rejects that are being retried, since rejecting them again loses nothing.
    pub max_rejects: Option<RejectLimit>,
    /// The table's counters before this batch.
    pub prior_counters: StreamCounters,
}

impl TableMessages {
    pub fn into_changes(self, deltas: Vec<OffsetDelta>) -> Changes {
        let get_message = |entry: &SelectedMessage| self.messages.get(entry.message_index);
        let replayed = self.selected.iter().filter(|entry| entry.is_replayed).map(get_message);
        let mut replayed: Vec<_> = replayed.map(|message| (message.partition, message.offset)).collect();
        replayed.sort_unstable();
        let byte_count = self.selected.iter().map(|entry| get_message(entry).get_size_bytes()).sum();
        Changes { message_count: self.selected.len(), byte_count, replayed, deltas, source: Arc::new(self) }
    }

    /// Decodes the messages from index `next` until `builder` is full, and advances `next`.
    fn decode_batch(&self, builder: &mut TextBatchBuilder, next: &mut usize) -> Result<RowBatch> {
        let topic = &self.decoder.topic.name;
        let mut changes = Vec::new();
        let mut rejects = Vec::new();
        while !builder.is_full()
            && let Some(&SelectedMessage { message_index, is_replayed }) = self.selected.get(*next)
        {
            if next.is_multiple_of(PREFETCHED_MESSAGES) {
                let upcoming = self.selected[*next..].iter().take(PREFETCHED_MESSAGES);
                self.messages.prefetch(upcoming.map(|entry| entry.message_index));
            }
            *next += 1;
            let message @ Message { partition, offset, .. } = self.messages.get(message_index);
            match self.decoder.add_row(message, builder) {
                Ok(operation) => changes.push(Change { operation, partition, offset, is_replayed, message_index }),
                Err(DecodeError { column, reason }) => rejects.push(build_reject(message, topic, column, &reason)),
            }
        }
        if self.decoder.has_guessed_unit() {
            return Err(Error::transient("a time column has a numeric value, and its unit has not been inferred yet"));
        }
        Ok(RowBatch { batch: builder.finish()?, rejects, changes })
    }
}

impl ChangeSource for TableMessages {
    fn decode(self: Arc<Self>) -> RowStream {
        let meter = self.meter.clone();
        let mut builder = self.decoder.create_builder();
        let mut next = 0;
        let batches = std::iter::from_fn(move || {
            (next < self.selected.len())
                .then(|| self.meter.measure_worker_time(|| self.decode_batch(&mut builder, &mut next)))
        });
        RowStream { batches: futures::stream::iter(batches).boxed(), meter }
    }

    fn build_reject(&self, change: &Change, column: Option<String>, reason: &str) -> Reject {
        build_reject(self.messages.get(change.message_index), &self.decoder.topic.name, column, reason)
    }

    fn check_rejects(&self, reject_count: u64, example: Option<&str>) -> Result<()> {
        let total = self.prior_counters.rejected + reject_count;
        let message_count = self.prior_counters.messages + self.selected.len() as u64;
        let Some((limit, example)) = self.max_rejects.zip(example) else { return Ok(()) };
        if limit.permits(total, message_count) { Ok(()) } else { Err(reject_limit_error(limit, total, example)) }
    }
}
