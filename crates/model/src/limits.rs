//! The documented limits. Input that exceeds one is rejected before it is processed.

pub const MAX_JOB_BYTES: usize = 16 << 20;
/// The total size of a job's entries, after `defaults` and wildcards are applied.
pub const MAX_EXPANDED_JOB_BYTES: usize = 128 << 20;
pub const MAX_TABLES_PER_JOB: usize = 50_000;
pub const MAX_TABLES_PER_TOPIC: usize = 2_000;
pub const MAX_TABLES_PER_CAPTURE: usize = 5_000;
/// A report counts the unrouted messages of this many aggregates by name, and the rest together.
pub const MAX_UNROUTED_NAMES: usize = 1_000;
pub const MAX_ROW_BYTES: usize = 256 << 20;
pub const MAX_RUN_ID_BYTES: usize = 250;
/// If `split_rows` would produce more splits than this, the splits are made larger.
pub const MAX_SPLITS_PER_TABLE: u64 = 10_000;
/// The maximum gRPC message size: a full job or its report, plus the overhead of JSON escaping.
pub const MAX_MESSAGE_BYTES: usize = 128 << 20;
