//! Reads offset ranges of partitions. Prefetched messages are reused if the next read continues from the same offset.

use std::collections::btree_map::{BTreeMap, Entry};
use std::ops::{ControlFlow, Range};
use std::time::{Duration, Instant};

use rdkafka::Offset;
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use tailrace_connector_api::{MessageHandler, OffsetsByPartition};
use tailrace_model::{Error, Partition, Result, TopicMetadata};

use crate::build_partition_list;
use crate::client::KafkaClient;
use crate::config::KafkaConfig;
use crate::events::{ConsumerEvent, EventQueue, find_header};

/// librdkafka requires a group id for consuming, though it neither joins that group nor commits to it.
const UNUSED_GROUP: &str = "tailrace";
/// How long polling may block the executor's thread before it yields.
const POLL_TIME_SLICE: Duration = Duration::from_millis(20);
/// How long to wait for a message that is known to exist.
const FETCH_TIMEOUT: Duration = Duration::from_secs(30);

/// The minimum interval between truncation checks of a partition that has no new messages.
const RECHECK_INTERVAL: Duration = Duration::from_secs(5);

pub type OffsetRanges = BTreeMap<Partition, Range<i64>>;
type PollResult = Result<ControlFlow<()>>;

pub struct PartitionReader {
    client: KafkaClient,
    topic: String,
    topic_id: String,
    /// By assigned partition: the next offset to deliver.
    next_offsets: OffsetsByPartition,
    /// By partition: the offset and the time at which the reader last reached the end of a range.
    last_range_ends: BTreeMap<Partition, (i64, Instant)>,
}

impl PartitionReader {
    pub fn new(config: &KafkaConfig, metadata: &TopicMetadata) -> Result<Self> {
        Ok(Self {
            client: KafkaClient::new(config, Some(UNUSED_GROUP))?,
            topic: metadata.name.clone(),
            topic_id: metadata.id.clone(),
            next_offsets: OffsetsByPartition::new(),
            last_range_ends: BTreeMap::new(),
        })
    }

    pub fn is_for_topic(&self, metadata: &TopicMetadata) -> bool {
        self.topic == metadata.name && self.topic_id == metadata.id
    }

