//! Kafka topics as a source, through librdkafka.

mod client;
mod config;
mod describe;
mod events;
mod reader;

use std::time::{Duration, Instant};

use async_trait::async_trait;
use client::KafkaClient;
use config::{KafkaConfig, to_connection_error};
use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::{Offset, TopicPartitionList};
use reader::{OffsetRanges, PartitionReader};
use tailrace_config::Connection;
use tailrace_connector_api::{Connector, MessageHandler, OffsetsByPartition, Session, TopicSource};
use tailrace_model::{Error, Partition, Result, TopicMetadata};

pub const SCHEME: &str = "kafka";

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

pub struct KafkaConnector;

#[async_trait]
impl Connector for KafkaConnector {
    async fn connect_topic_source(&self, connection: &Connection) -> Result<Box<dyn TopicSource>> {
        // Prevents OpenSSL from running its exit-time cleanup while librdkafka's threads still use it.
        openssl::init();
        let config = KafkaConfig::new(connection).map_err(|error| to_connection_error(&connection.name, error))?;
        let metadata_client = KafkaClient::new(&config, None)?;
        Ok(Box::new(KafkaSource { config, metadata_client, reader: None, group_client: None }))
    }
}

struct KafkaSource {
    config: KafkaConfig,
    /// Separate from `reader`, where metadata requests would queue behind fetches.
    metadata_client: KafkaClient,
    reader: Option<PartitionReader>,
    /// The most recently used consumer group, and its client.
    group_client: Option<(String, KafkaClient)>,
}

impl KafkaSource {
    /// Returns each partition's first offset at or after `time`, which may be `Offset::Beginning` or `Offset::End`.
    async fn list_offsets(&self, topic: &str, partition_count: usize, time: Offset) -> Result<OffsetsByPartition> {
        let requested = build_partition_list(topic, (0..partition_count).map(|partition| (partition, time)));
        let client = &self.metadata_client;
        client.send_request(move |native| extract_offsets(&native.offsets_for_times(requested, REQUEST_TIMEOUT)?)).await
    }

    fn get_group_client(&mut self, group: &str) -> Result<&KafkaClient> {
        let group_client = match self.group_client.take() {
            Some(group_client) if group_client.0 == group => group_client,
            _ => (group.to_owned(), KafkaClient::new(&self.config, Some(group))?),
        };
        Ok(&self.group_client.insert(group_client).1)
    }
}

/// librdkafka reconnects automatically, and a reader holds no locks, so there is nothing to evict.
impl Session for KafkaSource {}

#[async_trait]
impl TopicSource for KafkaSource {
    async fn fetch_metadata(&mut self, topic: &str) -> Result<TopicMetadata> {
        let (id, partition_count) = describe::describe_topic(&self.metadata_client, topic).await?;
        let starts = self.list_offsets(topic, partition_count, Offset::Beginning).await?;
        let ends = self.list_offsets(topic, partition_count, Offset::End).await?;
        let find_range = |partition| Some(*starts.get(&partition)?..*ends.get(&partition)?);
        let offset_ranges = (0..partition_count).map(find_range).collect::<Option<_>>();
        let offset_ranges = offset_ranges.ok_or_else(|| Error::transient("a partition has no leader"))?;
        Ok(TopicMetadata { name: topic.to_owned(), id, offset_ranges })
    }

    async fn fetch_offsets_for_time(&mut self, metadata: &TopicMetadata, time: i64) -> Result<OffsetsByPartition> {
        self.list_offsets(&metadata.name, metadata.offset_ranges.len(), Offset::Offset(time)).await
    }

    async fn fetch_group_offsets(&mut self, metadata: &TopicMetadata, group: &str) -> Result<OffsetsByPartition> {
        let partitions = (0..metadata.offset_ranges.len()).map(|partition| (partition, Offset::Invalid));
        let requested = build_partition_list(&metadata.name, partitions);
        let client = self.get_group_client(group)?;
        client.send_request(move |native| extract_offsets(&native.committed_offsets(requested, REQUEST_TIMEOUT)?)).await
    }

    async fn acknowledge(&mut self, topic: &str, group: &str, offsets: &OffsetsByPartition) -> Result<()> {
        let offsets = offsets.iter().map(|(partition, offset)| (*partition, Offset::Offset(*offset)));
        let list = build_partition_list(topic, offsets);
        let commit = self.get_group_client(group)?.send_request(move |client| client.commit(&list, CommitMode::Sync));
        tokio::time::timeout(REQUEST_TIMEOUT, commit).await.map_err(|_| {
            Error::transient("the offset commit to the consumer group timed out; check that the user has Read on it")
        })?
    }

    async fn read_messages(
        &mut self,
        metadata: &TopicMetadata,
        ranges: &mut OffsetRanges,
        rewinds: &OffsetsByPartition,
        deadline: Instant,
        on_message: &mut MessageHandler<'_>,
    ) -> Result<()> {
        // The reader is reused only after a successful read, since its position is unknown after an error.
        let mut reader = match self.reader.take() {
            Some(reader) if reader.is_for_topic(metadata) => reader,
            _ => PartitionReader::new(&self.config, metadata)?,
        };
        reader.read_ranges(metadata, ranges, rewinds, deadline, on_message).await?;
        self.reader = Some(reader);
        Ok(())
    }
}

fn build_partition_list(topic: &str, offsets: impl IntoIterator<Item = (Partition, Offset)>) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    for (partition, offset) in offsets {
        list.add_partition_offset(topic, partition as i32, offset).expect("no offset here is negative");
    }
    list
}

/// Omits the partitions that have no offset.
fn extract_offsets(list: &TopicPartitionList) -> rdkafka::error::KafkaResult<OffsetsByPartition> {
    let mut offsets = OffsetsByPartition::new();
    for element in list.elements() {
        element.error()?;
        if let Offset::Offset(offset) = element.offset() {
            offsets.insert(element.partition() as Partition, offset);
        }
    }
    Ok(offsets)
}
