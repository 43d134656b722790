//! Receives rows that segments push in numbered blocks. A segment resends a block that gets no response.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use bytes::Bytes;
use tailrace_model::Result;
use tokio::sync::Mutex;

use crate::{Endpoint, ExternalLocation, GpfdistServer, QUEUE_CAPACITY};

pub struct BlockQueue {
    sender: async_channel::Sender<Bytes>,
    /// The sequence number of the last accepted block, by segment id. The lock is held while a block waits for queue
    /// capacity, so that a resent copy is not acknowledged before the original.
    last_sequence_numbers: Mutex<HashMap<u32, u64>>,
}

impl BlockQueue {
    /// Enqueues `rows` if `sequence_number` is the segment's next. Returns whether it was accepted, now or earlier.
    pub async fn enqueue_block(&self, segment_id: u32, sequence_number: u64, rows: Bytes) -> bool {
        let mut last_sequence_numbers = self.last_sequence_numbers.lock().await;
        let last_sequence_number = last_sequence_numbers.entry(segment_id).or_default();
        if sequence_number == *last_sequence_number + 1 && (rows.is_empty() || self.sender.send(rows).await.is_ok()) {
            *last_sequence_number = sequence_number;
        }
        sequence_number <= *last_sequence_number
    }
}

/// The endpoint that receives the rows of one statement. Dropping it fails that statement.
pub struct WriteEndpoint {
    location: ExternalLocation,
    blocks: async_channel::Receiver<Bytes>,
}

impl GpfdistServer {
    /// Creates an endpoint for a Greenplum cluster that this process reaches from `local_address`.
    pub fn create_write_endpoint(&self, local_address: IpAddr) -> Result<WriteEndpoint> {
        let (sender, blocks) = async_channel::bounded(QUEUE_CAPACITY);
        let block_queue = Arc::new(BlockQueue { sender, last_sequence_numbers: Mutex::default() });
        Ok(WriteEndpoint { location: self.register_endpoint(local_address, Endpoint::Write(block_queue))?, blocks })
    }
}

impl WriteEndpoint {
    pub fn location(&self) -> &ExternalLocation {
        &self.location
    }

    /// Returns a channel that yields each block once, as complete rows. It ends after [`Self::finish`].
    pub fn blocks(&self) -> async_channel::Receiver<Bytes> {
        self.blocks.clone()
    }

    pub fn finish(&self) {
        self.blocks.close();
    }
}

impl Drop for WriteEndpoint {
    fn drop(&mut self) {
        self.finish();
    }
}
