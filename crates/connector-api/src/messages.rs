//! Messages, and a batch of them in one buffer.

use tailrace_model::{LogEntry, Partition};

const CACHE_LINE_BYTES: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Message<'a> {
    pub partition: Partition,
    pub offset: i64,
    /// Milliseconds since 1970.
    pub timestamp: Option<i64>,
    /// Set only for a message that is read from the topic, not from an archive table.
    pub leader_epoch: Option<i32>,
    pub key: Option<&'a [u8]>,
    /// Set once the message has been routed.
    pub aggregate: Option<&'a [u8]>,
    /// `None` in a tombstone.
    pub value: Option<&'a [u8]>,
}

impl Message<'_> {
    pub fn to_log_entry(self) -> Option<LogEntry> {
        Some(LogEntry { offset: self.offset, leader_epoch: self.leader_epoch? })
    }

    pub fn get_size_bytes(&self) -> usize {
        [self.key, self.aggregate, self.value].into_iter().flatten().map(<[u8]>::len).sum::<usize>()
            + size_of::<MessageEntry>()
    }

    pub fn format_label(&self) -> String {
        format!("partition {}, offset {}", self.partition, self.offset)
    }
}

/// Returns the value of a message header, by name.
pub type HeaderLookup<'h, 'a> = dyn Fn(&str) -> Option<&'a [u8]> + 'h;

#[derive(Default)]
pub struct MessageBuffer {
    bytes: Vec<u8>,
    entries: Vec<MessageEntry>,
}

struct MessageEntry {
    partition: Partition,
    offset: i64,
    timestamp: Option<i64>,
    start: usize,
    /// The lengths of the key, the aggregate and the value, which are stored contiguously.
    lengths: [Option<u32>; 3],
}

impl MessageBuffer {
    /// Clears the buffer and reserves `capacity` bytes, so that it is not reallocated as it grows.
    pub fn reset(&mut self, capacity: usize) {
        self.entries.clear();
        self.bytes.clear();
        self.bytes.reserve_exact(capacity);
    }

    /// Returns the message's index.
    pub fn push(&mut self, message: Message<'_>) -> u32 {
        let Message { partition, offset, timestamp, .. } = message;
        let start = self.bytes.len();
        let lengths = [message.key, message.aggregate, message.value].map(|part| {
            self.bytes.extend_from_slice(part?);
            part.map(|part| part.len() as u32)
        });
        self.entries.push(MessageEntry { partition, offset, timestamp, start, lengths });
        self.entries.len() as u32 - 1
    }

    #[inline]
    pub fn get(&self, index: u32) -> Message<'_> {
        let MessageEntry { partition, offset, timestamp, start, lengths } = self.entries[index as usize];
        let mut rest = &self.bytes[start..];
        let [key, aggregate, value] = lengths.map(|length| rest.split_off(..length? as usize));
        Message { partition, offset, timestamp, leader_epoch: None, key, aggregate, value }
    }

    /// Loads the messages at `indexes` into the CPU cache. One table's messages are far apart in memory, so fetching
    /// them together is faster than on demand.
    pub fn prefetch(&self, indexes: impl Iterator<Item = u32>) {
        let values = indexes.filter_map(|index| self.get(index).value);
        let first_bytes = values.flat_map(|value| value.iter().step_by(CACHE_LINE_BYTES));
        std::hint::black_box(first_bytes.fold(0, |checksum, byte| checksum ^ byte));
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Message<'_>> {
        (0..self.entries.len() as u32).map(|index| self.get(index))
    }

    pub fn get_size_bytes(&self) -> usize {
        self.bytes.len() + size_of_val(&self.entries[..])
    }
}
