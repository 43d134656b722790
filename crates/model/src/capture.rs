//! Log-based capture: its settings, and a table's position in a source's WAL or binlog.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{LogEntry, PartitionOffset, PartitionOffsets, Position, Result, TableSpec, ids};

/// The `capture` key.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum CaptureMethod {
    Log,
}

/// The capture settings that all tables of a job share.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CaptureSpec {
    pub slot: Option<String>,
    pub commit_interval: Duration,
}

/// A point between two transactions of a log. Part of the ledger format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LogPosition {
    /// Every transaction that commits below this has been applied, and no other.
    pub offset: i64,
    /// Where a reader must start. It is below `offset` while a prepared transaction has not committed.
    pub restart_offset: i64,
    /// PostgreSQL's timeline or MySQL's server id. After a failover, an offset may denote another transaction.
    pub epoch: i32,
}

impl LogPosition {
    pub fn new(offset: i64, epoch: i32) -> Self {
        Self { offset, restart_offset: offset, epoch }
    }

    /// A log is stored as a stream with one partition.
    pub fn to_partition_offset(self, change_time: Option<i64>) -> PartitionOffset {
        let last_message = Some(LogEntry { offset: self.restart_offset, leader_epoch: self.epoch });
        PartitionOffset {
            next: self.offset,
            high_watermark: self.offset,
            last_message,
            change_time,
            ..PartitionOffset::default()
        }
    }
}

/// What a table's last snapshot has saved. Batches leave it unchanged. Part of the ledger format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CaptureCheckpoint {
    /// The name of the capture, which is also that of its replication slot and publication.
    pub capture: String,
    /// The table's key in [`PartitionOffsets`]: [`TableSpec::get_capture_key`], followed by a random id.
    pub offset_key: String,
    pub snapshot_position: LogPosition,
    /// In microseconds since 1970.
    pub snapshot_time: i64,
    /// [`TableSpec::hash_selection`].
    pub selection_hash: String,
    /// The source table's definition, which is opaque outside its connector.
    pub definition: Value,
    /// Set if the table needs a new snapshot. No batch is applied to it until then.
    pub invalidation: Option<String>,
    /// The latest runs that requested a snapshot. They must not repeat it when they resume.
    pub requesting_run_ids: Vec<String>,
}

impl CaptureCheckpoint {
    /// Returns `None` for the checkpoint of a cursor.
    pub fn from_json(checkpoint: &Value) -> Result<Option<Self>> {
        Ok(checkpoint.get("capture").map(|_| Self::deserialize(checkpoint)).transpose()?)
    }

    pub fn from_position(position: Option<&Position>) -> Result<Option<Self>> {
        if let Some(Position::Checkpoint(saved)) = position { Self::from_json(saved) } else { Ok(None) }
    }

    /// Returns where the table resumes, given the `saved` offsets of its capture.
    pub fn resolve_position(&self, saved: &PartitionOffsets) -> LogPosition {
        let saved = saved.get(&self.offset_key).and_then(|offset| Some((offset.next, offset.last_message?)));
        saved.map_or(self.snapshot_position, |(offset, restart)| LogPosition {
            offset,
            restart_offset: restart.offset,
            epoch: restart.leader_epoch,
        })
    }
}

impl TableSpec {
    pub fn is_captured(&self) -> bool {
        self.capture.is_some()
    }

    /// Identifies the table among those of a capture. Part of the ledger format.
    pub fn get_capture_key(&self) -> String {
        ids::hash_json(&(&self.into, self.get_source_key()))
    }

    /// Hashes the keys that determine which rows and columns a captured table has. Part of the ledger format.
    pub fn hash_selection(&self) -> String {
        let config = &self.config;
        let deletes = (self.propagates_deletes(), self.get_retention());
        ids::hash_json(&(&config.select, &config.filter, &config.key, &config.target_time_zone, deletes))
    }
}