    pub async fn read_ranges(
        &mut self,
        metadata: &TopicMetadata,
        ranges: &mut OffsetRanges,
        rewinds: &OffsetsByPartition,
        deadline: Instant,
        on_message: &mut MessageHandler<'_>,
    ) -> Result<()> {
        let started_at = Instant::now();
        let initial_ranges = ranges.clone();
        let has_backlog = ranges.iter().any(|(id, range)| range.start < range.end.min(metadata.offset_ranges[*id].end));
        self.assign_partitions(metadata, ranges, rewinds)?;
        while self.poll_time_slice(ranges, on_message)?.is_continue() {
            let awaits_first_message = has_backlog && *ranges == initial_ranges;
            if awaits_first_message && started_at.elapsed() > FETCH_TIMEOUT {
                let cause = "fetch from Kafka timed out: the topic has unread messages, but the brokers returned none";
                return Err(Error::transient(cause));
            }
            // A partition with an empty range is assigned only to detect log truncation, which a slow fetch must not skip.
            let is_rewound = |partition| initial_ranges.get(partition).is_some_and(Range::is_empty);
            let awaits_rewind = started_at.elapsed() < FETCH_TIMEOUT && self.next_offsets.keys().any(is_rewound);
            if !awaits_first_message && !awaits_rewind && Instant::now() >= deadline {
                break;
            }
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    fn assign_partitions(
        &mut self,
        metadata: &TopicMetadata,
        ranges: &OffsetRanges,
        rewinds: &OffsetsByPartition,
    ) -> Result<()> {
        for (partition, next_offset) in self.next_offsets.clone() {
            if ranges.get(&partition).is_none_or(|range| range.is_empty() || range.start != next_offset) {
                self.unassign_partition(partition)?;
            }
        }
        let mut assignments = Vec::new();
        for (&partition, range) in ranges {
            let Entry::Vacant(next_offset) = self.next_offsets.entry(partition) else { continue };
            let rewind = rewinds.get(&partition).filter(|offset| metadata.offset_ranges[partition].contains(*offset));
            let last_end = self.last_range_ends.get(&partition).filter(|(offset, _)| *offset == range.start);
            let is_recent = last_end.is_some_and(|(_, time)| time.elapsed() < RECHECK_INTERVAL);
            if !range.is_empty() || (rewind.is_some() && !is_recent) {
                next_offset.insert(range.start);
                assignments.push((partition, Offset::Offset(*rewind.unwrap_or(&range.start))));
            }
        }
        let list = build_partition_list(&self.topic, assignments);
        self.client.native().incremental_assign(&list).map_err(|error| self.client.convert_error(&error))
    }

    fn unassign_partition(&mut self, partition: Partition) -> Result<()> {
        self.next_offsets.remove(&partition);
        let list = build_partition_list(&self.topic, [(partition, Offset::Invalid)]);
        self.client.native().incremental_unassign(&list).map_err(|error| self.client.convert_error(&error))
    }

    fn poll_time_slice(&mut self, ranges: &mut OffsetRanges, on_message: &mut MessageHandler<'_>) -> PollResult {
        let queue = EventQueue::new(self.client.native());
        let started_at = Instant::now();
        while !self.next_offsets.is_empty() {
            let timeout = POLL_TIME_SLICE.checked_sub(started_at.elapsed());
            let handle_event = |event: ConsumerEvent<'_>| self.handle_event(event, ranges, on_message);
            match timeout.and_then(|timeout| queue.poll(timeout, handle_event)) {
                None => return Ok(ControlFlow::Continue(())),
                Some(Ok(ControlFlow::Continue(()))) => {}
                Some(result) => return result,
            }
        }
        Ok(ControlFlow::Break(()))
    }

    fn handle_event(
        &mut self,
        event: ConsumerEvent<'_>,
        ranges: &mut OffsetRanges,
        on_message: &mut MessageHandler<'_>,
    ) -> PollResult {
        match event {
            ConsumerEvent::Message(message, raw) => {
                let range = ranges.get(&message.partition);
                let is_requested = range.is_some_and(|range| message.offset < range.end.max(range.start));
                self.advance_offset(message.partition, message.offset + 1, ranges)?;
                if is_requested {
                    return Ok(on_message(message, &|name| find_header(raw, name)));
                }
            }
            // The last offsets may be transaction markers, aborted, or removed by compaction. A new leader's end offset
            // may be below the one in the topic metadata, until its high watermark has caught up.
            ConsumerEvent::PartitionEof(partition, offset) => self.advance_offset(partition, offset, ranges)?,
            ConsumerEvent::Error(code) if !is_recoverable(code) => {
                return Err(self.client.convert_error(&KafkaError::MessageConsumption(code)));
            }
            ConsumerEvent::Error(_) | ConsumerEvent::Other => {}
        }
        Ok(ControlFlow::Continue(()))
    }

    /// Records that every message of `partition` below `offset` has been delivered.
    fn advance_offset(&mut self, partition: Partition, offset: i64, ranges: &mut OffsetRanges) -> Result<()> {
        let Some(range) = ranges.get_mut(&partition) else { return Ok(()) };
        let Some(next_offset) = self.next_offsets.get_mut(&partition) else { return Ok(()) };
        range.start = offset.min(range.end).max(range.start);
        *next_offset = range.start;
        if range.is_empty() {
            self.last_range_ends.insert(partition, (range.start, Instant::now()));
            self.unassign_partition(partition)?;
        }
        Ok(())
    }
}

/// Whether librdkafka recovers from `code` automatically. If recovery fails, so does the next metadata request.
fn is_recoverable(code: Code) -> bool {
    matches!(code, Code::BrokerTransportFailure | Code::AllBrokersDown | Code::Resolve | Code::GroupAuthorizationFailed)
}
