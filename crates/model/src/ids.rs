//! Random ids and short hashes.

use std::time::SystemTime;

use serde::Serialize;
use sha2::{Digest, Sha256};

/// Returns `byte_count` cryptographically random bytes as a hex string.
pub fn generate_random_hex(byte_count: usize) -> String {
    let mut buffer = vec![0; byte_count];
    getrandom::fill(&mut buffer).expect("the system has a random source");
    hex::encode(buffer)
}

/// Hashes the JSON of `value` to 16 hex digits. Part of the ledger format, since ledgers store these hashes.
pub fn hash_json(value: &impl Serialize) -> String {
    let json = serde_json::to_vec(value).expect("plain data serialises");
    hex::encode(&Sha256::digest(json)[..8])
}

/// A run id that sorts by time, such as `20270102T031500-9f2c41d0`.
pub fn generate_run_id(now: SystemTime) -> String {
    let time = humantime::format_rfc3339_seconds(now).to_string().replace(['-', ':', 'Z'], "");
    format!("{time}-{}", generate_random_hex(4))
}
