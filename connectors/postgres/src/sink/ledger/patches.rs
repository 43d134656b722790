//! The `memory` column, which stores the target's ledger state. A large state, such as a list of loaded files, is
//! stored as a JSON patch to an earlier entry's state, so that the ledger grows only by the changes.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tailrace_ledger::TargetLedgerState;
use tailrace_model::Result;

use super::{Ledger, conflict_error};
use crate::client::TextRow;

/// A smaller state is always stored in full.
const MIN_PATCHED_STATE_BYTES: usize = 32 << 10;

/// A condition for a ledger row whose state is not a patch.
pub const IS_FULL_STATE: &str = "memory NOT LIKE '{\"base\"%'";

/// Serialized in the ledger, so it is part of the ledger format.
#[derive(Serialize, Deserialize)]
struct LedgerStatePatch {
    /// The sequence number of the target's latest entry that has a full state.
    base: u64,
    patch: json_patch::Patch,
}

impl Ledger<'_> {
    /// Returns the sequence number and the state of `row`, a ledger entry of `target`, or the initial values.
    pub async fn read_entry(&self, target: &str, row: Option<&TextRow>) -> Result<(u64, TargetLedgerState)> {
        let Some(row) = row else { return Ok(Default::default()) };
        let state = self.read_state(target, row).await?;
        Ok((row.get_number("n")?, state))
    }

    /// Decodes the state in `row`, a ledger entry of `target`.
    pub async fn read_state(&self, target: &str, row: &TextRow) -> Result<TargetLedgerState> {
        if !row.get("memory").is_some_and(|text| text.starts_with("{\"base\"")) {
            return row.get_json("memory");
        }
        let LedgerStatePatch { base, patch } = row.get_json("memory")?;
        let sql = format!("SELECT memory FROM {} AND n = {base}", self.build_target_clause("ledger", target));
        // A base entry is pruned only after a later entry has a full state.
        let mut state: Value =
            self.client.query_optional(&sql).await?.ok_or_else(conflict_error)?.get_json("memory")?;
        json_patch::patch(&mut state, &patch).map_err(<serde_json::Error as serde::de::Error>::custom)?;
        Ok(serde_json::from_value(state)?)
    }

    /// Returns the value of the `memory` column for the entry `number` of `target`.
    pub async fn encode_state(&self, target: &str, number: u64, state: &TargetLedgerState) -> Result<String> {
        let full_json = serde_json::to_string(state)?;
        if full_json.len() < MIN_PATCHED_STATE_BYTES {
            return Ok(full_json);
        }
        let rows = self.build_target_clause("ledger", target);
        let sql = format!("SELECT n, memory FROM {rows} AND n < {number} AND {IS_FULL_STATE} ORDER BY n DESC LIMIT 1");
        let Some(row) = self.client.query_optional(&sql).await? else { return Ok(full_json) };
        let base: u64 = row.get_number("n")?;
        let patch = json_patch::diff(&row.get_json("memory")?, &serde_json::to_value(state)?);
        let patch_json = serde_json::to_string(&LedgerStatePatch { base, patch })?;
        // Each patch repeats the earlier ones, so a new base is written once their total size reaches the full state's.
        let is_cheaper = patch_json.len() as u64 * (number - base + 1) / 2 < full_json.len() as u64;
        Ok(if is_cheaper { patch_json } else { full_json })
    }
}
