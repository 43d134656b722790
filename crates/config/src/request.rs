//! The requests that a user submits to the scheduler.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tailrace_model::{ArchiveTable, Error, OffsetSpec, RereadMode, Result, RunAction, ids, is_url, limits};

use crate::{Job, JobExpansion};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RunRequest {
    pub run_id: String,
    pub job: Job,
    pub params: BTreeMap<String, String>,
    /// `--table`: the tables to work on, or none for all.
    pub tables: Vec<String>,
    pub adopt: bool,
    pub full_refresh: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reread: Option<RereadMode>,
    pub follow: bool,
    pub offsets: Option<OffsetSpec>,
    pub action: RunAction,
}

impl RunRequest {
    pub fn validate(&self) -> Result<JobExpansion> {
        check_run_id(&self.run_id)?;
        let has_topic = self.job.topic.is_some();
        let reads_raw = self.offsets == Some(OffsetSpec::Archive(ArchiveTable::Raw));
        let has_capture = self.job.capture.is_some();
        let conflict = if !has_topic && ((self.follow && !has_capture) || self.offsets.is_some()) {
            Some("--follow and --offsets need a job with a `topic`; --follow also applies to `capture: log`")
        } else if self.action == RunAction::DropCapture && !(has_capture && self.tables.is_empty()) {
            Some("`state drop-capture` needs a job with `capture: log`, and takes no --table")
        } else if has_capture && matches!(self.action, RunAction::SetState(_)) {
            Some("a captured table's position cannot be set; take a new snapshot with --backfill")
        } else if self.reread.is_some() && self.full_refresh {
            Some("--backfill keeps the table's rows and --full-refresh deletes them; give one of the two")
        } else if has_topic && self.reread == Some(RereadMode::Backfill) {
            Some("--backfill does not apply to a job with a `topic`; replay it with --offsets earliest")
        } else if has_topic && (self.action == RunAction::Verify || self.reread.is_some()) {
            Some("`verify` compares tables, so it does not apply to a job with a `topic`")
        } else if reads_raw && self.job.raw.is_none() {
            Some("--offsets raw needs a job with a `raw` table")
        } else {
            (reads_raw && self.full_refresh && self.tables.is_empty()).then_some(
                "--full-refresh would empty the raw table that --offsets raw reads; choose the other tables with --table",
            )
        };
        conflict.map_or(Ok(()), |conflict| Err(Error::usage(conflict)))?;
        let expansion = JobExpansion::new(&self.job, &self.params)?;
        if !self.tables.is_empty() && expansion.next_catalog_request().is_none() {
            expansion.select_tables(&self.tables)?;
        }
        Ok(expansion)
    }

    /// A cluster accepts only connection names, so that it never receives a password or an arbitrary host from a job.
    pub fn check_no_connection_urls(&mut self) -> Result<()> {
        if self.job.connections_mut().any(|connection| is_url(connection)) {
            return Err(Error::usage(
                "a cluster accepts connection names only, not URLs; name the connection in the workers' --connections file",
            ));
        }
        Ok(())
    }

    /// Hashes the fields that a run id is bound to. `--table` and `--adopt` may differ when a run is resumed.
    pub fn compute_fingerprint(&self) -> String {
        let fingerprint = ids::hash_json(&(&self.job, &self.params, self.full_refresh, &self.offsets));
        self.reread.map_or_else(|| fingerprint.clone(), |reread| ids::hash_json(&(&fingerprint, reread)))
    }

    pub fn run_id_conflict_error(run_id: &str) -> Error {
        Error::usage(format!("the run id {run_id} was used with a different job or parameters; choose a new --run-id"))
            .with_code(tailrace_model::Code::RunIdTaken)
    }
}

pub fn check_run_id(run_id: &str) -> Result<()> {
    if run_id.is_empty() || run_id.len() > limits::MAX_RUN_ID_BYTES || run_id.contains(char::is_control) {
        return Err(Error::usage(format!("a run id is 1 to {} bytes of printable text", limits::MAX_RUN_ID_BYTES)));
    }
    Ok(())
}
