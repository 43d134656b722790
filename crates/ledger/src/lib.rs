//! The state machine of the ledger: what its newest entry allows a load to do, and what the next entry records.
//!
//! It does no I/O. The PostgreSQL connector stores entries in tables, and the journal stores them as records.

mod ledger_state;
mod offsets;
mod state;

pub use ledger_state::{OrphanSource, SourceState, TargetLedgerState};
pub use offsets::{OffsetDelta, apply_delta};
pub use state::*;
