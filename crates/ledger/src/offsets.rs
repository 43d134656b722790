//! The fence of a stream: a batch commits only if the offsets are still those that it started from.

use std::sync::Arc;

use tailrace_model::{Error, ErrorKind, Partition, PartitionOffset, PartitionOffsets, Result};

/// A change to one table's offset in one partition.
#[derive(Clone, Debug)]
pub struct OffsetDelta {
    /// The key in [`PartitionOffsets`].
    pub key: Arc<str>,
    pub partition: Partition,
    pub from: Option<PartitionOffset>,
    pub to: PartitionOffset,
    /// Set for a value that is written once, and that another reader may have written already.
    pub is_idempotent: bool,
}

/// Applies `delta` to the stored `offsets` of its partition. Other keys are kept, since other jobs may own them.
pub fn apply_delta(offsets: &mut PartitionOffsets, delta: &OffsetDelta) -> Result<()> {
    let reason = match offsets.insert(delta.key.to_string(), delta.to) {
        saved if saved == delta.from || (delta.is_idempotent && saved == Some(delta.to)) => return Ok(()),
        _ if delta.is_idempotent => "another reader has inferred another unit for a time column",
        _ => "another reader loaded these messages first",
    };
    Err(Error::new(ErrorKind::Conflict, reason))
}
