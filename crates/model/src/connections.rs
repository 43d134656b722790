//! Connection names and limits, which are all that the scheduler knows of a connection.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The name of the pseudo-connection that represents a cluster's Arrow Flight clients.
pub const FLIGHT_CONNECTION: &str = "(flight)";

/// The connection settings that are sent to the scheduler, which never receives the URL.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConnectionLimits {
    pub max_connections: u32,
    pub max_rows_per_second: Option<u64>,
    pub read_only: bool,
    pub lock_wait: Duration,
}

/// Returns the lookup key for a connection `name`. Names that differ only in case or punctuation map to the same
/// environment variable, and so to the same key.
pub fn normalize_name(name: &str) -> String {
    if is_url(name) { name.to_owned() } else { name.to_lowercase().replace(['-', '.'], "_") }
}

/// Whether `text` is a URL rather than a connection's name.
pub fn is_url(text: &str) -> bool {
    text.contains([':', '=', '$'])
}

impl Default for ConnectionLimits {
    fn default() -> Self {
        Self { max_connections: 8, max_rows_per_second: None, read_only: false, lock_wait: Duration::from_mins(10) }
    }
}
